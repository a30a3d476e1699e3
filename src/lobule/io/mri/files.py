"""Studies stored as NIfTI, NRRD or MHA: one file per phase or sequence, or one 4D file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.grid import Array
from lobule.core.mri import IMAGE_ROLES, MriReadOptions, MriStudy, Protocol, Role, Series, Volume
from lobule.core.provenance import Scanner
from lobule.io.mri.geometry import complete_geometry, is_same_slab
from lobule.io.mri.grouping import FileGroup, VolumeFile, find_numbered_phases, get_study_directory
from lobule.io.mri.names import (
    COMPONENT_POSTFIX_PATTERN,
    UNUSED_COMPONENTS,
    get_phase_sort_key,
    infer_component,
    infer_reconstruction,
    is_named_post_contrast,
    is_named_pre_contrast,
)
from lobule.io.mri.sidecars import (
    RESLICED_PATTERN,
    SIDECAR,
    read_b_values,
    read_bids_sidecar,
    read_study_sidecar,
)
from lobule.io.mri.timing import STATED_CLOCK
from lobule.io.sources import Source
from lobule.io.volumes import as_layers, read_layout, read_volume

if TYPE_CHECKING:
    from lobule.io.dicom.headers import Header

CHANNEL_ROLES: dict[str, Role] = {
    "pre": "dce",
    "early": "dce",
    "late": "dce",
    "t1": "t1",
    "image": "t1",
    "t2": "t2",
    "dwi": "dwi",
}
MIN_VOLUME_INTERVAL_S = 4  # A shorter time step in a NIfTI header is a repetition time or a default.
MAX_VOLUME_INTERVAL_S = 900
LATER_ECHO_PATTERN = re.compile(r"_e([2-9]|\d\d)$|_echo-0*[2-9]_")
BIDS_RUN_PATTERN = re.compile(r"_(ce|run)-\w")


def open_volume_file(source: Source) -> VolumeFile:
    """Read the header and the JSON sidecars of a NIfTI, NRRD or MHA file.

    Raises:
        InputError: One of them is damaged.
    """
    return VolumeFile(source, read_layout(source), read_study_sidecar(source), read_bids_sidecar(source))


def create_study(group: FileGroup, options: MriReadOptions) -> MriStudy:
    """Return the study that the files of `group` form, with series but no DCE phases.

    Raises:
        InputError: A .bval file is malformed.
    """
    files = sorted(group.files, key=_get_sort_key)
    stated_numbers = [file.header.get_number("SeriesNumber") if file.header else None for file in files]
    first_free_number = int(max(filter(None, stated_numbers), default=0)) + 1
    free_numbers = iter(range(first_free_number, first_free_number + len(files)))
    series = []
    for file, stated_number in zip(files, stated_numbers, strict=True):
        number = int(stated_number or next(free_numbers))
        role, reason, is_fixed = _assign_role(file, files)
        # The magnitude and the other components of one series share its number.
        if number in options.roles and (role != "other" or stated_numbers.count(number) < 2):
            role, reason, is_fixed = options.roles[number], "set by --role", True
        series.append(_create_series(file, number, role, reason, is_fixed, options))
    series = _mark_unusable_series(series)
    phases = [item for item in series if item.role == "dce"]
    if len(phases) == 1 and len(phases[0].volumes) == 1 and not phases[0].has_fixed_role:
        series = [replace(item, role="t1") if item is phases[0] else item for item in series]
    stated_pre_frames = next(
        (file.study_sidecar.get("pre_frames") for file in files if file.sidecar_entry), None
    )
    location = files[0].source if len(files) == 1 else get_study_directory(files[0].source)
    return _assemble_study(
        group.name, files, series, stated_pre_frames or _count_named_pre_frames(phases), str(location)
    )


def create_study_from_channels(name: str, paths: Mapping[str, Path]) -> MriStudy:
    """Return the study of a manifest's row, with series but no DCE phases.

    Args:
        name: The name of the study.
        paths: The file in each column. The keys that are in `CHANNEL_ROLES` give the roles.

    Raises:
        InputError: A file is not a readable volume.
    """
    files: list[VolumeFile] = []
    series: list[Series] = []
    for number, channel in enumerate((channel for channel in CHANNEL_ROLES if channel in paths), 1):
        source = Source(paths[channel])
        is_volume_format = source.detect_format() in ("nifti", "itk")
        if not is_volume_format or not (file := open_volume_file(source)).layout.is_volume:
            raise InputError(f"expected a volume as NIfTI, NRRD or MHA in the column '{channel}'", source)
        item = _create_series(file, number, CHANNEL_ROLES[channel], "its column", True, MriReadOptions())
        files.append(file)
        series.append(replace(item, description=channel))
    pre_frames = 1 if "pre" in paths and len(series[0].volumes) == 1 else None
    return _assemble_study(name, files, series, pre_frames, str(files[0].source))


def _assemble_study(
    name: str, files: Sequence[VolumeFile], series: Sequence[Series], pre_frames: int | None, location: str
) -> MriStudy:
    scanner, body_part = Scanner(), ""
    t1_files = [file for file, item in zip(files, series, strict=True) if item.role in ("dce", "t1")]
    if header := next((file.header for file in t1_files if file.header), None):
        from lobule.io.dicom.acquisition import get_scanner

        scanner, body_part = get_scanner(header), header.get_text("BodyPartExamined").upper()
    elif stored := next((file.study_sidecar for file in files if file.sidecar_entry), None):
        with wrap_read_errors(location, "Lobule's sidecar"):
            scanner, body_part = Scanner(**stored.get("scanner", {})), str(stored.get("body_part", ""))
    return MriStudy(
        name=name,
        series=series,
        pre_frames=pre_frames,
        warnings=list(dict.fromkeys(warning for file in files for warning in file.layout.warnings)),
        location=location,
        sources=[file.source for file in files],
        scanner=scanner,
        body_part=body_part,
    )


def _get_sort_key(file: VolumeFile) -> tuple[float, tuple[int, list[str]]]:
    """Order by series number where dcm2niix chose the name, and otherwise by the name."""
    number = 0.0
    if file.default_name:
        number = int(file.default_name["series"])
    elif file.header and file.named_role is None:
        number = file.header.get_number("SeriesNumber") or 0
    return number, get_phase_sort_key(file.source.stem)


def _assign_role(file: VolumeFile, files: Sequence[VolumeFile]) -> tuple[Role, str, bool]:
    """Return the role of `file` among its study's `files`, the evidence, and whether the role is fixed."""
    stem, count, named_role = file.source.stem, file.layout.count, file.named_role
    if file.sidecar_entry:
        return file.sidecar_entry["role"], SIDECAR, True
    if named_role in ("segmentation", "derived"):
        return named_role, "its name", False
    if (component := infer_component(stem, COMPONENT_POSTFIX_PATTERN)) in UNUSED_COMPONENTS:
        return "other", f"named as {component} images", False
    if LATER_ECHO_PATTERN.search(stem):
        return "other", "named as a later echo", False
    if RESLICED_PATTERN.search(stem):
        return "other", "resliced by dcm2niix", False
    if file.source.find_sibling(f"{stem}.bval"):
        return "dwi", "its .bval file", False
    if file.header and (file.header.get_number("EchoTime") or file.user_stem != stem):
        role, reason = _assign_header_role(file, file.header, files)
        return "dce" if role == "t1" and named_role == "dce" else role, reason, False
    if not file.layout.is_volume:
        return "derived", "a single slice or projection", False
    if named_role in (None, "t1", "t2") and file in find_numbered_phases(files):
        return "dce", "a numbered phase", False
    if named_role == "adc" and count > 1:
        return "derived", "diffusion images with an appended map", False
    if named_role not in (None, "t1"):
        return named_role, "its name", False
    if count > 1:
        return "dce", f"{count} volumes in one file", False
    # A name alone never makes a T1 a phase, unless dcm2niix chose it, or it is among contrast runs.
    may_be_phase = bool(file.default_name) or any(
        other.named_role in (None, "t1")
        and (is_named_post_contrast(other.source.stem) or BIDS_RUN_PATTERN.search(other.source.stem))
        for other in files
    )
    return "t1", "its name" if named_role else "a single volume; taken for T1", not may_be_phase


