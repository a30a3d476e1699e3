"""Image measurements for MRI quality control. They use the breast mask only as a region of interest."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.processing.filters import dilate_volume
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.processing.resampling import resample_image

SPACING_MM = 3.0  # Averaging to this voxel size suppresses noise.
AIR_RATIO = 0.4  # Air is darker than this fraction of suppressed fat.
UNSUPPRESSED_RATIO = 2.5  # Unsuppressed fat is at least this many times brighter than suppressed fat.
CENTRAL_RATIO = 1.4  # It is also this many times brighter than FGT.
MAX_SIDE_RATIO = 1.5  # The contrast of normal tissue differs between the sides by less than this.
BODY_FRACTION = 0.08  # The body's threshold, between the background and the 98th percentile.


class UnsuppressedFat(NamedTuple):
    """Where fat suppression failed."""

    area_cm2: dict[int, float]  # the affected subcutaneous area, by the side's label
    region: LabelMap  # boolean; the bright tissue within 12 mm of that area


class BodyShape(NamedTuple):
    """Properties of the body's axial sections."""

    width_mm: float  # median left-right extent
    ellipse_overlap: float  # median IoU with the ellipse of equal moments; 0 where the image cuts a side off
    concavity_mm: float  # depth of the anterior contour behind its convex hull, at the 90th percentile


def find_unsuppressed_fat(anatomy: Image, breast: LabelMap) -> UnsuppressedFat:
    """Find subcutaneous fat that is bright in the fat-suppressed volume `anatomy`.

    The layer from about 4 to 8 mm below the surface is fat nearly everywhere, so it should be darker than
    skin.
    """
    grid = breast.grid.to_canonical().with_spacing((SPACING_MM,) * 3)
    grid = grid.crop(compute_bounding_slices(breast, grid, 4 * SPACING_MM))
    signal, sides = resample_image(anatomy, grid).array.astype(np.float32), resample_image(breast, grid).array
    fat_level = np.percentile(signal[sides > 0], 35) if sides.any() else 0
    is_air = (sides == 0) & (signal < AIR_RATIO * fat_level)
    # Whether or not the breast mask includes the skin, this one does.
    is_breast = sides > 0
    sides = dilate_volume(sides, 1) * ~is_air
    is_surface = (sides > 0) & dilate_volume(is_air, 1)
    is_interior = (sides > 0) & ~is_surface
    # Coil gain differs between the sides, so each is scaled by its own darkest fat.
    side_masks = [sides == value for value in (1, 2) if (sides == value).any()]
    for side_mask in side_masks:
        signal[side_mask] /= np.percentile(signal[side_mask], 15) or 1
    fat_level = min((np.percentile(signal[side_mask], 35) for side_mask in side_masks), default=0)
    skin_level = _estimate_level(dilate_volume(signal * (sides > 0), 1), is_surface, side_masks, 60)
    # FGT can reach the skin, but it is just as bright at the center of the breast.
    central_level = _estimate_level(signal, ~dilate_volume(sides == 0, 5), side_masks, 85)
    threshold = np.maximum(
        np.maximum(skin_level, CENTRAL_RATIO * central_level), UNSUPPRESSED_RATIO * fat_level
    )
    is_bright = (sides > 0) & (signal > threshold)
    # Vessels and strands of FGT are bright too, but have dark fat beside them.
    is_subcutaneous = is_breast & is_interior & dilate_volume(is_air, 2)
    is_failed = is_subcutaneous & ~dilate_volume(is_interior & ~is_bright, 1)
    area_cm2 = {
        value: int(np.count_nonzero(is_failed & (sides == value))) * SPACING_MM**2 / 100 for value in (1, 2)
    }
    return UnsuppressedFat(area_cm2, LabelMap(dilate_volume(is_failed, 4) & is_bright, grid))


