from types import SimpleNamespace

import numpy as np
import pytest

from lobule.evaluation.comparison.experiment import Arm
from lobule.evaluation.comparison.results import ArmResult, ArmRun, Comparison
from lobule.evaluation.scores import Observation, estimate_metric
from lobule.evaluation.scoring import Evaluation
from lobule.tasks.registry import get_task

CASE_DICE = np.random.default_rng(0).uniform(0.6, 0.7, 40)


def create_arm(name, seed_offsets):
    """An arm whose Dice is `CASE_DICE` plus one offset for each seed."""
    runs = []
    for offset in seed_offsets:
        observations = [
            Observation(SimpleNamespace(case=f"{index}", patient=f"{index}"), dice + offset)
            for index, dice in enumerate(CASE_DICE)
        ]
        runs.append(
            ArmRun(
                Evaluation(
                    {}, [], {"all": {"dice": estimate_metric(observations)}}, {"dice": observations}, 0
                )
            )
        )
    return ArmResult(Arm(name=name), SimpleNamespace(task=get_task("ultrasound-lesion")), runs)


def compare_arms(*arms):
    return Comparison("", "ultrasound-lesion", list(arms), {})


def test_pooled_interval_covers_variation_between_seeds():
    stable, unstable = (create_arm("a", offsets).scores["dice"] for offsets in ([0, 0, 0], [-0.1, 0, 0.1]))
    assert stable.mean == pytest.approx(unstable.mean) == CASE_DICE.mean()
    assert stable.high - stable.low < 0.025
    assert unstable.high - unstable.mean == pytest.approx(4.303 * 0.1 / 3**0.5, rel=0.02)


def test_pooled_interval_stays_within_range_of_metric():
    dice = create_arm("a", [-0.2, 0.2]).scores["dice"]
    assert (dice.low, dice.high) == (0, 1)


def test_gain_of_one_seed_is_not_significant_when_pooled():
    control = create_arm("control", [0])
    assert compare_arms(control, create_arm("one seed", [0.09])).tests[0]["p"] < 0.001
    (test,) = compare_arms(control, create_arm("three seeds", [0.09, -0.03, 0])).tests
    assert test["difference"] == pytest.approx(0.02)
    assert test["low"] < 0 < test["high"] and test["p"] > 0.5


def test_gain_of_every_seed_is_significant_when_pooled():
    (test,) = compare_arms(create_arm("a", [0, 0.002, 0.001]), create_arm("b", [0.05, 0.048, 0.055])).tests
    assert 0 < test["low"] < 0.05 < test["high"] and test["p"] < 0.01
