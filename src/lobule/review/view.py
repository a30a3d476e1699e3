"""The interface between a case's images and the review page, which is the same for both modalities."""

from typing import Any, Protocol

import numpy as np

from lobule.cohort.edits import Edit
from lobule.core.errors import InputError
from lobule.core.findings import Lesion, MriLesion
from lobule.core.grid import Array
from lobule.report.html import format_number
from lobule.report.overlays import to_svg_path
from lobule.review.messages import Action, SliceRequest

JsonObject = dict[str, Any]


class CaseView(Protocol):
    """One version of a case as 2D slices."""

    def describe_case(self) -> JsonObject:
        """Return the planes, images and editable masks, and the slice to show first."""

    def render_slice(self, request: SliceRequest) -> JsonObject:
        """Return a slice's pixels and contours, and the lesions to list beside it."""

    def create_edit(self, action: Action) -> Edit:
        """Convert `action` from slice pixels to the case's coordinates."""


def trace_lesions(labels: Array) -> list[JsonObject]:
    """Return the id, SVG path and topmost (x, y) pixel of each lesion in the 2D `labels`."""
    contours = []
    for lesion_id in np.unique(labels[labels > 0]).tolist():
        mask = labels == lesion_id
        row, column = np.unravel_index(mask.argmax(), mask.shape)
        contours.append({"id": lesion_id, "path": to_svg_path(mask), "anchor": [int(column), int(row)]})
    return contours


def describe_lesion(lesion: Lesion | MriLesion, *details: str) -> JsonObject:
    """Return the entry of `lesion` in the page's list, with `details` after its size."""
    size = f"{format_number(lesion.long_axis)} × {format_number(lesion.short_axis)} {lesion.unit}"
    origin = [] if lesion.confidence is None else [f"confidence {lesion.confidence:.2f}"]
    if lesion.source != "model":
        origin.append("prompted" if lesion.source == "prompt" else lesion.source)
    return {"id": lesion.id, "text": ", ".join(filter(None, [lesion.side, size, *details, *origin]))}


def check_slice_index(index: int, slice_count: int) -> None:
    """Raise InputError unless `index` is below `slice_count`."""
    if index >= slice_count:
        raise InputError(f"expected index from 0 to {slice_count - 1}, found {index}")


def check_mask_changed(labels: Array, edited_labels: Array) -> None:
    """Raise InputError if a stroke changed nothing, so that no correction is recorded for it."""
    if np.array_equal(labels, edited_labels):
        raise InputError("the stroke did not change the mask")
