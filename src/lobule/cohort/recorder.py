"""Recording the result of each job in the output directory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lobule.analysis.case_files import OTHER_INPUT, contains_other_results
from lobule.analysis.models import Models
from lobule.cohort.case import CaseArtifacts, analyze_case
from lobule.cohort.corrections import select_snapshot
from lobule.cohort.directory import describe_edited_masks
from lobule.cohort.identity import CaseMatch
from lobule.cohort.jobs import UNREAD_PREFIX, Job
from lobule.cohort.plan import CasePlan, Planner
from lobule.cohort.run_log import RunRecord
from lobule.core.errors import LobuleError, NotAnImageError, OutputError

CHANGED_INPUT = "the input changed after it was corrected or accepted; restore it, or use --overwrite"


@dataclass(frozen=True)
class CaseResult:
    """The outcome of one input.

    Attributes:
        status: `ok`, `partial`, `rejected`, `failed` or `skipped`.
        case: The case's name; None for a skipped file.
        findings: The content of findings.json, unless the input failed or was skipped.
        error: Why the input failed or was skipped.
        is_resumed: Whether an earlier run produced the results.
    """

    status: str
    case: str | None
    findings: Mapping[str, Any] | None = None
    error: LobuleError | None = None
    is_resumed: bool = False


class ResultRecorder:
    """Names and writes the results of the jobs that `planner` plans. `models` recompute mismatched cases."""

    def __init__(self, planner: Planner, models: Models) -> None:
        self.is_changed = False
        self._planner = planner
        self._directory = planner.directory
        self._registry = planner.registry
        self._tables = planner.directory.tables
        self._models = models

    def record_finished(self, job: Job, record: RunRecord, keeps_source: bool) -> CaseResult:
        """List a finished job again: a killed run wrote no rows, and manifest cells may have changed."""
        if record.case is None:
            skipped = self._directory.log.get_job_record(job.key) or record
            return CaseResult("skipped", None, error=NotAnImageError(skipped.cause, job.url or job.source))
        self.is_changed = True
        findings = self._directory.read_findings(record.case) or {}
        self._directory.log.set_record(record)
        if not keeps_source:
            self._set_source(record.case, job, record.fingerprint)
        self._directory.list_case(record, findings)
        return CaseResult(findings.get("status", record.status), record.case, findings, is_resumed=True)

    def record_result(self, plan: CasePlan, result: CaseArtifacts | LobuleError) -> CaseResult:
        """Write the `result` of `plan`."""
        if isinstance(result, LobuleError):
            return self._record_error(plan, result)
        job, match = plan.task.job, plan.match
        if match is None or not (match.is_required or self._confirms_match(plan, result)):
            if match is not None:
                self._registry.release_case(match.case)
            case = self._registry.find_case(job, result.findings["case"], result.content)
            if (
                case is None
                and result.is_dicom
                and (original := self._registry.find_original(result.content))
            ):
                error = NotAnImageError(f"is a duplicate of case {original}", job.url or job.source)
                return CaseResult("skipped", None, error=error)
            case = case or self._registry.allocate_name(result.findings["case"], result.content.fingerprint)
            if match is not None and match.is_registered_input and not self._has_directory(match.case):
                self._tables.rename_case(match.case, case)
            return self._record_rematched(plan, result, case)
        return self._record_artifacts(plan, result)

    def record_failure(self, job: Job, match: CaseMatch | None, error: LobuleError) -> CaseResult:
        """Give the case of `job` a failed row, unless that case belongs to another input."""
        case = match.case if match else self._registry.allocate_name(job.default_name, "")
        if match is None or match.is_registered_input:
            self.is_changed = True
            if job.name is not None or not self._tables.get_source(case):
                self._set_source(case, job, self._directory.get_record(case).fingerprint)
            self._tables.set_failure(case, error.cause)
        return CaseResult("failed", case, error=error)

    def _record_error(self, plan: CasePlan, error: LobuleError) -> CaseResult:
        job, match = plan.task.job, plan.match
        if isinstance(error, NotAnImageError) and job.is_discovered and plan.state is None:
            if match is not None:
                self._registry.release_case(match.case)
            if job.inputs:
                self._directory.log.append_record(replace(plan.record, cause=error.cause, options=None))
            return CaseResult("skipped", None, error=error)
        request = plan.task.request
        if match and plan.state and request.descriptions and request.manifest_row is None:
            return CaseResult("failed", match.case, error=error)  # The results before the correction stand.
        if match and not (match.is_registered_input or match.is_required or job.study_key):
            self._registry.release_case(match.case)
            match = None
        return self.record_failure(job, match, error)

    def _confirms_match(self, plan: CasePlan, artifacts: CaseArtifacts) -> bool:
        """Return whether the results belong to the predicted case."""
        assert plan.match is not None
        case = plan.match.case
        if plan.state is not None and self._is_same_acquisition(plan, artifacts):
            return True
        is_renamed = case.startswith(UNREAD_PREFIX) or (
            artifacts.is_dicom and not self._registry.is_named(case)
        )
        return plan.match.is_registered_input and not (is_renamed and case != artifacts.findings["case"])

    def _is_same_acquisition(self, plan: CasePlan, artifacts: CaseArtifacts) -> bool:
        assert plan.match is not None
        if plan.task.stored_content is None and not self._planner.overwrite:
            return True
        stored = plan.task.stored_content or self._directory.get_content(plan.match.case)
        return artifacts.content.is_same_acquisition(stored)

    def _record_rematched(self, plan: CasePlan, artifacts: CaseArtifacts, case: str) -> CaseResult:
        """Record results under a `case` other than the predicted one, whose corrections they lack."""
        job = plan.task.job
        is_new = not self._has_directory(case) or not self._registry.has_input(case)
        match = CaseMatch(case, is_new, is_required=True)
        try:
            new_plan = self._planner.plan_job(job, match, plan.state_checksum)
            if new_plan.task.stored_content is not None:
                artifacts.content.require_complete(new_plan.task.stored_content)
        except OutputError as error:
            error.source = error.source or str(job.url or job.source)
            return self.record_failure(job, match, error)
        if new_plan.is_finished:
            return self.record_finished(job, new_plan.record, new_plan.keeps_source)
        task = new_plan.task
        if task.state or (task.options, task.request) != (plan.task.options, plan.task.request):
            return self.record_result(new_plan, analyze_case(task, self._models))
        return self._record_artifacts(new_plan, artifacts)

    def _record_artifacts(self, plan: CasePlan, artifacts: CaseArtifacts) -> CaseResult:
        assert plan.match is not None
        job, case, request = plan.task.job, plan.match.case, plan.task.request
        if cause := self._find_conflict(plan, artifacts):
            return self.record_failure(job, plan.match, OutputError(cause, self._directory.path / case))
        self.is_changed = True
        files = artifacts.render_files(case)
        status = artifacts.findings["status"]
        record = replace(plan.record.with_content(artifacts.content), case=case, status=status)
        if not artifacts.is_measured:
            record = replace(record, settings=self._directory.get_record(case).settings)

        state = plan.state if artifacts.uses_state else None
        if state is None:
            self._tables.clear_acceptance(case)
            self._directory.read_history(case).delete_revisions()
        descriptions = [*describe_edited_masks(state, request.mask_kinds), *request.descriptions]
        if state is not None or descriptions:
            checksum = request.compute_checksum() if request.descriptions else ""
            snapshot = select_snapshot(files)
            self._directory.commit_correction(
                record, snapshot, descriptions, state, artifacts.uncorrected, checksum
            )
        input_paths = [*request.paths, *(source.path for source in job.inputs)]
        edited_names = plan.state.edited_masks if plan.state else ()
        self._directory.publish_files(record, files, edited_names, input_paths)
        if not plan.keeps_source:
            self._set_source(case, job, record.fingerprint)
        else:
            self._tables.set_fingerprint(case, record.fingerprint)
        if artifacts.is_dicom:
            self._registry.register_content(case, artifacts.content)  # A later job may be a copy of it.
        return CaseResult(status, case, artifacts.findings | {"case": case})

    def _find_conflict(self, plan: CasePlan, artifacts: CaseArtifacts) -> str | None:
        """Return why the results must not be written to the planned case."""
        assert plan.match is not None
        if self._planner.overwrite:
            return None
        if plan.state is None:
            # A findings.json that is corrupt but recorded belongs to this case.
            is_recorded = self._directory.log.get_case_record(plan.match.case) is not None
            directory = self._directory.path / plan.match.case
            return OTHER_INPUT if not is_recorded and contains_other_results(directory, "") else None
        if self._is_same_acquisition(plan, artifacts):
            return None
        if not plan.match.is_registered_input:
            return OTHER_INPUT
        return CHANGED_INPUT if plan.state.has_corrections else None

    def _has_directory(self, case: str) -> bool:
        return Path(self._directory.path, case).exists()

    def _set_source(self, case: str, job: Job, fingerprint: str) -> None:
        self._tables.set_source(case, job.path, fingerprint, job.files, job.columns if job.name else None)
