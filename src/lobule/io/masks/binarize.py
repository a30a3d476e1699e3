"""Interpreting the values of a mask: foreground, fringe and separate labels."""

import cv2
import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array

MAX_LABEL_COUNT = 100  # A file with more values is an image.
FRINGE_RADIUS = 16  # pixels: one JPEG macroblock
SPARSE_UNLABELED, SPARSE_BACKGROUND, SPARSE_TUMOR = 0, 1, 2


def binarize_mask(values: Array) -> Array:
    """Return the positive values as a boolean mask, without the fringe that JPEG or anti-aliasing adds.

    Raises:
        InputError: The only non-zero values are negative.
    """
    peak = values.max()
    if peak <= 0 and values.min() < 0:
        raise InputError(f"the mask's values are {values.min()} to {peak}, expected a positive foreground")
    positive: Array = values > 0
    is_probability = values.dtype.kind == "f" and peak <= 1
    if peak < 128 and not is_probability:
        return positive
    strong: Array = values >= peak / 2
    faint = positive & ~strong
    if not faint.any():
        return positive
    if is_probability:
        return strong
    # A fringe is graded and adjoins the foreground, whereas the low values of a label map lie anywhere.
    planes = np.ascontiguousarray(strong).reshape(-1, values.shape[-1]).view(np.uint8)
    kernel = np.ones((2 * FRINGE_RADIUS + 1,) * 2, np.uint8)
    neighborhood = cv2.dilate(planes, kernel).view(bool).reshape(values.shape)
    is_fringe = (
        len(np.unique(values[positive])) > 3
        and neighborhood[faint].mean() > 0.9
        and np.median(values[strong]) > 0.85 * peak
    )
    return strong if is_fringe else positive


def number_labels(values: Array) -> Array:
    """Return labels numbered from 1 in order of value. A mask with a fringe has one label.

    Raises:
        InputError: There are more than `MAX_LABEL_COUNT` values.
    """
    foreground = binarize_mask(values)
    levels, ranks = np.unique(values[foreground], return_inverse=True)
    labels = foreground.astype(np.uint8)
    if len(ranks) < np.count_nonzero(values > 0):
        return labels
    if len(levels) > MAX_LABEL_COUNT:
        raise InputError(f"has {len(levels)} different values, so it is an image and not a mask")
    labels[foreground] = ranks + 1
    return labels


def require_dark_background(plane: Array) -> None:
    """Raise InputError for a shape drawn black on white, whose background would be read as the lesion."""
    peak = plane.max()
    border = np.concatenate([plane[0], plane[-1], plane[:, 0], plane[:, -1]])
    if peak >= 255 and np.mean(border > 0.9 * peak) > 0.75 and plane.min() < peak / 2 < np.median(plane):
        raise InputError("the mask is dark on white; invert it, so that its background is black")


def find_sparse_axis(values: Array) -> int | None:
    """Return the axis across which a sparse reference's slices lie, or None for any other 3D mask.

    A sparse reference is 0 on unlabeled slices, and 1 for background and 2 for tumor on the others.
    """
    labeled_count = np.count_nonzero(values)
    for axis in range(3):
        slices = np.moveaxis(values, axis, 0)
        is_labeled = slices[:, 0, 0] != SPARSE_UNLABELED
        if labeled_count and labeled_count == is_labeled.sum() * slices[0].size:
            labeled = slices[is_labeled]
            has_sparse_values = np.isin(labeled, (SPARSE_BACKGROUND, SPARSE_TUMOR)).all()
            if has_sparse_values and np.mean(labeled == SPARSE_BACKGROUND) > 0.5:
                return axis
    return None
