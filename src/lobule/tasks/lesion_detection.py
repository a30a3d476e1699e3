"""Postprocessing of `dce-lesion`: from a network's logits to separate lesions.

A slice network proposes regions in the acquisition plane. Each region is predicted again in the two other
planes, where skin, vessels and sheets of FGT no longer resemble a mass, and the three logits are averaged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.inference.predictors.volume import VolumePredictor
from lobule.inference.session import sigmoid
from lobule.processing.components import Patch, fill_holes
from lobule.processing.filters import blur_volume, dilate_volume, find_mask_window, label_components_3d
from lobule.processing.preprocess.volume import (
    POINT_CHANNEL,
    create_point_channel,
    move_axis_first,
    normalize_intensities,
)
from lobule.processing.resampling import resample_image
from lobule.tasks.breast_density import threshold_logits

Window = tuple[slice, ...]

SEARCH_MARGIN_MM = 5  # beyond the breast mask, for tumours that reach the skin or the chest wall
PLANE_CONTEXT_MM = 20  # around a region, in the two other planes
PROMPT_RADIUS_MM = 70  # the half-width of the window that is searched around a point
MIN_LESION_ML = 0.065  # a 5 mm sphere; BI-RADS calls anything smaller a focus
MIN_LESION_MM2 = 5  # in a single slice, which may cut the edge of a lesion
MIN_CROSS_SECTION_MM2 = 10  # the mean along the longest axis; that of a 3.5 mm vessel
EDGE_LOGIT = -1.0  # below 0, which retains more of a diffuse tumour at the same Dice
PROMPT_GAP_MM = 3  # The parts of a prompted lesion lie at most twice this far apart.
MAX_PROMPT_OFFSET = 6  # the most that is added to the logits at a prompt
SMOOTHING_MM = 1.5  # the Gaussian sigma that removes thin structures from a lesion's core
CORE_FRACTION = 0.2  # of the peak logit; the smoothed logit at the edge of the core
MAX_CORE_LOGIT = 2.0
GROWTH_MM = 4  # A lesion ends this far from its core, so that it does not extend along vessels.
# A slice network that is not multiplanar cannot tell FGT from a faint lesion, and its mask is too tight.
SINGLE_PLANE_EDGE_LOGIT = -2.0
SINGLE_PLANE_HIGH_CONFIDENCE = (
    0.85  # Its lower findings are retained only if nearly as confident as its best.
)
SINGLE_PLANE_CONFIDENCE_MARGIN = 0.1
CONFIDENCE_TEMPERATURE = 2  # divides the peak logit, which would otherwise saturate the sigmoid


@dataclass(frozen=True, eq=False)
class LesionCandidate:
    """One lesion.

    Attributes:
        window: Its window in the grid of the phases.
        mask: Its boolean mask within `window`.
        confidence: From 0 to 1.
    """

    window: Window
    mask: Array
    confidence: float


def detect_lesions(
    predictor: VolumePredictor, phases: Sequence[Image], breast: LabelMap | None, min_confidence: float
) -> list[LesionCandidate]:
    """Find the enhancing lesions. A multiplanar or 3D network judges each one independently of the others.

    Args:
        predictor: The `lesion` stage.
        phases: The pre-contrast, early and late phases, on one grid.
        breast: The region to search. Default: the whole grid.
        min_confidence: The lowest confidence of a lesion that is returned.

    Returns:
        The lesions, by descending product of confidence and volume.
    """
    grid = predictor.compute_grid(phases[1].grid)
    inputs = _create_inputs(predictor, phases, grid, breast)
    breast_mask = np.ones(grid.shape, bool) if breast is None else resample_image(breast, grid).array > 0
    search_mask = dilate_volume(breast_mask, grid.to_voxel_radius(SEARCH_MARGIN_MM))
    logits = predictor.compute_logits(inputs, search_mask)[0]
    is_single_plane = predictor.preprocessing.view == "slices" and not predictor.preprocessing.multiplanar
    if grid.shape[0] == 1 and not is_single_plane:
        # The threshold applies to a whole lesion's peak, which a single slice need not contain.
        min_confidence = min(min_confidence, 0.5)
    labels, windows = label_components_3d((logits > (0 if is_single_plane else EDGE_LOGIT)) & search_mask)
    lesions = []
    for label, tight_window in enumerate(windows, 1):
        window = _expand_window(tight_window, grid, GROWTH_MM + max(grid.spacing))
        region_mask = labels[window] == label
        # The other planes rarely raise a peak by much, so faint regions are not worth their cost.
        native_confidence = _compute_confidence(float(logits[window][region_mask].max()))
        if not _has_lesion_shape(region_mask, grid) or (
            not is_single_plane and native_confidence < min_confidence
        ):
            continue
        is_available = region_mask | (labels[window] == 0)
        if is_single_plane:
            region = Image(logits[window] - SINGLE_PLANE_EDGE_LOGIT, grid.crop(window))
            grown_mask = _grow_core(region, region_mask, is_available) > 0
            parts = [(grown_mask, float(sigmoid(logits[window][region_mask]).mean()))]
        else:
            fused = _average_planes(predictor, inputs, Image(logits, grid), window)
            region = Image(fused - EDGE_LOGIT, grid.crop(window))
            parts = list(_split_region(region, region_mask, is_available))
        for mask, confidence in parts:
            # What lies mostly in the margin is skin, chest wall or a vessel on them.
            is_in_breast = breast_mask[window][mask & region_mask].mean() >= 0.5
            if confidence >= min_confidence and is_in_breast and _has_lesion_shape(mask, grid):
                lesions.append(_restore_lesion(region, mask, confidence, phases[1].grid))
    if is_single_plane and lesions and grid.shape[0] > 1:
        best_confidence = max(lesion.confidence for lesion in lesions)
        threshold = min(SINGLE_PLANE_HIGH_CONFIDENCE, best_confidence - SINGLE_PLANE_CONFIDENCE_MARGIN)
        lesions = [lesion for lesion in lesions if lesion.confidence >= threshold]
    return _remove_overlaps(sort_lesions(lesions), phases[1].grid)


def segment_lesion(
    predictor: VolumePredictor,
    phases: Sequence[Image],
    point_mm: Sequence[float] | None,
    box_mm: Sequence[float] | None,
) -> LesionCandidate | None:
    """Segment the lesion at a point or in a box, even if `detect_lesions` would not report it.

    Args:
        predictor: The `lesion` stage.
        phases: The pre-contrast, early and late phases, on one grid.
        point_mm: A point in the lesion, in LPS. Default: the strongest enhancement in the box.
        box_mm: Two opposite corners in LPS, beyond which the lesion does not extend.

    Returns:
        The lesion, or None if nothing enhances at the prompt.

    Raises:
        InputError: If there is no prompt, or it lies outside the image.
    """
    native_grid = phases[1].grid
    grid, allowed_mask = _crop_to_prompt(predictor.compute_grid(native_grid), point_mm, box_mm)
    inputs = _create_inputs(predictor, phases, grid, None)
    if point_mm is None:
        rise = blur_volume(inputs[1] - inputs[0], grid.to_voxels(2 * SMOOTHING_MM))
        position = np.array(np.unravel_index(np.where(allowed_mask, rise, -np.inf).argmax(), grid.shape))
    else:
        position = np.round(grid.to_index(np.array(point_mm))[::-1]).clip(0, np.subtract(grid.shape, 1))
    index = tuple(position.astype(int).tolist())
    point_channel = create_point_channel(grid.shape, grid.spacing, index)
    if POINT_CHANNEL in predictor.stage.inputs:
        inputs[-1] = point_channel
    logits = predictor.compute_logits(inputs, allowed_mask)[0]

    # The user asserts a lesion here, so a weak response is raised until it forms one.
    is_near = (point_channel > 0.7) & allowed_mask
    offset = _compute_prompt_offset(logits[is_near])
    region_mask = _select_components((logits + offset > 0) & allowed_mask, is_near, grid)
    if not region_mask.any():
        return None
    window = _expand_window(find_mask_window(region_mask), grid, GROWTH_MM + max(grid.spacing))
    fused = _average_planes(predictor, inputs, Image(logits, grid), window)
    region = Image(fused + _compute_prompt_offset(fused[is_near[window]]), grid.crop(window))
    is_seed = is_near[window] & (region.array > 0)
    parts = [mask for mask, _ in _split_region(region, region_mask[window], allowed_mask[window])]
    mask = _select_components(np.logical_or.reduce([is_seed, *parts]), is_seed, grid)
    if not mask.any():
        return None
    lesion = _restore_lesion(region, mask, _compute_confidence(float(fused[mask].max())), native_grid)
    return lesion if lesion.mask.any() else None


def split_positive_logits(logits: Image, breast: LabelMap) -> list[LesionCandidate]:
    """Return the components of an end-to-end model's mask that touch a breast and are no focus or vessel."""
    labels, windows = label_components_3d(logits.array > 0)
    breast_mask = resample_image(breast, logits.grid).array > 0
    lesions = []
    for label, window in enumerate(windows, 1):
        mask = labels[window] == label
        if breast_mask[window][mask].any() and _has_lesion_shape(mask, logits.grid):
            lesions.append(LesionCandidate(window, mask, float(sigmoid(logits.array[window][mask]).mean())))
    return sort_lesions(lesions)


