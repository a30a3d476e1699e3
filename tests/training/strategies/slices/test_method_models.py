"""Models from the published methods' recipes. The runs are far too short to be accurate."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.methods import CONVERGED_BREAST, TINY_METHOD, format_overrides, simulate_volumes
from support.synthetic import read_csv, save_image

import lobule
from lobule.core.errors import InputError


@pytest.fixture
def volumes(tmp_path_factory):
    return simulate_volumes(tmp_path_factory.getbasetemp())


def test_multi_stage_run_resumes_exactly(volumes, tmp_path):
    def interrupt_run(fraction, state):
        if state.startswith("lesion step 4"):
            raise KeyboardInterrupt

    overrides = [
        *TINY_METHOD,
        "stages.*.optimisation.steps=6",
        *CONVERGED_BREAST,
        "stages.lesion.network.name=unet",
    ]
    expected = lobule.train("tr-imunet", volumes, tmp_path / "whole", overrides=overrides)
    with pytest.raises(KeyboardInterrupt):
        lobule.train(
            "tr-imunet", volumes, tmp_path / "resumed", overrides=overrides, on_progress=interrupt_run
        )
    resumed = lobule.train("tr-imunet", volumes, tmp_path / "resumed", overrides=overrides, resume=True)
    assert (expected / "weights.safetensors").read_bytes() == (resumed / "weights.safetensors").read_bytes()


def test_su_net_takes_encoder_from_early_path_of_classifier(volumes, tmp_path):
    frozen = ["stages.classify.view.size=none", "stages.lesion.network.fine_tune=false"]
    model = lobule.train("su-net", volumes, tmp_path / "model", overrides=[*TINY_METHOD, *frozen])
    weights = load_file(model / "weights.safetensors")
    early, other = (weights[f"classify.paths.{path}.encoder.body.conv1.0.weight"] for path in (3, 0))
    assert (weights["lesion.encoder.inner.body.conv1.0.weight"] == early).all() and (early != other).any()
    assert "slice_dice" in lobule.evaluate(model, volumes).groups["all"]


def test_density_model_runs_on_the_sequence_it_was_trained_on(volumes, tmp_path):
    overrides = [*TINY_METHOD, "stages.*.optimisation.steps=6", 'stages.*.inputs=["t1"]']
    model = lobule.train("density-unet", volumes, tmp_path / "model", overrides=overrides)
    findings = lobule.analyze(volumes.parent / "simulated-2015", model=model, correct_motion=False)
    assert findings.provenance["density"]["fat_suppressed"] is False


def test_box_model_learns_and_requires_boxes(manifest, tmp_path):
    settings = ["view.window=box", "network.name=unet", "optimisation.learning_rate=0.01"]
    settings += ["optimisation.steps=60", "optimisation.validate_every=60"]
    overrides = [*TINY_METHOD, *(f"stages.lesion.{setting}" for setting in settings)]
    model = lobule.train("res-scab-unet", manifest, tmp_path / "model", overrides=overrides)
    assert lobule.evaluate(model, manifest, prompted=True).groups["all"]["dice"].mean > 0.7
    with pytest.raises(InputError, match="trained with boxes"):
        lobule.analyze(manifest.parent / "images/c0.png", model=model)


def test_folds_are_disjoint_and_averaged(manifest, run, tmp_path):
    arguments = [
        "train",
        "res-scab-unet",
        manifest,
        "-o",
        tmp_path,
        "--folds",
        2,
        *format_overrides(TINY_METHOD),
    ]
    assert run(*arguments).status == 0
    assert len(read_csv(tmp_path / "cross-validation/cases.csv")) == 12
    models = [lobule.load_model(tmp_path / name) for name in ("fold-1", "fold-2", "")]
    assert not set(models[0].card.training.fingerprints) & set(models[1].card.training.fingerprints)
    image = np.random.default_rng(0).random((1, 1, 32, 32), np.float32)
    first, second, ensemble = (model.run("lesion", image)[0] for model in models)
    assert ensemble == pytest.approx((first + second) / 2)
    evaluation = lobule.evaluate(tmp_path, manifest, split="all")
    assert (len(evaluation.cases), len(evaluation.subject["left_out"])) == (4, 12)
    assert "--resume" in run(*arguments).err
    assert run(*arguments, "--resume").status == 0


def test_classifier_takes_slice_files_of_different_sizes(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["case,t1,t2,dwi,early,label"]
    for case in range(8):
        for name, size in (("t1", 64), ("t2", 44), ("dwi", 40), ("early", 44)):
            save_image(tmp_path / f"{case}{name}.png", rng.integers(255, size=(size, size), dtype=np.uint8))
        lines.append(f"{case},{case}t1.png,{case}t2.png,{case}dwi.png,{case}early.png,{case % 2}")
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    user_file = save_image(tmp_path / "model/.cache/user.png", np.zeros((2, 2), np.uint8))
    overrides = [*TINY_METHOD, "stages.classify.view.size=none"]
    model = lobule.train("fms-pcnn", tmp_path, tmp_path / "model", overrides=overrides)
    assert lobule.evaluate(model, tmp_path, include_seen=True).groups["all"]["accuracy"].cases == 8
    assert user_file.exists()


@pytest.mark.parametrize(
    ("recipe", "replacement", "cause"),
    [
        ("fms-pcnn", (",dwi,", ",note,"), "'dwi'"),
        ("tr-imunet", (",breast_mask,", ",note,"), "no 'breast_mask'"),
        ("su-net", (",mask,", ",note,"), "have no mask"),
        ("density-unet", (",simulated-2015,", ",simulated-2011,"), "is in the splits"),
        ("res-scab-unet", ("", ""), "ultrasound"),
    ],
)
def test_train_rejects_unusable_data_before_writing(volumes, run, tmp_path, recipe, replacement, cause):
    modified = volumes.with_name(f"{recipe}.csv")
    modified.write_text(volumes.read_text().replace(*replacement))
    result = run("train", recipe, modified, "-o", tmp_path / "model")
    assert result.status == 2 and cause in result.err
    assert not (tmp_path / "model").exists()
