"""`convert` and `ftv`."""

import gzip
import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from support.synthetic import read_csv
from support.synthetic_mri import (
    GRID,
    LESION,
    PHASES,
    VOI,
    create_datasets,
    create_dce_datasets,
    write_datasets,
    write_nifti,
)

from lobule.core.mri import Protocol

IDENTITY = {"PatientName": "Doe^Jane", "AccessionNumber": "ACC991", "SeriesDescription": "Jane's scan"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    coarse = GRID.with_spacing((3, 4, 3))
    dwi = [
        create_datasets(
            np.full(coarse.shape, 10000 * np.exp(-b * 0.0012)),
            9,
            index,
            coarse,
            Protocol(6000, 60),
            DiffusionBValue=b,
        )
        for index, b in enumerate((0.0, 400.0, 800.0))
    ]
    t2 = create_datasets(PHASES[0], 2, grid=coarse, protocol=Protocol(4000, 80, 90))
    return write_datasets(
        tmp_path_factory.mktemp("mri") / "Doe Jane", *create_dce_datasets(**IDENTITY), *dwi, t2
    )


def read_values(path):
    return np.asarray(nibabel.load(path).dataobj).T


def test_convert_writes_roles_without_identity(study, run, tmp_path):
    assert run("convert", study, "-o", tmp_path).status == 0
    (directory,) = tmp_path.iterdir()
    files = json.loads((directory / "study.json").read_text())["files"]
    assert [name[:-7] for name in files] == [
        "dce_0",
        "dce_1",
        "dce_2",
        "t2",
        "dwi_b0",
        "dwi_b400",
        "dwi_b800",
    ]
    assert (files["dce_2.nii.gz"]["time_s"], files["dwi_b400.nii.gz"]["b_value"]) == (450, 400)
    assert np.array_equal(read_values(directory / "dce_1.nii.gz"), PHASES[1])
    assert np.allclose(nibabel.load(directory / "dce_1.nii.gz").affine, np.diag([-1, -1, 1, 1]) @ GRID.affine)
    for path in directory.iterdir():
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert not any(word in content + str(path).encode() for word in (b"Jane", b"ACC991"))


def test_convert_aligns_and_writes_maps(study, run, tmp_path):
    assert run("convert", study, "-o", tmp_path, "--align", "--maps").status == 0
    (directory,) = tmp_path.iterdir()
    assert (
        read_values(directory / "t2.nii.gz").shape
        == read_values(directory / "dwi_b800.nii.gz").shape
        == GRID.shape
    )
    expected = {"subtraction": 360, "pe": 120, "ser": 1.2, "curves": 2, "adc_fitted": 1200}
    actual = {name: np.median(read_values(directory / f"{name}.nii.gz")[LESION]) for name in expected}
    assert actual == pytest.approx(expected, rel=0.01)
    assert read_values(directory / "mip.nii.gz").max() == pytest.approx(360, rel=0.05)
    # Maps of an earlier run would not match the new files.
    run("convert", study, "-o", tmp_path)
    assert not (directory / "pe.nii.gz").exists()


def test_convert_lists_sources_of_several_studies(run, tmp_path):
    for name in ("a", "b"):
        write_datasets(tmp_path / "in" / name, *create_dce_datasets(study=name))
    assert run("convert", tmp_path / "in", "-o", tmp_path / "out").status == 0
    assert sorted(row["path"][-1] for row in read_csv(tmp_path / "out/sources.csv")) == ["a", "b"]


def test_ftv_writes_record_and_maps(study, run, tmp_path):
    result = json.loads(run("ftv", study, "--voi", *VOI, "--json", "-o", tmp_path).out)
    assert [result[key] for key in ("voxels", "volume_ml", "washout_voxels", "washout_volume_ml")] == [
        192,
        1.728,
    ] * 2
    assert result["settings"] | {"voi": 0} == json.loads((tmp_path / "ftv.json").read_text())["settings"] | {
        "voi": 0
    }
    assert (read_values(tmp_path / "ftv.nii.gz")[LESION] == 2).all()
    assert read_values(tmp_path / "ser.nii.gz").sum() == pytest.approx(192 * 1.2)
    assert run("ftv", study, "--voi", *VOI, "--min-pe", 90, "-o", tmp_path).status == 2


@pytest.mark.parametrize(
    ("options", "voxels", "washout"),
    [
        (("--min-neighbors", 26), 48, 48),
        (("--min-pe", 121), 0, 0),
        (("--washout-ser", 1.3), 192, 0),
        (("--omit", 0, -99, -99, 75, 0, 99), 96, 96),
        (("--omit", 0, -99, -99, 75, 0, 99, "--omit", 0, -99, -99, 99, 0, 2), 48, 48),
    ],
)
def test_ftv_applies_each_threshold(study, run, options, voxels, washout):
    result = json.loads(run("ftv", study, "--voi", *VOI, *options, "--json").out)
    assert (result["voxels"], result["washout_voxels"]) == (voxels, washout)


def test_ftv_reports_invalid_input(study, run, tmp_path):
    assert "LPS" in run("ftv", study, "--voi", -90, 10, -8, -60, 40, 14).err
    assert "--voi" in run("ftv", study).err
    assert "late phase" in run("ftv", write_datasets(tmp_path, *create_dce_datasets()[:2]), "--voi", *VOI).err


def test_ftv_measures_each_manifest_row(study, run, tmp_path):
    box = ";".join(map(str, VOI))
    lines = [
        "Case;Study;X0;Y0;Z0;X1;Y1;Z1;Min neighbours;omit;arm",
        f"a;{study};{box};;;x",
        f"b;{study};{box};26;;y",
    ]
    lines += [f"c;{study};{box};;0 -99 -99 75,5 0 99;x", f"d;absent;{box};;;y"]
    (tmp_path / "boxes.csv").write_text("\n".join(lines))
    assert run("ftv", tmp_path / "boxes.csv", "-o", tmp_path / "out").status == 1
    rows = read_csv(tmp_path / "out/ftv.csv")
    assert [(row["voxels"], row["arm"]) for row in rows] == [
        ("192", "x"),
        ("48", "y"),
        ("96", "x"),
        ("", "y"),
    ]
    assert (tmp_path / "out/b/ftv.nii.gz").exists()


def test_convert_removes_files_of_killed_run(study, run, tmp_path):
    code = (
        "import os, sys; from lobule.analysis import convert; from lobule.cli.app import main;"
        "convert.encode_nifti = lambda image: os._exit(9); main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", code, "convert", study, "-o", tmp_path]).returncode == 9
    assert list(tmp_path.rglob(".lobule-*"))
    assert run("convert", study, "-o", tmp_path).status == 0
    assert not list(tmp_path.rglob(".lobule-*"))


def test_convert_keeps_studies_with_equal_names_apart(run, tmp_path):
    for offset in (0, 1):
        write_nifti(tmp_path / f"in/{offset}/dce.nii", [values + offset for values in PHASES])
    assert run("convert", tmp_path / "in", "-o", tmp_path / "out").status == 0
    assert [row["case"] for row in read_csv(tmp_path / "out/sources.csv")] == ["dce", "dce-2"]
