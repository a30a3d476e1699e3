"""Random smooth fields and shapes, from which simulated anatomy is built."""

from collections.abc import Sequence

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.processing.filters import blur_volume
from lobule.processing.resampling import resample_image

Points = Sequence[Array]  # x, y and z in mm, each of any shape that broadcasts


def sample_noise(grid: Grid, size: float | tuple[float, float, float], rng: np.random.Generator) -> Array:
    """Return smooth noise of about unit variance, with features `size` mm across, or along (z, y, x)."""
    steps = np.broadcast_to(size, 3) / 2
    shape = np.ceil(np.multiply(grid.shape, grid.spacing) / steps).astype(int) + 3
    knots = blur_volume(rng.standard_normal(shape, np.float32), 0.8) * np.float32(5.5)
    return resample_image(Image(knots, grid.with_spacing(tuple(steps), tuple(shape))), grid).array


def compute_ellipsoid_distance(
    points: Points, center: Sequence[float], radii: Sequence[float], power: float = 2
) -> Array:
    """Return the approximate signed distance in mm, positive inside. A higher `power` flattens the sides."""
    scaled = [
        np.abs(axis - middle) / radius for axis, middle, radius in zip(points, center, radii, strict=True)
    ]
    norm = sum(coordinate**power for coordinate in scaled) ** (1 / power) + 1e-6
    slope = np.sqrt(
        sum(
            ((coordinate / norm) ** (power - 1) / radius) ** 2
            for coordinate, radius in zip(scaled, radii, strict=True)
        )
    )
    return np.asarray((1 - norm) / (slope + 1e-6), np.float32).clip(max=min(radii))


def blend_shapes(first: Array, second: Array, radius: float | Array) -> Array:
    """Return the union of two signed distance fields, with their crease rounded by `radius` mm."""
    return np.maximum(first, second) + np.maximum(radius - np.abs(first - second), 0) ** 2 / (4 * radius)


def compute_ramp(values: Array, low: float, high: float) -> Array:
    """Map `values` linearly from 0 at `low` to 1 at `high`, and clip."""
    return np.clip((values - np.float32(low)) * np.float32(1 / (high - low)), 0, 1)


def rasterize_tubes(grid: Grid, paths: Sequence[tuple[Array, float]]) -> Array:
    """Return each voxel's volume fraction of tubes. A path is dense LPS points and a radius in mm."""
    fractions = np.zeros(grid.shape, np.float32)
    spacing = np.array(grid.spacing[::-1])
    for points, radius in paths:
        voxel_radius = np.ceil(radius / spacing + 0.5).astype(int)
        offsets = np.array(list(np.ndindex(*(2 * voxel_radius + 1)))) - voxel_radius
        centers = grid.to_index(points)
        voxels = centers.round().astype(int)[:, None] + offsets
        # A thin vessel fills only part of a thick slice, but shows all across it.
        gaps = np.maximum(np.abs(voxels - centers[:, None]) * spacing - (spacing - spacing.min()) / 2, 0)
        values = np.clip((radius - np.linalg.norm(gaps, axis=2)) / spacing.min() + 0.5, 0, 1)
        values *= min(1, 2.5 * radius / spacing.max())
        valid = ((voxels >= 0) & (voxels < grid.shape[::-1])).all(axis=2)
        np.maximum.at(fractions, tuple(voxels[valid].T[::-1]), values[valid])
    return fractions
