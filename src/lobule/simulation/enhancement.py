"""Synthetic contrast enhancement on real 2D slices. Lengths are in pixels of about 1 mm."""

import cv2
import numpy as np

from lobule.core.grid import Array


def synthesize_enhancement(pre: Array, tumor_mask: Array, rng: np.random.Generator) -> Array:
    """Create early and late phases for a fat-suppressed pre-contrast slice.

    Args:
        pre: The slice, scaled so that bright tissue is about 1.
        tumor_mask: The boolean mask of its tumour, which must not be empty.
        rng: The source of the kinetics, the background enhancement and the noise.

    Returns:
        The pre-contrast, early and late phases, as (3, rows, columns).
    """
    uniform = rng.uniform
    smoothed = _blur(pre, 1)
    water_signal = max(float(np.median(smoothed[tumor_mask])), 0.3)
    water_fraction = ((smoothed / water_signal - uniform(0.3, 0.6)) / 0.4).clip(0, 1)

    background_level = np.exp(uniform(np.log(0.05), np.log(0.6)))
    background = background_level * np.exp(uniform(0.1, 0.5) * _sample_noise(pre, uniform(1.5, 6), rng))
    foci = (_sample_noise(pre, uniform(0.9, 1.6), rng) - uniform(0.8, 3)).clip(0, 1)
    background = (background + uniform(0, 1.2) * foci) * water_fraction + uniform(0, 0.1)
    skin_depth = cv2.distanceTransform((smoothed > 0.15 * water_signal).view(np.uint8), cv2.DIST_L2, 3)
    background += uniform(0, 0.9) * uniform() * (uniform(2.5, 5) - skin_depth).clip(0, 1) * water_fraction

    tumor_level = max(np.exp(uniform(np.log(0.55), np.log(2.2))), 2 * background_level)
    tumor = tumor_level * np.exp(uniform(0.05, 0.3) * _sample_noise(pre, uniform(1, 4), rng))
    if uniform() < 0.4:
        tumor_depth = cv2.distanceTransform(tumor_mask.view(np.uint8), cv2.DIST_L2, 3)
        necrosis = (tumor_depth + 1.5 * _sample_noise(pre, 3, rng) - uniform(2.5, 7)) / uniform(1, 4)
        tumor *= 1 - uniform(0.5, 1) * necrosis.clip(0, 1)
    tumor_fraction = _blur(tumor_mask, uniform(0.5, 1.3))
    tumor_rise = tumor * tumor_fraction * (0.7 * smoothed + 0.3 * water_signal)
    background_rise = background * (1 - tumor_fraction) * smoothed

    late_ratio = uniform(0.75, 1.25) * np.exp(0.08 * _sample_noise(pre, 2, rng))
    early = pre + tumor_rise + background_rise
    late = pre + late_ratio * tumor_rise + uniform(1, 1.8) * background_rise
    phases = np.stack([pre, early, late]) + rng.normal(0, uniform(0.01, 0.07), (3, *pre.shape))
    return np.abs(phases).astype(np.float32)


def add_vessels(phases: Array, tumor_fraction: Array, rng: np.random.Generator) -> None:
    """Draw enhancing vessels into (3, rows, columns) `phases` in place, outside the tumour.

    Some start at the tumour, so that a network learns not to extend its mask along them.
    """
    uniform = rng.uniform
    canvas = np.zeros(tumor_fraction.shape, np.uint8)
    tumor_points = np.argwhere(tumor_fraction > 0.5)[:, ::-1]
    for _ in range(rng.integers(1, 4)):
        is_attached = len(tumor_points) and uniform() < 0.5
        start = rng.choice(tumor_points) if is_attached else uniform(0, 1, 2) * canvas.shape[::-1]
        diameter = int(rng.choice([1, 2, 3, 4, 5], p=[0.3, 0.25, 0.2, 0.15, 0.1]))
        # A short vessel is one that leaves the slice. A short, thick one would look like a mass.
        distances = np.arange(0, uniform(max(2, 8 * diameter - 14), 80), 1.0)
        angles = uniform(0, 2 * np.pi) + uniform(-0.03, 0.03) * distances
        angles += uniform(0, 1.1) * np.sin(distances / uniform(3, 12) + uniform(0, 2 * np.pi))
        path = start + np.cumsum(np.stack([np.cos(angles), np.sin(angles)], axis=1), axis=0)
        points = [(path * 8).astype(np.int32)]
        cv2.polylines(canvas, points, False, int(rng.integers(130, 256)), diameter, cv2.LINE_8, 3)
    vessel_fraction = _blur(canvas / 255, uniform(0.4, 0.9)) * (1 - tumor_fraction)
    _blend_structure(phases, vessel_fraction, late_ratio=uniform(0.65, 1.05), rng=rng)


def add_lymph_node(phases: Array, tumor_fraction: Array, rng: np.random.Generator) -> None:
    """Draw an enhancing oval with a fatty hilum into `phases` in place, if a random position lies in fat."""
    uniform = rng.uniform
    center = uniform(0.1, 0.9, 2) * tumor_fraction.shape
    rows, columns = np.indices(tumor_fraction.shape) - center[:, None, None]
    angle, radius = uniform(0, 2 * np.pi), uniform(3, 8)
    along = (rows * np.cos(angle) + columns * np.sin(angle)) / radius
    across = (columns * np.cos(angle) - rows * np.sin(angle)) / (radius * uniform(0.5, 0.8))
    oval = np.hypot(along, across)
    surroundings = oval < 1.6
    if tumor_fraction[surroundings].any() or np.percentile(phases[0][surroundings], 90) > 0.6:
        return
    hilum = np.hypot(along / uniform(0.4, 0.65), (across - uniform(0.3, 0.7)) / 0.7) < 1
    _blend_structure(phases, _blur((oval < 1) & ~hilum, 0.6), late_ratio=uniform(0.65, 1), rng=rng)


def _blend_structure(phases: Array, fraction: Array, late_ratio: float, rng: np.random.Generator) -> None:
    pre, rise = rng.uniform(0.4, 1.1), rng.uniform(0.8, 2.6)
    signals = pre * (1 + rise * np.array([0, 1, late_ratio]))
    in_tissue = _blur(phases[0], 1) > 0.06
    phases += (fraction * in_tissue * (signals[:, None, None] - phases)).astype(np.float32)


def _blur(image: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma)


def _sample_noise(image: Array, sigma: float, rng: np.random.Generator) -> Array:
    """Smooth noise with the shape of `image` and unit variance."""
    noise = _blur(rng.standard_normal(image.shape, np.float32), sigma)
    return noise / noise.std()
