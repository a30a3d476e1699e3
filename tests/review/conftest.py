import shutil

import numpy as np
import pytest
from support.browser import browser, context  # noqa: F401
from support.cohorts import InlinePool

from lobule.cli.app import main
from lobule.simulation.cohort import write_dicom
from lobule.simulation.mri import simulate_mri
from lobule.simulation.ultrasound import as_dicom, on_screen, simulate_ultrasound


def run_analyze(*arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr("lobule.cohort.process_pool.ProcessPool", InlinePool)
        main(["analyze", *map(str, arguments)])
    return exit_info.value.code


@pytest.fixture(scope="session")
def ultrasound_template(tmp_path_factory, screen):
    """The results of a DICOM image, a DICOM cine loop and a truncated file."""
    directory = tmp_path_factory.mktemp("ultrasound")
    normal_frame = on_screen(simulate_ultrasound(0, lesion=False)).image
    contents = {
        "still": as_dicom(screen.image[None], 1),
        "cine": as_dicom(np.stack([screen.image, normal_frame, normal_frame]), 2),
        "broken": as_dicom(screen.image[None], 3)[:2000],
    }
    for name, content in contents.items():
        (directory / f"{name}.dcm").write_bytes(content)
    (directory / "manifest.csv").write_text(
        "case,image\n" + "".join(f"{name},{name}.dcm\n" for name in contents)
    )
    assert run_analyze(directory / "manifest.csv", "-o", directory / "out") == 1
    return directory / "out"


@pytest.fixture
def cohort(ultrasound_template, tmp_path):
    return shutil.copytree(ultrasound_template, tmp_path / "cohort")


@pytest.fixture
def mri_cohort(tmp_path):
    """The results of a simulated DICOM study with its reference masks, and its lesion mask."""
    anatomy = {"sagittal": False, "implant": False, "mastectomy": False, "fat_suppressed": True}
    simulation = simulate_mri(1005, sequences=["dce"], pixel_mm=2, lesions=1, **anatomy)
    write_dicom(simulation.study, tmp_path / "study")
    mask_options = []
    for kind in ("lesions", "breast", "fgt"):
        simulation.masks[kind].save(tmp_path / f"{kind}.nii.gz")
        mask_options += [f"--{kind}", tmp_path / f"{kind}.nii.gz"]
    assert run_analyze(tmp_path / "study", "-o", tmp_path / "cohort", *mask_options) == 0
    return tmp_path / "cohort", simulation.masks["lesions"]
