"""The layout of a kinetic curve, in SVG coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lobule.core.provenance import DceProvenance

PLOT_WIDTH = 116
PLOT_HEIGHT = 100


@dataclass(frozen=True)
class KineticChart:
    """The points and ticks of a kinetic curve. y increases downwards."""

    points: list[tuple[float, float, bool]]  # x, y, and whether it is the early or the late phase
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    has_times: bool


def create_kinetic_chart(enhancement_percents: Sequence[float], dce: DceProvenance) -> KineticChart:
    """Lay out enhancement against minutes after injection, or against phase index if times are unknown.

    Args:
        enhancement_percents: A value for each phase. The pre-contrast phase is drawn at x = 0.
        dce: The phase times, and the indices of the early and late phases.

    Returns:
        The layout.
    """
    x_values = [0.0, *(time / 60 for time in dce["times_s"][1:] if time is not None and time > 0)]
    has_times = len(x_values) == len(enhancement_percents)
    if not has_times:
        x_values = list(range(len(enhancement_percents)))
    x_ticks = _compute_ticks(0, max(*x_values, 1), min_step=0.5 if has_times else 1)
    y_ticks = _compute_ticks(min(0, *enhancement_percents), max(100, *enhancement_percents), min_step=50)

    def scale_x(value: float) -> float:
        return round(PLOT_WIDTH * value / x_ticks[-1], 1)

    def scale_y(percent: float) -> float:
        return round(PLOT_HEIGHT * (y_ticks[-1] - percent) / (y_ticks[-1] - y_ticks[0]), 1)

    return KineticChart(
        points=[
            (scale_x(x_value), scale_y(percent), phase_index in (dce["early"], dce["late"]))
            for phase_index, (x_value, percent) in enumerate(zip(x_values, enhancement_percents, strict=True))
        ],
        x_ticks=[(scale_x(tick), f"{tick:g}") for tick in x_ticks],
        y_ticks=[(scale_y(tick), f"{tick:g}%") for tick in y_ticks],
        has_times=has_times,
    )


def _compute_ticks(lower: float, upper: float, min_step: float) -> list[float]:
    """Return about five multiples of 1, 2 or 5 times a power of ten that span [`lower`, `upper`]."""
    target_step = max((upper - lower) / 5, min_step)
    magnitude = 10 ** math.floor(math.log10(target_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= target_step)
    return [step * index for index in range(math.floor(lower / step), math.ceil(upper / step) + 1)]
