import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from support.synthetic import compute_dice, read_csv, save_image

import lobule
from lobule.core.errors import InputError, OutputError
from lobule.core.image import LabelMap
from lobule.datasets.manifest import read_manifest
from lobule.evaluation.scoring import score_predictions
from lobule.evaluation.sources import PredictionSource
from lobule.tasks.outputs import Prediction
from lobule.tasks.registry import get_task

MODEL = "ultrasound-lesion"


@pytest.fixture
def reference_directory(manifest, tmp_path):
    return shutil.copytree(manifest.parent / "masks", tmp_path / "truth")


def test_evaluate_scores_known_predictions(run, manifest, reference_directory, tmp_path):
    save_image(
        reference_directory / "c12.png", np.zeros((400, 480), np.uint8)
    )  # a miss, on a calibrated image
    shutil.copy(reference_directory / "c14.png", reference_directory / "c15.png")  # a false alarm
    result = run("evaluate", manifest, "--predictions", reference_directory, "-o", tmp_path / "out", "--json")
    summary = json.loads(result.out)
    means = {name: score["mean"] for name, score in summary["groups"]["all"].items()}
    assert (summary["cases_with_lesion"], summary["normal_cases"]) == (3, 1)
    assert means["dice"] == means["lesion_recall"] == pytest.approx(2 / 3)
    assert means["hausdorff_mm"] == pytest.approx(np.hypot(400, 480) * 0.08 / 2)
    assert (means["hausdorff_px"], means["false_alarms"], means["false_findings_per_image"]) == (0, 1, 0.25)
    assert summary["groups"]["site=b"]["dice"]["mean"] == 1
    assert "diagnosis=mass" in summary["groups"]
    assert [row["dice"] for row in read_csv(tmp_path / "out/cases.csv")] == ["0", "1", "1", ""]
    assert np.asarray(Image.open(tmp_path / "out/worst.png")).std() > 10


def test_evaluate_rejects_missing_prediction(manifest, reference_directory):
    (reference_directory / "c13.png").unlink()
    with pytest.raises(InputError, match="no prediction for the case 'c13'"):
        lobule.evaluate(None, manifest, predictions=reference_directory)


@pytest.mark.parametrize("prompted", [False, True])
def test_evaluate_of_model_equals_saved_predictions(run, manifest, tmp_path, prompted):
    assert run("predict", MODEL, manifest, "-o", tmp_path, *["--prompted"] * prompted).status == 0
    assert len(list(tmp_path.glob("*.png"))) == 16
    direct = lobule.evaluate(MODEL, manifest, prompted=prompted).groups
    assert direct == lobule.evaluate(None, manifest, predictions=tmp_path, prompted=prompted).groups
    assert direct["all"]["dice"].mean > 0.85
    assert ("false_alarms" in direct["all"]) != prompted


def test_predict_ignores_references_unless_prompted(manifest, tmp_path):
    image = manifest.parent / "images/c0.png"
    (tmp_path / "m.csv").write_text(
        f"case,image,mask,x0,y0,x1,y1\na,{image},absent.png,0,0,30,30\nb,{image},,,,,\n"
    )
    first, second = lobule.predict(MODEL, tmp_path / "m.csv", tmp_path / "out").written
    assert first.read_bytes() == second.read_bytes()


def test_box_jitter_depends_on_seed(manifest):
    scores = [
        lobule.evaluate(MODEL, manifest, prompted=True, seed=seed).groups["all"]["dice"] for seed in (0, 0, 1)
    ]
    assert scores[0] == scores[1] != scores[2]


def test_predict_writes_nifti_on_input_grid(tmp_path, phantom):
    image = sitk.GetImageFromArray(phantom.image)
    image.SetSpacing((0.125, 0.0625))
    image.SetOrigin((3, -4))
    sitk.WriteImage(image, tmp_path / "a.nii.gz")
    (tmp_path / "m.csv").write_text("case,image\na,a.nii.gz\n")
    mask = sitk.ReadImage(lobule.predict(MODEL, tmp_path / "m.csv", tmp_path / "out").written[0])
    assert (mask.GetSpacing(), mask.GetOrigin()) == (image.GetSpacing(), image.GetOrigin())
    assert compute_dice(sitk.GetArrayFromImage(mask), phantom.mask) > 0.9


def test_predict_replaces_only_its_own_files(manifest, reference_directory, tmp_path):
    with pytest.raises(OutputError, match="manifest's own files"):
        lobule.predict(MODEL, manifest, manifest.parent / "masks", overwrite=True)
    with pytest.raises(OutputError, match="--overwrite"):
        lobule.predict(MODEL, manifest, reference_directory)
    for _ in range(2):
        assert len(lobule.predict(MODEL, manifest, tmp_path / "out", split="test").written) == 4


def test_evaluate_replaces_only_same_evaluation(run, manifest, tmp_path):
    arguments = ["evaluate", MODEL, manifest, "-o", tmp_path]
    assert [run(*arguments, *options).status for options in ([], [], ["--prompted"])] == [0, 0, 2]


def test_evaluate_with_points_equals_saved_predictions(run, manifest, tmp_path):
    assert run("predict", MODEL, manifest, "-o", tmp_path, "--split", "test", "--prompt", "point").status == 0
    evaluation = lobule.evaluate(MODEL, manifest, prompt="point")
    assert evaluation.groups == lobule.evaluate(None, manifest, predictions=tmp_path, prompt="point").groups
    assert evaluation.subject["prompt"] == "point" and "false_alarms" not in evaluation.groups["all"]
    assert evaluation.groups["all"]["lesion_recall"].mean == 1


def test_seconds_include_time_of_other_threads(manifest):
    def consume_cpu():
        start = time.thread_time()
        while time.thread_time() < start + 0.1:
            pass

    def predict_empty_mask(case):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(consume_cpu)
        return Prediction({"lesion": LabelMap(np.zeros(case.grid.shape, bool), case.grid)})

    source = PredictionSource(get_task(MODEL), read_manifest(manifest)[:2], predict_empty_mask)
    assert score_predictions(source, {}).seconds >= 0.1
