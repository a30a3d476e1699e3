import cv2
import numpy as np
import pytest

from lobule.analysis.cine import segment_cine
from lobule.core.grid import Grid
from lobule.core.ultrasound import UltrasoundStudy
from lobule.processing.components import find_components
from lobule.processing.scan_area import create_full_image_area
from lobule.tasks.ultrasound_lesion import Detection, Frame

SHAPE = (320, 320)


def draw_frame(radius):
    pixels = np.full(SHAPE, 120, np.uint8)
    return cv2.circle(pixels, (160 * 16, 160 * 16), round(radius * 16), 60, -1, shift=4) if radius else pixels


def run_cine(radii):
    """Return the result of `segment_cine` for disks of `radii`, and the indices that were segmented."""
    segmented = []

    def segment_indexed_frame(index, pixels):
        segmented.append(index)
        area = create_full_image_area(pixels)
        detections = [Detection(patch, 0.9, area) for patch in find_components(pixels < 100)]
        return Frame(index, pixels, [area], True, detections)

    study = UltrasoundStudy(Grid.from_plane(SHAPE, None), lambda index: draw_frame(radii[index]), len(radii))
    return *segment_cine(study, segment_indexed_frame, 1), segmented


@pytest.mark.parametrize("peak_index", [61, 100, 135])
def test_segment_cine_finds_the_largest_frame_with_under_a_third_of_the_frames(peak_index):
    radii = np.maximum(0, 40 - 0.7 * np.abs(np.arange(200) - peak_index))
    frames, best_index, segmented = run_cine(radii)
    assert best_index == peak_index
    assert len(segmented) == len(set(segmented)) < 200 / 3
    assert [index for index, frame in enumerate(frames) if not frame.is_interpolated] == sorted(segmented)
    assert [bool(frame.detections) for frame in frames] == list(radii > 0)
    for frame, radius in zip(frames, radii, strict=True):
        if radius > 10:
            assert frame.detections[0].patch.area == pytest.approx((draw_frame(radius) < 100).sum(), rel=0.12)


def test_segment_cine_finds_a_lesion_in_one_frame_between_keyframes():
    frames, best_index, _ = run_cine([20 * (index == 13) for index in range(40)])
    assert best_index == 13
    assert sum(len(frame.detections) for frame in frames) == 1


def test_segment_cine_segments_every_frame_of_a_short_loop():
    assert run_cine([20] * 12)[2] == list(range(12))
