"""The role of a series, from its geometry and acquisition parameters first and its description last."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from lobule.core.mri import Role
from lobule.io.dicom.acquisition import get_component, get_image_type
from lobule.io.dicom.headers import Header
from lobule.io.mri.names import UNUSED_COMPONENTS, infer_role

DERIVED_TYPE_PATTERN = re.compile(
    r"SUB\w*|\w*MIP\w*|PROJECTION.*|REFORMAT\w*|MPR|SCREEN SAVE|MOSAIC|SER|PE\d*|TTP|WI|WO|PEI|WASH_?(IN|OUT)"
    r"|EADC|EXP|FA|COLFA|CALC_BVALUE|T[12] ?_?MAP|FAT_?FRAC\w*"
)
DIFFUSION_TYPES = {"DIFFUSION", "TRACEW", "DWI", "ISOTROPIC"}
ROLE_BY_MODALITY: dict[str, Role] = {"SEG": "segmentation", "RTSTRUCT": "segmentation", "US": "ultrasound"}


@dataclass(frozen=True)
class SeriesExtent:
    """What the images of a series span. `position_count` is 0 if they have no position."""

    image_count: int
    position_count: int
    orientation_count: int = 1
    b_values: Collection[float | None] = ()


def get_derived_type(header: Header) -> str | None:
    """Return the ImageType value that marks a computed image, which may also claim to be ORIGINAL."""
    return next((word for word in get_image_type(header) if DERIVED_TYPE_PATTERN.fullmatch(word)), None)


def is_adc(header: Header) -> bool:
    """Return whether ImageType marks an ADC map."""
    return any(word == "ADC" or word.startswith("ADC_") for word in header.get_words("ImageType"))


def is_original(header: Header) -> bool:
    """Return whether ImageType begins with ORIGINAL."""
    return header.get_words("ImageType")[:1] == ("ORIGINAL",)


def assign_role(header: Header, extent: SeriesExtent, trust_derived: bool) -> tuple[Role, str]:
    """Return the role of a series, and the evidence for it.

    Every T1-weighted series is `t1`; `io.mri.dce` decides which of them are DCE.

    Args:
        header: Any of its images.
        extent: What its images span.
        trust_derived: False if the study has no ORIGINAL image, as after some de-identification.
    """
    modality = header.get_text("Modality").upper()
    if modality != "MR":
        return ROLE_BY_MODALITY.get(modality, "other"), f"modality {modality or 'not given'}"
    if not header.has_pixels:
        return "other", "no pixel data"
    described_role = infer_role(header.get_text("SeriesDescription"))
    diffusion_evidence = _find_diffusion_evidence(header, extent)
    is_derived = trust_derived and header.get_words("ImageType")[:1] == ("DERIVED",)
    component = get_component(header)

    if is_adc(header):
        return "adc", "image type ADC"
    if derived_type := get_derived_type(header):
        return "derived", f"image type {derived_type}"
    is_palette = "PALETTE" in header.get_text("PhotometricInterpretation")
    if is_palette or (header.get_number("SamplesPerPixel") or 1) > 1:
        return "derived", "a colour image"
    if not extent.position_count:
        return "derived" if is_derived else "other", "no position in the patient"
    if described_role == "adc" and (diffusion_evidence or is_derived):
        return "adc", "a diffusion map, described as ADC"
    if described_role == "derived" and is_derived:
        return "derived", "described as a map"
    if diffusion_evidence and component not in UNUSED_COMPONENTS:
        return "dwi", diffusion_evidence
    if is_derived and not component:
        return "derived", "image type DERIVED"
    if extent.orientation_count > 1:
        return "localizer", f"{extent.orientation_count} orientations"
    if "LOCALIZER" in header.get_words("ImageType"):
        return "localizer", "image type LOCALIZER"
    if component in UNUSED_COMPONENTS:
        return "other", f"{component} images"
    return _assign_anatomical_role(header, extent, described_role)


def _assign_anatomical_role(header: Header, extent: SeriesExtent, described: Role | None) -> tuple[Role, str]:
    thickness = header.get_number("SliceThickness") or 0
    if thickness > 40:
        return "derived", f"a projection {thickness:.0f} mm thick"
    repetition_time = header.get_number("RepetitionTime") or 0
    echo_time = header.get_number("EchoTime") or 0
    timing = f"TR {repetition_time:g} ms, TE {echo_time:g} ms"
    slice_count = extent.position_count
    if repetition_time >= 1000 and echo_time >= 30 and slice_count > 5:
        return "t2", timing
    if slice_count == extent.image_count and (slice_count <= 2 or (slice_count <= 20 and thickness >= 5)):
        return "localizer", f"only {slice_count} slices of {thickness:g} mm"
    if described in ("localizer", "derived"):
        return described, "its description"
    if repetition_time and echo_time:
        if repetition_time < 1200 and echo_time < 30:
            return "t1", timing
        return "other", f"neither T1 nor T2: {timing}"
    if described in ("t1", "t2", "dwi", "adc"):
        return described, "its description"
    return "t1", "no acquisition parameters; taken for T1"


def _find_diffusion_evidence(header: Header, extent: SeriesExtent) -> str | None:
    if b_values := sorted({value for value in extent.b_values if value}):
        return "b = " + ", ".join(f"{value:g}" for value in b_values)
    if DIFFUSION_TYPES.intersection(header.get_words("ImageType")):
        return "image type DIFFUSION"
    if "EP" in header.get_words("ScanningSequence") and (header.get_number("EchoTime") or 0) >= 35:
        return "echo-planar with a long echo time"
    return None
