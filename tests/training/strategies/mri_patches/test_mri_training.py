import json

import nibabel
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, load_file, save_file
from support.synthetic import read_csv, save_image

import lobule
from lobule.core.errors import InputError
from lobule.datasets.manifest import read_manifest
from lobule.datasets.samples import create_weak_label, read_phases
from lobule.io.tables.writer import write_table
from lobule.simulation.cohort import simulate_cohort
from lobule.tasks.breast_density import find_breasts, find_fgt
from lobule.training.strategies.mri_patches.plan import PATCH_VOXELS

SMALL = ["optimisation.steps=6", "optimisation.validate_every=3"]


def narrow(stage):
    return [f"stages.{stage}.widths=[4,8]", f"stages.{stage}.decoder_widths=[8,4]"]


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    return simulate_cohort(
        tmp_path_factory.mktemp("simulated"), 4, seed=2000, sequences=["dce"], pixel_mm=2.5
    )


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    """A disc of 10 mm radius that enhances, off centre, in a box that also holds a dimmer spot."""
    folder, lines = (
        tmp_path_factory.mktemp("crops"),
        ["case,patient,spacing_mm,pre,early,late,x0,y0,x1,y1,area_mm2"],
    )
    y, x = np.indices((100, 120)) * 0.8
    for index in range(4):
        disc, spot = np.hypot(x - 30, y - 50) < 10, np.hypot(x - 41, y - 39) < 2
        pre = np.random.default_rng(index).normal(45, 3, disc.shape) + 20 * disc
        for name, gain in (("pre", 0), ("early", 110), ("late", 95)):
            save_image(folder / f"{index}{name}.png", (pre + gain * (disc + 0.3 * spot)).astype(np.uint8))
        lines.append(
            f"c{index},p{index // 2},0.8,{index}pre.png,{index}early.png,{index}late.png,22,45,56,78,314"
        )
    (folder / "manifest.csv").write_text("\n".join(lines))
    return folder


def test_simulation_is_seeded(volumes, run, tmp_path):
    run("simulate", "-o", tmp_path, "--count", 1, "--seed", 2001, "--sequences", "dce", "--pixel-mm", 2.5)
    name = "simulated-2001/dce_1.nii.gz"
    assert (tmp_path / name).read_bytes() == (volumes.parent / name).read_bytes()
    assert run("simulate", "-o", tmp_path).status == 2


def test_a_weak_label_is_the_most_enhancing_area_of_its_box(crops):
    row = read_manifest(crops)[0]
    label = create_weak_label(row, read_phases(row)).array[0]
    assert label.sum() * 0.64 == pytest.approx(314, rel=0.02)
    assert np.argwhere(label).mean(axis=0) * 0.8 == pytest.approx((50, 30), abs=0.3)


def test_crops_are_predicted_and_scored_by_patient(crops, run, tmp_path):
    assert run("predict", "dce-lesion", crops, "-o", tmp_path / "masks").status == 0
    scores = lobule.evaluate(None, crops, tmp_path / "scores", predictions=tmp_path / "masks").groups["all"]
    assert (list(scores), scores["tumours_found"].mean) == (["tumours_found"], 1)


def test_volumes_are_predicted_and_scored(volumes, tmp_path):
    lobule.predict("mri-breast", volumes, tmp_path)
    assert set(np.unique(nibabel.load(tmp_path / "simulated-2000.nii.gz").dataobj)) <= {0, 1, 2}
    assert (tmp_path / "simulated-2000_fgt.nii.gz").exists()
    scores = lobule.evaluate("mri-breast", volumes, tmp_path / "scores").groups["all"]
    assert scores["dice"].mean > 0.85
    assert {"fgt_dice", "hd95_mm"} <= set(scores)
    assert len(read_csv(tmp_path / "scores/cases.csv")) == 4


