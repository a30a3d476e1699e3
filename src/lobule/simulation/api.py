"""`simulate`: the Python form of `lobule simulate`."""

from collections.abc import Collection
from pathlib import Path

from lobule.core.errors import InputError
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.simulation.cohort import simulate_cohort
from lobule.simulation.mri import SEQUENCES
from lobule.simulation.sonograms import simulate_sonograms


def simulate(
    output: str | Path,
    count: int = 10,
    *,
    seed: int = 0,
    ultrasound: bool = False,
    sequences: Collection[str] = SEQUENCES,
    pixel_mm: float | None = None,
    dicom: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> Path:
    """Write simulated MRI studies or ultrasound images with exact masks, and return their manifest's path.

    Args:
        output: An empty or new directory.
        count: The number of studies or images.
        seed: The seed of the first one; each later one takes the next.
        ultrasound: Write B-mode images in place of MRI.
        sequences: MRI: the sequences to simulate.
        pixel_mm: MRI: the pixel size. Default: varied.
        dicom: MRI: also write each study as DICOM.
        on_progress: Called with the completed fraction and a status text.

    Raises:
        LobuleError: An argument is invalid, or `output` is not empty.
    """
    if count < 1 or seed < 0:
        raise InputError(f"expected count from 1 and seed from 0, found {count} and {seed}")
    if not ultrasound:
        return simulate_cohort(
            output,
            count,
            seed=seed,
            sequences=sequences,
            pixel_mm=pixel_mm,
            dicom=dicom,
            on_progress=on_progress,
        )
    if dicom or pixel_mm is not None or set(sequences) != set(SEQUENCES):
        raise InputError("--sequences, --pixel-mm and --dicom are for MRI, not for --ultrasound")
    return simulate_sonograms(Path(output), count, seed=seed, on_progress=on_progress)
