"""Distances between the boundaries of masks."""

import math
from typing import NamedTuple

import numpy as np

from lobule.core.grid import Array
from lobule.metrics.cells import extract_boundary
from lobule.metrics.nearest import compute_nearest_distances


class Distances(NamedTuple):
    hausdorff: float
    hd95: float
    mean_distance: float


def compute_boundary_distances(prediction: Array, reference: Array, spacing: tuple[float, ...]) -> Distances:
    """In the units of `spacing`, in array order. One empty mask scores the image's diagonal."""
    if not (prediction.any() and reference.any()):
        fallback = (
            math.hypot(*np.multiply(reference.shape, spacing)) if prediction.any() or reference.any() else 0.0
        )
        return Distances(fallback, fallback, fallback)
    first, second = (extract_boundary(mask, spacing) for mask in (prediction, reference))
    directed = []
    for (corners, sizes), (targets, _) in ((first, second), (second, first)):
        distances = compute_nearest_distances(corners, targets, spacing)
        order = np.argsort(distances)
        covered = np.cumsum(sizes[order]) / sizes.sum()
        at_95 = order[min(int(np.searchsorted(covered, 0.95)), len(order) - 1)]
        directed.append((distances.max(), distances[at_95], distances @ sizes / sizes.sum()))
    directed_array = np.array(directed)
    return Distances(
        float(directed_array[:, 0].max()),
        float(directed_array[:, 1].max()),
        float(directed_array[:, 2].mean()),
    )
