"""Writing CSV tables in which spreadsheets treat text as text."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from lobule.io.output_directory import write_atomically
from lobule.io.tables.cells import NUMBER_PATTERN


def as_cell(value: object) -> str:
    """Format `value`. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if value is None:
        return ""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not NUMBER_PATTERN.fullmatch(text)
    return f"'{text}" if is_formula else text


def write_table(path: Path, rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """Write `rows` atomically as UTF-8 CSV, with `columns` first and then any others that the rows have."""
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(as_cell, names))
    writer.writerows([as_cell(row.get(name)) for name in names] for row in rows)
    write_atomically(path, buffer.getvalue().encode(errors="backslashreplace"))
