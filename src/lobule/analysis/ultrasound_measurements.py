"""From the lesion masks of an ultrasound study to its findings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from lobule.analysis.models import Models
from lobule.analysis.ultrasound_checks import create_frame_warnings, find_flags
from lobule.analysis.ultrasound_context import UltrasoundContext
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.core.findings import FrameFindings, Lesion, LesionIdentity
from lobule.core.image import LabelMap
from lobule.core.provenance import Provenance
from lobule.core.ultrasound import UltrasoundStudy
from lobule.measure.descriptors import describe_lesion
from lobule.measure.lesions import measure_lesion
from lobule.processing.components import Patch, create_label_array
from lobule.processing.intensity import to_gray
from lobule.tasks.ultrasound_lesion import Frame
from lobule.tasks.ultrasound_malignancy import UltrasoundMalignancyTask, score_malignancy


class LesionMask(NamedTuple):
    """A lesion before measurement."""

    patch: Patch
    scan_area: Patch
    identity: LesionIdentity


def measure_lesion_masks(study: UltrasoundStudy, masks: Mapping[int, LesionMask]) -> list[Lesion]:
    """Return the size, depth and orientation of each of `masks`, whose keys are lesion ids."""
    lesions = []
    for lesion_id, (patch, scan_area, identity) in masks.items():
        grid = study.grid_at(patch.box)
        lesion = measure_lesion(patch, scan_area, grid, lesion_id, identity.confidence, study.side)
        lesions.append(replace(lesion, source=identity.source))
    return lesions


def create_ultrasound_findings(
    study: UltrasoundStudy,
    frame: Frame,
    masks: Mapping[int, LesionMask],
    models: Models,
    provenance: Provenance,
    warnings: Sequence[str],
    cine_findings: Sequence[FrameFindings] = (),
    cine_masks: Sequence[Mapping[int, Patch]] = (),
) -> UltrasoundFindings:
    """Measure, describe and score the lesions of the reported frame.

    Args:
        study: The image or cine loop.
        frame: The frame to report. Its detections are not used.
        masks: The lesions of `frame`, by id.
        models: The source of the malignancy model, which is loaded only if there is a lesion.
        provenance: The provenance to record, to which the malignancy model is added.
        warnings: The warnings that do not depend on the frame.
        cine_findings: For a cine loop, the findings of every frame. Those of `frame` are replaced.
        cine_masks: For a cine loop, the masks of every frame by lesion id. Those of `frame` are replaced.
    """
    lesions = measure_lesion_masks(study, masks)
    gray = to_gray(frame.pixels)
    for index, (patch, scan_area, identity) in enumerate(masks.values()):
        descriptors = describe_lesion(gray, patch, scan_area, study.grid_at(patch.box).spacing)
        if identity.source != "supplied":
            # On the model's masks, this label agrees with radiologists at a Cohen's kappa below 0.4.
            descriptors = replace(descriptors, posterior_features=None)
        model = models.get(UltrasoundMalignancyTask.name)
        malignancy = score_malignancy(model, gray, patch, scan_area)
        lesions[index] = replace(lesions[index], descriptors=descriptors, malignancy=round(malignancy, 3))
        identities = provenance["models"] | {model.task.name: model.directory.get_identity()}
        provenance = {**provenance, "models": identities}

    frames = list(cine_findings)
    if frames:
        frames[frame.index] = FrameFindings(frame.index, lesions)
    frame_masks = list(cine_masks) or [{} for _ in range(study.frame_count)]
    frame_masks[frame.index] = {lesion_id: mask.patch for lesion_id, mask in masks.items()}
    scan_mask = create_label_array(frame.areas, study.grid.shape) > 0
    context = UltrasoundContext(study, frame.pixels, scan_mask, frame_masks)
    flags = find_flags(study, frame)
    return UltrasoundFindings(
        case=study.name,
        modality=study.modality,
        lesions=lesions,
        flags=flags,
        warnings=[*warnings, *create_frame_warnings(study, frame, flags, lesions)],
        scanner=study.scanner,
        voxel_size_mm=study.grid.voxel_size_mm,
        frame=frame.index,
        frames=frames,
        scan_areas=[area.box for area in frame.areas],
        provenance=provenance,
        origin=study.origin,
        mask=LabelMap(context.create_labels(frame.index), study.grid),
        context=context,
    )
