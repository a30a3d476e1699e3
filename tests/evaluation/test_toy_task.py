"""A task that is registered from one module outside the package works with every command."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from support.synthetic import compute_dice, read_csv, save_image

import lobule

RECIPE = """
task = "shadow"
[optimisation]
steps = 60
learning_rate = 0.3
weight_decay = 0
averaging = 0
validate_every = 60
"""


@pytest.fixture
def shadows(tmp_path):
    """A manifest of bright, textured images with one dark rectangle each. The last three are `test`."""
    lines = ["case,split,image,shadow_mask"]
    for index in range(8):
        rng = np.random.default_rng(index)
        mask = np.zeros((64, 64), bool)
        mask[4 * index : 4 * index + 30, (index * 14) % 34 :][:, :30] = True
        texture = gaussian_filter(rng.normal(0, 250, mask.shape), 3)
        save_image(tmp_path / f"{index}.png", np.where(mask, 20, 190 + texture).clip(0, 255).astype(np.uint8))
        save_image(tmp_path / f"{index}-mask.png", mask.astype(np.uint8) * 255)
        lines.append(f"c{index},{'test' if index >= 5 else 'train'},{index}.png,{index}-mask.png")
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    return tmp_path / "manifest.csv"


@pytest.mark.usefixtures("no_charts")
def test_toy_task_trains_predicts_evaluates_and_compares(shadows, tmp_path):
    import support.toy_task  # noqa: F401

    recipe = tmp_path / "shadow.toml"
    recipe.write_text(RECIPE)
    model = lobule.train(recipe, shadows, tmp_path / "model")
    assert lobule.load_model(model).card.labels == {1: "shadow"}

    image = np.full((50, 70), 200, np.uint8)
    image[10:40, 20:50] = 20
    assert compute_dice(lobule.load_model(model).predict(image)["shadow"].array, image == 20) > 0.9

    assert len(lobule.predict(model, shadows, tmp_path / "masks", split="test").written) == 3
    evaluation = lobule.evaluate(model, shadows, tmp_path / "scores")
    assert evaluation.groups["all"]["dice"].mean > 0.9

    arms = [recipe, model, tmp_path / "masks"]
    comparison = lobule.compare(arms, shadows, tmp_path / "comparison", seeds=2)
    trained, stored, masks, baseline = comparison.arms
    assert stored.scores["dice"] == masks.scores["dice"] == evaluation.groups["all"]["dice"]
    assert trained.scores["dice"].mean > baseline.scores["dice"].mean + 0.2
    assert [run.model.card.training.recipe["seed"] for run in trained.runs] == [0, 1]
    seeds = [row["seed"] for row in read_csv(tmp_path / "comparison/seeds.csv") if row["metric"] == "dice"]
    assert seeds == ["0", "1", "", "", ""]
