"""Resampling volumes between grids, in patient space."""

import math
from typing import TypeVar

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.core.mri import Volume
from lobule.core.parallel import disable_blas_threads

ImageT = TypeVar("ImageT", bound=Image)

BLOCK_SIZE = 32  # output voxels along the resampled axis in one matrix product
CHUNK_VOXELS = 1 << 18  # input voxels that are converted at once, so that they stay in the CPU cache


def resample_image(image: ImageT, grid: Grid) -> ImageT:
    """Return `image` on `grid`: linear for an `Image`, nearest-neighbor for a `LabelMap`, and 0 outside.

    If the axes are parallel, a voxel of a coarser grid is the mean of the intensities that it covers.
    """
    is_labels = isinstance(image, LabelMap)
    if image.grid.matches(grid):
        return type(image)(image.array, grid)
    if (reordered := _reorder_voxels(image, grid, 0.51 if is_labels else 0.05)) is not None:
        return type(image)(reordered, grid)
    if (scaled := _resample_separably(image, grid, is_labels)) is not None:
        return type(image)(scaled, grid)
    import SimpleITK as sitk

    source = image.to_sitk()
    result = sitk.Resample(
        source,
        grid.shape[::-1],
        sitk.Transform(),
        sitk.sitkNearestNeighbor if is_labels else sitk.sitkLinear,
        *grid.to_itk_geometry(),
        0.0,
        source.GetPixelID() if is_labels else sitk.sitkFloat32,
    )
    return type(image)(
        sitk.GetArrayFromImage(result).astype(image.array.dtype if is_labels else np.float32), grid
    )


def _resample_separably(image: Image, grid: Grid, is_labels: bool) -> Array | None:
    """Resample by one matrix product for each axis, which is much faster than ITK. None for oblique axes."""
    step = np.linalg.inv(image.grid.affine) @ grid.affine
    steps, starts = step[2::-1, 2::-1], step[2::-1, 3]  # in array order
    order = np.abs(steps).argmax(axis=0)
    off_axis = np.abs(steps) * grid.shape
    off_axis[order, range(3)] = 0
    if len(set(order)) < 3 or off_axis.max() > 0.05:
        return None
    array = image.array
    # Shrink first, so that the later products are small.
    for axis in sorted(range(3), key=lambda axis: grid.shape[axis] / image.array.shape[order[axis]]):
        source, stride = order[axis], steps[order[axis], axis]
        size = array.shape[source]
        positions = starts[source] + stride * np.arange(grid.shape[axis])
        is_inside = np.abs(positions - (size - 1) / 2) <= size / 2 + 1e-6
        if is_labels:
            # Break ties towards left, posterior and superior, so that storage order has no effect.
            tie = np.copysign(1e-4, max(image.grid.affine[:3, 2 - source], key=abs))
            array = array.take(np.floor(positions + 0.5 + tie).astype(int), source, mode="clip")
            np.moveaxis(array, source, 0)[~is_inside] = 0
            continue
        weights = np.clip(max(1, abs(stride)) / 2 + 0.5 - np.abs(positions[:, None] - np.arange(size)), 0, 1)
        weights = (
            weights * is_inside[:, None] / np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)
        ).astype("f4")
        array = _apply_weights(array, weights, source)
    return np.ascontiguousarray(array.transpose(order))


@disable_blas_threads()  # Each product is too small for several threads.
def _apply_weights(array: Array, weights: Array, axis: int) -> Array:
    """Multiply `array` along `axis` by the banded (output, input) matrix `weights`, block by block."""
    result = np.zeros((*array.shape[:axis], len(weights), *array.shape[axis + 1 :]), np.float32)
    # Reshape to (preceding axes, `axis`, following axes).
    source, target = (
        volume.reshape(math.prod(volume.shape[:axis]), volume.shape[axis], -1) for volume in (array, result)
    )
    blocks = []
    for start in range(0, len(weights), BLOCK_SIZE):
        if len(used := np.flatnonzero(weights[start : start + BLOCK_SIZE].any(axis=0))):
            new, old = slice(start, start + BLOCK_SIZE), slice(used[0], used[-1] + 1)
            block = weights[new, old].T if axis == 2 else weights[new, old]
            blocks.append((new, old, np.ascontiguousarray(block)))
    chunk_axis = 0 if axis else 2
    step = max(1, CHUNK_VOXELS * source.shape[chunk_axis] // source.size)
    for start in range(0, source.shape[chunk_axis], step):
        chunk = (slice(None),) * chunk_axis + (slice(start, start + step),)
        values, out = source[chunk].astype(np.float32, copy=False), target[chunk]
        for new, old, block in blocks:
            if axis == 2:
                np.matmul(values[:, old, 0], block, out=out[:, new, 0])
            else:
                np.matmul(block, values[:, old], out=out[:, new])
    return result


def _reorder_voxels(image: Image, grid: Grid, tolerance: float) -> Array | None:
    """Return the array on `grid` if flipping, transposing, cropping and padding suffice, else None.

    `tolerance` is in voxels. Labels allow half a voxel, because some tools store a corner as the center.
    """
    step = np.linalg.inv(grid.affine) @ image.grid.affine
    axes = step[:3, :3].round()
    size = np.array(image.grid.shape[::-1])
    is_permutation = (np.abs(axes).sum(axis=0) == 1).all() and (np.abs(axes).sum(axis=1) == 1).all()
    if not is_permutation or (np.abs(step[:3, :3] - axes) @ size).max() > 0.05:
        return None
    start = step[:3, 3] + np.minimum(axes, 0) @ (size - 1)
    rounded_start = np.sign(start) * np.ceil(np.abs(start) - 0.51)  # halves round towards no shift
    if np.abs(start - rounded_start).max() > tolerance:
        return None
    reordered = image.array.T.transpose(np.abs(axes).argmax(axis=1))
    reordered = np.flip(reordered, tuple(np.flatnonzero(axes.sum(axis=1) < 0).tolist())).T
    result = np.zeros(grid.shape, image.array.dtype)
    offsets = rounded_start[::-1].astype(int)
    low, high = np.maximum(offsets, 0), np.minimum(offsets + reordered.shape, result.shape)
    if (high > low).all():
        result[tuple(map(slice, low, high))] = reordered[tuple(map(slice, low - offsets, high - offsets))]
    return result


def is_overlapping(first: Grid, second: Grid) -> bool:
    """Return whether the bounding box of `second`, along the axes of `first`, intersects `first`."""
    indices = first.to_index(second.compute_corners())
    size = np.array(first.shape[::-1])
    return bool((indices.max(axis=0) > -1).all() and (indices.min(axis=0) < size).all())


def read_window(volume: Volume, grid: Grid, window: tuple[slice, ...]) -> Array:
    """Read `volume` on the part `window` of `grid`. If the grids match, only those slices are decoded."""
    if volume.grid.matches(grid):
        return volume.read(range(grid.shape[0])[window[0]])[:, window[1], window[2]]
    return resample_image(volume.load(), grid.crop(window)).array
