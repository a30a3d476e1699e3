"""Write the manifests that train the bundled MRI models, and the model-labelled masks that they list.

    python scripts/prepare_mri_training.py DATA SIMULATION OUTPUT [--teacher MODEL]

DATA is the public data directory, and SIMULATION the output of `lobule simulate`. OUTPUT receives
breast.csv and lesion.csv. With `--teacher`, that model refines the box-and-area labels of the crops.
"""

import argparse
import tarfile
import zlib
from pathlib import Path

import cv2
import nibabel
import numpy as np
from nibabel.processing import resample_from_to
from scipy import ndimage

import lobule
from lobule.core.image import Image
from lobule.datasets.manifest import ManifestRow, read_manifest, select_split
from lobule.datasets.samples import create_weak_label, read_phases
from lobule.io.tables.writer import write_table
from lobule.metrics.overlap import compute_overlap
from lobule.processing.preprocess.volume import normalize_intensities
from lobule.processing.resampling import resample_image
from lobule.simulation.cohort import simulate_cohort
from lobule.tasks.model import Model

DCE_STUDIES = [f"zhang_{number}" for number in range(1, 6)]
# 07 and 10 are test cases, and 09 has no mask.
T1_VOLUMES = [f"siemens_0{number}" for number in (1, 2, 3, 4, 5, 6, 8)]
RIGHT_BREAST_ONLY = "siemens_08"  # Its mask lacks part of the left breast.
IMPLANT_SEEDS = range(1100, 1120)
VALIDATION_MODULUS = 5  # One crop patient in this many is for validation.
PHASES = ("pre", "early", "late")
DUKE_FGT_LABEL = 2
MIN_REFINED_DICE = 0.5  # between a refined label and the box-and-area label
MIN_REFINED_AREA_MM2 = 60  # Smaller labels are specks, which resemble background enhancement.

Cells = dict[str, object]


def save_mask(mask: np.ndarray, affine: np.ndarray, path: Path) -> Path:
    nibabel.save(nibabel.Nifti1Image(mask.astype(np.uint8), affine), path)
    return path


def write_anatomy_masks(name: str, data_directory: Path, output_directory: Path) -> Cells:
    """Split a label map from Duke's networks into breast and FGT masks, without its stray components."""
    image = nibabel.load(data_directory / f"mri/duke_model_masks/{name}.nii.gz")
    labels = np.asarray(image.dataobj)
    components = ndimage.label(labels > 0)[0]
    voxel_counts = np.bincount(components.ravel())
    voxel_counts[0] = 0
    breast = (voxel_counts > 0.2 * voxel_counts.max())[components]
    masks = {"breast_mask": breast, "fgt_mask": breast & (labels == DUKE_FGT_LABEL)}
    return {
        column: save_mask(mask, image.affine, output_directory / f"{name}_{column}.nii.gz")
        for column, mask in masks.items()
    }


