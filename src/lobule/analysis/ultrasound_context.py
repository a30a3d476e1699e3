"""The images behind ultrasound findings, for reports and edits."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from lobule.core.box import Box
from lobule.core.grid import Array
from lobule.core.ultrasound import UltrasoundStudy
from lobule.processing.components import Patch


@dataclass(frozen=True, eq=False)
class UltrasoundContext:
    """A study with the lesion masks of all its frames."""

    study: UltrasoundStudy
    frame_pixels: Array  # the reported frame as decoded, including any burned-in text
    scan_mask: Array  # boolean; the scan areas of the reported frame
    frame_masks: Sequence[Mapping[int, Patch]]  # by frame index, then by lesion id

    def __getstate__(self) -> dict[str, Any]:
        """Replace a still image's decoder, a closure that cannot be pickled, with its pixels."""
        if self.study.frame_count > 1:
            return vars(self)
        return vars(self) | {"study": replace(self.study, frame=[self.frame_pixels].__getitem__)}

    def create_labels(self, frame_index: int) -> Array:
        """Return the label map of a frame, in which value i is the lesion with id i."""
        patches = self.frame_masks[frame_index]
        labels = np.zeros(self.study.grid.shape, np.min_scalar_type(max(patches, default=0)))
        for lesion_id in sorted(patches, reverse=True):
            labels[patches[lesion_id].box.slices][patches[lesion_id].mask] = lesion_id
        return labels

    def blank_pixels(self, pixels: Array, labels: Array) -> Array:
        """Return `pixels` with 0 outside the scan areas and lesions, where text may identify the patient."""
        is_retained = self.scan_mask | (labels > 0)
        return cv2.copyTo(pixels, is_retained.view(np.uint8))


@dataclass(frozen=True, eq=False)
class Cine(Sequence[tuple[Array, Array]]):
    """The blanked pixels and the labels of each frame, decoded on access because a loop can exceed memory."""

    context: UltrasoundContext

    def __len__(self) -> int:
        return len(self.context.frame_masks)

    def __getitem__(self, index: Any) -> Any:
        labels = self.context.create_labels(index)
        return self.context.blank_pixels(self.context.study.frame(index), labels), labels


def encode_frame_masks(frame_masks: Sequence[Mapping[int, Patch]]) -> bytes:
    """Return the content of frames.npz.

    `index` has a row (frame, lesion id, x0, y0, x1, y1) for each lesion. `bits` has the masks within those
    boxes, flattened, concatenated and packed.
    """
    entries = [
        ((frame_index, lesion_id, *patch.box), patch.mask.ravel())
        for frame_index, patches in enumerate(frame_masks)
        for lesion_id, patch in patches.items()
    ]
    index = np.array([row for row, _ in entries], np.int32).reshape(-1, 6)
    bits = np.packbits(np.concatenate([np.zeros(0, bool), *(mask for _, mask in entries)]))
    stream = io.BytesIO()
    np.savez_compressed(stream, index=index, bits=bits)
    return stream.getvalue()


def read_frame_masks(path: Path, frame_count: int) -> list[dict[int, Patch]]:
    """Read a frames.npz that `encode_frame_masks` produced."""
    frame_masks: list[dict[int, Patch]] = [{} for _ in range(frame_count)]
    with np.load(path) as archive:
        index, bits = archive["index"], np.unpackbits(archive["bits"]).view(bool)
    offset = 0
    for frame_index, lesion_id, *corners in index.tolist():
        box = Box(*corners)
        mask = bits[offset : offset + box.area].reshape(box.height, box.width)
        frame_masks[frame_index][lesion_id] = Patch(box, mask)
        offset += box.area
    return frame_masks
