"""Preprocessing of the `scan_area` and `box` views, shared by training and inference."""

import cv2
import numpy as np

from lobule.core.box import Box
from lobule.core.grid import Array
from lobule.processing.components import Patch, crop_with_padding

POINT_SIGMA_FRACTION = 0.03  # Width of a point prompt's Gaussian, as a fraction of the view size.
POINT_AMPLITUDE = -3  # Negative, so that one channel encodes both points and boxes, which are +1.


def resize_image(array: Array, shape: tuple[int, int]) -> Array:
    """Resize to `shape` by area averaging on shrinking axes, as speckle aliases, and otherwise linearly."""
    reduced_size = (min(shape[1], array.shape[1]), min(shape[0], array.shape[0]))
    reduced = cv2.resize(array, reduced_size, interpolation=cv2.INTER_AREA)
    return cv2.resize(reduced, shape[::-1], interpolation=cv2.INTER_LINEAR)


def crop_scan_area(gray: Array, area: Patch) -> Array:
    """Return `gray` within the box of `area`, with zeros outside its mask."""
    pixels: Array = gray[area.box.slices] * area.mask
    return pixels


def create_box_channel(size: int, context: float | None) -> Array:
    """Return the prompt channel of a box enlarged by `context`: 1 inside the box. None gives all zeros."""
    channel = np.zeros((size, size), np.float32)
    if context is not None:
        channel[Box.from_shape(channel.shape).scale(1 / context).slices] = 1
    return channel


def create_point_channel(size: int, point: tuple[float, float]) -> Array:
    """Return the prompt channel of `point`, which is (x, y) in pixels of a `size` × `size` view."""
    distances = (np.arange(size) - np.array(point)[:, None]) / (POINT_SIGMA_FRACTION * size)
    column_weights, row_weights = np.exp(-0.5 * distances**2)
    return (POINT_AMPLITUDE * np.outer(row_weights, column_weights)).astype(np.float32)


def create_network_input(pixels: Array, window: Box, size: int, context: float | None) -> Array:
    """Return shape (1, 2, size, size): the gray levels in `window` from 0 to 1, and the box channel."""
    view = resize_image(crop_with_padding(pixels, window), (size, size)).astype(np.float32) / 255
    return np.stack([view, create_box_channel(size, context)])[None]


def create_point_input(pixels: Array, point: tuple[float, float], size: int) -> Array:
    """Return shape (1, 2, size, size): all of `pixels`, and the channel of the (x, y) `point` in them."""
    inputs = create_network_input(pixels, Box.from_shape(pixels.shape), size, None)
    x, y = (np.array(point) + 0.5) * size / pixels.shape[::-1] - 0.5
    inputs[0, 1] = create_point_channel(size, (x, y))
    return inputs
