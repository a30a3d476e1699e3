"""Selecting the case that a correction is for."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from lobule.cohort.directory import CohortDirectory
from lobule.cohort.edits import CorrectionRequest
from lobule.cohort.identity import CaseMatch
from lobule.cohort.jobs import DerivedOnlyError, Job
from lobule.core.errors import InputError, NotAnImageError
from lobule.core.mri import MriReadOptions
from lobule.io.tables.result_table import get_case_key

SEVERAL_CASES = "is for one case, but the input holds several; select one with --case"


def attach_request(
    jobs: Sequence[Job], request: CorrectionRequest, options: MriReadOptions, is_case_selected: bool
) -> list[Job]:
    """Return the jobs that `request` can be for, with it. Its mask files may lie among the inputs.

    Raises:
        InputError: There are several cases, and neither is one selected nor has `request` only boxes.
    """
    mask_paths = {str(path.resolve()) for path in request.paths}
    other_jobs = [job for job in jobs if job.path not in mask_paths]
    candidates = [job for job in other_jobs if job.inputs]
    has_only_boxes = not (
        request.removals or request.mask_paths or any(edit.point for edit in request.additions)
    )
    if is_case_selected or has_only_boxes:
        candidates = other_jobs
    elif len(candidates) > 1:
        candidates = list(islice((job for job in candidates if _is_acquired(job, options)), 2))
        if len(candidates) > 1:
            names = [*request.mask_paths, "remove-lesion" if request.removals else "point"]
            raise InputError(f"--{names[0]} {SEVERAL_CASES}")
    return [replace(job, request=request) for job in candidates or other_jobs]


def check_shared_request(jobs: Sequence[Job], corrected_cases: Sequence[str]) -> None:
    """Raise InputError if one box for several `jobs` would change the results of `corrected_cases`."""
    if corrected_cases and sum(bool(job.inputs) for job in jobs) > 1:
        raise InputError(f"a --box that corrects existing results {SEVERAL_CASES}")


def select_case(
    jobs: Sequence[Job], matches: Sequence[CaseMatch | None], case: str, directory: CohortDirectory
) -> tuple[Job, CaseMatch | None]:
    """Return the job of `case` with its match. A case without a row is selected by its default name.

    Raises:
        InputError: No job, or more than one, is of that case.
    """
    key, pairs = get_case_key(case), list(zip(jobs, matches, strict=True))
    for job, match in pairs:
        if match is not None and get_case_key(match.case) == key:
            return job, replace(match, is_required=True)
    unmatched = [job for job, match in pairs if match is None and job.inputs]
    named = [job for job in unmatched if get_case_key(job.default_name) == key]
    if row := directory.tables.get_row(case):
        # The input has moved. Its content is verified when it is read.
        if len(candidates := named or unmatched) == 1:
            return candidates[0], CaseMatch(row["case"], False, is_required=True)
    elif len(named) == 1:
        return named[0], None
    else:
        directory.require_case(case)
    raise InputError(f"the inputs do not hold case '{case}'; omit them to use its path in sources.csv")


def _is_acquired(job: Job, options: MriReadOptions) -> bool:
    """Only reading a DICOM study shows whether it has more than masks and derived series."""
    try:
        if job.study_key:
            job.read(options)
    except InputError as error:
        return not isinstance(error, NotAnImageError | DerivedOnlyError)
    return True
