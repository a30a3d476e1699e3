"""Running the jobs of a cohort. A failed job does not stop the others.

Workers only compute. This process names and writes the cases in job order, so the output directory is the
same however the work was distributed or interrupted.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lobule.analysis.case_files import OTHER_INPUT
from lobule.analysis.models import Models
from lobule.cohort.case import CaseArtifacts, analyze_case, encode_payload
from lobule.cohort.config import CaseOptions, ModelConfig
from lobule.cohort.directory import CohortDirectory
from lobule.cohort.identity import CaseMatch, CaseRegistry
from lobule.cohort.jobs import Job
from lobule.cohort.plan import CasePlan, Planner
from lobule.cohort.recorder import CaseResult, ResultRecorder
from lobule.cohort.resources import allocate_cores, estimate_cost, estimate_model_memory
from lobule.cohort.run_log import RunRecord
from lobule.cohort.selection import check_shared_request, select_case
from lobule.core.errors import LobuleError, NotAnImageError, OutputError
from lobule.core.parallel import get_core_count
from lobule.core.progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from lobule.cohort.process_pool import WorkerPool

ComputedPlan = tuple[CasePlan, CaseArtifacts | LobuleError]


@dataclass(frozen=True)
class RunConfig:
    """The settings of a run. See `analyze_cohort` for each."""

    options: CaseOptions = field(default_factory=CaseOptions)
    models: ModelConfig = field(default_factory=ModelConfig)
    overwrite: bool = False
    cores: int | None = None
    memory_gb: float | None = None
    scheduler: str | None = None
    case: str | None = None
    input_roots: Sequence[Path] = ()  # the absolute paths that were searched for jobs


@dataclass(frozen=True)
class RunCallbacks:
    """The listeners of a run. See `analyze_cohort` for each."""

    on_result: Callable[[CaseResult], None] = lambda result: None
    on_progress: ProgressCallback = ignore_progress
    on_message: Callable[[str], None] = lambda message: None


class _Step(NamedTuple):
    """A job before it runs. It omits the plan, whose stored masks would fill the memory in a large cohort."""

    job: Job
    match: CaseMatch | None
    state_checksum: str = ""
    finished_record: RunRecord | None = None
    keeps_source: bool = False
    error: LobuleError | None = None

    @property
    def needs_worker(self) -> bool:
        return bool(self.job.inputs) and self.finished_record is None and self.error is None


def run_jobs(
    jobs: Iterable[Job],
    directory: CohortDirectory,
    config: RunConfig,
    models: Models,
    callbacks: RunCallbacks,
) -> None:
    """Analyze the unfinished `jobs` into `directory`, whose lock the caller holds, and write its tables.

    Raises:
        ModelError: A model is unusable.
        InputError: `config.case` is not among the jobs, or a correction would apply to several cases.
    """
    jobs = _deduplicate_jobs(jobs)
    registry = CaseRegistry(directory, config.input_roots, config.overwrite)
    if config.case is not None and jobs[0].is_reopened:
        matches: list[CaseMatch | None] = [CaseMatch(config.case, True, is_required=True)]
    else:
        matches = registry.match_jobs(jobs)
    if config.case is not None:
        job, match = select_case(jobs, matches, config.case, directory)
        jobs, matches = [job], [match]
    checksums = {
        is_mri: config.models.compute_checksum(models, is_mri) for is_mri in {job.is_mri for job in jobs}
    }
    has_selected_models = bool(config.models.arguments)
    planner = Planner(
        directory,
        registry,
        config.options,
        checksums,
        has_selected_models,
        config.overwrite,
        bool(config.case),
    )
    steps = _plan_steps(jobs, matches, planner)
    recorder = ResultRecorder(planner, models)
    pending = [step for step in steps if step.needs_worker]
    plans = (planner.plan_job(step.job, step.match, step.state_checksum) for step in pending)
    with ExitStack() as stack:
        # The tables are also written after an interruption, so that they list what the directory holds.
        stack.callback(lambda: directory.write_tables() if recorder.is_changed else None)
        computed: Iterator[ComputedPlan]
        is_single_case = sum(bool(job.inputs) for job in jobs) <= 1
        if (
            is_single_case
            and config.scheduler is None
            and (config.cores or 0) not in range(1, get_core_count())
        ):
            computed = ((plan, analyze_case(plan.task, models)) for plan in plans)
        else:
            pending_jobs = [step.job for step in pending]
            on_workers = _compute_on_workers(plans, pending_jobs, config, models, checksums, callbacks)
            computed = stack.enter_context(closing(on_workers))
        total_cost, completed_cost = sum(estimate_cost(step.job) for step in pending), 0
        for number, step in enumerate(steps, 1):
            if step.error is not None:
                result = recorder.record_failure(step.job, step.match, step.error)
            elif step.finished_record is not None:
                result = recorder.record_finished(step.job, step.finished_record, step.keeps_source)
            elif step.needs_worker:
                result = recorder.record_result(*next(computed))
                completed_cost += estimate_cost(step.job)
                callbacks.on_progress(
                    completed_cost / max(completed_cost, total_cost), f"{number} of {len(steps)}"
                )
            else:
                plan = planner.plan_job(step.job, step.match, step.state_checksum)
                result = recorder.record_result(plan, analyze_case(plan.task, models))
            callbacks.on_result(result)
        if config.case is None:
            for case in registry.list_obsolete_failures():
                directory.tables.remove_case(case)


def _deduplicate_jobs(jobs: Iterable[Job]) -> list[Job]:
    """Return one job for each input, preferring a manifest's, with ultrasound before MRI."""
    unique_jobs = {job.key: job for job in jobs}.values()
    named_paths = {job.path for job in unique_jobs if job.name is not None and not job.is_mri}
    retained = [job for job in unique_jobs if job.name is not None or job.path not in named_paths]
    return sorted(retained, key=lambda job: job.is_mri)


