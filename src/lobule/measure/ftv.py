"""Functional tumour volume (FTV), by the rule of the I-SPY trials."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.measure.kinetics import compute_percent_enhancement, compute_signal_enhancement_ratio

Voi = Sequence[float]  # Two opposite corners, (x0, y0, z0, x1, y1, z1), in LPS millimetres.

FACE_TOLERANCE_MM = 1e-3  # A voxel whose centre lies on a face of a box is inside it.
# I-SPY 2's software keeps the background threshold as a whole stored value, which matters where one value
# is over 3% of it. The older trials' published counts, at thresholds above this, match the exact threshold.
MAX_ROUNDED_THRESHOLD = 30


@dataclass(frozen=True)
class FtvRule:
    """The thresholds of FTV.

    Attributes:
        background: The minimum pre-contrast signal, in percent of its 95th percentile within the box.
        min_pe: The minimum early percent enhancement.
        min_neighbors: How many of a voxel's 26 neighbours must pass both thresholds.
        min_ser: The minimum signal enhancement ratio.
        washout_ser: The signal enhancement ratio above which a voxel counts as washout.

    Raises:
        InputError: A value is out of range.
    """

    background: float = 60
    min_pe: float = 70
    min_neighbors: int = 4
    min_ser: float = 0
    washout_ser: float = 0.9

    def __post_init__(self) -> None:
        if not 0 <= self.min_neighbors <= 26:
            raise InputError(f"min_neighbors is {self.min_neighbors}; expected 0 to 26 neighbours")
        for name, value in vars(self).items():
            if not np.isfinite(value):
                raise InputError(f"{name} is {value}; expected a finite threshold")


@dataclass(frozen=True, eq=False)
class FtvVoxels:
    """The FTV mask, its washout subset, the SER (0 outside `mask`), and the background threshold used."""

    mask: Array
    washout: Array
    ser: Array
    background_level: float


def get_voi_corners(voi: Voi) -> Array:
    """Return the eight corners of `voi` as rows.

    Raises:
        InputError: `voi` is not six finite numbers.
    """
    if len(voi) != 6 or not np.isfinite(voi).all():
        raise InputError(f"expected a box of six finite numbers, X0 Y0 Z0 X1 Y1 Z1, found {list(voi)}")
    return np.reshape(voi, (2, 3))[np.array(list(np.ndindex(2, 2, 2))), range(3)]


def create_voi_mask(grid: Grid, voi: Voi) -> Array:
    """Return the mask of the voxels of `grid` whose centres lie in `voi`."""
    corners = get_voi_corners(voi)
    mask = np.ones(grid.shape, bool)
    for axis, (low, high) in enumerate(zip(corners.min(axis=0), corners.max(axis=0), strict=True)):
        coordinates = grid.compute_coordinates(axis)
        mask &= (coordinates >= low - FACE_TOLERANCE_MM) & (coordinates <= high + FACE_TOLERANCE_MM)
    return mask


def count_neighbors(mask: Array) -> Array:
    """Return how many of each voxel's 26 neighbours are set in `mask`."""
    total = np.pad(mask, 1).view(np.uint8)
    for _ in range(3):
        total = np.moveaxis(total[:-2] + total[1:-1] + total[2:], 0, 2)
    return total - mask


def compute_background_level(values: Array, percent: float) -> float:
    """Return `percent` of the 95th percentile of `values`, rounded to a stored value if those are coarse."""
    level = percent / 100 * float(np.percentile(values, 95))
    # Rescaling multiplies the stored integers by a step, which the distinct values reveal.
    distinct = np.unique(values[values <= 2 * level]).astype(float)
    if len(distinct) < 2:
        return level
    step = float(np.diff(distinct).min())
    if level >= MAX_ROUNDED_THRESHOLD * step:
        return level
    stored = distinct / step
    is_quantized = np.allclose(stored, stored.round(), atol=0.01) and len(distinct) > np.ptp(stored) / 2 >= 4
    return round(level / step) * step if is_quantized else level


def select_ftv_voxels(
    pre: Array, early: Array, late: Array, box: Array, rule: FtvRule, omitted: Array | None = None
) -> FtvVoxels:
    """Apply `rule` within the mask `box`, and outside the mask `omitted`.

    The arrays must extend one voxel beyond `box`, because neighbours are counted before cropping to it.
    """
    level = compute_background_level(pre[box], rule.background)
    # Rescaled images meet a threshold exactly only to within rounding.
    is_enhancing = compute_percent_enhancement(pre, early) >= rule.min_pe - 1e-4
    candidates = (pre >= level * (1 - 1e-5)) & is_enhancing
    ser = compute_signal_enhancement_ratio(pre, early, late)
    mask = candidates & (count_neighbors(candidates) >= rule.min_neighbors) & box & (ser >= rule.min_ser)
    if omitted is not None:
        mask &= ~omitted
    return FtvVoxels(mask, mask & (ser > rule.washout_ser + 1e-6), np.where(mask, ser, 0), level)
