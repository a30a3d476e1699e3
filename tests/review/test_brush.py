import numpy as np
import pytest
from support.report_cases import AXIAL, OBLIQUE, REVERSED, SAGITTAL

from lobule.report.slices import crop_to_slice
from lobule.review.brush import apply_stroke, compute_stroke_distances, rasterize_volume_stroke

THICK_SLICES = AXIAL.with_spacing((10, 2, 2))


def get_stroke_positions(mask_grid, radius, spherical):
    """Return the LPS positions that a dot at (61, -19, 10) on an axial slice covers."""
    distances = compute_stroke_distances([(90, 20)], AXIAL.shape[1:], AXIAL.spacing[1:])[None]
    stroke = rasterize_volume_stroke(
        distances, crop_to_slice(AXIAL, 0, 20), 0, radius, mask_grid, spherical=spherical
    )
    return mask_grid.to_patient(np.argwhere(stroke)[:, ::-1])


@pytest.mark.parametrize("mask_grid", [AXIAL, REVERSED, SAGITTAL, OBLIQUE])
def test_spherical_brush_covers_same_region_on_any_grid(mask_grid):
    positions = get_stroke_positions(mask_grid, 15, spherical=True)
    assert positions.mean(axis=0) == pytest.approx([61, -19, 10], abs=1.1)
    assert len(positions) * mask_grid.voxel_ml == pytest.approx(4 / 3 * np.pi * 1.5**3, rel=0.08)


@pytest.mark.parametrize("mask_grid", [AXIAL, REVERSED, THICK_SLICES])
def test_disk_brush_covers_nearest_slice_of_mask(mask_grid):
    positions = get_stroke_positions(mask_grid, 11, spherical=False)
    (z,) = np.unique(positions[:, 2])
    assert abs(z - 10) <= mask_grid.spacing[0] / 2
    assert len(positions) * 4 == pytest.approx(np.pi * 11**2, rel=0.05)


def test_compute_stroke_distances_uses_spacing_and_connects_vertices():
    distances = compute_stroke_distances([(0, 2), (8, 2)], (5, 10), (3, 1))
    assert (distances[2, 4], distances[0, 4], distances[2, 9]) == (0, 6, 1)


@pytest.mark.parametrize(
    ("stroke", "erase", "expected"),
    [
        ("0010000", False, "4440000"),
        ("0001000", False, "4409000"),
        ("1111111", False, "4444444"),
        ("0100001", True, "4000000"),
    ],
)
def test_apply_stroke_extends_touched_label_and_keeps_others(stroke, erase, expected):
    labels = np.array([[4, 4, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 7]], np.uint8)
    stroke_mask = np.zeros(labels.shape, bool)
    stroke_mask[0] = [digit == "1" for digit in stroke]
    result = apply_stroke(labels, stroke_mask, erase=erase, new_label=9)
    assert "".join(map(str, result[0])) == expected
    assert np.array_equal(result[1:], labels[1:])
