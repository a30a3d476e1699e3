"""The accuracy of the MRI models on whole real studies that they were not trained on.

python benchmarks/mri_accuracy.py [lesions] [density] [slices] [invariance]
"""

import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from nibabel.processing import resample_from_to
from timing import get_data_directory, unpack_study

import lobule
from lobule.core.image import Image, LabelMap
from lobule.datasets.manifest import read_manifest
from lobule.datasets.samples import read_channels, read_label
from lobule.measure.clustering import cluster_fgt
from lobule.metrics.overlap import compute_overlap
from lobule.processing.resampling import resample_image
from lobule.tasks.breast_density import Breasts, find_fgt

TUMOR_STUDIES = ("ISPY1_1002", "UCSF-BR-06", "duke_002")
DUKE_FGT_LABEL = EXPERT_TUMOR_LABEL = 2


def format_findings(findings: lobule.Findings) -> str:
    lesions = [(lesion.side, lesion.long_axis, lesion.confidence) for lesion in findings.lesions]
    density = {side: values.percent for side, values in findings.density.items()}
    return f"lesions (side, mm, confidence) {lesions}, density {density}, flags {list(findings.flags)}"


def score_lesions(directory: Path) -> None:
    """Score lesion masks on the slices that MAMA-MIA's experts labelled."""
    for name in (*TUMOR_STUDIES, "siemens_axial"):
        findings = lobule.analyze(unpack_study(name, directory))
        print(name, format_findings(findings))
        if name in TUMOR_STUDIES:
            reference = nibabel.load(get_data_directory() / f"mri/expert_slices/{name}.nii.gz")
            labels = np.asarray(reference.dataobj)
            predicted = np.asarray(resample_from_to(findings.mask.to_nibabel(), reference, order=0).dataobj)
            overlap = compute_overlap((predicted > 0) & (labels > 0), labels == EXPERT_TUMOR_LABEL)
            print(f"  Dice on expert slices {overlap.dice:.3f}")


def score_density(directory: Path) -> None:
    """Score breast and FGT masks against those of Duke's networks, which are model-labelled."""
    model = lobule.load_model("mri-breast")
    for name in ("siemens_07", "siemens_10", "duke_002"):
        path = get_data_directory() / f"mri/volumes/{name}.nii.gz"
        prediction = model.predict(lobule.read(path if path.exists() else unpack_study(name, directory)))
        breast, fgt = (prediction[output].to_nibabel() for output in ("breast", "fgt"))
        reference = nibabel.load(get_data_directory() / f"mri/duke_model_masks/{name}.nii.gz")
        labels = np.asarray(resample_from_to(reference, breast, order=0).dataobj)
        breast_dice = compute_overlap(np.asarray(breast.dataobj) > 0, labels > 0).dice
        fgt_dice = compute_overlap(np.asarray(fgt.dataobj) > 0, labels == DUKE_FGT_LABEL).dice
        print(f"{name}: breast Dice {breast_dice:.3f}, FGT Dice {fgt_dice:.3f}")


def score_slices(directory: Path, model_name: str = "mri-breast") -> None:
    """Score FGT on the single slices that have TraBS's masks, given their breast mask."""
    model = lobule.load_model(model_name)
    scores = []
    for row in read_manifest(get_data_directory() / "mri/slices"):
        if "fgt_mask" not in row.paths:
            continue
        image = read_channels(row, ["pre"])["pre"]
        breast, reference = (read_label(row, column, image.grid) for column in ("breast_mask", "fgt_mask"))
        predicted = find_fgt(model, image, Breasts(breast, breast, {"right": []}, 0), True).array
        clustered = cluster_fgt(image, breast.array > 0, True)
        scores.append(
            [compute_overlap(mask > 0, reference.array > 0).dice for mask in (predicted, clustered)]
        )
    model_dice, clustering_dice = np.mean(scores, axis=0)
    print(f"{len(scores)} slices: FGT Dice {model_dice:.3f}, clustering {clustering_dice:.3f}")


def score_invariance(directory: Path) -> None:
    """Analyze each study as stored, resampled to 1.5 mm, and, if bilateral, cropped to the left breast."""
    for name in ("ISPY1_1002", "siemens_axial", "duke_002"):
        study = lobule.read(unpack_study(name, directory))
        findings = lobule.analyze(study)
        print(name, "as stored", format_findings(findings))
        phases = [phase.volume.load() for phase in study.phases]
        grid = phases[1].grid.to_canonical()
        grids = {"at 1.5 mm": grid.with_spacing(tuple(np.maximum(grid.spacing, 1.5)))}
        if len(findings.density) == 2:
            left_mask = resample_image(LabelMap(findings.breast.array == 2, findings.breast.grid), grid)
            first_column = int(left_mask.array.any(axis=(0, 1)).argmax())
            grids["left breast"] = grid.crop((slice(None), slice(None), slice(first_column, None)))
        for label, new_grid in grids.items():
            images = [resample_image(Image(phase.array, phase.grid), new_grid).to_sitk() for phase in phases]
            print(name, label, format_findings(lobule.analyze(lobule.create_mri_study(images))))


CHECKS = {
    "lesions": score_lesions,
    "density": score_density,
    "slices": score_slices,
    "invariance": score_invariance,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for check_name in sys.argv[1:] or CHECKS:
            CHECKS[check_name](Path(temporary_directory))
