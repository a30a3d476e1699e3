"""One simulated study gives the same case and findings in every form, alone and beside another patient."""

import subprocess

import numpy as np
import pytest
from support.programs import find_program
from support.synthetic_mri import write_nifti

import lobule
from lobule.io.discovery import complete_study, find_contents
from lobule.processing.resampling import resample_image
from lobule.simulation.cohort import write_dicom
from lobule.simulation.mri import simulate_mri

SEEDS = (6, 7)
PHASE_NAMES = {
    "channels": "SITE_{id}_000{index}",
    "acquisitions": "SITE_{id}_vis1_acq{index}",
    "numbered": "dce_{id}_{index}",
    "bids": "sub-{id}_ses-pre_run-{index}_DCE",
}
FORMS = ("dicom", "dcm2niix", "4d", *PHASE_NAMES)
ANALYZED_FORMS = FORMS[:4]  # The other forms differ from the last of these only in their names.


@pytest.fixture(scope="module")
def patients():
    options = {"sequences": ["dce"], "pixel_mm": 2, "lesions": 1, "fat_suppressed": True}
    return [simulate_mri(seed, sagittal=seed == SEEDS[1], **options).study for seed in SEEDS]


@pytest.fixture(scope="module")
def expected_findings(patients):
    return summarize_findings(patients[0])


def summarize_findings(study):
    findings = lobule.analyze(study, correct_motion=False)
    lesions = [value for lesion in findings.lesions for value in (lesion.volume_ml, lesion.ftv_ml)]
    density = [findings.density[side].percent or 0 for side in sorted(findings.density)]
    return (findings.status, [lesion.side for lesion in findings.lesions]), lesions + density


def write_study(study, form, directory, scratch_directory):
    identifier = study.name[-3:]
    images = [phase.volume.load() for phase in study.phases]
    if form == "dicom":
        write_dicom(study, directory / identifier)
    elif form == "dcm2niix":
        write_dicom(study, scratch_directory / identifier)
        command = [find_program("dcm2niix"), "-o", directory, scratch_directory / identifier]
        subprocess.run(command, capture_output=True, check=True)
    elif form == "4d":
        write_nifti(directory / f"dce_{identifier}.nii", [image.array for image in images], images[0].grid)
    else:
        for index, image in enumerate(images):
            stem = PHASE_NAMES[form].format(id=identifier, index=index)
            write_nifti(directory / f"{stem}.nii", image.array, image.grid)


def assert_same_cases(directory, patients):
    contents = find_contents(directory)
    assert not contents.images and not contents.excluded
    studies = sorted(map(complete_study, contents.mri), key=lambda study: str(study.sources[0]))
    assert len({study.name for study in studies}) == len(patients)
    for study, patient in zip(studies, patients, strict=True):
        assert study.get_anatomical_volume()[0].protocol.fat_suppressed is True
        for actual, expected in zip(study.require_phases(), patient.phases, strict=True):
            image = resample_image(actual.volume.load(), expected.volume.grid)
            assert np.array_equal(image.array, expected.volume.load().array)
    return studies


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_same_cases_and_findings(tmp_path, patients, expected_findings, form):
    directory = tmp_path / "input"
    directory.mkdir()
    for count, patient in enumerate(patients, 1):
        write_study(patient, form, directory, tmp_path)
        studies = assert_same_cases(directory, patients[:count])
    if form in ANALYZED_FORMS:
        labels, numbers = summarize_findings(studies[0])
        assert labels == expected_findings[0]
        assert labels[1] and numbers == pytest.approx(expected_findings[1], rel=0.02)
