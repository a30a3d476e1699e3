"""Studies and masks as NIfTI, NRRD and MHA."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from support.synthetic_mri import (
    GRID,
    LESION,
    PHASES,
    create_dce_datasets,
    get_roles,
    load_phases,
    matches_phases,
    write_datasets,
)

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.io.discovery import find_contents
from lobule.io.masks.reader import read_mask

RAS = np.diag([-1, -1, 1, 1]) @ GRID.affine
MASK = np.zeros(GRID.shape, np.uint8)
MASK[LESION] = 255


def write_itk(path, array, grid=GRID):
    sitk.WriteImage(Image(array, grid).to_sitk(), str(path))
    return path


def write_nifti_forms(path, array, sform=RAS, qform=RAS):
    image = nibabel.Nifti1Image(array.T, None)
    image.set_sform(sform, 0 if sform is None else 1)
    image.set_qform(qform, 0 if qform is None else 1)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize(
    "names",
    [
        ("pre.nii.gz", "post2.nii.gz", "post10.nii.gz"),
        ("P7_pre.nrrd", "P7_early.nrrd", "P7_late.nrrd"),
        ("DUKE_001_0000.mha", "DUKE_001_0001.mha", "DUKE_001_0002.mha"),
        ("01_T1 pre.nii", "02_T1 post.nii", "03_T1 delayed.nii"),
        ("sub-01_dce_0.nii", "sub-01_dce_1.nii", "sub-01_dce_2.nii"),
    ],
)
def test_read_orders_per_phase_files(tmp_path, names):
    for name, values in zip(names, PHASES, strict=True):
        write_itk(tmp_path / name, values)
    assert matches_phases(load_phases(lobule.read(tmp_path)))


@pytest.mark.parametrize("name", ["study.nii.gz", "study.nrrd", "study.mha", "vector.nrrd"])
def test_read_splits_4d_file(tmp_path, name):
    volumes = [Image(values, GRID).to_sitk() for values in PHASES]
    sitk.WriteImage((sitk.Compose if "vector" in name else sitk.JoinSeries)(volumes), str(tmp_path / name))
    assert matches_phases(load_phases(lobule.read(tmp_path / name)))


def test_find_contents_assigns_roles_and_patients_by_name(tmp_path):
    for patient in ("a1", "a2"):
        for name, values in zip(("pre", "post", "t1", "t2", "mask"), [*PHASES, PHASES[0], MASK], strict=True):
            write_itk(tmp_path / f"{patient}_{name}.nii", values)
    first, second = find_contents(tmp_path).mri
    assert (first.name, second.name) == ("a1", "a2")
    assert sorted(get_roles(first).values()) == ["dce", "dce", "segmentation", "t1", "t2"]


def test_read_restores_converted_study(tmp_path):
    original = lobule.read(write_datasets(tmp_path / "dicom", *create_dce_datasets()))
    lobule.convert(original, tmp_path / "nifti", maps=True)
    study = lobule.read(tmp_path / "nifti")
    assert matches_phases(load_phases(study))
    assert [phase.time for phase in study.phases] == [-150, 150, 450]


def test_read_repairs_nearly_orthogonal_axes(tmp_path):
    skewed = RAS.astype(float)
    skewed[0, 1] = 0.001
    grid = lobule.read(write_nifti_forms(tmp_path / "t1.nii", PHASES[0], skewed)).series[0].volumes[0].grid
    axes = grid.affine[:3, :3] / grid.spacing[::-1]
    assert np.allclose(axes.T @ axes, np.eye(3), atol=1e-9)
    assert grid.matches(GRID)


def test_read_prefers_sform_to_qform(tmp_path):
    study = lobule.read(write_nifti_forms(tmp_path / "both.nii", np.array(PHASES), qform=np.eye(4)))
    assert matches_phases(load_phases(study))
    assert "the sform was used" in study.warnings[0]
    assert matches_phases(
        load_phases(lobule.read(write_nifti_forms(tmp_path / "qform.nii", np.array(PHASES), sform=None)))
    )


def test_analyze_refuses_file_without_orientation(tmp_path):
    with pytest.raises(InputError, match="left cannot be told from right"):
        lobule.analyze(write_nifti_forms(tmp_path / "t1.nii", PHASES[0], None, None))


def test_read_mask_resamples_other_grids(tmp_path):
    rounded = Grid(GRID.shape, GRID.affine + np.outer([1, 1, 1, 0], [0, 0, 0, 0.004]))
    assert np.array_equal(read_mask(write_itk(tmp_path / "rounded.nii", MASK, rounded), GRID), MASK > 0)
    window = np.s_[12:3:-1, 10:30, 15:40]
    assert np.array_equal(
        read_mask(write_itk(tmp_path / "crop.nrrd", MASK[window], GRID.crop(window)), GRID), MASK > 0
    )
    finer = GRID.with_spacing((1.5, 1, 0.75))
    doubled = MASK.repeat(2, 0).repeat(2, 1).repeat(2, 2)
    assert np.array_equal(read_mask(write_itk(tmp_path / "finer.mha", doubled, finer), GRID), MASK > 0)
    with pytest.raises(InputError, match="outside its image"):
        read_mask(write_itk(tmp_path / "elsewhere.nii", MASK, Grid(GRID.shape, np.diag([-1, 1, 1, 1]))), GRID)


@pytest.mark.parametrize("stem", ["dce_", "case_000"])
def test_read_reports_unreadable_phase(tmp_path, run, stem):
    paths = [
        write_nifti_forms(tmp_path / f"{stem}{index}.nii.gz", phase) for index, phase in enumerate(PHASES)
    ]
    paths[1].write_bytes(paths[1].read_bytes()[:30])
    with pytest.raises(InputError, match="DCE series 2: cannot be read"):
        lobule.read(tmp_path).require_phases()
    result = run("analyze", tmp_path, "-o", tmp_path / "out")
    assert result.status == 2 and paths[1].name in result.err
