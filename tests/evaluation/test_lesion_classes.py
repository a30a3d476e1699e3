"""Scoring `lesion_class` outputs."""

import json

import pytest
from support.synthetic import read_csv

import lobule
from lobule.core.errors import InputError

TASK = "ultrasound-malignancy"
# The diagnosis and the lesions' probabilities, by case.
CASES = {
    "c0": ("malignant", [0.2, 0.9]),
    "c1": ("Malignant", [0.6]),
    "c2": ("malignant", []),
    "c4": ("benign", [0.7]),
    "c5": ("benign", [0.1]),
    "c3": ("normal", None),
    "c6": ("", None),
}


@pytest.fixture
def dataset(manifest, tmp_path):
    lines = ["case,image,Diagnosis"]
    for name, (diagnosis, probabilities) in CASES.items():
        lines.append(f"{name},{manifest.parent}/images/{name}.png,{diagnosis}")
        if probabilities is not None:
            (tmp_path / f"{name}.json").write_text(json.dumps({"probabilities": probabilities}))
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    return tmp_path / "manifest.csv"


def test_evaluate_scores_highest_lesion_and_miss_as_zero(dataset, tmp_path):
    evaluation = lobule.evaluate(None, dataset, tmp_path / "out", predictions=tmp_path, task=TASK)
    means = {name: estimate.mean for name, estimate in evaluation.groups["all"].items()}
    assert evaluation.subject["unclassified"] == 2
    assert means["auc"] == pytest.approx(3 / 6)
    assert means["sensitivity_at_specificity_90"] == pytest.approx(1 / 3)
    assert (means["sensitivity"], means["specificity"]) == pytest.approx((2 / 3, 1 / 2))
    assert means["brier"] == pytest.approx((0.01 + 0.16 + 1 + 0.49 + 0.01) / 5)
    assert means["empty_predictions"] == pytest.approx(1 / 5)
    probabilities = [float(row["probability"]) for row in read_csv(tmp_path / "out/cases.csv")]
    assert probabilities == [0.9, 0.6, 0, 0.7, 0.1]
    operating_point = read_csv(tmp_path / "out/roc.csv")[2]
    assert list(map(float, operating_point.values())) == pytest.approx([1 / 2, 1 / 3, 0.7], abs=1e-3)
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"roc.png", "calibration.png"}


def test_evaluate_rejects_unknown_class(dataset, tmp_path):
    dataset.write_text(dataset.read_text().replace("Malignant", "cancer"))
    with pytest.raises(InputError, match="diagnosis is 'cancer', expected 'benign' or 'malignant'"):
        lobule.evaluate(None, dataset, predictions=tmp_path, task=TASK)


def test_evaluate_rejects_scores_that_are_not_probabilities(dataset, tmp_path):
    (tmp_path / "c0.json").write_text('{"probabilities": [87]}')
    with pytest.raises(InputError, match="from 0 to 1"):
        lobule.evaluate(None, dataset, predictions=tmp_path, task=TASK)


def test_evaluate_rejects_masks_for_segmentation_model(manifest):
    with pytest.raises(InputError, match="does not classify lesions"):
        lobule.evaluate("ultrasound-lesion", manifest, use_masks=True)


def test_overwrite_removes_only_curves_of_earlier_evaluation(dataset, tmp_path):
    output = tmp_path / "out"
    lobule.evaluate(None, dataset, output, predictions=tmp_path, task=TASK)
    (output / "froc.png").write_text("the user's own")
    dataset.write_text(dataset.read_text().replace("benign", "malignant"))
    lobule.evaluate(None, dataset, output, predictions=tmp_path, task=TASK, overwrite=True)
    assert [path.name for path in output.glob("*.png")] == ["froc.png"]
