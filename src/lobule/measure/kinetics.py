"""Enhancement over time: phase selection, PE, SER and curve types."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.core.warnings import WarningMessage

EARLY_TIME_S = 150  # target times after injection
LATE_TIME_S = 450
MAX_TIME_DEVIATION = 0.5  # as a fraction of the target time; a larger one gives a warning
MEDIUM_PE = 50  # the lower bounds of BI-RADS initial enhancement types, in percent
FAST_PE = 100
PLATEAU_CHANGE = 10  # BI-RADS: a delayed change within this many percent is a plateau
DELAYED_TYPES = ("persistent", "plateau", "washout")


@dataclass(frozen=True)
class PhaseSelection:
    """The indices and times of the early and late phase. Phase 0 is pre-contrast."""

    early: int
    late: int | None
    early_s: float | None
    late_s: float | None
    warnings: tuple[str, ...]

    @property
    def indices(self) -> tuple[int, int, int]:
        """The pre-contrast, early and late phase. Without a late phase, the early one is repeated."""
        return 0, self.early, self.late or self.early


def select_phases(
    times: Sequence[float | None], early: int | None = None, late: int | None = None
) -> PhaseSelection:
    """Select the phases nearest to 150 s and 450 s, or without times the first and last after contrast.

    Args:
        times: The seconds after injection of each phase, starting with the pre-contrast one.
        early: An index that overrides the early phase.
        late: An index that overrides the late phase.

    Raises:
        InputError: `early` or `late` is out of range, or they are out of order.
    """
    last = len(times) - 1
    for name, index in (("early", early), ("late", late)):
        if index is not None and not 1 <= index <= last:
            raise InputError(f"expected --{name} to be a post-contrast phase from 1 to {last}, found {index}")
    if late is not None and late <= (early or 1):
        raise InputError(f"the late phase ({late}) must come after the early one ({early or 1})")

    def find_nearest(indices: range, target_s: float, default: int) -> int:
        if None in times[1:]:
            return default
        return min(indices, key=lambda index: abs((times[index] or 0) - target_s))

    # The early phase must precede the last one, so that a late phase remains.
    early = early or find_nearest(range(1, max(2, late or last)), EARLY_TIME_S, 1)
    if late is None and early < last:
        late = find_nearest(range(early + 1, last + 1), LATE_TIME_S, last)
    early_s = times[early]
    late_s = None if late is None else times[late]
    warnings = [
        WarningMessage("phase_timing", f"The {name} phase is at {time:.0f} s, far from the usual {target} s.")
        for name, time, target in (("early", early_s, EARLY_TIME_S), ("late", late_s, LATE_TIME_S))
        if time is not None and abs(time - target) > MAX_TIME_DEVIATION * target
    ]
    if late is None:
        message = "There is no late phase, so there is no SER, FTV or delayed curve."
        warnings.append(WarningMessage("no_late_phase", message))
    return PhaseSelection(early, late, early_s, late_s, tuple(warnings))


def compute_subtraction(pre: Array, post: Array) -> Array:
    """Return `post` − `pre` as float32."""
    return np.subtract(post, pre, dtype=np.float32)


def compute_percent_enhancement(pre: Array, post: Array) -> Array:
    """Return 100·(`post` − `pre`)/`pre`, and 0 where `pre` is not positive."""
    difference = compute_subtraction(pre, post)
    return np.divide(100 * difference, pre, out=np.zeros(pre.shape, np.float32), where=pre > 0)


def compute_signal_enhancement_ratio(pre: Array, early: Array, late: Array) -> Array:
    """Return (`early` − `pre`)/(`late` − `pre`), with 0 for 0/0 and infinity for x/0."""
    early_change, late_change = compute_subtraction(pre, early), compute_subtraction(pre, late)
    with np.errstate(divide="ignore"):
        return np.divide(
            early_change, late_change, out=np.zeros(pre.shape, np.float32), where=early_change != 0
        )


def classify_initial_phase(enhancement: float) -> str:
    """Return the BI-RADS type of the early percent `enhancement`."""
    return "slow" if enhancement < MEDIUM_PE else "medium" if enhancement <= FAST_PE else "fast"


def compute_delayed_change(early: Array, late: Array) -> Array:
    """Return the percent change in signal from `early` to `late`."""
    return compute_percent_enhancement(early, late)


def classify_delayed_phase(early: Array, late: Array) -> Array:
    """Return each voxel's index into `DELAYED_TYPES`."""
    change = compute_delayed_change(early, late)
    return (change <= PLATEAU_CHANGE).astype(np.uint8) + (change < -PLATEAU_CHANGE)


def compute_curve_map(pre: Array, early: Array, late: Array) -> Array:
    """Return 1 for persistent, 2 for plateau and 3 for washout, and 0 for air or slow initial enhancement."""
    is_tissue = early > 0.2 * np.percentile(early[:, ::4, ::4], 99)
    is_enhancing = is_tissue & (compute_percent_enhancement(pre, early) >= MEDIUM_PE)
    return (classify_delayed_phase(early, late) + 1) * is_enhancing
