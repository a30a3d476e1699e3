"""Parsing the content of findings.json."""

from collections.abc import Mapping
from typing import Any

from lobule.core.box import Box
from lobule.core.descriptors import LesionDescriptors
from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.findings import (
    FINDINGS_FORMAT,
    Density,
    FrameFindings,
    Kinetics,
    Lesion,
    MriData,
    MriLesion,
    QualityFlag,
    Rejection,
    UltrasoundData,
)
from lobule.core.formats import require_format
from lobule.core.provenance import Scanner
from lobule.core.warnings import UNKNOWN_CODE, WarningMessage

# Version 0.1 stored no status. Any other reason for skipping the lesion search meant "partial".
NO_DCE_REASON = "the study has no DCE series"


def parse_findings(content: Mapping[str, Any], source: object = "findings.json") -> UltrasoundData | MriData:
    """Convert the content of findings.json to result types. This is the inverse of `to_dict`.

    Args:
        content: The decoded JSON of this version or an earlier one.
        source: The path to name in errors.

    Returns:
        The results, without masks or images.

    Raises:
        InputError: `content` is not a findings record, or has a newer format.
    """
    with wrap_read_errors(source, "findings"):
        require_format(content, "findings", FINDINGS_FORMAT, source, InputError)
        values = _parse_common_fields(content)
        default_source = "supplied" if "lesions" in content["provenance"]["supplied"] else "model"
        if content["modality"] == "mri":
            values["lesions"] = [_parse_mri_lesion(lesion, default_source) for lesion in content["lesions"]]
            return MriData(**values)
        if box := content["provenance"].get("box"):
            values["provenance"]["box"] = Box(*box)
            default_source = "prompt"
        values["lesions"] = [_parse_lesion(lesion, default_source) for lesion in content["lesions"]]
        values["frames"] = [
            FrameFindings(
                frame["frame"],
                [_parse_lesion(lesion, default_source) for lesion in frame["lesions"]],
                frame.get("interpolated", False),
            )
            for frame in content["frames"]
        ]
        values["scan_areas"] = [Box(*area) for area in content["scan_areas"]]
        return UltrasoundData(**values)


def _parse_common_fields(content: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(content)
    codes = values.pop("warning_codes", [UNKNOWN_CODE] * len(content["warnings"]))
    values["warnings"] = [WarningMessage(*pair) for pair in zip(codes, content["warnings"], strict=True)]
    values["density"] = {side: Density(**density) for side, density in content["density"].items()}
    values["quality"] = [QualityFlag(**flag) for flag in content.get("quality", [])]
    values["scanner"] = Scanner(**content.get("scanner", {}))
    values["provenance"] = dict(content["provenance"])
    if rejection := content.get("rejection"):
        values["rejection"] = Rejection(**rejection)
    if "status" not in content and content["not_run"].get("lesions", NO_DCE_REASON) != NO_DCE_REASON:
        values["status"] = "partial"
    return values


def _parse_lesion(content: Mapping[str, Any], default_source: str) -> Lesion:
    values = {"source": default_source, **content, "box": Box(*content["box"])}
    for name in ("long_axis_ends", "short_axis_ends"):
        values[name] = tuple(tuple(point) for point in content[name])
    if descriptors := content.get("descriptors"):
        values["descriptors"] = LesionDescriptors(**descriptors)
    return Lesion(**values)


def _parse_mri_lesion(content: Mapping[str, Any], default_source: str) -> MriLesion:
    values = {"source": default_source, **content, "kinetics": Kinetics(**content["kinetics"])}
    return MriLesion(**values)
