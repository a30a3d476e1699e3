"""`lobule evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import lobule
from lobule.cli.console import print_message, print_table, show_progress
from lobule.cli.imports import pause_garbage_collection
from lobule.cli.options import Device, Json, Output, Overwrite, Prompted, Seed, Split
from lobule.cli.predict import Prompt, UseMasks
from lobule.core.errors import InputError
from lobule.core.progress import format_count

if TYPE_CHECKING:
    from lobule.metrics.statistics import Estimate


def evaluate(
    arguments: Annotated[
        list[str], typer.Argument(metavar="[MODEL] DATASET", help="A model, then a manifest.")
    ],
    output: Output,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Score these files, named by case, in place of a model."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="Those files' task, such as mri-breast.")
    ] = None,
    split: Split = None,
    prompted: Prompted = False,
    prompt: Prompt = None,
    use_masks: UseMasks = False,
    seed: Seed = 0,
    include_seen: Annotated[
        bool, typer.Option("--include-seen", help="Also score images that the model was trained on.")
    ] = False,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Score a model, or any tool's predictions.

    Without --split, 'train' and 'val' rows are left out if there are others.

    Example: lobule evaluate ultrasound-lesion manifest.csv --split test -o scores
    """
    if len(arguments) != (1 if predictions else 2):
        raise InputError("expected MODEL DATASET, or DATASET with --predictions DIR")
    with pause_garbage_collection():
        run_evaluate = lobule.evaluate
    with show_progress("Scoring") as on_progress:
        result = run_evaluate(
            None if predictions else arguments[0],
            arguments[-1],
            output,
            predictions=predictions,
            task=task,
            split=split,
            prompted=prompted,
            prompt=prompt,
            use_masks=use_masks,
            seed=seed,
            include_seen=include_seen,
            device=device,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        groups = {
            name: scores
            for name, scores in result.groups.items()
            if name.partition("=")[0] in ("all", "site")
        }
        rows = [
            [metric, *(_format_estimate(scores.get(metric)) for scores in groups.values())]
            for metric in groups["all"]
        ]
        print_table(["mean (95% interval)", *groups], rows)
    if unlabelled := result.subject["unlabelled"]:
        print_message(f"Excluded {format_count(unlabelled, 'case')} without a usable mask.")
    if unclassified := result.subject.get("unclassified"):
        print_message(f"Excluded {format_count(unclassified, 'case')} without a lesion or its class.")
    if left_out := result.subject.get("left_out"):
        print_message(
            f"Excluded {format_count(len(left_out), 'case')} that the model was trained on; "
            "summary.json lists them."
        )
    splits = f" of the split {', '.join(result.subject['splits'])}" if result.subject["splits"] else ""
    mode = f", with {prompt or 'box'} prompts" if result.subject["prompted"] else ""
    print_message(f"{format_count(len(result.cases), 'case')}{splits} scored{mode}. Results are in {output}")


def _format_estimate(estimate: "Estimate | None") -> str:
    if estimate is None:
        return ""
    digits = 3 if estimate.mean <= 1 else 1
    interval = "" if estimate.low is None else f" ({estimate.low:.{digits}f}–{estimate.high:.{digits}f})"
    return f"{estimate.mean:.{digits}f}{interval}"
