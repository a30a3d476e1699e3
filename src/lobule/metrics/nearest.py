"""Nearest-neighbor distances between two sets of pixels of one grid."""

import math

import cv2
import numpy as np

from lobule.core.grid import Array

MAX_PIXELS_PER_POINT = 100  # Above this, a k-d tree is faster than a distance map of the bounding box.
SPACING_TOLERANCE = 1e-5  # Relative. Smaller differences are rounding errors of an oblique grid.
MAX_MAP_WIDTH = 1024  # In pixels. Far above this, OpenCV's float32 cannot resolve squared distances.


def compute_nearest_distances(points: Array, targets: Array, spacing: tuple[float, ...]) -> Array:
    """Return each point's distance to `targets` in units of `spacing`. Both are (axes, count) indices."""
    low = np.minimum(points.min(axis=1), targets.min(axis=1))[:, None]
    shape = np.maximum(points.max(axis=1), targets.max(axis=1)) + 1 - low[:, 0]
    # The axis whose spacing differs most from the others goes first.
    order = sorted(range(len(spacing)), key=lambda axis: -abs(spacing[axis] - sorted(spacing)[1]))
    *slice_spacing, row_spacing, column_spacing = (spacing[axis] for axis in order)
    dense = (
        shape.prod() <= MAX_PIXELS_PER_POINT * (points.shape[1] + targets.shape[1])
        and shape.max() <= MAX_MAP_WIDTH
    )
    if dense and math.isclose(row_spacing, column_spacing, rel_tol=SPACING_TOLERANCE):
        size = (1, *shape[order])[-3:]
        flat_points, flat_targets = (
            np.ravel_multi_index((indices - low)[order], size[-len(order) :]) for indices in (points, targets)
        )
        return row_spacing * np.sqrt(
            _compute_squared_distances(
                flat_points, flat_targets, size, slice_spacing[0] / row_spacing if slice_spacing else 1
            )
        )
    from scipy.spatial import KDTree

    tree = KDTree(targets.T * spacing, leafsize=32, balanced_tree=False, compact_nodes=False)
    return tree.query(points.T * spacing)[0]


def _compute_squared_distances(
    points: Array, targets: Array, shape: tuple[int, ...], thickness: float
) -> Array:
    """Squared, in pixels, between flat indices. OpenCV maps each plane, whose pixels must be square."""
    non_targets = np.ones(shape, np.uint8)
    non_targets.ravel()[targets] = 0
    # A plane with no target stands at each end, for the steps that leave the box.
    maps = np.empty((len(non_targets) + 2, *shape[1:]), np.float32)
    maps[0] = maps[-1] = np.inf
    for plane, squares in zip(non_targets, maps[1:-1], strict=True):
        if plane.all():
            squares[:] = np.inf
        else:
            np.rint(np.square(cv2.distanceTransform(plane, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)), out=squares)
    flat, stride = maps.ravel(), maps[0].size
    offsets = points + stride
    best = flat[offsets].astype(np.float64)
    pending = np.arange(len(points))
    # Outwards a plane at a time, until the planes are further than the best so far.
    for step in range(1, len(non_targets)):
        squared_offset = (step * thickness) ** 2
        if not len(pending := pending[best[pending] > squared_offset]):
            break
        pending_offsets = offsets[pending]
        above, below = (flat.take(pending_offsets + sign * step * stride, mode="clip") for sign in (1, -1))
        best[pending] = np.minimum(best[pending], np.minimum(above, below) + np.float64(squared_offset))
    return best
