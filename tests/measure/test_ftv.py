"""The background threshold of FTV."""

import numpy as np
import pytest

from lobule.measure.ftv import FtvRule, compute_background_level, select_ftv_voxels


@pytest.mark.parametrize("step", [1, 0.37, 812.5])
def test_select_ftv_voxels_rounds_low_threshold_to_stored_value(step):
    stored = np.minimum(np.arange(1000) % 40, 34).reshape(10, 10, 10)  # 60% of 34 is 20.4.
    pre = stored.astype(np.float32) * np.float32(step)
    result = select_ftv_voxels(pre, 2 * pre, 2 * pre, np.ones(pre.shape, bool), FtvRule(min_neighbors=0))
    assert np.array_equal(result.mask, stored >= 20)
    assert result.background_level == pytest.approx(20 * step, rel=1e-4)


@pytest.mark.parametrize(
    "values",
    [np.minimum(np.arange(1000) % 70, 57), np.random.default_rng(0).random(1000)],
    ids=["high", "continuous"],
)
def test_compute_background_level_is_otherwise_exact(values):
    assert compute_background_level(values, 60) == pytest.approx(0.6 * np.percentile(values, 95))
