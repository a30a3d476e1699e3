import json
import multiprocessing.dummy
import shutil
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from support.synthetic import read_csv, save_image
from support.synthetic_mri import GRID, LESION, PHASES

from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.datasets.manifest import read_manifest
from lobule.datasets.samples import read_phases
from lobule.io.volumes import encode_nifti

MASK = np.zeros(GRID.shape, np.uint8)
MASK[LESION] = 1


@pytest.fixture
def verify(monkeypatch):
    """nnU-Net's own check, in threads: each process that it spawns would import PyTorch again."""
    module = pytest.importorskip("nnunetv2.experiment_planning.verify_dataset_integrity")
    monkeypatch.setattr(
        module, "multiprocessing", SimpleNamespace(get_context=lambda _: multiprocessing.dummy)
    )
    return lambda directory: module.verify_dataset_integrity(str(directory), 1)


@pytest.fixture
def volumes(tmp_path):
    arrays = dict(zip(("pre", "early", "late"), PHASES, strict=True))
    for name, array in (arrays | {"mask": MASK, "breast": PHASES[0] > 100}).items():
        (tmp_path / f"{name}.nii.gz").write_bytes(encode_nifti(Image(array, GRID)))
    (tmp_path / "manifest.csv").write_text(
        "case,pre,early,late,mask,breast_mask,fgt_mask\n"
        "a,pre.nii.gz,early.nii.gz,late.nii.gz,mask.nii.gz,breast.nii.gz,mask.nii.gz"
    )
    return tmp_path


def test_check_passes_valid_data_set(run, manifest):
    result = run("dataset", "check", manifest)
    assert (result.status, result.out) == (0, "")
    assert result.err == "16 cases (12 train, 4 test) of 8 patients: no problems\n"


def test_check_finds_each_problem(run, manifest, tmp_path):
    directory = shutil.copytree(manifest.parent, tmp_path / "data")
    PIL.Image.open(directory / "images/c0.png").resize((300, 250)).save(directory / "small.jpg")
    PIL.Image.open(directory / "images/c1.png").convert("RGB").save(directory / "same.bmp")
    save_image(directory / "masks/c2.png", np.zeros((9, 9), np.uint8))
    (directory / "images/c4.png").write_bytes(b"")
    (directory / "masks/c5.png").unlink()
    text = manifest.read_text().replace("c13,p6", "c13,p3").replace("diagnosis", "label")
    (directory / "manifest.csv").write_text(
        text.replace("c6.png,mass", "c6.png,0")
        + "=small,x,a,test,,small.jpg,,0\nsame,p0,a,train,,same.bmp,,\n"
    )
    result = run("dataset", "check", directory, "--json", "-o", tmp_path / "out")
    problems = json.loads(result.out)["problems"]
    assert [(one["kind"], one["case"], one["other_case"], one["serious"]) for one in problems] == [
        ("mask_contradicts_label", "c6", "", True),
        ("mask_does_not_fit", "c2", "", True),
        ("near_duplicate", "c0", "=small", True),
        ("patient_in_two_splits", "c13", "c6", True),
        ("unreadable", "c4", "", True),
        ("unreadable", "c5", "", True),
        ("duplicate", "c1", "same", False),
        ("no_mask", "same", "", False),
    ]
    assert result.status == 1
    assert read_csv(tmp_path / "out/problems.csv")[2]["other_case"] == "'=small"
    again = run("dataset", "check", directory, "-o", tmp_path / "out")
    assert (again.status, "--overwrite" in again.err) == (2, True)


def test_check_reports_mask_partly_outside_volume(run, volumes):
    affine = GRID.affine.copy()
    affine[0, 3] += 24 * 1.5
    (volumes / "mask.nii.gz").write_bytes(encode_nifti(Image(MASK, Grid(GRID.shape, affine))))
    assert "mask: 50% of the mask lies outside" in run("dataset", "check", volumes).out


def test_ultrasound_export_round_trips(run, manifest, tmp_path, verify):
    output = tmp_path / "Dataset501_Breast"
    assert run("dataset", "export", manifest, "--format", "nnunet", "-o", output).status == 0
    verify(output)
    rows = {row.case: row for row in read_manifest(manifest)}
    exported = read_manifest(output)
    assert len(exported) == len(rows)
    for row in exported:
        source, grid = rows[row.case], row.read().grid
        assert (row.patient, row.split, row.spacing_mm) == (source.patient, source.split, source.spacing_mm)
        assert np.array_equal(row.read().frame(0), source.read().frame(0))
        assert np.array_equal(row.read_mask(grid), source.read_mask(grid))
    folds = json.loads((output / "splits_final.json").read_text())
    assert sorted(case for fold in folds for case in fold["val"]) == sorted(f"c{i}" for i in range(12))
    for fold in folds:
        assert not {rows[case].patient for case in fold["train"]} & {
            rows[case].patient for case in fold["val"]
        }
    again = run("dataset", "export", manifest, "-o", output)
    assert (again.status, "empty" in again.err) == (2, True)


def test_mri_export_round_trips(run, volumes, verify):
    for name, options in {"lesion": (), "breast": ("--task", "mri-breast")}.items():
        assert run("dataset", "export", volumes, "-o", volumes / name, *options).status == 0
        verify(volumes / name)
    (lesion,), (breast,) = read_manifest(volumes / "lesion"), read_manifest(volumes / "breast")
    assert np.array_equal([phase.array for phase in read_phases(lesion)], PHASES)
    assert np.array_equal(lesion.read_mask(GRID), MASK)
    assert np.array_equal(breast.read_mask(GRID, "breast_mask"), PHASES[0] > 100)
    assert np.array_equal(breast.read_mask(GRID, "fgt_mask"), MASK)


def test_failed_export_leaves_nothing(run, volumes):
    (volumes / "mask.nii.gz").write_bytes(b"damaged")
    before = set(volumes.iterdir())
    result = run("dataset", "export", volumes, "-o", volumes / "out")
    assert (result.status, "mask.nii.gz" in result.err, set(volumes.iterdir())) == (2, True, before)
