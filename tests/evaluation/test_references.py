"""Whole studies against sparse reference slices, and point prompts."""

from pathlib import Path

import numpy as np
import pytest
from support.synthetic import read_csv

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import LabelMap
from lobule.datasets.manifest import read_manifest
from lobule.evaluation.prompts import simulate_points
from lobule.evaluation.scoring import score_predictions
from lobule.evaluation.sources import PredictionSource
from lobule.processing.resampling import resample_image
from lobule.tasks.outputs import Prediction
from lobule.tasks.registry import get_task

STUDY = Path(__file__).parents[1] / "stored/0.1/mri"
TASK = get_task("dce-lesion")


@pytest.fixture(scope="module")
def grid():
    return lobule.read(STUDY).phases[1].volume.grid


@pytest.fixture
def findings(grid):
    """Finding 1 is the tumor, 2 crosses a labeled slice elsewhere, and 3 crosses no labeled slice."""
    labels = np.zeros(grid.shape, np.uint8)
    labels[2:7, 4:8, 4:8] = 1
    labels[3:5, 12:14, 12:14] = 2
    labels[9:11, 12:14, 4:6] = 3
    return LabelMap(labels, grid)


def write_manifest(directory, reference):
    reference.save(directory / "reference.nii.gz")
    (directory / "manifest.csv").write_text(f"case,image,mask\nstudy,{STUDY},reference.nii.gz\n")
    return directory / "manifest.csv"


def create_sparse_reference(grid):
    values = np.zeros(grid.shape, np.uint8)
    values[[3, 6]] = 1
    values[[3, 6], 4:8, 4:10] = 2
    return LabelMap(values, grid)


@pytest.mark.parametrize("storage", ["same", "finer", "transposed"])
def test_evaluate_scores_only_labeled_slices(grid, findings, storage, tmp_path):
    reference_grid = {
        "same": grid,
        "finer": grid.with_spacing(tuple(np.divide(grid.spacing, (1, 2, 2)))),
        "transposed": Grid(grid.shape[::-1], grid.affine[:, [2, 1, 0, 3]]),
    }[storage]
    dataset = write_manifest(tmp_path, resample_image(create_sparse_reference(grid), reference_grid))
    (tmp_path / "masks").mkdir()
    findings.save(tmp_path / "masks/study.nii.gz")
    scores = lobule.evaluate(None, dataset, tmp_path / "out", predictions=tmp_path / "masks").groups["all"]
    assert scores["dice"].mean == pytest.approx(2 * 32 / (48 + 32 + 4))
    assert (scores["lesion_recall"].mean, scores["false_findings_per_study"].mean) == (1, 2)
    assert "hd95_mm" not in scores
    assert read_csv(tmp_path / "out/cases.csv")[0]["false_findings_off_slices"] == "1"
    assert (tmp_path / "out/froc.png").exists()


@pytest.mark.parametrize("is_sparse", [True, False])
def test_froc_curve_ranks_findings_by_confidence(grid, findings, is_sparse, tmp_path):
    reference = create_sparse_reference(grid) if is_sparse else LabelMap(findings.array == 1, grid)
    prediction = Prediction({"lesion": findings}, confidences={1: 0.8, 2: 0.9, 3: 0.6})
    source = PredictionSource(
        TASK, read_manifest(write_manifest(tmp_path, reference)), lambda case: prediction
    )
    columns = score_predictions(source, {}).curves["froc"].columns
    assert columns["threshold"].tolist() == [np.inf, 0.9, 0.8, 0.6]
    assert columns["false_findings_per_study"].tolist() == [0, 1, 1, 2]
    assert columns["lesion_recall"].tolist() == [0, 0, 1, 1]


def test_evaluate_rejects_slices_of_another_study(grid, findings, tmp_path):
    affine = grid.affine.copy()
    affine[:3, 3] += 2000
    dataset = write_manifest(tmp_path, create_sparse_reference(Grid(grid.shape, affine)))
    findings.save(tmp_path / "study.nii.gz")
    with pytest.raises(InputError, match="another study"):
        lobule.evaluate(None, dataset, predictions=tmp_path)


@pytest.mark.parametrize("is_sparse", [True, False])
def test_simulated_points_lie_in_tumor_in_patient_space(grid, is_sparse, tmp_path):
    sparse = create_sparse_reference(grid)
    reference = sparse if is_sparse else LabelMap(sparse.array == 2, grid)
    case = TASK.open_case(read_manifest(write_manifest(tmp_path, reference))[0])
    points = np.array([simulate_points(case, seed) for seed in range(4)])
    assert points.shape == (4, 1 if is_sparse else 2, 3)
    indices = grid.to_index(points.reshape(-1, 3)).round().astype(int)
    assert (sparse.array[*indices.T[::-1]] == 2).all()
    assert len(np.unique(indices, axis=0)) > 2


def test_simulated_points_lie_in_ultrasound_lesion(manifest):
    lesion_case, normal_case = (
        get_task("ultrasound-lesion").open_case(row) for row in read_manifest(manifest)[2:4]
    )
    ((x, y),) = simulate_points(lesion_case, 0)
    assert lesion_case.read_mask("mask")[y, x]
    assert simulate_points(lesion_case, 0) == [[x, y]] != simulate_points(lesion_case, 1)
    assert simulate_points(normal_case, 0) == []
