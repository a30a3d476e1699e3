"""From the masks of an MRI study to its findings. The first analysis and every edit share this path."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from lobule.analysis.findings import NO_UIDS
from lobule.analysis.ftv import FTV_MARGIN, measure_ftv_in_boxes, with_margin
from lobule.analysis.mri_context import MriContext, RegisteredPhases
from lobule.analysis.mri_findings import MriFindings, MriImages
from lobule.analysis.quality import FGT_FIELDS, apply_quality_checks
from lobule.core.findings import LesionIdentity, MriLesion, QualityFlag, Rejection
from lobule.core.findings_json import NO_DCE_REASON
from lobule.core.image import Image, LabelMap
from lobule.core.mri import MriStudy, Series
from lobule.core.provenance import DceProvenance, Provenance
from lobule.core.ultrasound import Side
from lobule.core.warnings import WarningMessage
from lobule.measure.curves import measure_kinetics
from lobule.measure.density import measure_bpe, measure_density
from lobule.measure.diffusion import compute_adc_map, measure_adc, select_diffusion_volumes
from lobule.measure.ftv import FtvRule
from lobule.measure.solids import measure_solid
from lobule.processing.filters import dilate_volume, find_label_windows
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.processing.resampling import is_overlapping, resample_image
from lobule.tasks.breast_density import SIDES
from lobule.tasks.dce_lesion import read_phase_windows

BPE_LESION_MARGIN_MM = 3  # FGT this close to a lesion is excluded from BPE.
CURVE_REGISTRATION_MARGIN_MM = 30  # The unselected phases are registered only this far around the lesions.
BREAST_FLAG_MESSAGES = {
    "absent": "No {side} breast was found.",
    "implant": "The {side} breast seems to hold an implant, so it has no density.",
    "cut_off": "The {side} breast is cut off by the edge of the image, so it has no density.",
    "side_uncertain": "The side is taken to be {side}, but the coordinates do not look like a scanner's.",
}


def create_mri_findings(
    context: MriContext,
    fgt: LabelMap,
    labels: LabelMap | None,
    lesions: Sequence[MriLesion],
    provenance: Provenance,
    mask_warnings: Sequence[str],
) -> MriFindings:
    """Measure density, BPE and FTV, apply the quality checks, and assemble the findings.

    Args:
        context: The study and its intermediate results.
        fgt: The FGT mask, on the grid of `context.anatomy`.
        labels: The lesion mask, on the grid of `context.phases`. None without DCE.
        lesions: The result of `measure_lesions` for `labels`.
        provenance: The version, input, models and user masks. The series and phases are added here.
        mask_warnings: Warnings from the creation of the masks.
    """
    study, breasts, phases = context.study, context.breasts, context.phases
    bpe: dict[Side, float | None] = {}
    mask, ftv_ml, dce_provenance, not_run = None, None, None, {}
    if phases is None or labels is None:
        not_run["lesions"] = study.dce_problem or NO_DCE_REASON
    else:
        mask = resample_image(labels, study.phases[1].volume.grid)
        bpe = _measure_side_bpe(phases, fgt, labels)
        lesions, ftv_ml = _measure_ftv(context, phases, lesions)
        dce_provenance = _create_dce_provenance(context, phases)
    density = {
        side: measure_density(breasts.mask, fgt, value, breasts.flags[side], bpe.get(side))
        for value, side in SIDES.items()
        if side in breasts.flags
    }
    origin = context.origin
    warnings = [
        *(WarningMessage("no_dce", f"Lesions were not sought: {reason}.") for reason in not_run.values()),
        *mask_warnings,
        *_list_study_warnings(context, has_lesions=bool(lesions)),
    ]
    if origin is not None and not origin.complete:
        warnings.append(NO_UIDS)
    provenance = provenance.copy()
    provenance["density"] = {
        "series": context.series.number,
        "fat_suppressed": context.series.protocol.fat_suppressed,
    }
    provenance["dce"] = dce_provenance
    findings = MriFindings(
        case=study.name,
        modality=study.modality,
        status="partial" if study.dce_problem else "ok",
        lesions=list(lesions),
        density=density,
        ftv_ml=ftv_ml,
        flags=sorted({flag for flags in breasts.flags.values() for flag in flags}),
        warnings=warnings,
        not_run=not_run,
        scanner=study.scanner,
        voxel_size_mm=(mask or breasts.mask).grid.voxel_size_mm,
        provenance=provenance,
        origin=origin,
        mask=mask,
        breast=breasts.mask,
        fgt=fgt,
        images=MriImages(context.anatomy, phases.selected_images if phases else []),
        context=context,
    )
    return apply_quality_checks(findings, context)


def create_rejected_findings(
    study: MriStudy, series: Series, anatomy: Image, rejection: Rejection, provenance: Provenance
) -> MriFindings:
    """Return findings with empty masks and no measurements, for a study that is not a breast MRI."""
    empty_mask = LabelMap(np.zeros(anatomy.grid.shape, np.uint8), anatomy.grid)
    provenance = provenance.copy()
    provenance["density"] = {"series": series.number, "fat_suppressed": series.protocol.fat_suppressed}
    provenance["dce"] = None
    return MriFindings(
        case=study.name,
        modality=study.modality,
        status="rejected",
        rejection=rejection,
        lesions=[],
        flags=["not_breast_mri"],
        quality=[
            QualityFlag("not_breast_mri", rejection.message, None, ["lesions", "breast_ml", *FGT_FIELDS])
        ],
        warnings=[WarningMessage(rejection.code, rejection.message)],
        not_run={"lesions": rejection.message},
        scanner=study.scanner,
        voxel_size_mm=anatomy.grid.voxel_size_mm,
        provenance=provenance,
        breast=empty_mask,
        fgt=empty_mask,
        images=MriImages(anatomy, []),
    )


def measure_lesions(
    context: MriContext, labels: LabelMap, identities: Mapping[int, LesionIdentity]
) -> list[MriLesion]:
    """Measure the lesions of `labels` whose ids are in `identities`. `create_mri_findings` adds their FTV."""
    study, phases = context.study, context.phases
    if phases is None or not identities:
        return []
    images = phases.images
    if unselected := sorted(set(range(len(study.phases))) - set(images)):
        roi = LabelMap(np.isin(labels.array, list(identities), kind="table"), labels.grid)
        window = compute_bounding_slices(roi, study.phases[1].volume.grid, CURVE_REGISTRATION_MARGIN_MM)
        images = (
            read_phase_windows(study.phases, unselected, window, context.options.correct_motion)[0] | images
        )
    adc_map = compute_adc_map(study)
    lesions = []
    for lesion_id, window in find_label_windows(labels.array).items():
        if lesion_id not in identities:
            continue
        mask = LabelMap(labels.array[window] == lesion_id, labels.grid.crop(window))
        solid = measure_solid(mask.array, mask.grid)
        signals = [resample_image(images[index], mask.grid).array for index in range(len(study.phases))]
        lesions.append(
            MriLesion(
                id=lesion_id,
                side=context.breasts.side_of(solid.centroid_mm[0]),
                **identities[lesion_id]._asdict(),
                **solid._asdict(),
                kinetics=measure_kinetics(signals, mask.array, mask.grid, phases.selection),
                ftv_ml=None,
                ftv_washout_ml=None,
                adc=measure_adc(adc_map, mask)
                if adc_map and is_overlapping(adc_map.grid, mask.grid)
                else None,
            )
        )
    return lesions


def _measure_side_bpe(phases: RegisteredPhases, fgt: LabelMap, labels: LabelMap) -> dict[Side, float | None]:
    grid = phases.grid
    parenchyma = resample_image(fgt, grid).array
    if labels.array.any():
        parenchyma = parenchyma * ~dilate_volume(labels.array > 0, grid.to_voxel_radius(BPE_LESION_MARGIN_MM))
    pre, early = phases.images[0].array, phases.images[phases.selection.early].array
    bpe = {}
    for value, side in SIDES.items():
        side_mask = parenchyma == value
        bpe[side] = measure_bpe(pre[side_mask], early[side_mask], grid.voxel_ml)
    return bpe


def _measure_ftv(
    context: MriContext, phases: RegisteredPhases, lesions: Sequence[MriLesion]
) -> tuple[list[MriLesion], float | None]:
    """Return the lesions with their FTV, and the total. A voxel in two boxes counts for the first lesion."""
    if phases.selection.late is None:
        return list(lesions), None
    volumes = [context.study.phases[index].volume for index in phases.selection.indices]
    grid = context.study.phases[1].volume.grid
    is_counted = np.zeros(grid.shape, bool)
    measured, total_count = [], 0
    for lesion in lesions:
        box = tuple(with_margin(lesion.box_mm))
        if box not in context.ftv_cache:
            context.ftv_cache[box] = measure_ftv_in_boxes(volumes, grid, [box], _get_ftv_rule(context))[0]
        window, voxels = context.ftv_cache[box]
        is_new = voxels.mask & ~is_counted[window]
        is_counted[window] |= is_new
        count, washout_count = int(is_new.sum()), int((is_new & voxels.washout).sum())
        total_count += count
        measured.append(
            replace(
                lesion,
                ftv_ml=round(count * grid.voxel_ml, 3),
                ftv_washout_ml=round(washout_count * grid.voxel_ml, 3),
            )
        )
    return measured, round(total_count * grid.voxel_ml, 3)


def _get_ftv_rule(context: MriContext) -> FtvRule:
    return FtvRule(min_neighbors=context.options.min_neighbors)


def _create_dce_provenance(context: MriContext, phases: RegisteredPhases) -> DceProvenance:
    motion_mm = {str(index): round(distance, 2) for index, distance in phases.motion_mm.items()}
    return {
        "series": [phase.volume.series for phase in context.study.phases],
        "times_s": [phase.time for phase in context.study.phases],
        "early": phases.selection.early,
        "late": phases.selection.late,
        "motion_mm": motion_mm if context.options.correct_motion else None,
        "ftv": asdict(_get_ftv_rule(context)) | {"margin_mm": FTV_MARGIN},
    }


def _list_study_warnings(context: MriContext, has_lesions: bool) -> list[str]:
    study = context.study
    warnings: list[str] = [
        WarningMessage(flag, BREAST_FLAG_MESSAGES[flag].format(side=side))
        for side, flags in context.breasts.flags.items()
        for flag in flags
    ]
    warnings += study.warnings
    if context.phases is not None:
        warnings += context.phases.selection.warnings
    if (
        has_lesions
        and study.get_usable_series("dwi")
        and not (select_diffusion_volumes(study) or study.get_usable_series("adc"))
    ):
        message = "There is no ADC, as the DWI's b-values are unknown; see --b-values."
        warnings.append(WarningMessage("no_adc", message))
    warnings += [
        WarningMessage("series_unused", f"Series {series.number} was not used: {series.problem}.")
        for series in study.series
        if series.problem and series.role != "dce"
    ]
    return warnings
