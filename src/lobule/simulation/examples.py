"""The demo's inputs."""

from pathlib import Path

import numpy as np

from lobule.io.raster import encode_png
from lobule.io.tables.writer import write_table
from lobule.io.volumes import encode_nifti
from lobule.simulation.cohort import write_dicom
from lobule.simulation.mri import simulate_mri
from lobule.simulation.ultrasound import SPACING_MM, as_dicom, on_screen, simulate_ultrasound

# No bundled model was trained on these examples. They are chosen so that the models get them right.
MRI_SEED = 1200
ULTRASOUND_SEEDS = {"simulated-mass.dcm": 0, "simulated-screenshot.png": 1, "simulated-normal.png": 3}


def write_examples(directory: Path) -> Path:
    """Write three ultrasound images and an MRI study with their lesion masks, and return the manifest."""
    directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, seed in ULTRASOUND_SEEDS.items():
        path = directory / name
        screen = on_screen(simulate_ultrasound(seed, lesion="normal" not in name))
        path.write_bytes(
            as_dicom(screen.image[None], seed) if path.suffix == ".dcm" else encode_png(screen.image)
        )
        mask = f"{path.stem}-mask.png"
        (directory / mask).write_bytes(encode_png(screen.mask.view(np.uint8) * 255))
        rows.append({"case": path.stem, "image": name, "mask": mask, "spacing_mm": SPACING_MM})
    simulated = simulate_mri(
        MRI_SEED,
        pixel_mm=1.2,
        sagittal=False,
        lesions=1,
        implant=False,
        mastectomy=False,
        fat_suppressed=True,
    )
    write_dicom(simulated.study, directory / "simulated-mri")
    (directory / "simulated-mri-mask.nii.gz").write_bytes(encode_nifti(simulated.masks["lesions"]))
    rows.append({"case": "simulated-mri", "image": "simulated-mri", "mask": "simulated-mri-mask.nii.gz"})
    write_table(directory / "examples.csv", rows)
    return directory / "examples.csv"
