"""A cohort's output directory: its case directories, run log and tables. The caller holds its lock."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lobule.analysis.case_files import (
    FINDINGS_FILE,
    MASK_FILES,
    OUTPUT_FILES,
    RADIOMICS_IMAGE,
    encode_findings,
)
from lobule.cohort.config import CaseOptions
from lobule.cohort.content import CaseContent
from lobule.cohort.corrections import (
    CORRECTIONS_DIRECTORY,
    SNAPSHOT_FILES,
    CorrectionHistory,
    Revision,
    Snapshot,
)
from lobule.cohort.run_log import RunLog, RunRecord
from lobule.cohort.state import CaseState, parse_stored_findings, read_case_state
from lobule.cohort.tables import FEATURES_FILE, CohortTables
from lobule.core.errors import InputError
from lobule.core.mri import MriOptions
from lobule.io.output_directory import remove_temporaries, stage_output
from lobule.models.store import compute_checksum

BASE_DESCRIPTION = "analysis"
# A file without a recorded checksum is the user's if it is this much newer than findings.json.
MAX_WRITE_DURATION_S = 60


class CohortDirectory:
    """The results in `path`.

    Raises:
        OutputError: A table is not Lobule's, or the run log has a later format.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tables = CohortTables(path)
        self.log = RunLog(path)
        # A killed run wrote these cases, but not their rows.
        for record in self.log:
            if record.case and record.findings and not record.is_listed and self.tables.get_row(record.case):
                findings = self.read_findings(record.case)
                if findings is not None:
                    self.list_case(record, findings)

    def require_case(self, case: str) -> str:
        """Return `case` as the tables spell it.

        Raises:
            InputError: The cohort has no such case.
        """
        name = self.tables.get_row(case).get("case", "")
        # The table is editable, and the name becomes a path.
        if not name or name.startswith(".") or Path(name).name != name:
            raise InputError(f"there is no case '{case}'; cohort.csv lists the cases", self.path)
        return name

    def read_findings(self, case: str) -> dict[str, Any] | None:
        """Return the content of the findings.json of `case`, or None if it has none."""
        path = self.path / case / FINDINGS_FILE
        return parse_stored_findings(path.read_bytes(), path.parent) if path.is_file() else None

    def read_state(self, case: str) -> CaseState | None:
        """Return the stored results of `case`, or None if it has none."""
        is_accepted = self.tables.get_review_status(case) == "accepted"
        return read_case_state(self.path / case, self.log.get_case_record(case), is_accepted)

    def read_history(self, case: str) -> CorrectionHistory:
        """Return the correction history of `case`."""
        return CorrectionHistory(self.path / case)

    def get_record(self, case: str) -> RunRecord:
        """Return the record of `case`, which is blank if the log has none."""
        return self.log.get_case_record(case) or RunRecord(case=case)

    def get_content(self, case: str) -> CaseContent:
        """Return the content of the input that `case` was analyzed from."""
        record = self.get_record(case)
        if record.options is not None or (findings := self.read_findings(case)) is None:
            return record.get_content()
        dce = findings["provenance"].get("dce")
        return CaseContent(
            findings["provenance"]["input_sha256"], phase_count=len(dce["series"]) if dce else 0
        )

    def get_options(self, case: str) -> CaseOptions:
        """Return the options that `case` was analyzed with. Version 0.1 has them only in its findings."""
        record = self.get_record(case)
        if record.options is not None or (findings := self.read_findings(case)) is None:
            return CaseOptions.from_dict(record.options or {})
        provenance = findings["provenance"]
        options = CaseOptions(export=("radiomics",) if RADIOMICS_IMAGE in record.files else ())
        if spacing := provenance.get("spacing_mm"):
            return replace(options, spacing_mm=spacing[1])
        if dce := provenance.get("dce"):
            is_registered = dce["motion_mm"] is not None
            mri_options = MriOptions(dce["early"], dce["late"], dce["ftv"]["min_neighbors"], is_registered)
            return replace(options, mri=mri_options)
        return options

    def commit_correction(
        self,
        record: RunRecord,
        snapshot: Snapshot,
        descriptions: Sequence[str],
        state: CaseState | None,
        uncorrected: Snapshot | None = None,
        request_checksum: str = "",
    ) -> None:
        """Make `snapshot` the last revision of its case.

        Args:
            record: The case's new record.
            snapshot: The new results.
            descriptions: The corrections that produced them. Without any, they replace the last revision.
            state: The results that they build on.
            uncorrected: The results before the corrections, if `state` does not hold them.
            request_checksum: The checksum of the corrections' request.
        """
        assert record.case is not None
        history = self.read_history(record.case)
        revision = Revision("; ".join(descriptions), request_checksum, record.settings, record.options)
        has_base = bool(history.revisions) and not (state and state.is_external)
        if not descriptions:
            previous = history.revisions[-1] if has_base else Revision(BASE_DESCRIPTION)
            revision = replace(previous, settings=record.settings, options=record.options)
            history.commit_revision(revision, snapshot, drop_count=int(has_base))
            return
        if not has_base and uncorrected is not None:
            findings = json.loads(uncorrected[FINDINGS_FILE]) | {"case": record.case}
            base = Revision(BASE_DESCRIPTION, "", record.settings, record.options)
            history.commit_revision(base, {**uncorrected, FINDINGS_FILE: encode_findings(findings)})
        elif not has_base and state is not None and state.is_consistent:
            options = self.get_options(record.case).to_dict()
            base = Revision(BASE_DESCRIPTION, "", self.get_record(record.case).settings, options)
            history.commit_revision(base, state.snapshot)
        history.commit_revision(revision, snapshot)

    def publish_files(
        self,
        record: RunRecord,
        files: Mapping[str, bytes],
        edited_names: Collection[str] = (),
        input_paths: Collection[Path] = (),
        is_complete: bool = True,
    ) -> None:
        """Write a case's files, record and rows. A user's file is copied before it is replaced.

        Args:
            record: The case's new record, except for its file names and checksums.
            files: The new files, with findings.json.
            edited_names: The mask files that are known to be edited in place.
            input_paths: Files that the run read, which are never deleted.
            is_complete: If false, `files` is only a snapshot, and the record stays pending.
        """
        assert record.case is not None
        directory, previous = self.path / record.case, self.get_record(record.case)
        checksums = {name: [compute_checksum(content)] for name, content in files.items()}
        pending_checksums = {name: list(values) for name, values in previous.checksums.items()}
        inputs = {path.resolve() for path in input_paths}
        stale_names = []
        for name in (*OUTPUT_FILES, FEATURES_FILE) if is_complete else SNAPSHOT_FILES:
            if not (path := directory / name).is_file():
                continue
            content = path.read_bytes()
            checksum = compute_checksum(content)
            if name not in edited_names and _is_generated(path, checksum, previous):
                pending_checksums.setdefault(name, []).append(checksum)
                if name not in files and path.resolve() not in inputs:
                    stale_names.append(name)
            elif content and name in files and files[name] != content:
                self.read_history(record.case).copy_original(name, content)
        for name, values in checksums.items():
            pending_checksums[name] = sorted({*pending_checksums.get(name, ()), *values})

        # Replacement is not atomic. Until it ends, the record is pending and admits the old and new files.
        if directory.exists():
            self.log.append_record(
                replace(record, findings="", files=previous.files, checksums=pending_checksums)
            )
            remove_temporaries(directory)
            remove_temporaries(directory / CORRECTIONS_DIRECTORY)
        with stage_output(directory, FINDINGS_FILE, stale_names) as staging_directory:
            for name, content in files.items():
                (staging_directory / name).write_bytes(content)
        if is_complete:
            names = [name for name in files if name != FINDINGS_FILE]
            record = replace(record, findings=checksums[FINDINGS_FILE][0], files=names, checksums=checksums)
        else:
            derived = {
                name: values for name, values in previous.checksums.items() if name not in SNAPSHOT_FILES
            }
            record = replace(record, findings="", files=previous.files, checksums=derived | checksums)
        self.log.append_record(record)
        self.list_case(record, json.loads(files[FINDINGS_FILE]))

    def list_case(self, record: RunRecord, findings: Mapping[str, Any]) -> None:
        """Update the rows of the case of `record`, in memory."""
        assert record.case is not None
        features = None
        if FEATURES_FILE in record.files and (path := self.path / record.case / FEATURES_FILE).is_file():
            features = json.loads(path.read_bytes())
        status = findings.get("status") or record.status or "ok"
        self.tables.set_results(record.case, findings, status, RADIOMICS_IMAGE in record.files, features)

    def write_tables(self) -> None:
        """Write the tables and index.html, and compact the run log."""
        contents = {
            case: record.get_content()
            for case in self.tables.list_cases()
            if (record := self.log.get_case_record(case)) and self.tables.get_row(case)["status"] != "failed"
        }
        days_by_patient = defaultdict(set)
        for content in contents.values():
            if content.day is not None:
                days_by_patient[content.patient].add(content.day)
        first_cases: dict[str, str] = {}
        for case, content in contents.items():
            originals = [first_cases.setdefault(identifier, case) for identifier in content.identifiers]
            cells: dict[str, object] = dict.fromkeys(("visit_order", "days_since_first_visit"))
            cells["duplicate_of"] = next((original for original in originals if original != case), None)
            cells["patient_pseudonym"] = content.patient
            if content.day is not None:
                days = sorted(days_by_patient[content.patient])
                cells |= {
                    "visit_order": days.index(content.day) + 1,
                    "days_since_first_visit": content.day - days[0],
                }
            self.tables.set_cells(case, cells)
        self.tables.write_files()
        self.log.compact_file()


def _is_generated(path: Path, checksum: str, record: RunRecord) -> bool:
    """Return whether Lobule wrote the file at `path`, which has `checksum`, for the case of `record`."""
    if path.name in record.checksums:
        return checksum in record.checksums[path.name]
    findings_path = path.with_name(FINDINGS_FILE)
    is_listed = path.name in (FINDINGS_FILE, *record.files) or not record.files
    if not is_listed or not findings_path.is_file():
        return False
    return path.stat().st_mtime < findings_path.stat().st_mtime + MAX_WRITE_DURATION_S


def describe_edited_masks(state: CaseState | None, superseded_kinds: Collection[str] = ()) -> list[str]:
    """Return the history's description of each mask that was edited in place."""
    names = state.edited_masks if state else ()
    return [f"edit {name} in place" for name in names if MASK_FILES[name] not in superseded_kinds]
