import math
from dataclasses import replace

import numpy as np
import pytest
from support.browser import (
    MARKUP,
    PHONE_VIEWPORT,
    decode_image,
    find_color,
    find_orange,
    has_horizontal_overflow,
    measure_bounds,
)
from support.report_cases import (
    AXIAL,
    LESION_CENTER,
    LESION_RADII,
    OBLIQUE,
    REVERSED,
    SAGITTAL,
    create_mri_case,
)

from lobule.core.findings import QualityFlag
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.models.store import ModelDirectory
from lobule.report.charts import create_kinetic_chart
from lobule.report.mri import MAX_CARD_COUNT, render_mri
from lobule.report.scene import MAX_VOXEL_COUNT, compute_display_grid
from lobule.report.slices import SER_COLORS, classify_ser
from lobule.report.thumbnails import render_mri_thumbnail
from lobule.simulation.dicom import create_study_datasets
from lobule.simulation.mri import simulate_mri

# Of each figure: its title, its outline's box, the scale bar's length, and the center of each letter.
MEASURE_FIGURES_SCRIPT = """figures => figures.map(figure => {
    const box = element => element.getBoundingClientRect();
    const center = at => [box(at).x + box(at).width / 2, box(at).y + box(at).height / 2];
    const outline = figure.querySelector("path.lesion");
    const letters = [...figure.querySelectorAll("span:not(.number)")].map(at => [at.textContent, center(at)]);
    return {
        title: figure.querySelector("figcaption").textContent,
        center: outline && center(outline),
        size: outline && [box(outline).width, box(outline).height],
        bar: box(figure.querySelector(".scale")).width,
        letters: Object.fromEntries(letters),
    };
})"""


def measure_figures(page, section):
    return {
        figure["title"]: figure
        for figure in page.locator(f"{section} figure:has(.frame)").evaluate_all(MEASURE_FIGURES_SCRIPT)
    }


def is_nearer(figure, letter, other):
    return math.dist(figure["center"], figure["letters"][letter]) < math.dist(
        figure["center"], figure["letters"][other]
    )


@pytest.mark.parametrize(
    "grid", [AXIAL, REVERSED, SAGITTAL, OBLIQUE], ids=["plain", "reversed", "sag", "obl"]
)
def test_render_mri_preserves_side_and_size_for_any_storage_order(open_page, grid):
    page = open_page(render_mri(*create_mri_case(grid)))
    assert page.inner_text("h1") == "1 enhancing lesion outlined in the left breast"
    figures = measure_figures(page, "#projections")
    for figure in (figures["Axial"], figures["Coronal"]):
        assert figure["letters"]["R"][0] < figure["letters"]["L"][0]
        assert is_nearer(figure, "L", "R")
    sagittal = figures["Sagittal, left breast"]
    assert is_nearer(figures["Axial"], "A", "P") and is_nearer(sagittal, "A", "P")
    assert is_nearer(figures["Coronal"], "S", "I") and is_nearer(sagittal, "S", "I")
    assert figures["Sagittal, right breast"]["center"] is None

    card = measure_figures(page, "#lesion-1")
    for plane, axes in (("Axial", [0, 1]), ("Coronal", [0, 2]), ("Sagittal", [1, 2])):
        for figure in (card[plane], figures.get(plane, sagittal)):
            assert np.multiply(figure["size"], 10 / figure["bar"]) == pytest.approx(
                2 * LESION_RADII[axes], abs=3
            )

    # The pixels, and not only the outline over them.
    page.uncheck("#outlines")
    frame = page.locator("#projections svg").first
    pixels, box = decode_image(frame.screenshot(style="span, .scale { display: none }")), frame.bounding_box()
    assert not find_orange(pixels).any()
    center, _ = measure_bounds(pixels[3:-3, 3:-3].min(axis=2) > 128)
    assert box["x"] + 3 + center[0] == pytest.approx(figures["Axial"]["center"][0], abs=2)


def test_lesion_card_ser_color_matches_legend(open_page):
    page = open_page(render_mri(*create_mri_case()))
    swatch = page.locator("#lesion-1 .key span", has_text="above 1.3").locator("i")
    assert swatch.evaluate("at => getComputedStyle(at).backgroundColor") == "rgb(240, 50, 40)"
    pixels = decode_image(page.get_by_role("img", name="Axial, SER").screenshot())
    assert find_color(pixels, (240, 50, 40)).mean() == pytest.approx(np.pi * 15 * 10 / 50**2, rel=0.2)


