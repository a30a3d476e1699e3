"""The findings of each visit: reused or computed, and saved in the output directory."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from lobule.analysis.case_files import FINDINGS_FILE, MASK_FILES
from lobule.analysis.models import Models
from lobule.analysis.mri_findings import MriFindings
from lobule.analysis.storage import load_findings
from lobule.cohort.case import CaseTask, compute_case
from lobule.cohort.config import CaseOptions
from lobule.cohort.corrections import CorrectionHistory, unpack_snapshot
from lobule.cohort.directory import CohortDirectory
from lobule.cohort.edits import CorrectionRequest
from lobule.cohort.input_files import REGION_FILE
from lobule.cohort.jobs import Job
from lobule.cohort.run_log import RunRecord
from lobule.cohort.state import CaseState, read_case_state
from lobule.core.errors import OutputError
from lobule.core.mri import MriStudy
from lobule.core.version import __version__
from lobule.io.output_directory import write_atomically
from lobule.io.sources import Source
from lobule.io.volumes import encode_nifti
from lobule.longitudinal.measurements import VisitResult
from lobule.models.store import compute_checksum

RECORD_FILE = ".record.json"


class _StoredCase(NamedTuple):
    name: str
    state: CaseState
    record: RunRecord


class VisitStore:
    """Provides the findings of visits.

    Args:
        output_directory: Where visits are saved, and reused from.
        results_directory: An output directory of `analyze` whose cases are reused. It is only read.
        options: The options to analyze with.
        models: The models to analyze with.
        overwrite: Discard the corrections in `output_directory`, and replace other inputs' results.
    """

    def __init__(
        self,
        output_directory: Path | None,
        results_directory: Path | None,
        options: CaseOptions,
        models: Models,
        overwrite: bool,
    ) -> None:
        self._output_directory = output_directory
        self._options = options
        self._models = models
        self._overwrite = overwrite
        self._cohort = None if results_directory is None else CohortDirectory(results_directory)
        self._cases_by_fingerprint: dict[str, str] = {}
        for case in self._cohort.tables.list_cases() if self._cohort else ():
            assert self._cohort is not None
            self._cases_by_fingerprint.setdefault(
                self._cohort.tables.get_source(case).get("sha256", ""), case
            )
        self._reused_cases: dict[str, str] = {}
        self._edited_cases: set[str] = set()

    def get_findings(self, case: str, study: MriStudy, request: CorrectionRequest) -> MriFindings:
        """Return the findings of `study`, which is the visit `case`, with all of its stored corrections.

        Raises:
            LobuleError: `study` cannot be analyzed, or `request` would discard a mask edited in place.
        """
        stored = self._find_stored_case(case, study)
        request_checksum = request.compute_checksum() if request.descriptions else ""
        if stored and self._is_current(stored, request_checksum):
            self._reused_cases[case] = stored.name
            with unpack_snapshot(stored.state.snapshot) as directory:
                findings = replace(load_findings(directory), case=study.name, directory=None)
        else:
            state = stored.state if stored and stored.state.has_corrections else None
            for name in state.edited_masks if state else ():
                if MASK_FILES[name] in request.mask_kinds:
                    cause = f"{name} was edited in place, but the manifest supplies that mask; list the edit"
                    raise OutputError(cause, case)
            if stored and stored.name == case and stored.state.edited_masks:
                self._edited_cases.add(case)
            job = Job(Source(Path(study.location)), lambda options: study, is_mri=True)
            findings = compute_case(CaseTask(job, self._options, request, state=state), self._models).findings
        assert isinstance(findings, MriFindings)
        return findings

    def get_reused_case(self, case: str) -> str | None:
        """Return the name of the stored case that provided the findings of the visit `case`."""
        return self._reused_cases.get(case)

    def save_visit(self, case: str, result: VisitResult, request: CorrectionRequest) -> None:
        """Write the region of `result`, and its findings unless they were reused. The caller holds the lock.

        Raises:
            OutputError: The visit's directory holds another input's results.
        """
        assert self._output_directory is not None
        directory = self._output_directory / case
        if case not in self._reused_cases:
            stored = self._read_visit(case)
            for name, content in stored.state.edited_masks.items() if stored else ():
                CorrectionHistory(directory).copy_original(name, content)
            # `save` would refuse to replace the edited files, although the findings include those edits.
            overwrite = self._overwrite or case in self._edited_cases
            replace(result.findings, case=case).save(directory, overwrite=overwrite)
            record = RunRecord(
                inputs=request.compute_checksum() if request.descriptions else "",
                findings=compute_checksum((directory / FINDINGS_FILE).read_bytes()),
                options=self._options.to_dict(),
            )
            write_atomically(directory / RECORD_FILE, json.dumps(asdict(record)).encode())
        if result.mask is None:
            (directory / REGION_FILE).unlink(missing_ok=True)
        else:
            directory.mkdir(exist_ok=True)
            write_atomically(directory / REGION_FILE, encode_nifti(result.mask))

    def _find_stored_case(self, case: str, study: MriStudy) -> _StoredCase | None:
        """Return stored results of `study`: corrected ones first, and otherwise the visit's own."""
        visit = None if self._overwrite else self._read_visit(case)
        if visit is None and not self._cases_by_fingerprint:
            return None
        fingerprint = study.compute_fingerprint()
        candidates = [visit] if visit else []
        if self._cohort and (name := self._cases_by_fingerprint.get(fingerprint)):
            name = self._cohort.require_case(name)
            if state := self._cohort.read_state(name):
                if self._output_directory == self._cohort.path and name == case:
                    candidates.clear()  # The visit's directory is this case's.
                candidates.append(_StoredCase(name, state, self._cohort.get_record(name)))
        candidates = [
            candidate
            for candidate in candidates
            if candidate.state.findings["provenance"]["input_sha256"] == fingerprint
        ]
        return max(candidates, key=lambda candidate: candidate.state.has_corrections, default=None)

    def _read_visit(self, case: str) -> _StoredCase | None:
        if self._output_directory is None:
            return None
        directory, record = self._output_directory / case, RunRecord()
        with suppress(OSError, ValueError, TypeError):
            record = RunRecord(**json.loads((directory / RECORD_FILE).read_bytes()))
        state = read_case_state(directory, record, is_accepted=False)
        return None if state is None else _StoredCase(case, state, record)

    def _is_current(self, stored: _StoredCase, request_checksum: str) -> bool:
        """Return whether a new analysis would give the results of `stored`."""
        state, record, provenance = stored.state, stored.record, stored.state.findings["provenance"]
        if state.edited_masks or state.is_external or not state.is_consistent or record.options is None:
            return False
        return (
            provenance["lobule"] == __version__
            and compute_checksum(state.snapshot[FINDINGS_FILE]) == record.findings
            and request_checksum in ("", record.inputs)
            and self._options.has_same_measurements(CaseOptions.from_dict(record.options))
            and all(
                self._models.get(task_name).directory.get_identity()["sha256"] == identity["sha256"]
                for task_name, identity in provenance["models"].items()
            )
        )
