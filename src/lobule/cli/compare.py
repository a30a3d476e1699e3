"""`lobule compare`."""

from pathlib import Path
from typing import Annotated

import typer

import lobule
from lobule.cli.console import print_message, print_table, show_progress
from lobule.cli.imports import pause_garbage_collection
from lobule.cli.options import Output, Overwrite, Split
from lobule.cli.train import TrainingDevice
from lobule.core.errors import InputError


def compare(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="ENTRY... DATASET",
            help="A study; or recipes, models and directories of predictions. Then a manifest.",
        ),
    ],
    output: Output,
    split: Split = None,
    folds: Annotated[
        int | None, typer.Option(metavar="K", help="Cross-validate each arm by patient.")
    ] = None,
    from_model: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="The model to transfer from.")
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(metavar="N", help="The time limit of each training run.")
    ] = None,
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Apply this preset of every recipe, such as cpu.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting in every arm.")
    ] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="KEY=V,V", help="Train each arm with each value.")
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="Seed of splits, weights, batches and boxes.")
    ] = 0,
    seeds: Annotated[
        int, typer.Option(metavar="N", min=1, help="Train each arm with N seeds, and pool them.")
    ] = 1,
    prompted: Annotated[
        bool, typer.Option("--prompted", help="The directories' masks were made from boxes.")
    ] = False,
    device: TrainingDevice = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Compare methods on the same patients and budget.

    A study is a built-in set of arms, which `lobule recipes` lists, or a TOML file. Training needs the
    `train` extra.

    Example: lobule compare res-scab-prompted manifest.csv -o comparison
    """
    if len(arguments) < 2:
        raise InputError(
            "expected a study, or recipes, models or directories of predictions, and then a manifest"
        )
    with pause_garbage_collection():
        run_compare = lobule.compare
    with show_progress("Comparing") as on_progress:
        comparison = run_compare(
            arguments[:-1],
            arguments[-1],
            output,
            split=split,
            folds=folds,
            from_model=from_model,
            minutes=minutes,
            preset=preset,
            overrides=overrides or (),
            sweep=sweep,
            seed=seed,
            seeds=seeds,
            prompted=prompted,
            device=device,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    from lobule.evaluation.comparison.page import PAGE_FILE, format_overview

    print_table(*format_overview(comparison))
    print_message(f"Open {Path(output, PAGE_FILE)}")
