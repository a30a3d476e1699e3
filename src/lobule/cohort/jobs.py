"""A job: one input of a cohort, in a form that can be sent to another process."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from lobule.analysis.analyze import Study
from lobule.cohort.checksums import hash_file_states, hash_value
from lobule.cohort.dicom_index import FileList, HeaderCache, SeriesFragment
from lobule.cohort.edits import CorrectionRequest
from lobule.core.errors import InputError
from lobule.core.mri import MriReadOptions, MriStudy
from lobule.io.discovery import complete_study, list_sidecars, read_volume_study
from lobule.io.read import read_ultrasound
from lobule.io.sources import SUFFIXES, Source

UNREAD_PREFIX = "unread-"
MAX_LISTED_DIRECTORIES = 64  # Bounds the length of the `files` cell in sources.csv.


class DerivedOnlyError(InputError):
    """A study has no acquired series."""

    @classmethod
    def from_location(cls, location: object) -> "DerivedOnlyError":
        cause = "has only derived series, such as subtractions or masks; export the acquired series too"
        return cls(cause, location)


@dataclass(frozen=True)
class Job:
    """One ultrasound file, MRI study or unreadable input.

    Attributes:
        source: The file, or the innermost directory or zip that holds all of the study.
        read: Reads the study with the given options. It is picklable.
        inputs: The files and directories that `read` depends on; empty if it is known to fail.
        is_mri: Whether the study is MRI.
        name: The case name from a manifest.
        spacing_mm: The pixel size from a manifest.
        columns: The manifest's other cells.
        request: The corrections to apply.
        is_discovered: Whether it was found in a directory or zip, and not named by the user.
        is_reopened: Whether it was created from a row of sources.csv.
        study_name: The name of a discovered MRI study.
        study_key: `SeriesInfo.study_key` of a DICOM MRI study.
        files: The paths of an MRI study relative to `source`: a list, or a manifest's paths by column.
        url: The DICOMweb URL of which `source` is a temporary copy.
        voxel_count: The size of the largest volume, if it is known before reading.
        state_checksum: The checksum of the files' sizes and times, if the DICOM index has it.
        error: The error that `read` raises, if it is known to fail.
    """

    source: Source
    read: Callable[[MriReadOptions], Study]
    inputs: Sequence[Source] = ()
    is_mri: bool = False
    name: str | None = None
    spacing_mm: float | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    request: CorrectionRequest | None = None
    is_discovered: bool = False
    is_reopened: bool = False
    study_name: str | None = None
    study_key: str = ""
    files: Sequence[str] | Mapping[str, str] = ()
    url: str | None = None
    voxel_count: int | None = None
    state_checksum: str = ""
    error: InputError | None = None

    @cached_property
    def path(self) -> str:
        """The absolute path or URL, as in sources.csv."""
        return self.url or str(replace(self.source, path=self.source.path.resolve()))

    @cached_property
    def key(self) -> str:
        """An identifier that is stable between runs and does not reveal the path."""
        return hash_value((self.path, self.name, self.study_name))

    @property
    def default_name(self) -> str:
        """The case name if reading fails. The stem of a DICOM file or zip may be a patient's name."""
        if name := self.name or self.study_name:
            return name
        if SUFFIXES.get(self.source.suffix, "dicom") != "dicom":
            return self.source.stem
        return UNREAD_PREFIX + hashlib.sha256(self.path.encode(errors="replace")).hexdigest()[:10]

    def compute_state_checksum(self) -> str:
        """Return a checksum of the input files' sizes and times."""
        return self.state_checksum or hash_file_states(list(self.inputs))


def create_failing_job(error: InputError) -> Job:
    """Return a job for the input `error.source` that raises `error`."""
    return Job(Source(Path(error.source or "")), partial(_raise_error, error), error=error)


def create_image_job(source: Source) -> Job:
    """Return the job of an ultrasound file."""
    return Job(source, partial(_read_image, source), [source])


def create_volume_job(sources: Sequence[Source], name: str | None, voxel_count: int | None = None) -> Job:
    """Return the job of an MRI study in NIfTI, NRRD or MHA files."""
    paths = [Path(str(source)) for source in sources]
    location = find_common_path(paths)
    return Job(
        Source(location),
        partial(_read_volumes, sources, name),
        [*sources, *list_sidecars(list(sources))],
        is_mri=True,
        study_name=name,
        files=[get_relative_path(path, location) for path in paths] if len(paths) > 1 else (),
        voxel_count=voxel_count,
    )


def create_dicom_job(fragments: Sequence[SeriesFragment], name: str, header_cache: HeaderCache) -> Job:
    """Return the job of the DICOM MRI study that consists of `fragments`."""
    voxel_counts = Counter[str]()
    for fragment in fragments:
        voxel_counts[fragment.series.series_key] += fragment.voxel_count
    file_lists = [fragment.files for fragment in fragments]
    first_sources = [next(iter(file_list)) for file_list in file_lists]
    headers = {}
    if first_sources[0] in header_cache:
        headers = {source: header_cache[source] for source in chain(*file_lists) if source in header_cache}
    directories = list(dict.fromkeys(source.parent for source in first_sources))
    location = find_common_path(directories)
    is_listed = 1 < len(directories) <= MAX_LISTED_DIRECTORIES
    return Job(
        Source(location),
        partial(_read_dicom, file_lists, headers, name),
        [Source(location)],
        is_mri=True,
        study_name=name,
        study_key=fragments[0].series.study_key,
        files=[get_relative_path(directory, location) for directory in directories] if is_listed else (),
        voxel_count=max(voxel_counts.values()),
        state_checksum=hash_value(sum(fragment.state_sum for fragment in fragments)),
    )


def find_common_path(paths: Sequence[Path]) -> Path:
    """Return the longest path that all `paths` begin with; on several Windows drives, the first path."""
    if len({path.anchor for path in paths}) > 1 or any(".." in path.parts for path in paths):
        paths = [_normalize_path(path) for path in paths]
    return Path(os.path.commonpath([path for path in paths if path.anchor == paths[0].anchor]))


def get_relative_path(path: Path, location: Path) -> str:
    """Return `path` relative to `location`, or absolute if it lies elsewhere."""
    path, location = _normalize_path(path), _normalize_path(location)
    return (path.relative_to(location) if path.is_relative_to(location) else path).as_posix()


def _normalize_path(path: Path) -> Path:
    # `resolve` would follow a symbolic link, and lose the file name that gives the file's role.
    return Path(os.path.normpath(path.absolute()))


def _raise_error(error: InputError, options: MriReadOptions) -> Study:
    raise error


def _read_image(source: Source, options: MriReadOptions) -> Study:
    return read_ultrasound(source)


def _read_volumes(sources: Sequence[Source], name: str | None, options: MriReadOptions) -> MriStudy:
    study = read_volume_study(list(sources), options)
    return replace(study, name=name or study.name)


def _read_dicom(
    file_lists: Sequence[FileList], cache: HeaderCache, name: str, options: MriReadOptions
) -> MriStudy:
    from lobule.io.dicom.headers import read_headers
    from lobule.io.dicom.series import group_studies

    headers = [
        header for source in chain(*file_lists) for header in cache.get(source) or read_headers(source)
    ]
    study, *other_studies = group_studies(headers, options)
    if other_studies:
        raise InputError("the study's files changed during the run; run the command again", study.location)
    if study.only_computed:
        raise DerivedOnlyError.from_location(study.location)
    return complete_study(replace(study, name=name), options)
