"""Image geometry, without the array."""

from dataclasses import dataclass
from itertools import permutations
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from lobule.core.errors import InputError
from lobule.core.limits import VOXELS, require_pixel_size

Array = NDArray[Any]
Unit = Literal["mm", "px"]

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse


@dataclass(frozen=True, eq=False)
class Grid:
    """The shape and position of an image.

    `shape` is in array order: (rows, columns) or (slices, rows, columns). `affine` maps
    (column, row, slice, 1) to LPS millimeters, or to pixels if `calibrated` is false.
    """

    shape: tuple[int, ...]
    affine: Array
    calibrated: bool = True

    def __post_init__(self) -> None:
        affine = np.array(self.affine, dtype=np.float64)
        if len(self.shape) not in (2, 3) or min(self.shape) < 1:
            raise InputError(f"expected a 2D or 3D image, found shape {self.shape}")
        if affine.shape != (4, 4) or not np.isfinite(affine).all() or np.linalg.det(affine) == 0:
            raise InputError("the geometry is unusable: expected finite, non-zero spacing along each axis")
        affine.flags.writeable = False
        object.__setattr__(self, "affine", affine)
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))

    @classmethod
    def from_plane(cls, shape: tuple[int, ...], spacing: tuple[float, ...] | None = None) -> Self:
        """Create a 2D grid with (row, column) `spacing` in millimeters, or an uncalibrated one without it."""
        row, column = spacing or (1.0, 1.0)
        if min(row, column) <= 0:
            raise InputError(f"expected a pixel size above 0 mm, found {min(row, column)}")
        require_pixel_size((row, column))
        return cls(shape[:2], np.diag([column, row, 1.0, 1.0]), calibrated=spacing is not None)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between adjacent voxels, in array order."""
        return tuple(np.linalg.norm(self.affine[:3, : self.ndim], axis=0)[::-1].tolist())

    @property
    def voxel_size_mm(self) -> list[float] | None:
        """The spacing in (column, row, slice) order, rounded for reports; None if uncalibrated."""
        return [round(spacing, 4) for spacing in self.spacing[::-1]] if self.calibrated else None

    @property
    def unit(self) -> Unit:
        return "mm" if self.calibrated else "px"

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine))) / 1000

    @property
    def center(self) -> Array:
        return self.compute_corners().mean(axis=0)

    def to_voxels(self, mm: float) -> list[float]:
        """Convert a length to voxels along each array axis.

        The result is rounded, because files store 2 mm as 1.9999999 or 2.0000001.
        """
        return [round(mm / spacing, 3) for spacing in self.spacing]

    def to_voxel_radius(self, mm: float) -> list[int]:
        """Convert a length to whole voxels along each array axis."""
        return [round(voxels) for voxels in self.to_voxels(mm)]

    def to_patient(self, indices: Array) -> Array:
        """Convert (..., 3) indices in (column, row, slice) order to LPS points."""
        return indices @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_index(self, points: Array) -> Array:
        """Convert (..., 3) LPS points to continuous indices in (column, row, slice) order."""
        return (points - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T

    def to_itk_geometry(self) -> tuple[list[float], list[float], list[float]]:
        """Return ITK's origin, spacing and direction. A 2D grid keeps only its spacing."""
        spacing = list(self.spacing[::-1])
        if self.ndim == 2:
            return [0.0, 0.0], spacing, [1.0, 0.0, 0.0, 1.0]
        return self.affine[:3, 3].tolist(), spacing, (self.affine[:3, :3] / spacing).ravel().tolist()

    def compute_corners(self) -> Array:
        """Return the centers of the eight corner voxels, in LPS."""
        last_index = np.array([*self.shape[::-1], 1][:3]) - 1
        return self.to_patient(np.array(list(np.ndindex(2, 2, 2))) * last_index)

    def contains_points(self, points: Array) -> bool:
        """Return whether all (..., 3) LPS `points` lie within the voxels of a volume."""
        indices = self.to_index(points)
        return bool(((indices >= -0.5) & (indices <= np.subtract(self.shape[::-1], 0.5))).all())

    def matches(self, other: "Grid", voxels: float = 0.05) -> bool:
        """Return whether `other` has the same voxels in the same order, to a tolerance of `voxels`."""
        if self.shape != other.shape:
            return False
        offsets = self.to_index(other.compute_corners()) - self.to_index(self.compute_corners())
        return bool(np.abs(offsets).max() <= voxels)

    def to_canonical(self) -> "Grid":
        """Reorder the voxels so that columns, rows and slices run as closely as possible along L, P and S."""
        axes = self.affine[:3, :3] / np.linalg.norm(self.affine[:3, :3], axis=0)
        order = list(max(permutations(range(3)), key=lambda order: np.abs(axes[range(3), order]).sum()))
        is_flipped = axes[range(3), order] < 0
        size = np.array(self.shape[::-1])[order]
        affine = self.affine[:, [*order, 3]].copy()
        affine[:3, 3] += affine[:3, :3] @ (is_flipped * (size - 1))
        affine[:3, :3] *= np.where(is_flipped, -1, 1)
        return Grid(tuple(size[::-1]), affine, self.calibrated)

    def with_spacing(self, spacing: tuple[float, ...], shape: tuple[int, ...] | None = None) -> "Grid":
        """Return a 3D grid with the same center and axes, and the same extent unless `shape` is given.

        Raises:
            InputError: The voxel count would exceed the limit.
        """
        factors = np.divide(spacing, self.spacing)
        size = np.array(shape or np.maximum(1, np.ceil(self.shape / factors - 0.01)), float)
        if size.prod() > VOXELS.maximum:
            steps = "×".join(f"{step:.3g}" for step in spacing)
            raise InputError(
                f"resampled to {steps} mm it is past the limit of {VOXELS.maximum:,} {VOXELS.unit}; "
                "its spacing, or the model's, may be wrong"
            )
        affine = self.affine @ np.diag([*factors[::-1], 1])
        affine[:3, 3] = self.center - affine[:3, :3] @ ((size[::-1] - 1) / 2)
        return Grid(tuple(size), affine, self.calibrated)

    def crop(self, window: tuple[slice, ...]) -> "Grid":
        """Return the grid of `array[window]`, for a volume."""
        ranges = [range(size)[axis_slice] for size, axis_slice in zip(self.shape, window, strict=True)]
        transform = np.diag([*(axis_range.step for axis_range in ranges[::-1]), 1.0])
        transform[:3, 3] = [axis_range.start for axis_range in ranges[::-1]]
        return Grid(tuple(map(len, ranges)), self.affine @ transform, self.calibrated)

    def compute_window(self, points: Array, margin: int = 0) -> tuple[slice, ...]:
        """Return the slices of a volume that span LPS `points` plus `margin` voxels. They may be empty."""
        indices = self.to_index(points)[:, ::-1]
        starts = np.clip(np.floor(indices.min(axis=0)) - margin, 0, self.shape)
        stops = np.clip(np.ceil(indices.max(axis=0)) + margin + 1, 0, self.shape)
        return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))

    def compute_coordinates(self, axis: int) -> Array:
        """Return each voxel's LPS x, y or z, for `axis` 0, 1 or 2, as a read-only array."""
        indices = np.ogrid[tuple(slice(size) for size in self.shape)]
        steps, offset = self.affine[axis, 2::-1], self.affine[axis, 3]
        # Along an array axis with a step of 0, the values are broadcast and take no memory.
        terms = (step * index for step, index in zip(steps, indices, strict=True) if step)
        return np.broadcast_to(sum(terms, offset), self.shape)
