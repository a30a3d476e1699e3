import cv2
import numpy as np
import pytest

from lobule.core.box import Box
from lobule.core.ultrasound import Region
from lobule.processing.color import detect_color_overlay
from lobule.processing.scan_area import create_full_image_area, find_scan_areas
from lobule.simulation.ultrasound import simulate_ultrasound

SCAN = np.array([120, 90, 600, 490])


def find_boxes(gray, regions=()):
    return np.array([area.box for area in find_scan_areas(gray, regions)])


def compress_jpeg(gray, quality=75):
    return cv2.imdecode(cv2.imencode(".jpg", gray, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)


def test_find_scan_areas_returns_all_of_a_cropped_scan(phantom):
    assert find_scan_areas(phantom.image)[0].mask.all()
    assert find_boxes(phantom.image).tolist() == [[0, 0, 480, 400]]


@pytest.mark.parametrize("background", [0, 16, 40, 255])
@pytest.mark.parametrize("compress", [False, True])
def test_find_scan_areas_excludes_the_screen_background(screen, background, compress):
    gray = np.where(screen.image == 0, background, screen.image).astype(np.uint8)
    assert np.abs(find_boxes(compress_jpeg(gray) if compress else gray) - SCAN).max() <= 7


def test_find_scan_areas_handles_a_4k_screenshot(screen):
    assert np.abs(find_boxes(cv2.resize(screen.image, None, fx=5, fy=5)) / 5 - SCAN).max() <= 4


def test_find_scan_areas_excludes_text_and_thumbnails(screen, phantom):
    gray = screen.image.copy()
    for y in range(100, 400, 13):
        cv2.putText(gray, "MI 1.2 DR65 W8", (2, y), cv2.FONT_HERSHEY_SIMPLEX, 0.42, 255, 1)
    gray[400:480, 630:715] = cv2.resize(phantom.image, (85, 80))
    assert np.abs(find_boxes(gray) - SCAN).max() <= 4


def test_find_scan_areas_follows_a_trapezoid(phantom):
    inside = cv2.fillConvexPoly(
        np.zeros((400, 480), np.uint8), np.array([[120, 0], [360, 0], [479, 399], [0, 399]]), 1
    )
    (area,) = find_scan_areas(phantom.image * inside)
    assert (area.crop_to_box(Box(0, 0, 480, 400)) != inside).mean() < 0.02


def test_find_scan_areas_spans_an_acoustic_shadow(phantom):
    profile = np.clip((np.abs(np.arange(480) - 240) - 30) / 40, 0, 1)
    assert find_boxes((phantom.image * profile).astype(np.uint8)).tolist() == [[0, 0, 480, 400]]


@pytest.mark.parametrize("gap", [0, 4, 30])
def test_find_scan_areas_separates_split_screen_panels(phantom, gap):
    other = np.roll(simulate_ultrasound(5).image, 30, axis=0)
    gray = np.hstack([phantom.image, np.zeros((400, gap), np.uint8), other])
    assert np.abs(find_boxes(gray) - [[0, 0, 480, 400], [480 + gap, 0, 960 + gap, 400]]).max() <= 5


def test_find_scan_areas_does_not_split_at_a_drawn_line(phantom):
    gray = phantom.image.copy()
    gray[:, 239:241] = 255
    assert len(find_boxes(gray)) == 1


def test_find_scan_areas_ignores_a_nested_color_region(screen):
    regions = Region(Box(*SCAN.tolist()), None), Region(Box(200, 150, 400, 300), None)
    assert find_boxes(screen.image, regions).tolist() == [SCAN.tolist()]


def test_find_scan_areas_is_empty_for_text_only(screen):
    gray = screen.image.copy()
    gray[90:490, 120:600] = 0
    assert find_scan_areas(gray) == []


@pytest.mark.parametrize("tint", [(1, 1, 1), (0.8, 0.85, 1), (1, 0.75, 0.45)])
def test_detect_color_overlay_distinguishes_tint_doppler_and_elastography(phantom, tint):
    rgb, area = (phantom.image[..., None] * tint).astype(np.uint8), create_full_image_area(phantom.image)
    cv2.putText(rgb, "RT 10:00", (60, 350), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255, 255, 0), 2)
    cv2.rectangle(rgb, (100, 60), (380, 300), (0, 255, 0), 1)
    assert detect_color_overlay(rgb, area) is None

    flow = rgb.copy()
    cv2.ellipse(flow, (200, 150), (14, 5), 30, 0, 360, (220, 20, 10), -1)
    cv2.ellipse(flow, (260, 190), (10, 5), 80, 0, 360, (10, 60, 230), -1)
    assert detect_color_overlay(flow, area) == "doppler"

    stiffness = cv2.applyColorMap(cv2.equalizeHist(cv2.blur(phantom.image, (40, 40))), cv2.COLORMAP_JET)
    rgb[60:300, 100:380] = (rgb // 2 + stiffness // 2)[60:300, 100:380]
    assert detect_color_overlay(rgb, area) == "elastography"


def test_find_scan_areas_excludes_the_face_of_a_curved_probe(phantom):
    y, x = np.indices(phantom.image.shape)
    radius, angle = np.hypot(x - 240, y + 110), np.arctan2(x - 240, y + 110)
    fan = (radius > 150) & (radius < 440) & (np.abs(angle) < 0.55)
    (area,) = find_scan_areas(phantom.image * fan)
    actual = area.crop_to_box(Box.from_shape(fan.shape))
    assert actual[fan].mean() > 0.97
    assert not actual[radius < 145].any()
