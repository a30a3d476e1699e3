"""Averaging folds and mirror images over tiles, until the remaining passes would barely change the mask.

A tile's passes so far are a sample, without replacement, of its whole ensemble. Their variance gives the
standard error of each blended logit, and so the expected number of voxels whose label would still change.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lobule.core.grid import Array
from lobule.inference.session import sigmoid
from lobule.inference.sliding_window import Tile, Tiles
from lobule.processing.preprocess.nnunet import compute_lesion_logits

# The tolerated expected changes, as a fraction of the mask's voxels. They cost half as much in Dice, and a
# boundary moves as a whole, so the actual changes can be a few times the expected ones.
MAX_CHANGED_FRACTION = 0.01
# A few passes can agree by chance, so a logit's variance starts from this value, with the weight of one pass.
PRIOR_VARIANCE = 1.0
MIN_CHANGED_VOXELS = 0.5  # the tolerance where the mask is empty or nearly so
PROBIT_SCALE = 1.702  # sigmoid(PROBIT_SCALE * z) approximates the normal distribution function
MIN_VARIANCE = 1e-12


class _TileSample:
    """The mean of one tile's passes, and their variance at the candidate voxels."""

    def __init__(
        self, tile: Tile, logits: Array, candidate_indices: Array, weight: Array, lesion_outputs: int
    ) -> None:
        self.tile, self.mean, self.count = tile, logits, 1
        self.is_refined = False  # whether the tile has enough weight at a candidate for further passes
        self._lesion_outputs = lesion_outputs
        self._is_candidate = candidate_indices[tile] >= 0
        self.indices = candidate_indices[tile][self._is_candidate]
        self.weights = weight[self._is_candidate]
        self.lesion_mean = self._get_lesion_logits(logits)
        self._squared_deviations = np.full_like(self.lesion_mean, PRIOR_VARIANCE)

    def add_pass(self, logits: Array) -> None:
        """Update the means and the variance by Welford's method."""
        self.count += 1
        self.mean += (logits - self.mean) / self.count
        lesion_logits = self._get_lesion_logits(logits)
        deviations = lesion_logits - self.lesion_mean
        self.lesion_mean += deviations / self.count
        self._squared_deviations += deviations * (lesion_logits - self.lesion_mean)

    def compute_weighted_variance(self, pass_count: int, extra_count: int = 0) -> Array:
        """Return the variance that the mean adds to the blended logits, after `extra_count` more passes."""
        variance = self._squared_deviations / self.count if self.is_refined else 0
        return self.weights**2 * variance * (1 / (self.count + extra_count) - 1 / pass_count)

    def _get_lesion_logits(self, logits: Array) -> Array:
        return compute_lesion_logits(logits[:, self._is_candidate], self._lesion_outputs)


def average_until_stable(
    tiles: Tiles,
    first_logits: Sequence[tuple[Tile, Array]],
    candidates: Array,
    run_pass: Callable[[Tile, int], Array],
    pass_count: int,
    min_pass_count: int,
    lesion_outputs: int,
) -> Iterator[tuple[Tile, Array]]:
    """Yield each tile with the mean logits of the passes that it needed.

    Args:
        tiles: The volume's tiles.
        first_logits: Each tile that is blended, with the logits of pass 0. They are modified.
        candidates: The padded mask of the voxels that may be lesion. Only they decide on further passes.
        run_pass: Returns a tile's logits for a pass index.
        pass_count: The number of passes in the whole ensemble.
        min_pass_count: The number of passes that every tile with a candidate gets.
        lesion_outputs: The number of outputs that are lesion labels.
    """
    candidate_count = int(np.count_nonzero(candidates))
    candidate_indices = np.full(candidates.shape, -1, np.int32)
    candidate_indices[candidates] = np.arange(candidate_count)
    samples = [
        _TileSample(tile, logits, candidate_indices, tiles.weight, lesion_outputs)
        for tile, logits in first_logits
    ]
    total_weights = np.zeros(candidate_count, np.float32)
    for sample in samples:
        total_weights[sample.indices] += sample.weights
    for sample in samples:
        sample.weights /= total_weights[sample.indices]
        sample.is_refined = tiles.has_weight_in(sample.tile, candidates)
        while sample.is_refined and sample.count < min_pass_count:
            sample.add_pass(run_pass(sample.tile, sample.count))
    while next_sample := _select_next_sample(samples, candidate_count, pass_count):
        next_sample.add_pass(run_pass(next_sample.tile, next_sample.count))
    return ((sample.tile, sample.mean) for sample in samples)


def _select_next_sample(
    samples: Sequence[_TileSample], candidate_count: int, pass_count: int
) -> _TileSample | None:
    """Return the tile whose next pass most reduces the expected changes, or None if they are in tolerance."""
    logits, variances = np.zeros((2, candidate_count), np.float32)
    for sample in samples:
        logits[sample.indices] += sample.weights * sample.lesion_mean
        variances[sample.indices] += sample.compute_weighted_variance(pass_count)
    probabilities = _compute_change_probabilities(logits, variances)
    if probabilities.sum() <= max(MAX_CHANGED_FRACTION * np.count_nonzero(logits > 0), MIN_CHANGED_VOXELS):
        return None

    def compute_gain(sample: _TileSample) -> float:
        reduction = sample.compute_weighted_variance(pass_count) - sample.compute_weighted_variance(
            pass_count, 1
        )
        reduced = _compute_change_probabilities(logits[sample.indices], variances[sample.indices] - reduction)
        return float((probabilities[sample.indices] - reduced).sum())

    return max(
        (sample for sample in samples if sample.is_refined and sample.count < pass_count),
        key=compute_gain,
        default=None,
    )


def _compute_change_probabilities(logits: Array, variances: Array) -> Array:
    return sigmoid(-PROBIT_SCALE * np.abs(logits) / np.sqrt(np.maximum(variances, MIN_VARIANCE)))
