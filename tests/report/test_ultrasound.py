import base64
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.browser import (
    MARKUP,
    PHONE_VIEWPORT,
    decode_image,
    find_orange,
    has_horizontal_overflow,
    measure_bounds,
)

import lobule
from lobule.core.box import Box
from lobule.core.descriptors import LesionDescriptors
from lobule.core.findings import FrameFindings, Rejection, UltrasoundData
from lobule.core.grid import Grid
from lobule.core.image import LabelMap
from lobule.measure.lesions import measure_lesion
from lobule.models.store import ModelDirectory
from lobule.processing.components import Patch
from lobule.report.overlays import find_edge_contours
from lobule.report.thumbnails import render_ultrasound_thumbnail
from lobule.report.ultrasound import MAX_FRAME_COUNT, render_ultrasound

# Pixels twice as tall as wide, so the scan is 30 mm square.
GRID, SCAN = Grid.from_plane((200, 400), (0.2, 0.1)), Box(60, 40, 360, 190)
MODEL = ModelDirectory.open("ultrasound-lesion")


def create_frame(width_mm, gray=150):
    """Pixels, labels and lesions: a dark ellipse, 6 mm high, in a scan with a white banner round it."""
    rows, columns = np.indices(GRID.shape)
    inside = ((columns - 260) * 0.2) ** 2 * 36 + ((rows - 90) * 0.4 * width_mm) ** 2 < 36 * width_mm**2
    pixels = np.full(GRID.shape, 255, np.uint8)
    pixels[SCAN.slices] = gray
    pixels[inside] = 10
    if not width_mm:
        return pixels, inside.view(np.uint8), []
    box, area = Box.from_mask(inside), Patch(SCAN, np.ones((SCAN.height, SCAN.width), bool))
    lesion = measure_lesion(Patch(box, inside[box.slices]), area, GRID, 1, 0.9, "left")
    return pixels, inside.view(np.uint8), [lesion]


def create_case(frames, reported=0, **changes):
    pixels, labels, lesions = frames[reported]
    models = {"ultrasound-lesion": MODEL.get_identity()}
    findings = UltrasoundData(
        case="phantom",
        modality="ultrasound",
        lesions=lesions,
        flags=[],
        warnings=[],
        frame=reported,
        frames=[FrameFindings(index, frame[2]) for index, frame in enumerate(frames)] if frames[1:] else [],
        scan_areas=[SCAN],
        provenance={"lobule": "1.0", "models": models, "box": None},
    )
    return replace(findings, **changes), pixels, LabelMap(labels, GRID)


def capture_scan(page):
    return decode_image(page.locator("#scan svg").screenshot())[2:-2, 2:-2]


def test_contour_and_calipers_match_lesion(open_page):
    page = open_page(render_ultrasound(*create_case([create_frame(12)])))
    assert page.inner_text("[data-name=Side]") == "left"
    pixels = capture_scan(page)
    per_mm = (pixels.shape[1] + 4) / 30
    assert pixels.shape[0] == pytest.approx(pixels.shape[1], abs=2)
    lengths = page.locator("#scan line").evaluate_all(
        "all => all.map(at => at.getBoundingClientRect()).map(box => Math.hypot(box.width, box.height))"
    )
    assert np.divide(lengths, per_mm) == pytest.approx([12, 6], abs=0.3)
    page.add_style_tag(content="#scan text { display: none }")
    outline = measure_bounds(find_orange(capture_scan(page)))

    page.uncheck("#outlines")
    plain = capture_scan(page)
    assert plain.max() < 200  # no marks, and none of the banner
    assert np.ravel(outline) == pytest.approx(np.ravel(measure_bounds(plain.max(axis=2) < 80)), abs=3)
    page.set_viewport_size(PHONE_VIEWPORT)
    assert not has_horizontal_overflow(page)


def test_find_edge_contours_follows_pixel_edges():
    mask = np.zeros((4, 5), bool)
    mask[1:4, 0:2] = True
    (points,) = find_edge_contours(mask)
    assert sorted(points.tolist()) == [[-0.5, 0.5], [-0.5, 3.5], [1.5, 0.5], [1.5, 3.5]]


def test_slider_and_wheel_select_cine_frames(open_page):
    frames = [create_frame(0, gray=100), create_frame(8), create_frame(12)]
    page = open_page(render_ultrasound(*create_case(frames, 2), cine=[frame[:2] for frame in frames]))
    caption = page.locator("#scan figcaption")
    assert caption.inner_text().startswith("Frame 3 of 3, as reported.")
    page.fill("#frame", "0")
    pixels = capture_scan(page)
    assert caption.inner_text() == "Frame 1 of 3. Nothing is outlined."
    assert np.abs(pixels - 100).max() < 5

    page.hover("#scan svg")
    page.mouse.wheel(0, 100)
    page.get_by_text("Frame 2 of 3").wait_for()
    assert f"{frames[1][2][0].long_axis:.1f}" in caption.inner_text()
    assert find_orange(capture_scan(page)).any()
    page.pdf()
    assert caption.inner_text().startswith("Frame 3 of 3")
    page.click("#play")
    page.get_by_text("Frame 1 of 3").wait_for()
    page.click("#reported")
    assert (page.input_value("#frame"), page.get_attribute("#play", "aria-pressed")) == ("2", "false")


