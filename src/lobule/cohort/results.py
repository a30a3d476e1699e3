"""A cohort's results, read back from its output directory."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lobule.analysis.findings import Findings
from lobule.cohort.tables import BREASTS_FILE, CASES_FILE, FEATURE_TABLE_FILE, LESIONS_FILE
from lobule.core.errors import InputError, format_suggestion
from lobule.io.tables.result_table import CaseTable, Row

if TYPE_CHECKING:
    import pandas as pd

# pandas would parse a name such as 007 as a number.
TEXT_COLUMNS = ("case", "patient", "duplicate_of", "review_note", "scanner_model")


class Cohort:
    """The results in an output directory of `analyze`. Each table is read when it is first accessed.

    Iterating yields the names of the cases, and `cohort[name]` loads one case's `Findings` with its masks.

    Attributes:
        directory: The output directory.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)

    @cached_property
    def cases(self) -> "pd.DataFrame":
        """cohort.csv: a row for each case."""
        return self._read_dataframe(CASES_FILE)

    @cached_property
    def lesions(self) -> "pd.DataFrame":
        """lesions.csv: a row for each lesion."""
        return self._read_dataframe(LESIONS_FILE)

    @cached_property
    def breasts(self) -> "pd.DataFrame":
        """breasts.csv: a row for each side of each MRI study."""
        return self._read_dataframe(BREASTS_FILE)

    @cached_property
    def radiomics(self) -> "pd.DataFrame":
        """radiomics_features.csv: a row for each lesion and image. It requires `radiomics=True`."""
        return self._read_dataframe(FEATURE_TABLE_FILE)

    def __getitem__(self, case: str) -> Findings:
        from lobule.analysis.storage import load_findings

        if (row := self._rows.get(case)) is None:
            raise InputError(
                f"there is no case '{case}'; {format_suggestion(case, self._rows)}", self.directory
            )
        if row["status"] == "failed":
            raise InputError(f"case '{case}' failed: {row.get('error')}", self.directory)
        return load_findings(self.directory / case)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        counts = Counter(row["status"] for row in self._rows.values())
        return f"<Cohort {self.directory}: {', '.join(f'{count} {name}' for name, count in counts.items())}>"

    def _repr_html_(self) -> str:
        return self.cases.dropna(axis="columns", how="all").to_html(max_rows=20, max_cols=20, na_rep="")

    @cached_property
    def _rows(self) -> dict[str, Row]:
        return {row["case"]: row for row in self._read_rows(CASES_FILE)}

    def _read_rows(self, name: str) -> list[Row]:
        if not (path := self.directory / name).is_file():
            raise InputError(f"the results have no {name}", self.directory)
        return [row for rows in CaseTable(path, (), ("case",)).rows_by_case.values() for row in rows]

    def _read_dataframe(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        if not (rows := self._read_rows(name)):
            return pd.read_csv(self.directory / name)
        # The file may have a spreadsheet's separator and escapes; pandas only infers the types.
        text = io.StringIO()
        writer = csv.DictWriter(text, rows[0])
        writer.writeheader()
        writer.writerows(rows)
        text.seek(0)
        types = dict.fromkeys(TEXT_COLUMNS, "str")
        return pd.read_csv(text, dtype=types, keep_default_na=False, na_values=[""], low_memory=False)


def load_cohort(directory: str | Path) -> Cohort:
    """Open the results that `analyze_cohort` or `lobule analyze` wrote into `directory`.

    Raises:
        InputError: `directory` has no cohort.csv.
    """
    require_cohort(Path(directory))
    return Cohort(directory)


def require_cohort(directory: Path) -> None:
    """Raise InputError unless `directory` is an output directory of `analyze`."""
    if not (directory / CASES_FILE).is_file():
        raise InputError(f"expected an output directory of `lobule analyze`, with a {CASES_FILE}", directory)
