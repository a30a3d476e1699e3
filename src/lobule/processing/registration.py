"""Motion correction between DCE phases.

Intensity-based registration shrinks a lesion, because that makes the phases more similar. Enhancing voxels
are therefore masked out, and take the displacement of the surrounding tissue.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.processing.filters import blur_volume, dilate_volume
from lobule.processing.resampling import resample_image

LEVELS = ((6.0, 20), (4.0, 10), (3.0, 8))  # voxel size in mm, and iterations
SMOOTHING_VOXELS = 3.0  # The displacement field is smooth at the scale of a lesion.
DEMONS_SMOOTHING_VOXELS = 1.2  # The sigma of the field's regularization after each iteration.
MAX_DEMONS_STEP_VOXELS = 0.5
SLAB_PIXELS = 1 << 16  # Small slices are warped together, up to this size, which fits the CPU cache.
MAX_SLAB_SLICES = 16  # `cv2.remap` takes at most 32,767 rows.
MIN_ENHANCEMENT_RATIO = 1.6  # to the brightest neighbor in the other phase; less would mask normal FGT
MIN_DISPLACEMENT_MM = 0.15  # For a smaller displacement, resampling would only blur.


def estimate_motion(fixed: Image, moving: Image) -> list[Image]:
    """Return the displacement from `fixed` to `moving`, in mm along each array axis."""
    finest = fixed.grid.with_spacing((LEVELS[-1][0],) * 3)
    pair = [resample_image(image, finest) for image in (fixed, moving)]
    field: list[Image] = []
    for spacing, iterations in LEVELS:
        grid = fixed.grid.with_spacing((spacing,) * 3)
        if field:
            field = [_upsample_component(component, grid) for component in field]
        else:
            field = [Image(np.zeros(grid.shape, np.float32), grid) for _ in range(3)]
        if min(grid.shape) < 4:
            continue
        target, source = (resample_image(image, grid) for image in pair)
        contrasts, weight = _compute_local_contrast(target.array, warp_image(source, field).array)
        step = _run_demons(contrasts[0], contrasts[1], iterations)
        # Normalized convolution: masked voxels take the displacement of their surroundings.
        total = blur_volume(weight, SMOOTHING_VOXELS) + 1e-3
        field = [
            Image(component.array + blur_volume(shift * weight, SMOOTHING_VOXELS) * (spacing / total), grid)
            for component, shift in zip(field, step, strict=True)
        ]
    return field


def _run_demons(fixed: Array, moving: Array, iterations: int) -> list[Array]:
    """Return the displacement in voxels along each array axis, by demons with symmetric forces.

    The update is that of ITK's FastSymmetricForcesDemonsRegistrationFilter, which is several times slower.
    """
    shifts = [np.zeros(fixed.shape, np.float32) for _ in range(3)]
    warped = moving
    slabs = _list_slabs(fixed.shape)
    for iteration in range(iterations):
        if iteration:
            warped = np.concatenate(
                [_warp_slab(moving, slab.start, [shift[slab] for shift in shifts]) for slab in slabs]
            )
        gradients, difference = np.gradient(fixed + warped), fixed - warped
        denominator = (difference / MAX_DEMONS_STEP_VOXELS) ** 2 + 1e-9
        for gradient in gradients:
            denominator += gradient**2
        # A boundary voxel has no force: nothing would oppose its drift out of the volume.
        gain = np.pad((2 * difference / denominator)[1:-1, 1:-1, 1:-1], 1)
        shifts = [
            blur_volume(shift + gain * gradient, DEMONS_SMOOTHING_VOXELS)
            for shift, gradient in zip(shifts, gradients, strict=True)
        ]
    return shifts


def _list_slabs(shape: Sequence[int]) -> list[slice]:
    slice_count = int(np.clip(SLAB_PIXELS // (shape[1] * shape[2]), 1, MAX_SLAB_SLICES))
    return [slice(start, start + slice_count) for start in range(0, shape[0], slice_count)]


def _warp_slab(volume: Array, start: int, shifts: Sequence[Array]) -> Array:
    """Sample the slices of `volume` from `start`, displaced by `shifts` in voxels along each axis."""
    shape = shifts[0].shape
    slices, rows, columns = np.ix_(*(np.arange(size, dtype=np.float32) for size in shape))
    # OpenCV warps planes, so the slices are stacked as the rows of one plane.
    slice_shift, row_map, column_map = (
        values.reshape(-1, shape[2])
        for values in (
            shifts[0],
            (shifts[1] + rows).clip(0, shape[1] - 1) + slices * shape[1],
            shifts[2] + columns,
        )
    )
    result = np.zeros(slice_shift.shape, np.float32)
    for offset in range(int(np.floor(slice_shift.min())), int(np.ceil(slice_shift.max())) + 1):
        source = volume.take(np.arange(shape[0]) + start + offset, axis=0, mode="clip")
        source = source.reshape(result.shape).astype(np.float32, copy=False)
        warped = cv2.remap(source, column_map, row_map, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        weight = 1 - np.abs(slice_shift - offset)
        result += warped * cv2.threshold(weight, 0, 0, cv2.THRESH_TOZERO)[1]
    return result.reshape(shape)


def _compute_local_contrast(fixed: Array, moving: Array) -> tuple[list[Array], Array]:
    """Return both phases as local contrast with enhancement masked out, and a weight for each voxel."""
    noise_floor = 0.1 * float(np.percentile(moving, 99)) + 1e-12
    is_enhancing = (fixed > MIN_ENHANCEMENT_RATIO * np.maximum(dilate_volume(moving), noise_floor)) | (
        moving > MIN_ENHANCEMENT_RATIO * np.maximum(dilate_volume(fixed), noise_floor)
    )
    unmasked = 1 - dilate_volume(is_enhancing.astype(np.float32))
    coverage = blur_volume(unmasked, 1.5) + 1e-3
    contrasts = []
    for image in (fixed, moving):
        detail = (image - blur_volume(image * unmasked, 1.5) / coverage) * unmasked
        contrasts.append(detail / (np.sqrt(blur_volume(detail**2, 1.5) / coverage) + 0.3 * noise_floor))
    return contrasts, unmasked * np.minimum(
        blur_volume(contrasts[0] ** 2, 1), blur_volume(contrasts[1] ** 2, 1)
    )


def _upsample_component(component: Image, grid: Grid) -> Image:
    """Resample `component` to the finer `grid`, whose edge may extend slightly further."""
    padded = component.grid.with_spacing(
        component.grid.spacing, tuple(size + 2 for size in component.grid.shape)
    )
    return resample_image(Image(np.pad(component.array, 1, "edge"), padded), grid)


def compute_motion_magnitude(field: list[Image]) -> float:
    """Return the 99th percentile of the displacement in mm."""
    return float(np.sqrt(np.percentile(sum(component.array**2 for component in field), 99)))


def warp_image(image: Image, field: list[Image]) -> Image:
    """Apply `field` with linear interpolation, slice by slice, so that it is never held at full size."""
    if compute_motion_magnitude(field) < MIN_DISPLACEMENT_MM:
        return image
    grid = image.grid
    values = np.ascontiguousarray(image.array)  # `take` would copy a strided array on each call.
    coarse = np.stack(
        [component.array / spacing for component, spacing in zip(field, grid.spacing, strict=True)], axis=-1
    )
    to_field = np.linalg.inv(field[0].grid.affine) @ grid.affine
    result = np.empty(grid.shape, np.float32)
    for index in range(grid.shape[0]):
        position = np.clip(to_field[2, 2] * index + to_field[2, 3], 0, len(coarse) - 1)
        fraction = np.float32(position % 1)
        plane = (1 - fraction) * coarse[int(position)] + fraction * coarse[
            min(int(position) + 1, len(coarse) - 1)
        ]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        shifts = [
            cv2.warpAffine(
                component,
                to_field[:2, [0, 1, 3]],
                grid.shape[:0:-1],
                flags=flags,
                borderMode=cv2.BORDER_REPLICATE,
            )[None]
            for component in cv2.split(plane)
        ]
        result[index] = _warp_slab(values, index, shifts)[0]
    return Image(result, grid)


def correct_motion(fixed: Image, moving: Image) -> tuple[Image, float]:
    """Return `moving` registered to `fixed`, and the 99th percentile of its displacement in mm."""
    moving = resample_image(moving, fixed.grid)
    field = estimate_motion(fixed, moving)
    return warp_image(moving, field), compute_motion_magnitude(field)
