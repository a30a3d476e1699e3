"""The MRI viewer, judged by what is on its canvas."""

import numpy as np
import pytest
from support.browser import (
    decode_image,
    find_color,
    find_orange,
    measure_bounds,
)
from support.report_cases import (
    LESION_CENTER,
    LESION_RADII,
    OBLIQUE,
    SAGITTAL,
    create_mri_case,
)

from lobule.report.mri import render_mri

# NiiVue draws its letters on the canvas, so note where as the bundle defines itself.
RECORD_LETTERS_SCRIPT = """
window.letters = {};
new MutationObserver(() => {
    const prototype = window.niivue?.Niivue.prototype;
    if (!prototype || prototype.noted) return;
    const drawText = (prototype.noted = prototype.drawText);
    prototype.drawText = function (xy, text, ...rest) {
        window.letters[text] = [...xy];
        return drawText.call(this, xy, text, ...rest);
    };
}).observe(document, { childList: true, subtree: true });
"""
DISABLE_WEBGL_SCRIPT = """
const getContext = HTMLCanvasElement.prototype.getContext;
HTMLCanvasElement.prototype.getContext = function (kind, ...rest) {
    return kind === "webgl2" ? null : getContext.call(this, kind, ...rest);
};
"""


def wait_until_idle(page):
    page.wait_for_selector("#viewer[aria-busy=false]")


def open_viewer(open_page, case, script=None):
    page = open_page(render_mri(*case), init_script=script)
    # The cost of software rendering is proportional to the pixel count.
    page.add_style_tag(content=".stage { width: 480px; height: 240px }")
    if page.locator(".stage").bounding_box()["y"] > page.viewport_size["height"]:
        assert page.evaluate("window.niivue") is None  # the first screen does not wait for it
    page.locator(".stage").scroll_into_view_if_needed()
    wait_until_idle(page)
    return page


def capture_canvas(page):
    wait_until_idle(page)
    return decode_image(page.locator("canvas").screenshot())[1:-1, 1:-1]


def select_plane(page, plane):
    page.get_by_role("button", name=plane).click()
    return capture_canvas(page)


@pytest.mark.parametrize("grid", [SAGITTAL, OBLIQUE], ids=["sagittal", "oblique"])
def test_viewer_shows_left_lesion_on_side_labeled_left(open_page, grid):
    page = open_viewer(open_page, create_mri_case(grid), RECORD_LETTERS_SCRIPT)
    page.add_style_tag(content=".lesion-labels { display: none }")
    assert page.inner_text("[aria-pressed=true]") == ("Sagittal" if grid is SAGITTAL else "Axial")
    tissue, position = page.inner_text("[name=position]").split(" · LPS ")
    assert tissue == "left breast, lesion"
    assert list(map(float, position.removesuffix(" mm").split(","))) == pytest.approx(LESION_CENTER, abs=2.5)

    # The letters at the figure's left and right, then the one that the lesion is nearer, top or bottom.
    for plane, (first, last), beside, above in (
        ("Axial", "RL", "L", "A"),
        ("Coronal", "RL", "L", "S"),
        ("Sagittal", "AP", "A", "S"),
    ):
        pixels = select_plane(page, plane)
        letters, (center, size) = page.evaluate("letters"), measure_bounds(find_orange(pixels))
        assert letters[first][0] < 40 and letters[last][0] > 440
        assert abs(letters[beside][0] - center[0]) < 225
        assert letters[above][1] < 40 and center[1] < 110
        # The image lies under its outline: the lesion is white and the rest of the breast dark gray.
        x, y = (center + size / 5).astype(int)
        assert pixels[y, x].min() > 220
        if plane == "Axial":  # 240 mm across
            assert size / 2 == pytest.approx(2 * LESION_RADII[:2], abs=3)
    center, _ = measure_bounds(find_orange(select_plane(page, "3D")))
    assert center[0] > 260 and center[1] < 120  # facing the patient


