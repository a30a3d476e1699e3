"""change.csv: a row for each visit."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from lobule.io.tables.result_table import CaseTable, format_cell
from lobule.longitudinal.measurements import CHANGE_NAMES
from lobule.measure.ftv import FtvRule

CHANGE_FILE = "change.csv"
KEY_COLUMNS = ("case", "patient", "visit", "status")
COLUMNS = (
    *(*KEY_COLUMNS, "side", *CHANGE_NAMES, *CHANGE_NAMES.values(), "region", "warnings", "boxes", "match"),
    *(threshold.name for threshold in fields(FtvRule)),
    *("results", "error"),
)


class ChangeTable:
    """The table in `output_directory`.

    Raises:
        OutputError: The file is another table.
    """

    def __init__(self, output_directory: Path) -> None:
        self._table = CaseTable(output_directory / CHANGE_FILE, COLUMNS, KEY_COLUMNS)

    def has_visit(self, case: str) -> bool:
        """Return whether the visit `case` has a row."""
        return bool(self._table.get_rows(case))

    def write_visit(self, record: Mapping[str, Any], is_baseline: bool) -> None:
        """Replace a visit's row with `record`, from `VisitOutcome.to_dict`, and write the file."""
        row = dict(record)
        if record["status"] != "failed":
            region = record["region"]
            row |= row.pop("thresholds") | {
                "region": region["source"] if region["boxes"] else None,
                "boxes": "; ".join(" ".join(f"{corner:g}" for corner in box) for box in region["boxes"]),
                "match": region["match"],
                "warnings": " ".join(record["warnings"]),
            }
        if is_baseline:
            self._clear_stale_changes(row)
        self._table.replace_rows(record["case"], [row])
        self._table.write_file()

    def _clear_stale_changes(self, baseline: Mapping[str, Any]) -> None:
        """Blank the changes in the patient's rows if they are relative to other values than `baseline`."""
        all_rows = [row for rows in self._table.rows_by_case.values() for row in rows]
        rows = [row for row in all_rows if row["patient"] == baseline["patient"]]
        previous = next((row for row in rows if row["visit"] == baseline["visit"]), {})
        if any(previous.get(name) != format_cell(baseline.get(name)) for name in CHANGE_NAMES):
            for row in rows:
                row.update(dict.fromkeys(CHANGE_NAMES.values(), ""))
