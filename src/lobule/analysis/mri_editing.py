"""The MRI implementation of `editing` and `storage`. Only what an edit affects is measured again."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lobule.analysis.findings import require_study_data
from lobule.analysis.models import Models
from lobule.analysis.mri_context import MriContext, RegisteredPhases, get_origin
from lobule.analysis.mri_findings import MriFindings, MriImages
from lobule.analysis.mri_measurements import create_mri_findings, measure_lesions
from lobule.analysis.user_masks_mri import clip_fgt_mask, restore_breasts, split_breast_mask
from lobule.core.errors import InputError
from lobule.core.findings import LesionIdentity
from lobule.core.grid import Array
from lobule.core.image import LabelMap
from lobule.core.mri import MriOptions, MriStudy
from lobule.core.provenance import MaskKind
from lobule.core.warnings import get_warning_code
from lobule.processing.resampling import resample_image
from lobule.tasks.dce_lesion import segment_prompted_lesion

# `create_mri_findings` derives every other warning again.
RETAINED_WARNING_CODES = ("fat_suppression_mismatch", "implant_in_user_mask")
PROMPT_MARGIN_MM = 30  # The extent of the window around a prompt that lies outside the breasts' window.


def attach_study(findings: MriFindings, study: MriStudy) -> MriFindings:
    """Return stored `findings` with the images and context that edits and reports require.

    Raises:
        InputError: `study` lacks the series that `findings` were measured on.
    """
    series_number, dce = findings.provenance["density"]["series"], findings.provenance["dce"]
    series, volume = study.get_anatomical_volume()
    if series.number != series_number:
        matches = [item for item in study.series if item.number == series_number and item.volumes]
        if not matches:
            raise InputError(f"study has no usable series {series_number}, on which density was measured")
        series, volume = matches[0], matches[0].volumes[0]
    breasts = restore_breasts(resample_image(findings.breast, volume.grid), findings.density)

    options, phases, mask, lesion_volume = MriOptions(), None, None, volume
    if dce is not None:
        actual_series = [phase.volume.series for phase in study.require_phases()]
        if actual_series != dce["series"]:
            raise InputError(f"expected study to have the DCE series {dce['series']}, found {actual_series}")
        min_neighbors = int(dce["ftv"]["min_neighbors"])
        options = MriOptions(dce["early"], dce["late"], min_neighbors, dce["motion_mm"] is not None)
        lesion_volume = study.phases[1].volume
        mask = resample_image(findings.masks["lesions"], lesion_volume.grid)
        phases = RegisteredPhases.from_study(study, options, breasts, mask)
    context = MriContext(study, options, series, volume.load(), get_origin(lesion_volume), breasts, phases)
    return replace(
        findings,
        origin=context.origin,
        mask=mask,
        breast=breasts.mask,
        fgt=resample_image(findings.fgt, volume.grid),
        images=MriImages(context.anatomy, phases.selected_images if phases else []),
        context=context,
    )


def segment_mri_prompt(
    findings: MriFindings, models: Models, point: Sequence[float] | None, box: Sequence[float] | None
) -> tuple[MriFindings, Array, float | None]:
    """Segment the lesion at `point` or in `box`.

    Returns:
        `findings` with a context that covers the prompt, a boolean mask on the grid of `findings.mask`, and
        the model's confidence.
    """
    context, lesion_mask = require_study_data(findings.context), findings.masks["lesions"]
    grid, phases = lesion_mask.grid, require_study_data(context.phases)
    corners = np.sort(np.array(box if point is None else [point, point], float).reshape(2, 3), axis=0)
    center = corners.mean(axis=0)
    if not grid.contains_points(center):
        low, high = np.sort(grid.compute_corners(), axis=0)[[0, -1]].round().astype(int).tolist()
        raise InputError(
            f"the prompt at {center.round(1).tolist()} lies outside the image, which spans {low} to {high} "
            "in LPS millimeters"
        )
    if not phases.grid.contains_points(center):
        roi = lesion_mask.array > 0
        roi[grid.compute_window(np.array([corners[0] - PROMPT_MARGIN_MM, corners[1] + PROMPT_MARGIN_MM]))] = (
            True
        )
        context = _extend_phase_window(context, LabelMap(roi, grid))
        phases = require_study_data(context.phases)

    model = models.get("dce-lesion")
    images = [phases.images[index] for index in phases.selection.indices]
    if point is None:
        candidate = segment_prompted_lesion(model, images, box_mm=corners.ravel().tolist())
    else:
        candidate = segment_prompted_lesion(model, images, point_mm=center.tolist())
    if candidate is None:
        return findings, np.zeros(grid.shape, bool), None
    mask = resample_image(LabelMap(candidate.mask, phases.grid.crop(candidate.window)), grid)
    provenance = findings.provenance.copy()
    provenance["models"] = {model.card.task: model.directory.get_identity()} | provenance["models"]
    return replace(findings, context=context, provenance=provenance), mask.array, candidate.confidence


def replace_lesion_mask(
    findings: MriFindings,
    labels: Array,
    identities: Mapping[int, LesionIdentity],
    changed_ids: Collection[int],
) -> MriFindings:
    """Return the findings for `labels`. Only the lesions in `changed_ids` are measured again."""
    mask = LabelMap(labels, findings.masks["lesions"].grid)
    context = _extend_phase_window(require_study_data(findings.context), mask)
    cropped = resample_image(mask, require_study_data(context.phases).grid)
    changed = {lesion_id: identity for lesion_id, identity in identities.items() if lesion_id in changed_ids}
    lesions = [lesion for lesion in findings.lesions if lesion.id in identities and lesion.id not in changed]
    lesions += measure_lesions(context, cropped, changed)
    lesions.sort(key=lambda lesion: lesion.id)
    warnings = _get_retained_warnings(findings)
    return create_mri_findings(context, findings.fgt, cropped, lesions, findings.provenance, warnings)


def replace_anatomy_mask(findings: MriFindings, kind: MaskKind, mask: LabelMap) -> MriFindings:
    """Return the findings with `mask` as the breast or FGT mask. FGT is clipped to the breasts."""
    context, warnings = require_study_data(findings.context), _get_retained_warnings(findings)
    if kind == "fgt":
        fgt, fgt_warnings = clip_fgt_mask(mask, context.breasts)
        warnings += fgt_warnings
    else:
        breasts, breast_warnings = split_breast_mask(mask, context.breasts, is_edit=True)
        warnings = list(dict.fromkeys(warnings + breast_warnings))
        context = replace(context, breasts=breasts)
        if context.phases is not None and not context.phases.contains_mask(breasts.mask):
            phases = RegisteredPhases.from_study(context.study, context.options, breasts, findings.mask)
            context = replace(context, phases=phases)
        fgt = LabelMap((findings.fgt.array > 0) * breasts.mask.array, breasts.mask.grid)
    labels = resample_image(findings.mask, context.phases.grid) if findings.mask and context.phases else None
    lesions = [
        replace(lesion, side=context.breasts.side_of(lesion.centroid_mm[0])) for lesion in findings.lesions
    ]
    provenance = findings.provenance.copy()
    # The quality checks trust a mask that the user has edited, so they must see this edit.
    provenance["edited"] = [kind, *provenance.get("edited", ())]
    return create_mri_findings(context, fgt, labels, lesions, provenance, warnings)


def _extend_phase_window(context: MriContext, mask: LabelMap) -> MriContext:
    """Return `context`, with its phases registered again if `mask` extends beyond their window."""
    if require_study_data(context.phases).contains_mask(mask):
        return context
    phases = RegisteredPhases.from_study(context.study, context.options, context.breasts, mask)
    return replace(context, phases=phases)


def _get_retained_warnings(findings: MriFindings) -> list[str]:
    return [warning for warning in findings.warnings if get_warning_code(warning) in RETAINED_WARNING_CODES]
