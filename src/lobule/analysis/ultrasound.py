"""Analysis of an ultrasound study: with the model's masks, with supplied masks, and after an edit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lobule.analysis.cine import segment_cine
from lobule.analysis.findings import NO_UIDS, require_study_data
from lobule.analysis.models import Model, Models
from lobule.analysis.ultrasound_checks import (
    FRAME_WARNING_CODES,
    check_b_mode,
    check_body_part,
    validate_still_image,
)
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.analysis.ultrasound_measurements import (
    LesionMask,
    create_ultrasound_findings,
    measure_lesion_masks,
)
from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.core.findings import FrameFindings, LesionIdentity, LesionSource, Rejection
from lobule.core.grid import Array
from lobule.core.image import LabelMap
from lobule.core.provenance import Provenance
from lobule.core.ultrasound import UltrasoundStudy
from lobule.core.version import __version__
from lobule.core.warnings import WarningMessage, get_warning_code
from lobule.processing.components import Patch, create_label_array, find_components, split_labels
from lobule.processing.intensity import to_gray
from lobule.tasks.inputs import validate_lesion_mask
from lobule.tasks.outputs import Point
from lobule.tasks.ultrasound_lesion import (
    Detection,
    Frame,
    UltrasoundLesionTask,
    assign_scan_area,
    prepare_frame,
    segment_frame,
    segment_pixels,
)
from lobule.tasks.ultrasound_malignancy import UltrasoundMalignancyTask

MAX_LESION_COUNT = 100


def prefetch_ultrasound_models(models: Models) -> None:
    """Start loading the graphs that `analyze_ultrasound` runs."""
    models.prefetch_graphs([UltrasoundLesionTask.name, UltrasoundMalignancyTask.name])


def analyze_ultrasound(
    study: UltrasoundStudy, models: Models, boxes: Sequence[Box] = ()
) -> UltrasoundFindings:
    """Segment, measure, describe and score the lesions of an image or cine loop.

    Args:
        study: The image or cine loop.
        models: The lesion and malignancy models.
        boxes: A box around each lesion to segment. With none, the model finds the lesions, and an input that
            is not a breast B-mode image gives findings with the status `rejected`.

    Raises:
        InputError: If a still image is blank or is a mask, or a box is outside the scan area.
    """
    prefetch_ultrasound_models(models)
    model = models.get(UltrasoundLesionTask.name)
    provenance = _create_provenance(study)
    provenance["models"][model.task.name] = model.directory.get_identity()
    provenance["box"] = boxes[0] if boxes else None
    source: LesionSource = "prompt" if boxes else "model"

    def segment_indexed_frame(index: int, pixels: Array) -> Frame:
        return segment_pixels(model, study, index, pixels, boxes or None)

    if not boxes and (rejection := check_body_part(study)):
        return _create_rejected_findings(study, prepare_frame(study, 0)[0], rejection, models, provenance)
    cine_masks: list[dict[int, LesionMask]] = []
    interpolated_indices: set[int] = set()
    if study.frame_count == 1:
        pixels = study.frame(0)
        validate_still_image(to_gray(pixels), study.name)
        frame = segment_indexed_frame(0, pixels)
        masks = _assign_lesion_ids(frame.detections, source)
    else:
        # One frame is too little work for a small network's threads, so frames run concurrently.
        cine, index = segment_cine(study, segment_indexed_frame, 1 if model.is_exclusive else model.threads)
        cine_masks = [_assign_lesion_ids(cine_frame.detections, source) for cine_frame in cine]
        interpolated_indices = {index for index, cine_frame in enumerate(cine) if cine_frame.is_interpolated}
        frame, masks = prepare_frame(study, index)[0], cine_masks[index]
    if not boxes and (rejection := check_b_mode(study, frame)):
        return _create_rejected_findings(study, frame, rejection, models, provenance)
    cine_findings = [
        FrameFindings(index, measure_lesion_masks(study, frame_masks), index in interpolated_indices)
        for index, frame_masks in enumerate(cine_masks)
    ]
    warnings = _list_study_warnings(study)
    return create_ultrasound_findings(
        study, frame, masks, models, provenance, warnings, cine_findings, _list_patches(cine_masks)
    )


def measure_ultrasound(study: UltrasoundStudy, mask: Path | LabelMap, models: Models) -> UltrasoundFindings:
    """Measure, describe and score the lesions of a supplied mask.

    Args:
        study: The image or cine loop.
        mask: A mask file or a label map. For a cine loop, a single plane that names no frame is assigned to
            the frame that the model reports.
        models: The lesion and malignancy models.

    Raises:
        InputError: If `mask` does not fit `study`, or has more than `MAX_LESION_COUNT` components in a frame.
    """
    from lobule.io.masks.supplied import read_supplied_frames

    if study.frame_count == 1:
        validate_still_image(to_gray(study.frame(0)), study.name)
    planes: dict[int | None, Array]
    if isinstance(mask, LabelMap):
        planes = {None: validate_lesion_mask(mask, study).array}
    else:
        planes = read_supplied_frames(mask, study)
    warnings = _list_study_warnings(study)
    if None in planes and study.frame_count > 1:
        index = analyze_ultrasound(study, models).frame
        message = f"The supplied mask names no frame, and was put on frame {index + 1}, as the model reports."
        warnings.append(WarningMessage("mask_frame_assumed", message))
        planes[index] = planes.pop(None)
    elif None in planes:
        planes[0] = planes.pop(None)

    cine_masks = [_split_lesions(study, index, planes.get(index)) for index in range(study.frame_count)]
    cine_findings = [
        FrameFindings(index, measure_lesion_masks(study, masks)) for index, masks in enumerate(cine_masks)
    ]
    largest_areas = [max((lesion.area for lesion in frame.lesions), default=0) for frame in cine_findings]
    index = int(np.argmax(largest_areas))
    provenance = _create_provenance(study)
    provenance["supplied"].append("lesions")
    return create_ultrasound_findings(
        study,
        prepare_frame(study, index)[0],
        cine_masks[index],
        models,
        provenance,
        warnings,
        cine_findings if study.frame_count > 1 else (),
        _list_patches(cine_masks),
    )


def segment_prompt(
    study: UltrasoundStudy,
    frame_index: int,
    models: Models,
    *,
    point: Point | None = None,
    box: Box | None = None,
) -> tuple[Array, float | None]:
    """Segment the lesion at a point or in a box.

    The bundled model is used if the selected one does not take that kind of prompt.

    Args:
        study: The image or cine loop.
        frame_index: The frame to segment.
        models: The source of the lesion model.
        point: (x, y) in pixels of the frame.
        box: A loose box around the lesion. Give either `point` or `box`.

    Returns:
        The boolean mask of the whole frame, and the confidence: an empty mask and None if there is no lesion.

    Raises:
        InputError: If the prompt is outside the scan area.
    """
    model: Model = models.get(UltrasoundLesionTask.name)
    if ("box" if point is None else "point") not in model.task.list_prompt_kinds(model):
        model = model.load_auxiliary(UltrasoundLesionTask.name)
    boxes = None if box is None else [box]
    points = None if point is None else [point]
    detections = segment_frame(model, study, frame_index, boxes, points).detections[:1]
    mask = create_label_array([detection.patch for detection in detections], study.grid.shape) > 0
    return mask, detections[0].confidence if detections else None


def remeasure_frame(
    findings: UltrasoundFindings,
    frame_index: int,
    labels: Array,
    identities: Mapping[int, LesionIdentity],
    models: Models,
) -> UltrasoundFindings:
    """Return `findings` with the lesions of one frame replaced. That frame becomes the reported one.

    Args:
        findings: Findings that hold their study.
        frame_index: The edited frame.
        labels: The frame's label map, in which value i is the lesion with id i.
        identities: The confidence and source of each lesion, by id.
        models: The source of the malignancy model.
    """
    context = require_study_data(findings.context)
    study = context.study
    frame = prepare_frame(study, frame_index)[0]
    masks = {
        lesion_id: LesionMask(patch, assign_scan_area(frame.areas, patch), identities[lesion_id])
        for lesion_id, patch in split_labels(labels).items()
    }
    if findings.rejection is not None and not masks:
        return findings
    warnings = [
        warning for warning in findings.warnings if get_warning_code(warning) not in FRAME_WARNING_CODES
    ]
    cine_findings = findings.frames
    if study.frame_count > 1 and not cine_findings:  # The loop was rejected.
        cine_findings = [FrameFindings(index, []) for index in range(study.frame_count)]
    edited = create_ultrasound_findings(
        study, frame, masks, models, findings.provenance, warnings, cine_findings, context.frame_masks
    )
    if findings.frames and np.array_equal(labels, context.create_labels(frame_index)):
        is_interpolated = findings.frames[frame_index].interpolated
        edited.frames[frame_index] = replace(edited.frames[frame_index], interpolated=is_interpolated)
    # Warnings loaded from Lobule 0.1 have no codes, and so were not removed above.
    return replace(edited, case=findings.case, warnings=list(dict.fromkeys(edited.warnings)))


def _create_provenance(study: UltrasoundStudy) -> Provenance:
    return {
        "lobule": __version__,
        "input_sha256": study.fingerprint,
        "spacing_mm": list(study.grid.spacing) if study.grid.calibrated else None,
        "models": {},
        "box": None,
        "supplied": [],
    }


def _list_study_warnings(study: UltrasoundStudy) -> list[str]:
    warnings = list(study.warnings)
    if study.origin and not study.origin.complete:
        warnings.append(NO_UIDS)
    return warnings


def _create_rejected_findings(
    study: UltrasoundStudy, frame: Frame, rejection: Rejection, models: Models, provenance: Provenance
) -> UltrasoundFindings:
    warnings = _list_study_warnings(study)
    return replace(
        create_ultrasound_findings(study, frame, {}, models, provenance, warnings),
        status="rejected",
        rejection=rejection,
        flags=[],
        warnings=[WarningMessage(rejection.code, rejection.message), *warnings],
        not_run={"lesions": rejection.message},
    )


def _assign_lesion_ids(detections: Sequence[Detection], source: LesionSource) -> dict[int, LesionMask]:
    return {
        lesion_id: LesionMask(detection.patch, detection.area, LesionIdentity(detection.confidence, source))
        for lesion_id, detection in enumerate(detections, 1)
    }


def _list_patches(cine_masks: Sequence[Mapping[int, LesionMask]]) -> list[dict[int, Patch]]:
    return [{lesion_id: mask.patch for lesion_id, mask in masks.items()} for masks in cine_masks]


def _split_lesions(study: UltrasoundStudy, index: int, labels: Array | None) -> dict[int, LesionMask]:
    """Number the largest component of each label first, so that ids survive a correction, then the others."""
    if labels is None:
        return {}
    components = [
        [component.shift_into(patch.box) for component in find_components(patch.mask)]
        for patch in split_labels(labels).values()
    ]
    patches = [group[0] for group in components] + [patch for group in components for patch in group[1:]]
    if len(patches) > MAX_LESION_COUNT:
        raise InputError(f"the lesion mask has over {MAX_LESION_COUNT} separate pieces; remove the specks")
    scan_areas = prepare_frame(study, index)[0].areas
    return {
        lesion_id: LesionMask(patch, assign_scan_area(scan_areas, patch), LesionIdentity(None, "supplied"))
        for lesion_id, patch in enumerate(patches, 1)
    }