def test_long_cine_is_subsampled_around_reported_frame(open_page):
    frames, accessed_indices = [create_frame(12)] * (2 * MAX_FRAME_COUNT + 20), []

    class RecordingCine:
        def __getitem__(self, index):
            accessed_indices.append(index)
            return frames[index][:2]

    page = open_page(render_ultrasound(*create_case(frames, 100), cine=RecordingCine()))
    assert accessed_indices == [index for index in range(1, len(frames), 3) if index != 100]
    page.click("#reported")
    assert page.inner_text("#scan b") == "Frame 101 of 500, as reported."
    assert "One frame in 3" in page.inner_text(".timeline")


def test_render_ultrasound_escapes_markup(open_page):
    page = open_page(render_ultrasound(*create_case([create_frame(0)], case=MARKUP, warnings=[MARKUP])))
    assert page.inner_text("h1") == "No lesion found"
    assert page.locator(".injected").count() == 0
    assert MARKUP in page.inner_text("header") and MARKUP in page.inner_text(".warnings")


def test_report_describes_model_from_stored_card():
    def render_report(model):
        provenance = {"lobule": "1.0", "models": {"ultrasound-lesion": model}, "box": None}
        return render_ultrasound(*create_case([create_frame(12)], provenance=provenance))

    summary, other = MODEL.card.training.summary, {"name": MODEL.card.name, "sha256": "0" * 64}
    assert summary in render_report(MODEL.get_identity()) and "BrEaST" in render_report(MODEL.get_identity())
    card = {"description": "", "training": {"data": [], "summary": "Two scans."}, "scores": {}}
    assert "Two scans." in render_report(other | {"card": card}) and summary not in render_report(
        other | {"card": card}
    )


def test_thumbnail_is_cropped_to_scan_with_square_pixels():
    pixels = decode_image(render_ultrasound_thumbnail(*create_case([create_frame(12)])))
    assert pixels.shape[:2] == (192, 192)
    assert pixels.min(axis=2).max() < 220
    center, size = measure_bounds(find_orange(pixels))
    assert np.ravel([center, size]) * 30 / 192 == pytest.approx([20, 10, 12, 6], abs=0.7)


def test_report_shows_descriptors_and_labels_malignancy_as_research_score(open_page):
    pixels, labels, (lesion,) = create_frame(12)
    descriptors = LesionDescriptors(shape="oval", solidity=0.97, margin_sharpness=0.41)
    lesion = replace(lesion, malignancy=0.834, descriptors=descriptors)
    page = open_page(render_ultrasound(*create_case([(pixels, labels, [lesion])])))
    assert page.inner_text("[data-name='Malignancy, research score']") == "0.83"
    assert page.inner_text("[data-name=Shape]").split() == ["oval", "solidity", "0.97"]
    assert page.inner_text("[data-name=Margin]").split() == ["–", "sharpness", "0.41"]
    assert "BI-RADS" not in page.inner_text("main")
    page.set_viewport_size(PHONE_VIEWPORT)
    assert not has_horizontal_overflow(page)


def test_rejected_input_is_not_reported_as_lesion_free():
    rejection = Rejection("not_ultrasound", "This is a photograph.")
    html = render_ultrasound(*create_case([create_frame(0)], status="rejected", rejection=rejection))
    assert "Not analyzed: This is a photograph." in html
    assert "No lesion found" not in html


def test_text_beside_trapezoid_is_blank_in_report_and_thumbnail(phantom):
    height, width = phantom.image.shape
    trapezoid = np.array([(130, 0), (width - 130, 0), (width - 1, height - 1), (0, height - 1)])
    scan_mask = cv2.fillPoly(np.zeros_like(phantom.image), [trapezoid], (1,))
    pixels = np.pad(phantom.image * scan_mask, 40)
    cv2.putText(pixels, "SMITH", (48, 75), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255,), 2)
    files = lobule.analyze(pixels).render_files()
    report_jpeg = base64.b64decode(re.search(rb'image/jpeg;base64,([^"]+)', files["report.html"])[1])
    for image in map(decode_image, (report_jpeg, files["thumbnail.jpg"])):
        assert image.shape[1] / image.shape[0] == pytest.approx(width / height, rel=0.1)
        assert image[: image.shape[0] // 8, : image.shape[1] // 6].max() < 20
