"""Reading the sheets of an xlsx file as the text that a spreadsheet shows."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.cell import range_boundaries

from lobule.core.limits import CELLS, TEXT_BYTES

MERGED_RANGE_PATTERN = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def read_sheets(path: Path) -> Iterator[Iterator[list[str]]]:
    """Yield the rows of each visible sheet."""
    with path.open("rb") as stream:
        TEXT_BYTES.require(sum(member.file_size for member in zipfile.ZipFile(stream).infolist()))
        # Without read_only, openpyxl creates every cell up to the furthest one that was ever formatted.
        for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible":
                yield _iter_rows(sheet)


def _iter_rows(sheet: Any) -> Iterator[list[str]]:
    """Yield the rows of `sheet`. A vertically merged cell, such as a patient's, is repeated in each row."""
    merged = defaultdict(list)
    with sheet._get_source() as source:  # openpyxl gives no merged cells in this mode
        for area in MERGED_RANGE_PATTERN.findall(source.read(TEXT_BYTES.maximum)):
            column, top, _, bottom = range_boundaries(area.decode())
            merged[top].append((column - 1, bottom))
    sheet.reset_dimensions()  # Some programs store wrong dimensions.
    active_merges: dict[int, tuple[int, str]] = {}  # the last row and the text, by column
    cell_count = 0
    for row_number, cells in enumerate(sheet.iter_rows(), 1):
        CELLS.require(cell_count := cell_count + len(cells) + len(active_merges))
        row = [_format_cell(cell) for cell in cells]
        active_merges = {column: merge for column, merge in active_merges.items() if row_number <= merge[0]}
        active_merges |= {
            column: (bottom, row[column]) for column, bottom in merged[row_number] if column < len(row)
        }
        if any(row):
            for column, (_, text) in active_merges.items():
                row += [""] * (column + 1 - len(row))
                row[column] = text
        yield row


def _format_cell(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if type(value) in (int, float) and value == int(value):
        # An ID such as 007 is often the number 7 in the format 000.
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if value is None else str(value)
