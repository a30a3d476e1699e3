"""Whole runs of the training path, on a small ultrasound recipe."""

import inspect
import json
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file

import lobule
from lobule.cli.train import train as train_command
from lobule.core.errors import InputError, ModelError, OutputError
from lobule.models.store import ModelDirectory
from lobule.training.cache import CACHE_DIRECTORY
from lobule.training.train import UndertrainedWarning

RECIPE = """
[data]
size = 64
box_size = 32
[network]
plain_widths = [8, 16, 32]
decoder_widths = [32, 16, 8]
[optimisation]
steps = 200
batch = 4
box_batch = 4
encoder_learning_rate = 3e-3
validate_every = 50
[decision]
min_confidence = 0.37
[presets.short.optimisation]
steps = 6
validate_every = 3
"""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(RECIPE)
    return path


@pytest.fixture(scope="module")
def trained(recipe, manifest, tmp_path_factory):
    return lobule.train(recipe, manifest, tmp_path_factory.mktemp("runs") / "tiny")


@pytest.fixture
def windows_file_locks(monkeypatch):
    """As on Windows, a directory with a mapped file cannot be deleted."""
    if not hasattr(psutil.Process, "memory_maps"):
        return
    remove_tree = shutil.rmtree

    def remove_unless_mapped(path, ignore_errors=False):
        if not any(region.path.startswith(str(path)) for region in psutil.Process().memory_maps()):
            remove_tree(path, ignore_errors)
        elif not ignore_errors:
            raise PermissionError(13, "used by another process")

    monkeypatch.setattr(shutil, "rmtree", remove_unless_mapped)


def read_card(directory):
    return json.loads((directory / "card.json").read_text("utf-8"))


def interrupt_at(step):
    def on_progress(fraction, status):
        if status.startswith(f"step {step}"):
            raise KeyboardInterrupt

    return on_progress


def measure_weight_change(directory, parent):
    """Return the largest absolute difference from the parent's weights."""
    tuned, initial = (load_file(path / "weights.safetensors") for path in (directory, parent))
    return max(float((tuned[key].float() - initial[key].float()).abs().max()) for key in initial)


def test_train_writes_a_working_model(trained, manifest):
    assert {path.name for path in trained.iterdir()} == {
        "card.json",
        "model.onnx",
        "weights.safetensors",
        "checkpoint.safetensors",
        "curves.png",
        "history.csv",
    }
    card = read_card(trained)
    assert (
        card["training"]["summary"]
        == "Trained on 10 images of 5 patients; validated on 2 images of 1 patient."
    )
    assert card["scores"]["export"]["largest_difference_from_pytorch"] < 1e-3
    assert lobule.evaluate(trained, manifest, prompted=True).groups["all"]["dice"].mean > 0.8


def test_model_directory_contains_no_paths(trained, manifest):
    for path in trained.iterdir():
        assert str(manifest.parent).encode() not in path.read_bytes()
        assert b"site-packages" not in path.read_bytes()


def test_every_command_option_is_a_python_parameter():
    assert set(inspect.signature(train_command).parameters) <= set(inspect.signature(lobule.train).parameters)


def test_resume_is_exact_and_no_cache_remains(recipe, manifest, tmp_path, windows_file_locks):
    uninterrupted = lobule.train(recipe, manifest, tmp_path / "uninterrupted", preset="short")
    resumed = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        lobule.train(recipe, manifest, resumed, preset="short", on_progress=interrupt_at(4))
    assert [path.name for path in resumed.iterdir()] == ["checkpoint.safetensors"]
    with pytest.raises(InputError, match=r"optimisation\.batch = 4, not 2"):
        lobule.train(
            recipe, manifest, resumed, resume=True, preset="short", overrides=["optimisation.batch=2"]
        )
    lobule.train(recipe, manifest, resumed, resume=True, preset="short")
    actual, expected = (load_file(path / "checkpoint.safetensors") for path in (resumed, uninterrupted))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not list(tmp_path.glob(f"*/{CACHE_DIRECTORY}"))


