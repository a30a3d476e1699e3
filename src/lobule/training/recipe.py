"""Loading recipes from TOML, with presets and overrides."""

import copy
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from lobule.core.errors import InputError, format_suggestion, wrap_read_errors
from lobule.io.text import read_toml
from lobule.models.card import StrictModel, format_validation_error
from lobule.training.registry import find_strategy
from lobule.training.schema import Recipe

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"


def list_built_in_recipes() -> dict[str, Path]:
    """Return the path of each built-in recipe, by name."""
    return {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.toml"))}


def find_recipe(recipe: str | Path) -> Path:
    """Return the file of a recipe that is given by built-in name or by path.

    Raises:
        InputError: `recipe` is neither.
    """
    built_in = list_built_in_recipes()
    path = built_in.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise InputError(
            f"not a built-in recipe or a file; {format_suggestion(str(recipe), built_in)}", recipe
        )
    return path


def load_recipe(
    recipe: str | Path, overrides: Sequence[str] = (), stored_settings: Mapping[str, Any] | None = None
) -> Recipe:
    """Read a recipe, then apply its selected preset, then `overrides`.

    Args:
        recipe: A built-in recipe's name, or a TOML file.
        overrides: Assignments such as `optimisation.steps=500` or `preset=cpu`.
        stored_settings: The settings of a run to resume. They replace those of the built-in recipe that
            the run started from, which may have changed in a later release.

    Raises:
        InputError: The file, the preset or an override is invalid.
    """
    path = find_recipe(recipe)
    settings = read_toml(path)
    if not settings:
        raise InputError("is empty; `lobule recipes NAME` prints a recipe to start from", recipe)
    presets = settings.pop("presets", {})
    is_built_in = path.parent == RECIPE_DIRECTORY
    if is_built_in:
        settings["name"] = path.stem
    if is_built_in and stored_settings and _is_same_recipe(settings, stored_settings):
        settings = copy.deepcopy(dict(stored_settings))
        # A stage that the run left out is already absent.
        overrides = [override for override in overrides if not _removes_absent_stage(settings, override)]
    else:
        for override in overrides:
            if override.partition("=")[0].strip() == "preset":
                _apply_override(settings, override)
        _apply_preset(settings, presets, recipe)
    for override in overrides:
        _apply_override(settings, override)
    return parse_recipe(settings, recipe)


def parse_recipe(settings: Mapping[str, Any], source: str | Path) -> Recipe:
    """Validate `settings` against their strategy's schema. Absent keys take their defaults.

    Raises:
        InputError: A key is unknown or a value is invalid. The error names `source`.
    """
    with wrap_read_errors(source, "a recipe"):
        recipe_type = find_strategy(settings).recipe_type
    try:
        return recipe_type.model_validate(settings)
    except ValidationError as error:
        known_keys = {key.rpartition(".")[2]: key for key in _list_keys(recipe_type)}
        unknown_keys = [
            str(problem["loc"][-1]) for problem in error.errors() if problem["type"] == "extra_forbidden"
        ]
        matches = [match for key in unknown_keys for match in get_close_matches(key, known_keys, 1, 0.75)]
        suggestion = f"; did you mean '{known_keys[matches[0]]}'?" if matches else ""
        raise InputError(format_validation_error(error) + suggestion, source) from error


def _is_same_recipe(settings: Mapping[str, Any], stored_settings: Mapping[str, Any]) -> bool:
    if stored_settings.get("name") is not None:
        return bool(stored_settings["name"] == settings["name"])
    # Version 0.1 stored no name. Its built-in recipes differ in these keys or in their stages' views.
    identifying_keys = [key for key in ("task", "method") if key in settings]
    if any(stored_settings.get(key) != settings[key] for key in identifying_keys):
        return False
    return "method" in settings or _get_stage_views(settings) == _get_stage_views(stored_settings)


def _get_stage_views(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: stage.get("view") for name, stage in settings.get("stages", {}).items()}


def _removes_absent_stage(settings: Mapping[str, Any], override: str) -> bool:
    match = re.fullmatch(r"\s*stages\.(\w+)\s*=\s*none\s*", override)
    return match is not None and match[1] not in settings.get("stages", {})


def _apply_preset(settings: dict[str, Any], presets: Any, source: str | Path) -> None:
    if not isinstance(presets, dict) or not all(isinstance(table, dict) for table in presets.values()):
        raise InputError("expected 'presets' to contain one table for each preset", source)
    if settings.get("preset") is None:
        return
    name = str(settings["preset"])
    if name not in presets:
        suggestion = format_suggestion(name, presets) if presets else "it defines none"
        raise InputError(f"the recipe has no preset '{name}'; {suggestion}", source)
    _merge_tables(settings, presets[name])


def _merge_tables(table: dict[str, Any], updates: Mapping[str, Any]) -> None:
    for key, value in updates.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _merge_tables(table[key], value)
        else:
            table[key] = value


def _list_keys(schema: type[StrictModel]) -> Iterator[str]:
    """Yield the dotted key of each setting, as overrides name it."""
    for name, field in schema.model_fields.items():
        is_mapping = get_origin(field.annotation) is dict
        value_type = get_args(field.annotation)[1] if is_mapping else field.annotation
        yield name
        if (
            get_origin(value_type) is None
            and isinstance(value_type, type)
            and issubclass(value_type, StrictModel)
        ):
            prefix = f"{name}.*" if is_mapping else name
            yield from (f"{prefix}.{key}" for key in _list_keys(value_type))


def _apply_override(settings: dict[str, Any], override: str) -> None:
    """Apply `KEY=VALUE`. In the key, `*` matches every table; the value `none` removes the setting."""
    key, separator, text = (token.strip() for token in override.partition("="))
    if not separator:
        raise InputError("expected KEY=VALUE", override)
    *table_names, name = key.split(".")
    tables = [settings]
    for table_name in table_names:
        tables = [
            child
            for table in tables
            for child in (table.values() if table_name == "*" else [table.setdefault(table_name, {})])
        ]
        if not all(isinstance(table, dict) for table in tables):
            raise InputError(f"'{table_name}' is a value, not a table", override)
    for table in tables:
        if text != "none":
            table[name] = _parse_value(text, override)
        elif table.get(name) is not None:
            del table[name]
        else:
            table[name] = None


def _parse_value(text: str, override: str) -> Any:
    """Parse arrays and quoted strings as TOML. Pydantic converts other text to the setting's type."""
    if not text.startswith(("[", '"')):
        return text
    with wrap_read_errors(override, "a TOML value"):
        return tomllib.loads(f"value={text}")["value"]
