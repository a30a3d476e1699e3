"""Which volume files form a study, and which are MRI at all."""

import numpy as np
import pytest
from support.synthetic_mri import GRID, PHASES, load_phases, matches_phases, write_nifti, write_phase_files

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.mri import MriReadOptions
from lobule.io.discovery import complete_study, find_contents, read_volume_study

OTHER_GRID = GRID.with_spacing((2.5, 1.7, 1.3), GRID.shape)
OTHER_PHASES = [values[:, :, ::-1] + 7 for values in PHASES]
PHASE_NAMES = {
    "acq": "SITE_{id}_spy1_vis1_acq{index}",
    "aqc": "ISPY2-{id}_spy2_vis1_dce_aqc_{index}",
    "P": "{id}_P{index}",
    "ph": "case{id}_ph{index}",
    "t": "x{id}_t{index}",
    "channel": "ISPY1_1{id}_000{index}",
    "number last": "dce_{id}_{index}",
    "identifier last": "{stage}_{id}",
    "visit last": "p1_{stage}_visit{id}",
    "sub prefix": "sub{id}_{stage}",
    "bids": "sub-{id}/ses-pre/perf/sub-{id}_ses-pre_run-{index}_DCE",
    "bids t1": "sub-{id}/anat/sub-{id}{entity}_T1w",
    "dcm2niix": "in_t1_fl3d_2020{id}1120000_{index}",
}


def list_stems(scheme, identifier):
    stages = zip(("pre", "post1", "post2"), ("", "_ce-gad_run-1", "_ce-gad_run-2"), strict=True)
    return [
        PHASE_NAMES[scheme].format(id=identifier, index=index, stage=stage, entity=entity)
        for index, (stage, entity) in enumerate(stages)
    ]


def assert_two_patients(directory):
    studies = find_contents(directory).mri
    assert len({study.name for study in studies}) == len(studies) == 2
    for study in studies:
        for completed in (complete_study(study), read_volume_study(study.sources, MriReadOptions())):
            arrays = [phase.volume.load().array for phase in completed.require_phases()]
            assert matches_phases(arrays) or matches_phases(arrays, OTHER_PHASES)


@pytest.mark.parametrize("scheme", PHASE_NAMES)
@pytest.mark.parametrize("grid", [GRID, OTHER_GRID], ids=["same grid", "other grid"])
def test_find_contents_groups_phase_files_by_patient(tmp_path, scheme, grid):
    write_phase_files(tmp_path, list_stems(scheme, "001"))
    assert matches_phases(load_phases(lobule.read(tmp_path)))
    assert_two_patients(write_phase_files(tmp_path, list_stems(scheme, "002"), OTHER_PHASES, grid))


@pytest.mark.parametrize(
    "stems",
    [
        ("dce_001", "dce_002"),
        ("dce_1", "dce_2"),
        ("dce", "dce_b"),
        ("dce_smith", "dce_jones"),
        ("p1_dce_visit1", "p1_dce_visit2"),
        ("sub-01_ses-pre_dce", "sub-01_ses-post_dce"),
        ("p1_pre-NAC_dce", "p1_post-NAC_dce"),
        ("ISPY_T0_dce", "ISPY_T2_dce"),
        ("ISPY1_1001", "ISPY1_1002"),
        ("case_0000", "case_0001"),
        ("in_dyn_20200101120000_5", "in_dyn_20210101120000_5"),
    ],
)
@pytest.mark.parametrize("grid", [GRID, OTHER_GRID], ids=["same grid", "other grid"])
def test_find_contents_separates_4d_files(tmp_path, stems, grid):
    write_nifti(tmp_path / f"{stems[0]}.nii", PHASES)
    write_nifti(tmp_path / f"{stems[1]}.nii", OTHER_PHASES, grid)
    assert_two_patients(tmp_path)


def test_find_contents_attaches_other_sequences_to_their_patient(tmp_path):
    for number in ("001", "002"):
        write_nifti(tmp_path / f"dce_{number}.nii", PHASES)
        write_phase_files(tmp_path, [f"t2_{number}", f"mask_{number}"], PHASES[:2])
    for study, number in zip(find_contents(tmp_path).mri, ("001", "002"), strict=True):
        assert sorted(source.stem for source in study.sources) == [
            f"{role}_{number}" for role in ("dce", "mask", "t2")
        ]


def test_read_joins_pre_contrast_file_with_4d_post_contrast_file(tmp_path):
    write_phase_files(tmp_path, ("p1_pre", "p1_post"), (PHASES[0], PHASES[1:]))
    assert matches_phases(load_phases(lobule.read(tmp_path)))


def test_read_reports_two_complete_series_named_pre_and_post(tmp_path):
    write_phase_files(tmp_path, ("p1_pre", "p1_post"), (PHASES, [values + 1 for values in PHASES]))
    with pytest.raises(InputError, match="several studies"):
        lobule.read(tmp_path).require_phases()


@pytest.mark.parametrize("stems", [("P1", "P2"), ("case_0000", "case_0001"), ("ISPY1_1001", "ISPY1_1002")])
def test_find_contents_separates_numbered_volumes_of_different_geometry(tmp_path, stems):
    write_nifti(tmp_path / f"{stems[0]}.nii", PHASES[0])
    write_nifti(tmp_path / f"{stems[1]}.nii", PHASES[1], OTHER_GRID)
    assert [study.name for study in find_contents(tmp_path).mri] == list(stems)


def test_read_keeps_t1_and_t2_apart_from_phases(tmp_path):
    study = lobule.read(write_phase_files(tmp_path, ("p1_t1", "p1_t2"), PHASES[:2]))
    assert [series.role for series in study.series] == ["t1", "t2"]


@pytest.mark.parametrize("axis", range(3))
def test_read_takes_length_one_axis_as_ultrasound(tmp_path, axis):
    image = np.random.default_rng(0).integers(0, 255, (60, 80), np.uint8)
    spacing = np.insert([0.25, 0.3], axis, 1)
    array = np.expand_dims(image, axis)
    study = lobule.read(
        write_nifti(tmp_path / "scan.nii", array, Grid(array.shape, np.diag([*spacing[::-1], 1])))
    )
    assert study.modality == "ultrasound"
    assert study.grid.shape == image.shape
    assert study.grid.spacing == pytest.approx((0.25, 0.3))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("stem", ["p1_SUB_MIP", "p1_projection"])
def test_find_contents_takes_projection_as_derived_mri(tmp_path, axis, stem):
    write_phase_files(tmp_path, ("p1_pre", "p1_post1", "p1_post2"))
    projection = PHASES[1].max(axis=axis, keepdims=True)
    write_nifti(tmp_path / f"{stem}.nii", projection, Grid(projection.shape, GRID.affine))
    contents = find_contents(tmp_path)
    assert not contents.images
    assert matches_phases(load_phases(complete_study(*contents.acquired_mri)))