def test_classify_ser_uses_trial_thresholds():
    ser = np.array([-1, 0.5, 0.89, 0.95, 1.2, 1.5, 2])
    classes = classify_ser([np.zeros(7), ser, np.ones(7)])
    assert classes.tolist() == [0, 1, 1, 2, 3, 4, 5]
    assert SER_COLORS[0, 3] == 0


def test_report_fits_phone_and_prints_without_controls(open_page):
    findings, *images = create_mri_case()
    findings.provenance["dce"]["motion_mm"] = {"1": 0.4, "2": 11.2}
    page = open_page(render_mri(findings, *images))
    page.set_viewport_size(PHONE_VIEWPORT)
    assert not has_horizontal_overflow(page)
    page.emulate_media(media="print")
    assert page.locator("button:visible, input:visible, canvas:visible").count() == 0
    assert page.locator("header strong").inner_text() == "Research use only"
    assert page.locator("#lesion-1 svg:visible").count() == 5


def test_render_mri_escapes_markup_and_names_supplied_masks(open_page):
    findings, *images = create_mri_case()
    models = {"dce-lesion": ModelDirectory.open("dce-lesion").get_identity() | {"name": MARKUP}}
    findings = replace(
        findings,
        case=MARKUP,
        warnings=[MARKUP],
        lesions=[replace(findings.lesions[0], confidence=None)],
        provenance=findings.provenance | {"models": models, "supplied": ["lesions", "breast"]},
    )
    page = open_page(render_mri(findings, *images))
    assert page.locator(".injected").count() == 0
    assert page.title().startswith(MARKUP)
    for part in ("header", ".warnings", "footer"):
        assert MARKUP in page.inner_text(part)
    assert "the lesions and the breasts" in page.inner_text(".supplied")
    assert page.inner_text("[data-name=Confidence]") == "supplied"


def test_render_mri_omits_ser_without_late_phase():
    html = render_mri(*create_mri_case(phases=2))
    assert 'id="lesion-1"' in html
    assert "Signal enhancement ratio" not in html and 'name="ser"' not in html


def test_render_mri_lists_all_lesions_and_limits_cards():
    centers = [(x, y, 0) for x in (-75, -60, -45, 45, 60) for y in (-20, 0, 20)]
    html = render_mri(*create_mri_case(centers=centers, radii=(4, 4, 4)))
    assert "15 enhancing lesions outlined in both breasts" in html
    assert html.count('<section class="card"') == MAX_CARD_COUNT
    assert html.count('<td data-name="Lesion">') == 15


def test_render_mri_names_side_of_unilateral_study():
    findings, *images = create_mri_case(AXIAL.crop(np.s_[:, :, 60:]))
    html = render_mri(replace(findings, density={"left": findings.density["left"]}), *images)
    assert html.count("<figcaption>Axial, left breast") == 2
    assert "not imaged" in html and ", right breast" not in html


def test_render_mri_of_noise_is_under_15_mb():
    grid = Grid((120, 200, 250), [[0.96, 0, 0, -120], [0, 0.6, 0, -60], [0, 0, 0.8, -48], [0, 0, 0, 1]])
    findings, scene, fgt = create_mri_case()
    noise = Image(np.random.default_rng(0).integers(0, 500, grid.shape, np.uint16), grid)
    phases = [Image(noise.array[::-1], grid), noise, noise]
    assert np.prod(grid.shape) == MAX_VOXEL_COUNT
    assert len(render_mri(findings, replace(scene, anatomy=noise, phases=phases), fgt)) < 15e6


def test_compute_display_grid_downsamples_and_preserves_extent():
    grid = Grid((100, 700, 900), np.diag([0.4, 0.4, 2, 1]))
    figures = compute_display_grid(grid)
    assert 0.8 * MAX_VOXEL_COUNT < np.prod(figures.shape) <= MAX_VOXEL_COUNT
    assert figures.spacing[0] == 2
    assert figures.center == pytest.approx(grid.center)
    assert np.multiply(figures.shape, figures.spacing) == pytest.approx([200, 280, 360], abs=1.5)


