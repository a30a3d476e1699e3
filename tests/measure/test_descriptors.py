import numpy as np
import pytest

from lobule.core.descriptors import LesionDescriptors
from lobule.measure.descriptors import describe_lesion
from lobule.processing.components import create_patch
from lobule.processing.scan_area import create_full_image_area

ROWS, COLUMNS = np.indices((300, 400))
ELLIPSE = np.hypot((COLUMNS - 200) / 60, (ROWS - 100) / 30) <= 1


def describe_mask(mask, gray=None, spacing=(1, 1)):
    gray = np.where(mask, 45, 95) if gray is None else gray
    return describe_lesion(gray.astype(np.uint8), create_patch(mask), create_full_image_area(gray), spacing)


def test_describe_lesion_measures_a_uniform_ellipse():
    descriptors = describe_mask(ELLIPSE)
    assert (descriptors.shape, descriptors.margin) == ("oval", "circumscribed")
    assert descriptors.posterior_features == "none"
    assert (descriptors.solidity, descriptors.ellipse_overlap) == pytest.approx((1, 1), abs=0.03)
    assert (descriptors.axis_ratio, descriptors.echo_ratio) == pytest.approx((2, 0.5), abs=0.03)
    assert (descriptors.echo_heterogeneity, descriptors.posterior_ratio) == pytest.approx((0, 1), abs=0.01)


def test_describe_lesion_uses_the_pixel_aspect_ratio():
    assert describe_mask(ELLIPSE, spacing=(0.2, 0.1)).shape == "round"


def test_describe_lesion_labels_a_star_as_irregular():
    angle = np.arctan2(ROWS - 100, COLUMNS - 200)
    descriptors = describe_mask(np.hypot(ROWS - 100, COLUMNS - 200) < 40 + 14 * np.sin(6 * angle))
    assert (descriptors.shape, descriptors.margin) == ("irregular", "not circumscribed")


def test_margin_sharpness_is_lower_for_a_gradual_boundary():
    gradual = 45 + 50 * np.clip(np.hypot((COLUMNS - 200) / 60, (ROWS - 100) / 30) - 0.5, 0, 1)
    assert describe_mask(ELLIPSE, gradual).margin_sharpness < 0.5 * describe_mask(ELLIPSE).margin_sharpness


@pytest.mark.parametrize(("level", "expected"), [(35, "shadowing"), (195, "enhancement")])
def test_describe_lesion_labels_posterior_features(level, expected):
    gray = np.where((np.abs(COLUMNS - 200) < 58) & (ROWS > 100), level, 95)
    descriptors = describe_mask(ELLIPSE, np.where(ELLIPSE, 45, gray))
    assert descriptors.posterior_features == expected
    assert descriptors.posterior_ratio == pytest.approx((level + 5) / 100, abs=0.02)


def test_posterior_features_are_none_at_the_bottom_of_the_scan():
    descriptors = describe_mask(ELLIPSE[:131])
    assert (descriptors.posterior_features, descriptors.posterior_ratio) == (None, None)
    assert descriptors.shape == "oval"


def test_describe_lesion_returns_no_values_for_a_few_pixels():
    assert describe_mask(np.hypot(ROWS - 9, COLUMNS - 9) < 2) == LesionDescriptors()
