"""The intermediate results of an MRI analysis, retained so that edits repeat none of the expensive steps."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Self

from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.core.mri import MriOptions, MriStudy, Series, Volume
from lobule.measure.artifacts import UnsuppressedFat, find_unsuppressed_fat, measure_misalignment
from lobule.measure.ftv import FtvVoxels
from lobule.measure.kinetics import PhaseSelection, select_phases
from lobule.processing.filters import find_mask_window
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.tasks.breast_density import Breasts
from lobule.tasks.dce_lesion import CONTEXT_MM, read_phase_windows

if TYPE_CHECKING:
    from lobule.io.dicom.origin import Origin

Window = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class RegisteredPhases:
    """The selected DCE phases around the breasts, on a window of the first post-contrast grid."""

    selection: PhaseSelection
    images: dict[int, Image]  # by phase index
    motion_mm: dict[int, float]  # by phase index; empty without motion correction

    @classmethod
    def from_study(
        cls, study: MriStudy, options: MriOptions, breasts: Breasts, lesions: LabelMap | None = None
    ) -> Self:
        """Read and register the window that contains `breasts` and `lesions`."""
        phases = study.require_phases()
        selection = select_phases([phase.time for phase in phases], options.early, options.late)
        grid = phases[1].volume.grid
        window = compute_bounding_slices(breasts.coarse, grid, CONTEXT_MM)
        if lesions is not None and lesions.array.any():
            window = merge_windows(window, compute_bounding_slices(lesions, grid))
        images, motion_mm = read_phase_windows(phases, selection.indices, window, options.correct_motion)
        return cls(selection, images, motion_mm)

    @property
    def grid(self) -> Grid:
        return self.images[1].grid

    @property
    def selected_images(self) -> list[Image]:
        """The pre-contrast, early and any late phase."""
        return [self.images[index] for index in dict.fromkeys(self.selection.indices)]

    def contains_mask(self, mask: LabelMap) -> bool:
        """Return whether every foreground voxel of `mask` lies within the window."""
        if not mask.array.any():
            return True
        return self.grid.contains_points(mask.grid.crop(find_mask_window(mask.array)).compute_corners())


@dataclass(frozen=True, eq=False)
class MriContext:
    """All that the measurements depend on, apart from the FGT and lesion masks."""

    study: MriStudy
    options: MriOptions
    series: Series  # the series of `anatomy`
    anatomy: Image
    origin: "Origin | None"  # the DICOM images that the SEG refers to
    breasts: Breasts
    phases: RegisteredPhases | None  # None without a usable DCE series
    # FTV is measured on the phases as acquired, so each box costs a read from disk.
    ftv_cache: dict[tuple[float, ...], tuple[Window, FtvVoxels]] = field(default_factory=dict)

    @cached_property
    def unsuppressed_fat(self) -> UnsuppressedFat:
        """Where `anatomy`, if it is fat-suppressed, shows bright fat."""
        return find_unsuppressed_fat(self.anatomy, self.breasts.coarse)

    @cached_property
    def misalignment_mm(self) -> dict[int, float]:
        """The displacement that remains between the phases, by the side's label."""
        return measure_misalignment(self.phases.selected_images, self.breasts.coarse) if self.phases else {}


def merge_windows(first: Window, second: Window) -> Window:
    """Return the smallest window that contains both."""
    return tuple(
        slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


def get_origin(volume: Volume) -> "Origin | None":
    """Return the DICOM images of `volume`, or None if it is not from DICOM."""
    if not volume.headers:
        return None
    from lobule.io.dicom.origin import create_slice_origin

    return create_slice_origin(volume.headers)
