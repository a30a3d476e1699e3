"""What earlier releases stored still opens and works; what a later release stored is rejected."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support.synthetic import compute_dice, read_csv

import lobule
from lobule.cohort.discovery import find_jobs
from lobule.core.errors import ModelError, OutputError
from lobule.core.image import LabelMap
from lobule.core.mri import MriReadOptions
from lobule.io.sources import Source
from lobule.io.volumes import read_volume
from lobule.models.store import ModelDirectory
from lobule.tasks.breast_density import Breasts

MODEL, RECIPE = "models/ultrasound-lesion", "ultrasound/recipe.toml"
RERUN = ("analyze", "ultrasound/c3.png", "--spacing-mm", 0.48, "--model", MODEL, "-o", "results")


@pytest.fixture(autouse=True)
def stored_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "0.1", tmp_path / "stored"))


def read_json(name):
    return json.loads(Path(name).read_bytes())


def read_mask_file(path):
    return np.asarray(Image.open(path) if path.suffix == ".png" else nibabel.load(path).dataobj)


def list_incompatible_keys(actual, expected, path=""):
    """List the keys and elements of `expected` that `actual` lacks, or holds with another type."""
    if expected is None:
        return []
    if not isinstance(actual, type(expected)) or (isinstance(expected, list) and expected and not actual):
        return [path]
    pairs = []
    if isinstance(expected, dict):
        if missing := [f"{path}/{key}" for key in expected if key not in actual]:
            return missing
        pairs = [(key, actual[key], value) for key, value in expected.items()]
    elif isinstance(expected, list):
        pairs = [(index, *pair) for index, pair in enumerate(zip(actual, expected, strict=False))]
    return [problem for key, *pair in pairs for problem in list_incompatible_keys(*pair, f"{path}/{key}")]


def increment_format(name):
    path = Path(name)
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))


@pytest.mark.parametrize("name", ["ultrasound-lesion", "plain", "mri-breast", "dce-lesion", "nnunet"])
def test_stored_model_predicts_stored_mask(name, monkeypatch):
    # Lesion models search within the bundled model's breast mask, so they are given the one of 0.1.
    values, layout = read_volume(Source(Path(__file__).with_name("breast_roi_0.1.nii.gz")))
    breast = LabelMap(values.reshape(layout.grid.shape), layout.grid)
    breasts = Breasts(breast, breast, {"right": [], "left": []}, 0)
    monkeypatch.setattr("lobule.tasks.dce_lesion.find_breasts", lambda model, image: breasts)
    dataset, split = ("ultrasound", "test") if name in ("ultrasound-lesion", "plain") else ("mri.csv", None)
    (written,) = lobule.predict(f"models/{name}", dataset, "again", split=split).written
    assert compute_dice(read_mask_file(written), read_mask_file(Path("masks", name, written.name))) > 0.9


def test_stored_model_is_fine_tuned():
    tuned = lobule.train(RECIPE, "ultrasound", "tuned", from_model=MODEL, overrides=["optimisation.steps=2"])
    assert read_json(tuned / "card.json")["scores"]["validation"]["prompted_dice"] > 0.8
    before, after = (load_file(Path(directory, "weights.safetensors")) for directory in (MODEL, tuned))
    parameters = [name for name in before if name.endswith(("weight", "bias"))]
    assert 1e-4 < max(np.abs(after[name].astype(float) - before[name]).max() for name in parameters) < 0.1


def test_stored_checkpoint_resumes():
    states = []
    model = lobule.train(
        RECIPE, "ultrasound", "interrupted", resume=True, on_progress=lambda _, state: states.append(state)
    )
    assert next(state for state in states if state.startswith("step")).startswith("step 19")
    assert read_json(model / "card.json")["training"]["steps"] == 200
    assert lobule.evaluate(model, "ultrasound").groups["all"]["dice"].mean > 0.9


def test_stored_sidecar_gives_roles_and_times():
    study = lobule.read("mri")
    assert [(series.role, series.reason) for series in study.series] == [("dce", "study.json")] * 3
    assert [phase.time for phase in study.phases] == [-150, 150, 450]


def test_stored_ultrasound_findings_match_rerun(run):
    before = read_json("results/c3/findings.json")
    assert run(*RERUN).status == 0
    after = read_json("results/c3/findings.json")
    assert list_incompatible_keys(after, before) == []
    assert after["lesions"][0]["long_axis"] == pytest.approx(before["lesions"][0]["long_axis"], rel=0.1)
    assert [row["case"] for row in read_csv(Path("results/cohort.csv"))] == ["c3", "mri"]


def test_stored_mri_masks_give_stored_measurements():
    before = read_json("results/mri/findings.json")
    masks = {kind: f"results/mri/{kind}.nii.gz" for kind in ("lesions", "breast", "fgt")}
    findings = lobule.analyze("mri", correct_motion=False, **masks)
    after = findings.to_dict()
    # The scores are those of whichever model is bundled, and are null if it had no validation cases.
    before["provenance"]["models"]["mri-breast"]["card"]["scores"] = {}
    assert list_incompatible_keys(after, before) == []
    assert after["provenance"]["input_sha256"] == before["provenance"]["input_sha256"]
    for name in ("side", "volume_ml", "centroid_mm"):
        assert after["lesions"][0][name] == before["lesions"][0][name]
    assert after["density"]["left"]["percent"] == before["density"]["left"]["percent"]
    with pytest.raises(OutputError, match="holds corrected"):
        replace(findings, provenance=findings.provenance | {"supplied": []}).save("results/mri")


def test_stored_run_record_lets_changed_input_replace_its_results(run):
    # A receipt's key follows from its input's path, which is another one here.
    (job,) = find_jobs(Path("ultrasound/c3.png"), Path("results"), MriReadOptions())
    path = Path("results/.receipts.jsonl")
    path.write_text(path.read_text().replace(json.loads(path.read_text().split("\n")[1])["key"], job.key))
    shutil.copy("ultrasound/c0.png", "ultrasound/c3.png")
    assert run(*RERUN).status == 0
    assert [row["case"] for row in read_csv(Path("results/cohort.csv"))] == ["c3", "mri"]


def test_stored_summary_keeps_fields_and_is_protected():
    before, after = read_json("scores/summary.json"), lobule.evaluate(MODEL, "ultrasound").to_dict()
    assert list_incompatible_keys(after, before) == []
    assert after["groups"]["all"]["dice"]["mean"] == pytest.approx(0.966, abs=0.02)
    with pytest.raises(OutputError, match="overwrite"):
        lobule.evaluate(MODEL, "ultrasound", "scores", prompted=True)


def test_stored_prediction_record_identifies_inputs():
    assert lobule.predict(MODEL, "ultrasound", "predictions", split="test").written
    shutil.copy("ultrasound/c0.png", "ultrasound/c3.png")
    with pytest.raises(OutputError, match="not predicted from this input"):
        lobule.predict(MODEL, "ultrasound", "predictions", split="test")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        (f"{MODEL}/card.json", RERUN),
        ("results/c3/findings.json", RERUN),
        ("results/.receipts.jsonl", RERUN),
        ("scores/summary.json", ("evaluate", MODEL, "ultrasound", "-o", "scores")),
        ("mri/study.json", ("analyze", "mri", "-o", "new")),
    ],
)
def test_later_format_is_rejected_and_preserved(run, name, command):
    increment_format(name)
    content = Path(name).read_bytes()
    result = run(*command)
    assert result.status == 2
    assert "format 2, but this Lobule reads format 1; upgrade" in result.err
    assert Path(name).read_bytes() == content


def test_later_checkpoint_is_rejected():
    path = "interrupted/checkpoint.safetensors"
    with safe_open(path, "np") as file:
        header = json.loads(file.metadata()["lobule"])
    save_file(load_file(path), path, {"lobule": json.dumps(header | {"format": 2})})
    with pytest.raises(ModelError, match="format 2, but this Lobule reads format 1"):
        lobule.train(RECIPE, "ultrasound", "interrupted", resume=True)


@pytest.mark.parametrize(
    ("name", "sha256"),
    [
        ("dce-lesion", "45d9b6139718cf1bc138962a1be818e7db4ae69df1c06b51fce0f8c266eeb69a"),
        ("mri-breast", "0c5155a59bc083b092a10cab2aca414503cddd85ef0d44a4e9e88e5ed3d71d0c"),
        ("nnunet", "ea35f7d2c9f610e71bb5338c2fcc477f0a344bd68c54602091680191ff34eea9"),
        ("plain", "1a0f1c09d412da2792d4f5f67f46fd1631e1c92f001e3fa4f3709a4e9cf0d888"),
        ("ultrasound-lesion", "7b5af0ce8ffc2ec294a52be2c4e047c24a4624a1189b80abd1ecefccf6ccce1b"),
    ],
)
def test_stored_model_keeps_identity_of_version_0_1(name, sha256):
    assert ModelDirectory.open(f"models/{name}").get_identity()["sha256"] == sha256


def test_list_incompatible_keys_detects_emptied_list_and_missing_key():
    expected = {"lesions": [{"id": 1}]}
    assert list_incompatible_keys({"lesions": []}, expected) == ["/lesions"]
    assert list_incompatible_keys({"lesions": [{}]}, expected) == ["/lesions/0/id"]
