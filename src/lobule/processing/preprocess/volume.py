"""The input of an MRI network at a fixed voxel spacing. Training and inference both use this module."""

from collections.abc import Sequence

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.processing.filters import blur_volume, find_mask_window
from lobule.processing.resampling import resample_image

REFERENCE_PERCENTILE = 97  # of the first channel; normalized to 1
MAX_NORMALIZED_INTENSITY = 12
MAX_PERCENTILE_SAMPLES = 200_000
POINT_CHANNEL = "point"
POINT_RADIUS_MM = 12  # The point channel falls linearly from 1 at the point to 0 at this distance.
# The context of the FGT stage: the two adjacent slices, and the breast mask blurred by `DEPTH_SIGMA_MM`.
CONTEXT_CHANNELS = ("previous_slice", "next_slice", "depth")
DEPTH_SIGMA_MM = 8


def compute_network_grid(grid: Grid, view: str, spacing: Sequence[float]) -> Grid:
    """Return the grid on which a network sees an image, independent of the image's storage order.

    Args:
        grid: The image's grid.
        view: `volume` for canonical axes, or `slices` for the acquisition plane.
        spacing: In mm, in array order. Slices are never made thinner than they were acquired.
    """
    if view == "volume":
        return grid.to_canonical().with_spacing(tuple(spacing))
    slice_grid = compute_slice_grid(grid)
    return slice_grid.with_spacing((max(slice_grid.spacing[0], spacing[0]), *spacing[1:]))


def compute_slice_grid(grid: Grid) -> Grid:
    """Return the same voxels in a fixed order, with slices in the acquisition plane."""
    canonical = grid.to_canonical()
    # The factor resolves nearly isotropic voxels in favour of axial slices.
    normal_axis = 0 if grid.shape[0] == 1 else int(np.argmax(np.multiply(canonical.spacing, (1.05, 1, 1))))
    return move_axis_first(canonical, normal_axis)


def move_axis_first(grid: Grid, axis: int) -> Grid:
    """Return the same voxels with the array axis `axis` as the slice axis."""
    order = [axis, *(other_axis for other_axis in range(3) if other_axis != axis)]
    affine = grid.affine[:, [*(2 - array_axis for array_axis in order[::-1]), 3]]
    return Grid(tuple(grid.shape[array_axis] for array_axis in order), affine)


def to_slice_stack(array: Array, grid: Grid) -> Array:
    """Reorder `array` to `compute_slice_grid(grid)`. A 2D image becomes one slice."""
    if grid.ndim == 2:
        return array[None]
    return resample_image(Image(array, grid), compute_slice_grid(grid)).array


def compute_bounding_slices(mask: Image, grid: Grid, margin_mm: float = 0) -> tuple[slice, ...]:
    """Return the window of `grid` that contains `mask`, which may lie on another grid."""
    corners = mask.grid.crop(find_mask_window(mask.array)).compute_corners()
    return grid.compute_window(np.concatenate([corners - margin_mm, corners + margin_mm]))


def normalize_intensities(images: Sequence[Image], grid: Grid, roi: Image | None = None) -> Array:
    """Resample `images` to `grid` and divide all by one factor, which preserves the ratios between phases.

    Args:
        images: The first one sets the factor: the intensity of its bright tissue.
        grid: The grid of the result.
        roi: The mask within which that intensity is measured. Default: the whole grid.

    Returns:
        Shape (images, slices, rows, columns).
    """
    stack = np.stack([resample_image(image, grid).array for image in images], dtype=np.float32)
    roi_mask = None if roi is None else resample_image(roi, grid).array > 0
    values = stack[0][roi_mask] if roi_mask is not None and roi_mask.any() else stack[0].ravel()
    stride = max(1, len(values) // MAX_PERCENTILE_SAMPLES) | 1
    reference = float(np.percentile(values[::stride], REFERENCE_PERCENTILE)) or float(stack.max()) or 1.0
    stack *= np.float32(1 / reference)
    return stack.clip(0, MAX_NORMALIZED_INTENSITY, out=stack)


def create_fgt_inputs(
    image: Image, grid: Grid, breast: Image, fat_suppressed: bool | None, has_context: bool
) -> Array:
    """Return the FGT stage's inputs on `grid`: the signal, the polarity, and optionally `CONTEXT_CHANNELS`.

    The polarity is constant: 1 if FGT is brighter than fat, −1 if it is darker, and 0 if unknown.
    """
    signal = normalize_intensities([image], grid, breast)[0]
    channels = [signal, np.full_like(signal, {True: 1, False: -1, None: 0}[fat_suppressed])]
    if has_context:
        padded = np.pad(signal, ((1, 1), (0, 0), (0, 0)), "edge")
        channels += [padded[:-2], padded[2:], blur_mask(breast, grid, DEPTH_SIGMA_MM)]
    return np.stack(channels)


def blur_mask(mask: Image, grid: Grid, sigma_mm: float) -> Array:
    """Return the Gaussian blur of `mask` on `grid`, which rises from 0.5 at the surface to 1 deep inside."""
    blurred = blur_volume(mask.array > 0, mask.grid.to_voxels(sigma_mm))
    return resample_image(Image(blurred, mask.grid), grid).array


def create_point_channel(shape: Sequence[int], spacing: Sequence[float], index: Sequence[float]) -> Array:
    """Encode a point prompt at the array position `index` as a cone of radius `POINT_RADIUS_MM`."""
    positions = np.ogrid[tuple(map(slice, shape))]
    squared_mm = sum(
        ((position - center) * step).astype(np.float32) ** 2
        for position, center, step in zip(positions, index, spacing, strict=True)
    )
    return np.maximum(1 - np.sqrt(squared_mm) / POINT_RADIUS_MM, 0)
