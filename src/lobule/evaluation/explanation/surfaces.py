"""Masks of volumes, drawn as surfaces in patient space."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.processing.resampling import resample_image

MAX_CELL_COUNT = 48  # Along the longest axis. More would take minutes to draw.


def plot_surfaces(masks: Mapping[str, tuple[Image, str]]) -> Figure:
    """Plot each (mask, color) under its title, at one scale. The masks share a grid and are not all empty."""
    grid = next(iter(masks.values()))[0].grid
    union = Image(np.any([mask.array for mask, _ in masks.values()], axis=0), grid)
    window = grid.to_canonical().crop(compute_bounding_slices(union, grid.to_canonical(), 2))
    coarse = window.with_spacing((max(np.multiply(window.spacing, window.shape)) / MAX_CELL_COUNT,) * 3)
    low, high = coarse.compute_corners().min(axis=0), coarse.compute_corners().max(axis=0)
    figure = Figure(figsize=(5 * len(masks), 4.5), layout="constrained")
    for index, (title, (mask, color)) in enumerate(masks.items(), 1):
        axes = figure.add_subplot(1, len(masks), index, projection="3d")
        faces = _compute_faces(resample_image(LabelMap(mask.array > 0, grid), coarse).array)
        if len(faces):
            axes.add_collection(
                Poly3DCollection(coarse.to_patient(faces), facecolors=color, shade=True, antialiased=False)
            )
        axes.set(title=title, xlabel="to the left, mm", ylabel="to the back", zlabel="to the head")
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), zlim=(low[2], high[2]), aspect="equal")
    return figure


def _compute_faces(mask: Array) -> Array:
    """Return the four corners of each boundary face of `mask`, as (column, row, slice)."""
    padded, faces = np.pad(mask.T, 1).astype(np.int8), []
    square = np.array([[0, -0.5, -0.5], [0, 0.5, -0.5], [0, 0.5, 0.5], [0, -0.5, 0.5]])
    for axis in range(3):
        change, corners = np.diff(padded, axis=axis), np.roll(square, axis, axis=1)
        # The order of the corners sets a face's normal, and so its shading.
        for sign in (1, -1):
            faces.append(
                (np.argwhere(change == sign) - 1 + 0.5 * np.eye(3)[axis])[:, None] + corners[::-sign]
            )
    return np.concatenate(faces)
