import numpy as np
import pytest

from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.simulation.unsuppressed import synthesize_unsuppressed_t1


def test_synthesize_unsuppressed_t1_inverts_tissue_contrast_under_shading():
    grid = Grid((6, 100, 100), np.diag([1.0, 1, 2, 1]))
    _, rows, columns = np.indices(grid.shape)
    fgt_mask, muscle_mask = np.hypot(rows - 45, columns - 50) < 10, rows >= 85
    breast_mask = (rows >= 20) & (rows < 70)  # The fat between it and the muscle has no label.
    signal = np.where(fgt_mask | muscle_mask, 300, 100 * (rows >= 20)) * np.exp(columns / 150)
    image = Image(signal.astype(np.float32), grid)
    result = synthesize_unsuppressed_t1(image, breast_mask, fgt_mask, np.random.default_rng(0)).array
    air, fat, fgt, unlabeled_fat, muscle = result[:, [5, 28, 45, 77, 92], 45:55].mean(axis=(0, 2))
    assert air < 0.05
    assert (fat, unlabeled_fat) == pytest.approx((1, 1), abs=0.05)
    assert 0.15 < fgt < 0.55
    assert muscle == pytest.approx(fgt, abs=0.05)
