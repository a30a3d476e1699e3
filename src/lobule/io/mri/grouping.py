"""Which NIfTI, NRRD and MHA files form one study. Files join only on evidence from names and headers."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lobule.core.mri import Role
from lobule.io.mri.geometry import is_same_slab
from lobule.io.mri.names import (
    IDENTITY_PATTERN,
    RECONSTRUCTION_PATTERN,
    find_sequence_start,
    infer_role,
    mask_identity,
    split_words,
    strip_sequence_words,
)
from lobule.io.sources import Source
from lobule.io.volumes import MIN_MRI_PIXEL_MM, Layout

if TYPE_CHECKING:
    from lobule.io.dicom.headers import Header

SEPARATORS = " ._-"
BIDS_PREFIX_PATTERN = re.compile(r"sub-[A-Za-z0-9]+(_ses-[A-Za-z0-9]+)?(?=_)")
BIDS_DIRECTORIES = ("anat", "dwi", "perf", "dce", "func")
# Suffixes that number either phases or patients: nnU-Net's _0001, and P1, t1, vol1 and the like.
NUMBERED_PATTERN = re.compile(
    r"(?P<base>.*?)(?:_(?P<channel>00\d\d)|(?:^|[-_. ])(?P<marker>p|t|tp|c|vol|volume|frame|time)[-_]?"
    r"(?P<number>\d\d?))",
    re.IGNORECASE,
)
# dcm2niix appends these to the name that it was asked for, and then a letter if that name is taken.
POSTFIXES = (
    r"(?:_(?:[eirt]\d+|c[A-Z]\w*?|ph|real|imaginary|fat|water|inphase|outphase|Eq_\d+|ADC|MoCo))*[a-z]?"
)
# dcm2niix's default name is DIRECTORY_PROTOCOL_TIMESTAMP_SERIES. The timestamp is 0 if the study has none.
DEFAULT_NAME_PATTERN = re.compile(rf"(?P<head>.*)_(?P<timestamp>\d{{14}}|0)_(?P<series>\d+){POSTFIXES}")
MIN_MRI_FIELD_OF_VIEW_MM = 100


class StudyKey(NamedTuple):
    """The part of a file name before any word on its sequence, and the patient or visit labels after it."""

    prefix: str
    labels: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class VolumeFile:
    """A file with its header, Lobule's sidecar for its directory, and its own dcm2niix or BIDS sidecar."""

    source: Source
    layout: Layout
    study_sidecar: dict[str, Any] = field(default_factory=dict)
    header: "Header | None" = None

    @property
    def sidecar_entry(self) -> dict[str, Any]:
        """Its entry in study.json; empty if it has none."""
        return self.study_sidecar.get("files", {}).get(self.source.name, {})

    @cached_property
    def default_name(self) -> re.Match[str] | None:
        """The match of `DEFAULT_NAME_PATTERN`, if dcm2niix named the file."""
        match = DEFAULT_NAME_PATTERN.fullmatch(self.source.stem)
        if match and match["timestamp"] == "0":
            # Too common a pattern to count without confirmation.
            return match if self.header and self.header.get_text("SeriesNumber") == match["series"] else None
        return match

    @cached_property
    def user_stem(self) -> str:
        """The stem without the protocol name, series number and postfixes that dcm2niix put into it."""
        stem = self.default_name["head"] if self.default_name else self.source.stem
        if self.header is None:
            return stem
        descriptions = {self.header.get_text(key) for key in ("ProtocolName", "SeriesDescription")}
        for description in sorted(descriptions, key=len, reverse=True):
            # dcm2niix replaces characters that file systems forbid.
            words = "[^A-Za-z0-9]*".join(re.findall("[A-Za-z0-9]+", description))
            if words and (match := re.fullmatch(rf"(|.*[^A-Za-z0-9]){words}([^A-Za-z0-9].*|)", stem)):
                stem = f"{match[1].rstrip(SEPARATORS + '(+')}_{match[2].lstrip(SEPARATORS + ')')}"
                break
        number = self.header.get_text("SeriesNumber")
        if number.isdigit() and not self.default_name:
            digits = number if stem == self.source.stem else f"0*{number}"
            stem = re.sub(rf"(^|_){digits}{POSTFIXES}_?$|^_?{digits}_", "", stem, count=1)
        return stem.strip(SEPARATORS)

    @cached_property
    def named_role(self) -> Role | None:
        """The role that the user's part of the name suggests."""
        if self.header and self.user_stem != self.source.stem:
            # dcm2niix converts DICOM SEG too, and omits its modality.
            is_mask = infer_role(self.header.get_text("SeriesDescription")) == "segmentation"
            if is_mask and not self.header.get_number("EchoTime"):
                return "segmentation"
            if self.default_name:
                return None
        return infer_role(mask_identity(self.user_stem))

    @property
    def is_dynamic(self) -> bool:
        """Whether its name, or else its volume count, suggests DCE."""
        return self.named_role == "dce" or (self.named_role in (None, "t1") and self.layout.count > 1)


class FileGroup(NamedTuple):
    """The files of one study, with the study's name."""

    name: str
    files: list[VolumeFile]


