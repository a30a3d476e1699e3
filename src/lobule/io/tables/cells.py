"""Parsing the cells of a table's row. Each parser raises InputError, naming the column."""

import math
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from lobule.core.errors import InputError

NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
MAX_NAME_BYTES = 200  # File systems allow 255, and Lobule adds suffixes.


def normalize_name(text: str) -> str:
    """Return a key that is equal for names that Windows or macOS treat as one file."""
    return unicodedata.normalize("NFC", text).casefold()


def parse_name_cell(cells: Mapping[str, str], column: str) -> str:
    """Return an identifier that is valid as a file name."""
    text = cells.get(column, "")
    if not text:
        raise InputError(f"'{column}' is empty")
    if (
        text.startswith(".")
        or re.search(r'[\\/:*?"<>|\x00-\x1f]', text)
        or len(text.encode()) > MAX_NAME_BYTES
    ):
        raise InputError(f"the {column} name '{text[:80]}' cannot be a file name")
    return parse_id_cell(cells, column)


def parse_id_cell(cells: Mapping[str, str], column: str) -> str:
    """Return an identifier, unless a spreadsheet has rounded it to scientific notation."""
    text = cells.get(column, "")
    if re.fullmatch(r"\d[.,]\d+E\+\d\d", text):
        raise InputError(
            f"{column} is '{text}', a long number that a spreadsheet cut short; format it as text"
        )
    return text


def parse_path_cell(cells: Mapping[str, str], column: str, directory: Path) -> Path:
    """Return a path, which is relative to `directory` unless it is absolute."""
    text = cells[column].strip('"')  # Windows' "Copy as path" adds quotation marks.
    if os.name != "nt" and PureWindowsPath(text).is_absolute() and not text.startswith("/"):
        raise InputError(
            f"'{column}' is a path on a Windows drive; give it relative to the table, or as it is here"
        )
    return directory / text.replace("\\", "/")


def parse_number_cell(cells: Mapping[str, str], column: str) -> float | None:
    """Return a finite number with a decimal point or comma, or None for a missing value."""
    text = cells.get(column, "").replace("−", "-")
    if text.lower() in MISSING_VALUES:
        return None
    if not NUMBER_PATTERN.fullmatch(text) or not math.isfinite(value := float(text.replace(",", "."))):
        raise InputError(f"{column} is '{text}'; expected a plain number")
    return value
