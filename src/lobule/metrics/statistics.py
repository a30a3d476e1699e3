"""Intervals and tests that resample patients, since one patient's images are not independent."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from lobule.core.grid import Array

BOOTSTRAP_RESAMPLES = 2000
MAX_PERMUTATIONS = 20000
BATCH_SIZE = 100  # Resamples in memory at once.
INTERVAL_QUANTILES = (0.025, 0.975)


class Estimate(NamedTuple):
    """A metric with its 95% interval from `low` to `high`. A single patient gives no interval."""

    mean: float
    low: float | None
    high: float | None
    cases: int
    patients: int


def resample_patients(patient_count: int, resample_count: int, seed: int = 0) -> Iterator[Array]:
    """Yield bootstrap resamples of patient indices, in batches of shape (`BATCH_SIZE`, `patient_count`)."""
    rng = np.random.default_rng(seed)
    for _ in range(resample_count // BATCH_SIZE):
        yield rng.integers(patient_count, size=(BATCH_SIZE, patient_count))


def bootstrap_by_patient(
    values: Sequence[float], patients: Sequence[str], counts: Sequence[float] | None = None, seed: int = 0
) -> Estimate:
    """Estimate the mean of `values` or, given `counts`, the ratio of sums, with a percentile interval."""
    names, patient_indices = np.unique(patients, return_inverse=True)
    totals = np.bincount(patient_indices, values)
    sizes = np.bincount(patient_indices, counts)
    mean = float(totals.sum() / sizes.sum())
    if len(names) < 2:
        return Estimate(mean, None, None, len(values), len(names))
    batches = resample_patients(len(names), BOOTSTRAP_RESAMPLES, seed)
    means = np.concatenate([totals[batch].sum(axis=1) / sizes[batch].sum(axis=1) for batch in batches])
    low, high = np.quantile(means, INTERVAL_QUANTILES).tolist()
    return Estimate(mean, low, high, len(values), len(names))


def compute_paired_p_value(differences: Sequence[float], patients: Sequence[str]) -> float:
    """Return the two-sided p-value of a permutation test that flips the sign of each patient's total.

    The test is exact if there are at most `MAX_PERMUTATIONS` sign patterns. It is that of SciPy's
    `permutation_test`, whose import would take a fifth of a small comparison's time.
    """
    totals = np.bincount(np.unique(patients, return_inverse=True)[1], differences)
    totals = totals[totals != 0]  # Flipping a zero changes nothing.
    if 2 ** len(totals) <= MAX_PERMUTATIONS:
        sums = np.array(list(product((1, -1), repeat=len(totals)))) @ totals
    else:
        rng = np.random.default_rng(0)
        batch_count = MAX_PERMUTATIONS // BATCH_SIZE
        random_sums = [rng.choice((1, -1), (BATCH_SIZE, len(totals))) @ totals for _ in range(batch_count)]
        sums = np.append(random_sums, totals.sum())  # The observed signs count, so that p is never 0.
    rounding_tolerance = 1e-12 * np.abs(totals).sum()
    return float(np.mean(np.abs(sums) >= abs(totals.sum()) - rounding_tolerance))


def add_seed_variance(estimate: Estimate, seed_means: Sequence[float]) -> tuple[Estimate, float]:
    """Widen an interval over patients by the variation between training seeds.

    The two variances are added, and the result is a t interval with Satterthwaite's degrees of freedom.

    Args:
        estimate: The metric averaged over seeds, with its interval over patients.
        seed_means: The metric of each of at least two seeds.

    Returns:
        The widened estimate, and the two-sided p-value of the hypothesis that its mean is 0.
    """
    from scipy.stats import t as student_t

    if estimate.low is None or estimate.high is None:
        return estimate, 1.0
    quantile = INTERVAL_QUANTILES[1]
    patient_variance = ((estimate.high - estimate.low) / (2 * NormalDist().inv_cdf(quantile))) ** 2
    patient_variance *= estimate.patients / (estimate.patients - 1)  # The bootstrap divides by n.
    seed_variance = float(np.var(seed_means, ddof=1)) / len(seed_means)
    variance = patient_variance + seed_variance
    if variance < 1e-24:
        # Every patient and seed agrees, which a sign test rates by the number of patients.
        return estimate, 2.0 ** (1 - estimate.patients) if estimate.mean else 1.0
    degrees_of_freedom = variance**2 / (
        patient_variance**2 / (estimate.patients - 1) + seed_variance**2 / (len(seed_means) - 1)
    )
    standard_error = math.sqrt(variance)
    half_width = float(student_t.ppf(quantile, degrees_of_freedom)) * standard_error
    p_value = 2 * float(student_t.sf(abs(estimate.mean) / standard_error, degrees_of_freedom))
    return estimate._replace(low=estimate.mean - half_width, high=estimate.mean + half_width), p_value


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction for multiple tests."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
