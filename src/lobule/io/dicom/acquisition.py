"""When and how an MR image was acquired, from whichever attributes its vendor fills."""

import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache

from lobule.core.mri import Protocol
from lobule.core.provenance import Scanner
from lobule.io.dicom.headers import Header
from lobule.io.mri.names import RECONSTRUCTION_MARKERS, infer_component, infer_reconstruction
from lobule.io.mri.timing import (
    ACQUISITION_CLOCK,
    CONTENT_CLOCK,
    SECONDS_PER_DAY,
    SERIES_CLOCK,
    unwrap_midnight,
)

FAT_SUPPRESSION_OPTIONS = frozenset(
    ("FS", "SFS", "WE", "FSA_GEMS", "FSI_GEMS", "FSL_GEMS", "FSP_GEMS", "FSS_GEMS", "SPAIR", "SPIR")
)
DIXON_COMPONENTS = {
    **dict.fromkeys(("WATER", "W"), "water"),
    **dict.fromkeys(("FAT", "F"), "fat"),
    **dict.fromkeys(("IN_PHASE", "INPHASE", "IP"), "in-phase"),
    **dict.fromkeys(("OUT_PHASE", "OPP_PHASE", "OUT_OF_PHASE", "OUTPHASE", "OP"), "opposed-phase"),
}
COMPLEX_COMPONENTS = {
    **dict.fromkeys(("P", "PHASE", "PHASE MAP", "PHASE_MAP", "P_FFE", "P_SE", "P_IR"), "phase"),
    **dict.fromkeys(("R", "REAL", "R_FFE", "R_SE", "R_IR"), "real"),
    **dict.fromkeys(("I", "IMAGINARY", "I_FFE", "I_SE", "I_IR"), "imaginary"),
}
GE_COMPLEX_COMPONENTS = {"1": "phase", "2": "real", "3": "imaginary"}  # "0" is magnitude.
# Every attribute that `get_image_type`, `get_component` and `get_reconstruction` read.
TYPE_KEYWORDS = (
    *("ImageType", "SiemensImageType", "PhilipsImageType", "ComplexImageComponent", "GeComplexComponent"),
    *("ScanOptions", "SeriesDescription"),
)
# For each time that ContentTime is compared with: the most seconds by which reconstruction can follow it.
MAX_CONTENT_DELAYS_S = {"AcquisitionTime": 15 * 60, "SeriesTime": 15 * 60, "StudyTime": 2 * 3600}
MAX_CONTENT_LEAD_S = 120  # The scanner's clocks may disagree by this much.
MAX_CONTENT_SPREAD_S = 30  # The slices of a 3D acquisition are reconstructed together, but exported in turn.


@lru_cache(maxsize=1024)
def parse_time(text: str) -> float | None:
    """Return the seconds since midnight in a DICOM time, with or without colons; None if malformed."""
    match = re.match(r"(\d\d):?(\d\d)(?::?(\d\d?(?:\.\d+)?))?", text)
    return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3] or 0) if match else None


def get_acquisition_time(header: Header) -> float | None:
    """Return the acquisition time in seconds: since the year 1 if its date is given, else since midnight."""
    timestamp = header.get_text("AcquisitionDateTime")
    if len(timestamp) >= 12:
        day, seconds = timestamp[:8], parse_time(timestamp[8:])
    else:
        day, seconds = header.get_text("AcquisitionDate"), parse_time(header.get_text("AcquisitionTime"))
    try:
        return None if seconds is None else date.fromisoformat(day).toordinal() * SECONDS_PER_DAY + seconds
    except ValueError:
        return seconds


def get_content_time(header: Header) -> float | None:
    """Return ContentTime in seconds since midnight."""
    return parse_time(header.get_text("ContentTime"))


def is_content_time_plausible(headers: Sequence[Header]) -> bool:
    """Return whether the ContentTime of a series can record its acquisition, and not a later export."""
    texts = {header.get_text("ContentTime") for header in headers}
    times = unwrap_midnight([time for text in texts if (time := parse_time(text)) is not None])
    if not times:
        return False
    for keyword, max_delay in MAX_CONTENT_DELAYS_S.items():
        # De-identification replaces times with midnight.
        if reference := parse_time(min(header.get_text(keyword) for header in headers)):
            delay = (min(times) - reference + MAX_CONTENT_LEAD_S) % SECONDS_PER_DAY - MAX_CONTENT_LEAD_S
            return delay <= max_delay
    return True


