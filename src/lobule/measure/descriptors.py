"""BI-RADS descriptors of an ultrasound lesion, and the continuous measurements that determine them.

The weights and thresholds are fitted to the labels of BrEaST's radiologists on its training cases, for both
reference masks and the model's smoother ones. docs/ultrasound.md defines each measurement.
"""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from lobule.core.box import Box
from lobule.core.descriptors import LesionDescriptors
from lobule.core.grid import Array
from lobule.measure.lesions import fit_moment_ellipse
from lobule.processing.components import Patch, crop_with_padding, find_components, find_contour_points
from lobule.processing.preprocess.resize import resize_image

LESION_RADIUS = (
    32  # Lesions are resampled to the area of a disk of this radius. Widths below are on that grid.
)
MAX_VIEW_SIZE = 512
MARGIN_WIDTH = 3
MARGIN_CONTEXT_WIDTH = 10
SURROUNDING_WIDTH = 16
POSTERIOR_DEPTH = 40
GRAY_OFFSET = 5  # Added to both terms of a gray level ratio, so that it is stable in black regions.
MIN_DESCRIBED_PIXELS = 25

# Linear discriminants on the terms of `_encode_shape`. A positive value is irregular, or not circumscribed.
IRREGULAR_SHAPE_WEIGHTS = (0.45, 0.68, -0.92, -0.32, 3.32)
UNCIRCUMSCRIBED_MARGIN_WEIGHTS = (0.53, 0.43, -1.03, -0.29, 3.09)
MAX_ROUND_AXIS_RATIO = 1.3
MAX_SHADOWING_RATIO = 0.7
MIN_ENHANCEMENT_RATIO = 1.7


@dataclass(frozen=True, eq=False)
class _LesionView:
    """A lesion and its surroundings, on square pixels at the scale of `LESION_RADIUS`."""

    gray: Array
    lesion_mask: Array
    scan_mask: Array

    def compute_mean(self, mask: Array) -> float:
        """Return the mean gray level of `mask` within the scan area, or NaN if that is empty."""
        values = self.gray[mask & self.scan_mask]
        return float(values.mean()) if values.size else math.nan


def describe_lesion(
    gray: Array, patch: Patch, scan_area: Patch, spacing: tuple[float, ...] = (1, 1)
) -> LesionDescriptors:
    """Measure a lesion's shape, margin, echoes and posterior tissue, and derive its labels.

    Args:
        gray: The 8-bit frame.
        patch: The lesion's mask, in frame coordinates. Only its largest component is described.
        scan_area: The scan area that contains `patch`.
        spacing: The (row, column) pixel size. Only its aspect ratio matters.

    Returns:
        The descriptors. A value is None if the image does not show the tissue that it needs, and all are
        None for a lesion under `MIN_DESCRIBED_PIXELS`. `echo_pattern` is always None: no threshold on the
        echo measurements agrees with radiologists at a Cohen's kappa of 0.4.
    """
    component = find_components(patch.mask)[0].shift_into(patch.box)
    if component.area < MIN_DESCRIBED_PIXELS:
        return LesionDescriptors()
    view = _resample_lesion(gray, component, scan_area, spacing)
    if not view.lesion_mask.any():
        return LesionDescriptors()
    measurements = _measure_shape(view.lesion_mask) | _measure_echoes(view)
    measurements["posterior_ratio"] = _measure_posterior_ratio(view)
    rounded = {name: round(value, 3) for name, value in measurements.items() if math.isfinite(value)}
    return assign_labels(LesionDescriptors(**rounded))  # type: ignore[arg-type]


def assign_labels(measurements: LesionDescriptors) -> LesionDescriptors:
    """Return `measurements` with the labels that its continuous values determine."""
    descriptors = measurements
    if (terms := _encode_shape(measurements)) is not None:
        if terms @ IRREGULAR_SHAPE_WEIGHTS > 0:
            descriptors = replace(descriptors, shape="irregular")
        else:
            is_round = (measurements.axis_ratio or 1) < MAX_ROUND_AXIS_RATIO
            descriptors = replace(descriptors, shape="round" if is_round else "oval")
        is_circumscribed = terms @ UNCIRCUMSCRIBED_MARGIN_WEIGHTS <= 0
        descriptors = replace(
            descriptors, margin="circumscribed" if is_circumscribed else "not circumscribed"
        )
    if measurements.posterior_ratio is None:
        return descriptors
    if measurements.posterior_ratio < MAX_SHADOWING_RATIO:
        return replace(descriptors, posterior_features="shadowing")
    is_enhanced = measurements.posterior_ratio > MIN_ENHANCEMENT_RATIO
    return replace(descriptors, posterior_features="enhancement" if is_enhanced else "none")


