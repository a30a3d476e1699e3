import numpy as np
import pandas as pd
import pytest

import lobule

SCORES = [0.9, 0.6, 0.4, 0.1]


@pytest.mark.parametrize(
    "labels", [np.array([True, False, True, False]), pd.Series([1, 0, 1, 0]), [1.0, 0, 1, 0]]
)
def test_roc_curve_accepts_boolean_and_numeric_labels(labels):
    false_rates, true_rates = lobule.compute_roc_curve(SCORES, labels)
    assert false_rates.tolist() == [0, 0, 0.5, 0.5, 1]
    assert true_rates.tolist() == [0, 0.5, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("scores", "labels", "cause"),
    [
        ([0.9, np.nan], [1, 0], "1 of the scores are NaN"),
        ([0.9, 0.1], [2, 1], "has the value 2"),
        ([0.9, 0.1], [1, np.nan], "has the value nan"),
        ([0.9, 0.1], ["malignant", "benign"], "labels of 0 or 1"),
        ([0.9, 0.1], [1], "shape"),
    ],
)
def test_roc_curve_rejects_invalid_input(scores, labels, cause):
    with pytest.raises(lobule.LobuleError, match=cause):
        lobule.compute_roc_curve(scores, labels)
