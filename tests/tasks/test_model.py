import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
from support.synthetic import compute_dice

import lobule
from lobule.core.errors import InputError, ModelError
from lobule.inference.predictors.slices import SlicePredictor
from lobule.io.arrays import create_ultrasound_study
from lobule.tasks import registry
from lobule.tasks.base import OutputSpec, Task

STORED = Path(__file__).parents[1] / "stored/0.1"


def copy_model(directory, task, stage_name="lesion", inputs=("image",)):
    """Copy a stored slice model with another task, stage name and inputs."""
    shutil.copytree(STORED / "models/plain", directory, dirs_exist_ok=True)
    card = json.loads((directory / "card.json").read_bytes())
    card["stages"][0] |= {"name": stage_name, "inputs": inputs}
    (directory / "card.json").write_text(json.dumps(card | {"task": task}))
    return directory


def test_predict_takes_gray_and_rgb_arrays(phantom):
    model = lobule.load_model()
    gray = model.predict(phantom.image, spacing_mm=0.1)
    assert list(gray) == ["lesion"] and gray["lesion"] is gray.mask
    assert compute_dice(gray.mask.array, phantom.mask) > 0.85
    assert gray.mask.grid.spacing == (0.1, 0.1) and 0.5 < gray.confidences[1] <= 1
    assert np.array_equal(model.predict(np.dstack([phantom.image] * 3)).mask.array, gray.mask.array)


def test_predict_returns_named_masks_on_grid_of_mri_study():
    prediction = lobule.load_model(STORED / "models/mri-breast").predict(STORED / "mri")
    assert list(prediction) == ["breast", "fgt"]
    expected = nibabel.load(STORED / "masks/mri-breast/mri.nii.gz")
    actual = prediction["breast"].to_nibabel()
    assert (
        np.allclose(actual.affine, expected.affine) and compute_dice(actual.dataobj, expected.dataobj) > 0.9
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mri-breast", {}, "create_mri_study"),
        ("ultrasound-lesion", {"boxes": (1, 2, 30, 40)}, "sequence of"),
        ("ultrasound-lesion", {"points": [(1, 2, 3)]}, "2 coordinates"),
        ("ultrasound-lesion", {"frame_index": 1}, "frame_index is 1"),
        (STORED / "models/plain", {"points": [(1, 2)]}, "takes no point prompts"),
    ],
)
def test_predict_rejects_unusable_arguments(phantom, name, options, message):
    with pytest.raises(InputError, match=message):
        lobule.load_model(name).predict(phantom.image, **options)


def test_predict_rejects_other_modality_and_cine_without_frame(phantom):
    study = create_ultrasound_study(phantom.image)
    with pytest.raises(InputError, match="modality is ultrasound, but the model takes mri"):
        lobule.load_model("dce-lesion").predict(study)
    with pytest.raises(InputError, match="frame_index is None, expected from 0 to 2"):
        lobule.load_model().predict(replace(study, frame_count=3))


@pytest.mark.parametrize(("logit", "lesion_count"), [(3.0, 1), (-3.0, 0)])
def test_classifier_filters_findings_of_lesion_model(phantom, tmp_path, monkeypatch, logit, lesion_count):
    monkeypatch.setattr(SlicePredictor, "run_graphs", lambda *_: [np.full((1, 1), logit)])
    classifier = copy_model(tmp_path, "tumour-presence", "classify")
    (probability,) = lobule.load_model(classifier).predict(phantom.image)["tumor"]
    assert probability == pytest.approx(1 / (1 + np.exp(-logit)))
    assert len(lobule.analyze(phantom.image, model=classifier).lesions) == lesion_count


def test_load_model_rejects_unknown_task_and_missing_stage(tmp_path):
    with pytest.raises(ModelError, match="no task 'dce-lesions'; did you mean 'dce-lesion'"):
        lobule.load_model(copy_model(tmp_path, "dce-lesions"))
    with pytest.raises(ModelError, match="needs the stages breast and fgt, but its card has lesion"):
        lobule.load_model(copy_model(tmp_path, "mri-breast"))


def test_get_task_imports_module_of_entry_point(tmp_path, monkeypatch):
    (tmp_path / "nipple_plugin-1.dist-info").mkdir()
    (tmp_path / "nipple_plugin-1.dist-info/METADATA").write_text("Name: nipple-plugin\nVersion: 1\n")
    (tmp_path / "nipple_plugin-1.dist-info/entry_points.txt").write_text(
        "[lobule.tasks]\nnipple = nipple_plugin\n"
    )
    (tmp_path / "nipple_plugin.py").write_text(
        "from lobule.tasks.base import OutputSpec, Task\n"
        "from lobule.tasks.registry import register_task\n"
        "class Nipple(Task):\n"
        "    name, modality, outputs = 'nipple', 'mri', [OutputSpec('nipple', 'mask', 'nipple_mask')]\n"
        "register_task(Nipple())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.get_task("nipple").outputs[0].manifest_column == "nipple_mask"
    del registry.TASKS["nipple"]


@pytest.mark.parametrize(("task_name", "message"), [("dce-lesion", "built-in"), ("two-masks", "file_suffix")])
def test_register_task_rejects_conflicts(task_name, message):
    class ConflictingTask(Task):
        name = task_name
        outputs = (OutputSpec("first", "mask", "mask"), OutputSpec("second", "mask", "other_mask"))

    with pytest.raises(ValueError, match=message):
        registry.register_task(ConflictingTask())
