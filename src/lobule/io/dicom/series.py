"""Grouping DICOM images into patients, studies and series."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lobule.core.mri import IMAGE_ROLES, MriReadOptions, MriStudy, Series
from lobule.io.dicom.acquisition import (
    TYPE_KEYWORDS,
    get_acquisition_time,
    get_b_value,
    get_component,
    get_protocol,
    get_reconstruction,
    get_scanner,
)
from lobule.io.dicom.files import create_pseudonym
from lobule.io.dicom.headers import Header, get_image_plane
from lobule.io.dicom.roles import SeriesExtent, assign_role, get_derived_type, is_adc, is_original
from lobule.io.dicom.stacks import POSITION_TOLERANCE_MM, Stack, build_stack
from lobule.io.mri.names import UNUSED_COMPONENTS, rank_reconstruction

# Of several components in one series, the earliest in this order is used.
COMPONENT_PREFERENCE = ("water", "", "in-phase", *UNUSED_COMPONENTS)
MIN_SPLIT_POSITIONS = 3  # This many single-position series with one number and protocol are one series.
MAX_STRAY_FRACTION = 0.2  # Up to this fraction of images in other orientations does not make a localizer.


def group_studies(headers: Sequence[Header], options: MriReadOptions) -> Iterator[MriStudy]:
    """Yield a study for each PatientID and StudyInstanceUID in `headers`, with series but no DCE phases."""
    headers_by_study = defaultdict(list)
    for header in headers:
        headers_by_study[header.get_text("PatientID"), header.get_text("StudyInstanceUID")].append(header)
    patient_counts = Counter(study_uid for _, study_uid in headers_by_study)
    patient_numbers: dict[str, int] = {}
    for (patient_id, study_uid), study_headers in sorted(headers_by_study.items()):
        trust_derived = any(header.has_pixels and is_original(header) for header in study_headers)
        groups = _group_series(study_headers)
        series = [_create_series(group, trust_derived, options) for group in groups]
        t1_headers = (
            header
            for item, group in zip(series, groups, strict=True)
            for header in group
            if item.role in ("t1", "dce") and header.has_pixels
        )
        reference = next(t1_headers, study_headers[0])
        yield MriStudy(
            name=create_study_name(study_uid, patient_id if patient_counts[study_uid] > 1 else ""),
            series=series,
            patient=patient_numbers.setdefault(patient_id, len(patient_numbers) + 1),
            location=str(study_headers[0].source.parent),
            sources=list(dict.fromkeys(header.source for header in study_headers)),
            is_mri=any(header.get_text("Modality").upper() == "MR" for header in study_headers),
            scanner=get_scanner(reference),
            body_part=reference.get_text("BodyPartExamined").upper(),
            patient_id=patient_id,
            study_uid=study_uid,
            date=reference.get_text("StudyDate"),
            time=reference.get_text("StudyTime").replace(":", "")[:6],
        )


def create_study_name(study_uid: str, patient_id: str) -> str:
    """Return the pseudonym of a study. `patient_id` is empty unless several patients share `study_uid`."""
    return create_pseudonym("study", study_uid + patient_id)


def _get_series_number(header: Header) -> int:
    return int(header.get_number("SeriesNumber") or 0)


def _group_series(headers: Sequence[Header]) -> list[list[Header]]:
    """Group by SeriesInstanceUID, and join a series that has one UID for each slice position (Canon)."""
    by_uid = defaultdict(list)
    for header in headers:
        by_uid[_get_series_number(header), header.get_text("SeriesInstanceUID")].append(header)
    groups = []
    single_positions: dict[Any, list[list[Header]]] = defaultdict(list)
    for (number, _), group in sorted(by_uid.items()):
        first = group[0]
        if first.get_text("Modality") == "MR" and _has_single_position(group):
            single_positions[number, first.get_text("SeriesDescription"), first.shape].append(group)
        else:
            groups.append(group)
    for fragments in single_positions.values():
        if len(fragments) >= MIN_SPLIT_POSITIONS:
            groups.append([header for fragment in fragments for header in fragment])
        else:
            groups += fragments
    return sorted(groups, key=lambda group: _get_series_number(group[0]))


def _has_single_position(headers: Sequence[Header]) -> bool:
    positions = {header.get_numbers("ImagePositionPatient") for header in headers}
    if any(len(position) != 3 for position in positions):
        return False
    return bool(np.ptp(list(positions), axis=0).max() <= POSITION_TOLERANCE_MM)


def _create_series(all_headers: list[Header], trust_derived: bool, options: MriReadOptions) -> Series:
    number = _get_series_number(all_headers[0])
    headers, truncated_count, notes = _select_intact_images(all_headers)
    headers = _select_main_images(headers, notes)
    headers, orientation_count, stray_count = _select_main_geometry(headers)
    first = headers[0]
    positions = {header.get_numbers("ImagePositionPatient") for header in headers} - {()}
    extent = SeriesExtent(len(headers), len(positions), orientation_count, set(map(get_b_value, headers)))
    role, reason = assign_role(first, extent, trust_derived)
    if number in options.roles and first.has_pixels:
        role, reason = options.roles[number], "set by --role"
    stack = Stack()
    if role in IMAGE_ROLES:
        if get_image_plane(first) is None or not all(first.shape):
            stack.problem = "its images have no position, orientation or pixel size"
        else:
            stack = build_stack(headers, number, role == "dwi", options.fill_gaps)
        if stray_count:
            notes.append(f"{stray_count} images of another size or orientation excluded")
        if truncated_count and (first.truncated or not options.fill_gaps):
            stack.problem = (
                f"{truncated_count} of its images are truncated; export it again, or use --fill-gaps"
            )
    return Series(
        number=number,
        description=first.get_text("SeriesDescription"),
        role=role,
        reason=reason,
        image_count=len(all_headers),
        volumes=stack.volumes,
        protocol=get_protocol(first),
        problem=stack.problem,
        notes=notes + stack.notes,
        has_fixed_role=number in options.roles,
        frame_of_reference=first.get_text("FrameOfReferenceUID"),
    )


def _select_intact_images(headers: list[Header]) -> tuple[list[Header], int, list[str]]:
    """Return the intact images without copies, the number of truncated ones that have no copy, and notes."""
    notes = []
    images = [header for header in headers if header.has_pixels] or headers
    if len(images) < len(headers):
        notes.append(f"{len(headers) - len(images)} objects without pixel data excluded")
    intact = [header for header in images if not header.truncated]
    intact_uids = {header.get_text("SOPInstanceUID") for header in intact}
    truncated_count = sum(
        header.truncated and header.get_text("SOPInstanceUID") not in intact_uids for header in images
    )
    if len(intact_uids) < len(intact) and "" not in intact_uids:
        # Some de-identifiers give many images one UID, so a copy must match in every attribute.
        unique = list({tuple(header.tags.items()): header for header in intact}.values())
        if len(unique) < len(intact):
            notes.append(f"{len(intact) - len(unique)} duplicate images excluded")
        intact = unique
    return intact or images, truncated_count, notes


def _group_by_type(headers: list[Header]) -> Iterable[list[Header]]:
    """Group images with equal `TYPE_KEYWORDS`, so that those are interpreted once for each group."""
    groups = defaultdict(list)
    for header in headers:
        groups[tuple(map(header.tags.get, TYPE_KEYWORDS))].append(header)
    return groups.values()


def _select_main_images(headers: list[Header], notes: list[str]) -> list[Header]:
    """Return the images of one component, reconstruction and echo, and add the exclusions to `notes`."""
    by_kind: dict[tuple[str, int], list[Header]] = defaultdict(list)
    for images in _group_by_type(headers):
        derived_type = get_derived_type(images[0]) or ("ADC" if is_adc(images[0]) else "")
        by_kind[derived_type, COMPONENT_PREFERENCE.index(get_component(images[0]))] += images
    (_, main), *others = sorted(by_kind.items())
    for (derived_type, rank), images in others:
        notes.append(f"{len(images)} {derived_type or COMPONENT_PREFERENCE[rank] or 'plain'} images excluded")

    selected = _select_reconstruction(main)
    if len(selected) < len(main):
        notes.append(f"{len(main) - len(selected)} images of another reconstruction excluded")

    # Echo times that differ only by rounding or by b-value are one echo.
    echo_times = [header.get_number("EchoTime") or 0 for header in selected]
    max_echo_time = 1.3 * min(filter(None, echo_times), default=0) + 0.1
    first_echo = [header for header, time in zip(selected, echo_times, strict=True) if time <= max_echo_time]
    if len(first_echo) < len(selected):
        notes.append(f"{len(selected) - len(first_echo)} images of later echoes excluded")
    return first_echo


def _select_reconstruction(headers: list[Header]) -> list[Header]:
    """Exclude each reconstruction that only repeats acquisitions of a preferred one."""

    def list_acquisitions(images: list[Header]) -> set[object]:
        keywords = ("TemporalPositionIdentifier", "TriggerTime", "AcquisitionNumber")
        return {(get_acquisition_time(image), *map(image.get_number, keywords)) for image in images}

    by_markers: dict[frozenset[str], list[Header]] = defaultdict(list)
    for images in _group_by_type(headers):
        by_markers[get_reconstruction(images[0])] += images
    if len(by_markers) == 1:
        return headers
    ranked = sorted(by_markers, key=lambda markers: (-len(by_markers[markers]), rank_reconstruction(markers)))
    selected: list[Header] = []
    for markers in ranked:
        if not list_acquisitions(by_markers[markers]) <= list_acquisitions(selected):
            selected += by_markers[markers]
    return selected


def _select_main_geometry(headers: list[Header]) -> tuple[list[Header], int, int]:
    """Return the images of the commonest geometry, and the orientation and stray counts."""
    by_geometry = defaultdict(list)
    for header in headers:
        orientation = header.get_numbers("ImageOrientationPatient")
        by_geometry[header.shape, orientation, header.get_numbers("PixelSpacing")].append(header)
    groups: list[list[Header]] = []
    for images in by_geometry.values():
        match = next((group for group in groups if _has_same_geometry(group[0], images[0])), None)
        if match is None:
            groups.append(images)
        else:
            match += images
    largest = max(groups, key=len)
    selected = [header for header in largest if get_image_plane(header) is not None] or largest
    orientations = {tuple(np.round(group[0].get_numbers("ImageOrientationPatient"), 1)) for group in groups}
    has_many_strays = len(headers) - len(largest) > MAX_STRAY_FRACTION * len(headers)
    return selected, len(orientations) if has_many_strays else 1, len(headers) - len(selected)


def _has_same_geometry(first: Header, second: Header) -> bool:
    first_plane, second_plane = get_image_plane(first), get_image_plane(second)
    if first_plane is None or second_plane is None or first.shape != second.shape:
        return False
    return np.allclose(first_plane[:2], second_plane[:2], atol=1e-3)
