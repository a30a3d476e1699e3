"""Detection of color Doppler and elastography, as distinct from tinted or annotated B-mode."""

import math

import cv2
import numpy as np

from lobule.core.grid import Array
from lobule.core.ultrasound import Flag
from lobule.processing.components import Patch, find_components
from lobule.processing.scan_area import WORKING_SIZE

MIN_CHROMA_DISTANCE = 20  # Distance from the tint, in 8-bit Cr and Cb, above which a pixel is colored.
COLOR_BAR_MARGIN = 0.08  # Fraction of the width on each side, where color scales lie.


def detect_color_overlay(frame: Array, area: Patch) -> Flag | None:
    """Return the kind of color overlay within the scan `area` of a gray or RGB `frame`, or None."""
    if frame.ndim == 2:
        return None
    step = math.ceil(max(area.mask.shape) / WORKING_SIZE)
    rgb = np.ascontiguousarray(frame[area.box.slices][::step, ::step])
    inside = area.mask[::step, ::step]
    colored = (_compute_tint_distance(rgb, inside) > MIN_CHROMA_DISTANCE) & inside
    # Calipers, text and box outlines are colored too, but thin.
    blobs = cv2.morphologyEx(colored.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    margin, width = COLOR_BAR_MARGIN * inside.shape[1], inside.shape[1]
    hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)
    flow_pixel_count = 0
    for blob in find_components(blobs):
        if blob.box.x1 <= margin or blob.box.x0 >= width - margin:
            continue
        hue = 2 * hsv[blob.box.slices][blob.mask][:, 0].astype(int)
        green = (hue > 75) & (hue < 165)
        # Stiffness maps fill their whole box, and run through green; flow is patchy, in reds and blues.
        filled = blob.area > 0.04 * inside.size and blob.area > 0.8 * blob.box.area
        if filled or (blob.area > 0.04 * inside.size and green.mean() > 0.1):
            return "elastography"
        # Lettering is one flat color, mostly yellow, green or cyan.
        flow_pixel_count += int(np.count_nonzero((hue < 45) | (hue > 190)))
    return "doppler" if flow_pixel_count > 3e-4 * inside.size else None


def _compute_tint_distance(rgb: Array, inside: Array) -> Array:
    """Return each pixel's chroma distance from the line between gray and the tint of the B-mode."""
    ycc = cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb).astype(np.float32)
    chroma = ycc[..., 1:] - 128
    echo_chroma = chroma[::3, ::3][(inside & (ycc[..., 0] > 30))[::3, ::3]]
    if not len(echo_chroma):
        return np.zeros(inside.shape)
    # The palest pixels are B-mode even when an overlay covers most of the scan.
    saturation = np.hypot(*echo_chroma.T)
    tint = np.median(echo_chroma[saturation <= np.quantile(saturation, 0.25)], axis=0)
    tint_fraction = (chroma @ tint / max(float(tint @ tint), 1e-6)).clip(0, 4)
    distance: Array = np.hypot(
        chroma[..., 0] - tint_fraction * tint[0], chroma[..., 1] - tint_fraction * tint[1]
    )
    return distance
