"""The task `mri-breast`: masks of each breast and of its fibroglandular tissue (FGT)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.core.mri import MriStudy, Series, Volume
from lobule.core.ultrasound import Side
from lobule.core.warnings import WarningMessage
from lobule.inference.predictors.volume import VolumePredictor
from lobule.processing.filters import blur_volume, label_components_3d
from lobule.processing.preprocess.volume import (
    CONTEXT_CHANNELS,
    blur_mask,
    compute_bounding_slices,
    create_fgt_inputs,
    normalize_intensities,
)
from lobule.processing.resampling import resample_image
from lobule.processing.sides import compute_side_flags, find_midline
from lobule.tasks.base import Task
from lobule.tasks.model import Model, load_model
from lobule.tasks.outputs import OutputSpec, Prediction, PredictOptions, Study
from lobule.tasks.registry import register_task

if TYPE_CHECKING:
    from lobule.datasets.manifest import ManifestRow
    from lobule.tasks.cases import Case

SIDES: dict[int, Side] = {1: "right", 2: "left"}
MIN_IMPLANT_LOGIT = 2.0  # the median over a component; smooth fat and large tumours score below this
MIN_IMPLANT_EVIDENCE = 500  # a component's mean logit × its ml; dense FGT can score high, but in small parts
BODY_INTENSITY = 0.2  # normalized; separates the body from air
MAX_AIR_FRACTION = 0.1  # of the median signal in the breast mask
FGT_CONTEXT_MM = 8  # around the breasts, for the FGT network
FGT_MIN_DEPTH_MM = 4.0  # below the surface of the breast mask, for a network without context
MIN_DEPTH_LEVEL = 0.3  # of the depth channel, which is about 0.5 at the surface of the breast mask
ONE_SIGMA_LEVEL = 0.84  # the value of a blurred mask at a depth of one sigma
SIDE_OFFSET_RANGE_MM = (30, 170)  # the plausible distance of a breast's center from x = 0


@dataclass(frozen=True, eq=False)
class Breasts:
    """Both breasts of a study.

    Attributes:
        mask: On the image's grid. 1 is the right breast and 2 the left.
        coarse: The same on the network's grid, for uses that need no exact boundary.
        flags: For each side in the field of view.
        midline: The LPS x coordinate between the sides.
    """

    mask: LabelMap
    coarse: LabelMap
    flags: dict[Side, list[str]]
    midline: float

    def side_of(self, x: float) -> Side:
        """Return the side of the LPS coordinate `x`."""
        if len(self.flags) == 1:
            return next(iter(self.flags))
        return "left" if x > self.midline else "right"


def select_anatomical_volume(model: Model, study: MriStudy) -> tuple[Series, Volume, list[str]]:
    """Select the volume on which `model` measures density.

    Returns:
        The series, the volume, and a warning if its fat suppression differs from the model's training data.
    """
    series, volume = study.get_anatomical_volume()
    if not model.is_end_to_end:
        return series, volume, []
    expects_bright_fat = model.inputs == ["t1"]
    if expects_bright_fat and study.get_usable_series("t1"):
        series = study.get_usable_series("t1")[0]
        volume = series.volumes[0]
    if series.protocol.fat_suppressed != expects_bright_fat:
        return series, volume, []
    message = (
        f"Series {series.number} {'is' if expects_bright_fat else 'is not'} fat suppressed, and "
        f"{model.card.name} was trained on '{model.inputs[0]}'; its density may be wrong."
    )
    return series, volume, [WarningMessage("fat_suppression_mismatch", message)]


def threshold_logits(logits: Image, grid: Grid) -> tuple[tuple[slice, ...], Array]:
    """Return a window of `grid` around the positive `logits`, and their mask within that window."""
    positive = Image(logits.array > 0, logits.grid)
    window = compute_bounding_slices(positive, grid, 2 * max(logits.grid.spacing))
    if not positive.array.any() or any(axis_slice.start >= axis_slice.stop for axis_slice in window):
        window = (slice(0, 1),) * 3
    return window, resample_image(logits, grid.crop(window)).array > 0


def find_breasts(model: Model, image: Image) -> Breasts:
    """Segment the breasts in the T1-weighted `image`, without implants, and assign their sides."""
    if model.is_end_to_end:
        # Such a model predicts neither sides nor implants, so those come from the bundled model.
        return _replace_breast_mask(find_breasts(model.load_auxiliary("mri-breast"), image), model, image)
    predictor = model.get_predictor("breast", VolumePredictor)
    grid = predictor.compute_grid(image.grid)
    signal = normalize_intensities([image], grid)
    logits, implant_logits = predictor.compute_logits(signal)
    implant_mask = _find_implants(implant_logits, grid)
    # A rejected implant candidate is breast tissue.
    logits = np.where(implant_mask | (implant_logits <= 0), logits, np.maximum(logits, implant_logits))
    logits = _exclude_air(logits, signal[0])
    canonical = grid.to_canonical()
    body, breast, implant = (
        resample_image(LabelMap(mask, grid), canonical).array
        for mask in (signal[0] > BODY_INTENSITY, logits > 0, implant_mask)
    )
    midline, is_bilateral = find_midline(body, breast, canonical)
    x = canonical.compute_coordinates(0)
    side_regions = {1: x <= midline, 2: x > midline}
    if not is_bilateral:
        label = max(side_regions, key=lambda label: np.count_nonzero(breast & side_regions[label]))
        side_regions = {label: np.ones(canonical.shape, bool)}

    labels = np.zeros(canonical.shape, np.uint8)
    flags = {}
    for label, side_region in side_regions.items():
        component = _fill_largest_component((breast | implant) & side_region)
        side_flags = compute_side_flags(component & ~implant, component & implant, canonical)
        if "absent" not in side_flags:
            labels[component & ~implant] = label
        if not is_bilateral and not _is_side_plausible(x[component], image.grid):
            side_flags.append("side_uncertain")
        flags[SIDES[label]] = side_flags
    coarse = resample_image(LabelMap(labels, canonical), grid)
    signed_logits = np.where(coarse.array > 0, np.maximum(logits, 0.1), -np.abs(logits).clip(min=0.1))
    window, window_mask = threshold_logits(Image(signed_logits, grid), image.grid)
    mask = np.zeros(image.grid.shape, np.uint8)
    mask[window] = _label_sides(window_mask, image.grid.crop(window), list(flags), midline)
    return Breasts(LabelMap(mask, image.grid), coarse, flags, midline)


def find_fgt(model: Model, image: Image, breasts: Breasts, fat_suppressed: bool | None) -> LabelMap:
    """Segment the FGT of `breasts` in `image`, with the labels of `breasts.mask`."""
    if model.is_end_to_end:
        logits = model.predict_logits(dict.fromkeys(model.inputs, image), breasts.mask, stages=["fgt"])["fgt"]
        return LabelMap((logits.array > 0) * breasts.mask.array, image.grid)
    predictor = model.get_predictor("fgt", VolumePredictor)
    mask = np.zeros(image.grid.shape, np.uint8)
    if not breasts.coarse.array.any():
        return LabelMap(mask, image.grid)
    grid = predictor.compute_grid(image.grid)
    grid = grid.crop(compute_bounding_slices(breasts.coarse, grid, FGT_CONTEXT_MM))
    has_context = CONTEXT_CHANNELS[0] in predictor.stage.inputs
    inputs = create_fgt_inputs(image, grid, breasts.coarse, fat_suppressed, has_context)
    if has_context:
        roi_mask = inputs[-1] >= MIN_DEPTH_LEVEL
    else:
        # One slice that grazes the skin or the chest wall cannot distinguish them from FGT.
        roi_mask = blur_mask(breasts.coarse, grid, FGT_MIN_DEPTH_MM) >= ONE_SIGMA_LEVEL
    # The network predicts the FGT fraction of each voxel, so that is what is interpolated.
    signed_fractions = np.tanh(predictor.compute_logits(inputs, roi_mask)[0] / 2)
    signed_fractions[~roi_mask] = -1
    window, window_mask = threshold_logits(Image(signed_fractions, grid), image.grid)
    mask[window] = window_mask * breasts.mask.array[window]
    return LabelMap(mask, image.grid)


def _exclude_air(logits: Array, signal: Array) -> Array:
    """Make `logits` negative where there is almost no signal, since noise in the lungs resembles dark fat."""
    if not (logits > 0).any():
        return logits
    is_air = blur_volume(signal, 1) < MAX_AIR_FRACTION * np.median(signal[logits > 0])
    return np.where(is_air, -np.abs(logits), logits)


def _find_implants(logits: Array, grid: Grid) -> Array:
    labels, windows = label_components_3d(logits > 0)
    implant_mask = np.zeros(logits.shape, bool)
    for label, window in enumerate(windows, 1):
        component = labels[window] == label
        values = logits[window][component]
        if values.sum() * grid.voxel_ml >= MIN_IMPLANT_EVIDENCE and np.median(values) >= MIN_IMPLANT_LOGIT:
            implant_mask[window] |= component
    return implant_mask


def _is_side_plausible(breast_x: Array, grid: Grid) -> bool:
    """Return whether the origin of `grid` is the scanner's, so that `breast_x` identifies a side."""
    min_offset, max_offset = SIDE_OFFSET_RANGE_MM
    has_origin = bool(grid.affine[:3, 3].any())
    return has_origin and (not len(breast_x) or min_offset < abs(float(breast_x.mean())) < max_offset)


