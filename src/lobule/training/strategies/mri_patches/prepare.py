"""From a manifest's MRI rows to samples for the cache."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.samples import (
    create_weak_label,
    has_weak_label,
    is_crop,
    read_label,
    read_phases,
    read_study,
)
from lobule.processing.filters import dilate_volume
from lobule.processing.preprocess.volume import (
    compute_bounding_slices,
    compute_network_grid,
    create_fgt_inputs,
    normalize_intensities,
)
from lobule.processing.resampling import resample_image
from lobule.simulation.enhancement import synthesize_enhancement
from lobule.simulation.unsuppressed import synthesize_unsuppressed_t1
from lobule.tasks.breast_density import FGT_CONTEXT_MM, find_breasts
from lobule.tasks.model import load_model
from lobule.training.cache import Sample
from lobule.training.strategies.mri_patches.recipe import MriRecipe, MriStage

CHEST_MARGIN_MM = 25  # around the breasts; context for patches at their edge
LOSS_MARGIN_MM = 8  # around the breasts, with distractor sampling
SLICE_MARGIN_MM = 70  # around the tumour of a pre-contrast slice
FOREGROUND_POINT_COUNT = 200
DISTRACTOR_POINT_COUNT = 1000


def prepare_volumes(row: ManifestRow, recipe: MriRecipe) -> Iterator[Sample]:
    """Yield a sample for each image of `row` and each stage of `recipe`.

    The arrays `inputs` and `masks` have the shape (channels, slices, rows, columns), and the last mask is
    the loss weight. The metadata `foreground` lists voxels of the first mask, and `distractors` lists
    bright or enhancing voxels outside it.
    """
    if "breast" in recipe.stages:
        return _prepare_anatomy(row, recipe)
    if is_pre_contrast_slice(row):
        return _synthesize_lesions(row, recipe)
    return _prepare_lesions(row, recipe)


def is_pre_contrast_slice(row: ManifestRow) -> bool:
    """Return whether `row` is a 2D image with a tumour mask and no post-contrast phase."""
    return {"pre", "mask"} <= set(row.paths) and "early" not in row.paths and is_crop(row)


def _prepare_anatomy(row: ManifestRow, recipe: MriRecipe) -> Iterator[Sample]:
    """Train the breast stage on every T1-weighted image, and the FGT stage on those before contrast."""
    study = read_study(row)
    post_contrast_volumes = {phase.volume for phase in study.phases[1:]}
    labels: dict[str, LabelMap] = {}
    t1_series = (*study.get_usable_series("dce"), *study.get_usable_series("t1"))
    is_suppressed_only = all(series.protocol.fat_suppressed for series in t1_series)
    for series in t1_series:
        for volume in series.volumes:
            is_post_contrast = volume in post_contrast_volumes
            if is_post_contrast and volume is not study.phases[1].volume:
                continue
            image = volume.load()
            if not labels or not labels["breast"].grid.matches(image.grid):
                labels = {
                    name: read_label(row, f"{name}_mask", image.grid) for name in ("breast", "fgt", "implant")
                }
            yield _create_breast_sample(image, labels, recipe.stages["breast"])
            if "fgt_mask" not in row.paths or is_post_contrast or not labels["breast"].array.any():
                continue
            fat_suppressed = series.protocol.fat_suppressed
            yield _create_fgt_sample(image, labels, fat_suppressed, recipe.stages["fgt"])
            breast_mask, fgt_mask = (labels[name].array > 0 for name in ("breast", "fgt"))
            has_fat_and_fgt = fgt_mask.any() and (breast_mask & ~fgt_mask).any()
            if recipe.data.synthetic_unsuppressed and is_suppressed_only and has_fat_and_fgt:
                rng = np.random.default_rng(zlib.crc32(row.case.encode()))
                image = synthesize_unsuppressed_t1(image, breast_mask, fgt_mask, rng)
                yield _create_breast_sample(image, labels, recipe.stages["breast"])


def _create_breast_sample(image: Image, labels: Mapping[str, LabelMap], stage: MriStage) -> Sample:
    grid = _compute_grid(image, stage)
    masks = [_compute_fractions(labels[name], grid) for name in ("breast", "implant")]
    return _create_sample("breast", normalize_intensities([image], grid), masks)


def _create_fgt_sample(
    image: Image, labels: Mapping[str, LabelMap], fat_suppressed: bool | None, stage: MriStage
) -> Sample:
    grid = _compute_grid(image, stage)
    grid = grid.crop(compute_bounding_slices(labels["breast"], grid, FGT_CONTEXT_MM))
    inputs = create_fgt_inputs(image, grid, labels["breast"], fat_suppressed, stage.context)
    # A network that knows the depth must also reject the muscle that an inexact breast mask includes.
    radii = (2, 7, 7) if stage.context else (1, 4, 4)
    breast_mask = _compute_fractions(labels["breast"], grid) > 0.5
    weight = dilate_volume(breast_mask, radii)
    fractions = _compute_fractions(labels["fgt"], grid)
    if not stage.distractors:
        return _create_sample("fgt", inputs, [fractions], weight)
    is_distractor = breast_mask & ~dilate_volume(fractions > 0.1, grid.to_voxel_radius(2))
    return _create_sample("fgt", inputs, [fractions], weight, _sample_distractors(inputs[0], is_distractor))


def _prepare_lesions(row: ManifestRow, recipe: MriRecipe) -> Iterator[Sample]:
    phases = read_phases(row)
    if has_weak_label(row):
        mask = _smooth_label(create_weak_label(row, phases), recipe.data.label_smoothing_mm)
    else:
        mask = read_label(row, "mask", phases[1].grid)
    stage = recipe.stages["lesion"]
    grid = _compute_grid(phases[1], stage)
    breast = None
    if "breast_mask" in row.paths:
        breast = read_label(row, "breast_mask", phases[1].grid)
    elif not is_crop(row):
        breast = find_breasts(load_model("mri-breast"), phases[0]).coarse
    if breast is not None and breast.array.any():
        # A lesion is included even where the breast mask misses it.
        roi = LabelMap((resample_image(breast, mask.grid).array > 0) | (mask.array > 0), mask.grid)
        grid = grid.crop(compute_bounding_slices(roi, grid, CHEST_MARGIN_MM))
    inputs = normalize_intensities(phases, grid, breast)
    fractions = _compute_fractions(mask, grid)
    if not stage.distractors or breast is None or not breast.array.any():
        yield _create_sample("lesion", inputs, [fractions])
        return
    # The heart has no loss: as a negative, it teaches that a large, homogeneous mass is no lesion.
    roi_mask = (resample_image(breast, grid).array > 0) | (fractions > 0)
    weight = dilate_volume(roi_mask, grid.to_voxel_radius(LOSS_MARGIN_MM))
    is_distractor = weight & ~dilate_volume(fractions > 0.1, grid.to_voxel_radius(4))
    distractors = _sample_distractors(inputs[1] - inputs[0], is_distractor)
    yield _create_sample("lesion", inputs, [fractions], weight, distractors)


def _synthesize_lesions(row: ManifestRow, recipe: MriRecipe) -> Iterator[Sample]:
    pre = read_phases(replace(row, paths=row.paths | {"early": row.paths["pre"]}))[0]
    mask = read_label(row, "mask", pre.grid)
    grid = _compute_grid(pre, recipe.stages["lesion"])
    grid = grid.crop(compute_bounding_slices(mask, grid, SLICE_MARGIN_MM))
    fractions = _compute_fractions(mask, grid)
    if not (fractions >= 0.5).any():
        return
    signal = normalize_intensities([pre], grid)[0, 0]
    rng = np.random.default_rng(zlib.crc32(row.case.encode()))
    for _ in range(recipe.data.synthetic_enhancements):
        phases = synthesize_enhancement(signal, fractions[0] >= 0.5, rng)
        yield _create_sample("lesion", phases[:, None], [fractions])


def _create_sample(
    stage_name: str,
    inputs: Array,
    masks: Sequence[Array],
    weight: Array | None = None,
    distractors: Sequence[Sequence[int]] = (),
) -> Sample:
    voxels = np.flatnonzero(masks[0] >= 0.5)
    voxels = np.random.default_rng(0).choice(voxels, min(len(voxels), FOREGROUND_POINT_COUNT), replace=False)
    foreground = np.transpose(np.unravel_index(voxels, inputs.shape[1:])).tolist()
    stacked_masks = np.stack([*masks, np.ones_like(masks[0]) if weight is None else weight])
    arrays = {"inputs": inputs.astype(np.float16), "masks": (stacked_masks * 255.0 + 0.5).astype(np.uint8)}
    return Sample(arrays, {"stage": stage_name, "foreground": foreground, "distractors": distractors})


def _sample_distractors(signal: Array, is_eligible: Array) -> list[list[int]]:
    """Sample eligible voxels in proportion to the cube of `signal`."""
    weights = (signal.clip(0, 2) ** 3 * is_eligible).ravel().astype(np.float64)
    if not weights.any():
        return []
    voxels = np.random.default_rng(0).choice(len(weights), DISTRACTOR_POINT_COUNT, p=weights / weights.sum())
    return np.transpose(np.unravel_index(voxels, signal.shape)).tolist()


def _compute_grid(image: Image, stage: MriStage) -> Grid:
    assert stage.spacing is not None
    return compute_network_grid(image.grid, stage.view, stage.spacing)


def _compute_fractions(mask: LabelMap, grid: Grid) -> Array:
    """Return the fraction of each voxel of `grid` that `mask` fills, which retains sub-voxel edges."""
    return resample_image(Image(mask.array, mask.grid), grid).array.astype(np.float32)


def _smooth_label(label: LabelMap, sigma_mm: float) -> LabelMap:
    """Return a mask of the same area without the vessels and specks that a threshold leaves."""
    if not sigma_mm:
        return label
    mask = label.array[0].astype(np.float32)
    density = cv2.GaussianBlur(mask, (0, 0), sigma_mm / label.grid.spacing[-1]) + 0.2 * mask
    return LabelMap((density > np.quantile(density, 1 - mask.mean()))[None].view(np.uint8), label.grid)
