"""Sampling patches from cached MRI, with one sampling grid for all spatial augmentation."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.training.cache import CachedSample
from lobule.training.strategies.mri_patches.recipe import MriAugmentation, MriStage
from lobule.training.transforms import create_sampling_grid

REFORMAT_PROBABILITY = 0.45  # that a multiplanar patch cuts across a volume's slices
MIN_INTENSITY = 1e-3  # Zero marks the outside of the field of view, which receives no noise.


def compute_sampling_probabilities(
    samples: Sequence[CachedSample], site_shares: Mapping[str, float]
) -> Array:
    """Weigh patients equally within a site. Sites that are not in `site_shares` divide the remainder.

    Raises:
        InputError: If every probability is 0.
    """
    sample_counts = Counter((sample.site, sample.patient) for sample in samples)
    weights = np.array([1 / sample_counts[sample.site, sample.patient] for sample in samples])
    groups = np.array([sample.site if sample.site in site_shares else "" for sample in samples])
    remainder = max(0.0, 1 - sum(site_shares[site] for site in set(groups) - {""}))
    for group in set(groups):
        weights[groups == group] *= site_shares.get(group, remainder) / weights[groups == group].sum()
    if not weights.sum():
        raise InputError("data.site_shares leaves no case to train on")
    return weights / weights.sum()


def sample_patch(
    sample: CachedSample, stage: MriStage, augmentation: MriAugmentation, rng: np.random.Generator
) -> Tensor:
    """Return a random patch of `sample`, of shape (inputs followed by masks, *stage.patch)."""
    assert stage.patch is not None and stage.spacing is not None
    inputs, masks = sample.arrays["inputs"], sample.arrays["masks"]
    shape = np.array(inputs.shape[1:])
    is_2d_image = shape[0] == 1
    axes = [0, 1, 2][-stage.dimensions :]  # the axes of the image that the patch spans
    if stage.multiplanar and not is_2d_image and rng.random() < REFORMAT_PROBABILITY:
        axes = [0, int(rng.integers(1, 3))]
    spacing = np.array(stage.spacing)
    patch_spacing = spacing[-stage.dimensions :]
    extents = np.zeros(3)
    extents[axes] = stage.patch * patch_spacing / spacing[axes]
    center = _sample_center(sample, stage, extents, rng)

    rotation = _sample_linear_map(stage.dimensions, augmentation, rng)
    matrix = rotation * (patch_spacing * stage.patch / 2) / spacing[axes, None]
    radii = np.abs(matrix).sum(axis=1) * (1 + augmentation.warp) + 1
    starts = np.clip(center[axes] - radii, 0, shape[axes] - 1).astype(int)
    stops = np.clip(center[axes] + radii + 1, starts + 1, shape[axes]).astype(int)
    if is_2d_image:
        starts, stops = np.zeros_like(starts), shape[axes]
    window: list[int | slice] = np.clip(center.round(), 0, shape - 1).astype(int).tolist()
    for axis, start, stop in zip(axes, starts, stops, strict=True):
        window[axis] = slice(start, stop)
    input_count = inputs.shape[0]
    source = torch.empty((input_count + masks.shape[0], *(stops - starts)))
    source[:input_count] = torch.from_numpy(inputs[:, *window])
    source[input_count:] = torch.from_numpy(masks[:, *window]) / 255
    source[0].clamp_(min=MIN_INTENSITY)

    # The grid takes the window's normalized coordinates, from the fastest axis to the slowest.
    scale = 2 / (stops - starts)
    offset = (center[axes] - starts + 0.5) * scale - 1
    displacement = rng.uniform(-augmentation.warp, augmentation.warp, (*[5] * len(axes), len(axes)))
    matrices, offsets, displacements = (
        torch.from_numpy(values.astype(np.float32))[None]
        for values in (np.flip(scale[:, None] * matrix), offset[::-1], displacement[..., ::-1])
    )
    grid = create_sampling_grid(matrices, offsets, stage.patch, displacements)
    # A 2D crop ends within the body, so it is mirrored. Beyond a volume's edge there is no signal.
    padding = "reflection" if is_2d_image else "zeros"
    return F.grid_sample(source[None], grid, padding_mode=padding, align_corners=False)[0]


def _sample_center(sample: CachedSample, stage: MriStage, extents: Array, rng: np.random.Generator) -> Array:
    """Sample the array position of the center of a patch that spans `extents` voxels."""
    shape = np.array(sample.arrays["inputs"].shape[1:])
    points = []
    if sample.metadata.get("distractors") and rng.random() < stage.distractors:
        points = sample.metadata["distractors"]
    elif rng.random() < stage.foreground:
        points = sample.metadata["foreground"]
    if points:
        # The point lies anywhere in the patch, or the network would learn to predict the center.
        center = points[rng.integers(len(points))] + rng.uniform(-0.4, 0.4, 3) * extents
    else:
        center = rng.uniform(-0.5, shape - 0.5)
    if shape[0] == 1:
        return center
    max_offsets = np.abs(shape - extents) / 2 + 0.1 * extents
    return np.clip(center, (shape - 1) / 2 - max_offsets, (shape - 1) / 2 + max_offsets)


def _sample_linear_map(
    dimension_count: int, augmentation: MriAugmentation, rng: np.random.Generator
) -> Array:
    """Sample a rotation, zoom and flip. A volume keeps its anterior and superior directions."""
    identity = np.eye(dimension_count)
    angles = np.triu(rng.uniform(-1, 1, identity.shape), 1) * math.radians(augmentation.rotation)
    skew = (angles - angles.T) / 2
    matrix = np.linalg.solve(identity - skew, identity + skew)  # Cayley's form of a rotation
    matrix *= np.exp(augmentation.zoom * (rng.uniform(-1, 1) + rng.uniform(-0.5, 0.5, dimension_count)))
    if dimension_count == 2:
        return (matrix * rng.choice([-1, 1], 2))[:, rng.permutation(2)]
    matrix[:, 2] *= rng.choice([-1, 1])
    return matrix
