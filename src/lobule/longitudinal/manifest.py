"""A manifest of visits: one row for each patient and visit."""

import re
from functools import partial
from pathlib import Path
from typing import get_args

from lobule.analysis.user_masks import UserMasks
from lobule.cohort.edits import CorrectionRequest
from lobule.core.errors import InputError
from lobule.core.mri import MriReadOptions, MriStudy
from lobule.core.provenance import MaskKind
from lobule.datasets.parser import parse_manifest
from lobule.io.discovery import complete_study, read_mri
from lobule.io.mri.files import create_study_from_channels
from lobule.io.tables.cells import parse_number_cell, parse_path_cell
from lobule.longitudinal.visits import Visit, parse_side

BOX_COLUMNS = ("x0", "y0", "z0", "x1", "y1", "z1")
PHASE_COLUMNS = ("pre", "early", "late")
PATH_COLUMNS = ("study", "image", *PHASE_COLUMNS, *get_args(MaskKind))
KNOWN_COLUMNS = {"patient", "visit", "side", *BOX_COLUMNS, *PATH_COLUMNS}


def read_visits(path: Path, options: MriReadOptions) -> dict[str, list[Visit]]:
    """Return the visits of each patient in the manifest at `path`, the baseline first.

    Raises:
        InputError: The manifest is invalid.
    """
    patients: dict[str, list[Visit]] = {}

    def parse_row(cells: dict[str, str], directory: Path) -> tuple[str, Visit]:
        return cells["patient"], _parse_visit(cells, directory, options)

    for patient, visit in parse_manifest(path, KNOWN_COLUMNS, PATH_COLUMNS, parse_row, ("patient", "visit")):
        patients.setdefault(patient, []).append(visit)
    return {patient: _sort_visits(visits) for patient, visits in patients.items()}


def _parse_visit(cells: dict[str, str], directory: Path, options: MriReadOptions) -> Visit:
    paths = {
        column: parse_path_cell(cells, column, directory) for column in PATH_COLUMNS if cells.get(column)
    }
    study_path = paths.get("study") or paths.get("image")
    phase_paths = {column: paths[column] for column in PHASE_COLUMNS if column in paths}
    if bool(study_path) == bool(phase_paths):
        raise InputError("expected either 'study', or 'pre', 'early' and 'late'")
    voi = [corner for column in BOX_COLUMNS if (corner := parse_number_cell(cells, column)) is not None]
    if len(voi) not in (0, len(BOX_COLUMNS)):
        raise InputError(f"a box needs all of {', '.join(BOX_COLUMNS)}")

    def read_phases() -> MriStudy:
        return complete_study(create_study_from_channels(cells["patient"], phase_paths), options)

    masks = UserMasks.from_paths(*map(paths.get, get_args(MaskKind)))
    return Visit(
        cells["visit"],
        partial(read_mri, study_path, options) if study_path else read_phases,
        voi or None,
        parse_side(cells.get("side", "")),
        CorrectionRequest(mask_paths=masks.files),
    )


def _sort_visits(visits: list[Visit]) -> list[Visit]:
    """Sort `visits` whose names are ISO dates or differ only in one number. Keep any other order."""
    patterns = {re.sub(r"\d+", "#", re.sub(r"^\d{4}-\d\d-\d\d$", "date", visit.name)) for visit in visits}
    if len(patterns) > 1 or not re.fullmatch(r"date|[^#-]*#[^#]*", patterns.pop()):
        return visits
    return sorted(visits, key=lambda visit: [int(number) for number in re.findall(r"\d+", visit.name)])
