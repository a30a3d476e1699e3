"""`compare` on tiny training runs, which are far too short to be accurate."""

import re
import shutil
import subprocess
import sys

import pytest
from support.methods import TINY_METHOD, format_overrides, list_figures
from support.synthetic import read_csv

import lobule
from lobule.core.errors import InputError, OutputError
from lobule.datasets.manifest import read_manifest
from lobule.evaluation.comparison.experiment import list_built_in_experiments, load_experiment
from lobule.evaluation.comparison.plan import plan_comparison
from lobule.training.recipe import load_recipe


@pytest.mark.parametrize("name", list_built_in_experiments())
def test_built_in_experiment_has_distinct_arms(name):
    arms = [arm for arm in load_experiment([name]).expand_arms() if arm.recipe]
    recipes = {(repr(load_recipe(arm.recipe, arm.set)), arm.transfer) for arm in arms}
    assert len(recipes) == len(arms) > 1


def test_compare_sweeps_classifier_and_reuses_first_arm(manifest, run, tmp_path):
    overrides = format_overrides([*TINY_METHOD, 'stages.classify.inputs=["image"]'])
    sweep = "stages.classify.network.fsr=none,0.5"
    assert run("compare", "fms-pcnn-fsr", manifest, "-o", tmp_path, *overrides, "--sweep", sweep).status == 0
    scores = {(row["arm"], row["metric"]): float(row["mean"]) for row in read_csv(tmp_path / "scores.csv")}
    assert [scores["trivial baseline", name] for name in ("accuracy", "specificity", "auc")] == [0.75, 0, 0.5]
    assert {"roc", "calibration", "sweep", "metrics"} <= list_figures(tmp_path)
    assert lobule.load_model(tmp_path / "arms/fms-pcnn-fsr-0.5").card.training.steps == 0


def test_compare_transfers_density_model_and_scores_clustering(volumes, tmp_path, monkeypatch):
    # At its own spacing, N4 takes most of this test's time. test_slices.py tests it there.
    monkeypatch.setattr("lobule.measure.clustering.BIAS_SPACING_MM", 18.0)
    overrides = [*TINY_METHOD, 'stages.*.inputs=["t1"]']
    parent = lobule.train("density-unet", volumes, tmp_path / "parent", overrides=overrides)
    output = tmp_path / "out"
    with pytest.raises(InputError, match="--from"):
        lobule.compare("density-transfer", volumes, output)
    options = {"from_model": parent, "overrides": TINY_METHOD, "sweep": "data.patients=1"}
    scratch, transfer, clustering, _ = lobule.compare("density-transfer", volumes, output, **options).arms
    assert [arm.model.card.training.started_from for arm in (scratch, transfer)] == [None, "parent"]
    assert "dice" not in clustering.scores and clustering.scores["fgt_dice"].mean > 0.1
    assert {"volumes", "sweep", "cases_fgt", "curves"} <= list_figures(output)


@pytest.mark.usefixtures("no_charts")
def test_compare_resumes_and_pairs_any_tool(manifest, tmp_path):
    arms = ["res-scab-unet", "ultrasound-lesion", tmp_path / "=<b>tool"]
    written = lobule.predict("ultrasound-lesion", manifest, arms[2], split="test").written
    first = lobule.compare(arms, manifest, tmp_path / "out", overrides=TINY_METHOD)
    assert first.tests[0]["difference"] == pytest.approx(first.tests[1]["difference"])
    assert "<b>" not in (tmp_path / "out/comparison.html").read_text()

    states = []
    options = {"overrides": TINY_METHOD, "on_progress": lambda _, state: states.append(state)}
    assert lobule.compare(arms, manifest, tmp_path / "out", **options).scores == first.scores
    assert states and not any("step" in state for state in states)
    with pytest.raises(OutputError, match="other settings"):
        lobule.compare(arms, manifest, tmp_path / "out", overrides=TINY_METHOD, seed=1)
    written[0].unlink()
    with pytest.raises(InputError, match="no prediction"):
        lobule.compare(arms, manifest, tmp_path / "other", overrides=TINY_METHOD)


def test_compare_of_directories_needs_no_pytorch(manifest, tmp_path):
    for name in ("a", "b"):
        shutil.copytree(manifest.parent / "masks", tmp_path / name)
    script = (
        "import sys, lobule; lobule.compare(['a', 'b'], sys.argv[1], 'out');"
        "assert not {'torch', 'onnx', 'timm', 'safetensors'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, manifest], cwd=tmp_path, check=True)
    test = read_csv(tmp_path / "out/tests.csv")[0]
    assert (test["arm"], float(test["difference"]), float(test["p"])) == ("b", 0, 1)
    assert {"dice", "contours", "cases"} <= list_figures(tmp_path / "out")


def test_compare_trains_on_blank_splits_beside_test(manifest):
    blank = manifest.with_name("blank.csv")
    blank.write_text(manifest.read_text().replace(",train,", ",,"))
    arms = load_experiment(["res-scab-unet"]).expand_arms()
    plan = plan_comparison(arms, read_manifest(blank), TINY_METHOD, None, None, None, 0)
    assert len(plan.training_rows) == 12
    assert [row.case for row in plan.scored_rows] == ["c12", "c13", "c14", "c15"]


def test_compare_rejects_invalid_plans_before_training(manifest, tmp_path):
    with pytest.raises(InputError, match="these arms differ"):
        lobule.compare("res-scab-automatic", manifest, tmp_path, from_model="ultrasound-lesion")
    with pytest.raises(InputError, match="only 5"):
        lobule.compare("res-scab-unet", manifest, tmp_path, overrides=TINY_METHOD, sweep="data.patients=2,50")
    with pytest.raises(InputError, match="seeds is 3"):
        lobule.compare("ultrasound-lesion", manifest, tmp_path, seeds=3)
    with pytest.raises(InputError, match="some arms are given boxes"):
        overrides = ["stages.lesion.view.window=box"]
        lobule.compare(["res-scab-unet", "ultrasound-lesion"], manifest, tmp_path, overrides=overrides)
    copies = manifest.with_name("copies.csv")
    copies.write_text(re.sub(r"images/c1(\d)(?<=[2-5])", r"images/c\1", manifest.read_text()))
    with pytest.raises(InputError, match="trained on all"):
        lobule.compare("res-scab-unet", copies, tmp_path, overrides=TINY_METHOD)
    assert not list(tmp_path.iterdir())
