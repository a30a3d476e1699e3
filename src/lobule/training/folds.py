"""Training several models into one directory: cross-validation folds, or the arms of a comparison."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lobule.core.errors import InputError, OutputError, wrap_read_errors
from lobule.core.progress import ProgressCallback, scale_progress
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.splits import split_folds
from lobule.io.output_directory import DEFAULT_ADVICE, write_atomically
from lobule.models.store import CARD_FILE, ModelDirectory, compute_checksum
from lobule.training.checkpoint import list_checkpoints, read_training_state
from lobule.training.distributed import require_single_process
from lobule.training.recipe import parse_recipe
from lobule.training.registry import get_strategy_type
from lobule.training.schema import Recipe
from lobule.training.train import require_no_training_results, train_model

FOLDS_RECORD = "folds.json"


def train_folds(
    recipe: Recipe,
    rows: Sequence[ManifestRow],
    output_directory: Path,
    fold_count: int,
    from_model: str | Path | None,
    minutes: float | None,
    on_progress: ProgressCallback,
    cache_directory: Path | None = None,
    device: str = "auto",
) -> dict[str, Path]:
    """Train `fold-1` to `fold-K` in `output_directory`, skipping those that are complete.

    The other arguments are those of `train_model`, and apply to each fold.

    Returns:
        For each case, the directory of the model that was trained without its patient.

    Raises:
        InputError: The recipe sets `data.validation_site`, or there are fewer patients than folds.
        OutputError: `output_directory` holds another run.
    """
    require_single_process("cross-validation")
    if recipe.data.validation_site is not None:
        raise InputError("each fold selects its own validation patients; remove data.validation_site")
    splits = split_folds(rows, fold_count, recipe.seed)
    all_rows = [*splits[0][0], *splits[0][1]]
    strategy_type = get_strategy_type(recipe)
    strategy_type.validate_rows(recipe, all_rows)
    # All folds share one plan, because an ensemble's graphs share their preprocessing.
    recipe = strategy_type.plan_recipe(recipe, all_rows)
    record = {"folds": fold_count} | create_work_record(recipe, rows, from_model)
    claim_directory(output_directory, FOLDS_RECORD, record)
    models: dict[str, Path] = {}
    for index, (training_rows, scored_rows) in enumerate(splits):
        fold_directory = output_directory / f"fold-{index + 1}"
        # Early stopping and thresholds use patients from `training_rows`, never the scored ones.
        train_unless_complete(
            recipe,
            [replace(row, split="train") for row in training_rows],
            fold_directory,
            from_model,
            minutes,
            scale_progress(on_progress, index, fold_count, fold_directory.name),
            cache_directory,
            device,
        )
        models |= {row.case: fold_directory for row in scored_rows}
    return models


def train_unless_complete(
    recipe: Recipe,
    rows: Sequence[ManifestRow],
    output_directory: Path,
    from_model: str | Path | None,
    minutes: float | None,
    on_progress: ProgressCallback,
    cache_directory: Path | None,
    device: str,
) -> None:
    """Run or resume `train_model` unless the model exists, then delete its checkpoints to save disk space."""
    if not (output_directory / CARD_FILE).exists():
        train_model(
            recipe,
            rows,
            output_directory,
            from_model=from_model,
            minutes=minutes,
            resume=True,
            cache_directory=cache_directory,
            device=device,
            on_progress=on_progress,
        )
    for checkpoint in list_checkpoints(output_directory):
        checkpoint.unlink()


def get_inherited_fingerprints(recipe: Recipe, from_model: str | Path | None) -> list[str]:
    """Return the fingerprints of the images that a run's initial weights were trained on."""
    sources = [source for source in (from_model, *recipe.get_reused_models().values()) if source]
    return [
        fingerprint
        for source in sources
        for fingerprint in ModelDirectory.open(source).card.training.fingerprints
    ]


def create_work_record(
    recipe: Recipe, rows: Sequence[ManifestRow], from_model: str | Path | None
) -> dict[str, Any]:
    """Return a JSON-serializable record that identifies a run's recipe, data and parent model."""
    lines = []
    for row in rows:
        file_sizes = [path.stat().st_size for path in row.paths.values() if path.is_file()]
        lines.append(repr((row.case, row.patient, row.split, file_sizes)))
    return {
        "recipe": recipe.model_dump(mode="json"),
        "cases_sha256": compute_checksum("\n".join(lines).encode(errors="replace")),
        "from": from_model and ModelDirectory.open(from_model).get_identity(),
    }


def claim_directory(directory: Path, record_name: str, record: Mapping[str, Any]) -> None:
    """Write `record`, from `create_work_record`, to the file `record_name` in `directory`.

    Raises:
        OutputError: The directory holds a model or a run that another record, or none, describes.
    """
    path = directory / record_name
    if not path.exists():
        require_no_training_results(directory)
    # A run that failed before it wrote anything else can be replaced.
    if path.exists() and any(entry != path for entry in directory.iterdir()):
        stored = _read_record(path)
        keys = [key for key in {**stored, **record} if key != "recipe" and stored.get(key) != record.get(key)]
        difference = parse_recipe(record["recipe"], path).find_difference(
            parse_recipe(stored["recipe"], path)
        )
        if difference or keys:
            key = difference[0] if difference else keys[0]
            raise OutputError(
                f"holds a run with other settings or data ({key} differs); {DEFAULT_ADVICE}", directory
            )
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(record, indent=2).encode())


def read_stored_settings(output_directory: Path) -> dict[str, Any] | None:
    """Return the recipe settings of the run in `output_directory`, or None if it holds no run."""
    if (output_directory / FOLDS_RECORD).exists():
        return _read_record(output_directory / FOLDS_RECORD)["recipe"]
    checkpoints = list_checkpoints(output_directory)
    return read_training_state(checkpoints[0]).recipe if checkpoints else None


def _read_record(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path, "the record of a run"):
        record = json.loads(path.read_bytes())
        return record | {"recipe": dict(record["recipe"])}