def _label_sides(mask: Array, grid: Grid, sides: Sequence[Side], midline: float) -> Array:
    """Convert a boolean mask to 1 on the right and 2 on the left."""
    is_left = grid.compute_coordinates(0) > midline if len(sides) > 1 else np.bool_("left" in sides)
    return mask.view(np.uint8) << is_left.view(np.uint8)


def _replace_breast_mask(bundled: Breasts, model: Model, image: Image) -> Breasts:
    logits = model.predict_logits(dict.fromkeys(model.inputs, image), stages=["breast"])["breast"]
    labels = _label_sides(logits.array > 0, image.grid, list(bundled.flags), bundled.midline)
    flags = {
        side: bundled.flags[side] if (labels == label).any() else ["absent"]
        for label, side in SIDES.items()
        if side in bundled.flags
    }
    mask = LabelMap(labels, image.grid)
    return Breasts(mask, resample_image(mask, bundled.coarse.grid), flags, bundled.midline)


def _fill_largest_component(mask: Array) -> Array:
    """Return the largest connected component of `mask`, with its cavities filled."""
    labels, windows = label_components_3d(mask)
    if not windows:
        return mask
    component = labels == 1 + np.bincount(labels.ravel())[1:].argmax()
    background, _ = label_components_3d(np.pad(~component, 1, constant_values=True), diagonal=False)
    return (background != background[0, 0, 0])[1:-1, 1:-1, 1:-1]


