"""The breast region of an MRI study as 8-bit volumes on one canonical grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lobule.core.findings import MriLesion
from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.measure.kinetics import compute_subtraction
from lobule.processing.filters import dilate_volume
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.report.slices import apply_window, resample_region

MAX_VOXEL_COUNT = 6_000_000  # Four volumes of this size, as JPEG, take about half of a 15 MB report.
CROP_MARGIN_MM = 12
PROJECTION_MARGIN_MM = 4
SUBSAMPLE = np.s_[::2, ::3, ::3]  # Sufficient for percentiles and centroids.
PHASE_NAMES = ("Pre-contrast", "Early", "Late")


def compute_display_grid(grid: Grid) -> Grid:
    """Return `grid` in canonical order, with its finest axes coarsened to fit `MAX_VOXEL_COUNT`."""
    canonical_grid = display_grid = grid.to_canonical()
    min_spacing = min(canonical_grid.spacing)
    while np.prod(display_grid.shape) > MAX_VOXEL_COUNT:
        min_spacing *= 1.05
        display_grid = canonical_grid.with_spacing(tuple(np.maximum(canonical_grid.spacing, min_spacing)))
    return display_grid


def crop_lesion_mask(lesion: MriLesion, mask: LabelMap) -> LabelMap:
    """Return the boolean mask of `lesion`, cropped from the label map `mask`."""
    lower, upper = np.reshape(lesion.box_mm, (2, 3))
    # On an oblique grid, two corners would not span the box.
    corners = lower + np.array(list(np.ndindex(2, 2, 2))) * (upper - lower)
    window = mask.grid.compute_window(corners, margin=1)
    return LabelMap(mask.array[window] == lesion.id, mask.grid.crop(window))


def find_interior_point(lesion: MriLesion, mask: LabelMap) -> Array:
    """Return the LPS position of the voxel of `lesion` nearest to its centroid, which may lie outside it."""
    lesion_mask = crop_lesion_mask(lesion, mask)
    positions = lesion_mask.grid.to_patient(np.argwhere(lesion_mask.array)[:, ::-1])
    return positions[np.linalg.norm(positions - lesion.centroid_mm, axis=1).argmin()]


@dataclass(frozen=True, eq=False)
class Scene:
    """Display volumes, each computed on first access.

    Attributes:
        anatomy: The volume that is displayed if there are no `phases`.
        breast: 1 for the right breast and 2 for the left.
        mask: Lesion ids, or None without DCE.
        phases: The pre-contrast, early and any late phase, on one grid around the breasts.
    """

    anatomy: Image
    breast: LabelMap
    mask: LabelMap | None
    phases: Sequence[Image]

    @cached_property
    def source_grid(self) -> Grid:
        """The acquired voxels around the breasts."""
        if self.phases:
            return self.phases[1].grid
        return self.anatomy.grid.crop(compute_bounding_slices(self.breast, self.anatomy.grid, CROP_MARGIN_MM))

    @cached_property
    def grid(self) -> Grid:
        """The grid of all arrays below."""
        return compute_display_grid(self.source_grid)

    @cached_property
    def breast_labels(self) -> Array:
        return resample_region(self.breast, self.grid)

    @cached_property
    def lesion_labels(self) -> Array:
        if self.mask is None:
            return np.zeros(self.grid.shape, np.uint8)
        return resample_region(self.mask, self.grid)

    @cached_property
    def intensities(self) -> list[Array]:
        """Each of `phases`, or `anatomy` if there are none."""
        return [resample_region(image, self.grid) for image in self.phases or [self.anatomy]]

    @cached_property
    def window_max(self) -> float:
        """The intensity displayed as white. The phases share it, so that enhancement is visible."""
        return max(self._compute_window_max(volume[SUBSAMPLE], 99.8) for volume in self.intensities)

    @cached_property
    def windowed_volumes(self) -> list[Array]:
        """`intensities` in 8 bits."""
        return [apply_window(volume, self.window_max) for volume in self.intensities]

    @cached_property
    def subtraction_window_max(self) -> float:
        """The difference between the early and the pre-contrast phase that is displayed as white."""
        pre_contrast, early = (volume[SUBSAMPLE] for volume in self.intensities[:2])
        # The pre-contrast level is a lower bound, so that a breast without enhancement is dark, not noisy.
        return max(
            self._compute_window_max(compute_subtraction(pre_contrast, early), 99.95),
            self._compute_window_max(pre_contrast, 99),
        )

    @cached_property
    def subtraction(self) -> Array:
        """The early minus the pre-contrast phase, in 8 bits."""
        return apply_window(compute_subtraction(*self.intensities[:2]), self.subtraction_window_max)

    @cached_property
    def masked_subtraction(self) -> Array:
        """`subtraction` within the breasts and lesions only: the heart would dominate a projection."""
        radius = self.grid.to_voxel_radius(PROJECTION_MARGIN_MM)
        return self.subtraction * dilate_volume((self.breast_labels | self.lesion_labels) > 0, radius)

    @cached_property
    def breast_centers(self) -> dict[str, Array]:
        """The LPS centroid of each imaged breast, by side."""
        grid = self.grid.crop(SUBSAMPLE)
        centers = {}
        for label, side in enumerate(("right", "left"), 1):
            indices = np.argwhere(self.breast_labels[SUBSAMPLE] == label)
            if len(indices):
                centers[side] = grid.to_patient(indices.mean(axis=0)[::-1])
        return centers

    @property
    def center(self) -> Array:
        """The mean of `breast_centers`, or the center of `grid` if there are none."""
        return np.mean(list(self.breast_centers.values()) or [self.grid.center], axis=0)

    @property
    def volumes_by_name(self) -> dict[str, Array]:
        """The 8-bit volumes that a viewer offers."""
        if not self.phases:
            return {"T1": self.windowed_volumes[0]}
        return dict(zip(PHASE_NAMES, self.windowed_volumes, strict=False)) | {"Subtraction": self.subtraction}

    def _compute_window_max(self, samples: Array, percentile: float) -> float:
        """Return the `percentile` of `samples` in the breasts, raised so that lesions do not saturate."""
        breast_samples = samples[self.breast_labels[SUBSAMPLE] > 0]
        lesion_samples = samples[self.lesion_labels[SUBSAMPLE] > 0]
        breast_level = np.percentile(breast_samples if len(breast_samples) else samples, percentile)
        lesion_level = np.percentile(lesion_samples, 98) if len(lesion_samples) else 0
        return float(max(breast_level, lesion_level))
