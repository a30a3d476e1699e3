"""`lobule dataset split`: writing a manifest with patient-wise splits and folds."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lobule.core.errors import InputError, format_suggestion
from lobule.datasets.layouts.files import UNLABELED_SPLIT
from lobule.datasets.manifest import MANIFEST_FILE, ManifestRow, read_manifest
from lobule.datasets.splits import (
    FITTING_SPLITS,
    assign_folds,
    get_stated_folds,
    group_patients,
    sample_patients,
)
from lobule.io.output_directory import require_absent_files
from lobule.io.tables.writer import write_table

DEFAULT_TEST_FRACTION = 0.2
DEFAULT_STRATIFY_COLUMN = "diagnosis"


@dataclass(frozen=True)
class DatasetSplit:
    """The result of `split_dataset`.

    Attributes:
        manifest: The file that was written.
        case_counts: The number of cases in each split.
        patient_counts: The number of patients in each split.
        has_stated_folds: The data set's own folds were used, such as those that BUS-BRA publishes.
    """

    manifest: Path
    case_counts: dict[str, int]
    patient_counts: dict[str, int]
    has_stated_folds: bool


def split_dataset(
    dataset: str | Path,
    output: str | Path,
    *,
    test: float | None = None,
    val: float = 0.0,
    folds: int | None = None,
    stratify: str | None = None,
    seed: int = 0,
    resplit: bool = False,
    overwrite: bool = False,
) -> DatasetSplit:
    """Write a manifest in which each patient, with all copies of their images, is in one split and fold.

    Args:
        dataset: A manifest, its directory, or a public data set's directory.
        output: The CSV file to write, or a directory for manifest.csv.
        test: The fraction of patients to move to `test`. Default: 0.2, or 0 with `folds` or if the data set
            has a test split.
        val: The fraction of patients to move to `val`.
        folds: The number of cross-validation folds among `train` and `val`, for the column `fold`.
        stratify: A column to balance, in addition to `site`. Default: `diagnosis`, if present.
        seed: The seed of the assignment.
        resplit: Discard the data set's own splits and folds. By default only `train` and blank rows move.
        overwrite: Replace an existing file.

    Returns:
        The file and the size of each split.

    Raises:
        InputError: An argument is out of range, there are too few patients, or a patient is in two splits.
        OutputError: The file exists and `overwrite` is false.
    """
    path = Path(output) if Path(output).suffix.lower() == ".csv" else Path(output, MANIFEST_FILE)
    if not overwrite:
        require_absent_files(path.parent, [path.name], "a manifest")
    rows = read_manifest(dataset)
    if resplit:
        rows = [_clear_split(row) for row in rows]
    if test is None:
        test = 0.0 if folds or any(row.split == "test" for row in rows) else DEFAULT_TEST_FRACTION
    if not (test >= 0 and val >= 0 and test + val < 1):
        raise InputError(f"test is {test} and val is {val}; expected fractions from 0 with a sum below 1")
    if stratify is not None and stratify not in rows[0].columns:
        suggestion = format_suggestion(stratify, rows[0].columns)
        raise InputError(f"stratify is '{stratify}', which is not a column; {suggestion}")
    labeled_rows = [row for row in rows if row.split != UNLABELED_SPLIT]
    groups = group_patients(labeled_rows, seed, stratify or DEFAULT_STRATIFY_COLUMN)
    splits = _inherit_splits(labeled_rows, groups)
    # If `test` is the size of one of the data set's own folds, the first of them is the test split.
    test_folds = []
    if test and set(splits.values()) == {"train"} and abs(1 / test - round(1 / test)) < 1e-6:
        test_folds = get_stated_folds(labeled_rows, round(1 / test))
    for name, fraction in (("test", test), ("val", val)):
        candidates = [group for group in groups if {splits[patient] for patient in group} == {"train"}]
        if name == "test" and test_folds:
            splits |= dict.fromkeys(test_folds[0], name)
        elif fraction and candidates:
            patients = sample_patients(candidates, min(1, fraction * len(groups) / len(candidates)))
            splits |= dict.fromkeys(patients, name)
    if "train" not in splits.values():
        raise InputError(
            f"none of the {len(groups)} patients is left in 'train'; patients who share an image count as one"
        )
    rows = [row if row.split == UNLABELED_SPLIT else replace(row, split=splits[row.patient]) for row in rows]
    has_stated_folds = bool(test_folds)
    if folds is not None:
        rows, has_stated_folds = _add_folds(rows, groups, folds)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_table(path, [_format_row(row, path.parent) for row in rows], ("case", "patient", "split"))
    case_counts = dict(Counter(row.split for row in rows))
    patient_counts = {name: len({row.patient for row in rows if row.split == name}) for name in case_counts}
    return DatasetSplit(path, case_counts, patient_counts, has_stated_folds)


def _clear_split(row: ManifestRow) -> ManifestRow:
    columns = {name: cell for name, cell in row.columns.items() if name.rstrip("_0123456789") != "fold"}
    return replace(row, split=row.split if row.split == UNLABELED_SPLIT else "", columns=columns)


def _inherit_splits(rows: Sequence[ManifestRow], groups: Sequence[set[str]]) -> dict[str, str]:
    """Return each patient's split: the one that a row of their group states, or else `train`."""
    stated_splits: dict[str, set[str]] = {}
    for row in rows:
        stated_splits.setdefault(row.patient, set()).add(row.split)
    splits: dict[str, str] = {}
    for group in groups:
        names = sorted({name for patient in group for name in stated_splits[patient] if name})
        if len(names) > 1:
            raise InputError(
                f"the patient '{min(group)}', or a copy of their image, is in the splits '{names[0]}' and "
                f"'{names[1]}'; see `lobule dataset check`, or use --resplit (resplit=True)"
            )
        splits |= dict.fromkeys(group, names[0] if names else "train")
    return splits


def _add_folds(
    rows: Sequence[ManifestRow], groups: Sequence[set[str]], fold_count: int
) -> tuple[list[ManifestRow], bool]:
    """Fill the column `fold`. Also return whether the folds are the data set's own."""
    fitting_rows = [row for row in rows if row.split in FITTING_SPLITS]
    folds = get_stated_folds(fitting_rows, fold_count)
    is_stated = bool(folds)
    if not is_stated:
        patients = {row.patient for row in fitting_rows}
        splits = assign_folds(fitting_rows, [group for group in groups if group & patients], fold_count)
        folds = [{row.patient for row in held_out_rows} for _, held_out_rows in splits]
    numbers = {patient: str(number) for number, fold in enumerate(folds, 1) for patient in fold}
    numbered_rows = [
        replace(row, columns=row.columns | {"fold": numbers.get(row.patient, "")}) for row in rows
    ]
    return numbered_rows, is_stated


def _format_row(row: ManifestRow, directory: Path) -> dict[str, str]:
    paths = {column: _format_path(path, directory) for column, path in row.paths.items()}
    return row.columns | paths | {"case": row.case, "patient": row.patient, "split": row.split}


def _format_path(path: Path, directory: Path) -> str:
    try:
        text = Path(os.path.relpath(path.parent.resolve() / path.name, directory.resolve())).as_posix()
    except ValueError:  # another Windows drive
        return str(path.resolve())
    # Otherwise the escape for spreadsheet formulas would change a path that starts with "-" or "=".
    return text if text[0].isalnum() or text[0] == "." else f"./{text}"
