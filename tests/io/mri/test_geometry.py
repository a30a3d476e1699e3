"""Volumes whose headers give no voxel size or orientation."""

import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from support.synthetic_mri import GRID, PHASES

from lobule.core.errors import InputError
from lobule.core.mri import MriReadOptions
from lobule.io.discovery import read_mri


def write_nibabel_identity(directory):
    nibabel.save(nibabel.Nifti1Image(PHASES[0].T, np.eye(4)), directory / "t1.nii")


def write_itk_identity(directory):
    sitk.WriteImage(sitk.GetImageFromArray(PHASES[0]), str(directory / "t1.mha"))


def write_nrrd(directory, fields):
    header = (
        f"NRRD0004\ntype: ushort\ndimension: 3\nsizes: 48 40 16\nendian: little\nencoding: raw\n{fields}\n"
    )
    (directory / "t1.nrrd").write_bytes(header.encode() + PHASES[0].astype("<u2").tobytes())


@pytest.mark.parametrize(
    ("write_file", "needs_spacing"),
    [
        (write_nibabel_identity, True),
        (write_itk_identity, True),
        (lambda directory: write_nrrd(directory, ""), True),
        (lambda directory: write_nrrd(directory, "spacings: 1.5 2 3\n"), False),
        (
            lambda directory: write_nrrd(
                directory, "space dimension: 3\nspace directions: (1.5,0,0) (0,2,0) (0,0,3)\n"
            ),
            False,
        ),
    ],
)
def test_read_requires_missing_geometry_from_user(tmp_path, write_file, needs_spacing):
    write_file(tmp_path)
    with pytest.raises(InputError, match=r"left cannot be told from right.*--orientation") as error:
        read_mri(tmp_path).get_anatomical_volume()
    assert ("--voxel-size-mm" in str(error.value)) == needs_spacing
    study = read_mri(tmp_path, MriReadOptions(voxel_size_mm=(1.5, 2, 3), orientation="RPS"))
    grid = study.get_anatomical_volume()[1].grid
    assert np.allclose(grid.affine[:3, :3], np.diag([-1.5, 2, 3]))


def test_read_options_leave_stated_geometry_unchanged(tmp_path, run):
    write_nrrd(tmp_path, "space: left-posterior-superior\nspace directions: (1.5,0,0) (0,2,0) (0,0,3)\n")
    result = run("inspect", tmp_path, "--voxel-size-mm", 1, 1, 1, "--orientation", "RAS", "--json")
    (series,) = json.loads(result.out)["studies"][0]["series"]
    assert (series["spacing_mm"], series["problem"]) == (list(GRID.spacing[::-1]), None)


@pytest.mark.parametrize(
    "options",
    [{"orientation": "RLS"}, {"voxel_size_mm": (1, 1)}, {"voxel_size_mm": (0, 1, 1)}, {"phase_scale": "fix"}],
)
def test_read_options_reject_invalid_values(options):
    with pytest.raises(InputError, match=r"expected|choose from"):
        MriReadOptions(**options)
