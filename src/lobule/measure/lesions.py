"""Size, depth and orientation of a lesion in an ultrasound image."""

import math

import cv2
import numpy as np

from lobule.core.findings import Lesion, Line
from lobule.core.grid import Array, Grid
from lobule.core.ultrasound import Side
from lobule.processing.components import Patch, find_contour_points

MIN_ORIENTED_AXIS_RATIO = 1.1  # Rounder lesions have no direction, which BI-RADS calls not parallel.


def measure_lesion(
    patch: Patch, scan_area: Patch, grid: Grid, lesion_id: int, confidence: float | None, side: Side | None
) -> Lesion:
    """Measure one lesion.

    Args:
        patch: The lesion's mask, in frame coordinates.
        scan_area: The scan area that contains `patch`. Its upper edge is the skin.
        grid: The calibration at the lesion.
        lesion_id: The id to report.
        confidence: The model's confidence, or None for a supplied mask.
        side: The laterality to report.
    """
    scale = np.array(grid.spacing[::-1])  # (x, y), the order of point coordinates.
    hull = compute_convex_hull(patch) * scale
    long_ends = _find_longest_diameter(hull)
    short_ends = _find_widest_chord(hull, long_ends)
    angle, axis_ratio = fit_moment_ellipse(patch.mask, scale)
    top = int(patch.mask.any(axis=1).argmax())
    column = patch.box.x0 + int(np.median(np.flatnonzero(patch.mask[top])))
    skin = scan_area.box.y0 + int(scan_area.mask[:, column - scan_area.box.x0].argmax())
    return Lesion(
        id=lesion_id,
        side=side,
        confidence=None if confidence is None else round(confidence, 3),
        unit=grid.unit,
        long_axis=round(math.dist(*long_ends), 2),
        short_axis=round(math.dist(*short_ends), 2),
        area=round(patch.area * float(scale.prod()), 2),
        depth=round(max(0, patch.box.y0 + top - skin) * float(scale[1]), 2),
        angle_to_skin=round(angle, 1),
        orientation="parallel" if angle < 45 and axis_ratio >= MIN_ORIENTED_AXIS_RATIO else "not parallel",
        cut_off=_is_touching_edge(patch, scan_area),
        box=patch.box,
        long_axis_ends=_to_line(long_ends / scale),
        short_axis_ends=_to_line(short_ends / scale),
    )


def compute_convex_hull(patch: Patch) -> Array:
    """Return the convex hull of the boundary, which is half a pixel outside the edge pixels' centers."""
    centers = find_contour_points(patch).astype(np.float32)
    edges = centers + np.array([[0.5, 0], [-0.5, 0], [0, 0.5], [0, -0.5]], np.float32)
    hull: Array = cv2.convexHull(edges.reshape(-1, 2))[:, 0].astype(np.float64)
    return hull


def _find_longest_diameter(hull: Array) -> Array:
    distances = np.linalg.norm(hull[:, None] - hull[None], axis=2)
    return hull[list(np.unravel_index(distances.argmax(), distances.shape))]


def _find_widest_chord(hull: Array, diameter: Array) -> Array:
    """Return the ends of the longest chord of `hull` perpendicular to `diameter`. One is a vertex."""
    along = (diameter[1] - diameter[0]) / math.dist(*diameter)
    across = np.array([-along[1], along[0]])
    u, v = (hull - diameter[0]) @ along, (hull - diameter[0]) @ across
    sides = []
    for half in (v >= -1e-9, v <= 1e-9):
        order = np.argsort(u[half])
        sides.append(np.interp(u, u[half][order], v[half][order]))
    widest = (sides[0] - sides[1]).argmax()
    return np.array([diameter[0] + u[widest] * along + side[widest] * across for side in sides])


def fit_moment_ellipse(mask: Array, scale: Array) -> tuple[float, float]:
    """Return the angle from the horizontal in degrees, and the axis ratio, of the moment ellipse of `mask`.

    `scale` is the (x, y) pixel size. The longest diameter is unsuitable for direction: in a nearly square
    lesion it is a diagonal.
    """
    moments = cv2.moments(mask.astype(np.uint8), binaryImage=True)
    pixel_moment = moments["m00"] / 12  # The second moments of the pixels about their centers.
    covariance = np.array(
        [[moments["mu20"] + pixel_moment, moments["mu11"]], [moments["mu11"], moments["mu02"] + pixel_moment]]
    )
    sizes, directions = np.linalg.eigh(covariance * np.outer(scale, scale))
    x, y = np.abs(directions[:, 1])
    return math.degrees(math.atan2(y, x)), math.sqrt(sizes[1] / sizes[0])


def _is_touching_edge(patch: Patch, scan_area: Patch) -> bool:
    """Test the sides and the bottom of `scan_area`. The top edge is the skin, where a lesion can end."""
    padded_box = patch.box._replace(x0=patch.box.x0 - 1, x1=patch.box.x1 + 1, y1=patch.box.y1 + 1)
    outside = ~scan_area.crop_to_box(padded_box)
    return bool((patch.mask & (outside[:-1, :-2] | outside[:-1, 2:] | outside[1:, 1:-1])).any())


def _to_line(ends: Array) -> Line:
    (x0, y0), (x1, y1) = ends.round(1).tolist()
    return (x0, y0), (x1, y1)