def _group_by(files: Iterable[VolumeFile], get_key: Callable[[VolumeFile], Hashable]) -> dict[Any, Any]:
    groups = defaultdict(list)
    for file in files:
        groups[get_key(file)].append(file)
    return groups


def get_study_directory(source: Source) -> Path:
    """Return the directory of `source`, or the one above a BIDS data type directory such as anat."""
    is_bids = source.parent.name in BIDS_DIRECTORIES and BIDS_PREFIX_PATTERN.match(source.stem)
    return source.parent.parent if is_bids else source.parent


def is_mri_file(file: VolumeFile, neighbors: Sequence[VolumeFile]) -> bool:
    """Return whether `file` is MRI and not ultrasound. `neighbors` are the files in its directory."""
    if file.header is not None:
        return file.header.get_text("Modality") != "US"
    if file.layout.is_volume or file.study_sidecar:
        return True
    grid = file.layout.plane_grid
    if grid.shape[0] > 1 or max(grid.spacing[1:]) < MIN_MRI_PIXEL_MM:
        return False
    # A projection or single slice: it has a position in the patient, or belongs to a volume beside it.
    field_of_view_mm = np.multiply(grid.shape, grid.spacing)[1:].max()
    if field_of_view_mm >= MIN_MRI_FIELD_OF_VIEW_MM and grid.affine[:3, 3].any():
        return True
    is_map = file.named_role in ("derived", "localizer", "segmentation")
    return "mip" in split_words(file.source.stem) or any(
        other.layout.is_volume and (is_map or set(grid.shape[1:]) <= set(other.layout.grid.shape))
        for other in neighbors
    )


def find_numbered_phases(files: Sequence[VolumeFile]) -> dict[VolumeFile, str]:
    """Return the files whose numeric suffixes count phases and not patients, each with its stem's base.

    The evidence is a shared geometry, with a number 0 or with exactly equal grids.
    """
    sequences: dict[tuple[str, str], dict[VolumeFile, int]] = defaultdict(dict)
    for file in files:
        match = NUMBERED_PATTERN.fullmatch(file.source.stem)
        if match and file.layout.count == 1 and not file.default_name:
            marker = (match["marker"] or "").lower()
            sequences[match["base"], marker][file] = int(match["channel"] or match["number"])
    phases: dict[VolumeFile, str] = {}
    for (base, marker), numbers in sequences.items():
        first, *others = (file.layout.grid for file in numbers)
        if 0 in numbers.values():
            is_sequence = any(is_same_slab(first, grid) for grid in others) or not (others or marker)
        else:
            is_sequence = bool(others) and marker != "t" and all(first.matches(grid) for grid in others)
        if is_sequence:
            phases |= dict.fromkeys(numbers, base)
    return phases


def parse_study_key(stem: str) -> StudyKey:
    """Return what `stem` says about the patient and visit."""
    if bids := BIDS_PREFIX_PATTERN.match(stem):
        end = bids.end() if "_ses-" in bids[0] or "-" in stem[bids.end() :] else find_sequence_start(stem)
    else:
        end = find_sequence_start(stem)
    labels = tuple(match[0] for match in IDENTITY_PATTERN.finditer(stem) if match.start() >= end)
    return StudyKey(stem[:end].strip(SEPARATORS), labels)


def _get_study_key(file: VolumeFile, numbered_phases: dict[VolumeFile, str]) -> StudyKey:
    if file.sidecar_entry:
        return StudyKey("")
    if file.default_name:
        timestamp = file.default_name["timestamp"]
        prefix = file.user_stem if file.header else parse_study_key(file.user_stem).prefix
        return StudyKey(prefix, () if timestamp == "0" else (timestamp,))
    stem = numbered_phases.get(file, file.user_stem)
    # P0_ND belongs with P0.
    return parse_study_key(RECONSTRUCTION_PATTERN.sub("", stem))


def group_files(files: Sequence[VolumeFile]) -> Iterator[FileGroup]:
    """Yield the studies among `files`, which are the MRI files of one directory."""
    numbered_phases = find_numbered_phases(files)
    keys = {file: _get_study_key(file, numbered_phases) for file in files}
    # Leading numbers, as in 01_pre and 02_post, count series and not patients.
    suffixes = {re.sub(r"^\d+", "", file.source.stem) for file in files}
    has_leading_numbers = all(key.prefix.isdigit() and not key.labels for key in keys.values())
    if has_leading_numbers and len(suffixes) == len(set(keys.values())) == len(files) > 1:
        keys = dict.fromkeys(files, StudyKey(""))
    # Without a sidecar, part of the protocol name can remain in the prefix of a dcm2niix name.
    for file in files:
        if file.default_name and not file.header:
            prefix, labels = keys[file]
            shorter = (
                key for key in keys.values() if key.labels == labels and prefix.startswith(f"{key[0]}_")
            )
            keys[file] = min(shorter, default=keys[file])

    def get_identity(file: VolumeFile) -> Hashable:
        """Return the identifiers that `dcm2niix -ba n` keeps, or else the name's key."""
        study_uid = file.header and file.header.get_text("StudyInstanceUID")
        return (file.header.get_text("PatientID"), study_uid) if file.header and study_uid else keys[file]

    groups = list(_group_by(files, get_identity).values())
    prefix_counts = Counter(keys[members[0]].prefix for members in groups)
    directory_name = get_study_directory(files[0].source).absolute().name
    for members in groups:
        prefix, labels = keys[members[0]]
        if members[0].default_name and prefix_counts[prefix] == 1:
            labels = ()  # A timestamp enters the name only where it is needed.
        name = "_".join(filter(None, (prefix, *labels)))
        for group in _split_patients(FileGroup(name, members)):
            is_single = len(group.files) == 1
            yield FileGroup(
                group.files[0].source.stem if is_single else group.name or directory_name, group.files
            )


