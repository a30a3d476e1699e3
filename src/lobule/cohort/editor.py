"""Correcting and reviewing single cases of an existing cohort, at a cost independent of its size."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from lobule.analysis.case_files import FINDINGS_FILE
from lobule.analysis.findings import Findings
from lobule.analysis.models import ModelLike, Models
from lobule.cohort.case import CaseTask, compute_case, create_snapshot, render_outputs
from lobule.cohort.checksums import hash_value
from lobule.cohort.corrections import Snapshot
from lobule.cohort.directory import CohortDirectory, describe_edited_masks
from lobule.cohort.edits import Edit
from lobule.cohort.reopen import reopen_job
from lobule.cohort.results import require_cohort
from lobule.cohort.run_log import RunRecord
from lobule.cohort.state import CaseState
from lobule.cohort.tables import ReviewStatus
from lobule.core.errors import InputError, LobuleError, wrap_read_errors
from lobule.io.output_directory import lock_directory
from lobule.models.store import compute_checksum

MAX_CACHED_CASES = 3


class VersionConflictError(InputError):
    """The case changed since the version that an edit is based on."""


class _OpenCase(NamedTuple):
    version: str
    findings: Findings


class CohortEditor:
    """A context manager that holds the lock of the cohort in `directory`. Its methods are thread-safe.

    An edit stores the correction, the masks and findings.json. `flush` derives the other files from them.

    Args:
        directory: An output directory of `analyze`.
        model: Models that replace the bundled ones for prompts.
        device: `cpu` or `cuda`.

    Raises:
        LobuleError: `directory` holds no cohort, or on entry, another process is writing to it.
    """

    def __init__(
        self, directory: str | Path, *, model: ModelLike | Sequence[ModelLike] = (), device: str = "cpu"
    ) -> None:
        self.directory = Path(directory)
        require_cohort(self.directory)
        self.models = Models([model] if isinstance(model, ModelLike) else model, device=device)
        self._stack = ExitStack()
        self._lock = threading.RLock()  # guards the directory and the cache; acquired last
        self._flush_lock = threading.Lock()
        self._case_locks: dict[str, threading.RLock] = {}
        self._open_cases: OrderedDict[str, _OpenCase] = OrderedDict()
        self._stale_cases: dict[str, None] = {}  # whose derived files are older than their masks

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(lock_directory(self.directory))
            self._cohort = CohortDirectory(self.directory)
            self._stack = stack.pop_all()
        records = list(self._cohort.log)
        self._has_stale_tables = not all(record.is_listed for record in records)
        for record in records:
            if record.case and not record.findings and self._cohort.tables.get_row(record.case):
                self._stale_cases[record.case] = None
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self.flush()

    def list_cases(self) -> list[dict[str, str]]:
        """Return the current rows of cohort.csv."""
        with self._lock:
            return [self.get_row(case) for case in self._cohort.tables.list_cases()]

    def get_row(self, case: str) -> dict[str, str]:
        """Return the current row of `case` in cohort.csv.

        Raises:
            InputError: There is no such case. Every method with a `case` raises this.
        """
        with self._lock:
            row = self._cohort.tables.get_row(self._cohort.require_case(case))
            return dict.fromkeys(self._cohort.tables.case_columns, "") | row

    def get_version(self, case: str) -> str:
        """Return a checksum of the masks and findings of `case`; empty if it has none."""
        with self._lock:
            state = self._cohort.read_state(self._cohort.require_case(case))
        return _compute_version({**state.snapshot, **state.edited_masks}) if state else ""

    def list_edits(self, case: str) -> list[str]:
        """Return the descriptions of the corrections that `undo_edit` can revert, oldest first."""
        with self._lock:
            revisions = self._cohort.read_history(self._cohort.require_case(case)).revisions
        return [revision.description for revision in revisions[1:]]

    def open_case(self, case: str) -> Findings:
        """Return the editable findings of `case`. Masks that were edited in place become a correction.

        Raises:
            LobuleError: The case failed, or its input is missing or has changed.
        """
        case, case_lock = self._get_case_lock(case)
        with case_lock:
            with self._lock:
                state = self._read_state(case)
                cached = self._open_cases.get(case)
                if cached and not state.edited_masks and cached.version == _compute_version(state.snapshot):
                    self._open_cases.move_to_end(case)
                    return cached.findings
            return self._load_case(case, state)

    def apply_edit(self, case: str, edit: Edit, expected_version: str | None = None) -> Findings:
        """Apply and store `edit`, and return the new findings.

        Raises:
            VersionConflictError: `expected_version` is not the result of `get_version`.
            InputError: `edit` is invalid, in which case nothing changes.
        """
        case, case_lock = self._get_case_lock(case)
        with case_lock:
            self._check_version(case, expected_version)
            findings = edit.apply_to(self.open_case(case), self.models)
            snapshot = create_snapshot(findings)
            with self._lock:
                record = self._get_record(case)
                self._cohort.commit_correction(record, snapshot, [edit.description], self._read_state(case))
                self._publish_snapshot(record, snapshot)
                self._cache_case(case, snapshot, findings)
            return findings

    def undo_edit(self, case: str, expected_version: str | None = None) -> Findings:
        """Revert the last correction of `case`, and return the restored findings.

        Raises:
            VersionConflictError: `expected_version` is not the result of `get_version`.
            InputError: There is nothing to undo.
        """
        case, case_lock = self._get_case_lock(case)
        with case_lock:
            self._check_version(case, expected_version)
            self.open_case(case)
            with self._lock:
                history = self._cohort.read_history(case)
                if len(history.revisions) < 2:
                    raise InputError(f"case '{case}' has no correction to undo")
                revision, snapshot = history.revisions[-2], history.read_snapshot(-2)
                history.commit_revision(revision, snapshot, drop_count=2)
                record = replace(self._get_record(case), settings=revision.settings, options=revision.options)
                self._publish_snapshot(record, snapshot)
            return self.open_case(case)

    def set_review(self, case: str, *, status: ReviewStatus | None = None, note: str | None = None) -> None:
        """Store the review status and note of `case` in cohort.csv. None leaves a value unchanged.

        Raises:
            InputError: `status` is invalid, or a failed case is to be accepted.
        """
        case, case_lock = self._get_case_lock(case)
        with case_lock, self._lock:
            if status == "accepted":
                # The accepted masks get a copy, like a correction.
                state = self._read_state(case)
                if state.is_consistent and not self._cohort.read_history(case).revisions:
                    self._cohort.commit_correction(self._get_record(case), state.snapshot, [], state)
            self._cohort.tables.set_review(case, status, note)
            self._has_stale_tables = True

    def flush(self) -> list[LobuleError]:
        """Write the reports, DICOM objects and exports of the edited cases, and then the tables and index.

        Returns:
            An error for each case that could not be opened. The next run of `analyze` completes those.
        """
        errors = []
        with self._flush_lock:
            for case in list(self._stale_cases):
                try:
                    self._flush_case(case)
                except LobuleError as error:
                    errors.append(error)
                    self._stale_cases.pop(case, None)
            with self._lock:
                if self._has_stale_tables:
                    self._cohort.write_tables()
                    self._has_stale_tables = False
        return errors

    def _flush_case(self, case: str) -> None:
        _, case_lock = self._get_case_lock(case)
        with case_lock:
            findings, version = self.open_case(case), self.get_version(case)
            with self._lock:
                options = self._cohort.get_options(case)
        with wrap_read_errors(self.directory / case, "a corrected case"):
            files = render_outputs(findings, options)
        with case_lock, self._lock:
            if self.get_version(case) == version:  # Otherwise a newer edit needs another flush.
                self._cohort.publish_files(
                    self._get_record(case), {**files, **self._read_state(case).snapshot}
                )
                del self._stale_cases[case]
                self._has_stale_tables = True

    def _load_case(self, case: str, state: CaseState) -> Findings:
        with self._lock:
            options, stored_content = self._cohort.get_options(case), self._cohort.get_content(case)
        job = reopen_job(self._cohort, case, self._stack)
        is_unchanged = job.compute_state_checksum() == self._cohort.get_record(case).inputs
        task = CaseTask(job, options, state=state, needs_analysis=False)
        with wrap_read_errors(job.source, "a study"):
            computed = compute_case(
                task if is_unchanged else replace(task, stored_content=stored_content), self.models
            )
        if not computed.uses_state:
            raise InputError(
                f"the input of case '{case}' changed after its analysis; analyze it again", job.source
            )
        findings = replace(computed.findings, case=case)
        is_changed = bool(state.edited_masks) or computed.is_measured
        snapshot = create_snapshot(findings) if is_changed else state.snapshot
        with self._lock:
            record = self._get_record(case)
            if computed.is_measured:
                record = replace(record, settings="")  # The models may differ from those of the last run.
            if state.edited_masks or state.is_external:
                uncorrected = create_snapshot(computed.uncorrected) if computed.uncorrected else None
                descriptions = describe_edited_masks(state)
                self._cohort.commit_correction(record, snapshot, descriptions, state, uncorrected)
            if is_changed or state.is_external or not state.is_published:
                self._publish_snapshot(record, snapshot, state)
            self._cache_case(case, snapshot, findings)
        return findings

    def _publish_snapshot(
        self, record: RunRecord, snapshot: Snapshot, state: CaseState | None = None
    ) -> None:
        assert record.case is not None
        self._cohort.publish_files(record, snapshot, state.edited_masks if state else (), is_complete=False)
        self._stale_cases[record.case] = None
        self._has_stale_tables = True

    def _cache_case(self, case: str, snapshot: Snapshot, findings: Findings) -> None:
        self._open_cases[case] = _OpenCase(_compute_version(snapshot), findings)
        self._open_cases.move_to_end(case)
        if len(self._open_cases) > MAX_CACHED_CASES:
            self._open_cases.popitem(last=False)

    def _read_state(self, case: str) -> CaseState:
        row, state = self._cohort.tables.get_row(case), self._cohort.read_state(case)
        if state is None or row["status"] == "failed":
            raise InputError(
                f"case '{case}' has no results: {row.get('error') or f'{FINDINGS_FILE} is missing'}"
            )
        return state

    def _get_record(self, case: str) -> RunRecord:
        """Return the record of `case`, with the fields that version 0.1 did not store."""
        record = self._cohort.get_record(case).with_content(self._cohort.get_content(case))
        return replace(record, options=self._cohort.get_options(case).to_dict())

    def _get_case_lock(self, case: str) -> tuple[str, threading.RLock]:
        with self._lock:
            case = self._cohort.require_case(case)
            return case, self._case_locks.setdefault(case, threading.RLock())

    def _check_version(self, case: str, expected_version: str | None) -> None:
        if expected_version is not None and expected_version != self.get_version(case):
            raise VersionConflictError(f"case '{case}' changed since it was loaded; load it again")


def _compute_version(snapshot: Snapshot) -> str:
    return hash_value(sorted((name, compute_checksum(content)) for name, content in snapshot.items()))
