"""Experiments: the arms of a comparison, in TOML. The command line calls an experiment a study."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from lobule.core.errors import InputError, format_suggestion
from lobule.core.strict_model import StrictModel, format_validation_error
from lobule.io.text import read_toml
from lobule.models.store import CARD_FILE, list_bundled_models
from lobule.training.recipe import list_built_in_recipes

BUILT_IN_DIRECTORY = Path(__file__).parent / "experiments"
Baseline = Literal["trivial", "clustering"]


class Arm(StrictModel):
    """A recipe to train, a trained model, a directory of predictions, or a baseline."""

    name: str
    recipe: str | None = None
    set: list[str] = []
    transfer: bool = False  # Whether it starts from the model given as `from_model`.
    reuse: list[str] = []  # Stages that are copied from the first arm.
    model: str | None = None
    predictions: str | None = None
    baseline: Baseline | None = None
    swept: tuple[str, str] | None = None  # Its name without the swept setting, and that setting's value.

    @property
    def directory_name(self) -> str:
        return re.sub(r"[^a-z0-9.]+", "-", self.name.lower()).strip("-.") or "arm"


class Experiment(StrictModel):
    """A list of arms. Every arm is tested against the first."""

    description: str = ""
    recipe: str | None = None  # The default for arms that name no other source.
    set: list[str] = []
    sweep: str | None = None  # KEY=VALUE,VALUE: each arm is trained with each value.
    arms: list[Arm] = Field(min_length=1)

    def expand_arms(self, sweep: str | None = None) -> list[Arm]:
        """Return one arm for each swept value, with the defaults applied and the trivial baseline last.

        Raises:
            InputError: If `sweep` is malformed, an arm has no source, or two arms have the same name.
        """
        key, _, value_list = (sweep or self.sweep or "").partition("=")
        if key and not value_list:
            raise InputError(f"sweep is '{key}', expected KEY=VALUE,VALUE")
        values = [value.strip() for value in re.split(r",(?![^\[]*\])", value_list)]
        arms = []
        for arm in self.arms:
            if arm.model or arm.predictions or arm.baseline:
                arms.append(arm)
                continue
            if not (recipe := arm.recipe or self.recipe):
                raise InputError(f"the arm '{arm.name}' has no recipe, model, predictions or baseline")
            trained = arm.model_copy(update={"recipe": recipe, "set": [*self.set, *arm.set]})
            arms += [_apply_swept_value(trained, key, value) for value in values] if key else [trained]
        arms.append(Arm(name="trivial baseline", baseline="trivial"))
        names = [arm.directory_name for arm in arms]
        if duplicates := [arm.name for arm in arms if names.count(arm.directory_name) > 1]:
            raise InputError(f"two arms have the name '{duplicates[0]}'; rename one")
        return arms


def list_built_in_experiments() -> dict[str, Path]:
    """Return the built-in experiments' files, by name."""
    return {path.stem: path for path in sorted(BUILT_IN_DIRECTORY.glob("*.toml"))}


def load_experiment(entries: Sequence[str]) -> Experiment:
    """Load one experiment by name or file, or create one from recipes, models and prediction directories.

    Raises:
        InputError: If `entries` is empty, or an entry is unknown or invalid.
    """
    if not entries:
        raise InputError("expected a study, or recipes, models or directories of predictions to compare")
    path = list_built_in_experiments().get(entries[0], Path(entries[0]))
    if len(entries) == 1 and path.is_file() and "arms" in (settings := read_toml(path)):
        try:
            return Experiment.model_validate(settings)
        except ValidationError as error:
            raise InputError(format_validation_error(error), path) from error
    arms = [_create_arm(entry) for entry in entries]
    if len({arm.directory_name for arm in arms}) < len(arms):
        # Different runs often end in the same directory name.
        arms = [arm.model_copy(update={"name": f"{number} {arm.name}"}) for number, arm in enumerate(arms, 1)]
    return Experiment(arms=arms)


def _apply_swept_value(arm: Arm, key: str, value: str) -> Arm:
    name = f"{arm.name}, {key.rpartition('.')[2]} {value}"
    return arm.model_copy(
        update={"name": name, "set": [*arm.set, f"{key}={value}"], "swept": (arm.name, value)}
    )


def _create_arm(entry: str) -> Arm:
    """A bundled model's name selects the model, not the recipe of the same name."""
    path = Path(entry)
    if entry in list_bundled_models() or (path / CARD_FILE).is_file():
        return Arm(name=path.resolve().name, model=entry)
    if entry in list_built_in_recipes() or path.is_file():
        return Arm(name=path.stem, recipe=entry)
    if path.is_dir():
        return Arm(name=path.resolve().name, predictions=entry)
    suggestion = format_suggestion(entry, [*list_built_in_experiments(), *list_built_in_recipes()])
    raise InputError(f"not a study, recipe, model or directory; {suggestion}", entry)
