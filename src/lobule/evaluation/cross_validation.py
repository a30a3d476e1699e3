"""`lobule.train`: one model, or a cross-validation whose folds are scored on their held-out patients."""

from collections.abc import Sequence
from pathlib import Path

from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.datasets.manifest import ManifestRow, read_manifest
from lobule.datasets.splits import select_fitting_rows
from lobule.evaluation.evaluate import exclude_training_rows, save_evaluation, score_predictions
from lobule.evaluation.sources import PredictionSource
from lobule.io.output_directory import DEFAULT_ADVICE, require_absent_files
from lobule.training.checkpoint import Metrics
from lobule.training.export import export_ensemble
from lobule.training.folds import FOLDS_RECORD, get_inherited_fingerprints, read_stored_settings, train_folds
from lobule.training.recipe import load_recipe
from lobule.training.schema import Recipe
from lobule.training.train import train_model

SCORES_DIRECTORY = "cross-validation"


def train(
    recipe: str | Path,
    dataset: str | Path,
    output: str | Path,
    *,
    from_model: str | Path | None = None,
    minutes: float | None = None,
    folds: int | None = None,
    resume: bool = False,
    preset: str | None = None,
    overrides: Sequence[str] = (),
    device: str = "auto",
    on_progress: ProgressCallback = ignore_progress,
) -> Path:
    """Train a model on a manifest's `train` and `val` splits.

    Args:
        recipe: A built-in recipe's name, or a TOML file.
        dataset: A manifest, or a data set's directory.
        output: The model's directory.
        from_model: A model to fine-tune. Its network settings replace the recipe's.
        minutes: The time limit of the training loop, into which the schedule is fitted. Each fold gets all
            of it. A limit that allows too few steps gives an `UndertrainedWarning`.
        folds: Cross-validate with this many folds of patients; `output` is then their ensemble.
        resume: Continue the run in `output`.
        preset: The name of one of the recipe's presets, such as "cpu".
        overrides: Assignments such as `optimisation.steps=500`, applied after the preset.
        device: "auto", "cpu" or "cuda".
        on_progress: Receives the completed fraction and a status message.

    Returns:
        The model's directory.

    Raises:
        InputError: An argument, the recipe or the data are invalid.
        ModelError: `from_model` does not suit the recipe, or training diverged.
        OutputError: `output` holds another model or run.
    """
    output_directory = Path(output)
    if preset is not None:
        overrides = [f"preset={preset}", *overrides]
    settings = load_recipe(recipe, overrides, read_stored_settings(output_directory) if resume else None)
    rows = read_manifest(dataset)
    if folds is None or not resume:
        advice = f"continue it with --folds and --resume (folds, resume=True), or {DEFAULT_ADVICE}"
        require_absent_files(output_directory, [FOLDS_RECORD], "a cross-validation", advice)
    if folds is None:
        train_model(
            settings,
            rows,
            output_directory,
            from_model=from_model,
            minutes=minutes,
            resume=resume,
            device=device,
            on_progress=on_progress,
        )
    else:
        _cross_validate(settings, rows, output_directory, folds, from_model, minutes, device, on_progress)
    return output_directory


def _cross_validate(
    recipe: Recipe,
    rows: Sequence[ManifestRow],
    output_directory: Path,
    fold_count: int,
    from_model: str | Path | None,
    minutes: float | None,
    device: str,
    on_progress: ProgressCallback,
) -> None:
    inherited_fingerprints = get_inherited_fingerprints(recipe, from_model)
    scored_rows, excluded_rows = exclude_training_rows(select_fitting_rows(rows), inherited_fingerprints)
    models = train_folds(
        recipe, rows, output_directory, fold_count, from_model, minutes, on_progress, device=device
    )
    source = PredictionSource.from_models(models, scored_rows)
    description = {"cross_validation": fold_count, "left_out": [row.case for row in excluded_rows]}
    evaluation = score_predictions(source, description)
    save_evaluation(evaluation, source, output_directory / SCORES_DIRECTORY)
    metrics: Metrics = {name: round(estimate.mean, 4) for name, estimate in evaluation.groups["all"].items()}
    if excluded_rows:
        metrics["cases_left_out"] = len(excluded_rows)
    export_ensemble(sorted(set(models.values())), output_directory, metrics)