def _assign_header_role(file: VolumeFile, header: "Header", files: Sequence[VolumeFile]) -> tuple[Role, str]:
    from lobule.io.dicom.roles import SeriesExtent, assign_role, is_original

    if (header.get_number("EchoNumber") or 1) > 1 and "DIXON" not in header.get_words("ImageType"):
        return "other", "a later echo"
    # dcm2niix reorders the axes of a 3D series, but the slices remain the shortest axis.
    slice_count = min(file.layout.grid.shape)
    extent = SeriesExtent(slice_count * file.layout.count, slice_count)
    trust_derived = any(other.header and is_original(other.header) for other in files)
    role, reason = assign_role(_remove_volume_interval(header, file), extent, trust_derived)
    if role in IMAGE_ROLES and not file.layout.is_volume:
        return "derived", "a single slice or projection"
    return role, reason


def _remove_volume_interval(header: "Header", file: VolumeFile) -> "Header":
    """Return `header` without its TR if that is the time between the volumes of a short-TE 4D file."""
    is_interval = (header.get_number("RepetitionTime") or 0) >= 1000 * MIN_VOLUME_INTERVAL_S
    if is_interval and file.layout.count > 1 and (header.get_number("EchoTime") or 0) < 10:
        return replace(header, tags=header.tags | {"RepetitionTime": ()})
    return header


