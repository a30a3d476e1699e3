import numpy as np
import pytest

from lobule.core.box import Box
from lobule.core.grid import Grid
from lobule.measure.lesions import measure_lesion
from lobule.processing.components import Patch, find_components

SHAPE = (500, 600)
SCAN = Patch(Box(20, 50, 580, 480), np.ones((430, 560), bool))


def measure_mask(mask, spacing):
    return measure_lesion(find_components(mask)[0], SCAN, Grid.from_plane(SHAPE, spacing), 1, 0.9, None)


@pytest.mark.parametrize("spacing", [(0.1, 0.1), (0.06, 0.15), (0.15, 0.07)])
@pytest.mark.parametrize("degrees", [0, 30, 60, 90, 155])
def test_measure_lesion_matches_analytic_ellipses(spacing, degrees):
    rows, columns = np.indices(SHAPE)
    y, x, angle = (rows - 250.3) * spacing[0], (columns - 300.2) * spacing[1], np.radians(degrees)
    u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    lesion = measure_mask((u / 9) ** 2 + (v / 4) ** 2 <= 1, spacing)
    tilt = min(degrees, 180 - degrees)
    assert (lesion.long_axis, lesion.short_axis) == pytest.approx((18, 8), abs=0.15)
    assert lesion.area == pytest.approx(np.pi * 36, rel=0.005)
    assert lesion.angle_to_skin == pytest.approx(tilt, abs=0.5)
    assert lesion.orientation == ("parallel" if tilt < 45 else "not parallel")
    half_height = np.hypot(9 * np.sin(angle), 4 * np.cos(angle))
    assert lesion.depth == pytest.approx((250.3 - 49.5) * spacing[0] - half_height, abs=spacing[0])
    assert (lesion.unit, lesion.cut_off) == ("mm", False)
    start, end = np.array(lesion.long_axis_ends) * spacing[::-1]
    assert np.hypot(*(end - start)) == pytest.approx(lesion.long_axis, abs=0.03)


def test_measure_lesion_orientation_uses_pixel_spacing():
    mask = np.zeros(SHAPE, bool)
    mask[100:200, 100:250] = True
    assert measure_mask(mask, None).orientation == "parallel"
    assert measure_mask(mask, (0.2, 0.1)).orientation == "not parallel"


def test_measure_lesion_uses_pixels_without_calibration():
    mask = np.zeros(SHAPE, bool)
    mask[100:130, 100:140] = True
    lesion = measure_mask(mask, None)
    assert (lesion.unit, lesion.area, lesion.depth, lesion.angle_to_skin) == ("px", 1200, 50, 0)
    assert (lesion.long_axis, lesion.short_axis) == pytest.approx((50, 37.5), abs=0.7)


def test_measure_lesion_reports_a_round_lesion_as_not_parallel():
    rows, columns = np.indices(SHAPE)
    assert measure_mask(np.hypot(rows - 200, (columns - 200) / 1.02) < 40, None).orientation == "not parallel"


def test_measure_lesion_handles_one_pixel_at_the_edge():
    mask = np.zeros(SHAPE, bool)
    mask[100, 20] = True
    lesion = measure_mask(mask, (0.1, 0.2))
    assert (lesion.long_axis, lesion.short_axis, lesion.cut_off) == (0.2, 0.1, True)
