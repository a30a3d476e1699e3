"""Metrics of a binary classifier."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.metrics.statistics import INTERVAL_QUANTILES, Estimate, resample_patients

ROC_RESAMPLES = 500
SPECIFICITY_PERCENTS = (80, 90, 95)
CALIBRATION_BIN_COUNT = 10


def compute_roc_curve(scores: ArrayLike, labels: ArrayLike) -> tuple[Array, Array]:
    """Return the false and the true positive rates from (0, 0) to (1, 1), by descending distinct score.

    Args:
        scores: A number for each case, higher for the positive class.
        labels: The class of each case, as booleans or as 0 and 1. The rate of an absent class is NaN.

    Raises:
        InputError: A score is missing, a label has another value, or the lengths differ.
    """
    try:
        score_values, label_values = np.asarray(scores, float), np.asarray(labels, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"expected numeric scores, and labels of 0 or 1 ({error})") from error
    if score_values.ndim != 1 or score_values.shape != label_values.shape:
        raise InputError(
            f"scores has the shape {score_values.shape} and labels {label_values.shape}; "
            "expected one value of each for every case"
        )
    if missing_count := np.isnan(score_values).sum():
        raise InputError(f"{missing_count} of the scores are NaN; use 0 for a case without a lesion")
    if len(invalid_labels := np.setdiff1d(label_values, (0, 1))):
        raise InputError(f"labels has the value {invalid_labels[0]:g}; expected booleans, or 0 and 1")
    return _accumulate_rates(_rank_scores(score_values), label_values == 1, np.ones(len(score_values)))


def estimate_roc_metrics(scores: Array, labels: Array, patients: Sequence[str]) -> dict[str, Estimate]:
    """Estimate `auc`, and `sensitivity_at_specificity_N` for each N in `SPECIFICITY_PERCENTS`.

    Each sensitivity is the highest that any threshold reaches with at least that specificity.

    Args:
        scores: Higher for the positive class.
        labels: Boolean, with both classes present.
        patients: The patient of each score. Intervals resample patients.
    """
    ranks = _rank_scores(scores)

    def compute_metrics(weights: Array) -> list[float]:
        false_rates, true_rates = _accumulate_rates(ranks, labels, weights)
        sensitivities = [
            true_rates[false_rates <= (100 - percent) / 100].max() for percent in SPECIFICITY_PERCENTS
        ]
        return [float(value) for value in (np.trapezoid(true_rates, false_rates), *sensitivities)]

    patient_names, patient_indices = np.unique(patients, return_inverse=True)
    patient_count = len(patient_names)
    replicates = []
    for batch in resample_patients(patient_count, ROC_RESAMPLES if patient_count > 1 else 0):
        for resample in batch:
            weights = np.bincount(resample, minlength=patient_count)[patient_indices]
            if weights[labels].any() and weights[~labels].any():
                replicates.append(compute_metrics(weights))
    names = ["auc", *(f"sensitivity_at_specificity_{percent}" for percent in SPECIFICITY_PERCENTS)]
    intervals = [(None, None)] * len(names)
    if replicates:
        intervals = np.quantile(replicates, INTERVAL_QUANTILES, axis=0).T.tolist()
    return {
        name: Estimate(value, low, high, len(scores), patient_count)
        for name, value, (low, high) in zip(
            names, compute_metrics(np.ones(len(scores))), intervals, strict=True
        )
    }


def compute_calibration_curve(probabilities: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return the mean probability, the positive fraction and the size of each non-empty, equal-width bin."""
    bins = np.minimum((probabilities * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    bins = np.unique(bins, return_inverse=True)[1]
    sizes = np.bincount(bins)
    return np.bincount(bins, probabilities) / sizes, np.bincount(bins, labels) / sizes, sizes


def _rank_scores(scores: Array) -> Array:
    """Rank from 1 for the highest score. Equal scores share a rank."""
    return np.unique(-scores, return_inverse=True)[1] + 1


def _accumulate_rates(ranks: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    counts = [np.bincount(ranks, in_class * weights).cumsum() for in_class in (~labels, labels)]
    false_rates, true_rates = (count / count[-1] if count[-1] else count * np.nan for count in counts)
    return false_rates, true_rates
