"""Metrics that count pixels."""

from typing import NamedTuple

import numpy as np

from lobule.core.grid import Array


class Overlap(NamedTuple):
    """A ratio whose denominator is 0 is None, except that two empty masks have Dice and IoU 1."""

    dice: float
    iou: float
    sensitivity: float | None
    specificity: float | None
    ppv: float | None
    accuracy: float


def compute_overlap(prediction: Array, reference: Array) -> Overlap:
    """Compare two boolean masks on one grid."""
    true_positives = int(np.count_nonzero(prediction & reference))
    false_positives = int(np.count_nonzero(prediction)) - true_positives
    false_negatives = int(np.count_nonzero(reference)) - true_positives
    true_negatives = reference.size - true_positives - false_positives - false_negatives
    union = true_positives + false_positives + false_negatives
    return Overlap(
        dice=2 * true_positives / (union + true_positives) if union else 1.0,
        iou=true_positives / union if union else 1.0,
        sensitivity=true_positives / (true_positives + false_negatives)
        if true_positives + false_negatives
        else None,
        specificity=true_negatives / (true_negatives + false_positives)
        if true_negatives + false_positives
        else None,
        # An empty prediction scores 0, since excluding it would reward misses.
        ppv=true_positives / (true_positives + false_positives)
        if true_positives + false_positives
        else 0.0
        if false_negatives
        else None,
        accuracy=(true_positives + true_negatives) / reference.size,
    )
