"""T1-weighted contrast without fat suppression, synthesized from a real fat-suppressed volume."""

import numpy as np

from lobule.core.grid import Array
from lobule.core.image import Image
from lobule.processing.filters import blur_volume, dilate_volume

SHADING_SIGMA_MM = 20
MIN_WATER_TO_FAT_RATIO = 1.6  # in the fat-suppressed volume


def synthesize_unsuppressed_t1(
    image: Image, breast_mask: Array, fgt_mask: Array, rng: np.random.Generator
) -> Image:
    """Make fat bright and water dark, also outside the breasts, where their signal alone separates them.

    Args:
        image: A fat-suppressed T1-weighted volume.
        breast_mask: Boolean, on the grid of `image`.
        fgt_mask: The same for FGT. It must leave some fat in `breast_mask`, and must not be empty.
        rng: The source of the water signal and the noise.
    """
    signal = blur_volume(image.array.astype(np.float32), image.grid.to_voxels(0.6))
    fat_mask = breast_mask & ~fgt_mask
    # The local mean of fat follows coil shading and imperfect suppression. Far from fat it is the median.
    sigmas, median = image.grid.to_voxels(SHADING_SIGMA_MM), np.median(signal[fat_mask])
    fat_level = (blur_volume(signal * fat_mask, sigmas) + 0.002 * median) / (
        blur_volume(fat_mask, sigmas) + 0.002
    )
    ratio = signal / np.maximum(fat_level, np.finfo(np.float32).tiny)
    water_ratio = max(float(np.median(ratio[fgt_mask])), MIN_WATER_TO_FAT_RATIO)
    water_fraction = ((ratio - 1.1) / (0.85 * water_ratio - 1.1)).clip(0, 1)
    body_mask = breast_mask | (blur_volume(ratio, image.grid.to_voxels(1.5)) > 0.6)
    # At the skin, partial volume with air has the signal of suppressed fat.
    is_surface = dilate_volume(~body_mask, image.grid.to_voxel_radius(2)) & ~fat_mask
    water_signal = rng.uniform(0.2, 0.5)
    body_signal = 1 - water_fraction + water_signal * water_fraction
    tissue = np.where(is_surface, water_signal * (ratio / water_ratio).clip(0, 1), body_signal)
    noisy = blur_volume(tissue, image.grid.to_voxels(0.6)) + rng.normal(0, 0.02, tissue.shape)
    return Image(np.abs(noisy).astype(np.float32), image.grid)
