"""Each loss against its equation in NumPy."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from lobule.training.losses import compute_bce_dice_loss, compute_tversky_loss

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(3, 2, 5, 7))
TARGET = (RNG.random(LOGITS.shape) > 0.5).astype(float)
TARGET[2] = TARGET[:, 1] = 0
PROBABILITY = expit(LOGITS)
BCE = -(TARGET * np.log(PROBABILITY) + (1 - TARGET) * np.log(1 - PROBABILITY))


def compute_dice_loss(index):
    probability, target = PROBABILITY[index], TARGET[index]
    return 1 - (2 * (probability * target).sum() + 1) / (probability.sum() + target.sum() + 1)


def compute_actual(*arrays, **options):
    return compute_bce_dice_loss(*map(torch.from_numpy, arrays), **options).item()


@pytest.mark.parametrize("bce_weight", [0, 0.3, 1])
def test_bce_dice_pools_each_mask_over_the_batch(bce_weight):
    dice_loss = compute_dice_loss(np.s_[:, 0]) + compute_dice_loss(np.s_[:, 1])
    actual = compute_actual(LOGITS, TARGET, bce_weight=bce_weight, dice_weight=1 - bce_weight)
    assert actual == pytest.approx(bce_weight * BCE.mean() + (1 - bce_weight) * dice_loss)


def test_bce_dice_per_image_omits_empty_masks():
    expected = BCE.mean() + (compute_dice_loss((0, 0)) + compute_dice_loss((1, 0))) / 2
    assert compute_actual(LOGITS, TARGET, per_image=True, min_mask_pixels=1) == pytest.approx(expected)


def test_bce_dice_ignores_pixels_without_weight():
    logits, target = LOGITS[:, :1], TARGET[:, :1]
    weight = np.zeros_like(target)
    weight[..., :3] = 1
    expected = compute_actual(logits[..., :3], target[..., :3])
    assert compute_actual(logits, target, weight) == pytest.approx(expected)


def test_tversky_weights_false_positives_and_negatives():
    true_positives = (PROBABILITY * TARGET).sum()
    errors = 0.3 * (PROBABILITY * (1 - TARGET)).sum() + 0.7 * ((1 - PROBABILITY) * TARGET).sum()
    actual = compute_tversky_loss(torch.from_numpy(PROBABILITY), torch.from_numpy(TARGET), 0.3, 0.7, 1)
    assert actual.item() == pytest.approx(1 - (true_positives + 1) / (true_positives + errors + 1))
