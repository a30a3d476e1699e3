"""Excluding what repeats an acquisition: copies, subtractions and alternative reconstructions."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from lobule.core.mri import Role, Series, Volume
from lobule.core.parallel import map_ordered
from lobule.io.mri.names import rank_reconstruction
from lobule.io.mri.timing import CONTENT_CLOCK, SERIES_CLOCK, iter_clocks
from lobule.processing.contrast import is_subtraction, sample_volume

RoleChanges = dict[Series, tuple[Role, str]]  # The new role of a series, with the reason.

FULL_SCALE_VALUES = (1, 100, 127, 255, 1000, 1023, 4095, 32767, 65535)


def select_acquisitions(group: list[Series], changes: RoleChanges) -> list[Series]:
    """Return the series of `group` that are distinct acquisitions, and add the others to `changes`."""
    if len(group) == 1 or any(series.problem for series in group):
        return group
    return _select_reconstruction(_exclude_copies_and_subtractions(group, changes), changes)


def has_same_pixels(first: Volume, second: Volume) -> bool:
    """Return whether two volumes are identical. Nearly always, one slice decides."""
    middle = [first.grid.shape[0] // 2]
    return (
        first.grid.matches(second.grid)
        and np.array_equal(first.read(middle), second.read(middle))
        and np.array_equal(first.load().array, second.load().array)
    )


def count_full_scale_voxels(volumes: Sequence[Volume]) -> list[int] | None:
    """Return each volume's count of maximal voxels, if all have the same maximum, such as 1 or 255.

    Returns None for DICOM, where that would cost a read of every slice.
    """
    counts: list[int] = []
    maxima = set()
    for volume in volumes:
        if volume.headers:
            return None
        values = volume.load().array
        maximum = values.max()
        maxima.add(round(float(maximum), 3))
        if len(maxima) > 1 or maxima.isdisjoint(FULL_SCALE_VALUES):
            return None
        counts.append(int(np.count_nonzero(values == maximum)))
    return counts


def _exclude_copies_and_subtractions(group: list[Series], changes: RoleChanges) -> list[Series]:
    """Decide by the pixels, because some scanners mark subtractions in no way."""
    last_volumes = [series.volumes[-1] for series in group]
    if len(group) > 1 and all(volume.grid.matches(last_volumes[0].grid) for volume in last_volumes):
        # The comparisons below use these cached samples. Compressed files decode faster in parallel.
        list(map_ordered(sample_volume, last_volumes))
    retained: list[Series] = []
    for series in group:
        comparable = [other for other in retained if other.volumes[0].grid.matches(series.volumes[0].grid)]
        original = next((other for other in comparable if _is_copy(series, other)), None)
        if series.has_fixed_role or not comparable:
            retained.append(series)
        elif original is not None and _is_redundant(series, original):
            changes[series] = "other", f"a copy of series {original.number}"
        elif _is_subtraction(series.volumes[0], comparable[0].volumes[0]):
            changes[series] = "derived", "its pixels are those of a subtraction"
        else:
            retained.append(series)
    # Excluding a file that is named as a phase would renumber the later ones, so it stays, to be reported.
    for series in group[: group.index(retained[-1])]:
        if series.role == "dce" and series in changes and changes[series][0] == "derived":
            del changes[series]
    return [series for series in group if series not in changes]


def _is_subtraction(volume: Volume, original: Volume) -> bool:
    # Normalizing each phase to one maximum also darkens the body.
    is_dark = is_subtraction(sample_volume(volume), sample_volume(original))
    return is_dark and not count_full_scale_voxels([original, volume])


def _is_copy(series: Series, other: Series) -> bool:
    return len(series.volumes) == len(other.volumes) and has_same_pixels(
        series.volumes[-1], other.volumes[-1]
    )


def _is_redundant(copy: Series, original: Series) -> bool:
    """Return whether `copy` is a repeated export. A copy named as another phase has replaced that phase."""
    return bool(copy.volumes[0].clocks) or copy.description == original.description


def _list_start_times(volumes: Sequence[Volume]) -> list[int] | None:
    """Return each volume's start in whole seconds, by the clock that best distinguishes them, if any does."""
    # Reconstructions of one acquisition can differ in content time and series time.
    readings = [
        [round(time) for time in times]
        for clock, times in iter_clocks(volumes)
        if clock not in (CONTENT_CLOCK, SERIES_CLOCK)
    ]
    times = max(readings, key=lambda times: len(set(times)), default=[])
    return times if len(set(times)) > 1 else None


def _list_acquisition_keys(volumes: Sequence[Volume]) -> Sequence[int | None]:
    """Return a value for each volume that reconstructions of one acquisition share; all None without one."""
    numbers = [volume.acquisition for volume in volumes]
    is_numbered = None not in numbers and len(set(numbers)) > 1
    return _list_start_times(volumes) or (numbers if is_numbered else [None] * len(volumes))


def _select_reconstruction(group: list[Series], changes: RoleChanges) -> list[Series]:
    """Exclude each marked reconstruction that only repeats the acquisitions of the preferred one."""
    by_markers = defaultdict(list)
    for series in group:
        by_markers[series.protocol.reconstruction].append(series)
    if len(by_markers) == 1:
        return group
    volumes = [volume for series in group for volume in series.volumes]
    keys = dict(zip(volumes, _list_acquisition_keys(volumes), strict=True))

    def list_keys(markers: frozenset[str]) -> list[int | None]:
        return [keys[volume] for series in by_markers[markers] for volume in series.volumes]

    def rank_markers(markers: frozenset[str]) -> tuple[object, ...]:
        is_fixed = any(series.has_fixed_role for series in by_markers[markers])
        return not is_fixed, -len(list_keys(markers)), rank_reconstruction(markers)

    preferred, *others = sorted(by_markers, key=rank_markers)
    preferred_keys = list_keys(preferred)
    for markers in others:
        other_keys = list_keys(markers)
        if None in other_keys:
            # Without times, a second set of the same length is the evidence, or an explicit _ND or MoCo.
            is_explicit = bool({"ND", "MOCO"} & (markers - preferred)) and len(other_keys) > 1
            is_repeat = is_explicit or len(other_keys) == len(preferred_keys) > 1
        else:
            is_repeat = set(other_keys) <= set(preferred_keys)
        if is_repeat:
            reason = f"another reconstruction of series {by_markers[preferred][0].number}"
            changes |= {
                series: ("other", reason) for series in by_markers[markers] if not series.has_fixed_role
            }
    return [series for series in group if series not in changes]


def find_simultaneous_volumes(members: Sequence[Series]) -> set[Volume]:
    """Return the later volumes of each start time, if every time has several: unmarked reconstructions."""
    volumes = [volume for series in members for volume in series.volumes]
    times = _list_start_times(volumes)
    if times is None or len(set(Counter(times).values())) > 1:
        return set()
    # A 4D file, or a series without times for its volumes, repeats only its own start.
    if any(len(series.volumes) > 1 and not _list_start_times(series.volumes) for series in members):
        return set()
    first_volumes: dict[int, Volume] = {}
    for time, volume in zip(times, volumes, strict=True):
        first_volumes.setdefault(time, volume)
    return set(volumes) - set(first_volumes.values())
