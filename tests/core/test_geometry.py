import numpy as np
import pytest

from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image


def test_from_plane_takes_spacing_in_array_order():
    grid = Grid.from_plane((10, 20), (0.1, 0.3))
    assert grid.spacing == (0.1, 0.3)
    assert (grid.affine @ [1, 0, 0, 1])[0] == 0.3
    assert (grid.unit, Grid.from_plane((10, 20)).unit) == ("mm", "px")


@pytest.mark.parametrize("spacing", [(0, 1), (-1, 1), (np.nan, 1)])
def test_from_plane_refuses_invalid_spacing(spacing):
    with pytest.raises(InputError):
        Grid.from_plane((4, 4), spacing)


@pytest.mark.parametrize("thickness", [2, 2.00000007, 1.99999993])
def test_voxel_radius_ignores_spacing_rounding(thickness):
    grid = Grid((4, 4, 4), np.diag([0.7, 0.7, thickness, 1]))
    assert (grid.to_voxel_radius(3), grid.to_voxel_radius(5)) == ([2, 4, 4], [2, 7, 7])


def test_image_refuses_array_of_other_shape():
    with pytest.raises(InputError, match=r"\(4, 5\), found \(5, 4\)"):
        Image(np.zeros((5, 4)), Grid.from_plane((4, 5)))


def test_box_constructors_intersection_and_scale():
    mask = np.zeros((9, 9), bool)
    mask[2:4, 3:8] = True
    assert Box.from_mask(mask) == Box.from_corners(8, 4, 3, 2) == (3, 2, 8, 4)
    assert Box(0, 0, 2, 2).intersect(Box(5, 5, 6, 6)).area == 0
    assert Box(10, 10, 20, 30).scale(2) == (5, 0, 25, 40)
