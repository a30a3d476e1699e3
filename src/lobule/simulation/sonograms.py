"""`lobule simulate --ultrasound`: simulated B-mode images on disk, with their masks and a manifest."""

from pathlib import Path

import numpy as np

from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.io.raster import encode_png
from lobule.io.tables.writer import write_table
from lobule.simulation.cohort import SITE, require_empty
from lobule.simulation.ultrasound import SPACING_MM, simulate_ultrasound

# Coprime, so that both splits get both kinds.
NORMAL_EVERY, TEST_EVERY = 4, 3


def simulate_sonograms(
    output: Path, count: int, *, seed: int = 0, on_progress: ProgressCallback = ignore_progress
) -> Path:
    """Write `count` images with consecutive seeds from `seed`, one per patient, and return the manifest."""
    require_empty(output)
    for directory in ("images", "masks"):
        (output / directory).mkdir(parents=True)
    rows = []
    for number, image_seed in enumerate(range(seed, seed + count), 1):
        phantom, case = simulate_ultrasound(image_seed, bool(number % NORMAL_EVERY)), f"sim-{image_seed:04d}"
        paths = {"image": f"images/{case}.png", "mask": f"masks/{case}.png"}
        (output / paths["image"]).write_bytes(encode_png(phantom.image))
        (output / paths["mask"]).write_bytes(encode_png(phantom.mask.view(np.uint8) * 255))
        split = "train" if number % TEST_EVERY else "test"
        rows.append(
            {"case": case, "patient": case, "site": SITE, "split": split, "spacing_mm": SPACING_MM, **paths}
        )
        on_progress(number / count, f"{number} of {count}")
    write_table(output / "manifest.csv", rows)
    return output / "manifest.csv"
