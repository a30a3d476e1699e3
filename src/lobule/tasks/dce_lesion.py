"""The task `dce-lesion`: the enhancing lesions of a DCE study."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.core.mri import MriOptions, MriStudy, Phase
from lobule.core.parallel import map_ordered
from lobule.datasets.samples import load_mri_channels
from lobule.inference.predictors.volume import VolumePredictor
from lobule.inference.session import sigmoid
from lobule.measure.kinetics import PhaseSelection, select_phases
from lobule.models.card import CLASSIFIER_STAGE
from lobule.processing.filters import label_components_3d
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.processing.registration import correct_motion
from lobule.processing.resampling import read_window, resample_image
from lobule.tasks.base import Task
from lobule.tasks.breast_density import Breasts, find_breasts
from lobule.tasks.lesion_detection import (
    LesionCandidate,
    detect_lesions,
    segment_lesion,
    split_positive_logits,
)
from lobule.tasks.model import Model
from lobule.tasks.outputs import OutputSpec, Prediction, PredictOptions, PromptKind, Study
from lobule.tasks.registry import register_task

if TYPE_CHECKING:
    from lobule.datasets.manifest import ManifestRow
    from lobule.tasks.cases import Case

CONTEXT_MM = 12  # around the breasts, for the network and the motion correction


@dataclass(frozen=True, eq=False)
class LesionSearch:
    """The lesions of a study, and the images in which they were found.

    Attributes:
        timing: The selected phases.
        images: Those phases by index, motion-corrected and cropped to the breasts.
        motion: The displacement of each corrected phase in mm.
        found: In the order of their labels.
        labels: On the grid of `images`. Value i is lesion i.
        mask: The same on the grid of the first post-contrast phase.
    """

    timing: PhaseSelection
    images: dict[int, Image]
    motion: dict[int, float]
    found: list[LesionCandidate]
    labels: LabelMap
    mask: LabelMap


def read_phase_windows(
    phases: Sequence[Phase], indices: Sequence[int], window: tuple[slice, ...], correct: bool
) -> tuple[dict[int, Image], dict[int, float]]:
    """Read `window` of the phases at `indices`, and of phase 1, on the grid of phase 1.

    Returns:
        The images by index and, if `correct` is true, the motion in mm that was removed from each.
    """
    grid = phases[1].volume.grid
    images = {
        index: Image(read_window(phases[index].volume, grid, window), grid.crop(window))
        for index in {1, *indices}
    }
    moving_indices = sorted(set(images) - {1}) if correct else []
    results = map_ordered(lambda index: correct_motion(images[1], images[index]), moving_indices)
    motion = {}
    for index, result in zip(moving_indices, results, strict=True):
        images[index], motion[index] = result
    return images, motion


def find_lesions(model: Model, phases: Sequence[Image], breast: LabelMap | None) -> list[LesionCandidate]:
    """Run `detect_lesions` with the network and the confidence threshold of `model`."""
    return detect_lesions(
        model.get_predictor("lesion", VolumePredictor), phases, breast, model.card.min_confidence
    )


def segment_prompted_lesion(
    model: Model,
    phases: Sequence[Image],
    point_mm: Sequence[float] | None = None,
    box_mm: Sequence[float] | None = None,
) -> LesionCandidate | None:
    """Run `segment_lesion` with `model`, or with the bundled model if `model` takes no prompts."""
    if model.is_end_to_end:
        model = model.load_auxiliary("dce-lesion")
    return segment_lesion(model.get_predictor("lesion", VolumePredictor), phases, point_mm, box_mm)


def create_lesion_labels(lesions: Sequence[LesionCandidate], grid: Grid) -> LabelMap:
    """Number `lesions` from 1 in a label map. Where they overlap, the lower number is retained."""
    labels = np.zeros(grid.shape, np.uint8 if len(lesions) < 256 else np.uint16)
    for label, lesion in reversed(list(enumerate(lesions, 1))):
        labels[lesion.window][lesion.mask] = label
    return LabelMap(labels, grid)


def find_study_lesions(
    model: Model, study: MriStudy, breasts: Breasts, options: MriOptions | None = None
) -> LesionSearch:
    """Select and register the phases of `study`, and find the lesions within `breasts`.

    Raises:
        InputError: If the study has no usable DCE series.
    """
    options = options or MriOptions()
    grid = study.require_phases()[1].volume.grid
    timing, images, motion = _read_selected_phases(
        study, compute_bounding_slices(breasts.coarse, grid, CONTEXT_MM), options
    )
    window_grid = images[1].grid

    def predict_stage(source: Model, stage: str) -> Image:
        return source.predict_logits(load_mri_channels(study, source.inputs, options), breasts.coarse)[stage]

    if model.is_end_to_end:
        logits = resample_image(predict_stage(model, "lesion"), window_grid)
        lesions = split_positive_logits(logits, breasts.coarse)
    else:
        lesions = find_lesions(model, [images[index] for index in timing.indices], breasts.coarse)
    if model.classifier is not None:
        presence = predict_stage(model.classifier, CLASSIFIER_STAGE)
        is_positive = resample_image(LabelMap(presence.array > 0, presence.grid), window_grid).array
        lesions = [lesion for lesion in lesions if is_positive[lesion.window][lesion.mask].any()]
    labels = create_lesion_labels(lesions, window_grid)
    return LesionSearch(timing, images, motion, lesions, labels, resample_image(labels, grid))


def _read_selected_phases(
    study: MriStudy, window: tuple[slice, ...], options: MriOptions
) -> tuple[PhaseSelection, dict[int, Image], dict[int, float]]:
    timing = select_phases([phase.time for phase in study.phases], options.early, options.late)
    return timing, *read_phase_windows(study.phases, timing.indices, window, options.correct_motion)


def _segment_points(
    model: Model, phases: Sequence[Image], points_mm: Sequence[Sequence[float]]
) -> list[LesionCandidate]:
    lesions = (segment_prompted_lesion(model, phases, point_mm) for point_mm in points_mm)
    return [lesion for lesion in lesions if lesion is not None]


def _create_prediction(mask: LabelMap, lesions: Sequence[LesionCandidate]) -> Prediction:
    confidences = {label: lesion.confidence for label, lesion in enumerate(lesions, 1)}
    return Prediction({"lesion": mask}, confidences=confidences)


def _label_positive_logits(logits: Image) -> Prediction:
    """Number the connected components of an end-to-end model's mask, without filtering them."""
    labels, windows = label_components_3d(logits.array > 0)
    confidences = {
        label: float(sigmoid(logits.array[window][labels[window] == label]).mean())
        for label, window in enumerate(windows, 1)
    }
    return Prediction({"lesion": LabelMap(labels, logits.grid)}, confidences=confidences)


