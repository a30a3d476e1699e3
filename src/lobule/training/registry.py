"""The registry of training strategies. It imports no PyTorch, so recipes load without the `train` extra."""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from lobule.core.errors import InputError, format_suggestion
from lobule.tasks.registry import get_task
from lobule.training import strategies
from lobule.training.schema import Recipe

if TYPE_CHECKING:
    from lobule.training.strategy import TrainingStrategy

DEFAULT_TASK = "ultrasound-lesion"


@dataclass(frozen=True)
class StrategyRegistration:
    """A strategy and the recipes that select it; see `register_strategy`."""

    recipe_type: type[Recipe]
    strategy_type: "type[TrainingStrategy[Any]] | str"
    tasks: Sequence[str]
    marker_key: str | None


STRATEGIES: dict[str, StrategyRegistration] = {}


def register_strategy(
    name: str,
    recipe_type: type[Recipe],
    strategy_type: "type[TrainingStrategy[Any]] | str",
    tasks: Sequence[str] = (),
    marker_key: str | None = None,
) -> None:
    """Make a strategy available to `train` and `compare`.

    Args:
        name: The value of a recipe's `strategy` key that selects it.
        recipe_type: The schema of its recipes.
        strategy_type: The strategy's class, or its "module:Class" name to defer importing PyTorch.
        tasks: The tasks for which it is the default.
        marker_key: A top-level recipe key whose presence selects it, whatever the task.
    """
    STRATEGIES[name] = StrategyRegistration(recipe_type, strategy_type, tasks, marker_key)


def find_strategy(settings: Mapping[str, Any]) -> StrategyRegistration:
    """Select the strategy for a recipe's settings: by `strategy`, else by a marker key, else by `task`.

    Raises:
        InputError: No registered strategy matches.
    """
    _import_built_in_strategies()
    task = str(settings.get("task") or DEFAULT_TASK)
    if not any(task in registration.tasks for registration in STRATEGIES.values()):
        get_task(task)  # An installed task's module may register a strategy when it is imported.
    if settings.get("strategy") is not None:
        key, name, choices = "strategy", str(settings["strategy"]), STRATEGIES
    else:
        for registration in STRATEGIES.values():
            if registration.marker_key in settings:
                return registration
        key, name = "task", task
        choices = {name: entry for entry in STRATEGIES.values() for name in entry.tasks}
    if name not in choices:
        raise InputError(f"no training strategy for {key}='{name}'; {format_suggestion(name, choices)}")
    return choices[name]


def get_strategy_type(recipe: Recipe) -> "type[TrainingStrategy[Any]]":
    """Return the class that trains `recipe`, importing it if necessary."""
    strategy_type = find_strategy(recipe.model_dump()).strategy_type
    return pkgutil.resolve_name(strategy_type) if isinstance(strategy_type, str) else strategy_type


@cache
def _import_built_in_strategies() -> None:
    """Each package in `strategies/` registers itself in its `recipe` module."""
    for package in pkgutil.iter_modules(strategies.__path__):
        importlib.import_module(f"{strategies.__name__}.{package.name}.recipe")