def sort_lesions(lesions: Sequence[LesionCandidate]) -> list[LesionCandidate]:
    """Sort by descending product of confidence and volume."""
    return sorted(lesions, key=lambda lesion: -lesion.confidence * np.count_nonzero(lesion.mask))


def _create_inputs(
    predictor: VolumePredictor, phases: Sequence[Image], grid: Grid, roi: LabelMap | None
) -> Array:
    inputs = normalize_intensities(phases, grid, roi)
    if POINT_CHANNEL in predictor.stage.inputs:
        return np.concatenate([inputs, np.zeros_like(inputs[:1])])
    return inputs


def _crop_to_prompt(
    grid: Grid, point_mm: Sequence[float] | None, box_mm: Sequence[float] | None
) -> tuple[Grid, Array]:
    """Return the part of `grid` around a prompt, and the mask of the voxels that the lesion may occupy."""
    if box_mm is not None:
        corners = np.sort(np.reshape(box_mm, (2, 3)), axis=0)
    elif point_mm is not None:
        corners = np.array([point_mm, point_mm])
    else:
        raise InputError("expected point_mm or box_mm, but both are None")
    center_index = grid.to_index(corners.mean(axis=0))[::-1]
    if (center_index < -1).any() or (center_index > grid.shape).any():
        raise InputError(f"the prompt at {corners.mean(axis=0).round(1).tolist()} mm lies outside the image")
    margin = PROMPT_RADIUS_MM if box_mm is None else 2 * PLANE_CONTEXT_MM
    bounds = corners + np.array([[-margin], [margin]])
    bounding_corners = np.stack(np.meshgrid(*bounds.T), axis=-1).reshape(-1, 3)
    grid = grid.crop(grid.compute_window(bounding_corners))
    allowed_mask = np.ones(grid.shape, bool)
    if box_mm is not None:
        half_voxel = np.abs(grid.affine[:3, :3]).sum(axis=1) / 2
        for axis in range(3):
            distances = np.abs(grid.compute_coordinates(axis) - corners[:, axis].mean())
            allowed_mask &= distances <= max(np.ptp(corners[:, axis]) / 2, half_voxel[axis])
    return grid, allowed_mask


