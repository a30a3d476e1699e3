"""Reading CSV and xlsx tables as people save them."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.limits import CELLS, ROWS
from lobule.io.text import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
SENTINEL = "\ufffe"  # a Unicode noncharacter


def read_table(path: Path, key: str) -> list[tuple[int, dict[str, str]]]:
    """Read the rows below the first header that has the column `key`, in any letter case.

    Returns:
        The line number and the cells by column name of each row that is not blank.

    Raises:
        InputError: The file is unreadable, has no such header, or has a malformed row.
    """
    with wrap_read_errors(path, "a table in xlsx or UTF-8 CSV"):
        for lines in _iter_candidate_tables(path):
            rows = list(_iter_nonblank_rows(lines))
            for index, (_, header) in enumerate(rows):
                if key in (name.lower() for name in header):
                    return _create_records(header, rows[index + 1 :])
    raise InputError(f"no header row with a column '{key}'", path)


def require_unique_columns(names: Collection[str]) -> None:
    """Raise InputError if a column name occurs twice."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"the column '{min(repeated)}' appears twice")


def _iter_candidate_tables(path: Path) -> Iterator[Iterable[list[str]]]:
    """Yield the rows of each sheet, or the rows as each delimiter would split them."""
    if path.suffix.lower() == ".xlsx":
        from lobule.io.tables.xlsx import read_sheets

        yield from read_sheets(path)
        return
    text = read_text(path)
    ROWS.require(max(text.count("\n"), text.count("\r")))
    for delimiter in ",;\t|":
        CELLS.require(text.count(delimiter))
        # The csv module reads all text after an unclosed quotation mark as one cell. SENTINEL reveals that.
        stream = io.StringIO(f"{text}\n{SENTINEL}", newline="")
        rows = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        yield (row for row in rows if row != [SENTINEL])


def _iter_nonblank_rows(lines: Iterable[list[str]]) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(lines, 1):
        ROWS.require(line_number)
        if any(row := [cell.strip() for cell in line]):
            yield line_number, row


def _create_records(header: list[str], rows: list[tuple[int, list[str]]]) -> list[tuple[int, dict[str, str]]]:
    require_unique_columns([name.lower() for name in header if name])
    CELLS.require(len(header) * len(rows))
    records = []
    for line_number, row in rows:
        if row[-1].endswith(SENTINEL):
            raise InputError(f"line {line_number} opens a quotation mark that is never closed")
        if any(row[len(header) :]):
            raise InputError(
                f"line {line_number} has {len(row)} cells but the header has {len(header)}; "
                "quote any cell that holds the separator"
            )
        cells = row + [""] * (len(header) - len(row))
        if cells != header:  # Concatenated tables repeat their header.
            records.append(
                (line_number, {name: cell for name, cell in zip(header, cells, strict=False) if name})
            )
    return records
