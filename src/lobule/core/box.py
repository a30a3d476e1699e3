"""Rectangles in pixels."""

from typing import NamedTuple, Self

import numpy as np

from lobule.core.grid import Array


class Box(NamedTuple):
    """Columns `x0` to `x1` and rows `y0` to `y1`, with the ends excluded and the origin at the top left."""

    x0: int
    y0: int
    x1: int
    y1: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> Self:
        """Return the box that covers an array of `shape`."""
        return cls(0, 0, shape[1], shape[0])

    @classmethod
    def from_mask(cls, mask: Array) -> Self:
        """Return the bounding box of `mask`, which must not be empty."""
        columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
        return cls(int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)

    @classmethod
    def from_corners(cls, xa: float, ya: float, xb: float, yb: float) -> Self:
        """Return the box between any two opposite corners, rounded to pixels."""
        return cls(round(min(xa, xb)), round(min(ya, yb)), round(max(xa, xb)), round(max(ya, yb)))

    @property
    def width(self) -> int:
        return max(0, self.x1 - self.x0)

    @property
    def height(self) -> int:
        return max(0, self.y1 - self.y0)

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y0, self.y1), slice(self.x0, self.x1)

    def intersect(self, other: "Box") -> "Box":
        x0, y0 = max(self.x0, other.x0), max(self.y0, other.y0)
        return Box(x0, y0, max(x0, min(self.x1, other.x1)), max(y0, min(self.y1, other.y1)))

    def shift(self, dx: int, dy: int) -> "Box":
        return Box(self.x0 + dx, self.y0 + dy, self.x1 + dx, self.y1 + dy)

    def relative_to(self, other: "Box") -> "Box":
        """Return this box in the coordinates of `other`, whose top left corner becomes the origin."""
        return self.shift(-other.x0, -other.y0)

    def scale(self, factor: float) -> "Box":
        """Return the box with its sides multiplied by `factor`, about its center."""
        dx, dy = round(self.width * (factor - 1) / 2), round(self.height * (factor - 1) / 2)
        return Box(self.x0 - dx, self.y0 - dy, self.x1 + dx, self.y1 + dy)
