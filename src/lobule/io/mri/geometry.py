"""The geometry of MRI volumes: comparing two, and completing a header that lacks it."""

from dataclasses import replace

import numpy as np

from lobule.core.grid import Grid
from lobule.core.limits import MIN_PIXEL_MM, find_volume_problem
from lobule.core.mri import AXIS_CODES, MriReadOptions
from lobule.io.volumes import Layout

MAX_TABLE_SHIFT_MM = 15  # Between the phases of one DCE series.


def is_same_slab(first: Grid, second: Grid) -> bool:
    """Return whether two grids can be phases of one series: the same voxels, at about the same position."""
    first, second = first.to_canonical(), second.to_canonical()
    has_same_steps = np.allclose(first.affine[:3, :3], second.affine[:3, :3], atol=0.02)
    # A series that lacks its last slices still belongs, so that it is reported and not silently omitted.
    has_same_plane = np.count_nonzero(np.subtract(first.shape, second.shape)) <= 1
    shift_mm = np.linalg.norm(first.compute_corners() - second.compute_corners(), axis=1).min()
    return bool(has_same_steps and has_same_plane and shift_mm <= MAX_TABLE_SHIFT_MM)


def complete_geometry(layout: Layout, options: MriReadOptions) -> Layout:
    """Return `layout` with any missing spacing or orientation from `options`, or else with a `problem`."""
    if layout.has_spacing and layout.has_orientation:
        return layout
    missing = {}
    if not layout.has_spacing and options.voxel_size_mm is None:
        missing["voxel size"] = "--voxel-size-mm X Y Z"
    if not layout.has_orientation and options.orientation is None:
        missing["orientation"] = "--orientation CODE, such as RAS"
    if missing:
        effect = "left cannot be told from right" if "orientation" in missing else "nothing can be measured"
        problem = (
            f"its header gives no {' or '.join(missing)} (the affine is absent or an identity), so {effect}; "
            f"save it with its geometry, or use {' and '.join(missing.values())}"
        )
        size_problem = find_volume_problem(layout.grid.shape, [MIN_PIXEL_MM] * 3)
        return replace(layout, problem=size_problem or problem)
    spacing = np.array(layout.grid.spacing[::-1])
    directions = layout.grid.affine[:3, :3] / spacing
    if not layout.has_spacing:
        spacing = np.array(options.voxel_size_mm)
    if not layout.has_orientation and options.orientation:
        codes = [AXIS_CODES[letter] for letter in options.orientation.upper()]
        directions = np.column_stack([sign * np.eye(3)[axis] for axis, sign in codes])
    # The true origin is unknown. A bilateral scan is centred on the midline, so the centre stands for it.
    affine = np.eye(4)
    affine[:3, :3] = directions * spacing
    affine[:3, 3] = -affine[:3, :3] @ (np.array(layout.grid.shape[::-1]) - 1) / 2
    grid = Grid(layout.grid.shape, affine)
    return replace(layout, grid=grid, problem=find_volume_problem(grid.shape, grid.spacing))
