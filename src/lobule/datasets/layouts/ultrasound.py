"""BUSI, BUS-BRA, BrEaST and BUS-UCLM. The images on disk are the cases: tables may list more."""

from pathlib import Path

from lobule.core.errors import InputError, wrap_read_errors
from lobule.datasets.layouts.files import UNLABELED_SPLIT, DirectoryListing, read_keyed_table
from lobule.datasets.parser import Cells
from lobule.io.raster import read_raster_size
from lobule.io.tables.cells import parse_number_cell

BREAST_TABLE = r"breast-lesions.*\.xlsx"
BUS_BRA_FOLD_TABLES = {"fold": "5-fold-cv.csv", "fold_10": "10-fold-cv.csv"}
DIAGNOSES = ("benign", "malignant", "normal")


def read_busi(root: DirectoryListing) -> list[Cells]:
    """Read BUSI, which has no patient identifiers."""
    rows = []
    for listing in (root, *(DirectoryListing(root / name) for name in DIAGNOSES)):
        others = _group_files_by_case(listing, r"(.+)_mask_\d+\.png")
        for image in listing.match_names(rf"(({'|'.join(DIAGNOSES)}) \(\d+\))\.png"):
            masks = [listing / f"{image[1]}_mask.png", *others.get(image[1].lower(), ())]
            rows.append(_create_cells(listing / image[0], masks, "busi", image[2]))
    return rows


def read_bus_bra(root: DirectoryListing) -> list[Cells]:
    """Read BUS-BRA, with its published cross-validation folds."""
    images, masks = DirectoryListing(root / "Images"), DirectoryListing(root / "Masks")
    if not (matches := images.match_names(r"(bus_((\d+)-\w+))\.png")):
        return []
    table = read_keyed_table(root / "bus_data.csv", "id") if "bus_data.csv" in root else {}
    fold_tables = {
        column: read_keyed_table(root / name, "id")
        for column, name in BUS_BRA_FOLD_TABLES.items()
        if name in root
    }
    rows = []
    for image in matches:
        published = table.get(image[1].lower(), {})
        rows.append(
            _create_cells(
                images / image[0], [masks / f"mask_{image[2]}.png"], "bus-bra", published.get("pathology", "")
            )
            # The number in a file's name is its `Case` too.
            | {"patient": published.get("case") or str(int(image[3])), "device": published.get("device", "")}
            | {"birads": published.get("birads", "")}
            | {
                column: folds.get(image[1].lower(), {}).get("kfold", "")
                for column, folds in fold_tables.items()
            }
        )
    return rows


def read_breast_lesions_usg(root: DirectoryListing) -> list[Cells]:
    """Read BrEaST, with the pixel sizes of its spreadsheet."""
    if not (matches := root.match_names(r"(case\d+)\.png")):
        return []
    # The table is a separate download, so it may be in the images' directory or beside it.
    listings = (root, DirectoryListing(root.path.resolve().parent))
    tables = [
        listing / match[0] for listing in listings for match in reversed(listing.match_names(BREAST_TABLE))
    ]
    if not tables and not root.match_names(r"case\d+_tumor\.png"):
        return []
    table = read_keyed_table(tables[0], "image_filename") if tables else {}
    others = _group_files_by_case(root, r"(case\d+)_other\d+\.png")
    rows = []
    for image in matches:
        published = table.get(image[0].lower(), {})
        tumor_name = image[1] + "_tumor.png"
        masks = [root / tumor_name, *others.get(image[1].lower(), ())]
        diagnosis = published.get("classification") or ("" if tumor_name in root else "normal")
        row = _create_cells(root / image[0], masks, "breast", diagnosis) | {
            "birads": published.get("birads", "")
        }
        if published:
            with wrap_read_errors(tables[0], "BrEaST's table"):
                pixel_size_cm = parse_number_cell(published, "pixel_size")
            row["spacing_mm"] = f"{10 * pixel_size_cm:.9g}" if pixel_size_cm else ""
        rows.append(row)
    return rows


def read_bus_uclm(root: DirectoryListing) -> list[Cells]:
    """Read BUS-UCLM."""
    images, masks = DirectoryListing(root / "images"), DirectoryListing(root / "masks")
    # These directory names are common. Only the table shows that a prefix is a patient.
    if "INFO.csv" not in root or not (matches := images.match_names(r"([a-z]+)_\d+\.png")):
        return []
    table = read_keyed_table(root / "INFO.csv", "image")
    rows = []
    for image in matches:
        published = table.get(image[0].lower(), {})
        paths = (images / image[0], masks / image[0])
        rows.append(
            _create_cells(paths[0], [paths[1]], "uclm", published.get("label", ""))
            | {"patient": image[1].upper(), "split": UNLABELED_SPLIT if _has_size_mismatch(*paths) else ""}
            | {name: published.get(name, "").lower() for name in ("doppler", "marks", "combined")}
        )
    return rows


def _has_size_mismatch(image: Path, mask: Path) -> bool:
    """Return whether the sizes differ, as for the patient HESN. Resizing such a mask would be a guess."""
    try:
        return read_raster_size(image) != read_raster_size(mask)
    except InputError:
        return False  # A damaged download fails when it is used, rather than being skipped.


def _group_files_by_case(listing: DirectoryListing, pattern: str) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for match in listing.match_names(pattern):
        files.setdefault(match[1].lower(), []).append(listing / match[0])
    return files


def _create_cells(image: Path, masks: list[Path], site: str, diagnosis: str) -> Cells:
    row = {"case": image.stem, "site": site, "diagnosis": diagnosis.lower(), "image": str(image)}
    if row["diagnosis"] == "normal" and not masks[0].exists():
        return row | {"label": "0"}
    others = {f"other_mask_{number}": str(mask) for number, mask in enumerate(masks[1:], 1)}
    return row | {"mask": str(masks[0])} | others
