from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.synthetic import compute_dice, create_region, create_ultrasound_dataset, save_image

import lobule
from lobule.analysis.models import Models
from lobule.analysis.ultrasound import analyze_ultrasound, measure_ultrasound, remeasure_frame, segment_prompt
from lobule.core.box import Box
from lobule.core.errors import InputError, OutputError
from lobule.core.findings import LesionIdentity
from lobule.core.image import LabelMap
from lobule.datasets.manifest import read_manifest
from lobule.io.arrays import create_ultrasound_study
from lobule.simulation.ultrasound import on_screen, simulate_ultrasound


def analyze_dicom(dataset, directory, **options):
    dataset.save_as(directory / "a.dcm")
    return lobule.analyze(directory / "a.dcm", **options)


def test_analyze_segments_on_the_source_grid_and_measures_in_millimeters(tmp_path, screen):
    findings = analyze_dicom(create_ultrasound_dataset(screen.image), tmp_path)
    (lesion,) = findings.lesions
    assert compute_dice(findings.mask.array, screen.mask) > 0.9
    assert (lesion.id, lesion.unit, lesion.side, lesion.orientation) == (1, "mm", "left", "parallel")
    assert lesion.area == pytest.approx((findings.mask.array == 1).sum() * 0.08**2, abs=0.01)
    assert lesion.depth == pytest.approx((Box.from_mask(screen.mask).y0 - 90) * 0.08, abs=0.5)
    assert findings.warnings == []


def test_analyze_measures_in_pixels_without_spacing(tmp_path, screen):
    path = save_image(tmp_path / "a.png", screen.image)
    plain, calibrated = lobule.analyze(path).lesions[0], lobule.analyze(path, spacing_mm=0.1).lesions[0]
    assert (plain.unit, calibrated.unit) == ("px", "mm")
    assert calibrated.long_axis == pytest.approx(plain.long_axis / 10, abs=0.01)


def test_analyze_finds_no_lesion_in_normal_tissue(tmp_path):
    findings = lobule.analyze(save_image(tmp_path / "a.png", simulate_ultrasound(0, lesion=False).image))
    assert (findings.status, findings.lesions) == ("ok", [])
    assert not findings.mask.array.any()


def test_analyze_segments_only_within_the_scan_area(tmp_path, screen, phantom):
    gray = np.pad(screen.image, ((0, 0), (0, 200)))
    gray[300:420, 740:884] = cv2.resize(phantom.image, (144, 120))  # a thumbnail, with its lesion
    mask = lobule.analyze(save_image(tmp_path / "a.png", gray)).mask.array
    assert compute_dice(mask[:, :720], screen.mask) > 0.9
    assert not mask[:, 600:].any()


def test_analyze_cine_reports_the_frame_with_the_largest_lesion(tmp_path):
    phantoms = [on_screen(simulate_ultrasound(seed)) for seed in (0, 1, 4)]
    frames = [np.zeros_like(phantoms[0].image), *(phantom.image for phantom in phantoms)]
    largest = int(np.argmax([phantom.mask.sum() for phantom in phantoms]))
    findings = analyze_dicom(create_ultrasound_dataset(frames), tmp_path)
    assert [len(frame.lesions) for frame in findings.frames] == [0, 1, 1, 1]
    assert findings.frame == largest + 1
    assert compute_dice(findings.mask.array, phantoms[largest].mask) > 0.9


def test_analyze_uses_the_calibration_of_each_split_screen_panel(tmp_path, phantom):
    dataset = create_ultrasound_dataset(np.hstack([phantom.image] * 2))
    dataset.SequenceOfUltrasoundRegions = [
        create_region(0, 0, 479, 399, 0.01),
        create_region(480, 0, 959, 399, 0.005),
    ]
    findings = analyze_dicom(dataset, tmp_path)
    left, right = sorted(findings.lesions, key=lambda lesion: lesion.box.x0)
    assert findings.flags == ["split_screen"]
    assert left.unit == right.unit == "mm"
    assert left.long_axis == pytest.approx(2 * right.long_axis, abs=0.02)


