"""Write the manifests on which the published methods are trained and scored.

    python scripts/build_method_manifests.py DATA_DIRECTORY OUTPUT_DIRECTORY

DATA_DIRECTORY is the directory that LOBULE_DATA names. Run `scripts/crop_windows.py` first, with
OUTPUT_DIRECTORY/windows as its output.

    anatomy.csv        Whole volumes with breast and FGT masks, model-labelled by Duke's networks.
    dce_studies.csv    The DCE studies among them, with all phases.
    dce_labelled.csv   The same with tumour masks, which this command then writes (model-labelled):
                       lobule predict dce-lesion dce_studies.csv -o tumour_masks
    expert_slices.csv  The expert-outlined slices. A quarter of their `train` patients become `val`.
    tumour_slices.csv  Those, and shifted windows of the remaining `train` patients with box-and-area labels.
    tumours.csv        tumour_slices.csv and dce_labelled.csv.
    two_stage.csv      tumours.csv, and the other volumes of anatomy.csv.
"""

import argparse
import tarfile
from pathlib import Path

import nibabel
import numpy as np

from lobule.datasets.manifest import ManifestRow, read_manifest
from lobule.io.tables.writer import write_table

# Duke's masks of siemens_04, siemens_06 and siemens_08 have gross errors, and siemens_09 has none.
VOLUMES = [f"siemens_{number:02}" for number in (1, 2, 3, 5, 7, 10)]
DCE_STUDIES = [*(f"zhang_{number}" for number in range(1, 6)), "duke_002"]
# Other cases are `train`.
SPLITS = dict.fromkeys(("siemens_05", "zhang_5"), "val") | dict.fromkeys(
    ("siemens_07", "siemens_10", "duke_002"), "test"
)
EXPERT_SAMPLING_WEIGHT = 12  # Gives the expert-outlined slices nearly half of the sampled slices.
VALIDATION_INTERVAL = 4  # Every fourth `train` patient with an expert's outline is `val`.
FGT_LABEL = 2  # Duke's labels are 1 for fat, 2 for FGT and 3 for vessels.

Records = list[dict[str, object]]


def write_anatomy_masks(case: str, mri_directory: Path, output_directory: Path) -> dict[str, object]:
    """Split one of Duke's label maps into two masks, and return the case's common manifest cells."""
    source = nibabel.load(mri_directory / "duke_model_masks" / f"{case}.nii.gz")
    labels = np.asarray(source.dataobj)
    cells = {
        "case": case,
        "patient": case,
        "site": case.partition("_")[0],
        "split": SPLITS.get(case, "train"),
    }
    for column, mask in (("breast_mask", labels > 0), ("fgt_mask", labels == FGT_LABEL)):
        cells[column] = f"masks/{case}_{column}.nii.gz"
        nibabel.save(
            nibabel.Nifti1Image(mask.astype(np.uint8), source.affine), output_directory / cells[column]
        )
    return cells


def extract_phases(case: str, mri_directory: Path, output_directory: Path) -> dict[str, str]:
    """Extract a DCE study unless that is done, and return its phases' manifest cells."""
    if not (output_directory / "studies" / case).exists():
        with tarfile.open(mri_directory / "dce_studies" / f"{case}.tar.bz2") as archive:
            archive.extractall(output_directory / "studies", filter="data")
    return {name: f"studies/{case}/dce_{index}.nii" for index, name in enumerate(("pre", "early", "late"))}


def build_volume_records(mri_directory: Path, output_directory: Path) -> dict[str, Records]:
    """Write the volumes' masks and phases, and return the records of their manifests, by name."""
    (output_directory / "masks").mkdir(parents=True, exist_ok=True)
    anatomy_rows, dce_rows = [], []
    for case in VOLUMES:
        cells = write_anatomy_masks(case, mri_directory, output_directory)
        anatomy_rows.append(cells | {"pre": mri_directory / "volumes" / f"{case}.nii.gz"})
    for case in DCE_STUDIES:
        cells = write_anatomy_masks(case, mri_directory, output_directory)
        phases = extract_phases(case, mri_directory, output_directory)
        anatomy_rows.append(cells | {"pre": phases["pre"]})
        dce_rows.append(cells | phases)
    labelled_rows = [cells | {"mask": f"tumour_masks/{cells['case']}.nii.gz"} for cells in dce_rows]
    return {"anatomy": anatomy_rows, "dce_studies": dce_rows, "dce_labelled": labelled_rows}


def build_slice_records(mri_directory: Path, output_directory: Path) -> dict[str, Records]:
    """Return the records of the slices' manifests, by name. Only expert outlines are validated on."""
    expert_rows = read_manifest(mri_directory / "dce_crops" / "expert.csv")
    expert_cases = {row.case for row in expert_rows}
    training_patients = sorted({row.patient for row in expert_rows if row.split == "train"})
    validation_patients = set(training_patients[::VALIDATION_INTERVAL])
    weak_rows = [
        row
        for row in read_manifest(output_directory / "windows" / "outlines")
        if row.split == "train" and row.case not in expert_cases and row.patient not in validation_patients
    ]

    def format_row(row: ManifestRow) -> dict[str, object]:
        split = "val" if row.patient in validation_patients else row.split
        cells = {"case": row.case, "patient": row.patient, "site": row.site, "split": split}
        return cells | {"spacing_mm": row.spacing_mm} | {name: row.paths[name] for name in sorted(row.paths)}

    return {
        "expert_slices": [format_row(row) for row in expert_rows],
        "tumour_slices": [
            *(format_row(row) | {"sampling_weight": EXPERT_SAMPLING_WEIGHT} for row in expert_rows),
            *(format_row(row) for row in weak_rows),
        ],
    }


def write_manifests(mri_directory: Path, output_directory: Path) -> None:
    manifests = build_volume_records(mri_directory, output_directory)
    manifests |= build_slice_records(mri_directory, output_directory)
    manifests["tumours"] = manifests["tumour_slices"] + manifests["dce_labelled"]
    volume_records = [record for record in manifests["anatomy"] if record["case"] in VOLUMES]
    manifests["two_stage"] = manifests["tumours"] + volume_records
    for name, records in manifests.items():
        write_table(output_directory / f"{name}.csv", records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    write_manifests(arguments.data_directory.resolve() / "mri", arguments.output_directory.resolve())
