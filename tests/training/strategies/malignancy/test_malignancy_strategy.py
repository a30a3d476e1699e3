import numpy as np
import pytest
from support.synthetic import save_image

from lobule.core.errors import InputError
from lobule.datasets.manifest import read_manifest
from lobule.tasks.model import load_model
from lobule.training.recipe import load_recipe
from lobule.training.strategies.malignancy.strategy import fit_platt_scaling
from lobule.training.train import train_model

OVERRIDES = [
    'network.encoder_from=""',
    "network.plain_widths=[16, 16]",
    "data.box_size=32",
    "optimisation.steps=80",
]


def draw_lesion(background, seed, is_malignant):
    """Return an image and its mask. Only malignant lesions cast a shadow."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(background.shape) - rng.uniform(60, 68, (2, 1, 1))
    radius = rng.uniform(18, 22)
    mask = np.hypot(rows, columns) < radius
    shadow = is_malignant & (rows > 0) & (np.abs(columns) < radius)
    return np.where(mask | shadow, background // 3, background), mask


def write_manifest(directory, background, diagnoses):
    lines = ["case,split,image,mask,diagnosis"]
    for index, diagnosis in enumerate(diagnoses):
        image, mask = draw_lesion(background, index, diagnosis == "malignant")
        save_image(directory / f"{index}.png", image)
        save_image(directory / f"{index}-mask.png", mask)
        lines.append(f"c{index},{'val' if index < 2 else 'train'},{index}.png,{index}-mask.png,{diagnosis}")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return read_manifest(directory / "manifest.csv")


def test_train_model_learns_the_diagnosis_column(tmp_path, phantom):
    background = phantom.image[:128, :128]
    rows = write_manifest(tmp_path, background, ["benign", "malignant"] * 5 + [""])
    train_model(load_recipe("ultrasound-malignancy", OVERRIDES), rows, tmp_path / "model")
    model = load_model(tmp_path / "model")
    benign, malignant = (
        model.predict(image, lesions=mask)["malignancy"][0]
        for image, mask in (draw_lesion(background, 99, is_malignant) for is_malignant in (False, True))
    )
    assert benign < 0.3
    assert malignant > 0.7
    assert model.card.scores["last_check"]["auc"] == 1


@pytest.mark.parametrize(
    ("diagnosis", "message"),
    [("benign", "both a benign and a malignant"), ("", "no case has"), ("cyst", "diagnosis is 'cyst'")],
)
def test_train_model_raises_without_two_classes(tmp_path, phantom, diagnosis, message):
    rows = write_manifest(tmp_path, phantom.image[:128, :128], [diagnosis] * 4)
    with pytest.raises(InputError, match=message):
        train_model(load_recipe("ultrasound-malignancy", OVERRIDES), rows, tmp_path / "model")


def test_fit_platt_scaling_recovers_the_slope_and_intercept():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, 20000)
    labels = rng.random(20000) < 1 / (1 + np.exp(-(0.5 * logits - 1)))
    assert fit_platt_scaling(logits, labels) == pytest.approx([0.5, -1], abs=0.05)