class DceLesionTask(Task):
    """A mask of the enhancing lesions, on the grid of the first post-contrast phase."""

    name = "dce-lesion"
    modality = "mri"
    outputs = (OutputSpec("lesion", "mask", "mask", is_instance_mask=True),)

    def list_prompt_kinds(self, model: Model) -> Sequence[PromptKind]:
        return () if model.is_end_to_end else ("point",)

    def open_case(self, row: "ManifestRow", input_names: Sequence[str] = ()) -> "Case":
        from lobule.datasets.samples import is_crop
        from lobule.tasks.cases import CropCase, DceCase

        return CropCase(row) if is_crop(row) else DceCase(row)

    def predict(self, model: Model, study: Study, options: PredictOptions) -> Prediction:
        assert isinstance(study, MriStudy)
        phases = study.require_phases()
        if options.points is not None:
            whole_window = tuple(slice(0, size) for size in phases[1].volume.grid.shape)
            timing, images, _ = _read_selected_phases(study, whole_window, options.mri)
            lesions = _segment_points(model, [images[index] for index in timing.indices], options.points)
            return _create_prediction(create_lesion_labels(lesions, images[1].grid), lesions)

        def find_study_breasts() -> Breasts:
            return find_breasts(model.load_auxiliary("mri-breast"), phases[0].volume.load())

        if not model.is_end_to_end:
            search = find_study_lesions(model, study, find_study_breasts(), options.mri)
            return _create_prediction(search.mask, search.found)
        breast = find_study_breasts().coarse if model.needs_breast else None
        logits = model.predict_logits(load_mri_channels(study, model.inputs, options.mri), breast)["lesion"]
        return _label_positive_logits(resample_image(logits, phases[1].volume.grid))

    def predict_case(self, model: Model, case: "Case", options: PredictOptions) -> Prediction:
        from lobule.datasets.samples import read_channels, read_phases
        from lobule.processing.preprocess.resize import resize_image

        if case.grid.ndim == 3:
            return super().predict_case(model, case, options)
        if model.is_end_to_end:
            logits = model.predict_logits(read_channels(case.row, model.inputs))["lesion"].array[0]
            rows, columns = case.grid.shape
            mask = resize_image(logits, (rows, columns)) > 0
            return Prediction({"lesion": LabelMap(mask.view(np.uint8), case.grid)})
        phases = read_phases(case.row)
        if options.points is None:
            lesions = find_lesions(model, phases, None)
        else:
            points_mm = [
                phases[0].grid.to_patient(np.array([*point, 0])).tolist() for point in options.points
            ]
            lesions = _segment_points(model, phases, points_mm)
        labels = create_lesion_labels(lesions, phases[0].grid).array[0]
        return _create_prediction(LabelMap(labels, case.grid), lesions)


register_task(DceLesionTask())