def find_breast_roi(row: "ManifestRow", model: Model | None = None) -> LabelMap | None:
    """Return the bundled model's coarse breast mask for a manifest row, or None for a single slice.

    Args:
        row: An MRI row.
        model: The model that needs the mask. The bundled model runs with its threads and device.
    """
    from lobule.datasets.samples import is_crop, read_study

    if is_crop(row):
        return None
    breast_model = load_model("mri-breast") if model is None else model.load_auxiliary("mri-breast")
    return find_breasts(breast_model, read_study(row).get_anatomical_volume()[1].load()).coarse


class BreastDensityTask(Task):
    """Masks of the breasts and their FGT, in which 1 is the right side and 2 the left."""

    name = "mri-breast"
    modality = "mri"
    outputs = (
        OutputSpec("breast", "mask", "breast_mask"),
        OutputSpec("fgt", "mask", "fgt_mask", "_fgt", is_required=False),
    )
    labels = {1: "right", 2: "left"}

    def open_case(self, row: "ManifestRow", input_names: Sequence[str] = ()) -> "Case":
        from lobule.tasks.cases import AnatomyCase

        return AnatomyCase(row)

    def predict(self, model: Model, study: Study, options: PredictOptions) -> Prediction:
        assert isinstance(study, MriStudy)
        series, volume, _ = select_anatomical_volume(model, study)
        image = volume.load()
        breasts = find_breasts(model, image)
        masks = {
            "breast": breasts.mask,
            "fgt": find_fgt(model, image, breasts, series.protocol.fat_suppressed),
        }
        grid = study.get_anatomical_volume()[1].grid
        return Prediction(
            {name: LabelMap(resample_image(mask, grid).array, grid) for name, mask in masks.items()}
        )


register_task(BreastDensityTask())
