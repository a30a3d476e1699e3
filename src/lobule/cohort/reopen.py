"""Creating the job of an existing case from its row in sources.csv."""

import json
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lobule.cohort.directory import CohortDirectory
from lobule.cohort.discovery import fetch_jobs, find_jobs
from lobule.cohort.input_files import parse_source
from lobule.cohort.jobs import Job, create_image_job, create_volume_job
from lobule.cohort.manifest_jobs import locate_channels
from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.mri import MriReadOptions, MriStudy
from lobule.io.discovery import complete_study
from lobule.io.pacs.fetch import is_url
from lobule.io.sources import Source


def reopen_job(directory: CohortDirectory, case: str, stack: ExitStack) -> Job:
    """Return a job that reads the input of `case` again. `stack` owns any temporary copy of it.

    Raises:
        InputError: The input is no longer at the path in sources.csv.
    """
    source_row, options = directory.tables.get_source(case), directory.get_options(case).read
    path_text = source_row.get("path", "")
    advice = f"analyze its input at the current path, to update {directory.path / 'sources.csv'}"
    if is_url(path_text):
        jobs = fetch_jobs(path_text.partition("#")[0], stack, options)
        jobs = [job for job in jobs if job.path == path_text or not job.inputs]
    elif not path_text or not parse_source(Path(path_text)).path.exists():
        raise InputError(f"the input of case '{case}' is missing; {advice}", path_text or None)
    elif directory.tables.get_row(case).get("modality") == "ultrasound":
        jobs = [create_image_job(parse_source(Path(path_text)))]
    else:
        with wrap_read_errors(directory.path / "sources.csv", "a list of files"):
            files = json.loads(source_row.get("files") or "[]")
        jobs = _find_study_jobs(Path(path_text), files, directory.path, options)
        if not files and not directory.get_content(case).volumes:
            jobs = _widen_to_study(jobs, case, source_row.get("sha256", ""), directory.path, options)
    if len(jobs) > 1:
        study_key = directory.get_content(case).study_key
        jobs = [job for job in jobs if job.study_name == case or (study_key and job.study_key == study_key)]
    if len(jobs) != 1:
        raise InputError(f"expected the study of case '{case}' here; {advice}", path_text)
    return replace(jobs[0], is_discovered=False, is_reopened=True)


def _find_study_jobs(
    location: Path, files: list[str] | dict[str, str], output_directory: Path, options: MriReadOptions
) -> list[Job]:
    if isinstance(files, dict):
        channels = {name: location / path for name, path in files.items()}
        inputs = [Source(path) for path in channels.values()]
        return [locate_channels(Job(inputs[0], partial(_read_channels, channels), inputs, True), channels)]
    paths = [location / name for name in files] or [location]
    sources = [parse_source(path) for path in paths]
    if all(source.suffix in (".nii", ".nii.gz", ".nrrd", ".mha") for source in sources):
        return [create_volume_job(sources, None)]
    outermost_paths = [path for path in paths if not any(parent in paths for parent in path.parents)]
    jobs = find_jobs(outermost_paths, output_directory, options)
    return [job for job in jobs if job.is_mri] or jobs


def _widen_to_study(
    jobs: list[Job], case: str, fingerprint: str, output_directory: Path, options: MriReadOptions
) -> list[Job]:
    """Search the parent directory of a partial DICOM study: version 0.1 stored its first series' path."""
    for job in jobs:
        if job.study_key and job.study_name == case:
            with suppress(InputError):
                study = job.read(options)
                if isinstance(study, MriStudy) and study.compute_fingerprint() == fingerprint:
                    return [job]
            return find_jobs(Path(job.path).parent, output_directory, options)
    return jobs


def _read_channels(channels: dict[str, Path], options: MriReadOptions) -> MriStudy:
    from lobule.io.mri.files import create_study_from_channels

    return complete_study(create_study_from_channels("study", channels), options)