def crop_to_right_breast(cells: Cells, output_directory: Path) -> Cells:
    """Write the patient's right half of a volume and of its masks, and return their manifest cells."""
    cropped_cells: Cells = {}
    for column in ("pre", "breast_mask", "fgt_mask"):
        image = nibabel.as_closest_canonical(nibabel.load(cells[column]))
        cropped_cells[column] = output_directory / f"{cells['case']}_right_{column}.nii.gz"
        nibabel.save(image.slicer[image.shape[0] // 2 :], cropped_cells[column])
    return cropped_cells


def write_tumor_mask(cells: Cells, path: Path) -> Path:
    """Threshold the strongest enhancement of the left breast, where each of these studies has its tumour."""
    pre, early = (nibabel.load(cells[phase]) for phase in PHASES[:2])
    subtraction = early.get_fdata(dtype=np.float32) - pre.get_fdata(dtype=np.float32)
    breast = np.asarray(resample_from_to(nibabel.load(cells["breast_mask"]), pre, order=0).dataobj) > 0
    breast = ndimage.binary_dilation(breast, iterations=2)
    ras_x = pre.affine[0, 0] * np.arange(pre.shape[0])[:, None, None]
    left_breast = breast & (ras_x < ras_x.mean())
    rise = ndimage.gaussian_filter(subtraction, (0.7, 0.7, 0.35))
    regional_rise = ndimage.gaussian_filter(subtraction * breast, (4, 4, 2)) * left_breast
    seed = regional_rise > 0.7 * regional_rise.max()
    mask = (rise > 0.5 * np.percentile(rise[seed], 80)) & left_breast
    components = ndimage.label(ndimage.binary_opening(mask, np.ones((3, 3, 2))))[0]
    core = components == 1 + np.bincount(components[seed])[1:].argmax()
    mask &= ndimage.binary_dilation(core, np.ones((3, 3, 3)))
    mask = ndimage.gaussian_filter(mask.astype(np.float32), (1.2, 1.2, 0.5)) > 0.42
    filled = np.stack([ndimage.binary_fill_holes(plane) for plane in np.moveaxis(mask, -1, 0)], axis=-1)
    return save_mask(filled, pre.affine, path)


def refine_weak_label(row: ManifestRow, teacher: Model) -> np.ndarray | None:
    """Combine the teacher's logits with the box-and-area label. Return None if the two disagree."""
    phases = read_phases(row)
    weak_mask = create_weak_label(row, phases).array[0] > 0
    predictor = teacher.predictors["lesion"]
    grid = predictor.compute_grid(phases[1].grid)
    inputs = normalize_intensities(phases, grid)
    inputs = np.concatenate([inputs, np.zeros_like(inputs[:1])])
    rotated_logits = predictor.compute_logits(inputs[..., ::-1, ::-1])[0, :, ::-1, ::-1]
    logits = (predictor.compute_logits(inputs)[0] + rotated_logits) / 2
    logits = resample_image(Image(logits, grid), phases[1].grid).array[0]
    prior = 4 * (cv2.GaussianBlur(weak_mask.astype(np.float32), (0, 0), 2.5) - 0.4)
    box_mask = np.zeros_like(weak_mask)
    x0, y0, x1, y1 = row.box
    box_mask[max(0, y0 - 2) : y1 + 2, max(0, x0 - 2) : x1 + 2] = True
    mask = ndimage.binary_fill_holes((logits + prior > 0) & box_mask)
    is_large = mask.sum() * row.spacing_mm**2 >= MIN_REFINED_AREA_MM2
    return mask if is_large and compute_overlap(mask, weak_mask).dice >= MIN_REFINED_DICE else None


def read_training_rows(path: Path) -> list[ManifestRow]:
    return select_split(read_manifest(path), "train")


def format_row(row: ManifestRow, **overrides: object) -> Cells:
    return {"case": row.case, **row.columns, **row.paths, **overrides}


def list_slice_rows(data_directory: Path, output_directory: Path, teacher: Model | None) -> list[Cells]:
    """List the crops and the pre-contrast slices, with a validation split by patient."""
    expert_rows = read_training_rows(data_directory / "mri/dce_crops/expert.csv")
    expert_cases = {row.case for row in expert_rows}
    rows = [format_row(row, site="mama-mia") for row in expert_rows]
    for row in read_training_rows(data_directory / "mri/dce_crops"):
        if row.case in expert_cases:
            continue
        if teacher is None:
            rows.append(format_row(row))
        elif (mask := refine_weak_label(row, teacher)) is not None:
            path = output_directory / f"{row.case}.png"
            cv2.imwrite(str(path), mask.astype(np.uint8) * 255)
            rows.append(format_row(row, mask=path))
    for cells in rows:
        if is_validation_patient(str(cells["patient"])):
            cells["split"] = "val"
    for row in read_training_rows(data_directory / "mri/slices"):
        if not is_validation_patient(row.patient):
            rows.append(format_row(row, site="mama-mia-slices"))
    return rows


def is_validation_patient(patient: str) -> bool:
    return zlib.crc32(patient.encode()) % VALIDATION_MODULUS == 0


def simulate_implant_rows(output_directory: Path) -> list[Cells]:
    """Simulate studies with implants as a site of their own; at their usual rate, they are not learned."""
    manifest = simulate_cohort(
        output_directory, len(IMPLANT_SEEDS), seed=IMPLANT_SEEDS.start, sequences=["dce", "t1"], implant=True
    )
    return [format_row(row, site="simulated-implants") for row in read_training_rows(manifest)]


def write_manifests(
    data_directory: Path, simulation_directory: Path, output_directory: Path, teacher: Model | None
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    simulated_rows = [format_row(row) for row in read_training_rows(simulation_directory)]
    breast_rows = [*simulated_rows, *simulate_implant_rows(output_directory / "implants")]
    lesion_rows = [*list_slice_rows(data_directory, output_directory, teacher), *simulated_rows]
    for name in (*DCE_STUDIES, *T1_VOLUMES):
        cells: Cells = {"case": name, "patient": name, "split": "train"}
        cells |= write_anatomy_masks(name, data_directory, output_directory)
        if name in DCE_STUDIES:
            with tarfile.open(data_directory / f"mri/dce_studies/{name}.tar.bz2") as archive:
                archive.extractall(output_directory, filter="data")
            cells |= {
                phase: output_directory / name / f"dce_{index}.nii" for index, phase in enumerate(PHASES)
            }
            cells["site"] = "zhang"
            lesion_rows.append(
                cells | {"mask": write_tumor_mask(cells, output_directory / f"{name}_mask.nii.gz")}
            )
        else:
            cells |= {"site": "uta", "pre": data_directory / f"mri/volumes/{name}.nii.gz"}
        if name == RIGHT_BREAST_ONLY:
            cells |= crop_to_right_breast(cells, output_directory)
        breast_rows.append(cells)
    write_table(output_directory / "breast.csv", breast_rows)
    write_table(output_directory / "lesion.csv", lesion_rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for argument_name in ("data", "simulation", "output"):
        parser.add_argument(argument_name, type=lambda text: Path(text).resolve())
    parser.add_argument("--teacher", type=lobule.load_model)
    arguments = parser.parse_args()
    write_manifests(arguments.data, arguments.simulation, arguments.output, arguments.teacher)
