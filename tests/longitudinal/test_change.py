"""`lobule change`, on one simulated breast that is moved and whose tumor shrinks."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.synthetic import read_csv
from support.synthetic_results import save_mask, simulate_coarse_study

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.core.mri import MriReadOptions
from lobule.io.volumes import encode_nifti
from lobule.longitudinal.manifest import read_visits
from lobule.longitudinal.measurements import measure_visit
from lobule.longitudinal.registration import BreastImage, transfer_boxes
from lobule.processing.filters import dilate_volume
from lobule.simulation.cohort import write_dicom

SHIFT = np.array([6.0, -24.0, 31.0])


# Motion correction is tested elsewhere, and would take most of the time.
change = partial(lobule.change, correct_motion=False)


@pytest.fixture
def run_change(run):
    return partial(run, "change", "--no-correct-motion")


def write_visit(directory, residual_fraction=0.5, shift=SHIFT, window=np.s_[:, :, :]):
    """Write a NIfTI study in which only `residual_fraction` of the tumor enhances, and its masks."""
    directory.mkdir()
    phases, truth = (
        [phase.volume.load().array for phase in simulate_coarse_study().study.phases],
        simulate_coarse_study().masks,
    )
    tumor = truth["lesions"].array > 0
    x = truth["lesions"].grid.compute_coordinates(0)
    responded = (
        dilate_volume(tumor, (1, 3, 3))
        & ((x >= np.quantile(x[tumor], residual_fraction)) | (residual_fraction == 0))
        & (residual_fraction < 1)
    )
    affine = truth["lesions"].grid.affine.copy()
    affine[:3, 3] += shift
    grid = Grid(tumor.shape, affine).crop(window)
    for index, phase in enumerate(phases):
        image = Image(np.where(responded, phases[0], phase)[window], grid)
        (directory / f"dce_{index}.nii.gz").write_bytes(encode_nifti(image))
    for name, mask in (
        ("lesions", tumor & ~responded),
        ("missed", tumor & False),
        ("breast", truth["breast"].array),
    ):
        save_mask(directory.with_name(f"{directory.name}-{name}.nii.gz"), LabelMap(mask[window], grid))
    return directory


def get_tumor_box(shift=0):
    mask = simulate_coarse_study().masks["lesions"]
    points = mask.grid.to_patient(np.argwhere(mask.array)[:, ::-1]) + shift
    return [*(points.min(axis=0) - 4.3).round(1), *(points.max(axis=0) + 4.3).round(1)]


def test_change_measures_manifest_visits_in_order(run_change, tmp_path):
    write_visit(tmp_path / "a", residual_fraction=1, shift=0)
    write_visit(tmp_path / "b")
    (tmp_path / "visits.csv").write_text(
        "Patient,Visit,Study,lesions,breast\n"
        "p1,T10,b,b-missed.nii.gz,b-breast.nii.gz\n"
        "p1,T2,b,b-lesions.nii.gz,b-breast.nii.gz\n"
        "p1,T0,a,a-lesions.nii.gz,a-breast.nii.gz\n"
        "p2,before,absent,,\n"
        "p2,after,b,,\n"
    )
    result = run_change(tmp_path / "visits.csv", "-o", tmp_path / "out", "--json", "--min-pe", 60)
    first, half, missed, *failed = json.loads(result.out)["visits"]
    assert (result.status, [visit["status"] for visit in failed]) == (1, ["failed"] * 2)
    assert "no baseline" in failed[1]["error"]
    assert (first["visit"], first["side"], first["ftv_change_percent"]) == ("T0", "right", None)
    assert np.subtract(half["region"]["boxes"], first["region"]["boxes"])[0] == pytest.approx(
        np.tile(SHIFT, 2), abs=1
    )
    assert half["thresholds"] == first["thresholds"] and half["thresholds"]["min_pe"] == 60
    assert half["ftv_change_percent"] == pytest.approx(-50, abs=10)
    assert half["volume_change_percent"] == pytest.approx(-50, abs=5)
    assert half["density_left_change_points"] == pytest.approx(0, abs=0.3)
    # Enhancement outside the mask still counts, and the lesion size is unknown, not 0.
    assert (missed["ftv_ml"], missed["volume_ml"], missed["volume_change_percent"]) == (
        half["ftv_ml"],
        None,
        None,
    )
    assert any("still enhances" in warning for warning in missed["warnings"])
    rows = read_csv(tmp_path / "out/change.csv")
    assert [row["ftv_ml"] for row in rows] == [
        *(f"{visit['ftv_ml']:g}" for visit in (first, half, missed)),
        "",
        "",
    ]
    assert {"region.nii.gz", "report.html"} <= {path.name for path in (tmp_path / "out/p1_T2").iterdir()}


def test_change_with_supplied_boxes_equals_ftv(run_change, tmp_path):
    a, b = (
        write_visit(tmp_path / "a", residual_fraction=1, shift=0),
        write_visit(tmp_path / "b", residual_fraction=0),
    )
    result = run_change(
        a, b, "--voi", *get_tumor_box(), "--later-voi", *get_tumor_box(SHIFT), "-o", tmp_path / "out"
    )
    first, second = read_csv(tmp_path / "out/change.csv")
    assert float(first["ftv_ml"]) == pytest.approx(lobule.ftv(a, get_tumor_box()).volume_ml, abs=0.001)
    assert (second["region"], float(second["ftv_change_percent"]) < -95) == ("supplied", True)
    assert (result.status, "no Patient ID" in result.err, "FTV, ml" in result.out) == (0, True, True)
    # A change stays in the table only while its baseline is unchanged.
    for min_pe, expected_change in ((70, second["ftv_change_percent"]), (500, "")):
        cells = ",".join(map(str, [first["patient"], "T0", "a", *get_tumor_box()]))
        (tmp_path / "again.csv").write_text(f"patient,visit,study,x0,y0,z0,x1,y1,z1\n{cells}\n")
        assert run_change(tmp_path / "again.csv", "-o", tmp_path / "out", "--min-pe", min_pe).status == 0
        assert read_csv(tmp_path / "out/change.csv")[1]["ftv_change_percent"] == expected_change


def test_change_refuses_another_patient(run_change, tmp_path):
    for name in ("Doe", "Roe"):
        write_dicom(replace(simulate_coarse_study().study, name=name), tmp_path / name)
    result = run_change(tmp_path / "Doe", tmp_path / "Roe", "-o", tmp_path / "out")
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert "another patient" in result.err and not (tmp_path / "out").exists()
    same = change(tmp_path / "Doe", tmp_path / "Roe", vois=[get_tumor_box()], same_patient=True)[1]
    assert (
        same.figures["ftv_change_percent"],
        "The Patient ID differs from the baseline's." in same.warnings,
    ) == (0, True)


def test_change_refuses_opposite_side(tmp_path):
    a = write_visit(tmp_path / "a", residual_fraction=1, shift=0)
    left = write_visit(tmp_path / "left", shift=0, window=np.s_[:, :, 76:])
    with pytest.raises(InputError, match="only the left breast, but the right"):
        change(a, left, vois=[get_tumor_box()])
    with pytest.raises(InputError, match="box is of the left breast"):
        change(a, a, vois=[get_tumor_box([190, 0, 0])], side="Right", model="dce-lesion")


def test_change_reuses_finished_and_corrected_cases(tmp_path, monkeypatch):
    first = write_visit(tmp_path / "a", residual_fraction=1, shift=0)
    second = write_visit(tmp_path / "b")
    results, output = tmp_path / "results", tmp_path / "out"
    lobule.analyze_cohort(second, results, lesions=tmp_path / "b-missed.nii.gz", correct_motion=False)
    measure = partial(
        change, first, second, vois=[get_tumor_box(), get_tumor_box(SHIFT)], output=output, results=results
    )
    expected = measure()
    assert (expected[1].figures["volume_ml"], expected[1].findings.provenance["supplied"]) == (
        None,
        ["lesions"],
    )
    assert [row["results"] for row in read_csv(output / "change.csv")] == ["a_T0", "b"]
    with monkeypatch.context() as patch:
        patch.setattr("lobule.longitudinal.store.compute_case", None)
        assert [result.to_dict() for result in measure()] == [result.to_dict() for result in expected]

    baseline = expected[0]
    flag = lobule.QualityFlag("residual_motion", "misaligned", baseline.side, ["ftv_ml"])
    arguments = (baseline.side, baseline.region, baseline.rule, None, [])
    misaligned = measure_visit(
        "T0", lobule.read(first), replace(baseline.findings, quality=[flag]), *arguments
    )
    assert (baseline.figures["ftv_ml"] > 0, misaligned.figures["ftv_ml"]) == (True, None)

    fgt = baseline.findings.fgt
    save_mask(output / "a_T0/fgt.nii.gz", LabelMap(fgt.array * (fgt.array == 1), fgt.grid))
    assert measure()[0].figures["density_left"] == 0


def test_transfer_boxes_follows_affine_motion_and_refuses_noise():
    truth = simulate_coarse_study()
    image, breast = truth.study.phases[0].volume.load(), truth.masks["breast"].array == 1
    transform = np.eye(4)
    transform[:3] = np.column_stack(
        [Rotation.from_rotvec([0.1, -0.1, 0.08]).as_matrix() * [1.08, 0.92, 1], SHIFT]
    )
    grid = Grid(image.grid.shape, transform @ image.grid.affine)
    baseline = BreastImage.from_volume(image, LabelMap(breast, image.grid))
    (box,), match = transfer_boxes(
        baseline, BreastImage.from_volume(Image(image.array, grid), LabelMap(breast, grid)), [get_tumor_box()]
    )
    center = transform[:3] @ [*np.reshape(get_tumor_box(), (2, 3)).mean(axis=0), 1]
    assert (np.reshape(box, (2, 3)).mean(axis=0), match > 0.9) == (pytest.approx(center, abs=1.5), True)
    noise = Image(np.random.default_rng(0).random(grid.shape), grid)
    with pytest.raises(InputError, match="does not match"):
        transfer_boxes(baseline, BreastImage.from_volume(noise, LabelMap(breast, grid)), [get_tumor_box()])


@pytest.mark.parametrize(
    ("listed", "ordered"),
    [
        ("pre mid post", "pre mid post"),
        ("2024-03-01 2023-12-31", "2023-12-31 2024-03-01"),
        ("-1 -3 0", "-1 -3 0"),
    ],
)
def test_read_visits_sorts_only_unambiguous_names(tmp_path, listed, ordered):
    (tmp_path / "v.csv").write_text(
        "patient,visit,study\n" + "".join(f"p,{name},x\n" for name in listed.split())
    )
    assert [visit.name for visit in read_visits(tmp_path / "v.csv", MriReadOptions())["p"]] == ordered.split()


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("p,1,a,\np,1,b,", "twice"),
        ("../p,1,a,", "file name"),
        ("p,1,,", "'study'"),
        ("p,1,a,5", "a box needs"),
    ],
)
def test_invalid_manifest_is_one_error(run_change, tmp_path, rows, cause):
    (tmp_path / "v.csv").write_text(f"patient,visit,study,x0\n{rows}\n")
    result = run_change(tmp_path / "v.csv")
    assert (result.status, len(result.err.splitlines()), cause in result.err) == (2, 1, True)
