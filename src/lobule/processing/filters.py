"""Filters for volumes. They use OpenCV where possible, which is several times faster than SciPy."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from lobule.core.grid import Array


def _filter_separably(
    volume: Array, kernels: Sequence[Array], apply: Callable[[Array, Array], Array]
) -> Array:
    """Apply the 2D filter `apply` with one 1D kernel along extent axis."""
    slices, rows, columns = volume.shape
    slice_kernel, row_kernel, column_kernel = kernels
    volume = apply(np.ascontiguousarray(volume).reshape(slices, -1), slice_kernel[:, None])
    volume = apply(volume.reshape(-1, columns), column_kernel[None])
    return np.stack([apply(plane, row_kernel[:, None]) for plane in volume.reshape(slices, rows, columns)])


def blur_volume(volume: Array, sigma: float | Sequence[float]) -> Array:
    """Apply a Gaussian filter, with `sigma` in voxels."""
    sigmas = np.maximum(np.broadcast_to(sigma, 3), 0.01).tolist()
    kernels = [
        cv2.getGaussianKernel(2 * int(2.5 * extent + 0.5) + 1, extent, cv2.CV_32F)[:, 0] for extent in sigmas
    ]
    return _filter_separably(
        volume.astype(np.float32, copy=False),
        kernels,
        lambda plane, kernel: cv2.filter2D(plane, -1, kernel, borderType=cv2.BORDER_REFLECT),
    )


def compute_box_mean(volume: Array, radius: Sequence[int]) -> Array:
    """Apply a mean filter, with `radius` in voxels and zero padding."""
    kernels = [np.full(2 * extent + 1, 1 / (2 * extent + 1), np.float32) for extent in radius]
    return _filter_separably(
        volume.astype(np.float32),
        kernels,
        lambda plane, kernel: cv2.filter2D(plane, -1, kernel, borderType=cv2.BORDER_CONSTANT),
    )


def dilate_volume(volume: Array, radius: int | Sequence[int] = 1) -> Array:
    """Apply a maximum filter over a box, with `radius` in voxels."""
    kernels = [np.ones(2 * extent + 1, np.uint8) for extent in np.broadcast_to(radius, 3).tolist()]
    if volume.dtype == bool:
        return _filter_separably(volume.view(np.uint8), kernels, cv2.dilate).view(bool)
    return _filter_separably(volume, kernels, cv2.dilate)


def label_components_3d(mask: Array, diagonal: bool = True) -> tuple[Array, list[tuple[slice, ...]]]:
    """Return labels from 1 in raster order, and their windows. `diagonal` selects 26-connectivity, not 6."""
    from scipy import ndimage

    # SciPy visits every voxel. Columns of the volume that are apart in its projection are labeled separately.
    structure = np.ones((3, 3, 3)) if diagonal else None
    mask = mask.astype(bool, copy=False)
    regions, _ = ndimage.label(mask.any(axis=0), np.ones((3, 3)))
    components = []
    for region, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
        column = mask[:, rows, columns] & (regions[rows, columns] == region)
        slices = find_mask_window(column)[0]
        column_labels, _ = ndimage.label(column[slices], structure)
        offsets = slices.start, rows.start, columns.start
        for label, local_window in enumerate(ndimage.find_objects(column_labels), 1):
            component = column_labels[local_window] == label
            window = tuple(
                slice(axis.start + offset, axis.stop + offset)
                for axis, offset in zip(local_window, offsets, strict=True)
            )
            row, first_column = divmod(int(component[0].argmax()), component.shape[2])
            first_voxel = window[0].start, window[1].start + row, window[2].start + first_column
            components.append((first_voxel, window, component))
    components.sort(key=lambda entry: entry[0])
    labels = np.zeros(mask.shape, np.int32)
    for label, (_, window, component) in enumerate(components, 1):
        labels[window][component] = label
    return labels, [window for _, window, _ in components]


def find_label_windows(labels: Array) -> dict[int, tuple[slice, ...]]:
    """Return the bounding window of each label above 0, in increasing order of label."""
    from scipy import ndimage

    return {label: window for label, window in enumerate(ndimage.find_objects(labels), 1) if window}


def find_mask_window(mask: Array) -> tuple[slice, ...]:
    """Return the smallest window that contains the nonzero voxels of `mask`, or all of an empty mask."""
    plane = mask.any(axis=0)
    profiles = [
        np.asarray(profile) for profile in (mask.any(axis=(1, 2)), np.any(plane, 1), np.any(plane, 0))
    ]
    return tuple(slice(int(line.argmax()), len(line) - int(line[::-1].argmax())) for line in profiles)
