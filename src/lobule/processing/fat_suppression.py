"""Whether fat is suppressed in a T1-weighted volume, from its pixels."""

import cv2
import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.mri import Volume
from lobule.processing.contrast import (
    TISSUE_FRACTION,
    blur_slices,
    compute_correlation,
    measure_structure_correlation,
    sample_volume,
    select_slices,
)

MIN_SCORE = 0.5  # A total score nearer to 0 than this is undecided.
DECISIVE_SCORE = 1.5  # For a single volume, the skin alone decides beyond this.
# The skin blurs into the fat at coarse pixels, which moves and widens the boundary of `fat_brightness`.
PIXEL_SIZES_MM = (1.2, 2.0)
BRIGHTNESS_BOUNDARIES = (0.78, 0.83)
BRIGHTNESS_WIDTHS = (0.05, 0.1)
SKEW_BOUNDARY, SKEW_WIDTH = 0.04, 0.25
ENHANCEMENT_BOUNDARY, ENHANCEMENT_WIDTH = 0.03, 0.15
MIN_STRUCTURE_CORRELATION = 0.7  # Below this, motion dominates the difference between two phases.
MIN_ZONE_PIXELS = 500


def is_fat_suppressed(volume: Volume, enhanced: Volume | None = None) -> bool | None:
    """Return whether fat is suppressed in `volume`, or None if the evidence is weak or conflicting.

    Three signs of suppression are added up: the fat under the skin is darker than the skin and glands;
    the structures within the breast are brighter than their background; and the brighter tissue enhances.

    Args:
        volume: A T1-weighted volume; for DCE, the pre-contrast phase.
        enhanced: A post-contrast phase of the same series.
    """
    score = 0.0
    if (brightness := measure_fat_brightness(volume)) is not None:
        pixel_mm = max(volume.grid.spacing[1:])
        boundary = np.interp(pixel_mm, PIXEL_SIZES_MM, BRIGHTNESS_BOUNDARIES)
        score = float((boundary - brightness) / np.interp(pixel_mm, PIXEL_SIZES_MM, BRIGHTNESS_WIDTHS))
    if enhanced is not None or abs(score) < DECISIVE_SCORE:
        score += _score_breast_interior(volume, enhanced)
    return score > 0 if abs(score) >= MIN_SCORE else None


def _orient_front_to_back(planes: Array, grid: Grid) -> tuple[Array, float]:
    """Return `planes` with the last axis running from anterior to posterior, and its spacing on `grid`."""
    posterior = grid.affine[1, 1::-1] / grid.spacing[1:]  # Of a step to the next row, and the next column.
    axis = int(np.abs(posterior).argmax())
    oriented = np.moveaxis(planes, axis + 1, 2)[..., :: 1 if posterior[axis] >= 0 else -1]
    return np.ascontiguousarray(oriented), grid.spacing[axis + 1]


def measure_fat_brightness(volume: Volume) -> float | None:
    """Return the subcutaneous fat's signal over that of the brightest tissue near it; None without skin.

    The comparison is along short rays from the front, so that the coil's shading cancels.
    """
    planes = volume.read(select_slices(volume.grid, 9)[1:-1] or [0]).astype(np.float32)
    planes = np.stack([cv2.blur(plane, (2, 2)) for plane in planes])
    oriented, pixel_mm = _orient_front_to_back(planes, volume.grid)
    rays = oriented.reshape(-1, oriented.shape[2])
    skin = (rays > 1.5 * TISSUE_FRACTION * np.percentile(rays[::2, ::2], 98)).argmax(axis=1)
    depths = np.arange(max(2, round(25 / pixel_mm)))
    entering = np.flatnonzero((skin > 0) & (skin + len(depths) <= rays.shape[1]))
    if len(entering) < 20:
        return None
    profiles = rays[entering[:, None], skin[entering, None] + depths]
    fat = profiles[:, int(4 / pixel_mm) : int(8 / pixel_mm) + 1].mean(axis=1)
    return float(np.median(fat / profiles.max(axis=1)))


def _find_anterior_zone(sample: Array) -> Array:
    """Return the tissue up to 40 mm under the anterior skin, in the anterior 40% of the body."""
    tissue = sample > max(2.5 * np.percentile(sample, 10), 0.1 * np.percentile(sample, 98))
    closed = (cv2.morphologyEx(plane.view(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3))) for plane in tissue)
    interior = np.stack([cv2.erode(plane, np.ones((5, 5))) for plane in closed]) > 0
    counts = interior.sum(axis=(0, 1))
    return interior & (interior.cumsum(axis=2) <= 16) & (counts.cumsum() <= 0.4 * counts.sum())


def _score_breast_interior(volume: Volume, enhanced: Volume | None) -> float:
    """Return the evidence from the skew of local contrast, and from its correlation with enhancement."""
    pre, _ = _orient_front_to_back(sample_volume(volume), volume.grid)
    zone = _find_anterior_zone(pre)
    if zone.sum() < MIN_ZONE_PIXELS:
        return 0.0
    weights = zone.astype(np.float32)
    total_weights = blur_slices(weights, 5)[zone]

    def compute_local_mean(sample: Array) -> Array:
        return blur_slices(sample * weights, 5)[zone] / total_weights

    background = np.maximum(compute_local_mean(pre), 1e-12)
    contrast = pre[zone] / background - 1
    low, median, high = np.percentile(contrast, [3, 50, 97])
    if high - low < 0.1:
        return 0.0
    score = float((high + low - 2 * median) / (high - low) - SKEW_BOUNDARY) / SKEW_WIDTH
    if enhanced is not None:
        post, _ = _orient_front_to_back(sample_volume(enhanced, grid=volume.grid), volume.grid)
        if measure_structure_correlation(pre, post) >= MIN_STRUCTURE_CORRELATION:
            enhancement = ((post - pre)[zone] - compute_local_mean(post - pre)) / background
            score += (compute_correlation(contrast, enhancement) - ENHANCEMENT_BOUNDARY) / ENHANCEMENT_WIDTH
    return score
