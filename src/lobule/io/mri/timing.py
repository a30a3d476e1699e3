"""The order and times of DCE volumes, from whichever clock distinguishes them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from lobule.core.mri import Series, Volume

# Keys of `Volume.clocks` that need special handling.
STATED_CLOCK = "sidecar"  # Seconds from injection to mid-acquisition, from study.json or the caller.
ACQUISITION_CLOCK = "acquisition time"
SERIES_CLOCK = "series and trigger time"
CONTENT_CLOCK = "content time"

SECONDS_PER_DAY = 86400
MIN_INTERVAL_S = 1.5  # Closer timestamps record an export, not an acquisition.
MAX_INTERVAL_S = 3 * 3600
MIN_CONTENT_INTERVAL_S = 30  # A slow export can imitate a fast series, so ContentTime needs more.
ULTRAFAST_INTERVAL_S = 20
MIN_ULTRAFAST_VOLUMES = 6  # Fewer ultrafast volumes would not cover the arrival of contrast.
MAX_ASSUMED_DURATION_S = 300


def unwrap_midnight(times: list[float]) -> list[float]:
    """Return the times of one examination, with those after midnight moved to the next day."""
    if not times or not SECONDS_PER_DAY / 2 < max(times) - min(times) < SECONDS_PER_DAY:
        return times
    noon = max(times) - SECONDS_PER_DAY / 2
    return [time + SECONDS_PER_DAY if time < noon else time for time in times]


def iter_clocks(volumes: Sequence[Volume]) -> Iterator[tuple[str, list[float]]]:
    """Yield the name and the readings of each clock that all `volumes` have, the most reliable first."""
    for clock in volumes[0].clocks:
        if all(clock in volume.clocks for volume in volumes):
            yield clock, unwrap_midnight([volume.clocks[clock] for volume in volumes])


def sort_by_time(members: Sequence[Series]) -> tuple[list[Volume], list[float] | None]:
    """Return the volumes of `members` in order, and their start times if a clock gives possible ones."""
    volumes = [volume for series in members for volume in series.volumes]
    for clock, times in iter_clocks(volumes):
        starts = dict(zip(volumes, times, strict=True))
        pairs = (pair for series in members for pair in pairwise(series.volumes))
        is_consistent = all(starts[earlier] < starts[later] for earlier, later in pairs)
        if is_consistent and _is_possible(clock, sorted(times), volumes[-1].duration):
            return sorted(volumes, key=starts.__getitem__), sorted(times)
    # Acquisition numbers restart in each series, unless every series has a different one.
    acquisitions = [series.volumes[0].acquisition for series in members]
    if None not in acquisitions and len(set(acquisitions)) == len(acquisitions):
        members = sorted(members, key=lambda series: series.volumes[0].acquisition or 0)
    return [volume for series in members for volume in series.volumes], None


def _is_possible(clock: str, starts: list[float], stated_duration: float | None) -> bool:
    """Return whether a DCE acquisition can have the sorted start times `starts`."""
    intervals = [later - earlier for earlier, later in pairwise(starts)]
    min_interval = MIN_CONTENT_INTERVAL_S if clock == CONTENT_CLOCK else MIN_INTERVAL_S
    if not all(min_interval <= interval <= MAX_INTERVAL_S for interval in intervals):
        return False
    if clock == STATED_CLOCK or not intervals or median(intervals) >= ULTRAFAST_INTERVAL_S:
        return True
    # The stated duration is that of one volume or of the whole series, so it cannot far exceed the span.
    span = starts[-1] - starts[0] + median(intervals)
    return len(starts) >= MIN_ULTRAFAST_VOLUMES and (stated_duration or 0) <= 2 * span


def compute_phase_times(
    volumes: Sequence[Volume], starts: Sequence[float] | None, pre_count: int
) -> list[float | None]:
    """Return the seconds from injection to the middle of each volume; all None if they are unknown.

    Args:
        volumes: All DCE volumes, in order.
        starts: Their start times, from `sort_by_time`.
        pre_count: The number of pre-contrast volumes. Injection is at the start of the next one.
    """
    if starts is None:
        return [None] * len(volumes)
    if STATED_CLOCK in volumes[0].clocks and starts[pre_count - 1] <= 0 < starts[pre_count]:
        return list(starts)
    interval = min(later - earlier for earlier, later in pairwise(starts))
    stated_duration = volumes[pre_count].duration
    # Some scanners state the duration of the whole series. Without pauses, a volume lasts one interval.
    if stated_duration is not None and stated_duration <= 1.05 * interval:
        duration = stated_duration
    elif len(volumes) - pre_count > 1 or interval < MAX_ASSUMED_DURATION_S:
        duration = interval
    else:
        return [None] * len(volumes)
    return [round(start - starts[pre_count] + duration / 2, 1) for start in starts]
