"""Which series form the dynamic contrast-enhanced (DCE) set, in what order, and at what times."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lobule.core.errors import InputError
from lobule.core.mri import MriReadOptions, MriStudy, Phase, Protocol, Series, Volume
from lobule.core.warnings import WarningMessage
from lobule.io.mri import checks
from lobule.io.mri.geometry import is_same_slab
from lobule.io.mri.repeats import RoleChanges, find_simultaneous_volumes, has_same_pixels, select_acquisitions
from lobule.io.mri.timing import ULTRAFAST_INTERVAL_S, compute_phase_times, sort_by_time
from lobule.processing.contrast import (
    SAMPLE_SLICE_COUNT,
    Sample,
    find_arrival,
    measure_net_rise,
    sample_volume,
)

PROTOCOL_TOLERANCE = 0.1  # Scanners adjust TR, TE and flip angle slightly to stay within heating limits.
MIN_STATED_RISE = 1.15  # The rise that confirms a stated pre-contrast phase; less than is needed to find one.

Replacements = dict[Volume, Volume | None]  # None removes the volume from its series.


def assemble_dce(study: MriStudy, options: MriReadOptions) -> MriStudy:
    """Return `study` with its DCE phases or a `dce_problem`. This reads a few slices of each candidate.

    Raises:
        InputError: `pre_frames` is out of range.
    """
    changes: RoleChanges = {}
    replacements: Replacements = {}
    candidates = [select_acquisitions(group, changes) for group in _group_by_protocol(study.series)]
    candidates = _select_standard_sets([group for group in candidates if _count_volumes(group) > 1], changes)
    if len(candidates) > 1:
        listed = "; ".join(f"series {_format_numbers(members)}" for members in candidates)
        problem = (
            f"{len(candidates)} sets could be the DCE ({listed}); "
            f"choose one, as in --role {candidates[0][0].number}=dce"
        )
        study = replace(study, dce_problem=problem)
    elif candidates:
        (members,) = candidates
        study = _with_phases(study, members, options, replacements)
        reason = f"one of {_count_volumes(members)} volumes with one geometry and sequence"
        if len(members) == 1:
            reason = f"{_count_volumes(members)} volumes in one series"
        changes |= {series: ("dce", reason) for series in members if series.role != "dce"}
    elif lone := [series for series in study.series if series.role == "dce" and series not in changes]:
        problem = f"series {_format_numbers(lone)} is the only DCE volume; add the others with --role N=dce"
        study = replace(study, dce_problem=problem)
    return replace(study, series=[_update_series(series, changes, replacements) for series in study.series])


def _update_series(
    series: Series, changes: RoleChanges, replacements: Mapping[Volume, Volume | None]
) -> Series:
    role, reason = changes.get(series, (series.role, series.reason))
    volumes = [new for volume in series.volumes if (new := replacements.get(volume, volume)) is not None]
    if series.volumes and not volumes:
        return replace(series, role="other", reason="it repeats an acquisition of another series")
    notes = list(series.notes)
    if removed_count := len(series.volumes) - len(volumes):
        notes.append(f"{removed_count} volumes that repeat an acquisition excluded")
    return replace(series, role=role, reason=reason, volumes=volumes, notes=notes)


def _group_by_protocol(all_series: Sequence[Series]) -> list[list[Series]]:
    """Group T1-weighted series by sequence and geometry. Those with the role `dce` form one group."""
    named = [series for series in all_series if series.role == "dce" and series.volumes]
    groups = [named] if named else []
    for series in all_series:
        if series.role == "t1" and series.volumes and not series.has_fixed_role:
            group = next(
                (group for group in groups if any(_is_alike(series, other) for other in group)), None
            )
            if group is not None:
                group.append(series)
            elif not named:
                groups.append([series])
    return [[series for series in all_series if series in group] for group in groups]


def _is_alike(first: Series, second: Series) -> bool:
    is_same_sequence = _is_same_sequence(first.protocol, second.protocol)
    return is_same_sequence and is_same_slab(first.volumes[0].grid, second.volumes[0].grid)


def _is_same_sequence(first: Protocol, second: Protocol) -> bool:
    for name in ("repetition_time", "echo_time", "flip_angle"):
        values = getattr(first, name), getattr(second, name)
        if all(values) and max(values) - min(values) > PROTOCOL_TOLERANCE * max(values):
            return False
    if first.sequence and second.sequence and first.sequence != second.sequence:
        return False
    return all(
        getattr(first, name) == getattr(second, name)
        for name in ("spin_echo", "water_only", "fat_suppressed")
    )


def _select_standard_sets(sets: list[list[Series]], changes: RoleChanges) -> list[list[Series]]:
    """Exclude ultrafast, Dixon in-phase and spin-echo sets, each only if another set remains."""

    def compute_interval(members: list[Series]) -> float:
        starts = sort_by_time(members)[1]
        return float(np.median(np.diff(starts))) if starts else np.inf

    if standard := [members for members in sets if compute_interval(members) >= ULTRAFAST_INTERVAL_S]:
        for members in sets:
            if members not in standard:
                reason = f"ultrafast, at {compute_interval(members):.0f} s a volume"
                changes |= dict.fromkeys(members, ("other", reason))
        sets = standard
    water_grids = [
        series.volumes[0].grid for members in sets for series in members if series.protocol.water_only
    ]
    for series in (series for members in sets for series in members if water_grids):
        is_in_phase = not series.protocol.water_only and not series.has_fixed_role
        if is_in_phase and is_same_slab(series.volumes[0].grid, water_grids[0]):
            changes[series] = "t1", "Dixon in-phase; the water images are the DCE"
    sets = [[series for series in members if series not in changes] for members in sets]
    sets = [members for members in sets if _count_volumes(members) > 1]
    # Spin echo is too slow for dynamics: such a pair is a plain T1 before and after contrast.
    return [members for members in sets if not members[0].protocol.spin_echo] or sets


def _find_geometry_problem(members: Sequence[Series], options: MriReadOptions) -> str | None:
    if series := next((series for series in members if series.problem), None):
        return f"DCE series {series.number}: {series.problem}"
    volumes = [series.volumes[0] for series in members]
    shapes = {volume.grid.to_canonical().shape for volume in volumes}
    if len(shapes) == 1 or options.fill_gaps or all(series.has_fixed_role for series in members):
        return None
    number = min(volumes, key=lambda volume: np.prod(volume.grid.shape)).series
    if all(is_same_slab(volume.grid, volumes[0].grid) for volume in volumes):
        return (
            f"DCE series {number} has fewer slices than the others; export it again, leave it out with "
            f"--role {number}=other, or use --fill-gaps"
        )
    numbers = _format_numbers(members)
    return (
        f"DCE series {numbers} differ in geometry, so they may be of several patients or visits; put each "
        f"study in its own directory, or confirm them with --role {numbers.replace(' ', '')}=dce"
    )


def _with_phases(
    study: MriStudy, members: list[Series], options: MriReadOptions, replacements: Replacements
) -> MriStudy:
    """Return `study` with `members` as its phases, and add excluded or rescaled volumes to `replacements`."""
    if problem := _find_geometry_problem(members, options):
        return replace(study, dce_problem=problem)
    replacements |= dict.fromkeys(find_simultaneous_volumes(members))
    updated = (_update_series(series, {}, replacements) for series in members)
    volumes, starts = sort_by_time([series for series in updated if series.role != "other"])
    if len(volumes) > 2 and has_same_pixels(volumes[-2], volumes[-1]):
        # Data sets with three channels repeat the early phase where there is no late one.
        replacements[volumes.pop()] = None
        starts = starts and starts[:-1]
    stated_count = options.pre_frames or study.pre_frames
    if stated_count is not None and not 0 < stated_count < len(volumes):
        raise InputError(f"expected --pre-frames from 1 to {len(volumes) - 1}, found {stated_count}")

    warnings = list(study.warnings)
    samples = _sample_volumes(volumes)
    if options.phase_scale == "restore" and (
        checks.find_magnitude_problem(volumes, samples) or checks.find_scale_problem(volumes, samples, 1)
    ):
        restored = checks.restore_common_scale(volumes, samples)
        replacements |= dict(zip(volumes, restored, strict=True))
        volumes, samples = restored, _sample_volumes(restored)
        text = "The DCE phases were rescaled by non-enhancing tissue, so enhancement is approximate."
        warnings.append(WarningMessage("phase_scale_restored", text))

    pre_count = options.pre_frames or _count_pre_frames(volumes, samples, study.pre_frames)
    problem = _find_physical_problem(volumes, samples, pre_count or stated_count or 1, options)
    if pre_count is None and problem is None:
        problem = (
            f"no contrast arrives within DCE series {_format_numbers(members)}, so the pre-contrast phase "
            "may be missing; add it with --role N=dce, or use --pre-frames 1 if the first volume is before "
            "contrast"
        )
    pre_count = pre_count or 1
    phases = list(map(Phase, volumes, compute_phase_times(volumes, starts, pre_count)))
    return replace(
        study,
        phases=phases[pre_count - 1 :],
        baselines=phases[: pre_count - 1],
        dce_problem=problem,
        warnings=warnings,
    )


def _count_pre_frames(
    volumes: Sequence[Volume], samples: Sequence[Sample], stated_count: int | None
) -> int | None:
    """Return the number of pre-contrast volumes; None if contrast does not arrive, or not where stated."""

    def find_count(samples: Sequence[Sample]) -> int | None:
        if stated_count is None:
            return find_arrival(samples)
        rise = max(measure_net_rise(samples[stated_count - 1], sample) for sample in samples[stated_count:])
        return stated_count if rise >= MIN_STATED_RISE else None

    return find_count(samples) or find_count(_sample_volumes(volumes, None))


def _find_physical_problem(
    volumes: Sequence[Volume], samples: Sequence[Sample], pre_count: int, options: MriReadOptions
) -> str | None:
    should_check_scale = options.phase_scale == "check"
    return (
        checks.find_copy_problem(volumes[pre_count - 1 :], samples[pre_count - 1 :])
        or (checks.find_magnitude_problem(volumes, samples) if should_check_scale else None)
        or checks.find_anatomy_problem(volumes, samples)
        or checks.find_order_problem(volumes, samples, pre_count)
        or (checks.find_scale_problem(volumes, samples, pre_count) if should_check_scale else None)
    )


def _sample_volumes(volumes: Sequence[Volume], slice_count: int | None = SAMPLE_SLICE_COUNT) -> list[Sample]:
    return [sample_volume(volume, slice_count, volumes[-1].grid) for volume in volumes]


def _count_volumes(members: Sequence[Series]) -> int:
    return sum(len(series.volumes) for series in members)


def _format_numbers(members: Sequence[Series]) -> str:
    return ", ".join(dict.fromkeys(str(series.number) for series in members))
