"""The size and position of a lesion in a volume."""

from functools import cache
from typing import NamedTuple

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.measure.ftv import count_neighbors

DIRECTION_COUNT = 2000  # over a hemisphere; the long axis is then underestimated by less than 0.1%


class SolidMeasurements(NamedTuple):
    volume_ml: float
    centroid_mm: list[float]
    long_axis: float
    short_axis: float
    box_mm: list[float]


@cache
def _create_directions() -> Array:
    """Return unit vectors on a Fibonacci lattice."""
    height = (np.arange(DIRECTION_COUNT) + 0.5) / DIRECTION_COUNT
    azimuth = np.arange(DIRECTION_COUNT) * np.pi * (3 - 5**0.5)
    radius = np.sqrt(1 - height**2)
    return np.column_stack([radius * np.cos(azimuth), radius * np.sin(azimuth), height])


def measure_solid(mask: Array, grid: Grid) -> SolidMeasurements:
    """Measure `mask`. The long axis is its greatest width, and the short axis the greatest across that."""
    centroid = grid.to_patient(np.array([axis.mean() for axis in np.nonzero(mask)[::-1]]))
    # Only surface voxels can be extreme in a direction.
    points = grid.to_patient(np.argwhere(mask & (count_neighbors(mask) <= 17))[:, ::-1]) - centroid

    def measure_widths(directions: Array) -> Array:
        extents = [np.ptp(points @ batch.T, axis=0) for batch in np.array_split(directions, 16)]
        # The surface passes through the centers of the voxels' outer faces.
        return np.concatenate(extents) + np.abs(directions @ grid.affine[:3, :3]).max(axis=1)

    lengths = measure_widths(_create_directions())
    normal_basis = np.linalg.svd(_create_directions()[None, lengths.argmax()])[2][1:]
    angles = np.linspace(0, np.pi, 96, endpoint=False)
    short_axis = measure_widths(np.column_stack([np.cos(angles), np.sin(angles)]) @ normal_basis).max()
    half_voxel = np.abs(grid.affine[:3, :3]).sum(axis=1) / 2
    box = np.concatenate([points.min(axis=0) - half_voxel, points.max(axis=0) + half_voxel]) + np.tile(
        centroid, 2
    )
    return SolidMeasurements(
        volume_ml=round(int(np.count_nonzero(mask)) * grid.voxel_ml, 3),
        centroid_mm=centroid.round(1).tolist(),
        long_axis=round(float(lengths.max()), 1),
        short_axis=round(float(short_axis), 1),
        box_mm=box.round(2).tolist(),
    )
