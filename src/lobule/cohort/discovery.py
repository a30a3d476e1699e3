"""Creating the jobs of files, directories, zips and DICOMweb studies."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from math import prod
from pathlib import Path

from lobule.cohort.dicom_index import DicomIndex, SeriesFragment
from lobule.cohort.input_files import list_input_files
from lobule.cohort.jobs import (
    DerivedOnlyError,
    Job,
    create_dicom_job,
    create_failing_job,
    create_image_job,
    create_volume_job,
)
from lobule.core.errors import InputError, NotAnImageError
from lobule.core.mri import MriReadOptions, MriStudy
from lobule.io.discovery import ByFormat, Contents, add_non_dicom_files, require_series
from lobule.io.pacs.fetch import fetch_study
from lobule.io.pacs.server import PacsError
from lobule.io.sources import Source


def find_jobs(
    paths: Path | Sequence[Path],
    output_directory: Path | None,
    options: MriReadOptions,
    index: DicomIndex | None = None,
) -> list[Job]:
    """Return a job for each MRI study and each other file at or under `paths`.

    The files of one DICOM study form one job, even if they are spread over several of `paths`.

    Args:
        paths: Files, directories and zips.
        output_directory: The run's output directory, whose results are not inputs.
        options: The options for reading MRI.
        index: The DICOM index. Default: the one saved in `output_directory`.

    Raises:
        InputError: A path does not exist, or `options` names a series that no study has.
    """
    if index is None:
        with closing(DicomIndex(output_directory)) as index:
            return find_jobs(paths, output_directory, options, index)
    paths = [paths] if isinstance(paths, Path) else paths
    fragments_by_study: dict[str, list[SeriesFragment]] = defaultdict(list)
    scans = [_scan_input(path, output_directory, options, index, fragments_by_study) for path in paths]
    series_numbers = {fragment.series.number for _, fragments in scans for fragment in fragments}
    series_numbers |= {
        series.number for contents, _ in scans for study in contents.mri for series in study.series
    }
    if paths:
        require_series(options, series_numbers, paths[0])

    mri_studies = {
        key: fragments
        for key, fragments in fragments_by_study.items()
        if any(fragment.series.modality == "MR" for fragment in fragments)
    }
    name_counts = Counter(fragments[0].series.study_name for fragments in fragments_by_study.values())
    jobs: list[Job] = []
    for contents, fragments in scans:
        for fragment in fragments:
            if fragment.series.modality == "US" or fragment.series.study_key not in mri_studies:
                contents.images += fragment.files
        jobs += map(create_image_job, sorted(contents.images, key=str))
        jobs += map(create_failing_job, contents.excluded)
    for fragments in mri_studies.values():
        series = fragments[0].series
        name = series.study_name if name_counts[series.study_name] == 1 else series.qualified_study_name
        jobs.append(create_dicom_job(fragments, name, index.headers))
    for contents, _ in scans:
        jobs += [_create_study_job(study, contents.mri) for study in contents.mri]
    arguments = set(map(str, paths))
    return [replace(job, is_discovered=str(job.source) not in arguments) for job in jobs]


def _scan_input(
    path: Path,
    output_directory: Path | None,
    options: MriReadOptions,
    index: DicomIndex,
    fragments_by_study: dict[str, list[SeriesFragment]],
) -> tuple[Contents, list[SeriesFragment]]:
    """Return the non-DICOM contents and the DICOM fragments of `path`. Update `fragments_by_study`."""
    contents, fragments = Contents(), []
    sources_by_format: ByFormat = defaultdict(list)
    for entry in index.index_entries(list_input_files(path, output_directory)):
        if isinstance(entry, SeriesFragment):
            fragments.append(entry)
            fragments_by_study[entry.series.study_key].append(entry)
        elif isinstance(entry, InputError):
            contents.excluded.append(entry)
        else:
            source, file_format = entry
            sources_by_format[file_format].append(source)
    add_non_dicom_files(sources_by_format, contents, options)
    return contents, fragments


def _create_study_job(study: MriStudy, all_studies: Sequence[MriStudy]) -> Job:
    """Return the job of a study in NIfTI, NRRD or MHA files."""
    sizes = [prod(volume.grid.shape) for series in study.series for volume in series.volumes]
    job = create_volume_job(study.sources, study.name, max(sizes, default=0))
    if not study.only_computed:
        return job
    error: InputError = DerivedOnlyError.from_location(job.source)
    has_only_masks = all(series.role == "segmentation" for series in study.series)
    if has_only_masks or any(_is_derived_from(study, other) for other in all_studies):
        error = NotAnImageError("holds only masks or computed maps", job.source)
    return replace(create_failing_job(error), study_name=study.name, files=job.files)


def _is_derived_from(study: MriStudy, other: MriStudy) -> bool:
    """Return whether the derived `study` belongs to the acquired study `other`, by location and name."""
    directory, other_directory = study.sources[0].parent, other.sources[0].parent
    if other.only_computed or other_directory not in (directory, directory.parent):
        return False
    is_numbered = any(character.isdigit() for character in study.name)
    is_named_by_directory = other.name == other_directory.absolute().name
    return (
        is_named_by_directory
        or other.name in study.name
        or (directory == other_directory and not is_numbered)
    )


def fetch_jobs(url: str, stack: ExitStack, options: MriReadOptions) -> list[Job]:
    """Return the jobs of a study on a DICOMweb server. Its temporary copy exists until `stack` closes."""
    try:
        directory = stack.enter_context(fetch_study(url))
    except PacsError as error:
        return [replace(create_failing_job(error), source=Source(Path(url)), url=url)]
    return [
        replace(job, url=url if job.is_mri else f"{url}#{job.source.stem}", files=())
        for job in find_jobs(directory, None, options)
    ]
