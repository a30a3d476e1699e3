from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.processing.preprocess.config import Sampling
from lobule.processing.preprocess.volume import compute_network_grid
from lobule.tasks.lesion_detection import detect_lesions, segment_lesion

GRID = Grid((40, 90, 120), np.diag([1.0, 1, 2, 1]))
X, Y, Z = (GRID.compute_coordinates(axis) for axis in range(3))


class RisePredictor:
    """A slice network whose logit is 10 × the in-plane mean enhancement − 5."""

    preprocessing = Sampling(view="slices", spacing=[2, 1, 1], multiplanar=True)
    stage = SimpleNamespace(inputs=["pre", "early", "late", "point"])

    def compute_grid(self, grid):
        return compute_network_grid(grid, "slices", self.preprocessing.spacing)

    def compute_logits(self, inputs, roi_mask=None):
        return 10 * ndimage.uniform_filter(inputs[1] - inputs[0], (1, 3, 3))[None] - 5


def create_sphere(center, radius):
    return np.sqrt((X - center[0]) ** 2 + (Y - center[1]) ** 2 + (Z - center[2]) ** 2) < radius


def create_phases(rise):
    return [Image((1 + gain * rise).astype(np.float32), GRID) for gain in (0, 1, 1)]


def expand_mask(lesion):
    mask = np.zeros(GRID.shape, bool)
    mask[lesion.window] = lesion.mask
    return mask


def test_detect_lesions_reports_a_faint_lesion_beside_a_confident_one():
    strong, faint = create_sphere((30, 45, 40), 12), create_sphere((90, 45, 40), 7)
    lesions = detect_lesions(RisePredictor(), create_phases(1.5 * strong + 0.85 * faint), None, 0.8)
    (alone,) = detect_lesions(RisePredictor(), create_phases(0.85 * faint), None, 0.8)
    assert len(lesions) == 2
    assert lesions[0].confidence > lesions[1].confidence == pytest.approx(alone.confidence)
    assert expand_mask(lesions[1])[faint].mean() > 0.75


def test_detect_lesions_does_not_follow_a_vessel():
    tumor = create_sphere((30, 45, 40), 12)
    vessel = (np.hypot(Y - 45, Z - 40) < 1.6) & (X > 30) & (X < 110)
    (lesion,) = detect_lesions(RisePredictor(), create_phases(1.2 * (tumor | vessel)), None, 0.8)
    assert np.ptp(X[expand_mask(lesion)]) < 30


def test_detect_lesions_includes_a_necrotic_center():
    rim = create_sphere((60, 45, 40), 16) & ~create_sphere((60, 45, 40), 9)
    (lesion,) = detect_lesions(RisePredictor(), create_phases(1.2 * rim), None, 0.8)
    assert expand_mask(lesion)[create_sphere((60, 45, 40), 14)].all()


def test_detect_lesions_rejects_a_sheet_that_fills_one_slice():
    sheet = create_sphere((60, 45, 40), 20) & (Z == 40)
    phases = create_phases(1.2 * sheet)
    single_plane = RisePredictor()
    single_plane.preprocessing = Sampling(view="slices", spacing=[2, 1, 1])
    assert len(detect_lesions(single_plane, phases, None, 0.8)) == 1
    assert detect_lesions(RisePredictor(), phases, None, 0.8) == []


@pytest.mark.parametrize(
    ("point_mm", "box_mm"), [((93, 47, 42), None), (None, (78, 33, 28, 102, 57, 52))], ids=["point", "box"]
)
def test_segment_lesion_finds_only_the_prompted_lesion_below_the_threshold(point_mm, box_mm):
    strong, faint = create_sphere((30, 45, 40), 12), create_sphere((90, 45, 40), 8)
    phases = create_phases(1.5 * strong + 0.4 * faint)
    assert len(detect_lesions(RisePredictor(), phases, None, 0.8)) == 1
    mask = expand_mask(segment_lesion(RisePredictor(), phases, point_mm, box_mm))
    assert 2 * (mask & faint).sum() / (mask.sum() + faint.sum()) > 0.85


def test_segment_lesion_returns_none_without_enhancement():
    class NegativePredictor(RisePredictor):
        def compute_logits(self, inputs, roi_mask=None):
            return super().compute_logits(inputs) - 3

    assert segment_lesion(NegativePredictor(), create_phases(0 * X), (60, 45, 40), None) is None


def test_segment_lesion_rejects_a_point_outside_the_image():
    with pytest.raises(InputError, match="outside the image"):
        segment_lesion(RisePredictor(), create_phases(0 * X), (300, 45, 40), None)
