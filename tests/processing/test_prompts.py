import numpy as np
import pytest

from lobule.core.box import Box
from lobule.processing.components import find_components
from lobule.processing.preprocess.resize import create_point_input
from lobule.processing.prompts import simulate_box_prompt, simulate_point_prompt

BOUNDS = Box(0, 0, 480, 400)


def test_simulate_box_prompt_has_the_fill_fraction(phantom):
    (lesion,) = find_components(phantom.mask)
    assert lesion.area / simulate_box_prompt(lesion, BOUNDS).area == pytest.approx(0.3, abs=0.01)


def test_simulate_box_prompt_jitters_edges_by_up_to_a_tenth(phantom):
    (lesion,) = find_components(phantom.mask)
    plain, rng = simulate_box_prompt(lesion, BOUNDS), np.random.default_rng(0)
    shifts = np.array([simulate_box_prompt(lesion, BOUNDS, rng) for _ in range(300)]) - plain
    assert np.abs(shifts / ([plain.width, plain.height] * 2)).max(axis=0) == pytest.approx(
        [0.1] * 4, abs=0.01
    )


def test_simulate_point_prompt_lies_inside_the_lesion(phantom):
    (lesion,) = find_components(phantom.mask)
    rng = np.random.default_rng(0)
    points = {simulate_point_prompt(lesion, rng) for _ in range(50)}
    assert len(points) > 40
    assert all(phantom.mask[y, x] for x, y in points)


def test_create_point_input_scales_the_point_to_the_view():
    inputs = create_point_input(np.zeros((128, 256), np.uint8), (201, 20.5), 64)
    assert np.unravel_index(inputs[0, 1].argmin(), (64, 64)) == (10, 50)