def _average_planes(predictor: VolumePredictor, inputs: Array, logits: Image, window: Window) -> Array:
    """Average `logits` within `window` with the network's logits in the two other planes."""
    grid = logits.grid
    if not predictor.preprocessing.multiplanar or grid.shape[0] * grid.spacing[0] < PLANE_CONTEXT_MM:
        return logits.array[window]
    planes = [logits.array[window]]
    for normal_axis in (1, 2):
        margins_mm = np.full(3, PLANE_CONTEXT_MM)
        margins_mm[normal_axis] = 1
        context = _expand_window(window, grid, margins_mm)
        context_grid = grid.crop(context)
        plane_grid = move_axis_first(context_grid, normal_axis).with_spacing(
            tuple(predictor.preprocessing.spacing)
        )
        plane_inputs = np.stack(
            [resample_image(Image(channel[context], context_grid), plane_grid).array for channel in inputs]
        )
        plane_logits = Image(predictor.compute_logits(plane_inputs)[0], plane_grid)
        planes.append(resample_image(plane_logits, grid.crop(window)).array)
    return np.mean(planes, axis=0)


def _split_region(region: Image, region_mask: Array, is_available: Array) -> Iterator[tuple[Array, float]]:
    """Yield the mask and the confidence of each lesion whose core lies in `region_mask`.

    `region` holds logits that are shifted to be 0 at a lesion's edge.
    """
    smoothed = blur_volume(region.array.clip(min=-2), region.grid.to_voxels(SMOOTHING_MM))
    core_logit = np.clip(CORE_FRACTION * smoothed[region_mask].max(), 0, MAX_CORE_LOGIT)
    core_mask = region_mask & (smoothed > core_logit)
    labels = _grow_core(region, core_mask, is_available)
    for label in np.unique(labels[core_mask]):
        mask = labels == label
        yield mask, _compute_confidence(float(smoothed[mask].max()) + EDGE_LOGIT)