def test_cache_that_cannot_be_deleted_raises(recipe, manifest, tmp_path, monkeypatch):
    def deny_removal(path, ignore_errors=False):
        if not ignore_errors:
            raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(shutil, "rmtree", deny_removal)
    with pytest.raises(OutputError, match=r"cannot delete the training cache \(Access is denied\)"):
        lobule.train(recipe, manifest, tmp_path, preset="short", on_progress=interrupt_at(1))


def test_resume_rejects_changed_data(recipe, manifest, trained, tmp_path):
    shutil.copytree(manifest.parent, tmp_path / "data")
    shutil.copy(tmp_path / "data/images/c1.png", tmp_path / "data/images/c0.png")
    with pytest.raises(InputError, match="data differ"):
        lobule.train(recipe, tmp_path / "data", trained, resume=True)


def test_train_does_not_overwrite_a_run(recipe, manifest, trained):
    with pytest.raises(OutputError, match="--resume"):
        lobule.train(recipe, manifest, trained)


def test_early_stopping_ends_an_ultrasound_run(recipe, manifest, tmp_path):
    # With a rate of 0, no validation improves on the first.
    settings = ("patience=2", "validate_every=1", "learning_rate=0", "encoder_learning_rate=0")
    lobule.train(recipe, manifest, tmp_path, overrides=[f"optimisation.{setting}" for setting in settings])
    card = read_card(tmp_path)
    assert (card["training"]["steps"], card["scores"]["last_check"]["step"]) == (3, 1)
    assert "undertrained" not in card["scores"]


def test_fine_tuning_updates_the_parent_s_weights_and_keeps_its_threshold(
    recipe, manifest, trained, tmp_path
):
    overrides = ["decision.min_confidence=none", "network.plain_widths=[4,4,4]"]
    options = {"preset": "short", "overrides": overrides}
    with pytest.raises(KeyboardInterrupt):
        lobule.train(recipe, manifest, tmp_path, from_model=trained, on_progress=interrupt_at(4), **options)
    lobule.train(recipe, manifest, tmp_path, resume=True, **options)
    # Adam moves a weight by about the learning rate in each step.
    assert 2e-3 < measure_weight_change(tmp_path, trained) < 6 * 3e-3
    card = read_card(tmp_path)
    assert (card["min_confidence"], card["training"]["started_from"]) == (0.37, "tiny")
    assert card["training"]["recipe"]["network"]["plain_widths"] == [8, 16, 32]


def test_fine_tuning_rejects_a_parent_of_another_strategy(manifest, trained, tmp_path):
    with pytest.raises(ModelError, match="not trained with this kind of recipe"):
        lobule.train("res-scab-unet", manifest, tmp_path, from_model=trained)


def test_short_time_limit_warns_of_undertraining(recipe, manifest, tmp_path):
    with pytest.warns(UndertrainedWarning, match="allowed 1 of 200 steps"):
        lobule.train(recipe, manifest, tmp_path, minutes=1e-9)
    assert read_card(tmp_path)["scores"]["undertrained"] == {"steps": 1, "scheduled_steps": 200}


def test_command_fine_tunes_the_bundled_model_within_a_time_limit(run, manifest, tmp_path):
    # Training must not open the `test` images.
    shutil.copytree(manifest.parent, tmp_path / "data", ignore=shutil.ignore_patterns("c1[2-5].png"))
    settings = ("warm_up=0", "learning_rate=1e-4", "encoder_learning_rate=1e-5", "batch=2", "box_batch=2")
    arguments = ["--from", "ultrasound-lesion", "--minutes", "1e-9", "-o", tmp_path / "tuned"]
    arguments += [f"--set=optimisation.{setting}" for setting in settings]
    result = run("train", "ultrasound-lesion", tmp_path / "data", *arguments)
    assert result.status == 0
    assert "is undertrained" in result.err.splitlines()[-1]
    parent, tuned = ModelDirectory.open("ultrasound-lesion"), ModelDirectory.open(tmp_path / "tuned")
    assert 5e-5 < measure_weight_change(tuned.path, parent.path) < 1e-3
    assert tuned.card.min_confidence == parent.card.min_confidence
    assert (tuned.card.training.started_from, tuned.card.training.steps) == ("ultrasound-lesion", 1)
    assert set(parent.card.training.data) <= set(tuned.card.training.data)
    assert tuned.card.scores["validation"]["prompted_dice"] > 0.85
