"""A figure with a grid of images. They share one raster, since an axes for each is several times slower."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D

from lobule.core.grid import Array
from lobule.evaluation.figures import DPI, escape_label
from lobule.report.overlays import find_edge_contours

# In pixels.
IMAGE_SIZE = 220
TITLE_HEIGHT = 22
GAP = 8
HEATMAP_OPACITY = 0.55


@dataclass(frozen=True, eq=False)
class ImagePanel:
    """One image of a grid.

    Attributes:
        title: The text above it.
        image: A 2D array.
        contours: Each mask, of the image's shape, with its color.
        heatmap: A 2D array of any shape, stretched over the image.
        colormap: The Matplotlib colormap of `image`.
        aspect: A pixel's height divided by its width.
        marker: A point to mark, as (x, y) fractions of the image.
    """

    title: str
    image: Array
    contours: Sequence[tuple[Array, Any]] = ()
    heatmap: Array | None = None
    colormap: str = "gray"
    aspect: float = 1
    marker: Sequence[float] | None = None


class _Raster(Artist):
    """RGBA pixels that fill a figure one to one. `Figure.figimage` would resample them."""

    def __init__(self, pixels: Array) -> None:
        super().__init__()
        self._pixels = pixels

    def draw(self, renderer: RendererBase) -> None:
        renderer.draw_image(renderer.new_gc(), 0, 0, self._pixels[::-1])


def plot_images(
    panels: Sequence[ImagePanel],
    column_count: int,
    size: int = IMAGE_SIZE,
    min_size: tuple[int, int] = (0, 0),
) -> Figure:
    """Plot `panels` in squares of `size` pixels, at the top left of at least (width, height) `min_size`."""
    column_count = min(column_count, len(panels))
    cell_size = np.array([size + GAP, size + GAP + TITLE_HEIGHT])
    grid_size = cell_size * (column_count, math.ceil(len(panels) / column_count))
    figure_size = np.maximum(grid_size, min_size)
    figure = Figure(figsize=tuple((figure_size + 0.5) / DPI), dpi=DPI)  # Rendering truncates the size.
    raster = np.full((*figure_size[::-1], 4), 255, np.uint8)
    display_transform = Affine2D().scale(1, -1).translate(0, figure_size[1])
    for index, panel in enumerate(panels):
        pixels = _colorize_panel(panel, size)
        extent = np.array(pixels.shape[1::-1])
        cell_origin = cell_size * divmod(index, column_count)[::-1]
        left, top = origin = cell_origin + (GAP // 2, TITLE_HEIGHT) + (size - extent) // 2
        raster[top : top + extent[1], left : left + extent[0]] = pixels
        fraction_transform = Affine2D().scale(*extent).translate(*origin) + display_transform
        index_transform = (
            Affine2D().translate(0.5, 0.5).scale(*1 / np.array(panel.image.shape[::-1])) + fraction_transform
        )
        for mask, color in panel.contours:
            contours = find_edge_contours(mask)
            figure.add_artist(
                PolyCollection(contours, facecolor="none", edgecolor=color, transform=index_transform)
            )
        if panel.marker is not None:
            x, y = panel.marker
            figure.add_artist(Line2D([x], [y], color="c", marker="+", transform=fraction_transform))
        title = escape_label(panel.title)
        figure.text(left + extent[0] / 2, top - 6, title, size=8, ha="center", transform=display_transform)
    figure.add_artist(_Raster(raster))
    return figure


def _colorize_panel(panel: ImagePanel, size: int) -> Array:
    """Return the panel's image and heatmap as RGBA, with a longer side of `size` pixels."""
    extent = np.multiply(panel.image.shape[::-1], (1, panel.aspect))
    width, height = np.maximum(1, extent * size / extent.max()).round().astype(int).tolist()

    def colorize_array(
        array: Array, colormap: str, percentiles: tuple[float, float], interpolation: int
    ) -> Array:
        values = array.astype(np.float32)
        resized = cv2.resize(values, (width, height), interpolation=interpolation)
        fractions = np.ma.getdata(Normalize(*np.percentile(values, percentiles))(resized))
        return np.asarray(colormaps[colormap](fractions, bytes=True))

    pixels = colorize_array(panel.image, panel.colormap, (0.2, 99.8), cv2.INTER_AREA)
    if panel.heatmap is None:
        return pixels
    heatmap = colorize_array(panel.heatmap, "inferno", (0, 100), cv2.INTER_LINEAR)
    return cv2.addWeighted(heatmap, HEATMAP_OPACITY, pixels, 1 - HEATMAP_OPACITY, 0)
