"""Gray level conversions."""

import cv2
import numpy as np

from lobule.core.grid import Array


def to_gray(frame: Array) -> Array:
    """Return the luma of an 8-bit gray or RGB `frame`."""
    return frame if frame.ndim == 2 else cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)


def to_8bit(pixels: Array) -> Array:
    """Return `pixels` as uint8: unscaled if non-negative with a maximum of 32 to 255, else stretched."""
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = min(0.0, float(values.min())), float(values.max())
    if high > low and (low < 0 or not 32 <= high <= 255):
        values = (values - low) * (255 / (high - low))
    return np.ascontiguousarray(values.round().clip(0, 255), dtype=np.uint8)
