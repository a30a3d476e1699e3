import io

import numpy as np
import pytest
from PIL import Image

from lobule.core.box import Box
from lobule.evaluation.comparison.interval_plot import plot_intervals
from lobule.evaluation.figures import escape_label, get_series_color, render_png
from lobule.evaluation.image_grid import ImagePanel, plot_images
from lobule.metrics.statistics import Estimate


def render_pixels(figure):
    return np.asarray(Image.open(io.BytesIO(render_png(figure))), int)


def find_color(pixels, color):
    return Box.from_mask(np.abs(pixels - np.multiply(color[:3], 255)).max(axis=-1) < 40)


@pytest.mark.parametrize(("shape", "aspect"), [((40, 60), 1), ((600, 900), 1), ((30, 90), 2)])
def test_contour_and_marker_lie_on_their_pixels(shape, aspect):
    mask = np.zeros(shape, bool)
    mask[shape[0] // 10 : shape[0] // 2, shape[1] // 10 : shape[1] // 2] = True
    blank = ImagePanel("", np.zeros((5, 5)))

    def render_panel(**options):
        panel = ImagePanel("", mask, colormap="winter", aspect=aspect, **options)
        return render_pixels(plot_images([blank, blank, panel], 2))

    region = find_color(render_panel(), (0, 1, 0.5))
    assert region.width / region.height == pytest.approx(1.5, abs=0.08)
    assert find_color(render_panel(contours=[(mask, "red")]), (1, 0, 0)) == pytest.approx(region, abs=1)
    marker = Box.from_mask((render_panel(marker=(0.1, 0.1)) != render_panel()).any(axis=-1))
    assert ((marker.x0 + marker.x1) / 2, (marker.y0 + marker.y1) / 2) == pytest.approx(
        (region.x0, region.y0), abs=2
    )


def test_intervals_are_in_arm_order_and_to_scale():
    scores = [{"dice": Estimate(0.6, 0.5, 0.7, 9, 9)}, {"dice": Estimate(0.8, 0.7, 1.1, 9, 9)}]
    pixels = render_pixels(plot_intervals(["first", "second"], scores))
    first, second = (find_color(pixels, get_series_color(index)) for index in range(2))
    assert first.y1 < second.y0 and first.x1 == pytest.approx(second.x0, abs=3)
    assert second.width / first.width == pytest.approx(2, abs=0.05)


def test_intervals_allow_missing_values_and_any_label():
    scores = [{"dice": Estimate(0.0, None, None, 1, 1)}, {}]
    pixels = render_pixels(plot_intervals([escape_label(r"$\bad$"), "second"], scores))
    marker = find_color(pixels, get_series_color(0))
    assert marker.width == pytest.approx(marker.height, abs=1)
