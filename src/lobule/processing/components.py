"""Connected components of 2D masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from lobule.core.box import Box
from lobule.core.grid import Array

MAX_NECK_FRACTION = 0.15  # A neck's width, relative to the diameter of a disk with the patch's area.
MAX_APPENDAGE_FRACTION = 0.1  # Of the area of the largest part, both without their edges.


@dataclass(frozen=True, eq=False)
class Patch:
    """A boolean mask stored only within `box`, so that cost grows with the region and not the image."""

    box: Box
    mask: Array

    @property
    def area(self) -> int:
        """The foreground pixel count."""
        return int(np.count_nonzero(self.mask))

    def crop_to_box(self, box: Box) -> Array:
        """Return the mask within `box`, which has the same coordinate system as `self.box`."""
        return crop_with_padding(self.mask, box.relative_to(self.box))

    def shift_into(self, parent_box: Box) -> "Patch":
        """Convert from coordinates relative to `parent_box` to the coordinates of `parent_box` itself."""
        return Patch(self.box.shift(parent_box.x0, parent_box.y0), self.mask)

    def count_overlap(self, other: "Patch") -> int:
        """Return the number of foreground pixels shared with `other`."""
        return int(np.count_nonzero(self.mask & other.crop_to_box(self.box)))


def crop_with_padding(array: Array, box: Box) -> Array:
    """Return a copy of `array` within `box`, with zeros where `box` exceeds the array."""
    intersection = box.intersect(Box.from_shape(array.shape))
    window = np.zeros((box.height, box.width), array.dtype)
    if intersection.area:
        window[intersection.relative_to(box).slices] = array[intersection.slices]
    return window


def create_patch(mask: Array) -> Patch:
    """Crop a boolean `mask` with at least one foreground pixel to its bounding box."""
    box = Box.from_mask(mask)
    return Patch(box, mask[box.slices].copy())


def find_components(mask: Array) -> list[Patch]:
    """Return the 8-connected components of `mask`, largest first."""
    if not mask.any():
        return []
    bounding_box = Box.from_mask(mask)
    _, labels, stats, _ = cv2.connectedComponentsWithStats((mask[bounding_box.slices] != 0).view(np.uint8))
    patches = []
    for label in np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable") + 1:
        x, y, width, height = stats[label, :4].tolist()
        box = Box(x, y, x + width, y + height)
        patches.append(Patch(box, labels[box.slices] == label).shift_into(bounding_box))
    return patches


def split_labels(labels: Array) -> dict[int, Patch]:
    """Return the mask of each non-zero value in `labels`, in ascending order of value."""
    return {int(value): create_patch(labels == value) for value in np.unique(labels[labels > 0])}


def find_contour_points(patch: Patch) -> Array:
    """Return the vertices of the outer contours of `patch` as (count, 1, 2) integer (x, y) pixel centers."""
    contours, _ = cv2.findContours(
        patch.mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=patch.box[:2]
    )
    return np.concatenate(contours)


def fill_holes(patch: Patch) -> Patch:
    """Return `patch` with its enclosed background filled."""
    filled = patch.mask.astype(np.uint8)
    contours, _ = cv2.findContours(filled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(filled, contours, -1, (1,), cv2.FILLED)
    return Patch(patch.box, filled.view(bool))


def create_label_array(patches: Sequence[Patch], shape: tuple[int, ...]) -> Array:
    """Return labels of `shape` in which value i is the i-th patch, from 1. Earlier patches take priority."""
    labels = np.zeros(shape, np.uint8 if len(patches) < 256 else np.uint16)
    for label, patch in reversed(list(enumerate(patches, 1))):
        labels[patch.box.slices][patch.mask] = label
    return labels


def remove_appendages(patch: Patch) -> Patch:
    """Cut off thin tails, and small parts that only a thin neck joins to `patch`."""
    neck_radius = MAX_NECK_FRACTION * np.sqrt(patch.area / np.pi)
    depth = cv2.distanceTransform(np.pad(patch.mask, 1).view(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
    cores = find_components(depth > neck_radius)
    if not cores:
        return patch
    large_cores = [core for core in cores if core.area >= MAX_APPENDAGE_FRACTION * cores[0].area]
    is_outside = create_label_array(large_cores, patch.mask.shape) == 0
    # Twice the radius restores the eroded edge, and corners of 60° or more.
    is_near_core = cv2.distanceTransform(is_outside.view(np.uint8), cv2.DIST_L2, 5) <= 2 * neck_radius + 1
    parts = [
        part
        for part in find_components(patch.mask & is_near_core)
        if any(map(part.count_overlap, large_cores))
    ]
    # A neck between two large parts is retained, so that the result is connected.
    return parts[0].shift_into(patch.box) if len(parts) == 1 else patch
