"""The one training path: check the inputs, prepare the samples, train, and export a model directory."""

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lobule.core.errors import InputError, ModelError
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.datasets.fingerprints import fingerprints
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.splits import split_training_rows
from lobule.io.output_directory import DEFAULT_ADVICE, require_absent_files
from lobule.models.store import CARD_FILE, ModelDirectory
from lobule.training.cache import CACHE_DIRECTORY, remove_cache
from lobule.training.checkpoint import list_checkpoints, read_training_state
from lobule.training.distributed import DistributedContext, is_main_process
from lobule.training.export import UNDERTRAINED_KEY, export_model
from lobule.training.recipe import parse_recipe
from lobule.training.registry import find_strategy, get_strategy_type
from lobule.training.run import TrainingRun
from lobule.training.schema import Recipe


class UndertrainedWarning(UserWarning):
    """The time limit allowed too few steps to give a usable model."""


def train_model(
    recipe: Recipe,
    rows: Sequence[ManifestRow],
    output_directory: Path,
    *,
    from_model: str | Path | None = None,
    minutes: float | None = None,
    resume: bool = False,
    cache_directory: Path | None = None,
    device: str = "auto",
    on_progress: ProgressCallback = ignore_progress,
) -> None:
    """Train one model on the `train` and `val` rows, and export it.

    Args:
        recipe: The validated recipe.
        rows: The manifest's rows. Those of other splits are not opened.
        output_directory: The model's directory, which also holds the checkpoints.
        from_model: A model to fine-tune. Its network settings replace the recipe's.
        minutes: The time limit of the training loop, into which the schedule is fitted.
        resume: Continue from the checkpoints in `output_directory`, if there are any.
        cache_directory: A cache that several runs on the same rows share. The caller removes it.
        device: "auto", "cpu" or "cuda".
        on_progress: Receives the completed fraction and a status message.

    Raises:
        InputError: An argument or the data do not suit the recipe or the checkpoint.
        ModelError: The parent model does not suit the recipe, or training diverged.
        OutputError: `output_directory` holds another model or run, or its cache cannot be deleted.
    """
    if minutes is not None and not minutes > 0:
        raise InputError(f"expected minutes above 0, found {minutes}")
    context = DistributedContext.from_device(device)
    checkpoints = list_checkpoints(output_directory)
    stored_state = read_training_state(checkpoints[0]) if resume and checkpoints else None
    if stored_state is None:
        require_no_training_results(output_directory, f"use --resume (resume=True), or {DEFAULT_ADVICE}")
    parent = None if from_model is None else ModelDirectory.open(from_model).require_task(recipe.task)
    if parent is not None:
        recipe = _inherit_settings(recipe, parent.card.training.recipe, parent.path)
    elif stored_state is not None and stored_state.started_from:
        if len(checkpoints) < len(recipe.network_names) - len(recipe.get_reused_models()):
            raise InputError(
                f"this run started from {stored_state.started_from}; give --from (from_model) again",
                output_directory,
            )
        recipe = _inherit_settings(recipe, stored_state.recipe, output_directory)

    data = recipe.data
    training_rows, validation_rows = split_training_rows(
        rows, data.validation, data.validation_site, recipe.seed
    )
    training_rows = _limit_patients(recipe, training_rows)
    strategy_type = get_strategy_type(recipe)
    strategy_type.validate_rows(recipe, [*training_rows, *validation_rows])
    recipe = strategy_type.plan_recipe(recipe, training_rows)
    if stored_state is not None:
        _require_same_recipe(recipe, stored_state.recipe, output_directory)
    run = TrainingRun(
        recipe,
        training_rows,
        validation_rows,
        output_directory,
        cache_directory or output_directory / CACHE_DIRECTORY,
        minutes,
        parent,
        context,
        on_progress if is_main_process() else ignore_progress,
    )
    if is_main_process():
        _train_and_export(run)
    else:
        with ExitStack() as open_caches:
            run.train_networks(open_caches)
        context.wait_for_processes()


