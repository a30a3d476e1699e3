"""The boundary of a mask as marching squares or cubes draw it, with each vertex in the middle of an edge.

A cell is the 2×2 or 2×2×2 pixels around a corner. Its code has a bit for each pixel, in array order.
"""

from functools import cache

import numpy as np

from lobule.core.grid import Array


def extract_boundary(mask: Array, spacing: tuple[float, ...]) -> tuple[Array, Array]:
    """Return the corners that the boundary passes, as (axes, count), and its length or area at each."""
    start = []
    for axis in range(mask.ndim):
        indices = np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        start.append(indices[0])
        mask = mask[(slice(None),) * axis + (slice(indices[0], indices[-1] + 1),)]
    padded = np.zeros(np.add(mask.shape, 2), np.uint8)
    padded[(slice(1, -1),) * mask.ndim] = mask
    # Flat, so that each step is one run through memory. The padding keeps rows apart.
    codes = padded.ravel()
    for rank, stride in enumerate(padded.strides[::-1]):
        codes = codes[stride:] * np.uint8(2**2**rank) + codes[:-stride]
    cells = np.flatnonzero((codes != 0) & (codes != 2**2**mask.ndim - 1))
    corners = np.array(np.unravel_index(cells, padded.shape)) + np.array(start)[:, None]
    return corners, (_compute_cell_lengths if mask.ndim == 2 else _compute_cell_areas)(spacing)[codes[cells]]


def _compute_cell_lengths(spacing: tuple[float, ...]) -> Array:
    row_spacing, column_spacing = spacing
    lengths = np.full(16, np.hypot(row_spacing, column_spacing) / 2)  # a corner cut off
    lengths[[0b0110, 0b1001]] *= 2
    lengths[[0b0011, 0b1100]], lengths[[0b0101, 0b1010]] = column_spacing, row_spacing
    return lengths


def _compute_cell_areas(spacing: tuple[float, ...]) -> Array:
    faces = np.prod(spacing) / np.array(spacing)
    bevels = np.hypot(np.roll(faces, 1), np.roll(faces, 2))
    return _count_cell_triangles() @ np.concatenate([faces / 2, bevels / 4, [np.linalg.norm(faces) / 8]])


@cache
def _count_cell_triangles() -> Array:
    """For each code, how many halves of a face across each axis, halves of a bevel along each, and tips."""
    counts = np.zeros((256, 7))
    for code, (faces, bevels, tips) in enumerate(np.split(row, [3, 6]) for row in counts):
        # The surface cuts off each connected group of whichever voxels are fewer, inside or outside.
        minority_code = code if code.bit_count() <= 4 else 255 - code
        voxels = {voxel for voxel in range(8) if minority_code >> voxel & 1}
        # The axes along which each has a neighbour.
        links = {voxel: [axis for axis in range(3) if voxel ^ 4 >> axis in voxels] for voxel in voxels}
        while links:
            group = [min(links)]
            for voxel in group:
                group += [other for axis in links[voxel] if (other := voxel ^ 4 >> axis) not in group]
            axes = [links.pop(voxel) for voxel in group]
            flat = [axis for axis in range(3) if not any(axis in linked_axes for linked_axes in axes)]
            ends = [linked_axes[0] for linked_axes in axes if len(linked_axes) == 1]
            if len(group) == 1:
                tips += 1
            elif len(group) == 2:
                bevels[ends[0]] += 2
            elif flat:  # an L, or a whole square
                faces[flat] += len(group) - 2
                tips += 3 * (len(group) == 3)
            elif len(ends) == 3:  # a tripod, cut off by a hexagon
                tips += 6
            else:  # a zigzag
                bevels[ends] += 1
                tips += 4
    return counts
