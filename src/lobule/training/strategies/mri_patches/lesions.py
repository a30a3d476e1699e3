"""The augmentation, prompts and loss terms that only the stage `lesion` uses."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lobule.processing.preprocess.volume import create_point_channel
from lobule.training.strategies.mri_patches.augment import blur_patches, sample_bernoulli, sample_uniform

HARD_NEGATIVE_COUNT = 16  # pixels of each patch


def transplant_tumors(
    phases: Tensor, target: Tensor, probability: float, min_scale: float
) -> tuple[Tensor, Tensor]:
    """Erase the tumours of some patches, and blend others' tumours into their neighbours in the batch.

    Every real crop contains a tumour, so erasing shows the network real tissue without one. Trials enrol
    large tumours, so a transplanted one is also scaled by a factor from `min_scale` to 1.
    """
    pre = phases[:, :1]
    donor_phases, donor_target = phases.roll(1, 0), target.roll(1, 0)
    if min_scale < 1:
        scaled = _scale_patches(torch.cat([donor_phases, donor_target], dim=1), min_scale)
        donor_phases, donor_target = scaled.split(phases.shape[1], dim=1)
    alpha = (4 * blur_patches(donor_target, 2)).clamp(max=1)

    is_erased = sample_bernoulli(0.6 * probability, pre)
    faded = pre + (phases - pre) * sample_uniform(0, 0.2, pre)
    phases = torch.lerp(phases, faded, is_erased * (30 * blur_patches(target, 5)).clamp(max=1))
    target = target * (1 - is_erased)

    axes = tuple(range(1, pre.ndim))
    is_on_tissue = ((pre > 0.12) * alpha).sum(axes, keepdim=True) > 0.8 * alpha.sum(axes, keepdim=True)
    alpha = alpha * is_on_tissue * sample_bernoulli(probability, pre)
    return torch.lerp(phases, donor_phases, alpha), torch.lerp(target, donor_target, alpha)


def attenuate_lesions(phases: Tensor, target: Tensor, probability: float) -> Tensor:
    """Reduce the enhancement within `target` by up to half in some patches."""
    pre = phases[:, :1]
    attenuation = sample_bernoulli(probability, pre) * sample_uniform(0, 0.5, pre)
    return torch.lerp(phases, pre.expand_as(phases), attenuation * (2 * blur_patches(target)).clamp(max=1))


def sample_point_channel(target: Tensor, spacing: list[float], probability: float) -> Tensor:
    """Create the point channel: with `probability`, a prompt at a random position within a patch's lesion."""
    channel = torch.zeros_like(target)
    scores, flat_indices = (torch.rand_like(target) * (target > 0.5)).flatten(1).max(dim=1)
    is_prompted = scores * sample_bernoulli(probability, target).flatten() > 0
    shape = tuple(target.shape[2:])
    for patch_index in is_prompted.nonzero().flatten().tolist():
        index = [float(value) for value in np.unravel_index(int(flat_indices[patch_index]), shape)]
        channel[patch_index, 0] = torch.from_numpy(create_point_channel(shape, spacing[-len(shape) :], index))
    return channel


def compute_false_positive_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Return the cross-entropy of each patch's highest logits away from its lesion.

    A small false finding hardly changes the mean cross-entropy or Dice, but it is reported as a lesion.
    """
    is_background = (blur_patches(target, 3) < 0.001) & (weight > 0.5)
    background_logits = logits.masked_fill(~is_background, -20).flatten(1)
    return F.softplus(background_logits.topk(HARD_NEGATIVE_COUNT, dim=1).values.mean(dim=1)).mean()


def _scale_patches(values: Tensor, min_scale: float) -> Tensor:
    dimension_count = values.ndim - 2
    scales = sample_uniform(min_scale, 1, values).view(-1, 1, 1)
    matrices = torch.eye(dimension_count, dimension_count + 1, device=values.device) / scales
    return F.grid_sample(values, F.affine_grid(matrices, list(values.shape), False), align_corners=False)
