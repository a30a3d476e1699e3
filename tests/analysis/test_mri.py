"""`analyze` on MRI, with the bundled models. These seeds were not trained on."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from support.synthetic import compute_dice, read_csv
from support.synthetic_mri import create_dce_datasets, write_datasets

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.inference.predictors.volume import run_tiled
from lobule.io.volumes import encode_nifti
from lobule.processing.resampling import resample_image
from lobule.simulation.cohort import write_dicom
from lobule.simulation.mri import simulate_mri

DEFAULT_OPTIONS = {
    "pixel_mm": 1.4,
    "sagittal": False,
    "implant": False,
    "mastectomy": False,
    "fat_suppressed": True,
}


def simulate_study(seed, **options):
    return simulate_mri(seed, **DEFAULT_OPTIONS | {"sequences": ["t1"], "lesions": 0} | options)


@pytest.fixture(scope="module")
def reference():
    return simulate_study(1005, sequences=["dce", "dwi"], lesions=1)


@pytest.fixture(scope="module")
def findings(reference):
    return lobule.analyze(reference.study)


def compute_volume_ml(mask, value=1):
    return (mask.array == value).sum() * mask.grid.voxel_ml


def save_nifti(path, image):
    path.write_bytes(encode_nifti(image))
    return path


def test_analyze_measures_lesion(reference, findings):
    (lesion,), mask = findings.lesions, reference.masks["lesions"]
    center = mask.grid.to_patient(np.argwhere(mask.array).mean(axis=0)[::-1])
    assert compute_dice(findings.mask.array, mask.array) > 0.75
    assert lesion.side == ("left" if center[0] > 0 else "right")
    assert lesion.centroid_mm == pytest.approx(center, abs=2)
    assert lesion.volume_ml == pytest.approx(compute_volume_ml(findings.mask), abs=0.001)
    assert findings.ftv_ml == lesion.ftv_ml == pytest.approx(compute_volume_ml(mask), rel=0.4)
    assert 0.6 < lesion.adc < 1.4
    assert lesion.kinetics.pe > 70


def test_analyze_measures_density(reference, findings):
    for value, side in ((1, "right"), (2, "left")):
        breast, fgt = (compute_volume_ml(reference.masks[name], value) for name in ("breast", "fgt"))
        assert compute_dice(findings.breast.array == value, reference.masks["breast"].array == value) > 0.85
        # Unlike a real tumor, the simulated one has no texture, and the model may take it for fat.
        is_tumor = (reference.masks["lesions"].array > 0) & (reference.masks["fgt"].array == value)
        tumor = is_tumor.sum() * reference.masks["fgt"].grid.voxel_ml
        assert 100 * (fgt - tumor) / breast - 4 < findings.density[side].percent < 100 * fgt / breast + 4
        assert 0 < findings.density[side].bpe < 80


def test_analyze_ignores_storage_order_and_scale(reference, findings, tmp_path):
    grid = reference.study.phases[0].volume.grid.crop((slice(None, None, -1),) * 3)
    reordered = Grid(grid.shape[::-1], grid.affine[:, [2, 1, 0, 3]])
    for index, phase in enumerate(reference.study.phases):
        save_nifti(
            tmp_path / f"dce_{index}.nii.gz",
            Image(resample_image(phase.volume.load(), reordered).array * 0.013, reordered),
        )
    other = lobule.analyze(tmp_path)
    assert [lesion.side for lesion in other.lesions] == [lesion.side for lesion in findings.lesions]
    assert other.lesions[0].volume_ml == pytest.approx(findings.lesions[0].volume_ml, rel=0.02)
    for side, density in findings.density.items():
        assert other.density[side].breast_ml == pytest.approx(density.breast_ml, rel=0.02)
        assert other.density[side].fgt_ml == pytest.approx(density.fgt_ml, rel=0.02)


def test_sides_do_not_depend_on_origin(findings, tmp_path):
    affine = findings.anatomy.grid.affine.copy()
    affine[:3, 3] = 0
    moved = lobule.analyze(
        save_nifti(
            tmp_path / "t1.nii.gz", Image(findings.anatomy.array, Grid(findings.anatomy.grid.shape, affine))
        )
    )
    assert compute_dice(moved.breast.array == 1, findings.breast.array == 1) > 0.99


def test_analyze_command_writes_all_outputs(reference, run, tmp_path):
    write_dicom(replace(reference.study, name="Doe Jane"), tmp_path / "Doe Jane")
    assert run("analyze", tmp_path / "Doe Jane", "-o", tmp_path / "out", "--export", "radiomics").status == 0
    (row,) = read_csv(tmp_path / "out/cohort.csv")
    directory = tmp_path / "out" / row["case"]
    stored = json.loads((directory / "findings.json").read_text())
    assert (stored["modality"], row["lesions"], float(row["ftv_ml"])) == ("mri", "1", stored["ftv_ml"])
    breast = nibabel.load(directory / "breast.nii.gz")
    # NIfTI's x runs to the patient's right.
    assert (
        nibabel.affines.apply_affine(breast.affine, np.argwhere(np.asarray(breast.dataobj) == 1))[:, 0].mean()
        > 40
    )
    sides = read_csv(tmp_path / "out/breasts.csv")
    assert [(side["side"], side["fat_suppressed"], side["bpe_time_s"]) for side in sides] == [
        ("right", "True", "150"),
        ("left", "True", "150"),
    ]
    assert read_csv(tmp_path / "out/lesions.csv")[0]["side"] == stored["lesions"][0]["side"]
    assert {"lesions.nii.gz", "fgt.nii.gz", "report.html", "mask.nrrd"} <= {
        path.name for path in directory.iterdir()
    }
    shared = [
        path
        for path in (tmp_path / "out").rglob("*.*")
        if path.name != "sources.csv" and path.suffix != ".dcm"
    ]
    assert not any(b"Doe Jane" in path.read_bytes() for path in shared)


def test_t1_only_study_reports_density_and_not_run(tmp_path):
    findings = lobule.analyze(simulate_study(1005).study)
    assert (findings.lesions, findings.ftv_ml, findings.status) == ([], None, "ok")
    assert all(density.percent > 0 and density.bpe is None for density in findings.density.values())
    assert "lesions were not sought" in (findings.save(tmp_path / "case") / "report.html").read_text("utf-8")


def test_single_post_contrast_phase_has_no_delayed_kinetics(reference):
    findings = lobule.analyze(replace(reference.study, phases=reference.study.phases[:2]))
    assert (findings.ftv_ml, findings.lesions[0].kinetics.ser, findings.lesions[0].kinetics.delayed) == (
        None,
    ) * 3
    assert findings.render_files()["report.html"]


def test_unusable_dce_gives_partial_status(reference, run, tmp_path):
    series = reference.study.series[0]
    write_dicom(
        replace(reference.study, series=[replace(series, volumes=series.volumes[1:])]), tmp_path / "in"
    )
    result = run("analyze", tmp_path / "in", "-o", tmp_path / "out")
    assert (result.status, "--pre-frames" in result.err) == (1, True)
    assert [(row["status"], row["lesions"]) for row in read_csv(tmp_path / "out/cohort.csv")] == [
        ("partial", "")
    ]


@pytest.mark.parametrize("seed", [1005, 1006, 1007])
def test_sagittal_study_has_one_side(seed):
    reference = simulate_study(seed, sagittal=True)
    assert list(lobule.analyze(reference.study).density) == [
        "left" if reference.masks["breast"].grid.center[0] > 0 else "right"
    ]


@pytest.mark.parametrize(("option", "flag"), [("implant", "implant"), ("mastectomy", "absent")])
def test_unmeasurable_breast_is_flagged(option, flag):
    reference = simulate_study(1015, **{option: True})
    findings = lobule.analyze(reference.study)
    for value, side in ((1, "right"), (2, "left")):
        half = (reference.masks["breast"].grid.compute_coordinates(0) > 0) == (value == 2)
        expected = (
            reference.masks["implant"].array[half].any() or not reference.masks["breast"].array[half].any()
        )
        assert (flag in findings.density[side].flags) == expected
        assert (findings.density[side].percent is None) == bool(findings.density[side].flags)
    assert (findings.breast.array > 0)[reference.masks["implant"].array > 0].sum() <= 0.15 * reference.masks[
        "implant"
    ].array.sum()


def test_cut_off_breast_has_no_density(findings, tmp_path):
    window = np.s_[: int(np.argwhere(findings.breast.array)[:, 0].mean()) + 3, :, :]
    cropped = lobule.analyze(
        save_nifti(
            tmp_path / "t1.nii.gz", Image(findings.anatomy.array[window], findings.anatomy.grid.crop(window))
        )
    )
    assert [(density.percent, density.flags) for density in cropped.density.values()] == [
        (None, ["cut_off"])
    ] * 2


def test_empty_volume_raises(findings, tmp_path):
    with pytest.raises(InputError, match="no breast was found"):
        lobule.analyze(
            save_nifti(tmp_path / "t1.nii.gz", LabelMap(findings.breast.array * 0, findings.breast.grid))
        )


def test_model_for_other_task_is_refused(run, tmp_path):
    result = run(
        "analyze",
        write_datasets(tmp_path, *create_dce_datasets()),
        "-o",
        tmp_path / "out",
        "--model",
        "dce-lesion=mri-breast",
    )
    assert (result.status, "where one for dce-lesion is needed" in result.err) == (2, True)


def test_run_tiled_matches_whole_volume():
    inputs, sizes = np.random.default_rng(0).random((2, 20, 300, 150)), []

    def run_tile(tile):
        sizes.append(tile[0].size)
        return tile[:1] + np.roll(tile[1:], 5, axis=2)

    assert np.array_equal(
        run_tiled(run_tile, inputs, 300_000)[:, :, 5:],
        (inputs[:1] + np.roll(inputs[1:], 5, axis=2))[:, :, 5:],
    )
    assert max(sizes) < 0.4 * inputs[0].size
