"""A manifest of boxes for FTV: one row per study."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from lobule.core.errors import InputError
from lobule.datasets.parser import parse_manifest
from lobule.io.tables.cells import parse_number_cell, parse_path_cell
from lobule.measure.ftv import FtvRule

BOX_COLUMNS = ("x0", "y0", "z0", "x1", "y1", "z1")
INTEGER_COLUMNS = ("min_neighbors", "early", "late")
SETTING_COLUMNS = (*(setting.name for setting in fields(FtvRule)), "early", "late")
KNOWN_COLUMNS = {"case", "study", "omit", *BOX_COLUMNS, *SETTING_COLUMNS}


@dataclass(frozen=True)
class BoxRow:
    """A study and its volume of interest, in LPS millimeters."""

    case: str
    study: Path
    voi: list[float]
    settings: dict[str, Any]  # the arguments of `ftv` that the row sets
    columns: dict[str, str]  # the user's columns


def read_boxes(path: Path) -> list[BoxRow]:
    """Read the manifest at `path`. Raise InputError, naming the line, for an invalid row."""
    return parse_manifest(path, KNOWN_COLUMNS, ["study"], _parse_row)


def _parse_row(cells: dict[str, str], directory: Path) -> BoxRow:
    voi = [corner for name in BOX_COLUMNS if (corner := parse_number_cell(cells, name)) is not None]
    if len(voi) != 6 or not cells.get("study"):
        raise InputError(f"expected 'study' and all of {', '.join(BOX_COLUMNS)}")
    settings: dict[str, Any] = {}
    for name in SETTING_COLUMNS:
        if (value := parse_number_cell(cells, name)) is not None:
            if name in INTEGER_COLUMNS and not value.is_integer():
                raise InputError(f"{name} is {cells[name]}; expected a whole number")
            settings[name] = int(value) if name in INTEGER_COLUMNS else value
    if omitted := list(_parse_omitted_boxes(cells.get("omit", ""))):
        settings["omit"] = omitted
    user_cells = {name: cell for name, cell in cells.items() if name not in KNOWN_COLUMNS}
    return BoxRow(cells["case"], parse_path_cell(cells, "study", directory), voi, settings, user_cells)


def _parse_omitted_boxes(cell: str) -> Iterator[list[float | None]]:
    numbers = [parse_number_cell({"omit": word}, "omit") for word in re.split(r"[\s;]+", cell) if word]
    numbers = [number for number in numbers if number is not None]
    if len(numbers) % 6:
        raise InputError(f"omit has {len(numbers)} numbers; expected six for each box, separated by spaces")
    for start in range(0, len(numbers), 6):
        yield numbers[start : start + 6]
