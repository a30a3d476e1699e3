"""A raw data set of nnU-Net v2."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from lobule.core.errors import InputError, wrap_read_errors
from lobule.datasets.layouts.files import UNLABELED_SPLIT, DirectoryListing, read_keyed_table
from lobule.datasets.layouts.mri import create_phase_cells
from lobule.datasets.parser import Cells
from lobule.io.masks.segments import MASK_COLUMNS, Segment
from lobule.io.mri.names import get_phase_sort_key, infer_role
from lobule.io.sources import Source
from lobule.io.tables.writer import as_cell
from lobule.io.volumes import read_layout

DESCRIPTION_FILE = "dataset.json"
CASES_FILE = "cases.csv"  # Lobule's export writes here what the format cannot store, such as patients.
SPLITS_BY_SUFFIX = {"Tr": "train", "Ts": "test"}


def read_nnunet(root: DirectoryListing) -> list[Cells]:
    """Read a data set, mapping channels and labels to columns by their names."""
    if DESCRIPTION_FILE not in root or not any(f"images{suffix}" in root for suffix in SPLITS_BY_SUFFIX):
        return []
    with wrap_read_errors(root / DESCRIPTION_FILE, "nnU-Net's description"):
        stored = json.loads((root / DESCRIPTION_FILE).read_bytes())
        if missing := {"channel_names", "labels", "file_ending"} - set(stored):
            raise InputError(f"has no '{min(missing)}'; expected the format of nnU-Net v2")
        channels = {int(number): str(name) for number, name in stored["channel_names"].items()}
        ending = str(stored["file_ending"])
        segments = _parse_labels(stored["labels"])
    names = ";".join(f"{segment.value}={segment.name}" for segment in segments)
    structures = {segment.structure for segment in segments} - {None, "ignore"} or {"lesion"}
    columns = [column for column, structure in MASK_COLUMNS.items() if structure in structures]
    case_cells = read_keyed_table(root / CASES_FILE, "case") if CASES_FILE in root else {}
    rows = []
    for suffix, split in SPLITS_BY_SUFFIX.items():
        images, labels = (
            DirectoryListing(root / f"images{suffix}"),
            DirectoryListing(root / f"labels{suffix}"),
        )
        counts: dict[str, int] = defaultdict(int)
        for match in images.match_names(rf"(.+)_\d{{4}}{re.escape(ending)}"):
            counts[match[1]] += 1
        for case, count in counts.items():
            files = {number: images / f"{case}_{number:04d}{ending}" for number in sorted(channels)}
            row = {"split": split} | case_cells.get(as_cell(case).lower(), {}) | {"case": case}
            if split == "train" or case + ending in labels:
                row |= dict.fromkeys(columns, str(labels / (case + ending))) | {"mask_labels": names}
            else:
                row["split"] = UNLABELED_SPLIT
            rows.append(row | _create_input_cells(files, channels, count))
    return rows


def _parse_labels(labels: Mapping[str, int | list[int]]) -> list[Segment]:
    """Parse `labels`, in which a name may denote a region of several values."""
    return [
        Segment(name.replace(";", ","), int(value))
        for name, values in labels.items()
        for value in (values if isinstance(values, list) else [values])
        if int(value)
    ]


def _create_input_cells(files: Mapping[int, Path], channels: Mapping[int, str], count: int) -> Cells:
    first = Source(next(iter(files.values())))
    roles = {number: infer_role(name) for number, name in channels.items()}
    # One color image counts as three channels.
    if count == 1 and "dce" not in roles.values() and not _is_volume(first):
        return {"image": str(first.path)}
    row: Cells = {role: str(files[number]) for number, role in roles.items() if role in ("t2", "dwi")}
    # Channels whose names give no other role are DCE phases.
    phases = [number for number in files if roles[number] in ("dce", "t1", None)]
    if pre_contrast := [number for number in phases if get_phase_sort_key(channels[number])[0] == 0]:
        # If a phase is named as pre-contrast, a T1 channel is a separate sequence.
        t1_channels = [number for number in phases if roles[number] == "t1"]
        row |= {"t1": str(files[t1_channels[0]])} if t1_channels else {}
        phases = [
            pre_contrast[-1],
            *(number for number in phases if number not in pre_contrast + t1_channels),
        ]
    if len(phases) == 1:
        return row | {"t1": str(files[phases[0]])}
    return row | create_phase_cells([files[number] for number in phases])


def _is_volume(source: Source) -> bool:
    try:
        return source.detect_format() in ("nifti", "itk") and read_layout(source).is_volume
    except InputError:
        return False  # A damaged case fails when it is used, and does not hide the others.
