"""`lobule predict`."""

from typing import Annotated

import typer

import lobule
from lobule.cli.console import compute_exit_status, print_message, show_progress
from lobule.cli.imports import pause_garbage_collection
from lobule.cli.options import Dataset, Device, Output, Overwrite, Prompted, Seed, Split
from lobule.core.progress import format_count

Prompt = Annotated[
    str | None,
    typer.Option(metavar="box|point", help="Prompt with a box around, or a point in, each reference lesion."),
]
UseMasks = Annotated[
    bool,
    typer.Option("--use-masks", help="Give a lesion classifier the reference masks, not predicted ones."),
]


def predict(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A bundled model's name, or a model directory.")
    ],
    dataset: Dataset,
    output: Output,
    split: Split = None,
    prompted: Prompted = False,
    prompt: Prompt = None,
    use_masks: UseMasks = False,
    seed: Seed = 0,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Write a mask, or probabilities, for each row of a manifest.

    For a directory of images with no manifest, use `lobule analyze`.

    Example: lobule predict ultrasound-lesion manifest.csv -o masks
    """
    with pause_garbage_collection():
        run_predict = lobule.predict
    with show_progress("Predicting") as on_progress:
        predictions = run_predict(
            model,
            dataset,
            output,
            split=split,
            prompted=prompted,
            prompt=prompt,
            use_masks=use_masks,
            seed=seed,
            device=device,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    for error in predictions.failures:
        print_message(f"failed: {error}")
    print_message(f"{format_count(len(predictions.written), 'prediction')} written to {output}")
    raise typer.Exit(compute_exit_status(len(predictions.written), len(predictions.failures)))
