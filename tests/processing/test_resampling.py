import numpy as np
import pytest
import SimpleITK as sitk

from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.processing.resampling import resample_image


@pytest.mark.parametrize("axis", range(3))
def test_resample_image_averages_across_blocks(axis):
    shape = tuple(300 if index == axis else 40 for index in range(3))
    image = Image(np.random.default_rng(0).integers(0, 999, shape, np.uint16), Grid(shape, np.eye(4)))
    coarse = resample_image(
        image, image.grid.with_spacing(tuple(3 if index == axis else 1 for index in range(3)))
    )
    triples = np.moveaxis(image.array, axis, 0).reshape(100, 3, 40, 40)
    np.testing.assert_allclose(np.moveaxis(coarse.array, axis, 0), triples.mean(axis=1), atol=1e-3)


@pytest.mark.parametrize("angle", [0, 0.3])
def test_resample_image_matches_simpleitk(angle):
    source = Image(
        np.random.default_rng(0).random((8, 20, 24), np.float32), Grid((8, 20, 24), np.diag([1.5, 2, 4, 1]))
    )
    c, s = np.cos(angle), np.sin(angle)
    target = Grid((9, 7, 8), [[s, 0, c, 9], [-c, 0, s, 22], [0, 2, 0, 5], [0, 0, 0, 1]])
    expected = sitk.Resample(source.to_sitk(), Image(np.zeros(target.shape), target).to_sitk())
    assert np.allclose(resample_image(source, target).array, sitk.GetArrayFromImage(expected), atol=1e-5)
