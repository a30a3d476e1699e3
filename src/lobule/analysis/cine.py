"""Segmenting a cine loop without running the model on every frame.

Keyframes are segmented first. Intervals between segmented frames are then bisected where lesions appear or
disappear and where the largest lesions are. The masks of the remaining frames are interpolated.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import cv2
import numpy as np

from lobule.core.box import Box
from lobule.core.grid import Array
from lobule.core.parallel import map_ordered
from lobule.core.ultrasound import UltrasoundStudy
from lobule.processing.components import create_patch
from lobule.processing.intensity import to_gray
from lobule.processing.preprocess.resize import resize_image
from lobule.tasks.ultrasound_lesion import Detection, Frame

KEYFRAME_INTERVAL = 8
MAX_EXHAUSTIVE_FRAME_COUNT = 16  # Every frame of a loop up to this length is segmented.
PEAK_ROUND_COUNT = 3  # Bisections that reduce KEYFRAME_INTERVAL to 1.
MIN_PEAK_INTERVAL_COUNT = 4
FRAMES_PER_PEAK_INTERVAL = 32
THUMBNAIL_SIZE = 16
CUT_THRESHOLD = 24  # Gray levels. A larger change of one thumbnail pixel between two frames is a cut.


@dataclass(frozen=True, eq=False)
class CineFrame:
    """The lesions of one frame, without its pixels."""

    detections: list[Detection]
    has_scan_area: bool
    is_interpolated: bool = False


def segment_cine(
    study: UltrasoundStudy, segment: Callable[[int, Array], Frame], worker_count: int
) -> tuple[list[CineFrame], int]:
    """Return the lesions of every frame, and the index of the segmented frame with the largest lesion.

    Args:
        study: The cine loop.
        segment: Segments a frame, given its index and pixels.
        worker_count: The number of frames to segment concurrently. Frames are always decoded in order.
    """
    frames: dict[int, CineFrame] = {}
    ranks: dict[int, tuple[float, bool]] = {}

    def segment_frames(decoded: Iterable[tuple[int, Array]]) -> None:
        for frame in map_ordered(lambda arguments: segment(*arguments), decoded, worker_count):
            frames[frame.index] = CineFrame(frame.detections, frame.has_scan_area)
            areas = [
                detection.patch.area * float(np.prod(study.grid_at(detection.patch.box).spacing))
                for detection in frame.detections
            ]
            ranks[frame.index] = (max(areas, default=0.0), frame.has_scan_area)

    segment_frames(_decode_keyframes(study))
    peak_interval_count = max(MIN_PEAK_INTERVAL_COUNT, study.frame_count // FRAMES_PER_PEAK_INTERVAL)
    round_index = 0
    while True:
        best_index = max(sorted(ranks), key=ranks.__getitem__)
        intervals = [(start, stop) for start, stop in pairwise(sorted(frames)) if stop - start > 1]
        selected = {
            (start, stop)
            for start, stop in intervals
            if _match_detections(frames[start], frames[stop]) is None
            or (best_index in (start, stop) and frames[best_index].detections)
        }
        if round_index < PEAK_ROUND_COUNT:
            with_lesions = [(start, stop) for start, stop in intervals if frames[start].detections]
            with_lesions.sort(key=lambda interval: max(ranks[index] for index in interval), reverse=True)
            selected.update(with_lesions[:peak_interval_count])
        if not selected:
            break
        midpoints = sorted((start + stop) // 2 for start, stop in selected)
        segment_frames((index, study.frame(index)) for index in midpoints)
        round_index += 1
    frames |= _interpolate_frames(frames)
    return [frames[index] for index in range(study.frame_count)], best_index


def _decode_keyframes(study: UltrasoundStudy) -> Iterator[tuple[int, Array]]:
    """Yield every `KEYFRAME_INTERVAL`-th frame, the last frame, and both frames of every cut."""
    interval = KEYFRAME_INTERVAL if study.frame_count > MAX_EXHAUSTIVE_FRAME_COUNT else 1
    skipped: tuple[int, Array] | None = None
    previous_thumbnail: Array | None = None
    for index in range(study.frame_count):
        pixels = study.frame(index)
        thumbnail = resize_image(to_gray(pixels), (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        is_cut = previous_thumbnail is not None and (
            cv2.absdiff(thumbnail, previous_thumbnail).max() > CUT_THRESHOLD
        )
        if is_cut and skipped is not None:
            yield skipped
        is_keyframe = is_cut or index % interval == 0 or index == study.frame_count - 1
        if is_keyframe:
            yield index, pixels
        skipped = None if is_keyframe else (index, pixels)
        previous_thumbnail = thumbnail


def _match_detections(first: CineFrame, second: CineFrame) -> Sequence[tuple[Detection, Detection]] | None:
    """Pair the lesions of two frames by overlap. Returns None unless they correspond one to one."""
    if len(first.detections) != len(second.detections):
        return None
    unmatched = list(second.detections)
    pairs = []
    for detection in first.detections:
        overlaps = [detection.patch.count_overlap(other.patch) for other in unmatched]
        if not max(overlaps):
            return None
        pairs.append((detection, unmatched.pop(int(np.argmax(overlaps)))))
    return pairs


def _interpolate_frames(frames: Mapping[int, CineFrame]) -> dict[int, CineFrame]:
    interpolated = {}
    for start, stop in pairwise(sorted(frames)):
        pairs = _match_detections(frames[start], frames[stop]) or ()
        for index in range(start + 1, stop):
            weight = (index - start) / (stop - start)
            detections = [_interpolate_detection(first, second, weight) for first, second in pairs]
            interpolated[index] = replace(frames[start], detections=detections, is_interpolated=True)
    return interpolated


def _interpolate_detection(first: Detection, second: Detection, weight: float) -> Detection:
    """Scale the nearer detection's mask into the bounding box at `weight`, from 0 at `first` to 1."""
    nearer = first if weight <= 0.5 else second
    corners = (1 - weight) * np.array(first.patch.box) + weight * np.array(second.patch.box)
    box = Box.from_corners(*corners.tolist()).intersect(nearer.area.box)
    if not box.area:
        return nearer
    mask = resize_image(nearer.patch.mask.astype(np.float32), (box.height, box.width)) >= 0.5
    return replace(nearer, patch=create_patch(mask).shift_into(box)) if mask.any() else nearer
