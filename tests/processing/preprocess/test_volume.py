import numpy as np
import pytest

from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.processing.preprocess.volume import create_fgt_inputs


def test_create_fgt_inputs_adds_adjacent_slices_and_depth():
    grid = Grid((5, 80, 4), np.diag([1.0, 1, 2, 1]))
    image = Image(np.indices(grid.shape, np.float32)[0] + 1, grid)
    breast = LabelMap((np.indices(grid.shape)[1] >= 40).view(np.uint8), grid)
    signal, polarity, previous, following, depth = create_fgt_inputs(image, grid, breast, False, True)
    assert signal[:, 0, 0] * 5 == pytest.approx([1, 2, 3, 4, 5])
    assert previous[:, 0, 0] * 5 == pytest.approx([1, 1, 2, 3, 4])
    assert following[:, 0, 0] * 5 == pytest.approx([2, 3, 4, 5, 5])
    assert (polarity == -1).all()
    # The edge of the field of view is no surface of the breast.
    assert depth[0, [0, 40, 48, 79], 0] == pytest.approx([0, 0.52, 0.86, 1], abs=0.02)
    assert len(create_fgt_inputs(image, grid, breast, False, False)) == 2
