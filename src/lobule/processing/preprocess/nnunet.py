"""nnU-Net's preprocessing, and its inverse."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.processing.preprocess.config import Interpolation, Scaling, Tiling
from lobule.processing.preprocess.slices import BACKGROUND_LOGIT
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.processing.resampling import resample_image

ANISOTROPY_THRESHOLD = 3  # voxels longer than this many times their width have a thick axis
EPSILON = 1e-8


@dataclass(frozen=True, eq=False)
class PreparedInputs:
    inputs: Array  # (channels, *grid.shape)
    grid: Grid
    cropped: Grid  # the source's voxels that are not zero, in the network's order
    spacings: tuple[Array, Array]  # of the source and of the network, as nnU-Net computes them


def prepare_inputs(config: Tiling, images: Sequence[Image], source: Grid) -> PreparedInputs:
    """Reorient, crop, normalize and resample, in that order."""
    transposed = _transpose_grid(_orient_grid(source, config.orientation), config.axes)
    arrays = [resample_image(image, transposed).array for image in images]
    nonzero = np.any([array != 0 for array in arrays], axis=0)
    window = _find_nonzero_window(nonzero)
    cropped = transposed.crop(window)
    source_spacing = _get_header_spacing(transposed)
    target = np.array([*source_spacing[: 3 - len(config.spacing or ())], *(config.spacing or ())])
    shape = tuple(np.maximum(1, (source_spacing / target * cropped.shape).round()).astype(int).tolist())
    thick = _find_thick_axis(config.forth, source_spacing, target)
    inputs = [
        resize_with_splines(
            _normalize_channel(array[window], scaling, nonzero[window]), shape, config.forth, thick
        )
        for array, scaling in zip(arrays, config.scaling, strict=True)
    ]
    spacing = np.multiply(cropped.spacing, cropped.shape) / shape
    return PreparedInputs(
        np.stack(inputs), cropped.with_spacing(tuple(spacing), shape), cropped, (source_spacing, target)
    )


def restore_logits(config: Tiling, prepared: PreparedInputs, outputs: Array, source: Grid) -> Array:
    """The lesion's logit on the source grid."""
    thick = _find_thick_axis(config.back, *prepared.spacings[::-1])
    resized = np.stack(
        [resize_with_splines(output, prepared.cropped.shape, config.back, thick) for output in outputs]
    )
    logits = compute_lesion_logits(resized, config.lesion_outputs)
    source_logits = resample_image(Image(logits, prepared.cropped), source).array
    is_covered = resample_image(LabelMap(np.ones(logits.shape, bool), prepared.cropped), source).array
    return np.where(is_covered, source_logits, BACKGROUND_LOGIT)


def compute_lesion_logits(outputs: Array, count: int) -> Array:
    """Return the highest of the first `count` outputs less the highest other one. The background's is 0."""
    return outputs[:count].max(axis=0) - outputs[count:].max(axis=0, initial=0)


def resize_with_splines(
    array: Array, shape: Sequence[int], interpolation: Interpolation, thick: int | None
) -> Array:
    """Splines are separable, so a matrix product for each axis gives nnU-Net's values, much faster."""
    if array.shape == tuple(shape):
        return array
    spline_axes = tuple(axis for axis in range(3) if axis != thick)
    result = array
    for axis in sorted(spline_axes, key=lambda axis: shape[axis] / array.shape[axis]):
        result = _resize_axis(result, axis, shape[axis], interpolation.order)
    if interpolation.order > 1:
        # Higher orders overshoot.
        result = result.clip(array.min(spline_axes, keepdims=True), array.max(spline_axes, keepdims=True))
    return result if thick is None else _resize_axis(result, thick, shape[thick], interpolation.thick_order)


def _resize_axis(array: Array, axis: int, size: int, order: int) -> Array:
    if array.shape[axis] == size:
        return array
    weights = _compute_spline_weights(array.shape[axis], size, order)
    return np.moveaxis(np.tensordot(weights, array, (1, axis)), 0, axis)


@lru_cache(32)
def _compute_spline_weights(old: int, new: int, order: int) -> Array:
    from scipy.ndimage import map_coordinates

    coordinates = [old / new * (np.arange(new) + 0.5) - 0.5]
    weights = np.stack(
        [map_coordinates(row, coordinates, order=order, mode="nearest") for row in np.eye(old)], 1
    )
    # A spline's far tails would be denormal numbers, which are slow.
    return np.where(np.abs(weights) < 1e-12, 0, weights).astype(np.float32)


def _find_thick_axis(interpolation: Interpolation, old: Array, new: Array) -> int | None:
    anisotropic = [spacing for spacing in (old, new) if spacing.max() / spacing.min() > ANISOTROPY_THRESHOLD]
    candidates = anisotropic if interpolation.separate is None else [old] if interpolation.separate else []
    if not candidates:
        return None
    longest = np.flatnonzero(candidates[0] == candidates[0].max())
    return int(longest[0]) if len(longest) == 1 else None


def _normalize_channel(array: Array, scaling: Scaling, nonzero: Array) -> Array:
    values = array.astype(np.float32)
    if scaling.scheme == "fixed":
        return ((values.clip(*scaling.limits) if scaling.limits else values) - scaling.mean) / scaling.std
    if scaling.scheme == "range":
        return (values - values.min()) / max(np.ptp(values), EPSILON)
    if scaling.scheme == "z" or not nonzero.any():
        return (values - values.mean()) / max(values.std(), EPSILON)
    from scipy.ndimage import binary_fill_holes

    inside = binary_fill_holes(nonzero)
    inside_values = values[inside]
    values[inside] = (inside_values - inside_values.mean()) / max(inside_values.std(), EPSILON)
    return values


def _find_nonzero_window(mask: Array) -> tuple[slice, ...]:
    grid = Grid(mask.shape, np.eye(4))
    return compute_bounding_slices(Image(mask, grid), grid)


def _get_header_spacing(grid: Grid) -> Array:
    """As a NIfTI header holds it. The noise of an oblique affine would change the rounding of sizes."""
    spacing = np.array(grid.spacing)
    rounded = np.where(np.abs(spacing.round(3) - spacing) < 1e-6, spacing.round(3), spacing)
    return rounded.astype(np.float32).astype(np.float64)


def _orient_grid(grid: Grid, code: str | None) -> Grid:
    """`code` names the directions in which columns, rows and slices run."""
    if code is None:
        return grid
    pairs = [divmod("SIPALR".index(letter), 2) for letter in code[::-1]]
    transposed = _transpose_grid(grid.to_canonical(), [axis for axis, _ in pairs])
    return transposed.crop(tuple(slice(None, None, -1 if flipped else 1) for _, flipped in pairs))


def _transpose_grid(grid: Grid, order: Sequence[int]) -> Grid:
    affine = grid.affine[:, [*(2 - axis for axis in order[::-1]), 3]]
    return Grid(tuple(grid.shape[axis] for axis in order), affine)
