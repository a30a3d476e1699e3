"""`lobule evaluate`: scoring a model, or any tool's predictions, against a manifest's references."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lobule.core.errors import InputError
from lobule.core.parallel import map_ordered
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.datasets.fingerprints import seen_before
from lobule.datasets.layouts.files import UNLABELED_SPLIT
from lobule.datasets.manifest import ManifestRow, read_manifest
from lobule.datasets.splits import select_scoring_rows
from lobule.evaluation.outputs.base import Curve
from lobule.evaluation.prompts import Prompting
from lobule.evaluation.references import select_example_slice
from lobule.evaluation.scores import CaseScores
from lobule.evaluation.scoring import SUMMARY_FORMAT, Evaluation, score_predictions
from lobule.evaluation.sources import PredictionSource
from lobule.io.output_directory import check_overwrite, stage_output
from lobule.io.raster import encode_png
from lobule.io.tables.writer import write_table
from lobule.models.store import compute_checksum
from lobule.report.overlays import ContactSheetCase, draw_contact_sheet
from lobule.tasks.model import ModelLike, load_case_model
from lobule.tasks.registry import get_task

__all__ = ["Evaluation", "evaluate", "exclude_training_rows", "save_evaluation", "score_predictions"]

SUMMARY_FILE = "summary.json"
CURVE_FILES = [
    f"{name}.{extension}" for name in ("roc", "calibration", "froc") for extension in ("csv", "png")
]
OUTPUT_FILES = (SUMMARY_FILE, "summary.csv", "cases.csv", "worst.png", *CURVE_FILES)
WORST_LESION_COUNT = 16
WORST_FALSE_ALARM_COUNT = 8


def evaluate(
    model: ModelLike | None,
    dataset: str | Path,
    output: str | Path | None = None,
    *,
    predictions: str | Path | None = None,
    task: str | None = None,
    split: str | None = None,
    prompted: bool = False,
    prompt: str | None = None,
    use_masks: bool = False,
    seed: int = 0,
    include_seen: bool = False,
    device: str = "cpu",
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Score a model, or another tool's predictions, against the references of a manifest.

    Args:
        model: The model to score, or None to score `predictions`.
        dataset: A manifest, its directory, or a public data set's directory.
        output: The directory for tables and plots. Default: write nothing.
        predictions: A directory of files that are named as `predict` names them.
        task: The task of `predictions`, such as `mri-breast`. Default: inferred from the manifest.
        split: The split to score, or `all`. Default: exclude `train` and `val` if there are other rows.
        prompted: The same as `prompt="box"`.
        prompt: Give the model a jittered `box` around each reference lesion, or a random `point` in it.
        use_masks: Give a lesion classifier the reference masks in place of predicted ones.
        seed: The seed of the prompts.
        include_seen: Also score the images that the model was trained on.
        device: `cpu` or `cuda`.
        overwrite: Replace the results of a different evaluation in `output`.
        on_progress: Called with the fraction done and a short text.

    Returns:
        The scores of each case, and their estimates by group.

    Raises:
        InputError: If a case is unreadable, or lacks its reference or its prediction.
        OutputError: If `output` holds a different evaluation and `overwrite` is false.
    """
    if (model is None) == (predictions is None):
        raise InputError("give either a model or a directory of predictions")
    prompting = Prompting.from_options(prompted, prompt, seed, use_masks)
    manifest = read_manifest(dataset)
    rows = select_scoring_rows(manifest, split)
    subject: dict[str, Any]
    if model is None:
        directory = Path(predictions or "")
        source = PredictionSource.from_directory(
            directory, rows, get_task(task) if task else None, prompting.kind is not None
        )
        subject = {"predictions": directory.resolve().name}
    else:
        loaded = load_case_model(model, device)
        loaded.directory.require_task(task or loaded.task.name)
        rows, seen = exclude_training_rows(rows, [] if include_seen else loaded.card.training.fingerprints)
        source = PredictionSource.from_models({row.case: loaded for row in rows}, rows, prompting)
        subject = {"model": loaded.card.name, "left_out": [row.case for row in seen]}
    listing = "\n".join(
        f"{row.case} {next(iter(row.paths.values()), Path()).resolve()}" for row in source.rows
    )
    subject |= {
        "unlabelled": 0 if split else sum(row.split == UNLABELED_SPLIT for row in manifest),
        "prompted": source.prompted,
        "seed": seed if source.prompted else None,
        "splits": sorted({row.split for row in source.rows if row.split}),
        "cases_sha256": compute_checksum(listing.encode(errors="replace")),
    }
    # These keys are present only where they apply, so that a summary of version 0.1 still matches its rerun.
    if prompting.kind == "point":
        subject["prompt"] = prompting.kind
    if use_masks:
        subject["use_masks"] = True
    if len(source.rows) < len(rows):
        subject["unclassified"] = len(rows) - len(source.rows)
    if output is not None and not overwrite:
        check_overwrite(
            Path(output), SUMMARY_FILE, {"format": SUMMARY_FORMAT, "subject": subject}, OUTPUT_FILES
        )
    evaluation = score_predictions(source, subject, on_progress)
    if output is not None:
        save_evaluation(evaluation, source, Path(output))
    return evaluation


