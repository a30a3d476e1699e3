"""The files that describe a volume file: Lobule's study.json, dcm2niix's or BIDS JSON, and FSL's .bval."""

import json
import re
from collections.abc import Iterable, Mapping
from math import isfinite
from typing import TYPE_CHECKING, Any

import numpy as np

from lobule.core.errors import InputError, format_suggestion, wrap_read_errors
from lobule.core.formats import require_format
from lobule.core.limits import TEXT_BYTES
from lobule.core.mri import ROLES
from lobule.io.sources import Source

if TYPE_CHECKING:
    from lobule.io.dicom.headers import Header

SIDECAR = "study.json"
SIDECAR_FORMAT = 1
BIDS_MARKER_KEYS = {"Modality", "ConversionSoftware", "EchoTime", "RepetitionTime", "AcquisitionTime"}
DICOM_KEYWORDS = {
    "ManufacturersModelName": "ManufacturerModelName",
    "BodyPart": "BodyPartExamined",
    "ImageTypeText": "SiemensImageType",
    "TriggerDelayTime": "TriggerTime",
}
RESLICED_PATTERN = re.compile(r"_Eq_\d+$")  # dcm2niix's resampled copy of a series with uneven slices.
SECONDS_KEYS = ("RepetitionTime", "RepetitionTimeExcitation", "EchoTime", "InversionTime")  # DICOM has ms.


def list_sidecars(sources: Iterable[Source]) -> list[Source]:
    """Return the existing JSON and .bval files that can affect how the volume files `sources` are read."""
    sidecars = (
        source.find_sibling(name)
        for source in sources
        for name in (SIDECAR, f"{source.stem}.bval", f"{source.stem}.json")
    )
    return list(dict.fromkeys(sidecar for sidecar in sidecars if sidecar is not None))


def _read_json_object(source: Source | None) -> dict[str, Any]:
    if source is None:
        return {}
    with wrap_read_errors(source, "JSON"):
        # dcm2niix copies text from DICOM without converting its character set.
        content = json.loads(source.read_bytes(TEXT_BYTES).decode("utf-8-sig", "replace"), strict=False)
    return content if isinstance(content, dict) else {}


def read_study_sidecar(volume: Source) -> dict[str, Any]:
    """Return the study.json that `lobule convert` wrote beside `volume`; empty if there is none.

    Raises:
        InputError: It is malformed, or of a later format.
    """
    source = volume.find_sibling(SIDECAR)
    content = _read_json_object(source)
    if "lobule" not in content:
        return {}
    require_format(content, "sidecar", SIDECAR_FORMAT, source, InputError)
    with wrap_read_errors(source, "Lobule's sidecar"):
        numbers = [content.get("phase_duration_s")]
        for name, entry in content.get("files", {}).items():
            if (role := entry["role"]) not in ROLES:
                raise InputError(f"{name} has the role '{role}'; {format_suggestion(role, ROLES)}")
            numbers += [entry.get("time_s"), entry.get("b_value")]
        if not all(value is None or isfinite(value) for value in numbers):
            raise InputError("expected its times and b-values to be finite")
        if not isinstance(content.get("pre_frames"), int | None):
            raise InputError("expected pre_frames to be a whole number")
    return content


def read_bids_sidecar(volume: Source) -> "Header | None":
    """Return the dcm2niix or BIDS JSON file of `volume` as a DICOM header; None if there is none.

    Raises:
        InputError: The file is not valid JSON.
    """
    content = _read_json_object(volume.find_sibling(RESLICED_PATTERN.sub("", volume.stem) + ".json"))
    if BIDS_MARKER_KEYS.isdisjoint(content):
        return None
    from lobule.io.dicom.headers import Header

    return Header(volume, 0, _convert_to_tags(content))


def _convert_to_tags(content: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    tags: dict[str, tuple[str, ...]] = {"Modality": ("MR",)}
    for key, value in content.items():
        if key in SECONDS_KEYS and isinstance(value, int | float):
            value = round(1000 * value, 6)
        if isinstance(value, str):
            # dcm2niix has joined the values of these two with either character.
            is_joined = key in ("ScanOptions", "ScanningSequence") and "\\" not in value
            value = value.replace("_GEMS", "-GEMS").replace("_", "\\") if is_joined else value
            value = value.replace("-GEMS", "_GEMS").split("\\")
        values = value if isinstance(value, list) else [value]
        if value is not None:
            tags[DICOM_KEYWORDS.get(key, key)] = tuple(str(item).strip() for item in values)
    # For a 4D file, RepetitionTime can be the time between volumes.
    if "RepetitionTimeExcitation" in tags:
        tags["RepetitionTime"] = tags["RepetitionTimeExcitation"]
    return tags


def read_b_values(volume: Source, count: int) -> list[float] | None:
    """Return the `count` b-values in the .bval file of `volume`; None if there is no such file.

    Raises:
        InputError: The file does not hold `count` numbers.
    """
    if (source := volume.find_sibling(f"{volume.stem}.bval")) is None:
        return None
    with wrap_read_errors(source, "a b-value for each volume"):
        return np.array(source.read_bytes(TEXT_BYTES).split(), float).reshape(count).tolist()
