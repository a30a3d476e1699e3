"""Input discovery: the studies, single images and excluded files in a file, directory or zip."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from lobule.core.errors import InputError, NotAnImageError
from lobule.core.mri import MriReadOptions, MriStudy
from lobule.io.mri.sidecars import list_sidecars as list_sidecars
from lobule.io.sources import UNKNOWN_FORMAT, Format, Source, walk_sources

if TYPE_CHECKING:
    from lobule.io.mri.grouping import VolumeFile

ByFormat = defaultdict[Format | None, list[Source]]


@dataclass
class Contents:
    """What an input holds.

    Attributes:
        studies: MRI studies and DICOM studies of other modalities. They have series but no DCE phases;
            `complete_study` adds those, at the cost of reading pixels.
        images: Files that may be ultrasound.
        excluded: The reason for each file that is not used. A `NotAnImageError` is no failure.
    """

    studies: list[MriStudy] = field(default_factory=list)
    images: list[Source] = field(default_factory=list)
    excluded: list[InputError] = field(default_factory=list)

    @property
    def mri(self) -> list[MriStudy]:
        """The MRI studies."""
        return [study for study in self.studies if study.is_mri]

    @property
    def acquired_mri(self) -> list[MriStudy]:
        """The MRI studies without those of only masks and derived images, unless there are no others."""
        return [study for study in self.mri if not study.only_computed] or self.mri

    @property
    def failures(self) -> list[InputError]:
        """The errors of files that are damaged, as opposed to irrelevant."""
        return [error for error in self.excluded if not isinstance(error, NotAnImageError)]


def find_contents(
    path: Path, options: MriReadOptions | None = None, skip: Callable[[Path], bool] = lambda directory: False
) -> Contents:
    """Discover everything at or under `path`, from headers and names only.

    Args:
        path: A file, directory or zip.
        options: How to read MRI studies.
        skip: Returns whether to omit a subdirectory.

    Raises:
        InputError: `path` does not exist, or `options` names a series that no study has.
    """
    options = options or MriReadOptions()
    contents = Contents()
    by_format: ByFormat = defaultdict(list)
    for entry in walk_sources(path, skip):
        try:
            if isinstance(entry, InputError):
                raise entry
            by_format[entry.detect_format()].append(entry)
        except InputError as error:
            contents.excluded.append(error)
    if by_format["dicom"]:
        _add_dicom_files(by_format["dicom"], contents, options)
    add_non_dicom_files(by_format, contents, options)
    require_series(options, {series.number for study in contents.studies for series in study.series}, path)
    return contents


def add_non_dicom_files(by_format: ByFormat, contents: Contents, options: MriReadOptions) -> None:
    """Add every file in `by_format` except the DICOM ones to `contents`."""
    contents.images += by_format["raster"]
    sidecars = set()
    if volumes := by_format["nifti"] + by_format["itk"]:
        _add_volume_files(volumes, contents, options)
        sidecars = set(list_sidecars(volumes))
    contents.excluded += [
        NotAnImageError(UNKNOWN_FORMAT, source) for source in by_format[None] if source not in sidecars
    ]
    contents.images.sort(key=str)


def require_series(options: MriReadOptions, numbers: set[int], path: Path) -> None:
    """Raise `InputError` if `options` names a series that is not among the `numbers` found at `path`."""
    if absent := (set(options.roles) | set(options.b_values)) - numbers:
        raise InputError(f"has no series {min(absent)}; `lobule inspect` lists them", path)


def _add_dicom_files(sources: list[Source], contents: Contents, options: MriReadOptions) -> None:
    from lobule.io.dicom.headers import read_headers
    from lobule.io.dicom.series import group_studies

    headers = []
    for source in sources:
        try:
            headers += read_headers(source)
        except InputError as error:
            contents.excluded.append(error)
    contents.studies += group_studies(headers, options)
    mri_sources = {source for study in contents.mri for source in study.sources}
    contents.images += dict.fromkeys(
        header.source
        for header in headers
        if header.source not in mri_sources or header.get_text("Modality") == "US"
    )


def _add_volume_files(sources: list[Source], contents: Contents, options: MriReadOptions) -> None:
    from lobule.io.mri.files import create_study
    from lobule.io.mri.grouping import get_study_directory, group_files

    by_directory = defaultdict(list)
    for source in sources:
        by_directory[get_study_directory(source)].append(source)
    patient = max((study.patient for study in contents.studies), default=0)
    for directory_sources in by_directory.values():
        if files := list(_open_mri_files(directory_sources, contents)):
            for group in group_files(files):
                try:
                    study = create_study(group, options)
                except InputError as error:
                    contents.excluded.append(error)
                    continue
                patient += 1
                contents.studies.append(replace(study, patient=patient))


def _open_mri_files(sources: Sequence[Source], contents: Contents) -> Iterator["VolumeFile"]:
    """Yield the MRI files among the `sources` of one directory, and add the others to `contents`."""
    from lobule.io.mri.files import open_volume_file
    from lobule.io.mri.grouping import create_placeholder, is_mri_file

    files = []
    errors = {}
    for source in sources:
        try:
            files.append(open_volume_file(source))
        except InputError as error:
            errors[source] = error
    volumes = [file for file in files if file.layout.is_volume]
    for file in files:
        if is_mri_file(file, volumes):
            yield file
        else:
            contents.images.append(file.source)
    for source, failure in errors.items():
        if placeholder := create_placeholder(source, failure.cause, volumes):
            yield placeholder
        elif str(failure) not in map(str, contents.excluded[-1:]):  # One study.json can fail many files.
            contents.excluded.append(failure)


def complete_study(study: MriStudy, options: MriReadOptions | None = None) -> MriStudy:
    """Return `study` with its DCE phases ordered and checked, and with fat suppression detected.

    A DCE series that fails a check is reported in `dce_problem`, and raises nothing.

    Raises:
        InputError: A file cannot be read, or `options` do not fit the study.
    """
    from lobule.io.mri.completion import complete_series

    return complete_series(study, options or MriReadOptions())


def read_volume_study(sources: Sequence[Source], options: MriReadOptions) -> MriStudy:
    """Read the NIfTI, NRRD or MHA files `sources`, with their sidecars, as one complete study.

    Raises:
        InputError: A file cannot be read, or `options` do not fit the study.
    """
    from lobule.io.mri.files import create_study, open_volume_file
    from lobule.io.mri.grouping import FileGroup, group_files

    files = [open_volume_file(source) for source in sources]
    return complete_study(create_study(FileGroup(next(group_files(files)).name, files), options), options)


def read_mri(path: Path, options: MriReadOptions | None = None) -> MriStudy:
    """Read the one MRI study at `path`, complete.

    Raises:
        InputError: `path` holds no MRI study or several, or the study cannot be read.
    """
    contents = find_contents(path, options)
    if len(contents.acquired_mri) > 1:
        raise InputError(f"holds {len(contents.acquired_mri)} MRI studies, where one is expected", path)
    if not contents.mri:
        raise contents.failures[0] if contents.failures else InputError("holds no MRI study", path)
    return complete_study(contents.acquired_mri[0], options)
