"""Detection of two side-by-side panels in a file that declares no regions."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lobule.core.grid import Array
from lobule.processing.components import Patch

# A fixed working size makes the thresholds independent of resolution.
WORKING_WIDTH = 640
WORKING_HEIGHT = 96
MAX_LINE_WIDTH = 6  # Columns. A blank run up to this width may be a drawn line and not a gap.


def split_panels(gray: Array, area: Patch) -> list[Patch]:
    """Return the two panels of `area` if a blank gap or a seam runs down its middle, or else `[area]`."""
    box = area.box
    if box.width < 128:
        return [area]
    columns = min(box.width, WORKING_WIDTH)
    strip = cv2.resize(gray[box.slices], (columns, WORKING_HEIGHT), interpolation=cv2.INTER_AREA).astype(
        np.float32
    )
    divider = _find_divider(strip)
    if divider is None:
        return [area]
    left, right = (box.x0 + round(column * box.width / columns) for column in divider)
    return [Patch(half, area.crop_to_box(half)) for half in (box._replace(x1=left), box._replace(x0=right))]


def _find_divider(strip: Array) -> tuple[int, int] | None:
    """Return the columns at which the left panel ends and the right begins, or None for a single panel."""
    columns = strip.shape[1]
    # jump[x] is the median difference between columns x - 1 and x. It is small in speckle, which is wide.
    differences = np.sort(np.abs(np.diff(strip.T.copy(), axis=0)))  # Several times as fast as np.median.
    jump = np.pad((differences[:, WORKING_HEIGHT // 2 - 1] + differences[:, WORKING_HEIGHT // 2]) / 2, (1, 0))
    # A seam stands out from its neighbors, where the edge of a shadow spreads over many columns.
    local_jump = np.quantile(sliding_window_view(np.pad(jump, 6, mode="edge"), 13), 0.66, axis=1)
    sharp = jump > 2.5 * np.maximum(local_jump, max(float(np.median(jump)), 1.0))
    middle = np.arange(int(0.46 * columns), int(0.54 * columns))
    blank = np.ptp(strip[2:-2], axis=0) <= 4
    first = last = int(middle[jump[middle].argmax()])
    if blank[middle].any():
        first = last = int(middle[blank[middle]][0])
        while first > 8 and blank[first - 1]:
            first -= 1
        while last < columns - 8 and blank[last]:
            last += 1
    # An acoustic shadow can be blank too, but has soft edges.
    if not (sharp[first - 3 : first + 1].any() and sharp[last : last + 4].any()):
        return None
    if last - first > MAX_LINE_WIDTH:
        return first, last
    # A caliper line or the edge of a color box also jumps, but the tissue continues behind it.
    column_offset = last - first + 8
    difference = np.abs(strip[:, column_offset:] - strip[:, :-column_offset]).mean(axis=0)
    seam_difference = difference[first - 5 : first - 2].min()
    return (
        (first, last)
        if seam_difference > 1.25 * np.median(difference[columns // 4 : -columns // 4])
        else None
    )
