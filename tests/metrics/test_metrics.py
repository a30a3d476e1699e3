import numpy as np
import pytest
import surface_distance
from scipy.ndimage import gaussian_filter

from lobule.metrics.detection import match_lesions
from lobule.metrics.overlap import compute_overlap
from lobule.metrics.statistics import bootstrap_by_patient
from lobule.metrics.surface import compute_boundary_distances


def create_square(x, y, side=10):
    mask = np.zeros((30, 40), bool)
    mask[y : y + side, x : x + side] = True
    return mask


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("shape", [(70, 90), (14, 30, 25)])
@pytest.mark.parametrize("square_pixels", [False, True])
def test_distances_equal_surface_distance_package(seed, shape, square_pixels):
    rng = np.random.default_rng(seed)
    spacing = rng.uniform(0.05, 2, len(shape))
    if square_pixels:
        spacing[seed % len(shape)] = spacing[seed % len(shape) - 1]
    spacing = tuple(spacing)
    # Unsmoothed noise holds every pattern of neighbours.
    a, b = (gaussian_filter(rng.normal(size=shape), seed % 4 * 2) for _ in range(2))
    a, b = a > a.mean() + a.std(), b > b.mean() + b.std() / 2
    expected = surface_distance.compute_surface_distances(a, b, spacing)
    assert compute_boundary_distances(a, b, spacing) == pytest.approx(
        [
            surface_distance.compute_robust_hausdorff(expected, 100),
            surface_distance.compute_robust_hausdorff(expected, 95),
            np.mean(surface_distance.compute_average_surface_distance(expected)),
        ]
    )


def test_distances_use_spacing_of_shifted_axis():
    assert compute_boundary_distances(create_square(5, 5), create_square(8, 5), (0.5, 2)).hausdorff == 6


def test_empty_prediction_scores_worst():
    empty = np.zeros((30, 40), bool)
    assert compute_boundary_distances(empty, create_square(5, 5), (1, 1)) == (50, 50, 50)
    assert compute_overlap(empty, create_square(5, 5))[:5] == (0, 0, 0, 1, 0)
    assert compute_overlap(empty, empty).dice == 1


def test_compute_overlap_matches_worked_example():
    assert compute_overlap(create_square(0, 0, 5), create_square(0, 0))._asdict() == pytest.approx(
        {"dice": 0.4, "iou": 0.25, "sensitivity": 0.25, "specificity": 1, "ppv": 1, "accuracy": 1 - 75 / 1200}
    )


def test_match_lesions_by_iou():
    reference = create_square(0, 0) | create_square(20, 15)
    assert match_lesions(create_square(2, 2) | create_square(29, 0, 4), reference) == (2, 1, 1)
    assert match_lesions(np.ones((30, 40), bool), reference) == (2, 0, 1)
    assert match_lesions(np.zeros((30, 40), bool), reference) == (2, 0, 0)


def test_bootstrap_interval_ignores_repeated_images():
    values, patients = (
        np.random.default_rng(0).normal(size=100).tolist(),
        [str(index) for index in range(100)],
    )
    once, repeated = bootstrap_by_patient(values, patients), bootstrap_by_patient(values * 9, patients * 9)
    assert repeated[:3] == pytest.approx(once[:3])
    assert once.high - once.low == pytest.approx(2 * 1.96 * np.std(values) / 10, rel=0.1)
    assert bootstrap_by_patient([1, 0], ["a", "a"], counts=[1, 3]) == (0.25, None, None, 2, 1)


def test_distances_between_solids_equal_surface_distance_package():
    z, y, x = np.indices((20, 40, 40))
    first, second = (
        (2 * (z - 9)) ** 2 + (y - 19) ** 2 + (x - at) ** 2 < radius**2 for at, radius in ((18, 14), (22, 11))
    )
    spacing = (2.0, 1.0, 0.8)
    expected = surface_distance.compute_surface_distances(first, second, spacing)
    actual = compute_boundary_distances(first, second, spacing)
    assert actual.hausdorff == pytest.approx(surface_distance.compute_robust_hausdorff(expected, 100))
    assert actual.hd95 == pytest.approx(surface_distance.compute_robust_hausdorff(expected, 95))
    assert actual.mean_distance == pytest.approx(
        np.mean(surface_distance.compute_average_surface_distance(expected))
    )
    assert match_lesions(first, second) == (1, 1, 0)
    assert match_lesions(first, first & False) == (0, 0, 1)
