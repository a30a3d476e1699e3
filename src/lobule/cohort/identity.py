"""Case identity: which existing case an input belongs to, and the name of a new one.

An input is matched twice. Before it is read, its name, path or DICOM study predicts a case, whose corrections
go to the worker. After it is read, its content confirms or replaces that prediction.
"""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lobule.analysis.case_files import contains_other_results
from lobule.cohort.checksums import hash_value
from lobule.cohort.content import CaseContent
from lobule.cohort.directory import CohortDirectory
from lobule.cohort.input_files import parse_source
from lobule.cohort.jobs import UNREAD_PREFIX, Job
from lobule.cohort.tables import COHORT_FILES
from lobule.io.pacs.fetch import is_url
from lobule.io.tables.result_table import get_case_key

MAX_NAME_LENGTH = 80


@dataclass(frozen=True)
class CaseMatch:
    """The case that a job is predicted to belong to.

    Attributes:
        case: The case's name.
        is_registered_input: Whether the job is the input that sources.csv names, whatever it now holds.
        is_required: Whether the user named the case, so that the job can get no other.
    """

    case: str
    is_registered_input: bool
    is_required: bool = False


class CaseRegistry:
    """Assigns the cases of `directory` to the jobs of one run, each at most once.

    Args:
        directory: The output directory.
        input_roots: The absolute paths that the run searches completely.
        overwrite: Whether a new case may take the name of another input's results.
    """

    def __init__(self, directory: CohortDirectory, input_roots: Sequence[Path], overwrite: bool) -> None:
        self._directory = directory
        self._tables = directory.tables
        self._input_roots = set(input_roots)
        self._overwrite = overwrite
        self._claimed_keys = {get_case_key(name) for name in COHORT_FILES}
        self._next_numbers: dict[str, int] = {}
        self._cases_by_path: dict[str, list[str]] = defaultdict(list)
        self._cases_by_identifier: dict[str, list[str]] = defaultdict(list)
        for case in self._tables.list_cases():
            self._cases_by_path[self._get_path(case)].append(case)
            if directory.log.get_case_record(case) is None:
                self.register_content(case, CaseContent(self._tables.get_source(case).get("sha256", "")))
        for record in directory.log:
            self.register_content(record.case or "", record.get_content())

    def register_content(self, case: str, content: CaseContent) -> None:
        """Make `case` findable by `content`."""
        for identifier in content.identifiers:
            self._cases_by_identifier[identifier].append(case)

    def match_jobs(self, jobs: Sequence[Job]) -> list[CaseMatch | None]:
        """Predict and claim the case of each of `jobs`. Stronger evidence is applied to all jobs first."""
        job_counts = Counter(job.path for job in jobs)
        matches: list[CaseMatch | None] = [None] * len(jobs)
        for match_job in (
            self._match_key,
            self._match_name,
            self._match_study,
            lambda job: self._match_path(job, job_counts[job.path] == 1),
        ):
            for index, job in enumerate(jobs):
                if matches[index] is None and (match := match_job(job)) and self.claim_case(match.case):
                    matches[index] = replace(match, is_required=job.name is not None)
        return matches

    def claim_case(self, case: str) -> bool:
        """Reserve `case` for one job. Return false if another job has it."""
        is_free = get_case_key(case) not in self._claimed_keys
        self._claimed_keys.add(get_case_key(case))
        return is_free

    def release_case(self, case: str) -> None:
        """Undo `claim_case`."""
        self._claimed_keys.discard(get_case_key(case))

    def is_named(self, case: str) -> bool:
        """Return whether a manifest named `case`."""
        record = self._directory.get_record(case)
        has_named_key = record.key == hash_value((self._get_path(case), case, None))  # as in version 0.1
        return record.is_named or has_named_key or self._tables.is_from_manifest(case)

    def has_input(self, case: str) -> bool:
        """Return whether the path in sources.csv of `case` exists."""
        path = self._get_path(case)
        return bool(path) and (is_url(path) or parse_source(Path(path)).path.exists())

    def find_case(self, job: Job, name: str, content: CaseContent) -> str | None:
        """Claim and return an unclaimed case that holds the results of `content`.

        Equal content under another name and path is another case, which the tables flag as a duplicate.
        """
        for case in self._list_cases_with(content):
            stored_path = self._get_path(case)
            if (
                get_case_key(case) not in self._claimed_keys
                and (
                    re.fullmatch(rf"{re.escape(_sanitize_name(name))}(-\d+)?", case)
                    or content.study_key
                    or _is_nested(stored_path, job.path)
                    or not self.has_input(case)
                )
                and content.is_same_acquisition(self._directory.get_content(case))
            ):
                self.claim_case(case)
                return case
        return None

    def find_original(self, content: CaseContent) -> str | None:
        """Return another job's case that has the same DICOM file or study as `content`."""
        for case in self._list_cases_with(content):
            stored = self._directory.get_content(case)
            is_same = stored.study_key == content.study_key and content.is_same_acquisition(stored)
            if is_same and get_case_key(case) in self._claimed_keys:
                return case
        return None

    def allocate_name(self, name: str, fingerprint: str) -> str:
        """Claim and return `name`, with a numeric suffix if that is needed to protect other results."""
        base = _sanitize_name(name)
        # Resuming from the last number avoids quadratic time when many files have one name.
        for number in itertools.count(self._next_numbers.get(get_case_key(base), 1)):
            case = base if number == 1 else f"{base}-{number}"
            if self._is_available(case, fingerprint) and self.claim_case(case):
                self._next_numbers[get_case_key(base)] = number + 1
                break
        return self._tables.get_row(case).get("case", case)

    def find_unreadable_studies(self, jobs: Sequence[Job]) -> list[tuple[str, list[Job]]]:
        """Claim each MRI case whose files are all unreadable, and return it with those files' `jobs`."""
        jobs_by_path = defaultdict(list)
        for job in jobs:
            jobs_by_path[Path(job.path)].append(job)
            if job.default_name.startswith(UNREAD_PREFIX):
                for parent in Path(job.path).parents:
                    jobs_by_path[parent].append(job)
        studies = []
        for case in self._tables.list_cases() if jobs else ():
            if self._tables.get_row(case).get("modality") == "mri" and self._is_searched(case):
                location = Path(self._get_path(case))
                paths = [location / name for name in self._get_files(case)] or [location]
                study_jobs = [job for path in paths for job in jobs_by_path.get(path, ())]
                if study_jobs and self.claim_case(case):
                    studies.append((case, study_jobs))
        return studies

    def list_obsolete_failures(self) -> list[str]:
        """Return the failed cases without results whose input was searched, and has no job of its own now."""
        return [
            case
            for case in self._tables.list_cases()
            if get_case_key(case) not in self._claimed_keys
            and self._tables.get_row(case)["status"] == "failed"
            and self._is_searched(case)
            and not self.is_named(case)
            and not (self._directory.path / case).exists()
        ]

    def _match_key(self, job: Job) -> CaseMatch | None:
        record = self._directory.log.get_job_record(job.key)
        return CaseMatch(record.case, True) if record and record.case else None

    def _match_name(self, job: Job) -> CaseMatch | None:
        if job.name is None:
            return None
        case = (
            self._tables.get_row(job.name).get("case")
            or self._directory.get_record(job.name).case
            or job.name
        )
        stored_files = self._get_files(case)
        is_same_path = self._get_path(case) == job.path and stored_files in ([], _list_files(job))
        return CaseMatch(case, is_same_path or not (self._directory.path / case).exists())

    def _match_study(self, job: Job) -> CaseMatch | None:
        if not job.study_key:
            return None
        cases = [
            case for case in self._cases_by_identifier.get(job.study_key, ()) if self._is_unclaimed(case)
        ]
        name = job.study_name or ""
        # Version 0.1 and failed cases have no stored study key.
        if not cases and self._tables.get_row(name) and not self._directory.get_content(name).study_key:
            cases = [name]
        if not cases:
            return None
        case = next((case for case in cases if self._get_path(case) == job.path), cases[0])
        return CaseMatch(case, self._is_searched(case) or not self.has_input(case))

    def _match_path(self, job: Job, is_only_job: bool) -> CaseMatch | None:
        if job.name is not None:
            return None
        cases = [case for case in self._cases_by_path.get(job.path, ()) if self._is_unclaimed(case)]
        for case in cases:
            if not job.study_key and sorted(self._get_files(case)) == sorted(_list_files(job)):
                return CaseMatch(case, True)
        return CaseMatch(cases[0], False) if len(cases) == 1 and is_only_job else None

    def _is_unclaimed(self, case: str) -> bool:
        return get_case_key(case) not in self._claimed_keys

    def _is_available(self, case: str, fingerprint: str) -> bool:
        if self._overwrite:
            return True
        if self._tables.get_row(case) or self._directory.log.get_case_record(case):
            return False
        return not contains_other_results(self._directory.path / case, fingerprint)

    def _is_searched(self, case: str) -> bool:
        path = Path(self._get_path(case))
        return not self._input_roots.isdisjoint((path, *path.parents))

    def _list_cases_with(self, content: CaseContent) -> list[str]:
        groups = [self._cases_by_identifier.get(identifier, ()) for identifier in content.identifiers]
        return list(dict.fromkeys(itertools.chain(*groups)))

    def _get_path(self, case: str) -> str:
        return self._tables.get_source(case).get("path", "")

    def _get_files(self, case: str) -> list[str]:
        with suppress(ValueError, TypeError):
            files = json.loads(self._tables.get_source(case).get("files") or "[]")
            return list(files.values() if isinstance(files, dict) else files)
        return []


def _list_files(job: Job) -> list[str]:
    return list(job.files.values() if isinstance(job.files, dict) else job.files)


def _sanitize_name(name: str) -> str:
    """Return `name` as a directory name that is valid on every platform."""
    return re.sub(r'[\\/:*?"<>|\x00-\x1f\ud800-\udfff]', "_", name)[:MAX_NAME_LENGTH].strip(". ") or "image"


def _is_nested(path: str, other_path: str) -> bool:
    return bool(path) and (Path(path).is_relative_to(other_path) or Path(other_path).is_relative_to(path))
