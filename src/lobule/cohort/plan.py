"""Deciding what a run must do for one job: nothing, apply corrections, or analyze."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lobule.analysis.case_files import FINDINGS_FILE, RADIOMICS_MASK
from lobule.cohort.case import CaseTask
from lobule.cohort.checksums import hash_value
from lobule.cohort.config import CaseOptions
from lobule.cohort.directory import CohortDirectory
from lobule.cohort.edits import CorrectionRequest
from lobule.cohort.identity import CaseMatch, CaseRegistry
from lobule.cohort.jobs import Job
from lobule.cohort.run_log import RunRecord
from lobule.cohort.state import CaseState
from lobule.core.errors import InputError
from lobule.models.store import compute_checksum


@dataclass(frozen=True)
class CasePlan:
    """The work for one job.

    Attributes:
        task: The argument of `analyze_case`.
        match: The predicted case.
        record: The case's record after the task, except for what the results determine.
        state_checksum: The checksum of the input files' sizes and times.
        state: The case's stored results, whether or not the task builds on them.
        is_finished: Whether the stored results are those that the task would produce.
        keeps_source: Whether sources.csv keeps the case's input, and not the job's path.
    """

    task: CaseTask
    match: CaseMatch | None
    record: RunRecord
    state_checksum: str
    state: CaseState | None = None
    is_finished: bool = False
    keeps_source: bool = False


@dataclass(frozen=True)
class Planner:
    """Plans the jobs of one run.

    Attributes:
        directory: The output directory.
        registry: Its cases.
        options: The options of the run.
        model_checksums: `ModelConfig.compute_checksum` by `Job.is_mri`.
        has_selected_models: Whether the user selected any model.
        overwrite: Whether corrections and other inputs' results are discarded.
        is_case_selected: Whether the user addressed one existing case by its name.
    """

    directory: CohortDirectory
    registry: CaseRegistry
    options: CaseOptions
    model_checksums: dict[bool, str]
    has_selected_models: bool
    overwrite: bool
    is_case_selected: bool

    def plan_job(self, job: Job, match: CaseMatch | None, state_checksum: str) -> CasePlan:
        """Return the plan of `job`, whose files had `state_checksum` before any was read.

        Raises:
            OutputError: The stored results are corrupt or have a later format.
        """
        request = job.request or CorrectionRequest()
        options = replace(self.options, spacing_mm=job.spacing_mm or self.options.spacing_mm)
        options = options.select_modality(job.is_mri)
        state = self.directory.read_state(match.case) if match else None
        if match is None or state is None:
            record = self._create_record(job, options, state_checksum)
            skipped = self.directory.log.get_job_record(job.key)
            is_finished = (
                skipped is not None
                and skipped.case is None
                and job.is_discovered
                and (skipped.inputs, skipped.settings) == (record.inputs, record.settings)
            )
            return CasePlan(
                CaseTask(job, options, request), match, record, state_checksum, is_finished=is_finished
            )

        case, stored = match.case, self.directory.get_record(match.case)
        is_named = self.registry.is_named(case)
        is_explicit = job.request is not None and request.manifest_row is None
        stored_options = self.directory.get_options(case)
        if self.is_case_selected or is_explicit:
            inherited = stored_options
            if (self.directory.path / case / RADIOMICS_MASK).resolve() in map(Path.resolve, request.paths):
                inherited = replace(inherited, export=())  # The export would replace the supplied file.
            options = inherited.merge_overrides(options).select_modality(job.is_mri)
        elif is_named and job.name is None:
            options = replace(options, spacing_mm=options.spacing_mm or stored_options.spacing_mm)
        record = self._create_record(job, options, state_checksum)
        is_unchanged = stored.inputs == state_checksum
        keeps_source = job.is_reopened or (job.name is None and is_named and self.registry.has_input(case))
        if keeps_source:
            record = replace(record, key=stored.key, inputs=stored.inputs, is_named=is_named)

        has_same_input = is_unchanged or self._has_fingerprint(job, stored.fingerprint)
        needs_analysis = record.settings != stored.settings or not has_same_input
        if is_explicit and not self.has_selected_models and options.has_same_measurements(stored_options):
            needs_analysis = False  # An edit applies to the results that the user saw.
        if job.request is not None and not self.overwrite and self._is_applied(case, request, state):
            request = CorrectionRequest()
        has_request = bool(request.descriptions)
        is_finished = (
            not (needs_analysis or has_request or (self.overwrite and state.has_corrections))
            and has_same_input
            and options.to_dict() == stored_options.to_dict()
            and self._has_all_files(stored, state)
        )
        if is_finished:
            record = replace(stored, key=record.key, inputs=record.inputs, is_named=record.is_named)

        content = self.directory.get_content(case)
        if case == job.study_name and not content.volumes:
            content = replace(content, study_key=job.study_key)  # Version 0.1 stored only the pseudonym.
        task = CaseTask(
            job,
            options,
            request,
            None if is_unchanged or self.overwrite else content,
            state if not self.overwrite and (state.has_corrections or has_request) else None,
            needs_analysis,
        )
        return CasePlan(task, match, record, state_checksum, state, is_finished, keeps_source)

    def _create_record(self, job: Job, options: CaseOptions, state_checksum: str) -> RunRecord:
        values = options.to_dict()
        settings = hash_value([self.model_checksums[job.is_mri], sorted(values.items())])
        return RunRecord(job.key, state_checksum, settings, options=values, is_named=job.name is not None)

    def _is_applied(self, case: str, request: CorrectionRequest, state: CaseState) -> bool:
        """Return whether `request` repeats the last correction; for a manifest's masks, any correction."""
        revisions = self.directory.read_history(case).revisions
        if request.manifest_row is None:
            revisions = [] if state.edited_masks or state.is_external else revisions[-1:]
        return bool(revisions) and request.compute_checksum() in (revision.request for revision in revisions)

    def _has_all_files(self, record: RunRecord, state: CaseState) -> bool:
        if state.edited_masks or state.is_external or not (state.is_consistent and state.is_published):
            return False
        with suppress(OSError):
            return compute_checksum(state.snapshot[FINDINGS_FILE]) == record.findings and all(
                (self.directory.path / (record.case or "") / name).stat().st_size for name in record.files
            )
        return False

    @staticmethod
    def _has_fingerprint(job: Job, fingerprint: str) -> bool:
        """Return whether `job` is an ultrasound file that was only touched, copied or fetched again."""
        with suppress(InputError):
            return bool(job.inputs) and not job.is_mri and job.inputs[0].compute_checksum() == fingerprint
        return False