def measure_misalignment(phases: Sequence[Image], breast: LabelMap) -> dict[int, float]:
    """Estimate the displacement in mm between the pre-contrast phase and the later ones, by the side's label.

    Contrast only brightens tissue, so darkening is attributed to motion. A displacement d in a random
    direction changes the signal by d·|gradient|/√3 on average, and half of those changes are negative.
    """
    grid = phases[0].grid.to_canonical().with_spacing((SPACING_MM,) * 3)
    if min(grid.shape) < 5:
        return {}
    # The outermost voxels may have been filled by registration or resampling.
    grid = grid.crop((slice(1, -1),) * 3)
    pre, *later = (resample_image(phase, grid).array.astype(np.float32) for phase in phases)
    sides = dilate_volume(resample_image(breast, grid).array, 1)
    gradient_energy = np.square(np.gradient(pre, SPACING_MM)).sum(axis=0)
    displacements = {}
    for value in (1, 2):
        roi = sides == value
        if total := gradient_energy[roi].sum():
            darkening = max(np.square(np.minimum(post[roi] - pre[roi], 0)).sum() for post in later)
            displacements[value] = float(np.sqrt(6 * darkening / total))
    return displacements


def measure_body_shape(anatomy: Image) -> BodyShape | None:
    """Measure the body's outline in the axial sections of `anatomy`. Return None if no body is visible."""
    grid = anatomy.grid.to_canonical().with_spacing((2 * SPACING_MM, SPACING_MM, SPACING_MM))
    signal = resample_image(anatomy, grid).array
    background, tissue = np.percentile(signal, [5, 98])
    is_body = (signal > background + BODY_FRACTION * (tissue - background)).view(np.uint8)
    sections = [_fill_section(section) for section in is_body]
    min_area = max(1, 0.3 * max(section.sum() for section in sections))
    measurements = [_measure_section(section) for section in sections if section.sum() >= min_area]
    if not measurements:
        return None
    widths, overlaps, concavities = np.transpose(measurements)
    return BodyShape(
        width_mm=float(np.median(widths)) * SPACING_MM,
        ellipse_overlap=float(np.median(overlaps)),
        concavity_mm=float(np.percentile(concavities, 90)) * SPACING_MM,
    )


def _estimate_level(signal: Array, roi: Array, side_masks: Sequence[Array], percentile: float) -> Array:
    """Return a volume that holds, on each side, the `percentile` of `signal` within that side of `roi`.

    An extensive failure raises its own side's level, so the other side's level limits it.
    """
    samples = [(side_mask, signal[roi & side_mask]) for side_mask in side_masks]
    levels = [(side_mask, np.percentile(values, percentile)) for side_mask, values in samples if len(values)]
    volume = np.zeros(signal.shape, np.float32)
    for side_mask, level in levels:
        volume[side_mask] = min(level, MAX_SIDE_RATIO * min(other for _, other in levels))
    return volume


def _fill_section(section: Array) -> Array:
    """Fill the holes of a binary section, then remove specks."""
    contours, _ = cv2.findContours(np.ascontiguousarray(section), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    filled = cv2.drawContours(np.zeros(section.shape, np.uint8), contours, -1, (1,), cv2.FILLED)
    return cv2.morphologyEx(filled, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)).view(bool)


def _measure_section(section: Array) -> tuple[float, float, float]:
    """Return the width, ellipse overlap and anterior concavity of one section, in pixels."""
    columns = np.flatnonzero(section.any(axis=0))
    anterior = section.argmax(axis=0)[columns]
    hull = cv2.convexHull(np.column_stack([columns, anterior]).astype(np.int32))
    hull_mask = cv2.fillConvexPoly(np.zeros(section.shape, np.uint8), hull, (1,))
    concavity = float((anterior - hull_mask.argmax(axis=0)[columns]).max())
    width = float(columns[-1] - columns[0] + 1)
    if columns[0] == 0 or columns[-1] == section.shape[1] - 1:
        return width, 0.0, concavity
    points = np.argwhere(section)
    offsets = np.moveaxis(np.indices(section.shape), 0, -1) - points.mean(axis=0)
    # A uniform ellipse ends at two standard deviations.
    ellipse = ((offsets @ np.linalg.pinv(np.cov(points.T))) * offsets).sum(axis=-1) <= 4
    return width, float((ellipse & section).sum() / (ellipse | section).sum()), concavity
