"""thumbnail.jpg, the image of a case in the cohort index."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from lobule.core.findings import MriData, UltrasoundData
from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.report.overlays import PREDICTION_COLOR, REFERENCE_COLOR, Color, encode_jpeg, find_edge_contours
from lobule.report.ultrasound import compute_view_box

if TYPE_CHECKING:
    from lobule.report.scene import Scene

MAX_SIZE = (256, 192)  # width, height
JPEG_QUALITY = 85


def render_ultrasound_thumbnail(findings: UltrasoundData, pixels: Array, mask: LabelMap) -> bytes:
    """Return a JPEG of the scan areas of `pixels`, with the contours of `mask`."""
    window = compute_view_box(findings).slices
    thumbnail = _draw_thumbnail(pixels[window], mask.array[window], mask.grid.spacing, PREDICTION_COLOR)
    return encode_jpeg(thumbnail, JPEG_QUALITY)


def render_mri_thumbnail(findings: MriData, scene: "Scene", fgt: LabelMap) -> bytes:
    """Return a JPEG of the axial subtraction MIP with its lesions or, without DCE, of a slice with its FGT.

    The parameters are those of `render_mri`.
    """
    # Imported here, so that an ultrasound analysis does not load the MRI modules.
    from lobule.report.slices import crop_to_nearest_slice, project_maximum, resample_slice

    spacing = scene.grid.spacing[1:]
    if scene.phases:
        pixels = project_maximum(scene.masked_subtraction, 0)
        thumbnail = _draw_thumbnail(
            pixels, project_maximum(scene.lesion_labels, 0), spacing, PREDICTION_COLOR
        )
    else:
        grid = crop_to_nearest_slice(scene.grid, scene.grid.center, 0)
        pixels = resample_slice(Image(scene.windowed_volumes[0], scene.grid), grid, 0)
        thumbnail = _draw_thumbnail(pixels, resample_slice(fgt, grid, 0), spacing, REFERENCE_COLOR)
    if len(findings.density) == 2:
        label_columns = {"R": 3, "L": thumbnail.shape[1] - 16}
    else:
        # The letters R and L would not identify the side of a unilateral study.
        label_columns = dict.fromkeys(map(str, findings.density), 3)
    for text, column in label_columns.items():
        cv2.putText(thumbnail, text, (column, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255,) * 3, 2, cv2.LINE_AA)
    return encode_jpeg(thumbnail, JPEG_QUALITY)


def _draw_thumbnail(pixels: Array, mask: Array, spacing: Sequence[float], color: Color) -> Array:
    """Return `pixels` in RGB with square pixels, scaled to fit `MAX_SIZE`, with the contours of `mask`."""
    physical_size = np.multiply(mask.shape, spacing)[::-1]
    size = np.maximum(1, physical_size * min(MAX_SIZE / physical_size)).round().astype(int)
    interpolation = cv2.INTER_AREA if size[0] < mask.shape[1] else cv2.INTER_LINEAR
    thumbnail = cv2.resize(pixels, size.tolist(), interpolation=interpolation)
    if thumbnail.ndim == 2:
        thumbnail = cv2.cvtColor(thumbnail, cv2.COLOR_GRAY2RGB)
    polygons = [
        ((points + 0.5) * size / mask.shape[::-1]).astype(np.int32) for points in find_edge_contours(mask > 0)
    ]
    return cv2.polylines(thumbnail, polygons, True, color, 1, cv2.LINE_AA)
