"""`analyze --lesions`, `--breast` and `--fgt`."""

import json
import shutil
from dataclasses import replace
from unittest.mock import ANY

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.ndimage import binary_erosion
from support.synthetic import create_ultrasound_dataset, read_csv, save_image
from support.synthetic_results import save_mask, simulate_coarse_study, write_true_masks

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import LabelMap
from lobule.io.masks.reader import read_mask
from lobule.io.masks.supplied import read_supplied_volume
from lobule.processing.resampling import resample_image
from lobule.simulation.cohort import write_dicom
from lobule.simulation.ultrasound import on_screen, simulate_ultrasound


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A directory with the study `in`, its true masks, and the results `out` of supplying those."""
    directory = tmp_path_factory.mktemp("case")
    write_dicom(simulate_coarse_study().study, directory / "in")
    study = lobule.read(directory / "in")
    findings = lobule.analyze(
        study, correct_motion=False, **write_true_masks(directory, simulate_coarse_study())
    )
    findings.save(directory / "out")
    return directory, study, findings


@pytest.fixture
def scan(tmp_path, screen):
    create_ultrasound_dataset(screen.image).save_as(tmp_path / "scan.dcm")
    return tmp_path / "scan.dcm"


def compute_volume_ml(mask, value):
    return (mask.array == value).sum() * mask.grid.voxel_ml


def test_supplied_mri_masks_are_measured_unchanged(case):
    findings, reference = case[2], simulate_coarse_study().masks
    assert findings.provenance["supplied"] == ["lesions", "breast", "fgt"]
    assert "dce-lesion" not in findings.provenance["models"]
    (lesion,) = findings.lesions
    assert (lesion.confidence, lesion.side) == (None, "left" if lesion.centroid_mm[0] > 0 else "right")
    assert lesion.volume_ml == pytest.approx(compute_volume_ml(reference["lesions"], 1), abs=0.001)
    assert np.array_equal(findings.breast.array > 0, reference["breast"].array > 0)
    # The sides meet at the detected sternum, which need not be exactly the simulation's x = 0.
    assert (findings.breast.array == reference["breast"].array).mean() > 0.998
    for value, side in ((1, "right"), (2, "left")):
        expected = (
            100 * compute_volume_ml(reference["fgt"], value) / compute_volume_ml(findings.breast, value)
        )
        assert findings.density[side].percent == pytest.approx(expected, abs=0.06)


def test_masks_among_inputs_are_skipped(case, run, tmp_path, scan):
    shutil.copy(case[0] / "fgt.nii.gz", tmp_path)
    save_image(tmp_path / "normal_mask.png", np.zeros((64, 64), np.uint8))
    result = run("analyze", tmp_path, "-o", tmp_path / "out", "--cores", 1)
    assert (result.status, result.err.count("mask and not a scan")) == (0, 2)
    assert len(read_csv(tmp_path / "out/cohort.csv")) == 1


def test_own_seg_supplies_every_mask_kind(case):
    directory, study, findings = case
    seg = directory / "out/seg.dcm"
    assert lobule.analyze(study, correct_motion=False, lesions=seg, breast=seg, fgt=seg) == findings
    with pytest.raises(InputError, match="both lesions and anatomy"):
        read_mask(seg, findings.mask.grid)
    other = replace(findings.origin, identity=create_ultrasound_dataset(np.zeros((8, 8), np.uint8)))
    with pytest.raises(InputError, match="another study"):
        read_supplied_volume(seg, "lesions", findings.mask.grid, other)


def test_supplied_sides_follow_position_and_distant_components_split(case, tmp_path):
    _, study, findings = case
    grid = findings.mask.grid
    mirrored = np.maximum(findings.mask.array, findings.mask.array[:, :, ::-1])
    flipped = grid.crop((slice(None, None, -1),) * 3)
    swapped = LabelMap((3 - findings.breast.array) % 3, grid)
    result = lobule.analyze(
        study,
        correct_motion=False,
        lesions=save_mask(tmp_path / "a.nii.gz", resample_image(LabelMap(mirrored * 255, grid), flipped)),
        breast=save_mask(tmp_path / "b.nii.gz", resample_image(swapped, flipped)),
    )
    assert np.array_equal(result.breast.array, findings.breast.array)
    assert np.array_equal(result.mask.array > 0, mirrored > 0)
    assert {lesion.side: lesion.centroid_mm[0] > 0 for lesion in result.lesions} == {
        "left": True,
        "right": False,
    }


def test_empty_lesion_mask_and_single_breast_are_accepted(case, tmp_path):
    _, study, findings = case
    result = lobule.analyze(
        study,
        correct_motion=False,
        lesions=save_mask(tmp_path / "a.nii.gz", replace(findings.mask, array=findings.mask.array * 0)),
        breast=save_mask(tmp_path / "b.nii.gz", replace(findings.breast, array=findings.breast.array == 2)),
    )
    assert (result.lesions, result.ftv_ml, result.density["right"].flags) == ([], 0, ["absent"])
    assert result.density["left"].breast_ml == findings.density["left"].breast_ml
    assert "seg.dcm" in result.render_files()


def test_slicer_segments_are_selected_by_name(case, tmp_path):
    findings = case[2]
    grid, lesion = findings.mask.grid, findings.mask.array > 0
    added = lesion[:, :, ::-1]
    layers = [findings.breast.array, (findings.fgt.array > 0) * 7, lesion * 4 + added * 2]
    image = sitk.Compose([LabelMap(layer.astype(np.uint8), grid).to_sitk() for layer in layers])
    segments = [("Breast, right", 0, 1), ("Breast, left", 0, 2), ("Dense", 1, 7), ("Breast tumor", 2, 4)]
    for number, segment in enumerate([*segments, ("Segment_5", 2, 2)]):
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=True):
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    sitk.WriteImage(image, tmp_path / "edited.seg.nrrd", useCompression=True)
    expected = {
        "lesions": lesion + 2 * added,
        "breast": findings.breast.array > 0,
        "fgt": findings.fgt.array > 0,
    }
    for kind, labels in expected.items():
        assert np.array_equal(
            read_supplied_volume(tmp_path / "edited.seg.nrrd", kind, grid, None).array.astype(labels.dtype),
            labels,
        )


def test_unusable_mri_mask_gives_one_line_error(case, run, tmp_path, scan):
    directory, _, findings = case
    shifted_grid = Grid(findings.mask.grid.shape, findings.mask.grid.affine + np.eye(4, k=3) * 900)
    (tmp_path / "cut.nii.gz").write_bytes((directory / "lesions.nii.gz").read_bytes()[:200])
    masks = {
        save_mask(tmp_path / "far.nii.gz", LabelMap(findings.mask.array, shifted_grid)): "outside its image",
        save_mask(tmp_path / "image.nii.gz", findings.anatomy): "an image and not a mask",
        tmp_path / "cut.nii.gz": "cannot be read",
        tmp_path / "absent.nii.gz": "no such file",
        scan: "not a segmentation",
    }
    for path, cause in masks.items():
        result = run("analyze", directory / "in", "-o", tmp_path / "out", "--lesions", path)
        assert (result.status, len(result.err.splitlines()), cause in result.err) == (2, 1, True), result.err


@pytest.mark.parametrize("name", ["lesions.png", "seg.dcm", "copy.nii.gz", "copy.jpg", "layer.png"])
def test_unedited_ultrasound_mask_gives_same_measurements(scan, tmp_path, name):
    first = lobule.analyze(scan)
    directory = first.save(tmp_path / "out")
    sitk.WriteImage(sitk.GetImageFromArray(first.mask.array[None]), directory / "copy.nii.gz")
    save_image(directory / "copy.jpg", first.mask.array * 255, quality=95)
    save_image(directory / "layer.png", np.dstack([first.mask.array * level for level in (0, 0, 0, 255)]))
    repeated = lobule.analyze(scan, lesions=directory / name)
    # Only a supplied mask is labeled with its posterior features.
    descriptors = replace(first.lesions[0].descriptors, posterior_features=ANY)
    expected = replace(first.lesions[0], confidence=None, source="supplied", descriptors=descriptors)
    assert repeated.lesions == [expected]
    assert repeated.provenance["supplied"] == ["lesions"]
    assert "ultrasound-lesion" not in repeated.provenance["models"]


def test_supplied_mask_survives_rerun(run, scan, tmp_path, screen):
    output, mask = tmp_path / "out", np.zeros_like(screen.image)
    mask[200:225, 300:400] = 255
    run("analyze", scan, "-o", output)
    assert (
        run("analyze", tmp_path, "-o", output, "--lesions", save_image(tmp_path / "edited.png", mask)).status
        == 0
    )
    (row,) = read_csv(output / "cohort.csv")
    path = output / row["case"] / "findings.json"
    (lesion,) = json.loads(corrected := path.read_text())["lesions"]
    assert (row["supplied"], lesion["confidence"], lesion["area"]) == ("lesions", None, 8 * 2)
    result = run("analyze", scan, "-o", output)
    assert (result.status, path.read_text()) == (0, corrected)
    result = run("analyze", scan, save_image(tmp_path / "new.png", screen.image), "-o", output)
    assert (result.status, "corrected: lesions" in result.err, path.read_text()) == (0, True, corrected)
    assert [row["supplied"] for row in read_csv(output / "cohort.csv")] == ["lesions", ""]
    assert run("analyze", scan, "-o", output, "--overwrite").status == 0
    assert {row["supplied"] for row in read_csv(output / "cohort.csv")} == {""}


def test_mask_outside_scan_area_is_retained(scan, tmp_path, screen):
    mask = np.zeros_like(screen.image)
    mask[2:12, 2:30] = mask[200:210, :300] = 1
    findings = lobule.analyze(scan, lesions=save_image(tmp_path / "mask.png", mask))
    assert np.array_equal(findings.mask.array > 0, mask)
    assert [lesion.cut_off for lesion in findings.lesions] == [True, True]


def test_supplied_cine_mask_selects_frame(tmp_path, screen):
    normal = on_screen(simulate_ultrasound(0, lesion=False)).image
    create_ultrasound_dataset([normal, screen.image, normal]).save_as(tmp_path / "loop.dcm")
    single_plane = lobule.analyze(
        tmp_path / "loop.dcm", lesions=save_image(tmp_path / "mask.png", screen.mask)
    )
    assert (single_plane.frame, "names no frame" in single_plane.warnings[-1]) == (1, True)
    stack = np.stack([screen.mask & False, screen.mask & False, screen.mask]).astype(np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(stack), tmp_path / "stack.nii.gz")
    stacked = lobule.analyze(tmp_path / "loop.dcm", lesions=tmp_path / "stack.nii.gz")
    repeated = lobule.analyze(tmp_path / "loop.dcm", lesions=stacked.save(tmp_path / "out") / "seg.dcm")
    assert (stacked.frame, repeated) == (2, stacked)


def test_unusable_ultrasound_mask_gives_one_line_error(run, scan, tmp_path, screen):
    create_ultrasound_dataset(screen.image, seed=9).save_as(tmp_path / "other.dcm")
    seg = lobule.analyze(tmp_path / "other.dcm").save(tmp_path / "other") / "seg.dcm"
    mask = save_image(tmp_path / "mask.png", screen.mask)
    line = screen.mask & ~binary_erosion(screen.mask, iterations=2)
    attempts = {
        "another study": (scan, "--lesions", seg),
        "pixels but its image is": (scan, "--lesions", save_image(tmp_path / "small.png", screen.mask[:99])),
        "an image and not a mask": (scan, "--lesions", save_image(tmp_path / "image.png", screen.image)),
        "invert it": (scan, "--lesions", save_image(tmp_path / "white.png", ~screen.mask)),
        "fill it in": (scan, "--lesions", save_image(tmp_path / "line.png", line)),
        "are for MRI": (scan, "--breast", mask),
        "either --box or --lesions": (scan, "--lesions", mask, "--box", 1, 1, 99, 99),
        "is for one case": (scan, tmp_path / "other.dcm", "--lesions", mask),
    }
    for cause, arguments in attempts.items():
        result = run("analyze", *arguments, "-o", tmp_path / "out")
        assert (result.status, len(result.err.splitlines()), cause in result.err) == (2, 1, True), result.err
