"""Write off-center windows of the DCE crops, for training the published methods.

Usage: python scripts/crop_windows.py CROPS OUTPUT

Every crop is centered on its tumor, so a network could learn the position. OUTPUT/outlines has shifted
windows with the weak label as their mask. OUTPUT/presence has small tissue windows with and without tumor.
"""

import sys
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from lobule.core.box import Box
from lobule.core.grid import Array
from lobule.datasets.manifest import ManifestRow, read_manifest
from lobule.datasets.samples import create_weak_label, read_phases
from lobule.io.tables.writer import write_table

MAX_SHIFT_PIXELS = 28
PRESENCE_WINDOW_PIXELS = 40
TRAINING_PAIR_COUNT = 4  # Pairs of presence windows from each `train` crop. Other crops give one.
COPIED_COLUMNS = ("patient", "site", "split", "spacing_mm")


def write_case(
    directory: Path, row: ManifestRow, case: str, planes: dict[str, Array], **cells: object
) -> dict[str, object]:
    """Write `planes` as PNG files in `directory`, and return their manifest record."""
    file_names = {name: f"{case}_{name}.png" for name in planes}
    for name, plane in planes.items():
        Image.fromarray(plane).save(directory / file_names[name])
    return {"case": case, **{name: row.columns[name] for name in COPIED_COLUMNS}, **cells, **file_names}


def shift_planes(planes: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
    """Shift the square `planes` by one random offset, with reflection padding."""
    x, y = rng.integers(2 * MAX_SHIFT_PIXELS + 1, size=2)
    return {
        name: np.pad(plane, MAX_SHIFT_PIXELS, "reflect")[y:, x:][: len(plane), : len(plane)]
        for name, plane in planes.items()
    }


def sample_presence_pairs(
    pre: Array, mask: Array, tumor_box: Box, rng: np.random.Generator
) -> list[tuple[Box, Box]]:
    """Return pairs of a tissue window without tumor and one with tumor. There may be none."""
    size = PRESENCE_WINDOW_PIXELS
    corners = rng.integers(len(mask) - size + 1, size=(200, 2)).tolist()
    boxes = [Box(x, y, x + size, y + size) for x, y in corners]
    tissue_boxes = [box for box in boxes if (pre[box.slices] > 0.15 * pre.max()).mean() > 0.6]
    positives = [box for box in tissue_boxes if np.count_nonzero(mask[box.slices]) > 0.05 * box.area]
    negatives = [box for box in tissue_boxes if not box.intersect(tumor_box).area]
    return list(zip(negatives, positives, strict=False))


def main(dataset: Path, output_directory: Path) -> None:
    outline_directory = output_directory / "outlines"
    presence_directory = output_directory / "presence"
    outline_directory.mkdir(parents=True)
    presence_directory.mkdir()
    outline_records, presence_records = [], []
    for row in read_manifest(dataset):
        if row.split == "external":  # Its boxes bound the whole tumor, not the slice's section of it.
            continue
        rng = np.random.default_rng(zlib.crc32(row.case.encode()))
        phases = read_phases(row)
        planes = {name: phase.array[0] for name, phase in zip(("pre", "early", "late"), phases, strict=True)}
        mask = create_weak_label(row, phases).array[0] * np.uint8(255)
        shifted_planes = shift_planes(planes | {"mask": mask}, rng)
        outline_records.append(write_case(outline_directory, row, row.case, shifted_planes))
        pairs = sample_presence_pairs(planes["pre"], mask, row.box, rng)
        for pair_index, pair in enumerate(pairs[: TRAINING_PAIR_COUNT if row.split == "train" else 1]):
            for label, box in enumerate(pair):
                windows = {name: plane[box.slices] for name, plane in planes.items()}
                case = f"{row.case}_{pair_index}_{label}"
                presence_records.append(write_case(presence_directory, row, case, windows, label=label))
    write_table(outline_directory / "manifest.csv", outline_records)
    write_table(presence_directory / "manifest.csv", presence_records)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
