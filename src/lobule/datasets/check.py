"""`lobule dataset check`: problems that would stop training or bias a score."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.parallel import map_ordered
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.datasets.duplicates import ImageSignature, Match, find_matches, read_signature
from lobule.datasets.layouts.files import UNLABELED_SPLIT
from lobule.datasets.manifest import ManifestRow, read_manifest
from lobule.datasets.samples import is_crop, read_label
from lobule.datasets.sparse_masks import read_sparse_mask
from lobule.datasets.splits import find_patients_in_two_splits
from lobule.io.masks.segments import MASK_COLUMNS
from lobule.io.output_directory import require_absent_files
from lobule.io.sources import Source
from lobule.io.tables.writer import write_table
from lobule.io.volumes import read_layout

ProblemKind = Literal[
    "unreadable",
    "mask_does_not_fit",
    "mask_contradicts_label",
    "no_mask",
    "patient_in_two_splits",
    "duplicate",
    "near_duplicate",
]
PROBLEMS_FILE = "problems.csv"
MIN_INSIDE_FRACTION = 0.95  # of a mask on another grid than its image


@dataclass(frozen=True)
class DatasetProblem:
    """One row of problems.csv. It is `serious` if it would bias a result or stop a run."""

    kind: ProblemKind
    case: str
    detail: str
    other_case: str = ""
    similarity: float | None = None
    serious: bool = True


@dataclass(frozen=True)
class DatasetCheck:
    """The result of `check_dataset`.

    Attributes:
        cases: The number of cases.
        patients: The number of patients.
        splits: The number of cases in each split, which reveals a misspelled name.
        problems: The serious problems first.
    """

    cases: int
    patients: int
    splits: dict[str, int]
    problems: list[DatasetProblem]


def check_dataset(
    dataset: str | Path,
    output: str | Path | None = None,
    *,
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> DatasetCheck:
    """Open every image and mask, and find duplicates, patients in two splits and masks that do not fit.

    Args:
        dataset: A manifest, its directory, or a public data set's directory.
        output: A directory for problems.csv.
        overwrite: Replace an existing problems.csv.
        on_progress: Called with the fraction done and a short text.

    Returns:
        The size of the data set, and its problems.

    Raises:
        InputError: The manifest is invalid.
        OutputError: problems.csv exists and `overwrite` is false.
    """
    if output is not None and not overwrite:
        require_absent_files(Path(output), [PROBLEMS_FILE], "the result of a check")
    rows = read_manifest(dataset)
    signatures = []
    problems = list(_check_patient_splits(rows))
    for signature, row_problems in map_ordered(_check_files, rows):
        signatures.append(signature)
        problems += row_problems
        on_progress(0.7 * len(signatures) / len(rows), f"{len(signatures)} of {len(rows)} read")
    on_progress(0.7, "comparing")
    for match in find_matches(signatures):
        problems.append(_describe_duplicate(rows[match.first], rows[match.second], match))
    if any(set(row.paths) & set(MASK_COLUMNS) for row in rows):
        problems += [
            DatasetProblem("no_mask", row.case, "has no mask, and 'label' is not 0", serious=False)
            for row in rows
            if not (row.is_labeled or row.box or "breast_mask" in row.paths or row.split == UNLABELED_SPLIT)
        ]
    problems.sort(key=lambda problem: (not problem.serious, problem.kind))
    if output is not None:
        Path(output).mkdir(parents=True, exist_ok=True)
        columns = [field.name for field in fields(DatasetProblem)]
        write_table(Path(output, PROBLEMS_FILE), list(map(asdict, problems)), columns)
    split_sizes = dict(Counter(row.split for row in rows if row.split))
    return DatasetCheck(len(rows), len({row.patient for row in rows}), split_sizes, problems)


def _check_patient_splits(rows: Sequence[ManifestRow]) -> Iterator[DatasetProblem]:
    first_cases = {(row.patient, row.split): row.case for row in reversed(rows)}
    for patient, splits in find_patients_in_two_splits(rows).items():
        detail = f"the patient '{patient}' is in " + " and ".join(f"'{split}'" for split in splits)
        case, other_case = (first_cases[patient, split] for split in splits[:2])
        yield DatasetProblem("patient_in_two_splits", case, detail, other_case)


def _describe_duplicate(first: ManifestRow, second: ManifestRow, match: Match) -> DatasetProblem:
    if first.split != second.split:
        detail = f"in the splits '{first.split}' and '{second.split}'"
    else:
        detail = "of one patient" if first.patient == second.patient else "listed as two patients"
    is_serious = (first.split, first.patient) != (second.split, second.patient)
    kind: ProblemKind = "duplicate" if match.identical else "near_duplicate"
    return DatasetProblem(kind, first.case, detail, second.case, round(match.similarity, 3), is_serious)


def _check_files(row: ManifestRow) -> tuple[ImageSignature | None, list[DatasetProblem]]:
    problems = [
        DatasetProblem("unreadable", row.case, f"{column}: no file {path}")
        for column, path in row.paths.items()
        if not path.exists()
    ]
    mask_columns = [] if problems else [column for column in MASK_COLUMNS if column in row.paths]
    try:
        signature = read_signature(row)
    except InputError as error:
        return None, problems or [DatasetProblem("unreadable", row.case, error.cause)]
    for column in mask_columns:
        try:
            if _has_foreground(row, column, signature.grid) and column == "mask" and row.normal:
                detail = "'label' is 0, but it has a lesion"
                problems.append(DatasetProblem("mask_contradicts_label", row.case, detail))
        except InputError as error:
            problems.append(DatasetProblem("mask_does_not_fit", row.case, f"{column}: {error.cause}"))
    if row.box and row.box.intersect(row.box.from_shape(signature.grid.shape[-2:])).area == 0:
        problems.append(DatasetProblem("mask_does_not_fit", row.case, "its box lies outside the image"))
    return signature, problems


def _has_foreground(row: ManifestRow, column: str, grid: Grid) -> bool:
    """Return whether the mask in `column` is not empty. Raise InputError if it does not fit `grid`."""
    if grid.ndim == 2:
        return bool(row.read_mask(grid, column).any())
    source = Source(row.paths[column])
    if is_crop(row) or source.detect_format() == "dicom":
        return bool(read_label(row, column, grid).array.any())
    if column == "mask" and (sparse_mask := read_sparse_mask(source.path, grid)):
        return bool(sparse_mask.tumor.any())
    mask = read_label(row, column, grid)
    if not (mask_grid := read_layout(source).grid).matches(grid):
        # Resampling silently drops what lies outside.
        positions = mask_grid.to_patient(np.argwhere(row.read_mask(mask_grid, column))[:, ::-1])
        indices = grid.to_index(positions)
        is_inside = ((indices > -1) & (indices < grid.shape[::-1])).all(axis=1)
        if is_inside.size and is_inside.mean() < MIN_INSIDE_FRACTION:
            raise InputError(
                f"{1 - is_inside.mean():.0%} of the mask lies outside its image in patient space"
            )
    return bool(mask.array.any())