def _grow_core(region: Image, core_mask: Array, is_available: Array) -> Array:
    """Extend `core_mask` by up to `GROWTH_MM` into available positive logits, and label the components."""
    is_near_core = dilate_volume(core_mask, region.grid.to_voxel_radius(GROWTH_MM))
    labels, _ = label_components_3d(core_mask | (is_near_core & is_available & (region.array > 0)))
    return labels * np.isin(labels, np.unique(labels[core_mask]))


def _select_components(mask: Array, seed_mask: Array, grid: Grid) -> Array:
    """Return the parts of `mask` that are connected to `seed_mask`, also across small gaps."""
    labels, _ = label_components_3d(dilate_volume(mask, grid.to_voxel_radius(PROMPT_GAP_MM)))
    return mask & np.isin(labels, np.unique(labels[mask & seed_mask]))


def _compute_prompt_offset(prompt_logits: Array) -> float:
    """Return the offset that raises the peak of `prompt_logits` to 2, and the lesion's edge to 0."""
    return float(np.clip(2 - prompt_logits.max(initial=-np.inf), -EDGE_LOGIT, MAX_PROMPT_OFFSET))


def _compute_confidence(peak_logit: float) -> float:
    return float(sigmoid(peak_logit / CONFIDENCE_TEMPERATURE))


def _restore_lesion(region: Image, mask: Array, confidence: float, native_grid: Grid) -> LesionCandidate:
    """Fill `mask` slice by slice, as a necrotic centre is part of a lesion, and move it to `native_grid`."""
    filled = np.stack([fill_holes(Patch(Box.from_shape(plane.shape), plane)).mask for plane in mask])
    signed_logits = np.where(filled, 1, -1) * np.abs(region.array).clip(min=0.05)
    window, native_mask = threshold_logits(Image(signed_logits.astype(np.float32), region.grid), native_grid)
    return LesionCandidate(window, native_mask, confidence)


def _remove_overlaps(lesions: Sequence[LesionCandidate], grid: Grid) -> list[LesionCandidate]:
    """Drop each lesion that is empty, or that lies mostly within those before it."""
    occupied = np.zeros(grid.shape, bool)
    retained = []
    for lesion in lesions:
        if lesion.mask.any() and occupied[lesion.window][lesion.mask].mean() < 0.5:
            occupied[lesion.window] |= lesion.mask
            retained.append(lesion)
    return retained


def _has_lesion_shape(mask: Array, grid: Grid) -> bool:
    """Return whether `mask` is larger than a focus and thicker than a vessel."""
    voxel_count = np.count_nonzero(mask)
    if grid.shape[0] == 1:
        return bool(voxel_count * grid.spacing[1] * grid.spacing[2] >= MIN_LESION_MM2)
    volume_ml = voxel_count * grid.voxel_ml
    if volume_ml < MIN_LESION_ML:
        return False
    # A rod's length is √12 times the standard deviation of its points.
    covariance = np.cov((np.argwhere(mask) * grid.spacing).T, bias=True)
    length_mm = np.sqrt(12 * np.linalg.eigvalsh(covariance)[-1])
    return bool(1000 * volume_ml >= MIN_CROSS_SECTION_MM2 * length_mm)


def _expand_window(window: Window, grid: Grid, margins_mm: float | Array) -> Window:
    radii = np.ceil(np.divide(margins_mm, grid.spacing).round(3)).astype(int).tolist()
    return tuple(
        slice(max(0, axis_slice.start - radius), min(size, axis_slice.stop + radius))
        for axis_slice, radius, size in zip(window, radii, grid.shape, strict=True)
    )
