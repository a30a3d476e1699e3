"""The recipe schema: the settings that all recipes share, and inheritance from a parent model.

Field names are recipe keys, which users write in TOML and which cards and checkpoints store.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from lobule.models.card import Credit, StrictModel

UnitFraction = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]

# These keys describe the model or set its threshold; they do not affect the weights.
DESCRIPTIVE_KEYS = {"description", "decision", "credits", "strategy"}
# Version 0.1 stored these values for keys that a method recipe left unset.
UNSET_VALUES_0_1 = {"steps": 10000, "validate_every": 500}


class DataSettings(StrictModel):
    """The `data` table: how patients are divided between training and validation."""

    validation: float = Field(0.15, ge=0, lt=1)
    validation_site: str | None = None
    patients: PositiveCount | None = None  # Maximum number of training patients, for learning curves.


class OptimizerSettings(StrictModel):
    """The keys of an `optimisation` table that do not depend on the length of the run."""

    optimiser: Literal["adamw", "adam", "sgd"] = "adamw"
    learning_rate: NonNegative = 2e-3
    encoder_learning_rate: NonNegative | None = None  # Default: learning_rate.
    weight_decay: NonNegative = 0.05
    averaging: float = Field(0.998, ge=0, lt=1)  # EMA decay of the weights; 0 disables averaging.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    warm_up: UnitFraction = 0.03
    drops: list[UnitFraction] | Literal["linear"] = "linear"  # Run fractions at which the rate falls 10×.
    clip: float | None = Field(1, gt=0)  # Maximum gradient norm.
    patience: PositiveCount | None = None  # Validations without improvement before early stopping.


class Schedule(OptimizerSettings):
    """An `optimisation` table with a fixed step count."""

    steps: PositiveCount = 10000
    validate_every: PositiveCount = 500


class Recipe(StrictModel):
    """Base class of all recipes. A strategy's subclass adds its own tables.

    A recipe trains one or more networks in sequence. A single network has the name "".
    """

    task: str
    strategy: str | None = None  # Default: the strategy that is registered for the task.
    name: str | None = None  # Set for built-in recipes, to identify them on resume.
    preset: str | None = None
    description: str = ""
    seed: int = Field(0, ge=0)
    data: DataSettings = DataSettings()
    credits: dict[str, Credit] = {}  # By site.

    @property
    def network_names(self) -> Sequence[str]:
        """The networks to train, in order. Names prefix their weights, checkpoints and curves."""
        return ("",)

    @property
    def needs_box(self) -> bool:
        """Whether the trained model runs only with a box prompt."""
        return False

    @property
    def input_channels(self) -> Sequence[str]:
        """The first network's input channels, if the recipe chooses them."""
        return ()

    def get_schedule(self) -> Schedule:
        """Return the schedule, for recipes that fix one independently of the data."""
        raise NotImplementedError

    def get_network_settings(self) -> list[Any]:
        """Return the settings that a parent model would replace, for comparison between recipes."""
        settings = self.model_dump()
        return [_get_setting(settings, key) for key in self.list_inherited_keys()]

    def get_reused_models(self) -> dict[str, Path]:
        """Return, by network name, the models from which a network is copied instead of trained."""
        return {}

    def reuse_stages(self, source: "Recipe", names: Sequence[str], model_directory: Path) -> Self:
        """Return a recipe that copies the networks `names` from `source`'s model, where they are equal."""
        return self

    def list_pretrained_encoders(self) -> list[str]:
        """Return the names of the ImageNet encoders that training starts from, for the card's credits."""
        return []

    def list_inherited_keys(self) -> list[str]:
        """Return the dotted keys that define the networks, which fine-tuning takes from the parent."""
        return []

    def list_retained_keys(self, parent_settings: Mapping[str, Any]) -> list[str]:
        """Return the dotted keys inside inherited tables that keep this recipe's values."""
        return []

    def inherit_settings(self, parent_settings: Mapping[str, Any]) -> Self:
        """Return this recipe with the network settings of the model that is fine-tuned.

        Args:
            parent_settings: The recipe stored in the parent's card or in a checkpoint.

        Raises:
            KeyError: The parent lacks an inherited key.
            pydantic.ValidationError: The parent's networks do not fit this recipe.
        """
        original, merged = self.model_dump(), self.model_dump()
        for key in self.list_inherited_keys():
            value = _get_setting(parent_settings, key)
            _set_setting(merged, key, dict(value) if isinstance(value, dict) else value)
        for key in self.list_retained_keys(parent_settings):
            _set_setting(merged, key, _get_setting(original, key))
        return self.model_validate(merged)

    def find_difference(self, stored: "Recipe") -> tuple[str, Any, Any] | None:
        """Return the first key that affects the weights and differs, with its stored and current values."""
        stored_values, current_values = (
            dict(_flatten_settings(recipe.model_dump(mode="json", exclude=DESCRIPTIVE_KEYS)))
            for recipe in (stored, self)
        )
        for key in {**current_values, **stored_values}:
            stored_value, current_value = stored_values.get(key), current_values.get(key)
            if key == "name" and None in (stored_value, current_value):
                continue
            if current_value is None and stored_value == UNSET_VALUES_0_1.get(key.rpartition(".")[2]):
                continue
            if stored_value != current_value:
                return key, stored_value, current_value
        return None


class SingleScheduleRecipe(Recipe):
    """A recipe with one top-level `optimisation` table."""

    optimisation: Schedule = Schedule()

    def get_schedule(self) -> Schedule:
        return self.optimisation


def _get_setting(settings: Mapping[str, Any], key: str) -> Any:
    return reduce(getitem, key.split("."), settings)


def _set_setting(settings: dict[str, Any], key: str, value: Any) -> None:
    table_key, _, name = key.rpartition(".")
    table = _get_setting(settings, table_key) if table_key else settings
    table[name] = value


def _flatten_settings(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
