"""Deciding what a comparison trains and scores. Invalid input is rejected here, before any training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lobule.core.errors import InputError
from lobule.datasets.fingerprints import fingerprints
from lobule.datasets.layouts.files import UNLABELED_SPLIT
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.splits import (
    FITTING_SPLITS,
    select_fitting_rows,
    select_scoring_rows,
    split_folds,
    split_training_rows,
)
from lobule.evaluation.comparison.experiment import Arm
from lobule.evaluation.evaluate import exclude_training_rows
from lobule.tasks.base import Task
from lobule.tasks.model import Model, load_case_model
from lobule.tasks.registry import get_task
from lobule.training.recipe import load_recipe
from lobule.training.schema import Recipe

HOLDOUT_FOLD_COUNT = 5  # Without a split to score, one patient in this many is held out.


@dataclass(frozen=True)
class ComparisonPlan:
    """The validated inputs of a comparison.

    Attributes:
        recipes: The recipe of each arm that is trained, by arm name.
        parents: The model that each of those arms fine-tunes, or None.
        models: The model of each arm that names one.
        task: None if all arms are directories of predictions.
        needs_boxes: Whether the models take box prompts. None if `task` is.
        input_names: The first model's input channels.
        training_rows: The rows that recipes and the trivial baseline are fitted to.
        scored_rows: The rows that all arms are scored on.
        excluded_rows: Rows that are not scored because a model was trained on their images.
    """

    recipes: dict[str, Recipe]
    parents: dict[str, str | Path | None]
    models: dict[str, Model]
    task: Task | None
    needs_boxes: bool | None
    input_names: Sequence[str]
    training_rows: list[ManifestRow]
    scored_rows: list[ManifestRow]
    excluded_rows: list[ManifestRow]


def plan_comparison(
    arms: Sequence[Arm],
    manifest: list[ManifestRow],
    overrides: Sequence[str],
    from_model: str | Path | None,
    split: str | None,
    folds: int | None,
    seed: int,
) -> ComparisonPlan:
    """Load the arms' recipes and models, and split `manifest`. The arguments are those of `compare`.

    Raises:
        InputError: If the arms are not comparable, or the data do not suit a recipe.
    """
    # An arm's own settings come last, so that `overrides` never remove the differences between arms.
    recipes = {
        arm.name: load_recipe(arm.recipe, [f"seed={seed}", *overrides, *arm.set])
        for arm in arms
        if arm.recipe
    }
    models = {arm.name: load_case_model(arm.model) for arm in arms if arm.model}
    task_names = {recipe.task for recipe in recipes.values()} | {model.task.name for model in models.values()}
    if len(task_names) > 1:
        raise InputError(f"the arms are for different tasks: {' and '.join(sorted(task_names))}")
    box_modes = {recipe.needs_box for recipe in recipes.values()} | {
        model.needs_box for model in models.values()
    }
    if len(box_modes) > 1:
        raise InputError("some arms are given boxes and some are not; their scores cannot be compared")
    parents = _select_parents(arms, recipes, from_model)
    training_rows, scored_rows = _split_rows(manifest, split, folds, seed, bool(recipes))
    seen = [fingerprint for model in models.values() for fingerprint in model.card.training.fingerprints]
    if recipes:
        # PyTorch is imported only if an arm is trained.
        from lobule.training.folds import get_inherited_fingerprints

        for recipe in recipes.values():
            seen += get_inherited_fingerprints(recipe, from_model)
        if not folds:
            seen += fingerprints(training_rows)
            training_rows = _assign_validation_rows(training_rows, list(recipes.values()))
    scored_rows, excluded_rows = exclude_training_rows(scored_rows, seen)
    for name, recipe in recipes.items():
        from lobule.training.train import check_recipe

        check_recipe(recipe, training_rows, scored_rows, load_pretrained=parents[name] is None)
    input_lists = [
        *(recipe.input_channels for recipe in recipes.values()),
        *(model.inputs for model in models.values()),
    ]
    return ComparisonPlan(
        recipes=recipes,
        parents=parents,
        models=models,
        task=get_task(task_names.pop()) if task_names else None,
        needs_boxes=box_modes.pop() if box_modes else None,
        input_names=next(filter(None, input_lists), ()),
        training_rows=training_rows,
        scored_rows=scored_rows,
        excluded_rows=excluded_rows,
    )


def _select_parents(
    arms: Sequence[Arm], recipes: Mapping[str, Recipe], from_model: str | Path | None
) -> dict[str, str | Path | None]:
    transfer_names = [arm.name for arm in arms if arm.transfer and arm.recipe]
    if transfer_names and from_model is None:
        raise InputError("this study transfers from a model; give it with --from (from_model)")
    fine_tuned = (transfer_names or list(recipes)) if from_model else []
    if len({repr(recipes[name].get_network_settings()) for name in fine_tuned}) > 1:
        raise InputError("--from would give every arm that model's network, but these arms differ in theirs")
    return {name: from_model if name in fine_tuned else None for name in recipes}


def _assign_validation_rows(rows: list[ManifestRow], recipes: Sequence[Recipe]) -> list[ManifestRow]:
    """Draw the validation patients once if all recipes would draw the same ones: it reads every image."""
    settings = {(recipe.data.validation, recipe.data.validation_site, recipe.seed) for recipe in recipes}
    if len(settings) > 1:
        return rows
    training_rows, validation_rows = split_training_rows(rows, *settings.pop())
    return [
        *(replace(row, split="train") for row in training_rows),
        *(replace(row, split="val") for row in validation_rows),
    ]


def _split_rows(
    manifest: list[ManifestRow], split: str | None, folds: int | None, seed: int, has_recipes: bool
) -> tuple[list[ManifestRow], list[ManifestRow]]:
    """Return the rows that may be trained on, and the rows to score."""
    if folds:
        if split or not has_recipes:
            raise InputError("--folds trains recipes and scores the 'train' split; it takes no --split")
        training_rows, held_out_rows = split_folds(manifest, folds, seed)[0]
        return [*training_rows, *held_out_rows], [*training_rows, *held_out_rows]
    if (
        has_recipes
        and split is None
        and all(row.split in (*FITTING_SPLITS, UNLABELED_SPLIT) for row in manifest)
    ):
        return split_folds(manifest, HOLDOUT_FOLD_COUNT, seed)[0]
    scored_rows = select_scoring_rows(manifest, split)
    if has_recipes:
        # The same rows as in `lobule train`, which include blank splits unless a row says 'train'.
        training_rows = select_fitting_rows(manifest)
        if split is None:
            training_names = {row.case for row in training_rows}
            scored_rows = [row for row in scored_rows if row.case not in training_names]
    else:
        training_rows = [row for row in manifest if row.split in ("train", "val")]
    scored_patients = {row.patient for row in scored_rows}
    shared_patients = scored_patients & {row.patient for row in training_rows}
    if has_recipes and shared_patients and any(row.split != "val" for row in scored_rows):
        raise InputError(
            f"the patient '{min(shared_patients)}' would be both trained on and scored; "
            "keep each patient in one split"
        )
    return [row for row in training_rows if row.patient not in scored_patients], scored_rows
