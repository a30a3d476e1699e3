"""The tables of a cohort. They persist between runs, and so do the cells that users add."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

from lobule.analysis.case_files import RADIOMICS_IMAGE, RADIOMICS_MASK
from lobule.analysis.rows import (
    BREAST_COLUMNS,
    LESION_COLUMNS,
    MEASUREMENT_COLUMNS,
    SUMMARY_COLUMNS,
    create_breast_rows,
    create_case_row,
    create_lesion_rows,
)
from lobule.core.errors import InputError
from lobule.io.output_directory import write_atomically
from lobule.io.tables.result_table import CaseTable, Row, format_cell, get_case_key

ReviewStatus = Literal["accepted", "excluded", ""]

CASES_FILE = "cohort.csv"
LESIONS_FILE = "lesions.csv"
BREASTS_FILE = "breasts.csv"
SOURCES_FILE = "sources.csv"
EXPORTS_FILE = "radiomics.csv"
FEATURE_TABLE_FILE = "radiomics_features.csv"
REMOVED_ROWS_FILE = "removed_rows.csv"
INDEX_FILE = "index.html"
COHORT_FILES = (
    *(CASES_FILE, LESIONS_FILE, BREASTS_FILE, SOURCES_FILE),
    *(EXPORTS_FILE, FEATURE_TABLE_FILE, REMOVED_ROWS_FILE, INDEX_FILE),
)
FEATURES_FILE = "radiomics_features.json"  # in each case directory
INDEX_TITLE = b"Lobule</title>"

IDENTITY_COLUMNS = ("patient_pseudonym", "visit_order", "days_since_first_visit", "duplicate_of")
CASE_COLUMNS = ("case", *SUMMARY_COLUMNS, *IDENTITY_COLUMNS, *MEASUREMENT_COLUMNS)
# These are stored like the user's columns, so an edit of cohort.csv sets them too.
REVIEW_COLUMNS = ("review_status", "review_note")
SOURCE_COLUMNS = ("case", "path", "sha256", "files", "manifest_cells")
EXPORT_COLUMNS = ("case", "Image", "Mask", "Label", "unit")  # pyradiomics reads the capitalized ones.
FEATURE_COLUMNS = ("case", "lesion", "image")


class CohortTables:
    """The tables in `directory`. Changes are in memory until a `write_` method is called.

    Raises:
        OutputError: A file with a table's name is not that table.
    """

    case_columns = (*CASE_COLUMNS, *REVIEW_COLUMNS)

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._cases = CaseTable(directory / CASES_FILE, CASE_COLUMNS, ("case", "status", "modality"))
        self._sources = CaseTable(directory / SOURCES_FILE, SOURCE_COLUMNS, SOURCE_COLUMNS[:3])
        self._lesions = CaseTable(
            directory / LESIONS_FILE, ("case", *LESION_COLUMNS), ("case", "id", "unit", "long_axis"), ["id"]
        )
        self._breasts = CaseTable(
            directory / BREASTS_FILE, ("case", *BREAST_COLUMNS), ("case", "side", "fgt_ml"), ["side"]
        )
        self._exports = CaseTable(directory / EXPORTS_FILE, EXPORT_COLUMNS, EXPORT_COLUMNS, ["Label"])
        self._features = CaseTable(
            directory / FEATURE_TABLE_FILE, FEATURE_COLUMNS, FEATURE_COLUMNS, FEATURE_COLUMNS[1:]
        )
        self._removed = CaseTable(
            directory / REMOVED_ROWS_FILE, ("case", "table", "row"), ("case", "table", "row")
        )
        self._requested_tables: set[CaseTable] = set()
        self._restore_numeric_names()
        self._cases.migrate_columns((*IDENTITY_COLUMNS, *MEASUREMENT_COLUMNS))
        self._lesions.migrate_columns(LESION_COLUMNS[LESION_COLUMNS.index("mask_source") :])

    def list_cases(self) -> list[str]:
        """Return the names in cohort.csv, in its order."""
        return [rows[0]["case"] for rows in self._cases.rows_by_case.values() if rows]

    def get_row(self, case: str) -> Row:
        """Return the row of `case` in cohort.csv, which is empty if there is none."""
        return next(iter(self._cases.get_rows(case)), {})

    def get_source(self, case: str) -> Row:
        """Return the row of `case` in sources.csv, which is empty if there is none."""
        return next(iter(self._sources.get_rows(case)), {})

    def get_review_status(self, case: str) -> str:
        """Return the `review_status` of `case`."""
        return self.get_row(case).get("review_status", "").lower()

    def is_from_manifest(self, case: str) -> bool:
        """Return whether a manifest has listed `case`."""
        return bool(self.get_source(case).get("manifest_cells"))

    def get_manifest_cells(self, case: str) -> Row:
        """Return the cells that `case` had in its manifest at the last run."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(self.get_source(case).get("manifest_cells") or "{}"))
        return {}

    def set_results(
        self,
        case: str,
        findings: Mapping[str, Any],
        status: str,
        has_export: bool,
        features: Sequence[Mapping[str, object]] | None,
    ) -> None:
        """Replace the rows of `case` with those of `findings` and its radiomics `features`."""
        self._replace_rows(self._cases, case, [create_case_row(findings, status)])
        self._replace_rows(self._lesions, case, create_lesion_rows(findings))
        self._replace_rows(self._breasts, case, create_breast_rows(findings))
        # pyradiomics resolves paths against the table. "./" keeps a case name from reading as a formula.
        paths = {"Image": f"./{case}/{RADIOMICS_IMAGE}", "Mask": f"./{case}/{RADIOMICS_MASK}"}
        exports = [paths | {"Label": lesion["id"], "unit": lesion["unit"]} for lesion in findings["lesions"]]
        self._exports.replace_rows(case, exports if has_export else [])
        self._set_features(case, features or [])
        if has_export:
            self._requested_tables.add(self._exports)
        if features is not None:
            self._requested_tables.add(self._features)

    def set_failure(self, case: str, cause: str) -> None:
        """Replace the rows of `case` with one failed row in cohort.csv."""
        row = {"status": "failed", "modality": self.get_row(case).get("modality"), "error": cause}
        self._replace_rows(self._cases, case, [row])
        for table in (self._lesions, self._breasts):
            self._replace_rows(table, case, [])
        self._exports.replace_rows(case, [])
        self._set_features(case, [])

    def set_source(
        self,
        case: str,
        path: str,
        fingerprint: str,
        files: Sequence[str] | Mapping[str, str] = (),
        manifest_cells: Mapping[str, str] | None = None,
    ) -> None:
        """Record the input of `case`. Manifest cells that changed replace those in the tables.

        Args:
            case: The case.
            path: `Job.path`.
            fingerprint: The checksum of the input's content.
            files: `Job.files`.
            manifest_cells: `Job.columns`, or None to keep the stored ones.
        """
        old_cells = self.get_manifest_cells(case)
        cells = old_cells if manifest_cells is None else dict(manifest_cells)
        row = {
            "path": path,
            "sha256": fingerprint,
            "files": json.dumps(files, ensure_ascii=False) if files else "",
        }
        if manifest_cells is not None or self.is_from_manifest(case):
            row["manifest_cells"] = json.dumps(cells, ensure_ascii=False)
        self._sources.replace_rows(case, [row])
        for table in (self._cases, self._lesions, self._breasts):
            for table_row in table.get_rows(case):
                for name, cell in cells.items():
                    column = _get_manifest_column(table, name)
                    if cell != old_cells.get(name) or column not in table_row:
                        table_row[column] = cell

    def set_fingerprint(self, case: str, fingerprint: str) -> None:
        """Update only the checksum of `case` in sources.csv."""
        self.get_source(case)["sha256"] = fingerprint

    def set_cells(self, case: str, cells: Mapping[str, object]) -> None:
        """Update `cells` in the row of `case` in cohort.csv."""
        self.get_row(case).update({name: format_cell(value) for name, value in cells.items()})

    def set_review(self, case: str, status: str | None, note: str | None) -> None:
        """Update those of `status` and `note` that are not None, and write cohort.csv.

        Raises:
            InputError: `status` is not a `ReviewStatus`.
        """
        if status is not None and status not in get_args(ReviewStatus):
            raise InputError(f"status is '{status}'; expected 'accepted', 'excluded' or ''")
        self._cases.merge_file_changes()
        cells = dict(zip(REVIEW_COLUMNS, (status, note), strict=True))
        self.set_cells(case, {name: cell.strip() for name, cell in cells.items() if cell is not None})
        self.write_case_table()

    def clear_acceptance(self, case: str) -> bool:
        """Revoke the acceptance of `case`, whose masks are replaced. Return whether it was accepted."""
        is_accepted = self.get_review_status(case) == "accepted"
        if is_accepted:
            self.set_cells(case, {"review_status": ""})
        return is_accepted

    def rename_case(self, case: str, new_name: str) -> None:
        """Give the row of the failed `case` the name that its input has now that it is readable."""
        for table in (self._cases, self._sources):
            table.rename_case(case, new_name)
        self.remove_case(case)

    def remove_case(self, case: str) -> None:
        """Remove the failed `case`. Any cells that the user wrote move to removed_rows.csv."""
        self._replace_rows(self._cases, case, [])
        self._sources.replace_rows(case, [])

    def link(self, case: str, path: str, fingerprint: str) -> None:
        """Record only the input of `case`, and write sources.csv."""
        self.set_source(case, str(Path(path).absolute()), fingerprint)
        self._sources.write_file()

    def write_case_table(self) -> None:
        """Write cohort.csv."""
        self._cases.write_file(REVIEW_COLUMNS)

    def write_files(self) -> None:
        """Write all tables and index.html."""
        from lobule.report.index import render_index

        # sources.csv comes first: a row in cohort.csv is usable only with it.
        self._sources.write_file()
        for table in (self._removed, self._exports, self._features):
            if table in self._requested_tables or any(table.rows_by_case.values()) or table.path.exists():
                table.write_file()
        self.write_case_table()
        self._lesions.write_file()
        self._breasts.write_file()
        path = self._directory / INDEX_FILE
        if not path.exists() or (path.is_file() and INDEX_TITLE in path.read_bytes()):  # Keep a user's page.
            page = render_index([self.get_row(case) for case in self.list_cases()])
            write_atomically(path, page.encode(errors="replace"))

    def _replace_rows(self, table: CaseTable, case: str, records: Sequence[Mapping[str, object]]) -> None:
        """Replace rows in `table`. The user's cells of a row that disappears are kept until it returns."""
        manifest = {
            _get_manifest_column(table, name): cell for name, cell in self.get_manifest_cells(case).items()
        }
        removed_rows = list(self._removed.get_rows(case))
        for row in table.replace_rows(case, [{**record, **manifest} for record in records]):
            cells = {
                name: cell
                for name, cell in table.get_user_cells(row).items()
                if cell != manifest.get(name, "")
            }
            if cells:
                row_key = " ".join(table.get_row_key(row))
                removed_rows.append(cells | {"case": case, "table": table.path.name, "row": row_key})
        for row in table.get_rows(case) if removed_rows else ():
            for removed in list(removed_rows):
                if (removed["table"], removed["row"]) == (table.path.name, " ".join(table.get_row_key(row))):
                    row |= {
                        name: cell for name, cell in self._removed.get_user_cells(removed).items() if cell
                    }
                    removed_rows.remove(removed)
        self._removed.rows_by_case[get_case_key(case)] = removed_rows

    def _set_features(self, case: str, features: Sequence[Mapping[str, object]]) -> None:
        """Replace the feature rows. Feature names vary with the parameters, so they are not fixed columns."""
        self._features.replace_rows(case, features)
        for row, values in zip(self._features.get_rows(case), features, strict=True):
            row |= {name: format_cell(value) for name, value in values.items()}

    def _restore_numeric_names(self) -> None:
        """Undo the conversion of a name such as 007 to 7 by a spreadsheet that saved a table."""
        names = [rows[0]["case"] for rows in self._sources.rows_by_case.values()]
        for name in names:
            number = name.lstrip("0") or "0"
            if name.isdigit() and not self.get_source(number):
                for table in (self._cases, self._lesions, self._breasts, self._exports, self._features):
                    table.rename_case(number, name)


def _get_manifest_column(table: CaseTable, name: str) -> str:
    return f"manifest_{name}" if name.lower() in table.columns or name.lower() in REVIEW_COLUMNS else name
