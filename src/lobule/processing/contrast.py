"""Physical checks of DCE volumes on a few coarse slices: contrast arrival, intensity scale and anatomy."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import cv2
import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.mri import Volume
from lobule.processing.resampling import resample_image

Sample = Array  # (slices, rows, columns), float32, with pixels of about `SAMPLE_PIXEL_MM`.

SAMPLE_PIXEL_MM = 2.5
SAMPLE_SLICE_COUNT = 12  # Enough to see contrast arrive, unless only one small spot enhances.
TISSUE_FRACTION = 0.2  # Of the brightest tissue; anything darker is air or noise.
MIN_ARRIVAL_RISE = 1.4  # Motion does not explain a net rise this large.

# Several checks read the same sample. It is retained for as long as its volume is.
_default_samples: WeakKeyDictionary[Volume, Sample] = WeakKeyDictionary()


class IntensityRatios(NamedTuple):
    """Percentiles in tissue of a later volume over an earlier one, and the ratio of their noise in air."""

    p10: float
    p25: float
    median: float
    p90: float
    air: float | None


def select_slices(grid: Grid, count: int | None) -> list[int]:
    """Return the indices of `count` evenly spaced slices, or of all slices if it is None."""
    total = grid.shape[0]
    count = count or total
    return np.unique(((np.arange(count) + 0.5) * total / count).astype(int)).tolist()


def sample_volume(volume: Volume, count: int | None = SAMPLE_SLICE_COUNT, grid: Grid | None = None) -> Sample:
    """Return `count` slices of `volume`, or all if it is None, resampled to `grid` and then downsampled."""
    if count != SAMPLE_SLICE_COUNT or not (grid is None or volume.grid.matches(grid)):
        return _read_sample(volume, count, grid or volume.grid)
    if volume not in _default_samples:
        _default_samples[volume] = _read_sample(volume, count, volume.grid)
    return _default_samples[volume]


def _read_sample(volume: Volume, count: int | None, grid: Grid) -> Sample:
    indices = select_slices(grid, count)
    if volume.grid.matches(grid):
        planes = volume.read(indices)
    else:
        planes = resample_image(volume.load(), grid).array[indices]
    size = [
        min(length, max(16, round(length * spacing / SAMPLE_PIXEL_MM)))
        for length, spacing in zip(grid.shape[:0:-1], grid.spacing[:0:-1], strict=True)
    ]
    return np.stack(
        [cv2.resize(plane.astype(np.float32), size, interpolation=cv2.INTER_AREA) for plane in planes]
    )


def blur_slices(sample: Sample, sigma: float) -> Sample:
    """Return `sample` with a Gaussian blur of `sigma` pixels within each slice."""
    return np.stack([cv2.GaussianBlur(plane, (0, 0), sigma) for plane in sample])


def _estimate_tissue_level(sample: Sample) -> float:
    return float(np.percentile(sample[:, ::2, ::2], 98))


def _find_body(sample: Sample) -> Array:
    return sample > TISSUE_FRACTION * _estimate_tissue_level(sample)


def compute_correlation(first: Array, second: Array) -> float:
    """Return Pearson's correlation of two arrays; 0 if either is constant."""
    first, second = (values - values.mean() for values in (first, second))
    scale = float(np.sqrt(np.square(first).mean())) * float(np.sqrt(np.square(second).mean()))
    return float((first * second).mean()) / scale if scale else 0.0


def _measure_rise(earlier: Sample, later: Sample) -> float:
    """Return the ratio of the most enhancing tissue to the brightest of its earlier neighbours."""
    kernel = np.ones((3, 3), np.uint8)
    reference = np.stack([cv2.dilate(plane, kernel) for plane in earlier])
    ratios = later / np.maximum(reference, 2 * TISSUE_FRACTION * _estimate_tissue_level(earlier) + 1e-12)
    rank = min(ratios.size, max(2, ratios.size // 10_000))
    return float(np.partition(ratios.ravel(), -rank)[-rank])


def measure_net_rise(earlier: Sample, later: Sample) -> float:
    """Return the peak enhancement ratio, discounted for motion, which darkens as much as it brightens."""
    return _measure_rise(earlier, later) / max(1.0, _measure_rise(later, earlier))


def find_arrival(samples: Sequence[Sample]) -> int | None:
    """Return the number of pre-contrast samples, or None if contrast never arrives."""
    rises = [measure_net_rise(earlier, later) for earlier, later in pairwise(samples)]
    # A fast series enhances over several volumes, so the total rise counts, and not only the largest step.
    if max(*rises, measure_net_rise(samples[0], samples[-1])) < MIN_ARRIVAL_RISE:
        return None
    threshold = min(max(rises), 1 + 0.4 * (max(rises) - 1))
    return next(index for index, rise in enumerate(rises, 1) if rise >= threshold)


def _has_body_and_air(sample: Sample) -> bool:
    is_smooth = compute_correlation(sample[..., 1:], sample[..., :-1]) >= 0.5
    return is_smooth and 0.02 < _find_body(sample).mean() < 0.95


def is_subtraction(sample: Sample, original: Sample) -> bool:
    """Return whether most of the body in `original` is no brighter than air in `sample`, at any offset."""
    if not _has_body_and_air(original):
        return False
    body = _find_body(original)

    def measure_contrast(image: Sample) -> float:
        return float(np.percentile(image[body], 25) - np.median(image[~body]))

    is_dark = measure_contrast(sample) < 0.3 * measure_contrast(original)
    return is_dark and compute_correlation(sample, original) < 0.9


def measure_structure_correlation(first: Sample, second: Sample) -> float:
    """Return the correlation of detail 5 to 20 mm across. Two patients share their outline, but not that."""

    def extract_detail(sample: Sample) -> Sample:
        compressed = np.sqrt(sample - sample.min())
        return blur_slices(compressed, 1) - blur_slices(compressed, 4)

    return compute_correlation(extract_detail(first), extract_detail(second))


def measure_negative_fraction(sample: Sample) -> float:
    """Return the fraction of clearly negative pixels. A magnitude image has none."""
    return float((sample < -0.02 * np.abs(sample).max()).mean())


def measure_intensity_ratios(earlier: Sample, later: Sample) -> IntensityRatios | None:
    """Compare two samples. Fat and muscle hardly enhance, so on a common scale `p10` is close to 1.

    Returns:
        None if `earlier` shows no tissue. `air` is None if there is no air, or it was set to 0.
    """
    tissue = _find_body(earlier)
    body = tissue & (later != 0)  # Resampling leaves 0 outside the field of view.
    if not body.any():
        return None
    ratios = blur_slices(later, 1)[body] / np.maximum(blur_slices(earlier, 1)[body], 1e-12)
    air = blur_slices(tissue.astype(np.float32), 3) < 0.01
    air_ratio = None
    if air.mean() > 0.05 and (noise := np.percentile(earlier[air], 30)) > 0:
        air_ratio = float(np.percentile(later[air], 30) / noise)
    p10, p25, median, p90 = np.percentile(ratios, [10, 25, 50, 90]).tolist()
    return IntensityRatios(p10, p25, median, p90, air_ratio)
