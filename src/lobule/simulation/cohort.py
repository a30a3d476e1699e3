"""`lobule simulate`: simulated MRI studies on disk, with their labels and a manifest."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from lobule.analysis.convert import convert
from lobule.core.errors import InputError, format_suggestion
from lobule.core.mri import MriStudy
from lobule.core.parallel import get_core_count, map_ordered
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.io.output_directory import require_empty_directory, stage_output
from lobule.io.tables.writer import write_table
from lobule.io.volumes import encode_nifti
from lobule.simulation.dicom import create_study_datasets
from lobule.simulation.mri import SEQUENCES, simulate_mri

SITE = "simulation"
COLUMNS = {"dce_0": "pre", "dce_1": "early", "dce_2": "late", "t1": "t1", "t2": "t2", "dwi_b800": "dwi"}
MASKS = {"lesions": "mask", "breast": "breast_mask", "fgt": "fgt_mask", "implant": "implant_mask"}


def simulate_cohort(
    output: str | Path,
    count: int = 10,
    *,
    seed: int = 0,
    sequences: Collection[str] = SEQUENCES,
    pixel_mm: float | None = None,
    dicom: bool = False,
    implant: bool | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> Path:
    """Write `count` studies with consecutive seeds from `seed`, and return the path of their manifest.

    Raises:
        InputError: `sequences` or `pixel_mm` is invalid.
        OutputError: `output` is not empty.
    """
    output = Path(output)
    if unknown := set(sequences) - set(SEQUENCES):
        raise InputError(
            f"there is no sequence '{min(unknown)}'; {format_suggestion(min(unknown), SEQUENCES)}"
        )
    if pixel_mm is not None and not 0.5 <= pixel_mm <= 4:
        raise InputError(f"expected a pixel size from 0.5 to 4 mm, found {pixel_mm}")
    require_empty(output)

    def write_study(study_seed: int) -> dict[str, object]:
        pixel = pixel_mm or round(np.random.default_rng(study_seed).uniform(0.85, 1.45), 2)
        simulated = simulate_mri(study_seed, sequences=sequences, pixel_mm=pixel, implant=implant)
        case = simulated.study.name
        files = convert(simulated.study, output / case)["files"]
        row: dict[str, object] = {"case": case, "patient": case, "site": SITE, "split": "train"}
        row |= {
            column: f"{case}/{name}.nii.gz" for name, column in COLUMNS.items() if f"{name}.nii.gz" in files
        }
        for name, column in MASKS.items():
            (output / case / f"{name}_mask.nii.gz").write_bytes(encode_nifti(simulated.masks[name]))
            row[column] = f"{case}/{name}_mask.nii.gz"
        if dicom:
            write_dicom(simulated.study, output / f"{case}-dicom")
        return row

    rows = []
    for row in map_ordered(write_study, range(seed, seed + count), min(get_core_count(), 4)):
        rows.append(row)
        on_progress(len(rows) / count, f"{len(rows)} of {count}")
    write_table(output / "manifest.csv", rows)
    return output / "manifest.csv"


def require_empty(output: Path) -> None:
    """Raise `OutputError` if the directory `output` has content."""
    require_empty_directory(output)


def write_dicom(study: MriStudy, directory: Path) -> None:
    """Write `study` to `directory` as one DICOM file for each slice."""
    with stage_output(directory, last="") as stage:
        for image in create_study_datasets(study):
            image.save_as(
                stage / f"{image.SeriesNumber}-{image.InstanceNumber:04d}.dcm", enforce_file_format=True
            )