def get_clocks(headers: Sequence[Header], use_content_time: bool) -> dict[str, float]:
    """Return the start in seconds of the volume with `headers` by each clock, the most reliable first."""

    def list_times(times: list[float | None]) -> list[float]:
        return unwrap_midnight([time for time in times if time is not None])

    acquisition = min(list_times([get_acquisition_time(header) for header in headers]), default=None)
    series_start = parse_time(headers[0].get_text("SeriesTime"))
    # GE gives every phase the start of the series, and the phase's offset as a trigger time.
    trigger = min(header.get_number("TriggerTime") or 0 for header in headers) / 1000
    clocks = {}
    if acquisition is not None:
        clocks[ACQUISITION_CLOCK] = acquisition
        clocks["acquisition and trigger time"] = acquisition + trigger
    if series_start is not None:
        clocks[SERIES_CLOCK] = series_start + trigger
    clocks["trigger time"] = trigger
    if use_content_time and (content := list_times([get_content_time(header) for header in headers])):
        is_2d = headers[0].get_text("MRAcquisitionType") == "2D"
        if is_2d or max(content) - min(content) <= MAX_CONTENT_SPREAD_S:
            clocks[CONTENT_CLOCK] = min(content)
    return clocks


def get_duration(header: Header) -> float | None:
    """Return the stated duration of the acquisition in seconds."""
    ge_seconds = (header.get_number("GeMicroseconds") or 0) / 1e6
    return header.get_number("AcquisitionDuration") or ge_seconds or None


def get_b_value(header: Header) -> float | None:
    """Return the b-value in s/mm², from the standard attribute, a private one, or the sequence name."""
    for name in ("DiffusionBValue", "SiemensBValue", "PhilipsBValue", "GeBValue", "UihBValue"):
        if (value := header.get_number(name)) is not None:
            return value % 100_000  # GE adds 10⁹ to some values.
    match = re.search(r"_b(\d+)(?![\d_])", header.get_text("SequenceName"))
    return float(match[1]) if match else None


def get_image_type(header: Header) -> tuple[str, ...]:
    """Return the values of ImageType after the first two, with those that Siemens XA stores privately."""
    return header.get_words("ImageType")[2:] + header.get_words("SiemensImageType")[2:]


def get_component(header: Header) -> str:
    """Return which Dixon or complex component the image is; empty for an ordinary magnitude image."""
    words = get_image_type(header) + header.get_words("PhilipsImageType")
    # The Dixon words come first: Philips also marks some Dixon images as REAL.
    dixon = next((DIXON_COMPONENTS[word] for word in words if word in DIXON_COMPONENTS), None)
    if dixon := dixon or infer_component(header.get_text("SeriesDescription")):
        return dixon
    for word in header.get_words("ComplexImageComponent") + words:
        if word in COMPLEX_COMPONENTS:
            return COMPLEX_COMPONENTS[word]
    return GE_COMPLEX_COMPONENTS.get(header.get_text("GeComplexComponent"), "")


def get_reconstruction(header: Header) -> frozenset[str]:
    """Return the markers of the filters and corrections that were applied to the image."""
    markers = RECONSTRUCTION_MARKERS.intersection(get_image_type(header) + header.get_words("ScanOptions"))
    return markers | infer_reconstruction(header.get_text("SeriesDescription"))


def get_protocol(header: Header) -> Protocol:
    """Return the acquisition parameters. `fat_suppressed` is True or None: silence proves nothing."""
    repetition_time = header.get_number("RepetitionTime") or None
    is_stir = 100 <= (header.get_number("InversionTime") or 0) <= 280 and (repetition_time or 0) > 1000
    water_only = get_component(header) == "water"
    is_suppressed = (
        water_only
        or is_stir
        or not FAT_SUPPRESSION_OPTIONS.isdisjoint(header.get_words("ScanOptions"))
        or "FAT" in header.get_text("SpectrallySelectedSuppression")
        or header.get_number("GeSaturation") == 1
    )
    return Protocol(
        repetition_time=repetition_time,
        echo_time=header.get_number("EchoTime") or None,
        flip_angle=header.get_number("FlipAngle") or None,
        sequence=header.get_text("SequenceName").lstrip("*"),
        spin_echo="SE" in header.get_words("ScanningSequence"),
        fat_suppressed=is_suppressed or None,
        water_only=water_only,
        reconstruction=get_reconstruction(header),
    )


def get_scanner(header: Header) -> Scanner:
    """Return the manufacturer, model and field strength."""
    field_strength = header.get_number("MagneticFieldStrength") or None
    if field_strength is not None and field_strength > 100:
        field_strength /= 10_000  # Old GE scanners state gauss.
    manufacturer = header.get_text("Manufacturer") or None
    return Scanner(manufacturer, header.get_text("ManufacturerModelName") or None, field_strength)
