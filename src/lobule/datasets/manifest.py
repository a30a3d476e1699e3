"""The manifest of a data set: a table with one row for each case."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lobule.core.box import Box
from lobule.core.errors import InputError, format_suggestion
from lobule.core.grid import Array, Grid
from lobule.core.ultrasound import UltrasoundStudy
from lobule.datasets.layouts import PUBLISHER_TABLES, read_public_layout
from lobule.datasets.parser import OTHER_MASK, SPLIT_ALIASES, Cells, parse_manifest, parse_records
from lobule.io.masks.reader import read_mask
from lobule.io.masks.segments import MASK_COLUMNS, Segment
from lobule.io.read import read_ultrasound
from lobule.io.sources import SUFFIXES
from lobule.io.tables.cells import parse_number_cell, parse_path_cell
from lobule.processing.prompts import find_reference_lesions, simulate_box_prompt

MANIFEST_FILE = "manifest.csv"
CHANNELS = ("image", "pre", "early", "late", "t1", "t2", "dwi")
PATH_COLUMNS = (*CHANNELS, *MASK_COLUMNS)
BOX_COLUMNS = ("x0", "y0", "x1", "y1")
KNOWN_COLUMNS = {
    *("case", "patient", "site", "split", "fold", "label", "side", "area_mm2", "spacing_mm", "mask_labels"),
    *PATH_COLUMNS,
    *BOX_COLUMNS,
}
NORMAL_LABELS = ("0", "0.0", "0,0", "false", "normal")


@dataclass(frozen=True)
class ManifestRow:
    """One case of a data set.

    Attributes:
        case: Its unique name.
        patient: The case's name if the manifest gives no patient.
        site: May be empty.
        split: In lower case; may be empty.
        paths: Its files, by column.
        spacing_mm: The pixel size of formats that store none.
        box: A weak label: the lesion's box in pixels.
        area_mm2: A weak label: the lesion's area.
        normal: `label` states that there is no lesion, so no mask file is needed.
        columns: The cells other than `case` and the paths, as written.
        segments: The names of the values in its mask files.
    """

    case: str
    patient: str
    site: str
    split: str
    paths: dict[str, Path]
    spacing_mm: float | None
    box: Box | None
    area_mm2: float | None
    normal: bool
    columns: dict[str, str]
    segments: tuple[Segment, ...] = ()

    @property
    def is_labeled(self) -> bool:
        """Whether the lesion mask is known."""
        return "mask" in self.paths or self.normal

    def read(self) -> UltrasoundStudy:
        """Read `image` as an ultrasound image or cine loop, or raise InputError."""
        if "image" not in self.paths:
            raise InputError("the manifest gives no 'image'", f"case {self.case}")
        return read_ultrasound(self.paths["image"]).with_spacing(self.spacing_mm)

    def read_still(self) -> UltrasoundStudy:
        """Read `image` as a single ultrasound frame, or raise InputError."""
        study = self.read()
        if study.frame_count > 1:
            raise InputError(
                f"holds {study.frame_count} frames, but a mask belongs to one; list single images",
                self.paths["image"],
            )
        return study

    def read_mask(self, grid: Grid, column: str = "mask") -> Array:
        """Return the union of the files of `column` on `grid`. It is empty if there are none."""
        mask = np.zeros(grid.shape, bool)
        for name, path in self.paths.items():
            if name == column or (column == "mask" and OTHER_MASK.fullmatch(name)):
                mask |= read_mask(path, grid, MASK_COLUMNS.get(column), self.segments)
        return mask

    def create_box_prompts(self, grid: Grid, seed: int) -> list[Box]:
        """Return a jittered box around each reference lesion or, without a mask, the row's box.

        Raises:
            InputError: The row has neither, and is not normal.
        """
        if "mask" not in self.paths:
            if self.box is None and not self.normal:
                raise InputError("a prompt needs a 'mask', or x0, y0, x1 and y1", f"case {self.case}")
            return [self.box] if self.box else []
        # The case's name is part of the seed, so that its box does not depend on which other rows are run.
        rng = np.random.default_rng([seed, zlib.crc32(self.case.encode())])
        return [
            simulate_box_prompt(lesion, Box.from_shape(grid.shape), rng)
            for lesion in find_reference_lesions(self.read_mask(grid))
        ]


def read_manifest(path: str | Path) -> list[ManifestRow]:
    """Read a data set's rows.

    Args:
        path: A table, a directory that holds manifest.csv, or the directory of a public data set.

    Raises:
        InputError: `path` is none of these, or a row is invalid.
    """
    path = Path(path)
    if not path.exists():
        raise InputError("no such file or directory", path)
    if (path / MANIFEST_FILE).exists():
        path /= MANIFEST_FILE
    elif path.is_dir() or re.fullmatch(PUBLISHER_TABLES, path.name, re.IGNORECASE):
        rows = read_public_layout(path if path.is_dir() else path.parent)
        records = [(cells["case"], cells) for cells in rows]
        return parse_records(path, records, lambda cells: _parse_row(cells, Path()))
    elif path.suffix.lower() == ".zip":
        raise InputError("unpack it, and give the directory", path)
    return parse_manifest(path, KNOWN_COLUMNS, PATH_COLUMNS, _parse_row)


def select_split(rows: Sequence[ManifestRow], split: str | None) -> list[ManifestRow]:
    """Return the rows of `split`, or all rows for None or "all". Raise InputError if there are none."""
    if split is None or split.lower() == "all":
        return list(rows)
    name = _normalize_split_name(split)
    selected = [row for row in rows if row.split == name]
    if not selected:
        names = {row.split for row in rows if row.split} | {"all"}
        raise InputError(f"the manifest has no split '{split}'; {format_suggestion(split, names)}")
    return selected


def require_labels(rows: Sequence[ManifestRow]) -> None:
    """Raise InputError for rows without a mask or label 0: an empty cell may mean "not yet segmented"."""
    missing = [row.case for row in rows if not row.is_labeled]
    if missing:
        raise InputError(
            f"{len(missing)} of {len(rows)} cases have no mask, the first being '{missing[0]}'; "
            "fill in 'mask', or set 'label' to 0 where there is no lesion"
        )


def _normalize_split_name(text: str) -> str:
    name = unicodedata.normalize("NFKC", text).lower().rstrip(".")
    return SPLIT_ALIASES.get(name, name)


def _parse_row(cells: Cells, directory: Path) -> ManifestRow:
    spacing_mm = parse_number_cell(cells, "spacing_mm")
    if spacing_mm is not None and spacing_mm <= 0:
        raise InputError(f"spacing_mm is {cells['spacing_mm']}; give a size above 0, or leave it empty")
    corners = [corner for name in BOX_COLUMNS if (corner := parse_number_cell(cells, name)) is not None]
    if len(corners) not in (0, 4):
        raise InputError("a box needs all of x0, y0, x1 and y1")
    for name in ("area_mm2", *BOX_COLUMNS):
        # The comma may separate thousands or decimals. No image is 10,000 pixels wide.
        ambiguous_pattern = r"[1-9],\d{3}" if name in BOX_COLUMNS else r"[1-9]\d{0,2},\d{3}"
        if re.fullmatch(ambiguous_pattern, text := cells.get(name, "")):
            raise InputError(f"{name} is '{text}'; write {text.replace(',', '')} or {text.replace(',', '.')}")
    other_masks = [name for name in cells if OTHER_MASK.fullmatch(name)]
    if not cells.get("mask") and any(cells[name] for name in other_masks):
        raise InputError("an 'other_mask' adds to 'mask', which is empty")
    # The references of registered tasks. Other columns that end in `_mask`, such as `has_mask`, stay text.
    task_masks = [
        name
        for name, cell in cells.items()
        if name.endswith("_mask") and cell.lower().endswith(tuple(SUFFIXES))
    ]
    path_columns = (*PATH_COLUMNS, *other_masks, *task_masks)
    return ManifestRow(
        case=cells["case"],
        patient=cells.get("patient") or cells["case"],
        site=cells.get("site", ""),
        split=_normalize_split_name(cells.get("split", "")),
        paths={name: parse_path_cell(cells, name, directory) for name in path_columns if cells.get(name)},
        spacing_mm=spacing_mm,
        box=Box.from_corners(*corners) if corners else None,
        area_mm2=parse_number_cell(cells, "area_mm2"),
        normal=cells.get("label", "").lower() in NORMAL_LABELS,
        columns={name: cell for name, cell in cells.items() if name != "case" and name not in path_columns},
        segments=_parse_mask_labels(cells.get("mask_labels", "")),
    )


def _parse_mask_labels(cell: str) -> tuple[Segment, ...]:
    matches = [re.fullmatch(r"\s*(\d+)\s*=\s*(.+?)\s*", entry) for entry in cell.split(";") if entry.strip()]
    if not all(matches):
        raise InputError(f"mask_labels is '{cell}'; expected the like of 1=breast;2=fgt")
    return tuple(Segment(match[2], int(match[1])) for match in matches if match and int(match[1]))