def test_viewer_scrolls_windows_and_toggles_overlays(open_page):
    page = open_viewer(open_page, create_mri_case())
    page.add_style_tag(content=".lesion-labels { display: none }")
    first = capture_canvas(page)
    assert page.inner_text("[name=count]") == "23 of 34"

    page.hover("canvas")
    for number in range(24, 29):
        page.mouse.wheel(0, 100)
        page.wait_for_function("count => document.forms[0].count.value === count", arg=f"{number} of 34")
    assert find_orange(first).any() and not find_orange(capture_canvas(page)).any()
    page.fill("[name=slice]", "22")
    assert find_orange(capture_canvas(page)).sum() == find_orange(first).sum()

    page.check("[name=fgt]")
    page.uncheck("[name=lesions]")
    pixels = capture_canvas(page)
    assert not find_orange(pixels).any()
    assert measure_bounds(pixels[..., 1] > pixels[..., 2] + 30)[0][0] == pytest.approx(
        120, abs=4
    )  # right breast
    page.uncheck("[name=fgt]")
    page.check("[name=ser]")
    assert find_color(capture_canvas(page), (240, 50, 40)).sum() == pytest.approx(np.pi * 30 * 20, rel=0.2)

    fat = np.s_[150, 100, 0]
    page.fill("[name=level]", "90")
    page.fill("[name=width]", "60")
    assert first[fat] == pytest.approx(102, abs=4)
    assert capture_canvas(page)[fat] == pytest.approx(255 * (102 - 60) / 60, abs=12)
    page.select_option("[name=image]", "Subtraction")
    assert capture_canvas(page)[fat] < 10

    page.fill("[name=slice]", "0")
    page.fill("[name=zoom]", "2")
    page.get_by_role("button", name="Show in viewer").click()
    assert measure_bounds(find_color(capture_canvas(page), (240, 50, 40)))[1] == pytest.approx(
        [112, 72], abs=6
    )  # 28 × 18 mm


def test_viewer_without_dce_shows_t1(open_page):
    page = open_viewer(open_page, create_mri_case(phases=0))
    assert page.inner_text("h1") == "Density only: lesions were not sought"
    assert page.locator("[name=image] option").all_inner_texts() == ["T1"]
    assert 0.3 < (capture_canvas(page).min(axis=2) > 200).mean() < 0.7


def test_viewer_without_webgl_shows_message(open_page):
    page = open_viewer(open_page, create_mri_case(), DISABLE_WEBGL_SCRIPT)
    assert "no WebGL 2" in page.inner_text(".stage")
    assert page.is_disabled("[name=slice]")


def test_viewer_numbers_centers_and_pans_lesions(open_page):
    centers = [LESION_CENTER, (-70, 10, 15), (-50, -20, -20)]
    page = open_viewer(open_page, create_mri_case(OBLIQUE, centers=centers, radii=(8, 8, 8)))
    labels = page.locator(".lesion-labels span")
    assert labels.all_inner_texts() == ["1", "2"]
    page.fill("[name=zoom]", "3")
    page.focus("[name=lesion]")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    wait_until_idle(page)
    assert page.input_value("[name=lesion]") == "3"
    assert labels.all_inner_texts() == ["3"]
    label_box, stage_box = labels.bounding_box(), page.locator(".stage").bounding_box()
    assert label_box["x"] + label_box["width"] / 2 - stage_box["x"] == pytest.approx(240, abs=12)
    page.add_style_tag(content=".lesion-labels { display: none }")
    assert measure_bounds(find_orange(capture_canvas(page)))[0] == pytest.approx([240, 120], abs=12)

    page.hover("canvas")
    stage_box = page.locator(".stage").bounding_box()
    page.mouse.down(button="right")
    page.mouse.move(stage_box["x"] + 300, stage_box["y"] + 150, steps=2)
    page.mouse.up(button="right")
    assert measure_bounds(find_orange(capture_canvas(page)))[0] == pytest.approx([300, 150], abs=12)

    page.get_by_role("button", name="3D").click()
    page.click("button[data-lesion='1']")
    assert measure_bounds(find_orange(capture_canvas(page)))[0] == pytest.approx([240, 120], abs=12)
    assert page.inner_text("[aria-pressed=true]") == "Axial"
    assert page.inner_text("[name=position]").startswith("left breast, lesion")
