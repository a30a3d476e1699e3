"""MAMA-MIA and Duke. Both name a Duke patient DUKE_001, so that joined manifests treat her as one patient."""

import re
from collections.abc import Sequence
from pathlib import Path

from lobule.datasets.layouts.files import UNLABELED_SPLIT, DirectoryListing
from lobule.datasets.parser import Cells
from lobule.io.tables.reader import read_table

NIFTI = r"\.nii(?:\.gz)?"
DUKE_PATIENT = re.compile(r"Breast_MRI_(\d+)", re.IGNORECASE)
DUKE_MASKS = {"breast": "breast_mask", "dense_and_vessels": "fgt_mask"}


def create_phase_cells(phases: Sequence[Path]) -> Cells:
    """Return the cells `pre`, `early` and `late`: the first, second and last of `phases`."""
    selected = [*phases[:2], *phases[2:][-1:]]
    return {column: str(path) for column, path in zip(("pre", "early", "late"), selected, strict=False)}


def read_mama_mia(root: DirectoryListing) -> list[Cells]:
    """Read MAMA-MIA, with its published split."""
    phases = {}
    for path in DirectoryListing(root / "images").subdirectories:
        listing = DirectoryListing(path)
        if matches := listing.match_names(rf"{re.escape(path.name)}_(\d{{4}})({NIFTI})"):
            numbered = {int(match[1]): listing / match[0] for match in matches}
            # A missing file keeps its path, so that the next phase does not replace it.
            expected = {number: listing / f"{path.name}_{number:04d}{matches[0][2]}" for number in (0, 1)}
            phases[path.name] = [file for _, file in sorted((expected | numbered).items())]
    if not phases:
        return []
    experts = DirectoryListing(DirectoryListing(root / "segmentations") / "expert")
    masks = {match[1].upper(): experts / match[0] for match in experts.match_names(f"(.+){NIFTI}")}
    table = (
        read_table(root / "train_test_splits.csv", "train_split") if "train_test_splits.csv" in root else []
    )
    splits = {
        cell.upper(): name.lower().removesuffix("_split")
        for _, row in table
        for name, cell in row.items()
        if name.lower().endswith("_split")
    }
    rows = []
    for case, files in phases.items():
        patient = case.upper()
        row = {
            "case": case,
            "patient": patient,
            "site": patient.split("_")[0].lower(),
            "split": UNLABELED_SPLIT,
        }
        if patient in masks:
            row |= {"split": splits.get(patient, ""), "mask": str(masks[patient])}
        rows.append(row | create_phase_cells(files))
    return rows


def read_duke(listings: Sequence[DirectoryListing]) -> list[Cells]:
    """Read Duke. Images and masks are separate downloads, so each may be in any of `listings`."""
    studies = {}
    masks = {}
    for listing in listings:
        if (patient := DUKE_PATIENT.fullmatch(listing.path.name)) and listing.subdirectories:
            # The study's directory is used, because masks beside it would be read as a second study.
            studies[patient[0], patient[1]] = (
                listing.subdirectories[0] if len(listing.subdirectories) == 1 else listing.path
            )
        for mask in listing.match_names(rf"Segmentation_\D*(\d+)_({'|'.join(DUKE_MASKS)})\.seg\.nrrd"):
            masks[mask[1], DUKE_MASKS[mask[2].lower()]] = str(listing / mask[0])
    rows = []
    for (case, number), study in sorted(studies.items()):
        mask_cells = {
            column: masks[number, column] for column in DUKE_MASKS.values() if (number, column) in masks
        }
        split = "" if "breast_mask" in mask_cells else UNLABELED_SPLIT
        rows.append(
            {"case": case, "patient": f"DUKE_{number}", "site": "duke", "split": split, "image": str(study)}
            | mask_cells
        )
    return rows