def _create_series(
    file: VolumeFile, number: int, role: Role, reason: str, is_fixed: bool, options: MriReadOptions
) -> Series:
    stem = file.source.stem
    layout = complete_geometry(file.layout, options)
    protocol = Protocol(
        water_only=infer_component(stem, COMPONENT_POSTFIX_PATTERN) == "water",
        reconstruction=infer_reconstruction(stem),
    )
    if file.header:
        from lobule.io.dicom.acquisition import get_protocol

        protocol = get_protocol(_remove_volume_interval(file.header, file))
    if "fat_suppressed" in file.sidecar_entry:
        protocol = replace(protocol, fat_suppressed=file.sidecar_entry["fat_suppressed"])
    return Series(
        number=number,
        description=stem,
        role=role,
        reason=reason,
        image_count=layout.count * layout.grid.shape[0],
        volumes=_create_volumes(replace(file, layout=layout), number, role),
        protocol=protocol,
        problem=layout.problem,
        has_fixed_role=is_fixed,
        post_contrast=file.sidecar_entry.get("post_contrast") is True,
    )


def _create_volumes(file: VolumeFile, number: int, role: Role) -> list[Volume]:
    scale = _get_display_scale(file.header) if file.header and role == "adc" else 1

    @cache
    def read_values() -> Array:
        values = as_layers(read_volume(file.source)[0])
        if values.dtype.kind == "f":
            values = np.nan_to_num(values, posinf=0, neginf=0).astype(np.float32)
        return values if scale == 1 else values * np.float32(scale)

    duration = file.study_sidecar.get("phase_duration_s")
    acquisition = None
    if file.header:
        duration = duration or file.header.get_number("AcquisitionDuration")
        acquisition = file.header.get_number("AcquisitionNumber")

    def create_volume(index: int, clocks: dict[str, float], b_value: float | None) -> Volume:
        return Volume(
            grid=file.layout.grid,
            read=lambda slices: read_values()[index][list(slices)],
            series=number,
            clocks=clocks,
            duration=duration,
            acquisition=None if acquisition is None else int(acquisition),
            b_value=b_value,
        )

    return list(map(create_volume, range(file.layout.count), _list_clocks(file), _list_b_values(file, role)))


def _get_display_scale(header: "Header") -> float:
    """Return the factor that undoes dcm2niix's Philips scaling, which is wrong for an ADC map."""
    if header.get_number("UsePhilipsFloatNotDisplayScaling") != 1:
        return 1
    return (header.get_number("PhilipsRescaleSlope") or 1) * (header.get_number("PhilipsScaleSlope") or 1)


def _list_clocks(file: VolumeFile) -> list[dict[str, float]]:
    """Return the clocks of each volume in `file`."""
    count = file.layout.count
    if file.sidecar_entry.get("time_s") is not None:
        return [{STATED_CLOCK: file.sidecar_entry["time_s"]}] * count
    start_clocks: dict[str, float] = {}
    offsets: Sequence[float] = ()
    if file.header:
        from lobule.io.dicom.acquisition import get_clocks

        start_clocks = get_clocks([file.header], use_content_time=False)
        offsets = file.header.get_numbers("VolumeTiming") or file.header.get_numbers("FrameTimesStart")
    interval = file.layout.interval_s or 0
    if len(offsets) != count:
        step = interval if MIN_VOLUME_INTERVAL_S <= interval <= MAX_VOLUME_INTERVAL_S else 0
        offsets = [index * step for index in range(count)]
    if not start_clocks and any(offsets):
        start_clocks = {"volume interval": 0}
    return [{clock: start + offset for clock, start in start_clocks.items()} for offset in offsets]


def _list_b_values(file: VolumeFile, role: Role) -> Sequence[float | None]:
    count = file.layout.count
    if (b_values := read_b_values(file.source, count)) is not None:
        return b_values
    match = re.search(r"(?i)(?<![a-z])b_?(\d+)", file.source.stem)
    if role == "dwi" and count == 1 and match:
        return [float(match[1])]
    return [file.sidecar_entry.get("b_value")] * count


def _mark_unusable_series(series: Sequence[Series]) -> list[Series]:
    """Give a problem to the series that dcm2niix's file names show to be unreliable."""
    t1_series = [item for item in series if item.role in ("t1", "dce")]
    for first, second in combinations(t1_series, 2):
        is_name_clash = first.number == second.number and second.description[:-1] == first.description
        if is_name_clash and not is_same_slab(first.volumes[0].grid, second.volumes[0].grid):
            problem = (
                f"two files have series number {first.number} but differ in geometry, so the directory holds "
                "several studies that the names do not distinguish; convert each study into its own directory"
            )
            return [replace(item, problem=problem) for item in series]
    stems = [item.description for item in series]
    resliced_stems = {RESLICED_PATTERN.sub("", stem) for stem in stems if RESLICED_PATTERN.search(stem)}
    problem = "dcm2niix found its slices unevenly spaced, so some may be missing; export it again"
    return [
        replace(item, problem=problem)
        if item.description in resliced_stems and item.role in IMAGE_ROLES
        else item
        for item in series
    ]


def _count_named_pre_frames(phases: Sequence[Series]) -> int | None:
    """Return the number of volumes that are named as pre-contrast, unless that is none or all of them."""
    count = sum(len(series.volumes) for series in phases if is_named_pre_contrast(series.description))
    return count if 0 < count < sum(len(series.volumes) for series in phases) else None