@pytest.mark.parametrize("margin", [1.0, 1.3, 1.7])
def test_analyze_box_selects_one_lesion(tmp_path, phantom, margin):
    path = save_image(tmp_path / "a.png", np.hstack([phantom.image, phantom.image[:, ::-1]]))
    right = np.hstack([np.zeros_like(phantom.mask), phantom.mask[:, ::-1]])
    findings = lobule.analyze(path, box=Box.from_mask(right).scale(margin))
    assert len(findings.lesions) == 1
    assert compute_dice(findings.mask.array, right) > 0.9


@pytest.mark.parametrize("box", [(0, 0, 100, 60), (900, 900, 950, 950), (200, 200, 200, 300)])
def test_analyze_raises_for_a_box_outside_the_scan_area(tmp_path, screen, box):
    with pytest.raises(InputError, match="scan area"):
        lobule.analyze(save_image(tmp_path / "a.png", screen.image), box=box)


def test_save_does_not_replace_the_results_of_another_input(tmp_path, screen, phantom):
    first, second = (
        lobule.analyze(save_image(tmp_path / "a.png", source.image)) for source in (screen, phantom)
    )
    first.save(tmp_path / "out")
    first.save(tmp_path / "out")
    with pytest.raises(OutputError, match="another input"):
        second.save(tmp_path / "out")


def test_analyze_measures_the_toshiba_mass(data):
    # Against the image's 5 mm ticks, the mass is about 24 mm wide and 28 mm tall, just under the skin.
    lesion = lobule.analyze(data / "ultrasound_dicom/toshiba_breast_2.dcm").lesions[0]
    assert lesion.unit == "mm"
    assert 25 < lesion.long_axis < 34
    assert 20 < lesion.short_axis < 27
    assert lesion.depth < 5


@pytest.fixture(scope="module")
def two_lesions(phantom):
    """A study, and the masks of its left and right lesions."""
    empty = np.zeros_like(phantom.mask)
    study = create_ultrasound_study(np.hstack([phantom.image, phantom.image[:, ::-1]]))
    return study, np.hstack([phantom.mask, empty]), np.hstack([empty, phantom.mask[:, ::-1]])


def test_analyze_ultrasound_numbers_boxes_in_order_and_merges_duplicates(two_lesions):
    study, left, right = two_lesions
    boxes = [Box.from_mask(right).scale(1.5), Box.from_mask(right).scale(1.3), Box.from_mask(left).scale(1.5)]
    findings = analyze_ultrasound(study, Models(), boxes)
    assert [lesion.source for lesion in findings.lesions] == ["prompt", "prompt"]
    assert compute_dice(findings.mask.array == 1, right) > 0.9
    assert compute_dice(findings.mask.array == 2, left) > 0.9


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_segment_prompt_returns_only_the_lesion_at_the_point(two_lesions, quantile):
    study, _, right = two_lesions
    y, x = np.argwhere(right)[int(quantile * right.sum())]
    mask, confidence = segment_prompt(study, 0, Models(), point=(x, y))
    assert compute_dice(mask, right) > 0.9
    assert confidence > 0.5


@pytest.mark.parametrize("point", [(20, 20), (5000, 100), (np.nan, 100)])
def test_segment_prompt_raises_for_a_point_outside_the_scan_area(screen, point):
    with pytest.raises(InputError, match="outside the scan area"):
        segment_prompt(create_ultrasound_study(screen.image), 0, Models(), point=point)


def test_remeasure_frame_retains_ids_and_confidences(two_lesions):
    study, _, right = two_lesions
    findings = analyze_ultrasound(study, Models())
    edited = remeasure_frame(findings, 0, 7 * right, {7: LesionIdentity(0.61, "edited")}, Models())
    (lesion,) = edited.lesions
    assert (lesion.id, lesion.confidence, lesion.source, lesion.area) == (7, 0.61, "edited", right.sum())
    assert lesion.descriptors.echo_ratio < 0.8
    assert np.array_equal(edited.mask.array, 7 * right)
    assert edited.warning_codes.count("no_pixel_size") == 1


