"""Rasterization of brush strokes."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage

from lobule.core.findings import Point
from lobule.core.grid import Array, Grid
from lobule.core.image import LabelMap
from lobule.processing.filters import find_mask_window
from lobule.processing.resampling import resample_image


def compute_stroke_distances(
    positions: Sequence[Point], shape: Sequence[int], spacing: Sequence[float]
) -> Array:
    """Return each pixel's distance from a polyline, or infinity if the polyline is outside the image.

    Args:
        positions: The (x, y) vertices in pixels.
        shape: The (rows, columns) of the image.
        spacing: The (row, column) spacing, in the unit of the result.
    """
    vertices = np.round([positions[0], *positions]).astype(np.int32)
    line = cv2.polylines(np.zeros(shape, np.uint8), [vertices], False, (1,))
    if not line.any():
        return np.full(shape, np.inf)
    return ndimage.distance_transform_edt(line == 0, sampling=spacing)


def rasterize_volume_stroke(
    distances: Array, slice_grid: Grid, axis: int, radius: float, mask_grid: Grid, *, spherical: bool
) -> Array:
    """Return the boolean array of the voxels of `mask_grid` that a stroke on a slice covers.

    Args:
        distances: The distance of each voxel of `slice_grid` from the stroke, in mm.
        slice_grid: The slice, with length 1 along `axis`. Its voxels may differ from those of `mask_grid`.
        axis: The array axis normal to the slice.
        radius: The brush radius in mm.
        mask_grid: The grid of the result.
        spherical: Whether the brush is a sphere, rather than a disk within the slice.
    """
    stroke = np.zeros(mask_grid.shape, bool)
    if distances.min() > radius:
        return stroke
    window = find_mask_window(distances <= radius)
    grid = slice_grid.crop(window)
    spacing, shape = list(grid.spacing), list(grid.shape)
    # A disk thinner than the mask's voxels could pass between their centers and change nothing.
    normal = grid.affine[:3, 2 - axis] / spacing[axis]
    spacing[axis] = max(spacing[axis], float(np.abs(normal @ mask_grid.affine[:3, :3]).sum()))
    half_count = min(int(radius / spacing[axis]), max(mask_grid.shape)) if spherical else 0
    shape[axis] = 2 * half_count + 1
    offsets = np.arange(-half_count, half_count + 1) * spacing[axis]
    disk_radii = np.moveaxis(np.sqrt(np.maximum(0, radius**2 - offsets**2))[:, None, None], 0, axis)
    brush = LabelMap(distances[window] <= disk_radii, grid.with_spacing(tuple(spacing), tuple(shape)))

    margin = int(np.ceil(max(spacing) / min(mask_grid.spacing)))
    mask_window = mask_grid.compute_window(brush.grid.compute_corners(), margin)
    if stroke[mask_window].size:
        stroke[mask_window] = resample_image(brush, mask_grid.crop(mask_window)).array
    return stroke


def apply_stroke(labels: Array, stroke: Array, *, erase: bool, new_label: int) -> Array:
    """Return a copy of `labels` with the boolean `stroke` erased or painted.

    Painting changes only background. It extends the label that the stroke overlaps or touches most, and uses
    `new_label` if there is none.
    """
    result = labels.astype(np.promote_types(labels.dtype, np.min_scalar_type(new_label)))
    if erase:
        result[stroke] = 0
    elif stroke.any():
        (bounds,) = ndimage.find_objects(stroke.view(np.uint8))
        window = tuple(slice(max(0, axis_slice.start - 1), axis_slice.stop + 1) for axis_slice in bounds)
        counts = np.bincount(labels[window][ndimage.binary_dilation(stroke[window])], minlength=2)[1:]
        label = counts.argmax() + 1 if counts.any() else new_label
        result[window][stroke[window] & (labels[window] == 0)] = label
    return result