def _plan_steps(jobs: Sequence[Job], matches: Sequence[CaseMatch | None], planner: Planner) -> list[_Step]:
    directory = planner.directory
    errors = {job.key: job.error for job in jobs if job.error and not isinstance(job.error, NotAnImageError)}
    unmatched = [job for job, match in zip(jobs, matches, strict=True) if match is None and job.key in errors]
    steps, absorbed_keys = [], set()
    for case, study_jobs in planner.registry.find_unreadable_studies(unmatched):
        steps.append(_Step(study_jobs[0], CaseMatch(case, True), error=errors[study_jobs[0].key]))
        absorbed_keys |= {job.key for job in study_jobs}
    corrected_cases, has_cleared_reviews = [], False
    for job, match in zip(jobs, matches, strict=True):
        if job.key in absorbed_keys:
            continue
        try:
            if job.name is not None and match is None:
                raise OutputError(OTHER_INPUT, directory.path / job.name)
            # The checksum is taken before reading, so that a file which changes meanwhile is analyzed again.
            state_checksum = job.compute_state_checksum()
            plan = planner.plan_job(job, match, state_checksum)
        except LobuleError as error:
            steps.append(
                _Step(
                    job,
                    replace(match or CaseMatch(job.default_name, False), is_registered_input=False),
                    error=error,
                )
            )
            continue
        steps.append(
            _Step(job, match, state_checksum, plan.record if plan.is_finished else None, plan.keeps_source)
        )
        if match and plan.state and plan.task.request.descriptions and plan.task.request.manifest_row is None:
            corrected_cases.append(match.case)
        if match and not plan.is_finished and (planner.overwrite or plan.state is None):
            has_cleared_reviews |= directory.tables.clear_acceptance(match.case)
    if not planner.overwrite:
        check_shared_request(jobs, corrected_cases)
    if has_cleared_reviews:
        directory.tables.write_case_table()  # After a kill, no new mask may appear as accepted.
    return steps


def _compute_on_workers(
    plans: Iterator[CasePlan],
    jobs: Sequence[Job],
    config: RunConfig,
    models: Models,
    model_checksums: Mapping[bool, str],
    callbacks: RunCallbacks,
) -> Generator[ComputedPlan, None, None]:
    """Yield each of `plans`, which are those of `jobs`, with its result."""
    from lobule.cohort.dask_pool import DaskPool
    from lobule.cohort.process_pool import ProcessPool, run_in_order

    def compute_plans(pool: "WorkerPool", count: int) -> Iterator[ComputedPlan]:
        submitted: deque[CasePlan] = deque()

        def encode_next() -> bytes:
            submitted.append(plan := next(plans))
            return encode_payload(plan.task, config.models, model_checksums[plan.task.job.is_mri])

        for result in run_in_order(pool, (encode_next() for _ in range(count))):
            plan = submitted.popleft()
            if isinstance(result, LobuleError) and result.source is None:
                result.source = plan.task.job.url or str(plan.task.job.source)
            yield plan, result

    if config.scheduler is not None:
        with closing(DaskPool(config.scheduler)) as cluster:
            if not cluster.count_threads():
                callbacks.on_message(f"Waiting for workers to join {config.scheduler}")
            yield from compute_plans(cluster, len(jobs))
        return
    # MRI needs far more memory than ultrasound, so each modality has its own pool size.
    for is_mri, members in groupby(jobs, lambda job: job.is_mri):
        group = list(members)
        model_bytes = estimate_model_memory(config.models.list_directories(models, is_mri))
        core_counts = allocate_cores(group, config.memory_gb, config.models.device, model_bytes, config.cores)
        with closing(ProcessPool(core_counts)) as pool:
            yield from compute_plans(pool, len(group))
