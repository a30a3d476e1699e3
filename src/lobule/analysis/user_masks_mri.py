"""Converting a user's MRI masks to the form of the models' results."""

from collections.abc import Mapping

import numpy as np

from lobule.core.errors import InputError
from lobule.core.findings import QUALITY_CODES, Density
from lobule.core.image import LabelMap
from lobule.core.ultrasound import Side
from lobule.core.warnings import WarningMessage
from lobule.processing.filters import dilate_volume, find_label_windows, find_mask_window, label_components_3d
from lobule.processing.resampling import resample_image
from lobule.processing.sides import compute_side_flags
from lobule.tasks.breast_density import SIDES, Breasts

MIN_LESION_GAP_MM = 5  # Components of one label that are further apart are separate lesions.
COARSE_SPACING_MM = 3.0
MAX_LESION_COUNT = 100
MIN_SIDE_FRACTION = 0.02  # A side with less of the breast mask has only the edge of the other breast.
MAX_FGT_OUTSIDE_FRACTION = 0.5


def split_breast_mask(mask: LabelMap, detected: Breasts, is_edit: bool = False) -> tuple[Breasts, list[str]]:
    """Split `mask` into right and left at `detected.midline`, and return it with any warnings.

    The label values are ignored, so that swapped labels cannot swap the sides. A user's mask is assumed to
    exclude any implant, except on a side that an edit (`is_edit`) has left unchanged.

    Raises:
        InputError: `mask` is empty, or too small to be a breast.
    """
    foreground, grid = mask.array > 0, mask.grid
    if not foreground.any():
        raise InputError("the breast mask is empty")
    is_left = grid.compute_coordinates(0) > detected.midline
    left_fraction = np.count_nonzero(foreground & is_left) / np.count_nonzero(foreground)
    fractions = {1: 1 - left_fraction, 2: left_fraction}
    is_bilateral = len(detected.flags) == 2
    if not is_bilateral or min(fractions.values()) < MIN_SIDE_FRACTION:
        is_left = np.array(left_fraction > 0.5)
    if not is_bilateral:
        side_value = 2 if is_left else 1
        fractions = {side_value: fractions[side_value]}
    sides = LabelMap(foreground.view(np.uint8) << is_left.view(np.uint8), grid)
    coarse = resample_image(sides, detected.coarse.grid)
    if not coarse.array.any():
        raise InputError("the breast mask is too small to be a breast")

    canonical = resample_image(coarse, coarse.grid.to_canonical())
    inherited_flags = {flag for flags in detected.flags.values() for flag in flags} & {"side_uncertain"}
    flags = {}
    warnings: list[str] = []
    for value, fraction in fractions.items():
        side, side_mask = SIDES[value], canonical.array == value
        # The user's mask decides what is breast, but cannot restore tissue outside the field of view.
        cut_off = {"cut_off"} & set(compute_side_flags(side_mask, np.zeros_like(side_mask), canonical.grid))
        flags[side] = ["absent"] if fraction < MIN_SIDE_FRACTION else sorted(cut_off | inherited_flags)
        if "implant" not in detected.flags.get(side, ()):
            continue
        if is_edit and np.array_equal(sides.array == value, detected.mask.array == value):
            flags[side] = detected.flags[side]
        else:
            message = f"The {side} breast seems to hold an implant, which its mask must leave out."
            warnings.append(WarningMessage("implant_in_user_mask", message))
    return Breasts(sides, coarse, flags, detected.midline), warnings


def clip_fgt_mask(mask: LabelMap, breasts: Breasts) -> tuple[LabelMap, list[str]]:
    """Return the part of `mask` within `breasts`, labeled by side, and any warnings.

    Raises:
        InputError: Most of `mask` lies outside the breasts.
    """
    foreground = mask.array > 0
    fgt = LabelMap(foreground * breasts.mask.array, mask.grid)
    outside_fraction = (
        1 - np.count_nonzero(fgt.array) / np.count_nonzero(foreground) if foreground.any() else 0
    )
    if outside_fraction > MAX_FGT_OUTSIDE_FRACTION:
        raise InputError(
            f"{outside_fraction:.0%} of the FGT mask lies outside the breast; supply the breast mask too"
        )
    if outside_fraction < 0.01:
        return fgt, []
    message = f"{outside_fraction:.0%} of the supplied FGT lies outside the breast mask, and was left out."
    return fgt, [WarningMessage("fgt_outside_breast", message)]


def separate_lesions(labels: LabelMap) -> LabelMap:
    """Number the lesions of a supplied mask from 1.

    The largest component of each label comes first, in label order, so that lesion ids survive a correction.
    The other components follow.

    Raises:
        InputError: There are more than `MAX_LESION_COUNT` components.
    """
    radius = [int(voxels) for voxels in labels.grid.to_voxels(MIN_LESION_GAP_MM / 2)]
    windows = find_label_windows(labels.array)
    separated = np.zeros(labels.grid.shape, np.uint8)
    next_id = len(windows) + 1
    for primary_id, (value, window) in enumerate(windows.items(), 1):
        label_mask = labels.array[window] == value
        components, boxes = label_components_3d(dilate_volume(label_mask, radius))
        if next_id + len(boxes) - 2 > MAX_LESION_COUNT:
            raise InputError(
                f"the lesion mask has over {MAX_LESION_COUNT} separate pieces; remove the specks"
            )
        voxel_components = components[label_mask] - 1
        by_size = np.argsort(-np.bincount(voxel_components), kind="stable")
        lesion_ids = np.empty(len(boxes), np.uint8)
        lesion_ids[by_size] = [primary_id, *range(next_id, next_id + len(boxes) - 1)]
        separated[window][label_mask] = lesion_ids[voxel_components]
        next_id += len(boxes) - 1
    return LabelMap(separated, labels.grid)


def restore_breasts(mask: LabelMap, density: Mapping[Side, Density]) -> Breasts:
    """Rebuild the `Breasts` of stored results from their breast mask and their flags."""
    coarse_grid = mask.grid.to_canonical().with_spacing((COARSE_SPACING_MM,) * 3)
    coarse = resample_image(mask, coarse_grid)
    # The midline is not stored. The two sides meet at it, or end on either side of it.
    medial_edges = []
    for value, direction in ((1, 1), (2, -1)):
        side_mask = mask.array == value
        if side_mask.any():
            window = find_mask_window(side_mask)
            x = mask.grid.crop(window).compute_coordinates(0)[side_mask[window]]
            medial_edges.append(direction * (float((direction * x).max()) + 0.01))
    flags = {
        side: [flag for flag in side_density.flags if flag not in QUALITY_CODES]
        for side, side_density in density.items()
    }
    return Breasts(mask, coarse, flags, float(np.mean(medial_edges or 0)))
