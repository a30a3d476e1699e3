"""A small MRI phantom with known numbers, and DICOM files of it in any state."""

import json

import nibabel
import numpy as np
from pydicom.uid import generate_uid

from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.core.mri import Protocol
from lobule.processing.resampling import resample_image
from lobule.simulation.dicom import create_mr_datasets

GRID = Grid((16, 40, 48), [[1.5, 0, 0, 40], [0, 2, 0, -60], [0, 0, 3, -20], [0, 0, 0, 1]])
GRADIENT_ECHO = Protocol(5, 2, 12)
LESION = np.s_[6:10, 15:21, 20:28]  # 192 voxels of 9 mm³
VOI = (60, -40, -8, 90, -10, 14)


def create_phase(gain=1.0):
    """Return tissue in air, with the lesion scaled by `gain`. It is asymmetric, so any flip shows."""
    z, y, x = np.indices(GRID.shape)
    body = ((y - 20) / 17) ** 2 + ((x - 24) / 21) ** 2 < 1
    values = np.where(body, 200 + 2 * x + y + 3 * z, 4).astype(float)
    values[LESION] = 300 * gain
    return values.round().astype(np.uint16)


PHASES = [create_phase(), create_phase(2.2), create_phase(2.0)]


def create_datasets(pixels, number, volume=0, grid=GRID, protocol=GRADIENT_ECHO, study="study", **tags):
    """`pixels` lie on GRID, and are stored on `grid`. A tag that is None is left out."""
    stored = pixels if pixels.shape != GRID.shape else resample_image(Image(pixels, GRID), grid).array
    datasets = list(
        create_mr_datasets(np.ascontiguousarray(stored, np.uint16), grid, protocol, study, number, volume)
    )
    for image in datasets:
        for keyword, value in tags.items():
            if value is None:
                image.pop(keyword, None)
            else:
                setattr(image, keyword, value)
    return datasets


def create_dce_datasets(numbers=(5, 6, 7), times=("100000", "100500", "101000"), pixels=PHASES, **options):
    """Return a list of datasets for each phase. Phases with the same number share a series."""
    return [
        create_datasets(values, number, index, AcquisitionTime=time, **options)
        for index, (values, number, time) in enumerate(zip(pixels, numbers, times, strict=True))
    ]


def write_datasets(directory, *series):
    """Write each list of datasets in `series` under random file names."""
    directory.mkdir(parents=True, exist_ok=True)
    for image in (image for datasets in series for image in datasets):
        image.save_as(directory / generate_uid()[-16:].replace(".", ""), enforce_file_format=True)
    return directory


def load_phases(study):
    return [resample_image(phase.volume.load(), GRID).array for phase in study.require_phases()]


def matches_phases(actual, expected=PHASES):
    return len(actual) == len(expected) and np.allclose(actual, expected, atol=0.01)


def get_roles(study):
    return {series.number: series.role for series in study.series}


def write_nifti(path, array, grid=GRID, sidecar=None):
    """Write a 3D array or a list of them, and with `sidecar` a JSON file as dcm2niix does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.asarray(array).T, np.diag([-1, -1, 1, 1]) @ grid.affine), path)
    if sidecar is not None:
        path.with_name(path.name.split(".nii")[0] + ".json").write_text(json.dumps(sidecar))
    return path


def write_phase_files(directory, stems, pixels=PHASES, grid=GRID):
    for stem, values in zip(stems, pixels, strict=True):
        write_nifti(directory / f"{stem}.nii", values, grid)
    return directory


def get_times(study):
    return [phase.time for phase in study.phases]
