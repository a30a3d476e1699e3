"""The apparent diffusion coefficient (ADC)."""

from collections.abc import Sequence

import numpy as np

from lobule.core.image import Image, LabelMap
from lobule.core.mri import MriStudy, Volume
from lobule.processing.resampling import resample_image

MIN_B_VALUE_RANGE = 100  # s/mm²; a fit over a narrower range is dominated by noise


def fit_adc(volumes: Sequence[Volume]) -> Image:
    """Return the least-squares slope of log signal against b-value, in 10⁻⁶ mm²/s."""
    b_values = np.array([volume.b_value for volume in volumes], np.float64)
    weights = (b_values.mean() - b_values) / (b_values.var() * len(volumes)) * 1e6
    grid = volumes[0].grid
    adc = np.zeros(grid.shape, np.float32)
    has_signal = np.ones(grid.shape, bool)
    for weight, volume in zip(weights.tolist(), volumes, strict=True):
        values = volume.load().array.astype(np.float32)
        has_signal &= values > 0
        adc += weight * np.log(values, out=np.zeros_like(values), where=values > 0)
    return Image(np.where(has_signal, np.maximum(adc, 0), np.float32(0)), grid)


def select_diffusion_volumes(study: MriStudy) -> list[Volume]:
    """Return the first DWI volumes that share a grid and have distinct b-values, or an empty list."""
    candidates = [
        volume
        for series in study.get_usable_series("dwi")
        for volume in series.volumes
        if volume.b_value is not None
    ]
    for first in candidates:
        # Prefer a single series, because separate series may differ in gain.
        same_series = [volume for volume in candidates if volume.series == first.series]
        for volumes in (same_series, [volume for volume in candidates if volume.grid.matches(first.grid)]):
            if np.ptp([volume.b_value or 0 for volume in volumes]) >= MIN_B_VALUE_RANGE:
                return volumes
    return []


def compute_adc_map(study: MriStudy) -> Image | None:
    """Return the fitted ADC map, or without b-values the scanner's, in 10⁻⁶ mm²/s; None if there is none."""
    if volumes := select_diffusion_volumes(study):
        return fit_adc(volumes)
    for series in study.get_usable_series("adc"):
        image = series.volumes[0].load()
        if (image.array > 0).any():
            # Vendors' units differ by powers of 1000, and the ADC of any tissue is near 10⁻³ mm²/s.
            typical = float(np.percentile(image.array[image.array > 0], 75))
            return Image(image.array * np.float32(1000.0 ** round(np.log10(1000 / typical) / 3)), image.grid)
    return None


def measure_adc(adc: Image, mask: LabelMap) -> float | None:
    """Return the median within `mask` in 10⁻³ mm²/s, or None if half of it or more has no DWI signal."""
    values = resample_image(LabelMap(adc.array, adc.grid), mask.grid).array[mask.array]
    return round(float(np.median(values[values > 0])) / 1000, 3) if (values > 0).mean() >= 0.5 else None
