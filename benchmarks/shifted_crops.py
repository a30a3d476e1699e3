"""Tumor detection and Dice on DCE crops whose windows are shifted, which removes the center as a cue.

Dice is measured on the slices of expert.csv, which have MAMA-MIA's expert masks.
"""

import argparse
import tempfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from timing import get_data_directory

import lobule
from lobule.datasets.manifest import ManifestRow, read_manifest, select_split
from lobule.io.tables.writer import write_table

SHIFT_MM = 20
METRICS = {"manifest.csv": "tumours_found", "expert.csv": "dice"}


def write_shifted_row(row: ManifestRow, shift_mm: float, directory: Path) -> dict[str, object]:
    """Write the files of `row`, shifted in a direction seeded by its patient, and return its record."""
    angle = np.random.default_rng(zlib.crc32(row.patient.encode())).uniform(0, 2 * np.pi)
    radius = round(shift_mm / row.spacing_mm)
    dx, dy = round(radius * np.cos(angle)), round(radius * np.sin(angle))
    file_names = {column: f"{row.case}_{column}.png" for column in row.paths}
    for column, file_name in file_names.items():
        pixels = np.asarray(Image.open(row.paths[column]))
        # The mask is reflected with the phases, so that a tumor mirrored into the padding is labeled.
        shifted = np.pad(pixels, radius, "reflect")[radius - dy :, radius - dx :]
        Image.fromarray(shifted[: pixels.shape[0], : pixels.shape[1]]).save(directory / file_name)
    return {"case": row.case, **row.columns, **file_names, **row.box.shift(dx, dy)._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="dce-lesion")
    parser.add_argument("splits", nargs="*", default=["test", "external"])
    parser.add_argument("--shift-mm", type=float, default=SHIFT_MM, help="0 leaves the windows centered")
    options = parser.parse_args()
    for manifest_name, metric in METRICS.items():
        manifest = read_manifest(get_data_directory() / "mri/dce_crops" / manifest_name)
        for split in options.splits:
            rows = select_split(manifest, split)
            with tempfile.TemporaryDirectory() as directory:
                records = [write_shifted_row(row, options.shift_mm, Path(directory)) for row in rows]
                write_table(Path(directory, "manifest.csv"), records)
                estimate = lobule.evaluate(options.model, directory, split=split).groups["all"][metric]
            print(
                f"{manifest_name}, {split}: {metric} {estimate.mean:.3f} "
                f"({estimate.low:.3f} to {estimate.high:.3f}) "
                f"on {len(rows)} slices of {len({row.patient for row in rows})} patients",
                flush=True,
            )


if __name__ == "__main__":
    main()
