"""The built-in recipes and comparison studies, as `lobule recipes` lists and prints them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lobule.evaluation.comparison.experiment import list_built_in_experiments, load_experiment
from lobule.io.text import read_text, read_toml
from lobule.training.recipe import find_recipe, list_built_in_recipes, load_recipe


@dataclass(frozen=True)
class RecipeInfo:
    """A built-in recipe for `train`, or a built-in study for `compare`.

    Attributes:
        name: The name to give in place of a TOML file.
        kind: "recipe" or "study".
        description: What it trains or compares.
        presets: The names of a recipe's presets.
    """

    name: str
    kind: Literal["recipe", "study"]
    description: str
    presets: tuple[str, ...] = ()


def list_recipes() -> list[RecipeInfo]:
    """Return the built-in recipes, followed by the built-in studies."""
    recipes = [
        RecipeInfo(name, "recipe", load_recipe(name).description, tuple(read_toml(path).get("presets", ())))
        for name, path in list_built_in_recipes().items()
    ]
    studies = [
        RecipeInfo(name, "study", load_experiment([name]).description) for name in list_built_in_experiments()
    ]
    return [*recipes, *studies]


def read_recipe(recipe: str | Path) -> str:
    """Return the TOML text of a recipe or study, to save and edit.

    Args:
        recipe: A built-in name, or a file.

    Raises:
        InputError: `recipe` is neither.
    """
    return read_text(list_built_in_experiments().get(str(recipe)) or find_recipe(recipe))
