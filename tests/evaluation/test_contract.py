"""Every built-in recipe trains, and its model works with compare, predict, evaluate and analyze."""

import pytest
from support.methods import CONVERGED_BREAST, TINY_METHOD

import lobule
from lobule.datasets.manifest import read_manifest
from lobule.tasks.registry import get_task
from lobule.training.recipe import find_recipe, list_built_in_recipes, load_recipe

TWO_STEPS = ["optimisation.steps=2", "optimisation.validate_every=2"]
TINY_MRI = [*TWO_STEPS, "stages.*.widths=[4,8]", "stages.*.decoder_widths=[8,4]", "stages.*.batch=1"]
TINY_MRI_3D = [*TINY_MRI, "stages.*.spacing=[6,6,6]", "stages.*.patch=[16,16,16]"]
TINY_ULTRASOUND = [*TWO_STEPS, "data.box_size=32", "optimisation.batch=2"]
OVERRIDES = {
    "dce-lesion": [*TINY_MRI, "stages.*.spacing=[4,4,4]", "stages.*.patch=[32,32]"],
    "dce-lesion-3d": TINY_MRI_3D,
    "density-unet": TINY_METHOD,
    "fms-pcnn": TINY_METHOD,
    "mri-breast": [*TINY_MRI, "stages.*.spacing=[5,5,5]"],
    "mri-breast-3d": TINY_MRI_3D,
    "res-scab-unet": TINY_METHOD,
    "su-net": TINY_METHOD,
    "tr-imunet": [*TINY_METHOD, *CONVERGED_BREAST],
    "ultrasound-lesion": [
        *TINY_ULTRASOUND,
        "data.size=64",
        "optimisation.box_batch=2",
        "network.encoder=test_resnet",
        "network.pretrained=false",
        "network.decoder_widths=[8,8,8,8]",
    ],
    "ultrasound-malignancy": [*TINY_ULTRASOUND, 'network.encoder_from=""'],
}


@pytest.fixture(scope="module")
def images(manifest):
    """The ultrasound manifest, with alternating benign and malignant lesions."""
    lines = manifest.read_text().splitlines()
    diagnoses = ("benign", "malignant")
    path = manifest.with_name("diagnoses.csv")
    path.write_text(
        "\n".join(line.replace(",mass", f",{diagnoses[index % 2]}") for index, line in enumerate(lines))
    )
    return path


@pytest.fixture
def studies_with_one_test_case(volumes):
    path = volumes.with_name("one-test-case.csv")
    path.write_text("\n".join(volumes.read_text().splitlines()[:-1]))
    return path


@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize("name", list_built_in_recipes())
def test_built_in_recipe_fulfills_contract(name, request, tmp_path):
    task = get_task(load_recipe(name).task)
    dataset = request.getfixturevalue(
        "images" if task.modality == "ultrasound" else "studies_with_one_test_case"
    )

    comparison = lobule.compare([find_recipe(name)], dataset, tmp_path, overrides=OVERRIDES[name])
    trained, baseline = comparison.arms
    model = lobule.load_model(trained.model.path, threads=1)
    assert model.task is task and model.card.training.steps >= 2
    assert [test["arm"] for test in comparison.tests[:1]] == [baseline.arm.name]

    predictions = lobule.predict(model, dataset, tmp_path / "predictions", split="test")
    assert not predictions.failures
    assert len(list((tmp_path / "predictions").glob("[!.]*"))) == len(predictions.written) * len(task.outputs)

    evaluation = lobule.evaluate(None, dataset, predictions=tmp_path / "predictions", task=task.name)
    metric = comparison.tested_metrics[0]
    assert evaluation.groups["all"][metric] == trained.scores[metric]

    row = next(row for row in read_manifest(dataset) if row.split == "test")
    if task.modality == "ultrasound":
        findings = lobule.analyze(row.paths["image"], model=model)
    else:
        # After two steps a breast model may find no breast, so the reference is supplied.
        study = dataset.parent / row.case
        findings = lobule.analyze(study, model=model, breast=row.paths["breast_mask"], correct_motion=False)
    assert any(model.card.name in identity["name"] for identity in findings.provenance["models"].values())
