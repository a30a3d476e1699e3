"""Completing a study from its pixels: DCE phases, b-values, fat suppression and contrast state."""

from dataclasses import replace

from lobule.core.errors import InputError
from lobule.core.mri import IMAGE_ROLES, MriReadOptions, MriStudy, Series
from lobule.core.warnings import WarningMessage
from lobule.io.mri.dce import assemble_dce
from lobule.io.mri.names import is_named_post_contrast
from lobule.io.mri.timing import ACQUISITION_CLOCK, MAX_INTERVAL_S
from lobule.processing.contrast import MIN_ARRIVAL_RISE, measure_net_rise, sample_volume
from lobule.processing.fat_suppression import is_fat_suppressed


def complete_series(study: MriStudy, options: MriReadOptions) -> MriStudy:
    """Implement `io.discovery.complete_study`."""
    study = replace(study, series=[_with_b_values(series, options) for series in study.series])
    study = assemble_dce(study, options)
    dce_suppression = _detect_dce_suppression(study, options)
    all_series = []
    for series in study.series:
        fat_suppressed = (
            _detect_suppression(series, study, options) if series.role != "dce" else dce_suppression
        )
        protocol = replace(series.protocol, fat_suppressed=fat_suppressed)
        all_series.append(replace(series, protocol=protocol, post_contrast=_is_post_contrast(series, study)))
    warnings = list(study.warnings)
    frames = {series.frame_of_reference for role in IMAGE_ROLES for series in study.get_usable_series(role)}
    if len(frames - {""}) > 1:
        text = "The series differ in frame of reference, so the patient may have moved between them."
        warnings.append(WarningMessage("frame_of_reference_mismatch", text))
    return replace(study, series=all_series, warnings=warnings)


def _with_b_values(series: Series, options: MriReadOptions) -> Series:
    """Apply the user's b-values, or discard those that cannot tell the volumes apart."""
    b_values = [volume.b_value for volume in series.volumes]
    notes = list(series.notes)
    if series.number in options.b_values:
        b_values = list(options.b_values[series.number])
        if len(b_values) != len(series.volumes):
            raise InputError(f"series {series.number} has {len(series.volumes)} volumes, not {len(b_values)}")
    elif series.role != "dwi" or series.problem or len(b_values) < 2:
        return series
    elif len(set(b_values)) == 1:
        b_values = [None] * len(b_values)
        notes.append("its volumes do not differ in b-value, so which is which is unknown; see --b-values")
    else:
        b_values = [b_value or 0.0 for b_value in b_values]  # Some vendors omit the b-value where it is 0.
    volumes = [replace(volume, b_value=value) for volume, value in zip(series.volumes, b_values, strict=True)]
    return replace(series, volumes=volumes, notes=notes)


def _detect_dce_suppression(study: MriStudy, options: MriReadOptions) -> bool | None:
    """Return one answer for all DCE series, which share a sequence."""
    members = study.get_usable_series("dce")
    if not members or options.fat_suppressed is not None:
        return options.fat_suppressed
    if (stated := members[0].protocol.fat_suppressed) is not None:
        return stated
    if study.has_dce:
        return is_fat_suppressed(study.phases[0].volume, study.phases[-1].volume)
    return is_fat_suppressed(members[0].volumes[0])


def _detect_suppression(series: Series, study: MriStudy, options: MriReadOptions) -> bool | None:
    if series.role not in ("t1", "t2") or series.problem or not series.volumes:
        return series.protocol.fat_suppressed
    if series.role == "t1" and options.fat_suppressed is not None and not study.get_usable_series("dce"):
        return options.fat_suppressed
    if series.protocol.fat_suppressed is not None:
        return series.protocol.fat_suppressed
    return is_fat_suppressed(series.volumes[0])


def _is_post_contrast(series: Series, study: MriStudy) -> bool:
    """Return whether there is positive evidence that the series' first volume follows the injection."""
    if series.role not in ("dce", "t1") or series.problem or not series.volumes:
        return False
    volume = series.volumes[0]
    if series.role == "dce" and study.has_dce:
        return any(phase.volume is volume for phase in study.phases[1:])
    if series.role == "dce" and study.phases:
        # The order is unreliable, so compare with the other volumes.
        sample = sample_volume(volume)
        others = (
            sample_volume(phase.volume, grid=volume.grid) for phase in (*study.baselines, *study.phases)
        )
        if any(measure_net_rise(other, sample) >= MIN_ARRIVAL_RISE for other in others):
            return True
    elif study.has_dce:
        pre, post = (phase.volume.clocks.get(ACQUISITION_CLOCK) for phase in study.phases[:2])
        start = volume.clocks.get(ACQUISITION_CLOCK)
        if start is not None and pre is not None and post is not None and abs(start - post) < MAX_INTERVAL_S:
            if pre < post < start:
                return True
            if start < pre:
                return False
    return series.post_contrast or (len(series.volumes) == 1 and is_named_post_contrast(series.description))
