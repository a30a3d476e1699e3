import re

import pytest

from lobule.core.errors import InputError
from lobule.training.recipe import find_recipe, list_built_in_recipes, load_recipe, parse_recipe

METHODS = [name for name in list_built_in_recipes() if "\nmethod =" in find_recipe(name).read_text("utf-8")]


def dump_like_version_0_1(recipe):
    settings = recipe.model_dump(mode="json", exclude={"name", "preset", "strategy"})
    if "method" in settings:
        del settings["task"]
        for stage in settings["stages"].values():
            schedule = stage["optimisation"]
            schedule |= {"steps": schedule["steps"] or 10000, "validate_every": 500}
    return settings


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimisation.stesp=3", "optimisation.stesp: unknown key"),
        ("data.size=big", "data.size: Input should be a valid integer"),
        ("seed", "expected KEY=VALUE"),
        ("seed.x=1", "'seed' is a value"),
        ("task=ultrasound-lesoin", "did you mean 'ultrasound-lesion'"),
        ("strategy=slcies", "did you mean 'slices'"),
        ("preset=gpu", "no preset 'gpu'"),
    ],
)
def test_invalid_override_raises(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("ultrasound-lesion", [override])


@pytest.mark.parametrize(
    ("name", "key", "suggestion"),
    [
        ("ultrasound-lesion", "steps", "optimisation.steps"),
        ("dce-lesion", "optimization.steps", "optimisation"),
        ("su-net", "epoch", "stages.*.optimisation.epochs"),
    ],
)
def test_unknown_key_suggests_the_nearest(name, key, suggestion):
    with pytest.raises(InputError) as error:
        load_recipe(name, [f"{key}=3"])
    assert f"did you mean '{suggestion}'?" in str(error.value)


def test_preset_is_merged_before_overrides_in_any_order(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(
        "[optimisation]\nsteps = 9\nbatch = 3\n[presets.quick.optimisation]\nsteps = 2\nbox_batch = 2"
    )
    assert load_recipe(path).optimisation.steps == 9
    schedule = load_recipe(path, ["optimisation.box_batch=5", "preset=quick"]).optimisation
    assert (schedule.steps, schedule.batch, schedule.box_batch) == (2, 3, 5)


@pytest.mark.parametrize("name", METHODS)
def test_cpu_preset_keeps_each_method_s_networks(name):
    published, reduced = load_recipe(name), load_recipe(name, ["preset=cpu"])
    for stage_name, stage in published.stages.items():
        reduced_stage = reduced.stages[stage_name]
        assert reduced_stage.network.name == stage.network.name
        assert reduced_stage.network.width < stage.network.width
        assert reduced_stage.optimisation.steps is not None


def test_load_recipe_uses_stored_settings_on_resume():
    stored = load_recipe("dce-lesion", ["optimisation.steps=77"])
    for settings in (stored.model_dump(mode="json"), dump_like_version_0_1(stored)):
        del settings["augmentation"]["shrink"]
        settings["description"] = "Reworded in a later release."
        resumed = load_recipe("dce-lesion", stored_settings=settings)
        assert (resumed.optimisation.steps, resumed.augmentation.shrink) == (77, 1)
        assert load_recipe("dce-lesion-3d", stored_settings=settings) == load_recipe("dce-lesion-3d")


@pytest.mark.parametrize(
    "overrides", [[], ["preset=cpu", "stages.breast=none", "stages.*.optimisation.clip=none"]]
)
def test_resuming_a_method_keeps_its_schedule(overrides):
    recipe = load_recipe("tr-imunet", overrides)
    assert load_recipe("tr-imunet", overrides, recipe.model_dump(mode="json")) == recipe


def test_schedule_in_epochs_resolves_to_steps():
    schedule = load_recipe("res-scab-unet").stages["lesion"].optimisation.resolve_steps(slice_count=81)
    assert (schedule.steps, schedule.validate_every) == (200 * 11, 11)


@pytest.mark.parametrize("name", list_built_in_recipes())
def test_find_difference_accepts_settings_stored_by_version_0_1(name):
    recipe = load_recipe(name)
    stored = parse_recipe(dump_like_version_0_1(recipe), name)
    assert recipe.find_difference(stored) is None
    assert load_recipe(name, ["seed=4"]).find_difference(stored) == ("seed", 0, 4)


def test_method_inherits_the_network_but_not_its_training_options():
    parent = load_recipe("fms-pcnn", ["stages.classify.network.backbone=vgg16"]).model_dump(mode="json")
    overrides = ["stages.classify.network.fine_tune=false", "stages.classify.reuse=earlier"]
    stage = load_recipe("fms-pcnn", overrides).inherit_settings(parent).stages["classify"]
    assert (stage.network.backbone, stage.network.fine_tune, stage.reuse.name) == ("vgg16", False, "earlier")
    assert parent["stages"]["classify"]["network"]["fine_tune"]
    assert stage.model_dump(mode="json")["reuse"] is None


def test_mri_recipe_inherits_spacing_and_retains_its_batch():
    parent = load_recipe("dce-lesion", ["stages.lesion.spacing=[3,3,3]"])
    stage = load_recipe("dce-lesion-3d").inherit_settings(parent.model_dump(mode="json")).stages["lesion"]
    assert (stage.view, stage.spacing, stage.patch) == ("slices", [3, 3, 3], parent.stages["lesion"].patch)
    assert stage.batch == load_recipe("dce-lesion-3d").stages["lesion"].batch != parent.stages["lesion"].batch


def test_printed_recipe_loads_like_the_built_in_one(run, tmp_path):
    assert re.search(r"^tr-imunet +cpu +TR-IMUnet", run("recipes").out, re.MULTILINE)
    (tmp_path / "copy.toml").write_text(run("recipes", "tr-imunet").out, "utf-8")
    copy = load_recipe(tmp_path / "copy.toml", ["preset=cpu"])
    assert copy.find_difference(load_recipe("tr-imunet", ["preset=cpu"])) is None
