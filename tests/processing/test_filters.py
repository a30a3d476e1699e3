import numpy as np
import pytest
from scipy import ndimage

from lobule.processing.filters import label_components_3d


@pytest.mark.parametrize("diagonal", [True, False])
@pytest.mark.parametrize("density", [0, 0.01, 0.05, 0.4])
def test_label_components_3d_equals_scipy(density, diagonal):
    mask = np.random.default_rng(0).random((6, 30, 40)) < density
    expected, _ = ndimage.label(mask, np.ones((3, 3, 3)) if diagonal else None)
    labels, windows = label_components_3d(mask, diagonal)
    assert np.array_equal(labels, expected)
    assert windows == ndimage.find_objects(expected)
