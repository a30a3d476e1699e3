"""Splitting by patient, with near-duplicates kept together."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from lobule.core.errors import InputError
from lobule.datasets.duplicates import find_matches, read_signatures
from lobule.datasets.layouts.files import UNLABELED_SPLIT
from lobule.datasets.manifest import ManifestRow, select_split
from lobule.io.tables.cells import parse_number_cell

FITTING_SPLITS = ("train", "val", "")  # the only splits that training may read

RowSplit = tuple[list[ManifestRow], list[ManifestRow]]  # training rows and held-out rows


def split_training_rows(
    rows: Sequence[ManifestRow], fraction: float, site: str | None, seed: int
) -> RowSplit:
    """Return the training and validation rows.

    Validation is `site` if it is given, else the split `val`, else `fraction` of each site's patients.

    Raises:
        InputError: A patient is in two splits, `site` has no rows, or no training rows remain.
    """
    rows = select_fitting_rows(rows)
    if site is not None:
        validation_patients = {row.patient for row in rows if row.site == site}
        if not validation_patients:
            raise InputError(f"no training case comes from the site '{site}'")
    else:
        validation_patients = {row.patient for row in rows if row.split == "val"}
        if not validation_patients and fraction and rows:
            validation_patients = sample_patients(group_patients(rows, seed), fraction)
    training_rows, validation_rows = _partition_rows(rows, validation_patients)
    if not training_rows:
        raise InputError(
            "no cases are left to train on: it takes at least two patients, with different images, "
            "in the split 'train'"
        )
    return training_rows, validation_rows


def split_folds(rows: Sequence[ManifestRow], fold_count: int, seed: int) -> list[RowSplit]:
    """Return the training and validation rows of each fold. Every `train` and `val` row is validated once.

    The manifest's own folds are used if it has `fold_count` of them.

    Raises:
        InputError: A patient is in two splits or folds, or `fold_count` is out of range.
    """
    rows = select_fitting_rows(rows)
    if folds := get_stated_folds(rows, fold_count):
        return [_partition_rows(rows, patients) for patients in folds]
    return assign_folds(rows, group_patients(rows, seed), fold_count)


def get_stated_folds(rows: Sequence[ManifestRow], fold_count: int) -> list[set[str]]:
    """Return the patients of each fold in the column `fold` or `fold_<fold_count>`.

    Returns:
        An empty list unless one of the columns is filled in every row, with `fold_count` different numbers.

    Raises:
        InputError: A patient is in two of these folds.
    """
    for column in ("fold", f"fold_{fold_count}"):
        numbers = [parse_number_cell(row.columns, column) for row in rows]
        distinct_numbers = sorted({number for number in numbers if number is not None})
        if None in numbers or len(distinct_numbers) != fold_count or fold_count < 2:
            continue
        patient_folds: dict[str, float | None] = {}
        for row, number in zip(rows, numbers, strict=True):
            if patient_folds.setdefault(row.patient, number) != number:
                raise InputError(f"the patient '{row.patient}' has two values of '{column}'; expected one")
        return [
            {patient for patient, fold in patient_folds.items() if fold == number}
            for number in distinct_numbers
        ]
    return []


def assign_folds(rows: Sequence[ManifestRow], groups: Sequence[set[str]], fold_count: int) -> list[RowSplit]:
    """Assign patient `groups`, sorted by site, round-robin to `fold_count` folds.

    Raises:
        InputError: `fold_count` is below 2, or above the number of groups.
    """
    if not 2 <= fold_count <= len(groups):
        raise InputError(
            f"expected from 2 folds to one for each of the {len(groups)} patients, found {fold_count}; "
            "patients who share an image count as one"
        )
    return [_partition_rows(rows, set().union(*groups[index::fold_count])) for index in range(fold_count)]


def group_patients(rows: Sequence[ManifestRow], seed: int, stratify: str | None = None) -> list[set[str]]:
    """Group the patients who share an image. Sort by site, by the column `stratify`, and then at random."""
    strata = {row.patient: (row.site, row.columns.get(stratify or "", "").casefold()) for row in rows}
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(strata)
    for match in find_matches(read_signatures(rows)):
        groups.merge(rows[match.first].patient, rows[match.second].patient)
    return sorted(
        groups.subsets(),
        key=lambda group: (strata[min(group)], hashlib.sha256(f"{seed}{min(group)}".encode()).digest()),
    )


def sample_patients(groups: Sequence[set[str]], fraction: float) -> set[str]:
    """Select `fraction` of `groups`, and at least one. Equal steps give each stratum its proportion."""
    count = max(1, round(fraction * len(groups)))
    return {patient for index in range(count) for patient in groups[int((index + 0.5) * len(groups) / count)]}


def select_fitting_rows(rows: Sequence[ManifestRow]) -> list[ManifestRow]:
    """Return the rows that training may read.

    Raises:
        InputError: A patient is in one of their splits and also in another.
    """
    for patient, splits in find_patients_in_two_splits(rows).items():
        if set(splits) & set(FITTING_SPLITS):
            names = " and ".join(f"'{name}'" for name in splits)
            raise InputError(f"the patient '{patient}' is in the splits {names}; keep each patient in one")
    fitting_splits = _get_fitting_splits(rows)
    return [row for row in rows if row.split in fitting_splits]


def select_scoring_rows(rows: Sequence[ManifestRow], split: str | None) -> list[ManifestRow]:
    """Return the rows of `split`. By default, the labeled rows that training does not read, if any."""
    if split is not None:
        return select_split(rows, split)
    labeled_rows = [row for row in rows if row.split != UNLABELED_SPLIT] or list(rows)
    fitting_splits = _get_fitting_splits(rows)
    return [row for row in labeled_rows if row.split not in fitting_splits] or labeled_rows


def find_patients_in_two_splits(rows: Sequence[ManifestRow]) -> dict[str, list[str]]:
    """Return the splits of each patient who is in more than one."""
    splits = defaultdict(set)
    for row in rows:
        if row.split != UNLABELED_SPLIT:
            splits[row.patient].add(row.split)
    return {patient: sorted(names) for patient, names in splits.items() if len(names) > 1}


def _get_fitting_splits(rows: Sequence[ManifestRow]) -> tuple[str, ...]:
    """Apply the rule for blank splits: they are training data unless another row says `train`."""
    return ("train", "val") if any(row.split == "train" for row in rows) else FITTING_SPLITS


def _partition_rows(rows: Sequence[ManifestRow], held_out_patients: set[str]) -> RowSplit:
    return (
        [row for row in rows if row.patient not in held_out_patients],
        [row for row in rows if row.patient in held_out_patients],
    )
