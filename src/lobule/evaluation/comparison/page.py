"""The files of a comparison: CSV tables, figures, and one HTML page with all of them."""

import json
from collections.abc import Mapping
from pathlib import Path

from lobule.evaluation.comparison.charts import create_charts, list_chart_names
from lobule.evaluation.comparison.results import Comparison
from lobule.evaluation.figures import save_charts
from lobule.io.output_directory import stage_output
from lobule.io.tables.writer import write_table
from lobule.report.html import render_template

RECORD_FILE = "comparison.json"
PAGE_FILE = "comparison.html"
SEEDS_FILE = "seeds.csv"
OUTPUT_FILES = (PAGE_FILE, "scores.csv", "tests.csv", "costs.csv", "cases.csv", SEEDS_FILE)
# Shown in the overview beside the tested metrics, as is any name that ends in `_auc` or `_volume_r`.
OVERVIEW_METRICS = ("iou", "sensitivity", "specificity", "ppv", "auc", "false_alarms", "volume_r")


def format_overview(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of the main table, one row for each arm."""
    scores = {(row["arm"], row["metric"]): row for row in comparison.scores}
    tests = {(row["arm"], row["metric"]): row for row in comparison.tests}
    other_metrics = [
        metric
        for metric in dict.fromkeys(metric for _, metric in scores)
        if metric in OVERVIEW_METRICS or metric.endswith(("_auc", "_volume_r"))
    ]
    header = ["arm"]
    for metric in comparison.tested_metrics:
        header += [metric, "difference", "p (Holm)"]
    header += [*other_metrics, "MB", "steps", "minutes", "ms per case"]
    rows = []
    for result in comparison.arms:
        name = result.arm.name
        cells = [name]
        for metric in comparison.tested_metrics:
            test = tests.get((name, metric))
            cells.append(_format_interval(scores.get((name, metric)), "mean", ".3f"))
            cells += [_format_interval(test, "difference", "+.3f"), f"{test['p_holm']:.2g}" if test else ""]
        cells += [
            f"{scores[name, metric]['mean']:.3f}" if (name, metric) in scores else ""
            for metric in other_metrics
        ]
        cells += ["" if cost is None else f"{cost:g}" for cost in result.compute_costs().values()]
        rows.append(cells)
    return [title.replace("_", " ") for title in header], rows


def write_comparison(comparison: Comparison, output_directory: Path) -> None:
    """Write all files of `comparison`, replacing those of an earlier run."""
    has_seeds = comparison.settings["seeds"] > 1
    runs = [
        ({"arm": result.arm.name} | ({"seed": run.seed} if has_seeds else {}), run.evaluation)
        for result in comparison.arms
        for run in result.runs
    ]
    tables = {
        "scores.csv": comparison.scores,
        "tests.csv": comparison.tests,
        "costs.csv": [{"arm": result.arm.name} | result.compute_costs() for result in comparison.arms],
        # The keys come first, and a manifest column of the same name does not replace them.
        "cases.csv": [
            keys | case.to_record() | keys for keys, evaluation in runs for case in evaluation.cases
        ],
    }
    if has_seeds:
        tables[SEEDS_FILE] = [
            keys | {"metric": metric} | estimate._asdict()
            for keys, evaluation in runs
            for metric, estimate in evaluation.groups["all"].items()
        ]
    outdated = []
    if (output_directory / RECORD_FILE).exists():
        outdated = [SEEDS_FILE, *(f"{name}.png" for name in list_chart_names(comparison))]
    with stage_output(output_directory, last=RECORD_FILE, outdated=outdated) as staging_directory:
        for name, rows in tables.items():
            write_table(staging_directory / name, rows)
        page = render_template(
            "figures.html",
            title=comparison.description or "Comparison",
            table=format_overview(comparison),
            notes=_list_notes(comparison),
            figures=save_charts(create_charts(comparison), staging_directory),
        )
        (staging_directory / PAGE_FILE).write_bytes(page.encode(errors="replace"))
        (staging_directory / RECORD_FILE).write_text(json.dumps(comparison.settings, indent=2) + "\n")


def _format_interval(row: Mapping[str, float | None] | None, key: str, number_format: str) -> str:
    if row is None:
        return ""
    if row["low"] is None:
        return f"{row[key]:{number_format}}"
    return f"{row[key]:{number_format}} ({row['low']:{number_format}} to {row['high']:{number_format}})"


def _list_notes(comparison: Comparison) -> list[str]:
    settings = comparison.settings
    rows = [case.row for case in comparison.arms[0].evaluation.cases]
    prompts = ", each lesion given a box" if settings["prompted"] else ""
    notes = [f"{len(rows)} cases of {len({row.patient for row in rows})} patients{prompts}."]
    if settings["seeds"] > 1:
        notes.append(
            f"Trained arms are means of {settings['seeds']} seeds. The 95% intervals and the tests cover the "
            "variation between patients and between seeds. Contours and volumes are the first seed's."
        )
    else:
        notes.append("Intervals are 95%, by resampling patients. They exclude the variation between seeds.")
    notes.append(
        f"Differences are from {comparison.arms[0].arm.name}. Tests pair patients, with Holm's correction."
    )
    notes.append("Time is the CPU time of all threads to read and predict a case.")
    for name in ("overrides", "minutes", "folds"):
        if value := settings[name]:
            notes.append(f"{name.capitalize()}: {', '.join(value) if isinstance(value, list) else value}.")
    if settings["left_out"]:
        notes.append(f"{len(settings['left_out'])} cases are excluded, as a model was trained on them.")
    if any(row.site == "simulation" for row in rows):
        notes.append("These results come from simulation, and say nothing of accuracy on patients.")
    return notes
