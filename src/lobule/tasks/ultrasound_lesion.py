"""The task `ultrasound-lesion`: segmenting the lesions of one ultrasound frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.core.image import LabelMap
from lobule.core.ultrasound import UltrasoundStudy
from lobule.inference.predictors.resize import ResizePredictor
from lobule.inference.session import sigmoid
from lobule.models.card import CLASSIFIER_STAGE
from lobule.processing.components import (
    Patch,
    create_label_array,
    create_patch,
    fill_holes,
    find_components,
    remove_appendages,
)
from lobule.processing.intensity import to_gray
from lobule.processing.preprocess.resize import (
    create_network_input,
    create_point_input,
    crop_scan_area,
    resize_image,
)
from lobule.processing.prompts import simulate_box_prompt
from lobule.processing.scan_area import create_full_image_area, find_scan_areas
from lobule.tasks.base import Task
from lobule.tasks.inputs import select_frame_index
from lobule.tasks.model import Model
from lobule.tasks.outputs import OutputSpec, Point, Prediction, PredictOptions, PromptKind, Study
from lobule.tasks.registry import register_task

MIN_AREA_FRACTION = 4e-4  # Of the scan area: a lesion of under 1 mm on a typical 40 mm field.
MIN_BOX_PIXELS = 4
MIN_RELATIVE_CONFIDENCE = 0.9  # Of the most confident lesion in the scan area. Weaker ones are mostly false.
POINT_INPUT = "point"  # Among the inputs of the stage `find`, if it was trained with point prompts.
# Fractions of the scan area's longer side.
POINT_TOLERANCE_FRACTION = 0.02  # A point this close to a component selects it.
POINT_BOX_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class Detection:
    """One segmented lesion."""

    patch: Patch  # In pixels of the frame.
    confidence: float
    area: Patch  # The scan area that contains it.


@dataclass(frozen=True, eq=False)
class Frame:
    """One decoded frame, its scan areas and its lesions."""

    index: int
    pixels: Array
    areas: list[Patch]
    has_scan_area: bool  # If False, `areas` is the whole image.
    detections: list[Detection]

    def create_labels(self) -> Array:
        """Return the label map in which value i is the i-th detection, from 1."""
        return create_label_array([detection.patch for detection in self.detections], self.pixels.shape[:2])


class UltrasoundLesionTask(Task):
    """The stage `find` detects lesions in the scan area, and `outline` segments each in a closer view."""

    name = "ultrasound-lesion"
    modality = "ultrasound"
    outputs = (OutputSpec("lesion", "mask", "mask", is_instance_mask=True),)
    stage_names = ("find", "outline")

    def list_prompt_kinds(self, model: Model) -> Sequence[PromptKind]:
        if not model.is_end_to_end:
            return ("box", "point")
        return ("box",) if model.needs_box else ()

    def validate_model(self, model: Model) -> None:
        super().validate_model(model)
        if not model.is_end_to_end:
            model.get_predictor("find", ResizePredictor).load_sessions()

    def predict(self, model: Model, study: Study, options: PredictOptions) -> Prediction:
        assert isinstance(study, UltrasoundStudy)
        index = select_frame_index(study, options.frame_index)
        frame = segment_frame(model, study, index, options.boxes, options.points)
        confidences = {label: detection.confidence for label, detection in enumerate(frame.detections, 1)}
        return Prediction({"lesion": LabelMap(frame.create_labels(), study.grid)}, confidences=confidences)


def prepare_frame(study: UltrasoundStudy, index: int) -> tuple[Frame, Array]:
    """Decode a frame and find its scan areas. Returns it without detections, and its gray pixels."""
    return _create_frame(study, index, study.frame(index))


def segment_frame(
    model: Model,
    study: UltrasoundStudy,
    index: int,
    boxes: Sequence[Box] | None = None,
    points: Sequence[Point] | None = None,
) -> Frame:
    """Return frame `index` with its detections. See `detect_lesions` for `boxes` and `points`."""
    return segment_pixels(model, study, index, study.frame(index), boxes, points)


def segment_pixels(
    model: Model,
    study: UltrasoundStudy,
    index: int,
    pixels: Array,
    boxes: Sequence[Box] | None = None,
    points: Sequence[Point] | None = None,
) -> Frame:
    """Like `segment_frame`, for the already decoded `pixels` of frame `index`."""
    frame, gray = _create_frame(study, index, pixels)
    is_automatic_cine = study.frame_count > 1 and boxes is None and points is None
    if not frame.has_scan_area and (is_automatic_cine or gray.min() == gray.max()):
        return frame  # The probe is off the skin.
    return replace(frame, detections=detect_lesions(model, gray, frame.areas, boxes, points))


def _create_frame(study: UltrasoundStudy, index: int, pixels: Array) -> tuple[Frame, Array]:
    gray = to_gray(pixels)
    scan_areas = find_scan_areas(gray, study.regions)
    return Frame(index, pixels, scan_areas or [create_full_image_area(gray)], bool(scan_areas), []), gray


def detect_lesions(
    model: Model,
    gray: Array,
    scan_areas: Sequence[Patch],
    boxes: Sequence[Box] | None = None,
    points: Sequence[Point] | None = None,
) -> list[Detection]:
    """Segment the lesions of one frame.

    Args:
        model: A model for `ultrasound-lesion`.
        gray: The 8-bit frame.
        scan_areas: The areas to search.
        boxes: A box around each lesion to segment.
        points: An (x, y) point in each lesion to segment.

    Returns:
        Without prompts, all lesions, most confident first. With prompts, one lesion for each box and then
        each point, omitting a prompt with no lesion or with the lesion of an earlier prompt.

    Raises:
        InputError: If a prompt is outside the scan areas.
    """
    if model.is_end_to_end:
        detections = _detect_end_to_end(model, gray, scan_areas, boxes)
    elif boxes is None and points is None:
        detections = [detection for area in scan_areas for detection in _detect_in_area(model, gray, area)]
        detections.sort(key=lambda detection: -detection.confidence)
    else:
        prompted = [_segment_box(model, gray, scan_areas, box) for box in boxes or ()]
        prompted += [_segment_point(model, gray, scan_areas, point) for point in points or ()]
        detections = _remove_overlaps([detection for detection in prompted if detection is not None])
    if (classifier := model.classifier) is None:
        return detections
    return [detection for detection in detections if _has_tumor(classifier, gray, detection.area)]


def _remove_overlaps(detections: Sequence[Detection]) -> list[Detection]:
    """Assign shared pixels to the earlier detection, and drop one that loses most of its pixels."""
    retained: list[Detection] = []
    for detection in detections:
        mask = detection.patch.mask.copy()
        for earlier in retained:
            mask &= ~earlier.patch.crop_to_box(detection.patch.box)
        if 2 * np.count_nonzero(mask) > detection.patch.area:
            retained.append(replace(detection, patch=create_patch(mask).shift_into(detection.patch.box)))
    return retained


def _detect_in_area(model: Model, gray: Array, area: Patch) -> list[Detection]:
    finder = model.get_predictor("find", ResizePredictor)
    pixels = crop_scan_area(gray, area)
    bounds = Box.from_shape(pixels.shape)
    inputs = create_network_input(pixels, bounds, finder.preprocessing.size, None)
    view_logits, (presence_logit,) = finder.run_graphs(inputs)
    presence = float(sigmoid(presence_logit))
    if presence < model.card.min_confidence:
        return []
    logits = resize_image(view_logits[0, 0], pixels.shape)
    min_pixel_count = MIN_AREA_FRACTION * bounds.area
    unassigned = area.mask.copy()
    candidates = [
        (presence * _compute_mean_probability(logits, patch), patch)
        for patch in find_components((logits > 0) & unassigned)
        if patch.area >= min_pixel_count
    ]
    detections: list[Detection] = []
    for confidence, candidate in sorted(candidates, key=lambda candidate: -candidate[0]):
        if confidence < model.card.min_confidence:
            break
        if detections and confidence < MIN_RELATIVE_CONFIDENCE * detections[0].confidence:
            break
        patch = _refine_mask(model, pixels, candidate, unassigned)
        if patch is not None and patch.area >= min_pixel_count:
            patch = remove_appendages(patch)
            unassigned[patch.box.slices] &= ~patch.mask
            detections.append(Detection(patch.shift_into(area.box), confidence, area))
    return detections


def _refine_mask(model: Model, pixels: Array, coarse: Patch, allowed_mask: Array) -> Patch | None:
    """Segment the lesion `coarse` again in a box view, within `allowed_mask`. None if the view has none."""
    box = simulate_box_prompt(coarse, Box.from_shape(pixels.shape))
    logits = model.get_predictor("outline", ResizePredictor).compute_box_logits(pixels, box)
    components = [patch.shift_into(box) for patch in find_components((logits > 0) & allowed_mask[box.slices])]
    if not components:
        return None
    refined = fill_holes(max(components, key=coarse.count_overlap))
    return Patch(refined.box, refined.mask & allowed_mask[refined.box.slices])


def _segment_box(model: Model, gray: Array, scan_areas: Sequence[Patch], box: Box) -> Detection | None:
    area, area_box = locate_box(scan_areas, box)
    outliner = model.get_predictor("outline", ResizePredictor)
    logits = outliner.compute_box_logits(crop_scan_area(gray, area), area_box)
    components = find_components((logits > 0) & area.mask[area_box.slices])
    if not components:
        return None
    patch = fill_holes(components[0])
    confidence = _compute_mean_probability(logits, patch)
    return Detection(patch.shift_into(area_box).shift_into(area.box), confidence, area)


def _segment_point(model: Model, gray: Array, scan_areas: Sequence[Patch], point: Point) -> Detection | None:
    area, (x, y) = locate_point(scan_areas, point)
    finder = model.get_predictor("find", ResizePredictor)
    pixels = crop_scan_area(gray, area)
    bounds = Box.from_shape(pixels.shape)
    if POINT_INPUT in finder.stage.inputs:
        inputs = create_point_input(pixels, (x, y), finder.preprocessing.size)
    else:
        inputs = create_network_input(pixels, bounds, finder.preprocessing.size, None)
    logits = resize_image(finder.run_graphs(inputs)[0][0, 0], pixels.shape)
    coarse = _find_component_near((logits > 0) & area.mask, x, y)
    if coarse is None:
        # The user asserts a lesion where the whole view shows none. Search a box view around the point.
        radius = max(MIN_BOX_PIXELS, round(POINT_BOX_FRACTION * max(pixels.shape) / 2))
        box = Box(x - radius, y - radius, x + radius, y + radius).intersect(bounds)
        logits = np.full(pixels.shape, -np.inf, np.float32)
        logits[box.slices] = model.get_predictor("outline", ResizePredictor).compute_box_logits(pixels, box)
        coarse = _find_component_near((logits > 0) & area.mask, x, y)
    if coarse is None:
        return None
    patch = _refine_mask(model, pixels, coarse, area.mask) or coarse
    return Detection(patch.shift_into(area.box), _compute_mean_probability(logits, coarse), area)


def _find_component_near(mask: Array, x: int, y: int) -> Patch | None:
    """Return the component of `mask` with the most pixels within the point tolerance of (x, y), if any."""
    radius = round(POINT_TOLERANCE_FRACTION * max(mask.shape))
    neighborhood = Box(x - radius, y - radius, x + radius + 1, y + radius + 1)
    components = [patch for patch in find_components(mask) if patch.crop_to_box(neighborhood).any()]
    return max(components, key=lambda patch: patch.crop_to_box(neighborhood).sum(), default=None)


def _compute_mean_probability(logits: Array, patch: Patch) -> float:
    return float(sigmoid(logits[patch.box.slices][patch.mask]).mean())


def _detect_end_to_end(
    model: Model, gray: Array, scan_areas: Sequence[Patch], boxes: Sequence[Box] | None
) -> list[Detection]:
    from lobule.processing.preprocess.slices import as_volume

    if model.needs_box != (boxes is not None):
        advice = (
            "with boxes; give --box or --prompted" if model.needs_box else "without boxes, and takes none"
        )
        raise InputError(f"{model.card.name} was trained {advice}")
    regions: Sequence[tuple[Patch, Box | None]] = (
        [(area, None) for area in scan_areas] if boxes is None else [locate_box(scan_areas, b) for b in boxes]
    )

    def compute_logits(pixels: Array, box: Box | None = None) -> Array:
        return model.predict_logits({"image": as_volume(pixels)}, box=box)["lesion"].array[0]

    if model.card.stages[0].preprocessing.view == "tiles":
        # An nnU-Net was trained on whole images, not on their scan areas.
        image_logits = compute_logits(gray)
        area_logits = [image_logits[area.box.slices] for area, _ in regions]
    else:
        area_logits = [compute_logits(crop_scan_area(gray, area), box) for area, box in regions]
    detections = []
    for (area, _), logits in zip(regions, area_logits, strict=True):
        for patch in find_components((logits > 0) & area.mask):
            if patch.area >= MIN_AREA_FRACTION * area.box.area:
                confidence = _compute_mean_probability(logits, patch)
                detections.append(Detection(patch.shift_into(area.box), confidence, area))
    return sorted(detections, key=lambda detection: -detection.confidence)


def _has_tumor(classifier: Model, gray: Array, area: Patch) -> bool:
    from lobule.processing.preprocess.slices import as_volume

    logits = classifier.predict_logits({"image": as_volume(crop_scan_area(gray, area))})[CLASSIFIER_STAGE]
    return bool(logits.array.max() > 0)


def locate_box(scan_areas: Sequence[Patch], box: Box) -> tuple[Patch, Box]:
    """Return the scan area that contains most of `box`, and the box in that area's pixels.

    Raises:
        InputError: If the box overlaps every scan area by less than `MIN_BOX_PIXELS` on an axis.
    """
    area = max(scan_areas, key=lambda area: area.box.intersect(box).area)
    area_box = box.intersect(area.box).relative_to(area.box)
    if min(area_box.width, area_box.height) < MIN_BOX_PIXELS:
        raise InputError(
            f"the box {tuple(box)} covers less than {MIN_BOX_PIXELS} pixels each way of the scan area "
            f"{tuple(area.box)}; give X0 Y0 X1 Y1 in pixels from the top left corner"
        )
    return area, area_box


def locate_point(scan_areas: Sequence[Patch], point: Point) -> tuple[Patch, tuple[int, int]]:
    """Return the scan area that contains the (x, y) `point`, and the point in that area's pixels.

    Raises:
        InputError: If no scan area contains `point`.
    """
    if np.isfinite(point).all():
        x, y = round(point[0]), round(point[1])
        for area in scan_areas:
            if area.crop_to_box(Box(x, y, x + 1, y + 1)).any():
                return area, (x - area.box.x0, y - area.box.y0)
    raise InputError(
        f"the point {tuple(point)} is outside the scan area {tuple(scan_areas[0].box)}; "
        "give X Y in pixels from the top left corner"
    )


def assign_scan_area(scan_areas: Sequence[Patch], patch: Patch) -> Patch:
    """Return the scan area that contains most of a supplied mask, extended to contain all of it."""
    area = max(scan_areas, key=lambda area: area.box.intersect(patch.box).area)
    if area.box.intersect(patch.box) == patch.box:
        return area
    corners = np.array([area.box, patch.box])
    box = Box(*corners.min(axis=0)[:2].tolist(), *corners.max(axis=0)[2:].tolist())
    return Patch(box, area.crop_to_box(box) | patch.crop_to_box(box))


register_task(UltrasoundLesionTask())
