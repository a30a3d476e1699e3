"""A panel for each metric, with each arm's mean and interval. Axes would be several times slower to draw."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, BboxTransform

from lobule.evaluation.figures import DPI, get_series_color, measure_label_inches
from lobule.metrics.statistics import Estimate

COLUMN_COUNT = 4
# In inches.
PANEL_WIDTH, PANEL_GAP = 2.7, 0.4
TITLE_HEIGHT, TICK_HEIGHT, ARM_HEIGHT = 0.33, 0.3, 0.2
TEXT_GAP = 0.07
MARGIN_FRACTION = 0.05  # of the range of a panel's values


def plot_intervals(labels: Sequence[str], scores: Sequence[Mapping[str, Estimate]]) -> Figure:
    """Plot each arm's `scores` beside its label, for the metrics of the first arm."""
    indent = measure_label_inches(labels, 8) + 2 * TEXT_GAP
    panel_height = ARM_HEIGHT * (len(labels) + 1)
    column_width, row_height = PANEL_WIDTH + PANEL_GAP, TITLE_HEIGHT + panel_height + TICK_HEIGHT
    metric_count = len(scores[0])
    height = row_height * math.ceil(metric_count / COLUMN_COUNT)
    figure = Figure(figsize=(indent + column_width * min(metric_count, COLUMN_COUNT), height), dpi=DPI)
    for index, metric in enumerate(scores[0]):
        row, column = divmod(index, COLUMN_COUNT)
        corner = indent + column * column_width, height - (row + 1) * row_height + TICK_HEIGHT
        frame = Bbox.from_bounds(*np.multiply([*corner, PANEL_WIDTH, panel_height], DPI))
        estimates = [arm_scores.get(metric) for arm_scores in scores]
        _draw_panel(figure, frame, metric.replace("_", " "), estimates, [] if column else labels)
    return figure


def _draw_panel(
    figure: Figure, frame: Bbox, title: str, estimates: Sequence[Estimate | None], labels: Sequence[str]
) -> None:
    """Draw one metric within `frame`, which is in pixels."""
    # Each arm's mean, low and high. Those that are undefined are NaN, and are not drawn.
    values = np.array([estimate[:3] if estimate else [None] * 3 for estimate in estimates], float)
    locator = MaxNLocator(3, steps=[1, 2, 2.5, 5, 10])
    low, high = np.nanmin(values), np.nanmax(values)
    margin = MARGIN_FRACTION * (abs(high) or 1 if math.isclose(low, high) else high - low)
    limits = Bbox([[low - margin, len(estimates) - 0.5], [high + margin, -0.5]])
    data_transform = BboxTransform(limits, frame)

    def add_text(x: float, y: float, text: str, size: int, x_alignment: str, y_alignment: str) -> None:
        figure.text(x, y, text, size=size, ha=x_alignment, va=y_alignment, transform=None)

    ticks = [tick for tick in locator.tick_values(*limits.intervalx) if limits.containsx(tick)]
    grid_lines = [[(tick, limits.y0), (tick, limits.y1)] for tick in ticks]
    figure.add_artist(
        LineCollection(grid_lines, color="0.88", linewidth=0.8, transform=data_transform, zorder=0)
    )
    figure.add_artist(
        Rectangle((frame.x0, frame.y0), frame.width, frame.height, fill=False, linewidth=0.8, transform=None)
    )
    for index, arm_values in enumerate(values):
        color = get_series_color(index)
        figure.add_artist(
            Line2D(arm_values, [index] * 3, color=color, marker="o", markevery=[0], transform=data_transform)
        )
    gap = TEXT_GAP * DPI
    add_text(frame.intervalx.mean(), frame.y1 + gap, title, 12, "center", "baseline")
    for tick in ticks:
        add_text(data_transform.transform((tick, 0))[0], frame.y0 - gap, f"{tick:z.10g}", 10, "center", "top")
    for index, label in enumerate(labels):
        add_text(frame.x0 - gap, data_transform.transform((0, index))[1], label, 8, "right", "center")
