"""Detection of the scan area within a scanner's screen of text, scales and banners."""

import math

import cv2
import numpy as np

from lobule.core.box import Box
from lobule.core.grid import Array
from lobule.core.ultrasound import Region
from lobule.processing.components import Patch, create_label_array, find_components, find_contour_points
from lobule.processing.split_screen import split_panels

WORKING_SIZE = 400  # Pixels along the longer side.
MIN_ECHO_LEVEL = 14  # Gray levels above black. Below this, the scan's lower edge is not visible.


def find_scan_areas(gray: Array, regions: tuple[Region, ...] = ()) -> list[Patch]:
    """Find the scan area of each panel.

    Args:
        gray: The 8-bit frame.
        regions: The tissue regions that a DICOM file declares. Without any, the whole frame is searched.

    Returns:
        The areas from left to right; empty if no region has the texture of tissue.
    """
    boxes = [region.box for region in regions]
    # A color box or zoom window lies inside its B-mode region and is not a separate panel.
    panels = {
        box
        for box in boxes
        if not any(other.area > box.area and other.intersect(box).area > 0.8 * box.area for other in boxes)
    } or {Box.from_shape(gray.shape)}
    areas = []
    for panel in sorted(panels):
        area = _find_scan_area(gray[panel.slices])
        if area is not None:
            areas.append(area.shift_into(panel))
    return split_panels(gray, areas[0]) if len(areas) == 1 else areas


def create_full_image_area(gray: Array) -> Patch:
    """Return a scan area that covers all of `gray`."""
    return Patch(Box.from_shape(gray.shape), np.ones(gray.shape, bool))


def _find_scan_area(gray: Array) -> Patch | None:
    # Striding keeps the gaps in text at the background's exact level; averaging would blur it into "tissue".
    step = math.ceil(max(gray.shape) / WORKING_SIZE)
    subsampled = np.ascontiguousarray(gray[::step, ::step])
    if min(subsampled.shape) < 16:
        return None
    content, black = _find_content(subsampled)
    components = find_components(_remove_annotations(content))
    if not components or components[0].area < 0.01 * subsampled.size:
        return None
    contours = [
        find_contour_points(component)
        for component in components
        if _is_scan_component(component, components[0])
    ]
    hull = cv2.convexHull(np.concatenate(contours))
    inside = np.zeros(subsampled.shape, np.uint8)
    cv2.fillConvexPoly(inside, hull, (1,))
    box = Box.from_mask(inside)
    last_rows = np.s_[max(box.y0, box.y1 - 4) : box.y1, box.x0 : box.x1]
    if subsampled[last_rows].mean() < black + MIN_ECHO_LEVEL:
        # Echoes fade into black before the scan ends, and an anechoic lesion may lie just there.
        hull = cv2.convexHull(np.concatenate([hull, hull + np.array([0, box.height // 4], np.int32)]))
    mask = np.zeros(gray.shape, np.uint8)
    # Each working pixel stands for `step` source pixels along both axes.
    corners = [hull * step + np.array(corner, np.int32) * (step - 1) for corner in np.ndindex(2, 2)]
    cv2.fillConvexPoly(mask, cv2.convexHull(np.concatenate(corners)), (1,))
    if (face := _fit_probe_face(inside, subsampled > black + MIN_ECHO_LEVEL)) is not None:
        below = np.arange(len(mask))[:, None] / step >= np.polyval(face, np.arange(gray.shape[1]) / step)
        mask *= below
    box = Box.from_mask(mask)
    return Patch(box, mask[box.slices].view(bool))


def _fit_probe_face(hull: Array, echo_mask: Array) -> Array | None:
    """Return the parabola coefficients of a curved probe's concave upper edge, or None if it is flat."""
    box = Box.from_mask(hull)
    columns = np.flatnonzero(hull[box.y0 + 1])
    if not 16 <= len(columns) <= 0.95 * box.width:
        return None
    first = box.y0 + echo_mask[box.y0 :, columns].argmax(axis=0)
    face = np.polyfit(columns, first, 2)
    fitted = np.polyval(face, columns)
    depth = fitted.max() - box.y0
    spans_corners = depth >= 4 and fitted[[0, -1]].max() - box.y0 <= 0.3 * depth
    return face if spans_corners and np.median(np.abs(first - fitted)) <= 1 else None


def _find_content(subsampled: Array) -> tuple[Array, int]:
    """Return the mask of pixels that are neither background nor a flat banner, and the black level."""
    local_range = cv2.morphologyEx(subsampled, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    flat_levels = np.bincount(subsampled[local_range <= 1], minlength=256)
    common = flat_levels > 0.004 * subsampled.size
    black = int(np.argmax(common)) if common[:48].any() else 0
    near_common = np.convolve(common, np.ones(5), "same") > 0
    # Tissue passes through a banner's gray level too, but does not stay on it.
    is_flat_horizontally = cv2.morphologyEx(subsampled, cv2.MORPH_GRADIENT, np.ones((1, 2), np.uint8)) <= 1
    is_flat_vertically = cv2.morphologyEx(subsampled, cv2.MORPH_GRADIENT, np.ones((2, 1), np.uint8)) <= 1
    background = near_common[subsampled] & (is_flat_horizontally | is_flat_vertically)
    gray_bar = cv2.morphologyEx(subsampled, cv2.MORPH_GRADIENT, np.ones((1, 9), np.uint8)) == 0
    is_black = cv2.absdiff(subsampled, np.full_like(subsampled, black)) <= 2
    return ~(background | gray_bar | is_black), black


def _remove_annotations(content: Array) -> Array:
    """Remove text, ticks and lines from `content`: unlike tissue, they never fill a 7 × 7 window."""
    density = cv2.blur(content.astype(np.float32), (7, 7), borderType=cv2.BORDER_REFLECT)
    dense = ((density > 0.5) & (content | (density > 0.7))).view(np.uint8)
    cores = cv2.erode((density > 0.75).view(np.uint8), np.ones((7, 7), np.uint8))
    return cv2.dilate(cores, np.ones((13, 13), np.uint8)) * dense


def _is_scan_component(component: Patch, main: Patch) -> bool:
    """Return whether `component` is scan that a shadow or cyst separates from `main`, and not a thumbnail."""
    overlap = component.box.intersect(main.box)
    if component.area >= 0.25 * main.area:
        return True
    if component.area < 0.02 * main.area:
        return False
    gap = max(component.box.x0 - main.box.x1, main.box.x0 - component.box.x1)
    beside = abs(component.box.y0 - main.box.y0) <= 2 and gap < 0.25 * main.box.width
    below = overlap.width >= 0.9 * component.box.width and component.box.y0 > main.box.y0
    return (beside and component.area >= 0.1 * main.area) or (
        below and (overlap.height > 0 or component.area >= 0.08 * main.area)
    )


def create_scan_mask(gray: Array, regions: tuple[Region, ...] = ()) -> Array:
    """Return a boolean mask of the scan areas of `gray`, or of the whole image if there is none."""
    return (
        create_label_array(find_scan_areas(gray, regions) or [create_full_image_area(gray)], gray.shape) > 0
    )
