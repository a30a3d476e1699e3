"""Physical checks of a DCE series, which apply whatever its names and attributes say."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from lobule.core.grid import Array
from lobule.core.mri import Volume
from lobule.io.mri.repeats import count_full_scale_voxels, has_same_pixels
from lobule.processing.contrast import (
    MIN_ARRIVAL_RISE,
    IntensityRatios,
    Sample,
    measure_intensity_ratios,
    measure_negative_fraction,
    measure_net_rise,
    measure_structure_correlation,
)

MAX_NEGATIVE_FRACTION = 0.1
MIN_STRUCTURE_CORRELATION = 0.25  # Two patients reach about 0.2, and phases with severe motion about 0.4.
MIN_DICOM_STRUCTURE_CORRELATION = 0.1  # DICOM already identifies the patient.
MAX_UNENHANCED_RISE = 1.15
MAX_UNCLIPPED_VOXELS = 20  # With more voxels at its maximum, a volume was clipped.
BASELINE_RATIO = 1.05  # The typical `IntensityRatios.p10` of a post-contrast phase on the common scale.
SCALE_ADVICE = (
    "use the original intensities, --phase-scale restore to estimate the common scale, "
    "or --phase-scale keep to accept them"
)


def _describe_volume(volumes: Sequence[Volume], index: int) -> str:
    return f"DCE volume {index + 1} of {len(volumes)} (series {volumes[index].series})"


def find_copy_problem(volumes: Sequence[Volume], samples: Sequence[Sample]) -> str | None:
    """Return a message if two of `volumes`, whose samples are `samples`, are identical."""
    for first, second in combinations(range(len(volumes)), 2):
        if np.array_equal(samples[first], samples[second]) and has_same_pixels(
            volumes[first], volumes[second]
        ):
            return (
                f"{_describe_volume(volumes, second)} is a copy of volume {first + 1}, so a phase is "
                "missing; supply it, or leave out the copy with --role N=other"
            )
    return None


def find_magnitude_problem(volumes: Sequence[Volume], samples: Sequence[Sample]) -> str | None:
    """Return a message if a volume has negative values, which invalidate enhancement ratios."""
    for index, sample in enumerate(samples):
        if (fraction := measure_negative_fraction(sample)) > MAX_NEGATIVE_FRACTION:
            return (
                f"{fraction:.0%} of {_describe_volume(volumes, index)} is negative, so it is not a magnitude "
                f"image on the scanner's intensity scale, and may be standardized or subtracted; "
                f"{SCALE_ADVICE}"
            )
    return None


def find_anatomy_problem(volumes: Sequence[Volume], samples: Sequence[Sample]) -> str | None:
    """Return a message if a volume does not show the anatomy of the one before it."""
    minimum = MIN_DICOM_STRUCTURE_CORRELATION if volumes[0].headers else MIN_STRUCTURE_CORRELATION
    for index in range(1, len(samples)):
        if (correlation := measure_structure_correlation(samples[index - 1], samples[index])) < minimum:
            return (
                f"{_describe_volume(volumes, index)} does not show the same anatomy as the one before it "
                f"(correlation {correlation:.2f}), so it may be of another patient or visit, or not a "
                "magnitude image; put each study in its own directory, or leave it out with --role N=other"
            )
    return None


def find_order_problem(volumes: Sequence[Volume], samples: Sequence[Sample], pre_count: int) -> str | None:
    """Return a message if a volume has no contrast although an earlier one has."""
    for earlier, later in combinations(range(len(samples)), 2):
        is_from_baseline = earlier < pre_count
        if not (is_from_baseline or later == earlier + 1):
            continue
        if measure_net_rise(samples[later], samples[earlier]) < MIN_ARRIVAL_RISE:
            continue
        # Washout leaves some enhancement, and a drop in gain darkens all tissue alike.
        if not is_from_baseline and measure_net_rise(samples[0], samples[later]) > MAX_UNENHANCED_RISE:
            continue
        ratios = measure_intensity_ratios(samples[later], samples[earlier])
        if ratios is not None and _find_gain_change(ratios) is None:
            return (
                f"{_describe_volume(volumes, earlier)} is more enhanced than volume {later + 1}, so the "
                "phases are out of order, or come from several studies; name the files pre, post1, post2 in "
                "the right order, or give them in a manifest's pre, early and late columns"
            )
    return None


def _find_gain_change(ratios: IntensityRatios) -> float | None:
    """Return the approximate gain if no enhancement explains `ratios`.

    In nine real studies on a common scale, the median was at least 1.1 and p10 at most 1.2.
    """
    air = ratios.air or 1
    is_darker = ratios.median < 0.92 or (ratios.p10 < 0.95 and air < 0.87)
    is_brighter = ratios.p10 > 1.6 or (ratios.p10 > 1.3 and air > 1.2)
    return ratios.p10 / BASELINE_RATIO if is_darker or is_brighter else None


def find_scale_problem(volumes: Sequence[Volume], samples: Sequence[Sample], pre_count: int) -> str | None:
    """Return a message if a post-contrast volume is not on the scale of the last pre-contrast one."""
    all_ratios = {
        index: ratios
        for index in range(pre_count, len(samples))
        if (ratios := measure_intensity_ratios(samples[pre_count - 1], samples[index])) is not None
    }
    if counts := count_full_scale_voxels(volumes):
        # Clipping on a common scale saturates some voxels before contrast, and far more after it.
        is_common_clipping = MAX_UNCLIPPED_VOXELS < counts[0] < max(counts) / 2
        is_darker = any(ratios.p10 < 0.93 for ratios in all_ratios.values())
        if max(counts) <= MAX_UNCLIPPED_VOXELS or (is_darker and not is_common_clipping):
            return (
                "each DCE phase was normalized to the same maximum, so the phases do not share one intensity "
                f"scale; {SCALE_ADVICE}"
            )
    for index, ratios in all_ratios.items():
        if (gain := _find_gain_change(ratios)) is not None:
            return (
                f"the DCE phases do not share one intensity scale: non-enhancing tissue in "
                f"{_describe_volume(volumes, index)} is about {gain:.2g} times as bright as before contrast; "
                f"{SCALE_ADVICE}"
            )
    return None


def restore_common_scale(volumes: Sequence[Volume], samples: Sequence[Sample]) -> list[Volume]:
    """Return `volumes` on the scale of the first, estimated from the tissue that enhances least."""
    # Standardization moves air below 0.
    offsets = [min(0.0, float(np.percentile(sample, 1))) for sample in samples]

    def rescale_volume(volume: Volume, sample: Sample, offset: float) -> Volume:
        ratios = measure_intensity_ratios(samples[0] - offsets[0], sample - offset)
        gain = ratios.p10 if ratios is not None and ratios.p10 > 0 else 1.0

        def read_rescaled(indices: Sequence[int]) -> Array:
            return np.maximum(volume.read(indices).astype(np.float32) - offset, 0) / np.float32(gain)

        return replace(volume, read=read_rescaled)

    return list(map(rescale_volume, volumes, samples, offsets))
