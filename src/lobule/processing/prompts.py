"""Simulated user prompts: boxes by the protocol of Zhao and Dai (2022), and points."""

import math

import numpy as np

from lobule.core.box import Box
from lobule.core.grid import Array
from lobule.processing.components import Patch, find_components

BOX_FILL_FRACTION = 0.3  # Fraction of the box area that the lesion covers.
BOX_JITTER_FRACTION = 0.1  # Maximum displacement of each edge, as a fraction of the box size.
MIN_LESION_PIXELS = 16  # Smaller components of a reference mask are annotation noise.


def simulate_box_prompt(
    lesion: Patch, bounds: Box, rng: np.random.Generator | None = None, fill: float = BOX_FILL_FRACTION
) -> Box:
    """Return a loose box around a lesion.

    Args:
        lesion: The lesion's mask.
        bounds: The box to which the result is clipped.
        rng: The source of edge jitter. With None, the box is deterministic.
        fill: The bounding box is enlarged until the lesion covers this fraction of it.
    """
    box = lesion.box.scale(max(1.0, math.sqrt(lesion.area / (fill * lesion.box.area))))
    if rng is not None:
        max_offsets = BOX_JITTER_FRACTION * np.array([box.width, box.height] * 2)
        box = Box.from_corners(*(np.array(box) + rng.uniform(-max_offsets, max_offsets)).tolist())
    return box.intersect(bounds)


def simulate_point_prompt(lesion: Patch, rng: np.random.Generator) -> tuple[int, int]:
    """Return the (x, y) of a pixel sampled uniformly from `lesion`."""
    rows, columns = np.nonzero(lesion.mask)
    index = rng.integers(len(rows))
    return lesion.box.x0 + int(columns[index]), lesion.box.y0 + int(rows[index])


def find_reference_lesions(mask: Array) -> list[Patch]:
    """Return the largest component of a reference `mask`, and all others of `MIN_LESION_PIXELS` or more."""
    lesions = find_components(mask)
    return lesions[:1] + [lesion for lesion in lesions[1:] if lesion.area >= MIN_LESION_PIXELS]
