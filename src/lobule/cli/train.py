"""`lobule train`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

import lobule
from lobule.cli.console import print_message, show_progress
from lobule.cli.options import Dataset, Output
from lobule.core.extras import require_extra

TrainingDevice = Annotated[
    str, typer.Option(metavar="auto|cpu|cuda", help="Training device; auto selects a GPU if there is one.")
]


def train(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A built-in recipe's name, or a TOML file.")
    ],
    dataset: Dataset,
    output: Output,
    from_model: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this model.")
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(metavar="N", help="Time limit, into which the schedule is fitted.")
    ] = None,
    folds: Annotated[
        int | None, typer.Option(metavar="K", help="Cross-validate by patient; DIR is the folds' ensemble.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in DIR.")] = False,
    preset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Apply a preset of the recipe, such as cpu, before --set."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a setting of the recipe; may repeat."),
    ] = None,
    device: TrainingDevice = "auto",
) -> None:
    """Train a model on a manifest's 'train' split.

    Needs the `train` extra. `lobule recipes` lists the recipes.

    Example: lobule train ultrasound-lesion manifest.csv -o my-model --from ultrasound-lesion --minutes 20
    """
    with require_extra("train", "train"):
        from lobule.training.distributed import is_main_process
        from lobule.training.train import UndertrainedWarning

    # The summary below reports an undertrained model.
    with show_progress("Training") as on_progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", UndertrainedWarning)
        lobule.train(
            recipe,
            dataset,
            output,
            from_model=from_model,
            minutes=minutes,
            folds=folds,
            resume=resume,
            preset=preset,
            overrides=overrides or (),
            device=device,
            on_progress=on_progress,
        )
    if is_main_process():
        _print_summary(output)


def _print_summary(model_directory: Path) -> None:
    from lobule.models.store import ModelDirectory
    from lobule.training.export import UNDERTRAINED_KEY

    card = ModelDirectory.open(model_directory).card
    print_message(card.training.summary)
    omitted_titles = {"export", UNDERTRAINED_KEY}
    if "validation" in card.scores:
        omitted_titles.add("last_check")
    for title, metrics in card.scores.items():
        values = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if value is not None)
        if values and title not in omitted_titles:
            print_message(f"{title.replace('_', ' ').capitalize()}: {values}")
    if UNDERTRAINED_KEY in card.scores:
        print_message(f"warning: the model in {model_directory} is undertrained; train with more --minutes")
    else:
        print_message(f"The model is in {model_directory}")
