"""`lobule import-nnunet`."""

from pathlib import Path
from typing import Annotated

import typer

from lobule.cli.console import print_message
from lobule.cli.options import Output
from lobule.core.extras import require_extra


def import_nnunet(
    results_directory: Annotated[
        Path, typer.Argument(metavar="RESULTS", help="Holds plans.json, dataset.json and the folds.")
    ],
    output: Output,
    channels: Annotated[
        str,
        typer.Option(
            metavar="NAME,...",
            help="What each channel is: image (ultrasound), pre, first, early, late, t1, t2, dwi.",
        ),
    ] = "",
    labels: Annotated[
        str, typer.Option(metavar="NAME,...", help="The labels or regions in dataset.json that are lesions.")
    ] = "",
    folds: Annotated[str, typer.Option(metavar="N,...", help="By default, every numbered fold.")] = "",
    checkpoint: Annotated[str, typer.Option(metavar="FILE", help="In each fold.")] = "checkpoint_final.pth",
    orientation: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="Reorient volumes as the training files were, such as RAS."),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Run every tile, fold and mirror image, as nnU-Net does.")
    ] = False,
    mirroring: Annotated[bool, typer.Option(help="Average over mirror images.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model in DIR.")] = False,
) -> None:
    """Convert a trained nnU-Net v2 model to a model directory.

    Needs the `train` extra. The model then runs without it.

    Example: lobule import-nnunet nnUNet_results/Dataset101_Tumours --channels first -o my-model
    """
    with require_extra("train", "import-nnunet"):
        from lobule.nnunet_import import convert

    card = convert.import_nnunet(
        results_directory,
        output,
        channels=_split_list(channels.lower()),
        labels=_split_list(labels),
        folds=_split_list(folds),
        checkpoint=checkpoint,
        orientation=orientation,
        exact=exact,
        mirroring=mirroring,
        overwrite=overwrite,
    )
    print_message(f"{card.description} {card.training.summary}")
    print_message(f"The {card.task} model is in {output}")


def _split_list(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]