@pytest.mark.parametrize(
    ("recipe", "stages"), [("dce-lesion-3d", ["lesion"]), ("mri-breast-3d", ["breast", "fgt"])]
)
def test_the_3d_recipes_plan_from_the_data(volumes, tmp_path, recipe, stages, monkeypatch):
    monkeypatch.setitem(PATCH_VOXELS, 3, 32**3)
    overrides = ["optimisation.steps=1", "stages.*.batch=1", *narrow("*")]
    lobule.train(recipe, volumes, tmp_path, overrides=overrides)
    card = json.loads((tmp_path / "card.json").read_text())
    planned = card["training"]["recipe"]["stages"][stages[0]]
    assert planned["spacing"] == card["stages"][0]["preprocessing"]["spacing"]
    assert min(planned["spacing"]) == 2.5
    assert len(planned["patch"]) == 3
    assert lobule.load_model(tmp_path).predictors[stages[0]].compute_logits(
        np.ones((len(card["stages"][0]["inputs"]), 9, 21, 33), "f4")
    ).shape[1:] == (9, 21, 33)


def test_mri_breast_recipe_predicts_fgt_from_context(volumes, tmp_path):
    overrides = [*SMALL, *narrow("breast"), *narrow("fgt")]
    lobule.train("mri-breast", volumes, tmp_path, overrides=overrides)
    model = lobule.load_model(tmp_path)
    assert model.predictors["fgt"].stage.inputs == ["t1", "polarity", "previous_slice", "next_slice", "depth"]
    image = lobule.read(volumes.parent / "simulated-2000").phases[0].volume.load()
    breasts = find_breasts(lobule.load_model("mri-breast"), image)
    model.predictors["fgt"].run_graphs = lambda inputs: [np.ones_like(inputs[:, :1])]
    fgt_mask = find_fgt(model, image, breasts, True).array > 0
    assert fgt_mask[breasts.mask.array > 0].mean() > 0.9
    assert not fgt_mask[breasts.mask.array == 0].any()


def test_fine_tuning_on_volumes_and_swapping_the_result_in(volumes, run, tmp_path):
    lobule.train("dce-lesion", volumes, tmp_path / "tuned", from_model="dce-lesion", overrides=SMALL)
    study = volumes.parent / "simulated-2000"
    result = run(
        "analyze", study, "-o", tmp_path / "out", "--model", f"dce-lesion={tmp_path / 'tuned'}", "--json"
    )
    assert json.loads(result.out)["cases"][0]["provenance"]["models"]["dce-lesion"]["name"] == "tuned"


def test_resuming_is_exact(crops, tmp_path):
    def interrupt(share, state):
        if state.startswith("step 4"):
            raise KeyboardInterrupt

    options = {"overrides": [*SMALL, *narrow("lesion")]}
    lobule.train("dce-lesion", crops, tmp_path / "straight", **options)
    with pytest.raises(KeyboardInterrupt):
        lobule.train("dce-lesion", crops, tmp_path / "resumed", on_progress=interrupt, **options)
    lobule.train("dce-lesion", crops, tmp_path / "resumed", resume=True, **options)
    straight, resumed = (
        load_file(tmp_path / name / "checkpoint.safetensors") for name in ("straight", "resumed")
    )
    assert all(torch.equal(straight[name], resumed[name]) for name in straight)


def test_checkpoint_of_earlier_release_resumes_with_new_breast_crops(volumes, tmp_path):
    def interrupt(fraction, state):
        if state.startswith("step 4"):
            raise KeyboardInterrupt

    manifest, output = volumes.with_name("without_breast.csv"), tmp_path / "model"
    write_table(manifest, [row | {"breast_mask": ""} for row in read_csv(volumes)[:2]])
    overrides = [*SMALL, *narrow("lesion"), "data.validation=0"]
    with pytest.raises(KeyboardInterrupt):
        lobule.train("dce-lesion", manifest, output, on_progress=interrupt, overrides=overrides)
    path = output / "checkpoint.safetensors"
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["lobule"]) | {"data": "other crops"}
    tensors = load(path.read_bytes())

    save_file(tensors, path, {"lobule": json.dumps(header)})
    with pytest.raises(InputError, match="the data differ"):
        lobule.train("dce-lesion", manifest, output, resume=True, overrides=overrides)
    del header["version"]
    save_file(tensors, path, {"lobule": json.dumps(header)})
    lobule.train("dce-lesion", manifest, output, resume=True, overrides=overrides)
    assert lobule.load_model(output).card.training.steps == 6


def test_data_that_a_recipe_cannot_use_is_refused_at_once(crops, manifest, tmp_path):
    with pytest.raises(InputError, match="are 2D"):
        lobule.train("dce-lesion-3d", crops, tmp_path)
    with pytest.raises(InputError, match="no 'breast_mask'"):
        lobule.train("mri-breast", manifest, tmp_path)