def exclude_training_rows(
    rows: list[ManifestRow], fingerprints: Sequence[str]
) -> tuple[list[ManifestRow], list[ManifestRow]]:
    """Split `rows` into those whose images are not among `fingerprints`, and those whose images are.

    Raises:
        InputError: If every image is among them.
    """
    seen = seen_before(rows, fingerprints)
    if len(seen) == len(rows):
        raise InputError(
            "the model was trained on all of these images; "
            "evaluate --include-seen (include_seen=True) scores them anyway"
        )
    seen_names = {row.case for row in seen}
    return [row for row in rows if row.case not in seen_names], seen


def save_evaluation(evaluation: Evaluation, source: PredictionSource, output_directory: Path) -> None:
    """Write the tables, the curves and, for masks, a contact sheet of the worst cases."""
    summary_rows = [
        {"group": group, "metric": metric, **estimate._asdict()}
        for group, estimates in evaluation.groups.items()
        for metric, estimate in estimates.items()
    ]
    outdated = _list_earlier_plots(output_directory / SUMMARY_FILE)
    with stage_output(output_directory, last=SUMMARY_FILE, outdated=outdated) as staging_directory:
        write_table(staging_directory / "cases.csv", [case.to_record() for case in evaluation.cases])
        write_table(staging_directory / "summary.csv", summary_rows)
        for curve in evaluation.curves.values():
            _save_curve(curve, staging_directory)
        if source.task.outputs[0].kind == "mask":
            (staging_directory / "worst.png").write_bytes(_render_worst_cases(evaluation.cases, source))
        summary = json.dumps(evaluation.to_dict(), indent=2, allow_nan=False)
        (staging_directory / SUMMARY_FILE).write_text(summary + "\n")


def _list_earlier_plots(summary_path: Path) -> list[str]:
    """List the optional files that an earlier evaluation wrote. A user's own roc.png is not among them."""
    try:
        curve_names = list(json.loads(summary_path.read_bytes()).get("curves", []))
    except (OSError, ValueError, AttributeError, TypeError):
        return []
    return ["worst.png", *(name for name in CURVE_FILES if Path(name).stem in curve_names)]


def _save_curve(curve: Curve, directory: Path) -> None:
    from lobule.evaluation.figures import plot_curves, render_png

    points = zip(*(values.tolist() for values in curve.columns.values()), strict=True)
    write_table(
        directory / f"{curve.name}.csv", [dict(zip(curve.columns, point, strict=True)) for point in points]
    )
    (directory / f"{curve.name}.png").write_bytes(render_png(plot_curves([(0, curve)])))


def _render_worst_cases(cases: Sequence[CaseScores], source: PredictionSource) -> bytes:
    output = source.task.outputs[0]

    def load_example(case_scores: CaseScores) -> ContactSheetCase:
        case = source.open_case(case_scores.row)
        mask = source.predict(case).masks[output.name].array > 0
        pixels, reference, (prediction,), _ = select_example_slice(case, output.manifest_column, [mask])
        if pixels.dtype != np.uint8:
            pixels = (np.clip(pixels / (np.percentile(pixels, 99.8) or 1), 0, 1) * 255).astype(np.uint8)
        dice = case_scores.outputs[output.name].overlap.dice
        caption = f"{case.row.case}: " + (f"Dice {dice:.2f}" if case_scores.has_lesion else "normal")
        return ContactSheetCase(caption, pixels, reference, prediction)

    lesion_cases = [case for case in cases if case.has_lesion]
    lesion_cases.sort(key=lambda case: case.outputs[output.name].overlap.dice)
    false_alarms = [case for case in cases if not case.has_lesion and case.outputs[output.name].is_predicted]
    # The largest false findings have the lowest specificity.
    false_alarms.sort(key=lambda case: case.outputs[output.name].overlap.specificity or 0)
    worst = lesion_cases[:WORST_LESION_COUNT] + false_alarms[:WORST_FALSE_ALARM_COUNT]
    return encode_png(draw_contact_sheet(list(map_ordered(load_example, worst, source.workers))))
