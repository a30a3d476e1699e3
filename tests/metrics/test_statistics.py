import numpy as np
import pytest
from scipy import stats

from lobule.metrics.classification import compute_calibration_curve, estimate_roc_metrics
from lobule.metrics.statistics import Estimate, add_seed_variance, adjust_holm, compute_paired_p_value


@pytest.mark.parametrize("patients", [8, 17])
def test_paired_p_value_flips_whole_patients(patients):
    differences = np.random.default_rng(1).normal(0.3, 1, (patients, 3))
    exact = stats.permutation_test(
        [differences.sum(axis=1)], np.sum, permutation_type="samples", n_resamples=np.inf
    )
    assert compute_paired_p_value(differences.ravel(), np.repeat(range(patients), 3)) == pytest.approx(
        exact.pvalue, abs=0.01
    )


def test_adjust_holm_matches_worked_example():
    assert adjust_holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_auc_counts_ties_as_half():
    rng = np.random.default_rng(0)
    labels = rng.random(60) < 0.4
    scores = (rng.normal(size=60) + labels).round()
    area = estimate_roc_metrics(scores, labels, np.arange(60) // 2)["auc"]
    expected = stats.mannwhitneyu(scores[labels], scores[~labels]).statistic / labels.sum() / (~labels).sum()
    assert area.mean == pytest.approx(expected) and area.low < expected < area.high


def test_sensitivity_at_specificity_includes_exact_boundary():
    scores = np.array([*range(10), 8.5, 7.5, 20, 0.5])
    metrics = estimate_roc_metrics(scores, np.arange(14) >= 10, np.arange(14))
    assert [metrics[f"sensitivity_at_specificity_{n}"].mean for n in (80, 90, 95)] == [0.75, 0.5, 0.25]


def test_calibration_curve_skips_empty_bins():
    curve = compute_calibration_curve(np.array([0.0, 0.08, 0.9, 1.0]), np.array([False, False, False, True]))
    assert np.array(curve) == pytest.approx(np.array([[0.04, 0.95], [0, 0.5], [2, 2]]))


@pytest.mark.parametrize("seed_sd", [0, 0.05, 0.5])
def test_add_seed_variance_controls_false_positive_rate(seed_sd):
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(400):
        differences = rng.normal(0, seed_sd, (3, 1)) + rng.normal(0, 0.3, 30) + rng.normal(0, 0.2, (3, 30))
        mean, half_width = differences.mean(), 1.96 * differences.mean(axis=0).std() / 30**0.5
        estimate = Estimate(mean, mean - half_width, mean + half_width, 30, 30)
        p_values.append(add_seed_variance(estimate, differences.mean(axis=1))[1])
    assert 0.01 < np.mean(np.less(p_values, 0.05)) < 0.1


def test_paired_p_value_of_one_patient_or_no_difference_is_one():
    assert compute_paired_p_value([0.5, 0.2], ["a", "a"]) == compute_paired_p_value([0, 0], ["a", "b"]) == 1
