"""dcm2niix's and BIDS' JSON sidecars."""

import shutil

import pytest
from support.synthetic_mri import GRID, PHASES, get_roles, get_times, load_phases, matches_phases, write_nifti

import lobule
from lobule.core.errors import InputError
from lobule.io.discovery import find_contents

OTHER_GRID = GRID.with_spacing((2.5, 1.7, 1.3), GRID.shape)
TIMES = ("10:00:0.000000", "10:01:30.000000", "10:03:0.000000")


def write_series(directory, name, values, number, grid=GRID, **fields):
    sidecar = {
        "Modality": "MR",
        "Manufacturer": "Siemens",
        "SeriesNumber": number,
        "ProtocolName": "fl3d tra",
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "ScanOptions": "PFP_SFS",
        "RepetitionTime": 0.005,
        "EchoTime": 0.002,
    }
    write_nifti(directory / f"{name.format(number)}.nii", values, grid, sidecar | fields)


def write_dce(directory, name, grid=GRID, **fields):
    for values, number, time in zip(PHASES, (8, 12, 9), TIMES, strict=True):
        write_series(directory, name, values, number, grid, AcquisitionTime=time, **fields)


@pytest.mark.parametrize(
    "name", ["in_fl3d_tra_20200101120000_{}", "in_fl3d_tra_0_{}", "{}_fl3d_tra", "p1_{}", "{}"]
)
def test_read_takes_roles_times_and_protocol_from_sidecars(tmp_path, name):
    write_dce(tmp_path, name)
    write_series(tmp_path, name, PHASES[1], 10, ImageType=["DERIVED", "PRIMARY", "M", "SUB"])
    write_series(tmp_path, name + "_ph", PHASES[1] + 1, 11, ImageType=["ORIGINAL", "PRIMARY", "P", "PHASE"])
    write_series(tmp_path, name, PHASES[0], 3, RepetitionTime=4, EchoTime=0.08)
    study = lobule.read(shutil.make_archive(tmp_path.with_name(f"{tmp_path.name}-zip"), "zip", tmp_path))
    assert get_roles(study) == {3: "t2", 8: "dce", 9: "dce", 10: "derived", 11: "other", 12: "dce"}
    assert matches_phases(load_phases(study))
    assert get_times(study) == [-45, 45, 135]
    assert study.get_anatomical_volume()[0].protocol.fat_suppressed
    assert study.scanner.manufacturer == "Siemens"


def test_read_takes_volume_timing_of_4d_file(tmp_path):
    write_series(tmp_path, "sub-01_dce", PHASES, 5, VolumeTiming=[0, 100, 200], RepetitionTime=100)
    assert get_times(lobule.read(tmp_path)) == [-50, 50, 150]


def test_find_contents_separates_studies_by_uid(tmp_path):
    write_series(tmp_path, "in_fl3d_tra_0_{}", PHASES, 5, StudyInstanceUID="1.2")
    write_series(tmp_path, "in_fl3d_tra_0_{}a", PHASES, 5, StudyInstanceUID="1.3")
    contents = find_contents(tmp_path)
    assert (len(contents.mri), contents.excluded) == (2, [])


def test_read_refuses_clashing_names_of_different_geometry(tmp_path):
    write_dce(tmp_path, "in_fl3d_tra_0_{}")
    write_dce(tmp_path, "in_fl3d_tra_0_{}a", OTHER_GRID)
    with pytest.raises(InputError, match="holds several studies"):
        lobule.read(tmp_path).get_anatomical_volume()


def test_read_refuses_series_that_dcm2niix_resliced(tmp_path):
    write_dce(tmp_path, "in_fl3d_tra_0_{}")
    write_nifti(tmp_path / "in_fl3d_tra_0_12_Eq_1.nii", PHASES[1])
    with pytest.raises(InputError, match="series 12: dcm2niix found its slices unevenly spaced"):
        lobule.read(tmp_path).require_phases()


@pytest.mark.parametrize("suffix", [".json", ".nii"])
def test_read_reports_phase_with_damaged_file(tmp_path, suffix):
    write_dce(tmp_path, "in_fl3d_tra_20200101120000_{}")
    (tmp_path / f"in_fl3d_tra_20200101120000_12{suffix}").write_text("{")
    with pytest.raises(InputError, match="DCE series 12: cannot be read"):
        lobule.read(tmp_path).require_phases()