def _encode_shape(measurements: LesionDescriptors) -> Array | None:
    """Return the terms of the shape and margin discriminants, or None if a measurement is unknown."""
    solidity, overlap = measurements.solidity, measurements.ellipse_overlap
    axis_ratio, sharpness = measurements.axis_ratio, measurements.margin_sharpness
    if solidity is None or overlap is None or axis_ratio is None or sharpness is None:
        return None
    return np.array([*np.log([1.01 - solidity, 1.01 - overlap, axis_ratio]), sharpness, 1])


def _resample_lesion(gray: Array, patch: Patch, scan_area: Patch, spacing: tuple[float, ...]) -> _LesionView:
    radius = math.sqrt(patch.area * spacing[0] * spacing[1] / math.pi)
    row_scale, column_scale = (LESION_RADIUS * length / radius for length in spacing)
    row_margin = math.ceil(POSTERIOR_DEPTH / row_scale)
    column_margin = max(math.ceil(SURROUNDING_WIDTH / column_scale), math.ceil(0.6 * patch.box.width))
    x0, y0, x1, y1 = patch.box
    window = Box(x0 - column_margin, y0 - row_margin, x1 + column_margin, y1 + row_margin)
    shape = (
        min(MAX_VIEW_SIZE, round(window.height * row_scale)),
        min(MAX_VIEW_SIZE, round(window.width * column_scale)),
    )
    pixels, lesion_mask, scan_mask = (
        resize_image(array.astype(np.float32), shape)
        for array in (
            crop_with_padding(gray, window),
            patch.crop_to_box(window),
            scan_area.crop_to_box(window),
        )
    )
    return _LesionView(pixels, lesion_mask > 0.5, scan_mask > 0.99)


def _measure_shape(mask: Array) -> dict[str, float]:
    hull_mask = np.zeros(mask.shape, np.uint8)
    hull = cv2.convexHull(find_contour_points(Patch(Box.from_shape(mask.shape), mask)))
    cv2.fillConvexPoly(hull_mask, hull, (1,))
    points = np.argwhere(mask)
    offsets = points - points.mean(axis=0)
    covariance = offsets.T @ offsets / len(points) + np.eye(2) / 12
    # A uniform ellipse extends to two standard deviations.
    intersection = np.count_nonzero((offsets @ np.linalg.inv(covariance) * offsets).sum(axis=1) <= 4)
    ellipse_area = 4 * math.pi * math.sqrt(np.linalg.det(covariance))
    return {
        "solidity": len(points) / int(np.count_nonzero(hull_mask | mask)),
        "ellipse_overlap": min(1.0, float(intersection / (len(points) + ellipse_area - intersection))),
        "axis_ratio": fit_moment_ellipse(mask, np.ones(2))[1],
    }


def _measure_echoes(view: _LesionView) -> dict[str, float]:
    outside, inside = (
        cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)
        for mask in (~view.lesion_mask, view.lesion_mask)
    )
    signed_distance = outside - inside

    def compute_band_mean(start: float, stop: float) -> float:
        return view.compute_mean((signed_distance > start) & (signed_distance <= stop))

    step = compute_band_mean(0, MARGIN_WIDTH) - compute_band_mean(-MARGIN_WIDTH, 0)
    contrast = compute_band_mean(MARGIN_WIDTH, MARGIN_CONTEXT_WIDTH) - compute_band_mean(
        -MARGIN_CONTEXT_WIDTH, -MARGIN_WIDTH
    )
    surrounding_level = compute_band_mean(MARGIN_WIDTH, SURROUNDING_WIDTH) + GRAY_OFFSET
    core_mask = signed_distance <= -MARGIN_WIDTH
    # Smoothing removes speckle, which every tissue has.
    core_values = cv2.GaussianBlur(view.gray, (0, 0), 2)[signed_distance <= -2 * MARGIN_WIDTH]
    return {
        "margin_sharpness": abs(step) / (abs(contrast) + GRAY_OFFSET),
        "echo_ratio": (view.compute_mean(core_mask) + GRAY_OFFSET) / surrounding_level,
        "echo_heterogeneity": float(core_values.std()) / surrounding_level if core_values.size else math.nan,
    }


def _measure_posterior_ratio(view: _LesionView) -> float:
    """Compare the tissue below the lesion's central two thirds with that beside it at the same depth."""
    box = Box.from_mask(view.lesion_mask)
    rows, columns = np.ogrid[: view.gray.shape[0], : view.gray.shape[1]]
    is_below = rows >= box.y1 + MARGIN_WIDTH
    offset = np.abs(columns - (box.x0 + box.x1 - 1) / 2) / box.width
    posterior_level = view.compute_mean(is_below & (offset < 1 / 3))
    lateral_level = view.compute_mean(is_below & (offset > 1 / 2))
    return (posterior_level + GRAY_OFFSET) / (lateral_level + GRAY_OFFSET)
