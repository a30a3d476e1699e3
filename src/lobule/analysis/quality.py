"""Quality control of MRI results: each failed check gives a flag, and nulls the values it invalidates."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lobule.analysis.mri_context import MriContext
from lobule.analysis.mri_findings import MriFindings
from lobule.core.findings import MriLesion, QualityFlag, Rejection
from lobule.core.image import Image
from lobule.core.mri import MriStudy
from lobule.core.warnings import WarningMessage
from lobule.measure.artifacts import measure_body_shape
from lobule.processing.resampling import resample_image
from lobule.tasks.breast_density import SIDES

MIN_UNSUPPRESSED_AREA_CM2 = 10
MAX_UNSUPPRESSED_FGT_FRACTION = 0.25  # With more of the FGT mask in unsuppressed fat, the density is null.
MAX_MISALIGNMENT_MM = 2.5
MAX_DENSITY_RATIO = 3  # Asymmetry is implausible above both this ratio and the next difference.
MAX_DENSITY_DIFFERENCE = 10  # percentage points
MIN_TORSO_WIDTH_MM = 220
MIN_ELLIPSE_OVERLAP = 0.9
MIN_BREAST_CONCAVITY_MM = 7
FGT_FIELDS = ("fgt_ml", "percent", "bpe")
# Regions that cannot include the breasts. Breast MRI is often labeled CHEST or similar.
OTHER_BODY_PARTS = (
    *("BRAIN", "HEAD", "HEADNECK", "NECK", "ORBIT", "SKULL", "CSPINE", "LSPINE", "SPINE", "TSPINE"),
    *("ABDOMEN", "ABDOMENPELVIS", "BLADDER", "CERVIX", "KIDNEY", "LIVER", "PANCREAS", "PELVIS", "PROSTATE"),
    *("RECTUM", "UTERUS", "ANKLE", "ARM", "ELBOW", "EXTREMITY", "FOOT", "HAND", "HIP", "KNEE", "LEG"),
    *("SHOULDER", "THIGH", "WRIST"),
)


class FailedCheck(NamedTuple):
    flag: QualityFlag
    is_invalidating: bool = True  # The values in `flag.fields` become None.


def check_breast_anatomy(study: MriStudy, anatomy: Image) -> Rejection | None:
    """Return why `study` is not a breast MRI, judged by its header and the volume `anatomy`, or None."""
    shape = measure_body_shape(anatomy)
    if study.body_part in OTHER_BODY_PARTS:
        evidence = f"BodyPartExamined is {study.body_part}"
    elif shape is None:
        return None
    elif shape.width_mm < MIN_TORSO_WIDTH_MM and shape.ellipse_overlap >= MIN_ELLIPSE_OVERLAP:
        evidence = (
            f"its axial sections are ellipses {shape.width_mm:.0f} mm wide, like those of a head or limb"
        )
    elif shape.width_mm >= MIN_TORSO_WIDTH_MM and shape.concavity_mm < MIN_BREAST_CONCAVITY_MM:
        evidence = "no breast protrudes from the front of the body"
    else:
        return None
    message = f"This is not a breast MRI: {evidence}. If it is one, supply a breast mask."
    return Rejection("not_breast_mri", message)


def apply_quality_checks(findings: MriFindings, context: MriContext) -> MriFindings:
    """Return `findings` with a flag and a warning for each failed check, and None for each invalid value."""
    for check in (
        _check_fat_suppression,
        _check_contrast,
        _check_motion,
        _check_symmetry,
        _check_bpe,
        _check_timing,
    ):
        # Each check sees the values that the earlier ones have left, so that one cause gives one flag.
        for failure in list(check(findings, context)):
            findings = _apply_failure(findings, failure)
    return findings


def _check_fat_suppression(findings: MriFindings, context: MriContext) -> Iterator[FailedCheck]:
    if _has_user_fgt(findings):
        return
    if context.series.protocol.fat_suppressed is None:
        message = (
            f"It cannot be determined whether series {context.series.number} is fat-suppressed, so there is "
            "no density; state it with --fat-suppressed or --no-fat-suppressed."
        )
        yield FailedCheck(QualityFlag("unknown_fat_suppression", message, None, list(FGT_FIELDS)))
    if not context.series.protocol.fat_suppressed:
        return
    area_cm2, region = context.unsuppressed_fat
    for value, side in SIDES.items():
        if area_cm2[value] < MIN_UNSUPPRESSED_AREA_CM2:
            continue
        fgt = resample_image(findings.fgt, region.grid).array == value
        is_invalid = (fgt & region.array).sum() > MAX_UNSUPPRESSED_FGT_FRACTION * fgt.sum()
        outcome = "it has no density" if is_invalid else "check its FGT mask"
        message = f"Fat suppression failed in part of the {side} breast; {outcome}."
        yield FailedCheck(QualityFlag("fat_suppression_failed", message, side, list(FGT_FIELDS)), is_invalid)


def _check_contrast(findings: MriFindings, context: MriContext) -> Iterator[FailedCheck]:
    if context.series.post_contrast and not _has_user_fgt(findings):
        message = (
            f"Series {context.series.number} was acquired after contrast, when vessels and lesions resemble "
            "FGT, so there is no density."
        )
        yield FailedCheck(QualityFlag("post_contrast_density", message, None, list(FGT_FIELDS)))


def _check_motion(findings: MriFindings, context: MriContext) -> Iterator[FailedCheck]:
    for value, distance_mm in context.misalignment_mm.items():
        if distance_mm > MAX_MISALIGNMENT_MM and SIDES[value] in findings.density:
            message = (
                f"The DCE phases of the {SIDES[value]} breast are misaligned by about {distance_mm:.0f} mm, "
                "so it has no BPE, FTV or delayed kinetics, and its lesions may be artifacts."
            )
            fields = ["bpe", "ftv_ml", "kinetics", "lesions"]
            yield FailedCheck(QualityFlag("residual_motion", message, SIDES[value], fields))


def _check_symmetry(findings: MriFindings, context: MriContext) -> Iterator[FailedCheck]:
    # A tumor counts as FGT, and is a plausible cause of asymmetry.
    percents, without_lesions = [], []
    for side, density in findings.density.items():
        if density.percent is not None and density.breast_ml:
            lesion_ml = sum(lesion.volume_ml for lesion in findings.lesions if lesion.side == side)
            percents.append(density.percent)
            without_lesions.append(density.percent - 100 * lesion_ml / density.breast_ml)
    if len(percents) < 2 or _has_user_fgt(findings):
        return
    high, low = without_lesions[int(np.argmax(percents))], min(percents)
    if high > MAX_DENSITY_RATIO * low and high - low > MAX_DENSITY_DIFFERENCE:
        message = (
            f"The FGT masks of the two breasts differ implausibly ({max(percents):.0f}% and {low:.0f}%), so "
            "there is no density; check or correct them."
        )
        yield FailedCheck(QualityFlag("asymmetry", message, None, list(FGT_FIELDS)))


def _check_bpe(findings: MriFindings, context: MriContext) -> Iterator[FailedCheck]:
    for side, density in findings.density.items():
        if density.bpe is not None and density.bpe < 0:
            message = (
                f"The FGT of the {side} breast darkens after contrast, so it has no BPE; the phases may be "
                "misaligned, out of order or on different scales."
            )
            yield FailedCheck(QualityFlag("negative_bpe", message, side, ["bpe"]))


def _check_timing(findings: MriFindings, context: MriContext) -> Iterator[FailedCheck]:
    if context.phases is not None and not context.study.has_timing:
        message = (
            "The DCE timing is unknown, so the early and late phases were selected by their order, and "
            "enhancement may not be comparable with other studies."
        )
        flag = QualityFlag("unknown_timing", message, None, ["bpe", "ftv_ml", "kinetics"])
        yield FailedCheck(flag, is_invalidating=False)


def _has_user_fgt(findings: MriFindings) -> bool:
    """Return whether the user supplied or edited the FGT mask. Such a mask is trusted."""
    return "fgt" in (*findings.provenance["supplied"], *findings.provenance.get("edited", ()))


def _apply_failure(findings: MriFindings, failure: FailedCheck) -> MriFindings:
    flag = failure.flag
    null_fields = flag.fields if failure.is_invalidating else []
    density = dict(findings.density)
    # A flag on the whole study is repeated on each side only where it explains a None.
    for side in [flag.side] if flag.side else list(density) if null_fields else []:
        nulls: dict[str, Any] = {name: None for name in FGT_FIELDS if name in null_fields}
        density[side] = replace(density[side], flags=[*density[side].flags, flag.code], **nulls)
    lesions, ftv_ml = findings.lesions, findings.ftv_ml
    if "ftv_ml" in null_fields and any(lesion.side == flag.side for lesion in lesions):
        lesions = [
            _clear_voxelwise_values(lesion) if lesion.side == flag.side else lesion for lesion in lesions
        ]
        ftv_ml = None
    return replace(
        findings,
        lesions=lesions,
        density=density,
        ftv_ml=ftv_ml,
        flags=sorted({*findings.flags, flag.code}),
        quality=[*findings.quality, flag],
        warnings=[*findings.warnings, WarningMessage(flag.code, flag.message)],
    )


def _clear_voxelwise_values(lesion: MriLesion) -> MriLesion:
    kinetics = replace(lesion.kinetics, ser=None, delayed=None, shares=None, worst=None)
    return replace(lesion, kinetics=kinetics, ftv_ml=None, ftv_washout_ml=None)
