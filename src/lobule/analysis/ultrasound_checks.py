"""Checks that an input is a breast B-mode image, and the flags and warnings of an ultrasound frame."""

import re
from collections.abc import Sequence

import numpy as np

from lobule.core.errors import InputError, NotAnImageError
from lobule.core.findings import Lesion, Rejection
from lobule.core.grid import Array
from lobule.core.ultrasound import Flag, UltrasoundStudy
from lobule.core.warnings import WarningMessage
from lobule.processing.b_mode import MIN_B_MODE_SCORE, compute_b_mode_score
from lobule.processing.color import detect_color_overlay
from lobule.processing.intensity import to_gray
from lobule.tasks.ultrasound_lesion import Frame

MIN_IMAGE_SIZE = 16
# Scanners also write presets and local terms into BodyPartExamined, such as SMALLPARTS or SEIN for a breast.
# Only a term that certainly names other anatomy causes a rejection.
OTHER_BODY_PARTS = frozenset({
    "ABDOMEN", "ABDOMENPELVIS", "ADRENAL", "ANKLE", "AORTA", "ARM", "BACK", "BLADDER", "BRAIN", "CALF",
    "CAROTID", "CERVIX", "COLON", "ELBOW", "EXTREMITY", "EYE", "FACE", "FETUS", "FINGER", "FOOT",
    "GALLBLADDER", "HAND", "HEAD", "HEADNECK", "HEART", "HIP", "KIDNEY", "KNEE", "LEG", "LIVER", "LUNG",
    "NECK", "ORBIT", "OVARY", "PANCREAS", "PAROTID", "PELVIS", "PENIS", "PROSTATE", "RECTUM", "SCROTUM",
    "SHOULDER", "SKULL", "SPINE", "SPLEEN", "STOMACH", "TESTIS", "THIGH", "THYROID", "UTERUS", "VAGINA",
    "WRIST",
})  # fmt: skip
FLAG_MESSAGES: dict[Flag, str] = {
    "doppler": "Doppler: the model is trained on B-mode only, so masks under color are unreliable.",
    "elastography": "Elastography: the model is trained on B-mode only, so masks under color are unreliable.",
    "split_screen": "Split screen: each panel was analyzed separately, so one lesion may be listed twice.",
}
# The codes of warnings that describe the reported frame, and that an edit replaces.
FRAME_WARNING_CODES = frozenset(
    {*FLAG_MESSAGES, "no_scan_area", "no_pixel_size", "lesion_cut_off", "not_ultrasound", "body_part"}
)


def validate_still_image(gray: Array, name: str) -> None:
    """Check that the 8-bit image `gray`, of the case `name`, can be a scan.

    Raises:
        NotAnImageError: If it is a mask.
        InputError: If it is blank or smaller than `MIN_IMAGE_SIZE`.
    """
    low, high = gray.min(), gray.max()
    if high == 0 and "mask" in name.lower():
        raise NotAnImageError("is an empty mask and not a scan")
    if low == high:
        raise InputError("the image is blank")
    if min(gray.shape) < MIN_IMAGE_SIZE:
        raise InputError(f"the image is only {gray.shape[1]}×{gray.shape[0]} pixels")
    if low == 0 and np.count_nonzero(gray) == np.count_nonzero(gray == high):
        raise NotAnImageError("has only black and one other level, so it is a mask and not a scan")


def check_body_part(study: UltrasoundStudy) -> Rejection | None:
    """Return a rejection if the DICOM header names anatomy other than the breast."""
    terms = set(re.findall("[A-Z]+", study.body_part.upper()))
    if "BREAST" in terms or not terms & OTHER_BODY_PARTS:
        return None
    anatomy = ", ".join(sorted(terms & OTHER_BODY_PARTS))
    return Rejection("body_part", f"The DICOM body part is {anatomy}, expected BREAST.")


def check_b_mode(study: UltrasoundStudy, frame: Frame) -> Rejection | None:
    """Return a rejection if no scan area of `frame` has the texture of B-mode. DICOM states its modality."""
    if study.from_dicom:
        return None
    gray = to_gray(frame.pixels)
    score = max(compute_b_mode_score(gray, area) for area in frame.areas)
    if score >= MIN_B_MODE_SCORE:
        return None
    return Rejection(
        "not_ultrasound",
        f"The image is not an upright B-mode ultrasound scan: its texture score is {score:.2f}, "
        f"expected at least {MIN_B_MODE_SCORE}.",
    )


def find_flags(study: UltrasoundStudy, frame: Frame) -> list[Flag]:
    """Return the flags that the file states and those that the pixels of `frame` show, sorted."""
    flags = {flag for area in frame.areas if (flag := detect_color_overlay(frame.pixels, area))}
    if "elastography" in flags | study.flags:
        flags.discard("doppler")
    if len(frame.areas) > 1:
        flags.add("split_screen")
    return sorted(flags | study.flags)


def create_frame_warnings(
    study: UltrasoundStudy, frame: Frame, flags: Sequence[Flag], lesions: Sequence[Lesion]
) -> list[str]:
    """Return the warnings about the reported `frame`, its `flags` and its `lesions`."""
    warnings: list[str] = [WarningMessage(flag, FLAG_MESSAGES[flag]) for flag in flags]
    if not frame.has_scan_area:
        message = "No scan area was recognized: this may not be an ultrasound image."
        warnings.append(WarningMessage("no_scan_area", message))
    if any(study.grid_at(area.box).unit == "px" for area in frame.areas):
        message = "The file gives no pixel size, so sizes are in pixels."
        warnings.append(WarningMessage("no_pixel_size", message))
    for lesion in lesions:
        if lesion.cut_off:
            message = f"Lesion {lesion.id} reaches the edge of the scan, and may be larger than measured."
            warnings.append(WarningMessage("lesion_cut_off", message))
    return warnings