def _split_patients(group: FileGroup) -> list[FileGroup]:
    """Split a group that holds several complete DCE series, such as dce_001 and dce_002."""
    dynamic = [
        file
        for file in group.files
        if file.is_dynamic and not file.sidecar_entry and file.user_stem == file.source.stem
    ]
    if len(dynamic) < 2:
        return [group]
    return _split_by_name(group, dynamic) or _split_by_geometry(group, dynamic) or [group]


def _count_complete_series(partitions: Iterable[Sequence[VolumeFile]]) -> int:
    return sum(sum(file.layout.count for file in files) > 1 for files in partitions)


def _split_by_name(group: FileGroup, dynamic: Sequence[VolumeFile]) -> list[FileGroup]:
    """Split by the words that describe neither sequence nor phase, if two files differ only in those."""
    is_4d = all(file.layout.count > 1 for file in dynamic)

    def list_free_words(file: VolumeFile) -> list[str]:
        # A short number in the name of a 3D file counts phases.
        words = split_words(strip_sequence_words(file.source.stem))
        return [word for word in words if is_4d or not word.isdigit() or len(word) > 2]

    shared_words = set.intersection(*(set(list_free_words(file)) for file in dynamic))

    def get_label(file: VolumeFile) -> tuple[str, ...]:
        words = list_free_words(file)
        # dce_1_1 and dce_1_2 differ in the second 1, so a shared word is removed only once.
        for word in shared_words.intersection(words):
            words.remove(word)
        return tuple(words)

    partitions = _group_by(dynamic, get_label)
    phase_names = {
        tuple(word for word in split_words(file.source.stem) if word not in get_label(file))
        for file in dynamic
    }
    if _count_complete_series(partitions.values()) < 2 or len(phase_names) == len(dynamic):
        return []

    def find_label(file: VolumeFile) -> tuple[str, ...] | None:
        if file in dynamic:
            return get_label(file)
        words = set(split_words(strip_sequence_words(file.source.stem)))
        return max((label for label in partitions if words.issuperset(label)), key=len, default=None)

    return [
        FileGroup("_".join(filter(None, (group.name, *(label or ())))), files)
        for label, files in _group_by(group.files, find_label).items()
    ]


def _split_by_geometry(group: FileGroup, dynamic: Sequence[VolumeFile]) -> list[FileGroup]:
    """Split DCE files by slab. Any other file joins the series whose slab it shares."""

    def find_anchor(file: VolumeFile) -> VolumeFile | None:
        return next((other for other in dynamic if is_same_slab(file.layout.grid, other.layout.grid)), None)

    if _count_complete_series(_group_by(dynamic, find_anchor).values()) < 2:
        return []
    return [
        FileGroup(anchor.source.stem if anchor else group.name, files)
        for anchor, files in _group_by(group.files, find_anchor).items()
    ]


def create_placeholder(source: Source, cause: str, neighbors: Sequence[VolumeFile]) -> VolumeFile | None:
    """Return a stand-in for an unreadable file that may be a DCE phase of a study among `neighbors`.

    Without it, the next phase would silently take the missing one's index.
    """

    def get_base(stem: str) -> str:
        if match := DEFAULT_NAME_PATTERN.fullmatch(stem):
            return match["head"] + match["timestamp"]
        match = NUMBERED_PATTERN.fullmatch(stem)
        return str(parse_study_key(match["base"] if match else stem))

    stem = source.stem
    is_numbered = NUMBERED_PATTERN.fullmatch(stem) or DEFAULT_NAME_PATTERN.fullmatch(stem)
    role = infer_role(mask_identity(stem))
    if role == "dce" or (is_numbered and not re.search("(?i)t[12]$", stem) and role in (None, "t1")):
        for neighbor in neighbors:
            if get_base(neighbor.source.stem) == get_base(stem):
                layout = Layout(neighbor.layout.grid, 1, problem=cause)
                return VolumeFile(source, layout, header=_copy_header(neighbor, source))
    return None


def _copy_header(neighbor: VolumeFile, source: Source) -> "Header | None":
    """Return the sidecar of `neighbor`, with the series number that dcm2niix gave `source`."""
    match = DEFAULT_NAME_PATTERN.fullmatch(source.stem)
    if neighbor.header is None or match is None:
        return None
    return replace(neighbor.header, tags=neighbor.header.tags | {"SeriesNumber": (match["series"],)})
