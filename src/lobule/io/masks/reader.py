"""The mask reader for every format: raster images, NIfTI, NRRD, MHA and DICOM SEG."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.grid import Array, Grid
from lobule.core.image import LabelMap
from lobule.core.limits import find_volume_problem
from lobule.io.masks.binarize import binarize_mask, find_sparse_axis, require_dark_background
from lobule.io.masks.segments import Segment, SegmentSelector, Structure
from lobule.io.raster import open_raster
from lobule.io.sources import Source
from lobule.processing.resampling import is_overlapping, resample_image

if TYPE_CHECKING:
    from lobule.io.dicom.origin import Origin

VOLUME_FORMATS = ("nifti", "itk")


def read_mask(
    path: Path, grid: Grid, structure: Structure | None = None, segments: Sequence[Segment] = ()
) -> Array:
    """Read the foreground of a mask.

    Args:
        path: The mask file.
        grid: The grid of its image, in 2D or 3D.
        structure: If the file's values have names, only this structure's are foreground.
        segments: Names for the file's values, which override those in its header.

    Returns:
        A boolean array on `grid`.

    Raises:
        InputError: The file is unreadable, does not fit `grid`, or lacks `structure`.
    """
    source = Source(path)
    selector = SegmentSelector(structure)
    with wrap_read_errors(path, "a mask"):
        if grid.ndim == 3:
            return binarize_mask(resample_labels(read_volume_labels(source, grid, selector, segments), grid))
        planes = read_plane_labels(source, grid, selector, segments)
        if len(planes) > 1:
            raise InputError(f"the mask has {len(planes)} frames, expected 1")
        return binarize_mask(*planes.values())


def read_volume_labels(
    source: Source,
    grid: Grid,
    selector: SegmentSelector,
    segments: Sequence[Segment] = (),
    origin: "Origin | None" = None,
) -> LabelMap:
    """Read the selected labels for a volume on `grid`. They stay on the mask's own grid.

    Raises:
        InputError: The file has no valid 3D geometry, or lacks the selected structure.
    """
    file_format = source.detect_format()
    if file_format == "dicom":
        from lobule.io.dicom.seg import read_seg_volume

        return read_seg_volume(source, grid, selector, origin)
    if file_format not in VOLUME_FORMATS:
        raise InputError("expected the mask of a volume as NIfTI, NRRD, MHA or DICOM SEG", source)
    from lobule.io.volumes import as_layers, read_layout, read_volume

    layout = read_layout(source)
    if problem := layout.problem or find_volume_problem(layout.grid.shape, layout.grid.spacing):
        raise InputError(problem, source)
    segments = segments or layout.segments
    labels = selector.extract_labels(as_layers(read_volume(source)[0]), segments)
    if selector.structure == "lesion" and not segments and find_sparse_axis(labels) is not None:
        raise InputError(
            "only some slices are labeled (1 for background, 2 for tumor), which only `evaluate` can use",
            source,
        )
    return LabelMap(labels, layout.grid)


def read_plane_labels(
    source: Source,
    grid: Grid,
    selector: SegmentSelector,
    segments: Sequence[Segment] = (),
    origin: "Origin | None" = None,
) -> dict[int | None, Array]:
    """Read the selected labels for a 2D image or cine loop on `grid`.

    Returns:
        Labels by frame index. The key is None for a single plane that names no frame.

    Raises:
        InputError: The size is not that of `grid`, the mask is inverted, or the structure is missing.
    """
    planes: dict[int | None, Array]
    if source.detect_format() == "dicom":
        from lobule.io.dicom.seg import read_seg_planes

        planes = read_seg_planes(source, selector, origin) or {None: np.zeros(grid.shape, np.uint8)}
    else:
        layers, header_segments = _read_plane_layers(source)
        stack = selector.extract_labels(layers, segments or header_segments)
        planes = {None: stack[0]} if len(stack) == 1 else dict(enumerate(stack))
    for plane in planes.values():
        if plane.shape != grid.shape:
            actual, expected = (f"{shape[1]}×{shape[0]}" for shape in (plane.shape, grid.shape))
            raise InputError(f"the mask is {actual} pixels but its image is {expected}")
        require_dark_background(plane)
    return planes


def resample_labels(labels: LabelMap, grid: Grid, min_inside_fraction: float = 0) -> Array:
    """Resample `labels` to `grid`.

    Raises:
        InputError: None of the labeled volume, or less than `min_inside_fraction` of it, lies within `grid`.
    """
    if is_overlapping(grid, labels.grid):
        resampled = resample_image(labels, grid).array
        labeled_ml = np.count_nonzero(labels.array) * labels.grid.voxel_ml
        inside_ml = np.count_nonzero(resampled) * grid.voxel_ml
        if not labeled_ml or (inside_ml and inside_ml >= min_inside_fraction * labeled_ml):
            return resampled
    raise InputError("the mask lies outside its image in patient space; it may belong to another study")


def _read_plane_layers(source: Source) -> tuple[Array, Sequence[Segment]]:
    """Return an array of shape (layers, frames, rows, columns), and the segments that the header names."""
    if source.detect_format() not in VOLUME_FORMATS:
        page_count, read_page = open_raster(source)
        # A color mask's brightest channel is used, because conversion to gray would weaken a red label.
        return np.stack([np.atleast_3d(read_page(index)).max(axis=2) for index in range(page_count)])[
            None
        ], ()
    from lobule.io.volumes import as_layers, read_volume

    values, layout = read_volume(source)
    if values.shape[1] > 1 and 1 in values.shape[2:4]:  # One plane, stored across the slice axis.
        values = np.moveaxis(values, values.shape.index(1, 2), 1)
    if not layout.segments:
        # In a plain file, time is the frames of a loop, and a fourth channel is opacity.
        values = values.reshape(1, -1, *values.shape[2:])
        values = values[..., :3] if values.shape[-1] == 4 else values
    return as_layers(values), layout.segments
