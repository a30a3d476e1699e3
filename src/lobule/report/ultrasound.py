"""report.html for an ultrasound image or cine loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2

from lobule.core.box import Box
from lobule.core.findings import Lesion, UltrasoundData
from lobule.core.grid import Array
from lobule.core.image import LabelMap
from lobule.core.parallel import map_ordered
from lobule.report.html import render_template
from lobule.report.overlays import to_jpeg_uri, to_svg_path

# These limit the file size of a cine loop. They do not apply to its reported frame.
MAX_FRAME_COUNT = 240
MAX_CINE_SIZE_PIXELS = 560
CINE_JPEG_QUALITY = 75


@dataclass(frozen=True)
class FrameFigure:
    """A frame with its lesions, as the template draws it."""

    index: int
    image_uri: str
    lesions: list[tuple[Lesion, str]]  # each with its contour as an SVG path


def compute_view_box(findings: UltrasoundData) -> Box:
    """Return the bounding box of the scan areas and lesions. It excludes the scanner's text banner."""
    boxes = [*findings.scan_areas, *(lesion.box for lesion in findings.lesions)]
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return Box(min(x0), min(y0), max(x1), max(y1))


def render_ultrasound(
    findings: UltrasoundData,
    pixels: Array,
    mask: LabelMap,
    cine: Sequence[tuple[Array, Array]] | None = None,
) -> str:
    """Render the report of an ultrasound image or cine loop.

    Args:
        findings: The measurements.
        pixels: The reported frame, blanked outside the scan areas.
        mask: The lesion ids of the reported frame.
        cine: The pixels and lesion ids of each frame. A frame is accessed at most once, in ascending order.

    Returns:
        A self-contained HTML page.
    """
    view_box = compute_view_box(findings)
    image_uri = to_jpeg_uri(pixels[view_box.slices])
    reported_figure = _create_figure(findings.frame, image_uri, mask.array, findings.lesions)
    figures = [reported_figure]
    frame_step = math.ceil(len(findings.frames) / MAX_FRAME_COUNT)

    def create_cine_figure(frame: tuple[int, Array, Array]) -> FrameFigure:
        index, frame_pixels, labels = frame
        frame_uri = to_jpeg_uri(_downsample_frame(frame_pixels[view_box.slices]), CINE_JPEG_QUALITY)
        return _create_figure(index, frame_uri, labels, findings.frames[index].lesions)

    if cine is not None and findings.frames:
        indices = range(findings.frame % frame_step, len(findings.frames), frame_step)
        other_frames = ((index, *cine[index]) for index in indices if index != findings.frame)
        figures = list(map_ordered(create_cine_figure, other_frames))
        figures.insert(indices.index(findings.frame), reported_figure)
    return render_template(
        "ultrasound.html",
        findings=findings,
        view=view_box,
        aspect=mask.grid.spacing[0] / mask.grid.spacing[1],
        frames=figures,
        frame_step=frame_step,
    )


def _create_figure(index: int, image_uri: str, labels: Array, lesions: Sequence[Lesion]) -> FrameFigure:
    paths = [to_svg_path(labels[lesion.box.slices] == lesion.id, lesion.box[:2]) for lesion in lesions]
    return FrameFigure(index, image_uri, list(zip(lesions, paths, strict=True)))


def _downsample_frame(pixels: Array) -> Array:
    scale = MAX_CINE_SIZE_PIXELS / max(pixels.shape[:2])
    if scale >= 1:
        return pixels
    size = [max(1, round(length * scale)) for length in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
