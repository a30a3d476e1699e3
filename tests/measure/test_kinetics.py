import numpy as np
import pytest
from scipy import ndimage

from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.measure.curves import measure_kinetics
from lobule.measure.ftv import FtvRule, count_neighbors, select_ftv_voxels
from lobule.measure.kinetics import (
    compute_curve_map,
    compute_percent_enhancement,
    compute_signal_enhancement_ratio,
    select_phases,
)
from lobule.measure.solids import measure_solid


@pytest.mark.parametrize(
    ("times", "overrides", "expected"),
    [
        ([-45, 45, 135, 225, 315, 405, 495], {}, (2, 5)),
        ([None] * 6, {}, (1, 5)),
        ([-45, 45, 135], {}, (1, 2)),
        ([-150, 150], {}, (1, None)),
        ([-45, 45, 135, 225, 315], {"early": 3}, (3, 4)),
        ([-45, 45, 135, 225, 315], {"late": 2}, (1, 2)),
    ],
)
def test_select_phases_returns_nearest_to_targets(times, overrides, expected):
    selection = select_phases(times, **overrides)
    assert (selection.early, selection.late) == expected


def test_select_phases_warns_of_unusual_times():
    assert select_phases([-150, 150, 450]).warnings == ()
    assert "late phase is at 1200 s" in select_phases([-150, 150, 1200]).warnings[0]
    with pytest.raises(InputError, match="from 1 to 2"):
        select_phases([None] * 3, late=3)


def test_maps_handle_unsigned_pixels():
    pre, early, late = np.array(
        [[100, 100, 100, 0, 100], [200, 200, 200, 9, 50], [250, 200, 150, 9, 100]], np.uint16
    )
    assert compute_percent_enhancement(pre, early).tolist() == [100, 100, 100, 0, -50]
    assert compute_signal_enhancement_ratio(pre, early, late).tolist() == pytest.approx(
        [2 / 3, 1, 2, 1, -np.inf]
    )
    assert compute_curve_map(*(values[None, None] for values in (pre, early, late))).ravel().tolist() == [
        1,
        2,
        3,
        0,
        0,
    ]


def test_count_neighbors_matches_convolution():
    mask = np.random.default_rng(0).random((5, 6, 7)) < 0.5
    expected = ndimage.convolve(mask.astype(int), np.ones((3, 3, 3), int), mode="constant") - mask
    assert np.array_equal(count_neighbors(mask), expected)


def test_ftv_counts_neighbors_outside_box():
    pre, box = np.full((5, 5, 5), 100), np.zeros((5, 5, 5), bool)
    box[2, 2, 2] = True
    assert select_ftv_voxels(pre, pre + 70, pre + 100, box, FtvRule(min_neighbors=26)).mask.sum() == 1
    assert select_ftv_voxels(pre, pre + 69, pre + 100, box, FtvRule()).mask.sum() == 0


def test_worst_curve_ignores_single_voxel():
    grid, mask = Grid((9, 9, 9), np.eye(4)), np.ones((9, 9, 9), bool)
    pre, early, late = (np.full(grid.shape, level, np.float32) for level in (100, 250, 290))
    late[4, 4, 4] = 120
    selection = select_phases([-150, 150, 450])
    assert measure_kinetics([pre, early, late], mask, grid, selection).worst == "fast persistent"
    late[:3] = 200
    kinetics = measure_kinetics([pre, early, late], mask, grid, selection)
    assert (kinetics.worst, kinetics.pe, kinetics.delayed) == ("fast washout", 150, "plateau")
    assert kinetics.shares["washout"] == pytest.approx(1 / 3, abs=0.005)


def test_measure_solid_recovers_oblique_ellipsoid():
    grid = Grid((40, 110, 90), [[0.7, 0, 0, -90], [0, -0.5, 0, 30], [0, 0, 1.5, -30], [0, 0, 0, 1]])
    x, y, z = (grid.compute_coordinates(axis) - center for axis, center in enumerate((-60, 2, 0)))
    solid = measure_solid(
        ((x + z) / 2**0.5 / 20) ** 2 + (y / 12) ** 2 + ((x - z) / 2**0.5 / 8) ** 2 < 1, grid
    )
    assert solid.volume_ml == pytest.approx(4 / 3 * np.pi * 20 * 12 * 8 / 1000, rel=0.01)
    assert (solid.long_axis, solid.short_axis) == pytest.approx((40, 24), abs=0.9)
    assert solid.centroid_mm == pytest.approx([-60, 2, 0], abs=0.15)