def test_render_mri_accepts_empty_breast_mask():
    findings, scene, fgt = create_mri_case()
    empty = LabelMap(np.zeros_like(fgt.array), fgt.grid)
    assert 'id="lesion-1"' in render_mri(findings, replace(scene, breast=empty), empty)


def test_kinetic_chart_uses_times_and_includes_negative_values():
    dce = {"times_s": [-600, 60, 120, 480], "early": 2, "late": 3}
    curve = create_kinetic_chart([0, -20, 140, 100], dce)
    x_at, y_at = ({label: position for position, label in ticks} for ticks in (curve.x_ticks, curve.y_ticks))
    assert curve.points[0] == (x_at["0"], y_at["0%"], False)
    assert curve.points[3] == (x_at["8"], y_at["100%"], True)
    assert all(0 <= y <= 100 for _, y, _ in curve.points)
    untimed = create_kinetic_chart([0, 50, 80], {"times_s": [None] * 3, "early": 1, "late": 2})
    assert (untimed.has_times, [label for _, label in untimed.x_ticks]) == (False, ["0", "1", "2"])


@pytest.mark.parametrize("grid", [REVERSED, SAGITTAL], ids=["reversed", "sagittal"])
def test_thumbnail_uses_radiological_convention(grid):
    pixels = decode_image(render_mri_thumbnail(*create_mri_case(grid)))
    assert pixels.shape[:2] == (128, 256)
    center, size = measure_bounds(find_orange(pixels))
    assert center / 256 * 240 == pytest.approx(LESION_CENTER[:2] + np.array([120, 60]), abs=3)
    assert size / 256 * 240 == pytest.approx(2 * LESION_RADII[:2], abs=5)


def test_thumbnail_without_dce_outlines_fgt():
    pixels = decode_image(render_mri_thumbnail(*create_mri_case(REVERSED, phases=0)))
    center, _ = measure_bounds(pixels[..., 1] > pixels[..., 0] + 40)
    assert center[0] < 0.4 * pixels.shape[1]  # the phantom's is in the right breast


def test_dicom_report_omits_patient_identifiers(run, open_page, tmp_path):
    identifiers = {
        "PatientName": "Quixote^Dulcinea",
        "PatientBirthDate": "19470929",
        "AccessionNumber": "ACC-7_7",
    }
    options = {"pixel_mm": 1.6, "sagittal": False, "implant": False, "mastectomy": False, "lesions": 0}
    directory = tmp_path / "Quixote"
    directory.mkdir()
    for number, image in enumerate(
        create_study_datasets(simulate_mri(1003, sequences=["t1"], **options).study)
    ):
        image.update(identifiers | {"SeriesDescription": "t1 <img class=injected src=x>"})
        image.save_as(directory / f"{number}.dcm", enforce_file_format=True)
    assert run("analyze", directory, "-o", tmp_path / "out").status == 0
    for path in (tmp_path / "out").rglob("*.html"):
        html = path.read_text("utf-8")
        assert not [word for word in ("Quixote", "Dulcinea", "19470929", "ACC-7_7") if word in html]
    (report,) = (tmp_path / "out").glob("*/report.html")
    page = open_page(report.read_text("utf-8"))
    assert page.locator(".injected").count() == 0
    assert "Trained on" in page.inner_text("footer")


def test_quality_flags_appear_beside_affected_values(open_page):
    findings, *images = create_mri_case()
    quality = [
        QualityFlag("fat_suppression_failed", MARKUP, "left", ["fgt_ml", "percent"]),
        QualityFlag("residual_motion", "The patient moved.", None, ["kinetics"]),
    ]
    page = open_page(render_mri(replace(findings, quality=quality), *images))
    right_density, left_density = page.locator("[data-name=Density]").all()
    assert right_density.locator("mark").count() == 0
    assert left_density.locator("mark").inner_text() == "fat suppression failed"
    assert left_density.locator("mark").get_attribute("title") == MARKUP
    assert page.inner_text("[data-name='Mean curve'] mark") == "residual motion"
    assert page.locator("[data-name=Volume] mark, [data-name=FTV] mark").count() == 0
