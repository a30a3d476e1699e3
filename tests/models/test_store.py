import json
import shutil

import pytest

import lobule
from lobule.core.errors import ModelError
from lobule.models.store import BUNDLED_DIRECTORY, ModelDirectory, list_bundled_models


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(BUNDLED_DIRECTORY / "ultrasound-lesion", tmp_path / "model")


@pytest.mark.parametrize("name", list_bundled_models())
def test_bundled_model_is_small_complete_and_credited(name):
    model = ModelDirectory.open(name)
    sizes = {file: len(model.read_file(file)) for file in model.card.checksums}
    assert sum(size for file, size in sizes.items() if file.endswith(".onnx")) <= 25e6
    assert model.card.name == name
    assert all(credit.terms != "not stated" for credit in model.card.training.data)


def test_load_model_rejects_altered_graph(model_directory):
    with (model_directory / "model.onnx").open("ab") as file:
        file.write(b"0")
    with pytest.raises(ModelError, match="checksum"):
        lobule.load_model(model_directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "format 99"),
        ({"unknown": 1}, "unknown key"),
        ({"checksums": {"../x": ""}}, "pattern"),
    ],
)
def test_load_model_rejects_invalid_card(model_directory, change, message):
    (model_directory / "card.json").write_text(
        json.dumps(json.loads((model_directory / "card.json").read_bytes()) | change)
    )
    with pytest.raises(ModelError, match=message):
        lobule.load_model(model_directory)


def test_load_model_suggests_similar_name():
    with pytest.raises(ModelError, match="did you mean 'ultrasound-lesion'"):
        lobule.load_model("ultrasound_lesions")
