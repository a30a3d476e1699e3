"""An ultrasound image or cine loop, as read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from lobule.core.box import Box
from lobule.core.grid import Array, Grid
from lobule.core.provenance import Scanner

Side = Literal["left", "right"]
Flag = Literal["doppler", "elastography", "split_screen"]


@dataclass(frozen=True)
class Region:
    """A part of the screen that the DICOM header declares as tissue."""

    box: Box
    spacing: tuple[float, float] | None  # (row, column) in millimeters


@dataclass(frozen=True, eq=False)
class UltrasoundStudy:
    """`frame(i)` decodes one frame on demand: 8-bit, gray (rows, columns) or RGB (rows, columns, 3)."""

    modality: ClassVar[str] = "ultrasound"

    grid: Grid
    frame: Callable[[int], Array]
    frame_count: int = 1
    name: str = "image"
    fingerprint: str = ""  # SHA-256 of the file
    regions: tuple[Region, ...] = ()
    side: Side | None = None
    flags: frozenset[Flag] = frozenset()
    warnings: tuple[str, ...] = ()
    origin: Any = field(default=None, repr=False)  # for DICOM input, the images that SEG and SR refer to
    scanner: Scanner = field(default_factory=Scanner)
    body_part: str = ""  # BodyPartExamined, else the anatomic region's meaning; in upper case

    @property
    def from_dicom(self) -> bool:
        return self.origin is not None

    def with_spacing(self, spacing_mm: float | None) -> Self:
        """Calibrate a file that carries no pixel size. The file's own calibration always wins."""
        if spacing_mm is None or self.grid.calibrated or any(region.spacing for region in self.regions):
            return self
        aspect = self.grid.spacing[0] / self.grid.spacing[1]
        return replace(self, grid=Grid.from_plane(self.grid.shape, (spacing_mm * aspect, spacing_mm)))

    def grid_at(self, box: Box) -> Grid:
        """Return the calibration within `box`. A zoomed panel has its own."""
        if not self.regions:
            return self.grid
        region = max(self.regions, key=lambda region: (region.box.intersect(box).area, -region.box.area))
        return Grid.from_plane(self.grid.shape, region.spacing) if region.spacing else self.grid
