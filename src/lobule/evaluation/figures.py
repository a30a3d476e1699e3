"""Matplotlib helpers for `evaluate`, `compare` and `explain`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from lobule.core.grid import Array
from lobule.core.parallel import map_ordered
from lobule.evaluation.outputs.base import Curve
from lobule.io.raster import encode_png
from lobule.report.overlays import to_base64

DPI = 110
HINTING_ALLOWANCE = 1.1  # Rendered text can be this much wider than its outline.
REFERENCE_COLOR = "#3cdc78"
# Indices into tab20, without its greens, which are reserved for the reference.
SERIES_COLOR_INDICES = (0, 2, 6, 8, 10, 12, 16, 18, 14, 1, 3, 7, 9, 11, 13, 17, 19, 15)


class Chart(NamedTuple):
    """A figure with the stem of its file name and its caption."""

    name: str
    caption: str
    figure: Figure


class Margins(NamedTuple):
    """The space in inches around each axes of a grid, and an `indent` before its first column."""

    side: float
    top: float
    bottom: float
    indent: float = 0


def get_series_color(index: int) -> Any:
    """Return the color of the series or arm `index`."""
    return colormaps["tab20"](SERIES_COLOR_INDICES[index % len(SERIES_COLOR_INDICES)])


def create_subplots(
    count: int, column_count: int, size: tuple[float, float], margins: Margins | None = None
) -> tuple[Figure, list[Any]]:
    """Create a figure with `count` axes in at most `column_count` columns, each of `size` in inches.

    Without `margins`, Matplotlib fits the layout to the labels, which is slow for many axes.
    """
    column_count = min(count, column_count)
    row_count = -(-count // column_count)
    width, height = size[0] * column_count + (margins.indent if margins else 0), size[1] * row_count
    figure = Figure(figsize=(width, height), layout=None if margins else "constrained")
    if margins:
        side, top, bottom, indent = margins
        figure.subplots_adjust(
            left=(indent + side) / width,
            right=1 - side / width,
            top=1 - top / height,
            bottom=bottom / height,
            wspace=2 * side / (size[0] - 2 * side),
            hspace=(top + bottom) / (size[1] - top - bottom),
        )
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def plot_curves(curves: Sequence[tuple[int, Curve]], size: tuple[float, float] = (5, 4.5)) -> Figure:
    """Plot curves of one kind on common axes, each with its series index."""
    figure, (axes,) = create_subplots(1, 1, size)
    for index, curve in curves:
        x_values, y_values, *_ = curve.columns.values()
        axes.plot(
            x_values,
            y_values,
            color=get_series_color(index),
            marker="o" if len(x_values) <= 30 else "",
            markersize=4,
            drawstyle="default" if curve.has_diagonal else "steps-post",
            clip_on=False,
        )
    first = curves[0][1]
    x_label, y_label, *_ = (name.replace("_", " ") for name in first.columns)
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, 1))
    if first.has_diagonal:
        axes.plot([0, 1], [0, 1], "k--", linewidth=0.8)
        axes.set(xlim=(0, 1), aspect=1)
    else:
        axes.set_xlim(0, max(1, axes.get_xlim()[1]))
    axes.grid(alpha=0.3)
    return figure


def escape_label(text: str) -> str:
    """Escape user text: Matplotlib parses `$...$` as a formula, and hides labels that start with `_`."""
    return text.replace("$", r"\$").lstrip("_")


def measure_label_inches(labels: Iterable[str], font_size: float) -> float:
    """Return an upper bound of the widths of the escaped `labels`."""
    font = FontProperties(size=font_size)
    points = max(text_to_path.get_text_width_height_descent(label, font, False)[0] for label in labels)
    return HINTING_ALLOWANCE * points / 72


def render_png(figure: Figure) -> bytes:
    """Render `figure` as a PNG file's content."""
    return encode_png(_draw_figure(figure))


def _draw_figure(figure: Figure) -> Array:
    figure.set_dpi(DPI)
    canvas = FigureCanvasAgg(figure)  # `savefig` would draw twice.
    canvas.draw()  # type: ignore[no-untyped-call]
    return cv2.cvtColor(np.asarray(canvas.buffer_rgba()), cv2.COLOR_RGBA2RGB)  # type: ignore[no-untyped-call]


def save_charts(charts: Iterable[Chart], directory: Path) -> list[dict[str, str]]:
    """Write each chart as a PNG file, and return its caption and data URI for a page."""

    def save_chart(drawing: tuple[Chart, Array]) -> dict[str, str]:
        chart, pixels = drawing
        content = encode_png(pixels)
        (directory / f"{chart.name}.png").write_bytes(content)
        return {"caption": chart.caption, "uri": "data:image/png;base64," + to_base64(content)}

    # Matplotlib is not thread-safe, so only the encoding runs in threads.
    return list(map_ordered(save_chart, ((chart, _draw_figure(chart.figure)) for chart in charts)))
