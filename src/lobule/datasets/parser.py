"""The parser of every kind of manifest: column aliases, summary rows, unique keys and line numbers."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from lobule.core.errors import InputError, wrap_read_errors
from lobule.io.tables.cells import (
    MISSING_VALUES,
    NUMBER_PATTERN,
    normalize_name,
    parse_id_cell,
    parse_name_cell,
)
from lobule.io.tables.reader import read_table, require_unique_columns

T = TypeVar("T")
Cells = dict[str, str]  # a row, by column name

OTHER_MASK = re.compile(r"other_mask_\d+")  # further lesions of one image, one file each
SPLIT_ALIASES = {"training": "train", "validation": "val", "valid": "val", "testing": "test"}
# Without a column `patient` or `split`, the first of these supplies it. Ignoring them would hide a leak.
PATIENT_COLUMN = re.compile(r"(patient|pat|subject|subj|participant)_?(id|no|nr|num|number|code)?|pid|mrn")
SPLIT_COLUMN = re.compile(r"set|subset|partition|(data|dataset)_?split|split_?name|train_?test")
SUMMARY_LABEL = re.compile(r"((grand |sub ?)?totals?|sum|mean|average|count)\b[\s:=(n\d)]*", re.IGNORECASE)


def parse_manifest(
    path: Path,
    known_columns: Collection[str],
    path_columns: Collection[str],
    parse_row: Callable[[Cells, Path], T],
    key_columns: Sequence[str] = ("case",),
) -> list[T]:
    """Parse the table at `path`.

    Args:
        path: A CSV or xlsx file.
        known_columns: Columns that are recognized in any letter case and punctuation, and renamed to these.
        path_columns: Those that name input files. A row labeled "Total" without any is skipped.
        parse_row: Called with each row's cells and the table's directory. It may raise InputError.
        key_columns: The columns that identify a row.

    Raises:
        InputError: The table is unreadable or empty, or a row is invalid. The message names the line.
    """
    records = []
    with wrap_read_errors(path, "a manifest"):
        for line_number, raw_cells in read_table(path, key=key_columns[0]):
            names = [_resolve_column_name(name, known_columns) for name in raw_cells]
            require_unique_columns(names)
            cells = dict(zip(names, raw_cells.values(), strict=True))
            if not _is_summary_row(cells, path_columns):
                records.append((f"line {line_number}", cells))
    _apply_column_aliases([cells for _, cells in records], known_columns)
    return parse_records(path, records, lambda cells: parse_row(cells, path.parent), key_columns)


def parse_records(
    path: Path,
    records: Iterable[tuple[str, Cells]],
    parse_row: Callable[[Cells], T],
    key_columns: Sequence[str] = ("case",),
) -> list[T]:
    """Parse `records`, each a location for error messages and a row's cells. See `parse_manifest`."""
    rows: dict[str, T] = {}
    spellings: dict[tuple[str, str], str] = {}
    for location, cells in records:
        try:
            # P1 and p1 are one patient, who must not be on both sides of a split.
            for column in cells.keys() & {"patient", "site"}:
                spelling_key = (column, normalize_name(cells[column]))
                cells[column] = spellings.setdefault(spelling_key, parse_id_cell(cells, column))
            key = normalize_name("_".join(parse_name_cell(cells, column) for column in key_columns))
            if key in rows:
                description = " with ".join(f"the {column} '{cells[column]}'" for column in key_columns)
                raise InputError(f"{description} appears twice")
            rows[key] = parse_row(cells)
        except InputError as error:
            raise InputError(f"{location}: {error}", path) from None
    if not rows:
        raise InputError("the manifest has no rows", path)
    return list(rows.values())


def _normalize_column_name(name: str) -> str:
    snake_case = re.sub(r"[^a-z0-9]+", "_", name.lower().replace("²", "2")).strip("_")
    return snake_case.replace("neighbours", "neighbors")


def _resolve_column_name(name: str, known_columns: Collection[str]) -> str:
    normalized = _normalize_column_name(name)
    return normalized if normalized in known_columns or OTHER_MASK.fullmatch(normalized) else name


def _is_summary_row(cells: Cells, path_columns: Collection[str]) -> bool:
    """Return whether the row is only punctuation, or a label such as "Total" with at most counts as files."""
    if not any(character.isalnum() for cell in cells.values() for character in cell):
        return True
    first_cell = next(filter(None, cells.values()), "")
    return bool(SUMMARY_LABEL.fullmatch(first_cell)) and all(
        cell == first_cell or cell.lower() in MISSING_VALUES or NUMBER_PATTERN.fullmatch(cell)
        for column, cell in cells.items()
        if column in path_columns
    )


def _apply_column_aliases(rows: Sequence[Cells], known_columns: Collection[str]) -> None:
    """Copy a column such as `patient_id` to `patient`, and one such as `subset` to `split`."""
    columns = {_normalize_column_name(name): name for name in (rows[0] if rows else ())}
    candidates = {
        "patient": [name for key, name in columns.items() if PATIENT_COLUMN.fullmatch(key)],
        "split": [
            name
            for key, name in columns.items()
            if SPLIT_COLUMN.fullmatch(key)
            and any(row[name].lower() in {*SPLIT_ALIASES, *SPLIT_ALIASES.values()} for row in rows)
        ],
    }
    for column, aliases in candidates.items():
        if aliases and column in known_columns and column not in columns:
            for row in rows:
                row[column] = row[aliases[0]]
