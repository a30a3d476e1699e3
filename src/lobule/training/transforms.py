"""Spatial transforms for augmentation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def interpolate_knots(knots: Tensor, size: Sequence[int]) -> Tensor:
    """Interpolate values at control points, of shape (batch, channels, *knots), linearly to `size`."""
    mode = "bilinear" if len(size) == 2 else "trilinear"
    return F.interpolate(knots, tuple(size), mode=mode, align_corners=True)


def create_sampling_grid(
    matrix: Tensor, offset: Tensor, size: Sequence[int], displacement: Tensor | None = None
) -> Tensor:
    """Create an affine and elastic grid for `grid_sample` with `align_corners=False`.

    The output pixel at `point` samples the source at `matrix @ (point + displacement) + offset`. Coordinates
    are ordered (x, y[, z]) and run from −1 to 1 across each image.

    Args:
        matrix: Shape (batch, n, n), where n is 2 or 3.
        offset: Shape (batch, n).
        size: The output's shape, slowest axis first.
        displacement: Elastic displacements at evenly spaced control points, shape (batch, *knots, n).

    Returns:
        The grid, of shape (batch, *size, n).
    """
    dimension_count = len(size)
    # The map is linear between control points, so it is evaluated there and interpolated.
    knot_counts = [2] * dimension_count if displacement is None else displacement.shape[1:-1]
    axes = [
        torch.linspace(-1, 1, knot_count, device=matrix.device) * (1 - 1 / length)
        for knot_count, length in zip(knot_counts, size, strict=True)
    ]
    points = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], dim=-1)[None]
    if displacement is not None:
        points = points + displacement
    knots = points.flatten(1, -2) @ matrix.transpose(1, 2) + offset[:, None]
    knots = knots.view(len(matrix), *knot_counts, dimension_count)
    return interpolate_knots(knots.movedim(-1, 1), size).movedim(1, -1)
