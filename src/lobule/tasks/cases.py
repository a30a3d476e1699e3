"""Manifest rows opened for a task: the input, and the references on the grid of the outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.core.ultrasound import UltrasoundStudy
from lobule.datasets.manifest import CHANNELS, ManifestRow
from lobule.datasets.samples import (
    has_weak_label,
    is_crop,
    load_mri_channels,
    read_channels,
    read_label,
    read_phases,
    read_study,
)
from lobule.processing.intensity import to_gray
from lobule.processing.preprocess.slices import as_volume, get_reference_channel
from lobule.processing.preprocess.volume import to_slice_stack
from lobule.processing.resampling import resample_image
from lobule.processing.scan_area import create_scan_mask
from lobule.tasks.inputs import get_output_grid, select_frame_index
from lobule.tasks.outputs import PredictOptions, Study


def load_study_channels(study: Study, names: Sequence[str], options: PredictOptions) -> dict[str, Image]:
    """Load the channels `names` of an MRI study, or one ultrasound frame as the channel `image`."""
    if isinstance(study, UltrasoundStudy):
        return {"image": as_volume(to_gray(study.frame(select_frame_index(study, options.frame_index))))}
    return load_mri_channels(study, names, options.mri)


class Case(ABC):
    """One opened manifest row.

    Attributes:
        row: The manifest row.
        grid: The grid of the predicted and the reference masks.
    """

    row: ManifestRow
    grid: Grid

    @abstractmethod
    def load_image(self) -> Array:
        """Load the image that figures show, on `grid`."""

    def get_study(self) -> Study:
        """Return the study that a model predicts from.

        Raises:
            InputError: If the case is not a whole study.
        """
        raise InputError("the model takes a whole study, but this case is 2D", f"case {self.row.case}")

    def load_display_image(self) -> Array:
        """Return the image for overlays, without any text that could identify the patient."""
        return self.load_image()

    def load_export_channels(self) -> dict[str, Image]:
        """Load the images that `lobule dataset export` writes, by channel name, on one grid."""
        return {"image": Image(self.load_image(), self.grid)}

    def read_mask(self, column: str) -> Array:
        """Return the read-only, boolean reference mask in `column`, on `grid`. It is empty without a file."""
        if column not in self._masks:
            self._masks[column] = self._load_mask(column)
            self._masks[column].flags.writeable = False
        return self._masks[column]

    @cached_property
    def _masks(self) -> dict[str, Array]:
        return {}

    def _load_mask(self, column: str) -> Array:
        return self.row.read_mask(self.grid, column)

    def read_slice_labels(self, column: str) -> Array:
        """Read whether each slice intersects the reference mask in `column`."""
        return np.asarray(to_slice_stack(self.read_mask(column), self.grid).any(axis=(1, 2)))


class UltrasoundCase(Case):
    """A still ultrasound image."""

    def __init__(self, row: ManifestRow) -> None:
        self.row = row
        self.study = row.read_still()
        self.grid = self.study.grid

    def get_study(self) -> Study:
        return self.study

    def load_image(self) -> Array:
        return to_gray(self.study.frame(0))

    def load_display_image(self) -> Array:
        gray = self.load_image()
        return gray * create_scan_mask(gray, self.study.regions)

    def load_export_channels(self) -> dict[str, Image]:
        return {"ultrasound": Image(self.load_image(), self.grid)}


class MriCase(Case):
    """An MRI study, on the grid of its first post-contrast phase or, without DCE, of its T1."""

    def __init__(self, row: ManifestRow) -> None:
        if is_crop(row):
            raise InputError(
                "this task takes a whole MRI study, but the case is one slice", f"case {row.case}"
            )
        self.row = row
        self.study = read_study(row)
        self.grid = get_output_grid(self.study)

    def get_study(self) -> Study:
        return self.study

    def load_image(self) -> Array:
        has_dce = self.study.phases and not self.study.dce_problem
        return (
            (self.study.phases[1].volume if has_dce else self.study.get_anatomical_volume()[1]).load().array
        )

    def _load_mask(self, column: str) -> Array:
        return read_label(self.row, column, self.grid).array > 0


class DceCase(MriCase):
    """An MRI study that has DCE phases."""

    def __init__(self, row: ManifestRow) -> None:
        super().__init__(row)
        self.study.require_phases()

    def load_export_channels(self) -> dict[str, Image]:
        return _load_phase_channels(self.row)


class AnatomyCase(MriCase):
    """An MRI study, on the grid of its pre-contrast or T1 volume."""

    def __init__(self, row: ManifestRow) -> None:
        super().__init__(row)
        self.series, self.volume = self.study.get_anatomical_volume()
        self.grid = self.volume.grid

    def load_image(self) -> Array:
        return self.volume.load().array

    def load_export_channels(self) -> dict[str, Image]:
        return {"T1": self.volume.load()}


class CropCase(Case):
    """One MRI slice, as one image file for each channel. Without a mask, its box is the reference."""

    def __init__(self, row: ManifestRow) -> None:
        name = get_reference_channel([name for name in CHANNELS if name in row.paths])
        self.row = row
        self._image = read_channels(row, [name])[name]
        spacing = self._image.grid.spacing[1:] if row.spacing_mm else None
        self.grid = Grid.from_plane(self._image.grid.shape[1:], spacing)

    def load_image(self) -> Array:
        return self._image.array[0]

    def load_export_channels(self) -> dict[str, Image]:
        return _load_phase_channels(self.row)

    def _load_mask(self, column: str) -> Array:
        mask = self.row.read_mask(self.grid, column)
        if has_weak_label(self.row) and self.row.box is not None:
            mask[self.row.box.intersect(Box.from_shape(mask.shape)).slices] = True
        return mask


def _load_phase_channels(row: ManifestRow) -> dict[str, Image]:
    pre, early, late = read_phases(row)
    return {"pre": resample_image(pre, early.grid), "early": early, "late": resample_image(late, early.grid)}
