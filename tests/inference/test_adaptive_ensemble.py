from collections import Counter
from itertools import product

import numpy as np
import pytest

from lobule.inference.adaptive_ensemble import average_until_stable
from lobule.inference.predictors.nnunet import list_passes
from lobule.inference.sliding_window import Tiles
from lobule.metrics.overlap import compute_overlap

SHAPE, PATCH, PASS_COUNT = (32, 32, 96), (32, 32, 32), 8
TILES = Tiles(SHAPE, PATCH)
# Positive within a sphere of radius 7.1 near the start of the last axis.
SPHERE_LOGITS = 7.1 - np.linalg.norm(np.indices(SHAPE, np.float32).T - np.float32(16), axis=-1).T


def predict_masks(logits, noise_sd):
    """Return the adaptive mask, the whole ensemble's, and the pass count by each tile's first column."""
    pass_counts = Counter()

    def compute_pass(tile, index):
        rng = np.random.default_rng([tile[2].start, index])
        return (logits[tile] + noise_sd * rng.standard_normal(PATCH, np.float32))[None]

    def run_pass(tile, index):
        assert index == pass_counts[tile[2].start] < PASS_COUNT
        pass_counts[tile[2].start] += 1
        return compute_pass(tile, index)

    first_logits = [(tile, run_pass(tile, 0)) for tile in TILES.all]
    candidates = TILES.blend(first_logits, -99)[0] > -4
    adaptive = average_until_stable(TILES, first_logits, candidates, run_pass, PASS_COUNT, 1, 1)
    ensemble_logits = [
        (tile, np.mean([compute_pass(tile, i) for i in range(PASS_COUNT)], 0)) for tile in TILES.all
    ]
    return TILES.blend(adaptive, -99)[0] > 0, TILES.blend(ensemble_logits, -99)[0] > 0, pass_counts


@pytest.mark.parametrize("noise_sd", [0.02, 0.1, 0.3, 1])
def test_mask_agrees_with_whole_ensemble(noise_sd):
    actual, expected, pass_counts = predict_masks(SPHERE_LOGITS, noise_sd)
    assert compute_overlap(actual, expected).dice >= 0.99
    assert pass_counts[48] == pass_counts[64] == 1


def test_passes_grow_with_disagreement():
    assert predict_masks(20 * SPHERE_LOGITS, 0.01)[2][0] <= 3
    assert predict_masks(20 * SPHERE_LOGITS, 20)[2][0] == PASS_COUNT


def test_false_finding_of_first_pass_is_averaged_away():
    actual, expected, _ = predict_masks(np.full(SHAPE, -3, np.float32), 1)
    assert not actual.any() and not expected.any()


def test_volume_without_candidates_takes_one_pass():
    actual, _, pass_counts = predict_masks(np.full(SHAPE, -9, np.float32), 0.1)
    assert not actual.any() and set(pass_counts.values()) == {1}


def predict_disc(offsets, min_pass_count=1, logits=None):
    """Return Dice with the whole ensemble, where each pass adds one of `offsets` to a disc's logits."""
    tiles = Tiles((1, 64, 64), (1, 64, 64))
    distances = np.hypot(*np.indices((64, 64), np.float32) - 32)[None, None]
    passes = [
        np.clip(3 * (20 - distances), -10, 10 if logits is None else logits) + offset for offset in offsets
    ]
    adaptive = average_until_stable(
        tiles,
        [(tiles.all[0], passes[0].copy())],
        passes[0][0] > -4,
        lambda _, index: passes[index],
        len(passes),
        min_pass_count,
        1,
    )
    return compute_overlap(tiles.blend(adaptive, -99) > 0, np.mean(passes, 0) > 0).dice


@pytest.mark.parametrize("pass_count", [8, 40])
def test_mask_agrees_on_average_when_passes_move_whole_boundary(pass_count):
    offsets = np.random.default_rng(0).normal(0, 1.8, (100, pass_count)).tolist()
    dice = list(map(predict_disc, offsets))
    assert np.mean(dice) >= 0.99 and np.quantile(dice, 0.1) >= 0.98


@pytest.mark.parametrize("fold_logits", [[-2, -2.4, 3, 3, 3], [-3.9, -3.9, -3.9, 9, 9]])
def test_later_folds_outvote_first_ones(fold_logits):
    assert predict_disc(fold_logits * 8, 5, logits=0) >= 0.98


@pytest.mark.parametrize(("fold_count", "axes"), list(product((1, 2, 5), ([], [-1], [-3, -2, -1]))))
def test_list_passes_covers_ensemble_once_and_starts_with_every_fold(fold_count, axes):
    passes = list_passes(fold_count, axes)
    assert len(passes) == len(set(passes)) == fold_count * 2 ** len(axes)
    assert passes[0] == (0, ()) and [fold for fold, _ in passes[:fold_count]] == list(range(fold_count))
