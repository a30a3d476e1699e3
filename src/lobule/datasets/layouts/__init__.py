"""Public data sets as their publishers lay them out, read as the rows of a manifest."""

import re
from collections.abc import Callable
from pathlib import Path

from lobule.core.errors import InputError
from lobule.datasets.layouts import mri, nnunet, ultrasound
from lobule.datasets.layouts.files import DirectoryListing
from lobule.datasets.parser import Cells

# Each reader returns no rows for a directory in another layout.
LAYOUTS: dict[str, Callable[[DirectoryListing], list[Cells]]] = {
    "nnU-Net": nnunet.read_nnunet,
    "MAMA-MIA": mri.read_mama_mia,
    "BUSI": ultrasound.read_busi,
    "BUS-BRA": ultrasound.read_bus_bra,
    "BrEaST": ultrasound.read_breast_lesions_usg,
    "BUS-UCLM": ultrasound.read_bus_uclm,
}
# The publishers' own tables, which users may pass as manifests.
PUBLISHER_TABLES = rf"dataset\.json|train_test_splits\.csv|bus_data\.csv|info\.csv|{ultrasound.BREAST_TABLE}"
MAX_DEPTH = 3  # Unpacking nests a data set in directories.
# Duke's downloads are deeper: PKG - …/…Supplement-v3/Segmentation_Masks_NRRD/Breast_MRI_002. Below MAX_DEPTH,
# only directories with such names are searched.
DUKE_DIRECTORY = re.compile(r"duke|^PKG|^manifest-|Segmentation_Masks|Breast_MRI_", re.IGNORECASE)
MAX_DUKE_DEPTH = 8


def read_public_layout(path: Path) -> list[Cells]:
    """Read the data set in or below the directory `path`.

    Raises:
        InputError: There is no data set in a known layout, or more than one.
    """
    datasets: dict[str, list[Cells]] = {}
    unmatched_listings = []
    directories = [path]
    for depth in range(MAX_DUKE_DEPTH + 1):
        subdirectories = []
        for listing in map(DirectoryListing, directories):
            location = listing.path.relative_to(path)
            if matches := {name: rows for name, read in LAYOUTS.items() if (rows := read(listing))}:
                datasets |= {f"{name} in '{location}'": rows for name, rows in matches.items()}
                continue
            unmatched_listings.append(listing)
            if not mri.DUKE_PATIENT.fullmatch(listing.path.name):
                subdirectories += listing.subdirectories
        directories = [
            entry for entry in subdirectories if depth < MAX_DEPTH or DUKE_DIRECTORY.search(entry.name)
        ]
    if rows := mri.read_duke(unmatched_listings):
        datasets["Duke"] = rows
    if len(datasets) > 1:
        names = ", ".join([*datasets][:5])
        raise InputError(f"holds {len(datasets)} data sets ({names}); give one of them", path)
    if not datasets:
        raise InputError(
            f"holds no manifest.csv, and no images laid out as {', '.join(LAYOUTS)} or Duke", path
        )
    return datasets.popitem()[1]
