"""Converting and checking the inputs of `Model.predict`."""

from pathlib import Path

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.image import LabelMap
from lobule.core.ultrasound import UltrasoundStudy
from lobule.tasks.outputs import Modality, Study


def open_study(source: Study | Array | str | Path, modality: Modality, spacing_mm: float | None) -> Study:
    """Return `source` as a study of `modality`.

    Raises:
        InputError: If `source` cannot be read, or has another type or modality.
    """
    study: object = source
    if isinstance(source, np.ndarray):
        if modality == "mri":
            raise InputError("an MRI model needs geometry, which an array lacks; use lobule.create_mri_study")
        from lobule.io.arrays import create_ultrasound_study

        study = create_ultrasound_study(source, spacing_mm)
    elif isinstance(source, str | Path):
        from lobule.io.discovery import read_mri
        from lobule.io.read import read_ultrasound

        study = read_mri(Path(source)) if modality == "mri" else read_ultrasound(Path(source))
    if not isinstance(study, Study):
        raise InputError(f"study has the type {type(study).__name__}, expected a study, a path or an array")
    if study.modality != modality:
        raise InputError(f"the study's modality is {study.modality}, but the model takes {modality}")
    return study.with_spacing(spacing_mm) if isinstance(study, UltrasoundStudy) else study


def get_output_grid(study: Study) -> Grid:
    """Return the grid of lesion masks: the image's, or that of the first post-contrast phase if any."""
    if isinstance(study, UltrasoundStudy):
        return study.grid
    if study.phases and not study.dce_problem:
        return study.phases[1].volume.grid
    return study.get_anatomical_volume()[1].grid


def select_frame_index(study: UltrasoundStudy, frame_index: int | None) -> int:
    """Return `frame_index`, or 0 for a still image.

    Raises:
        InputError: If `frame_index` is out of range, or None for a cine.
    """
    if frame_index is None and study.frame_count == 1:
        return 0
    if frame_index is None or not 0 <= frame_index < study.frame_count:
        raise InputError(f"frame_index is {frame_index}, expected from 0 to {study.frame_count - 1}")
    return frame_index


def validate_lesion_mask(lesions: LabelMap | Array, study: Study) -> LabelMap:
    """Return `lesions` as a label map on the study's grid.

    Raises:
        InputError: If its shape differs from the study's.
    """
    array = lesions.array if isinstance(lesions, LabelMap) else np.asarray(lesions)
    return LabelMap(array.view(np.uint8) if array.dtype == bool else array, get_output_grid(study))
