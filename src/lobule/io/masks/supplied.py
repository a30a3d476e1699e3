"""Masks that a user has drawn or corrected, with their labels kept separate."""

from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.grid import Array, Grid
from lobule.core.image import LabelMap
from lobule.core.provenance import MaskKind
from lobule.core.ultrasound import UltrasoundStudy
from lobule.io.masks.binarize import number_labels
from lobule.io.masks.reader import read_plane_labels, read_volume_labels, resample_labels
from lobule.io.masks.segments import STRUCTURES_BY_KIND, SegmentSelector
from lobule.io.sources import Source

if TYPE_CHECKING:
    from lobule.io.dicom.origin import Origin

MIN_FILLED_FRACTION = 0.4  # of the area that an ultrasound mask's outer contours enclose
MIN_INSIDE_FRACTION = 0.5  # of a mask's volume that lies within its image


def read_supplied_volume(path: Path, kind: MaskKind, grid: Grid, origin: "Origin | None") -> LabelMap:
    """Read a mask of `kind` on `grid`, with labels numbered from 1 in the file's order.

    Raises:
        InputError: The file is unreadable, or belongs to another image than `grid` and `origin` describe.
    """
    selector = SegmentSelector(STRUCTURES_BY_KIND[kind], is_correction=True)
    with wrap_read_errors(path, "a mask"):
        labels = read_volume_labels(Source(path), grid, selector, origin=origin)
        labels = LabelMap(number_labels(labels.array), labels.grid)
        return LabelMap(resample_labels(labels, grid, MIN_INSIDE_FRACTION), grid)


def read_supplied_frames(path: Path, study: UltrasoundStudy) -> dict[int | None, Array]:
    """Read lesion labels by cine frame. The key is None for a single plane that names no frame.

    Raises:
        InputError: The file is unreadable, does not fit `study`, or holds only a contour.
    """
    source = Source(path)
    selector = SegmentSelector("lesion", is_correction=True)
    with wrap_read_errors(path, "a mask"):
        planes = read_plane_labels(source, study.grid, selector, origin=study.origin)
        # Only a SEG may omit frames.
        if source.detect_format() != "dicom" and len(planes) not in (1, study.frame_count):
            raise InputError(f"the mask has {len(planes)} frames but its image has {study.frame_count}")
        labels_by_frame = {}
        for index, plane in planes.items():
            if index is not None and not 0 <= index < study.frame_count:
                raise InputError(f"the mask is of frame {index + 1} but its image has {study.frame_count}")
            labels_by_frame[index] = number_labels(plane)
            _require_filled(labels_by_frame[index])
        return labels_by_frame


def _require_filled(labels: Array) -> None:
    """Reject a traced contour, which would give the right axes but a fraction of the area."""
    contours, _ = cv2.findContours(labels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    filled = cv2.drawContours(np.zeros_like(labels), contours, -1, (1,), cv2.FILLED)
    if np.count_nonzero(labels) < MIN_FILLED_FRACTION * np.count_nonzero(filled):
        raise InputError("the mask holds only a line around the lesion; fill it in")
