"""How large an input may be. Readers check what a header claims before they allocate anything.

docs/limits.md lists these, and a test keeps the two in agreement.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from lobule.core.errors import InputError


@dataclass(frozen=True)
class Limit:
    """The largest accepted count of `unit`."""

    maximum: int
    unit: str

    def require(self, actual: float, source: object = None) -> None:
        """Raise an `InputError` about `source` if `actual` exceeds `maximum`."""
        if actual > self.maximum:
            raise InputError(f"past the limit of {self.maximum:,} {self.unit}, with {actual:,.0f}", source)


PIXELS = Limit(80_000_000, "pixels in an image or slice")
VOXELS = Limit(500_000_000, "voxels in a volume")
FRAMES = Limit(10_000, "frames or volumes in a file")
VALUES = Limit(4_000_000_000, "pixels in a file")
EXTENT = Limit(1_000, "mm across a volume")
FILES = Limit(10_000_000, "files in a directory or zip")
FILE_BYTES = Limit(8_000_000_000, "bytes in an unpacked file")
ZIP_BYTES = Limit(4_000_000_000_000, "bytes in an unpacked zip")
DEFLATED_BYTES = Limit(1_000_000_000, "bytes in an unpacked deflated DICOM file")
BUFFERED_MEMBER_BYTES = Limit(250_000_000, "bytes in a bzip2 or LZMA zip member")
TEXT_BYTES = Limit(250_000_000, "bytes in a table, recipe, card or sidecar")
ROWS = Limit(1_048_576, "rows in a table")
CELLS = Limit(10_000_000, "cells in a table")
MIN_PIXEL_MM = 0.002
MAX_PIXEL_MM = 100


def require_frames(count: int, rows: int, columns: int) -> None:
    """Raise `InputError` if a file's `count` frames of `rows` by `columns` pixels exceed a limit."""
    PIXELS.require(rows * columns)
    FRAMES.require(count)
    VALUES.require(count * rows * columns)


def require_pixel_size(spacing: Sequence[float]) -> None:
    """Raise `InputError` if a value in `spacing` is not a possible pixel size in millimetres."""
    for size in spacing:
        if not MIN_PIXEL_MM <= size <= MAX_PIXEL_MM:
            raise InputError(
                f"expected a pixel size from {MIN_PIXEL_MM} to {MAX_PIXEL_MM} mm, found {size:.4g}; "
                "it may be in another unit"
            )


def find_volume_problem(shape: Sequence[int], spacing: Sequence[float]) -> str | None:
    """Return the limit that a volume exceeds, if any. Resampling turns a wrong spacing into a huge size."""
    try:
        PIXELS.require(prod(shape[1:]))
        VOXELS.require(prod(shape))
        require_pixel_size(spacing[1:])
        EXTENT.require(max((size - 1) * step for size, step in zip(shape, spacing, strict=True)))
    except InputError as error:
        return error.cause
    return None
