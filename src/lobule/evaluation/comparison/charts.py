"""The figures of a comparison."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.cbook import boxplot_stats
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lobule.core.grid import Array
from lobule.evaluation.comparison.interval_plot import plot_intervals
from lobule.evaluation.comparison.results import Comparison
from lobule.evaluation.figures import (
    DPI,
    REFERENCE_COLOR,
    Chart,
    Margins,
    create_subplots,
    escape_label,
    get_series_color,
    measure_label_inches,
    plot_curves,
)
from lobule.evaluation.image_grid import GAP, ImagePanel, plot_images
from lobule.evaluation.outputs import create_handlers
from lobule.evaluation.references import ExampleSlice, select_example_slice
from lobule.io.tables.reader import read_table

EXAMPLE_QUANTILES = (0, 0.15, 0.5, 0.85)  # Of the cases' Dice, averaged over the arms.
MAX_TITLE_LENGTH = 28
OVERLAY_SIZE = 320  # in pixels
HISTORY_TITLES = {
    "loss": "training loss",
    "validation_loss": "validation loss",
    "dice": "validation dice",
    "accuracy": "validation accuracy",
    "auc": "validation auc",
}


def list_chart_names(comparison: Comparison) -> list[str]:
    """List the names of all charts that a comparison of this task can have."""
    names = ["metrics", "sweep", "curves", "dice", "volumes", "froc"]
    for handler in create_handlers(comparison.arms[0].source.task):
        names += [f"{handler.prefix}roc", f"{handler.prefix}calibration"]
        names += [f"contours{handler.output.file_suffix}", f"cases{handler.output.file_suffix}"]
    return names


def create_charts(comparison: Comparison) -> Iterator[Chart]:
    """Yield the charts for which `comparison` has data."""
    intervals = plot_intervals(_list_arm_labels(comparison), [result.scores for result in comparison.arms])
    yield Chart("metrics", "Each metric's mean, with its 95% interval.", intervals)
    if any(result.arm.swept for result in comparison.arms):
        yield Chart("sweep", "Scores against the swept setting.", _plot_sweep(comparison))
    if history := _plot_history(comparison):
        yield Chart("curves", "Loss and validation score during training.", history)
    for name, first_curve in comparison.arms[0].evaluation.curves.items():
        curves = [
            (index, run.evaluation.curves[name])
            for index, result in enumerate(comparison.arms)
            for run in result.runs
            if name in run.evaluation.curves
        ]
        yield Chart(name, first_curve.caption, _add_legend(plot_curves(curves, (7.5, 4.5)), comparison))
    if "dice" in comparison.tested_metrics:
        yield Chart("dice", "Dice of each case.", _plot_distributions(comparison))
    if volumes := _plot_volumes(comparison):
        yield Chart(
            "volumes", "Predicted against reference volume, with the trend, and identity dashed.", volumes
        )
    yield from _create_example_charts(comparison)


def _list_arm_labels(comparison: Comparison) -> list[str]:
    return [escape_label(result.arm.name) for result in comparison.arms]


def _add_legend(figure: Figure, comparison: Comparison) -> Figure:
    handles = [Line2D([], [], color=get_series_color(index)) for index in range(len(comparison.arms))]
    location: Any = "outside right upper" if figure.get_layout_engine() else "upper right"
    figure.legend(handles, _list_arm_labels(comparison), loc=location, fontsize=8)
    return figure


def _plot_distributions(comparison: Comparison) -> Figure:
    metrics = comparison.tested_metrics
    labels = _list_arm_labels(comparison)
    label_inches = measure_label_inches(labels, 10)
    figure, all_axes = create_subplots(
        len(metrics), 2, (6, 1 + 0.3 * len(labels)), Margins(0.2, 0.1, 0.5, label_inches)
    )
    for index, (metric, axes) in enumerate(zip(metrics, all_axes, strict=True)):
        # `Axes.boxplot` would import pyplot, and with it a GUI toolkit.
        for position, result in enumerate(comparison.arms):
            (box,), color = (
                boxplot_stats(np.array(result.list_case_values(metric))),
                get_series_color(position),
            )
            axes.hlines(position, box["whislo"], box["whishi"], color=color)
            axes.barh(position, box["iqr"], 0.5, box["q1"], color=color)
            axes.vlines(box["med"], position - 0.25, position + 0.25, color="black")
            axes.plot(box["fliers"], [position] * len(box["fliers"]), "o", color=color, fillstyle="none")
        axes.use_sticky_edges = False
        axes.set_yticks(range(len(labels)), labels if index % 2 == 0 else [""] * len(labels))
        axes.set_xlabel(metric.replace("_", " "))
        axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure


def _plot_sweep(comparison: Comparison) -> Figure:
    metrics = comparison.tested_metrics
    figure, all_axes = create_subplots(len(metrics), 2, (5.5, 3.6))
    for metric, axes in zip(metrics, all_axes, strict=True):
        series: dict[str, dict[str, tuple[float | None, ...]]] = defaultdict(dict)
        for result in comparison.arms:
            if result.arm.swept and metric in result.scores:
                name, value = map(escape_label, result.arm.swept)
                series[name][value] = result.scores[metric][:3]
        for index, (name, estimates) in enumerate(series.items()):
            means, lows, highs = np.array(list(estimates.values()), float).T
            axes.plot(list(estimates), means, "o-", color=get_series_color(index), label=name)
            axes.vlines(list(estimates), lows, highs, color=get_series_color(index), alpha=0.5)
        axes.set_ylabel(metric.replace("_", " "))
        axes.legend()
        axes.grid(alpha=0.3)
    return figure


def _plot_history(comparison: Comparison) -> Figure | None:
    lines: dict[str, list[tuple[int, Array]]] = defaultdict(list)
    for index, result in enumerate(comparison.arms):
        paths = [
            path for run in result.runs if run.model for path in sorted(run.model.path.glob("*history.csv"))
        ]
        for path in paths:
            records = [record for _, record in read_table(path, key="step")]
            stage_prefix = path.name.removesuffix("history.csv").replace("-", ": ")
            for column, title in HISTORY_TITLES.items():
                if points := [(record["step"], record[column]) for record in records if record.get(column)]:
                    lines[stage_prefix + title].append((index, np.array(points, float)))
    if not lines:
        return None
    figure, all_axes = create_subplots(len(lines), 3, (4.4, 3.2))
    for (title, series), axes in zip(lines.items(), all_axes, strict=True):
        for index, values in series:
            axes.plot(*values.T, marker=".", color=get_series_color(index))
        axes.set(title=title, xlabel="step")
    return _add_legend(figure, comparison)


def _plot_volumes(comparison: Comparison) -> Figure | None:
    series = [
        (prefix, escape_label(result.arm.name), np.array(pairs))
        for result in comparison.arms
        for prefix, pairs in result.list_volumes().items()
    ]
    if not series:
        return None
    series.sort(key=lambda entry: entry[0])
    figure, all_axes = create_subplots(len(series), 4, (2.9, 2.9))
    for (prefix, name, pairs), axes in zip(series, all_axes, strict=True):
        predicted, reference = pairs.T
        limits = np.array([0, pairs.max()])
        axes.plot(reference, predicted, ".", limits, limits, "k--")
        if reference.std():
            axes.plot(limits, np.polyval(np.polyfit(reference, predicted, 1), limits))
        axes.set_title(f"{name}: {prefix.rstrip('_')}" if prefix else name, fontsize=9)
        axes.set(xlabel="reference ml", ylabel="predicted ml")
    return figure


def _select_example_names(comparison: Comparison) -> list[str]:
    first_output = comparison.arms[0].source.task.outputs[0]
    dice_by_case = defaultdict(list)
    for result in comparison.arms if first_output.kind == "mask" else ():
        for case in () if result.arm.baseline else result.evaluation.cases:
            if case.has_lesion:
                dice_by_case[case.row.case].append(case.outputs[first_output.name].overlap.dice)
    ranked = sorted(dice_by_case, key=lambda name: float(np.mean(dice_by_case[name])))
    return list(
        dict.fromkeys(ranked[round(quantile * (len(ranked) - 1))] for quantile in EXAMPLE_QUANTILES if ranked)
    )


def _create_example_charts(comparison: Comparison) -> Iterator[Chart]:
    source = comparison.arms[0].source
    rows = {row.case: row for row in source.rows}
    handlers = [handler for handler in create_handlers(source.task) if handler.output.kind == "mask"]
    examples: dict[str, dict[str, ExampleSlice]] = defaultdict(dict)
    for case_name in _select_example_names(comparison):
        case = source.open_case(rows[case_name])
        predictions = [result.source.predict(case).masks for result in comparison.arms]
        for output in (handler.output for handler in handlers if handler.has_reference(case.row)):
            masks = [
                prediction[output.name].array > 0
                if output.name in prediction
                else np.zeros(case.grid.shape, bool)
                for prediction in predictions
            ]
            examples[output.name][case_name] = select_example_slice(case, output.manifest_column, masks)
    for output in (handler.output for handler in handlers if handler.output.name in examples):
        overlays, by_arm = _plot_examples(comparison, examples[output.name])
        caption = f"Contours ({output.name}) from the worst case to a good one, with the reference in green."
        yield Chart(f"contours{output.file_suffix}", caption, overlays)
        yield Chart(f"cases{output.file_suffix}", "The same cases, arm by arm.", by_arm)


def _plot_examples(comparison: Comparison, examples: dict[str, ExampleSlice]) -> tuple[Figure, Figure]:
    """Return one figure with all arms' contours overlaid, and one with a row for each arm."""
    overlays, columns = [], []
    for case_name, (pixels, reference, masks, aspect) in examples.items():
        title = case_name[-MAX_TITLE_LENGTH:]
        reference_contour = (reference, REFERENCE_COLOR)
        contours = [(mask, get_series_color(index)) for index, mask in enumerate(masks)]
        overlays.append(ImagePanel(title, pixels, [*contours, reference_contour], aspect=aspect))
        column = [
            ImagePanel(title, pixels, aspect=aspect),
            ImagePanel("reference", pixels, [reference_contour], aspect=aspect),
        ]
        for result, contour in zip(comparison.arms, contours, strict=True):
            column.append(ImagePanel(result.arm.name, pixels, [reference_contour, contour], aspect=aspect))
        columns.append(column)
    legend_inches = measure_label_inches(_list_arm_labels(comparison), 8) + 0.6, 0.2 * len(comparison.arms)
    legend_width, legend_height = (round(DPI * inches) for inches in legend_inches)
    min_size = (OVERLAY_SIZE + GAP) * len(overlays) + legend_width, legend_height
    overlay_figure = plot_images(overlays, len(overlays), OVERLAY_SIZE, min_size)
    panels = [panel for row in zip(*columns, strict=True) for panel in row]
    return _add_legend(overlay_figure, comparison), plot_images(panels, len(columns))