def create_non_ultrasound_image(kind):
    rng = np.random.default_rng(0)
    image = np.full((300, 400), 255, np.uint8)
    if kind == "plot":
        cv2.rectangle(image, (30, 20), (380, 270), 0)
        cv2.polylines(image, [np.c_[30:380:10, rng.integers(60, 240, 35)]], False, 90, 2, cv2.LINE_AA)
        return image
    # Occluding disks have the edge statistics of a photograph.
    for x, y, radius, level in rng.integers((0, 0, 4, 0), (400, 300, 50, 256), (400, 4)).tolist():
        cv2.circle(image, (x, y), radius, level, -1)
    return cv2.add(image, rng.integers(0, 12, image.shape, np.uint8))


@pytest.mark.parametrize("kind", ["plot", "photograph"])
def test_analyze_ultrasound_rejects_other_images(kind):
    findings = analyze_ultrasound(create_ultrasound_study(create_non_ultrasound_image(kind)), Models())
    assert (findings.status, findings.rejection.code, findings.lesions) == ("rejected", "not_ultrasound", [])
    assert not findings.mask.array.any()


def test_adding_a_lesion_clears_a_rejection():
    findings = analyze_ultrasound(
        create_ultrasound_study(create_non_ultrasound_image("photograph")), Models()
    )
    labels = cv2.circle(np.zeros((300, 400), np.uint8), (200, 150), 30, 1, -1)
    edited = remeasure_frame(findings, 0, labels, {1: LesionIdentity(None, "edited")}, Models())
    assert (edited.status, edited.rejection, len(edited.lesions)) == ("ok", None, 1)
    assert "not_ultrasound" not in edited.warning_codes


@pytest.mark.parametrize(
    ("body_part", "expected"),
    [("THYROID", "rejected"), ("BREAST", "ok"), ("SMALLPARTS", "ok"), ("BREAST AND NECK", "ok")],
)
def test_analyze_ultrasound_rejects_other_body_parts(phantom, body_part, expected):
    study = replace(create_ultrasound_study(phantom.image), body_part=body_part)
    findings = analyze_ultrasound(study, Models())
    assert (findings.status, bool(findings.lesions)) == (expected, expected == "ok")


def test_analyze_rejects_real_mri_slices(data):
    paths = sorted((data / "mri/slices/images").iterdir())[::200]
    assert {lobule.analyze(path).status for path in paths} == {"rejected"}


def test_malignancy_is_similar_for_automatic_boxed_and_supplied_masks(phantom):
    study = create_ultrasound_study(phantom.image)
    automatic = analyze_ultrasound(study, Models())
    boxed = analyze_ultrasound(study, Models(), [Box.from_mask(phantom.mask).scale(1.5)])
    supplied = measure_ultrasound(study, LabelMap(phantom.mask.view(np.uint8), study.grid), Models())
    scores = [findings.lesions[0].malignancy for findings in (automatic, boxed, supplied)]
    assert 0 < min(scores) <= max(scores) < min(1, min(scores) + 0.1)
    assert automatic.lesions[0].descriptors.posterior_features is None
    assert supplied.lesions[0].descriptors.posterior_features is not None
    assert list(supplied.provenance["models"]) == ["ultrasound-malignancy"]
    predicted = lobule.load_model("ultrasound-malignancy").predict(study)["malignancy"]
    assert predicted == pytest.approx([scores[0]], abs=0.001)


def test_malignancy_ranks_real_cancers_above_benign_lesions(data):
    rows = [row for row in read_manifest(data / "ultrasound") if row.split == "test"]
    model = lobule.load_model("ultrasound-malignancy")
    means = {}
    for diagnosis in ("benign", "malignant"):
        studies = [row.read() for row in rows if row.columns["diagnosis"] == diagnosis][::15]
        means[diagnosis] = np.mean([model.predict(study)["malignancy"].max(initial=0) for study in studies])
    assert means["malignant"] > means["benign"] + 0.2