def check_recipe(
    recipe: Recipe,
    training_rows: Sequence[ManifestRow],
    scored_rows: Sequence[ManifestRow],
    load_pretrained: bool,
) -> None:
    """Raise InputError now for what would otherwise fail after other recipes have trained.

    Args:
        recipe: The recipe to check.
        training_rows: The rows of the splits `train` and `val`.
        scored_rows: The rows that the trained model will be scored on.
        load_pretrained: Whether the run will start from pretrained encoders.
    """
    strategy_type = get_strategy_type(recipe)
    strategy_type.validate_rows(recipe, [*training_rows, *scored_rows])
    _limit_patients(recipe, [row for row in training_rows if row.split != "val"])
    if load_pretrained:
        strategy_type.check_pretrained_weights(recipe)


def require_no_training_results(directory: Path, checkpoint_advice: str = DEFAULT_ADVICE) -> None:
    """Raise OutputError if `directory` holds a model, or a checkpoint (with `checkpoint_advice`)."""
    checkpoint_names = [path.name for path in list_checkpoints(directory)]
    require_absent_files(directory, checkpoint_names, "a training run", checkpoint_advice)
    require_absent_files(directory, [CARD_FILE], "a model", DEFAULT_ADVICE)


def _train_and_export(run: TrainingRun) -> None:
    private_cache = run.output_directory / CACHE_DIRECTORY
    # The cache of a killed run may describe files that have since changed.
    remove_cache(private_cache)
    try:
        with ExitStack() as open_caches:
            trained_networks = run.train_networks(open_caches)
            # The other processes have closed their caches when they reach this barrier.
            run.context.wait_for_processes()
            run.on_progress(1, "exporting and checking the model")
            # Validation patients set the threshold and stop the run, so they count as seen.
            seen = _compute_fingerprints([*run.training_rows, *run.validation_rows], run.cache_directory)
            card = export_model(
                trained_networks, run.training_rows, run.validation_rows, seen, run.output_directory
            )
    finally:
        remove_cache(private_cache)
    if UNDERTRAINED_KEY in card.scores:
        warnings.warn(f"{run.output_directory}: {card.training.summary}", UndertrainedWarning, stacklevel=2)


def _limit_patients(recipe: Recipe, training_rows: Sequence[ManifestRow]) -> list[ManifestRow]:
    """Keep `data.patients` patients. Smaller subsets nest in larger ones, as a learning curve requires."""
    patient_count = recipe.data.patients
    patients = sorted(
        {row.patient for row in training_rows},
        key=lambda patient: hashlib.sha256(f"{recipe.seed}:{patient}".encode()).digest(),
    )
    if patient_count is not None and patient_count > len(patients):
        raise InputError(f"data.patients is {patient_count}, but there are only {len(patients)} to train on")
    selected = set(patients[:patient_count])
    return [row for row in training_rows if row.patient in selected]


def _compute_fingerprints(rows: Sequence[ManifestRow], cache_directory: Path) -> list[str]:
    """Return the rows' image fingerprints, memoized for the runs that share `cache_directory`."""
    path = cache_directory / "fingerprints.json"
    by_case: dict[str, str] = json.loads(path.read_bytes()) if path.exists() else {}
    missing = [row for row in rows if row.case not in by_case]
    by_case |= zip((row.case for row in missing), fingerprints(missing), strict=True)
    path.write_text(json.dumps(by_case), "utf-8")
    return [by_case[row.case] for row in rows]


def _inherit_settings(recipe: Recipe, parent_settings: Mapping[str, Any], source: Path) -> Recipe:
    message = "was not trained with this kind of recipe, so its weights do not fit it"
    try:
        if parent_settings and find_strategy(parent_settings).recipe_type is type(recipe):
            return recipe.inherit_settings(parent_settings)
    except (InputError, KeyError, ValidationError) as error:
        raise ModelError(message, source) from error
    raise ModelError(message, source)


def _require_same_recipe(recipe: Recipe, stored_settings: Mapping[str, Any], output_directory: Path) -> None:
    if difference := recipe.find_difference(parse_recipe(stored_settings, output_directory)):
        key, stored_value, current_value = difference
        raise InputError(
            f"the checkpoint has {key} = {stored_value}, not {current_value}; resume with the same settings",
            output_directory,
        )
