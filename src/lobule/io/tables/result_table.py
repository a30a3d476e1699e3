"""A CSV table with rows for each case, which users may extend with columns of their own."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from lobule.core.errors import InputError, OutputError
from lobule.io.file_state import get_file_state
from lobule.io.sources import Source
from lobule.io.tables.reader import read_table
from lobule.io.tables.writer import as_cell, write_table

Row = dict[str, str]


class CaseTable:
    """The table at `path`, in memory. Cells are text, without the escape that protects spreadsheets.

    Args:
        path: The file, which need not exist.
        columns: The columns that Lobule computes. Any other column is the user's.
        required_columns: The columns by which an existing file is recognized as this table.
        key_columns: The columns that distinguish the rows of one case.

    Raises:
        OutputError: The file is another table.
    """

    def __init__(
        self,
        path: Path,
        columns: Sequence[str],
        required_columns: Collection[str],
        key_columns: Sequence[str] = (),
    ) -> None:
        self.path = path
        self.columns = columns
        self._column_set = set(columns)
        self._required_columns = set(required_columns)
        self._key_columns = key_columns
        self._file_state = get_file_state(Source(path))
        self.rows_by_case = self._read_rows()
        self._saved_cells = self._collect_user_cells(self.rows_by_case)

    def get_rows(self, case: str) -> list[Row]:
        """Return the rows of `case`. Changing them changes the table."""
        return self.rows_by_case.get(get_case_key(case), [])

    def get_user_cells(self, row: Row) -> Row:
        """Return the cells of `row` in the user's columns."""
        return {name: cell for name, cell in row.items() if name not in self._column_set}

    def get_row_key(self, row: Row) -> tuple[str, ...]:
        """Return the cells of `row` in the key columns."""
        return tuple(row.get(name, "") for name in self._key_columns)

    def replace_rows(self, case: str, records: Iterable[Mapping[str, object]]) -> list[Row]:
        """Replace the rows of `case`, keeping the user's cells. Return the old rows without a successor."""
        old_rows = list(self.get_rows(case))
        new_rows = []
        for record in records:
            row = {"case": case} | {name: format_cell(value) for name, value in record.items()}
            for old_row in old_rows:
                if self.get_row_key(old_row) == self.get_row_key(row):
                    row |= self.get_user_cells(old_row)
                    old_rows.remove(old_row)
                    break
            new_rows.append(row)
        self.rows_by_case[get_case_key(case)] = new_rows
        return old_rows

    def rename_case(self, case: str, new_name: str) -> None:
        """Move the rows of `case` to `new_name`, unless that has rows."""
        if not self.get_rows(new_name) and (rows := self.rows_by_case.pop(get_case_key(case), None)):
            self.rows_by_case[get_case_key(new_name)] = [row | {"case": new_name} for row in rows]

    def migrate_columns(self, new_columns: Collection[str]) -> None:
        """If the file predates `new_columns`, rename the user's columns that have their names."""
        rows = [row for rows in self.rows_by_case.values() for row in rows]
        conflicts = [name for name in new_columns if rows and name in rows[0]]
        if 2 * len(conflicts) < len(new_columns):
            for row in rows:
                row.update({f"user_{name}": row.pop(name) for name in conflicts})

    def merge_file_changes(self) -> None:
        """Adopt the user's cells that changed in the file since it was read or written."""
        if (file_state := get_file_state(Source(self.path))) == self._file_state:
            return
        file_cells = self._collect_user_cells(self._read_rows())
        for case_key, rows in self.rows_by_case.items():
            for row in rows:
                key = (case_key, *self.get_row_key(row))
                saved = self._saved_cells.get(key, {})
                row |= {
                    name: cell for name, cell in file_cells.get(key, {}).items() if cell != saved.get(name)
                }
        self._file_state, self._saved_cells = file_state, file_cells

    def write_file(self, trailing_columns: Sequence[str] = ()) -> None:
        """Write the table: its own columns, `trailing_columns`, and then the user's."""
        self.merge_file_changes()
        rows = [row for rows in self.rows_by_case.values() for row in rows]
        write_table(self.path, rows, [*self.columns, *trailing_columns])
        self._file_state = get_file_state(Source(self.path))
        self._saved_cells = self._collect_user_cells(self.rows_by_case)

    def _read_rows(self) -> dict[str, list[Row]]:
        rows_by_case: dict[str, list[Row]] = {}
        if not self.path.exists():
            return rows_by_case
        error = OutputError(
            "exists but is not Lobule's table; move it, or choose another directory", self.path
        )
        try:
            numbered_rows = read_table(self.path, key="case")
        except InputError as cause:
            raise error from cause
        for _, cells in numbered_rows:
            if not self._required_columns <= cells.keys():
                raise error
            row = {_unescape_cell(name): _unescape_cell(cell) for name, cell in cells.items()}
            rows_by_case.setdefault(get_case_key(row["case"]), []).append(row)
        return rows_by_case

    def _collect_user_cells(self, rows_by_case: Mapping[str, list[Row]]) -> dict[tuple[str, ...], Row]:
        return {
            (case_key, *self.get_row_key(row)): self.get_user_cells(row)
            for case_key, rows in rows_by_case.items()
            for row in rows
        }


def format_cell(value: object) -> str:
    """Return `value` as the text of a cell."""
    return value if isinstance(value, str) else _unescape_cell(as_cell(value))


def get_case_key(case: str) -> str:
    """Return a key that is equal for names that a case-insensitive file system does not distinguish."""
    return case.encode(errors="backslashreplace").decode().casefold()


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and as_cell(cell[1:]) == cell else cell
