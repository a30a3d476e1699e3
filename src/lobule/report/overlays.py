"""Mask contours, image encoding and contact sheets."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from lobule.core.grid import Array

Color = tuple[int, int, int]
REFERENCE_COLOR = (60, 220, 120)
PREDICTION_COLOR = (255, 170, 40)
CAPTION_COLOR = (235, 235, 235)
TILE_SIZE = 360
CAPTION_HEIGHT = 22
MAX_CAPTION_LENGTH = 44
COLUMN_COUNT = 4


def find_contours(mask: Array) -> list[Array]:
    """Return each boundary of the 2D `mask` as an array of (x, y) pixel centers."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return [contour[:, 0] for contour in contours]


def find_edge_contours(mask: Array) -> list[Array]:
    """Return each boundary of the 2D `mask` along the outer pixel edges, where sizes are measured."""
    corners = cv2.dilate(np.pad(mask.astype(np.uint8), ((0, 1), (0, 1))), np.ones((2, 2), np.uint8))
    return [points - 0.5 for points in find_contours(corners)]


def to_svg_path(mask: Array, offset: Sequence[int] = (0, 0)) -> str:
    """Return the edge contours of `mask` as an SVG path, with its top left pixel centered at `offset`."""
    return "".join(
        "M" + " ".join(f"{x},{y}" for x, y in (points + offset).tolist()) + "Z"
        for points in find_edge_contours(mask)
    )


def encode_jpeg(pixels: Array, quality: int = 92) -> bytes:
    """Return the 8-bit grayscale or RGB `pixels` as a JPEG file."""
    opencv_pixels = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", opencv_pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def to_base64(content: bytes) -> str:
    """Return `content` as Base64 text."""
    return base64.b64encode(content).decode()


def to_jpeg_uri(pixels: Array, quality: int = 92) -> str:
    """Return the 8-bit grayscale or RGB `pixels` as a JPEG data URI."""
    return "data:image/jpeg;base64," + to_base64(encode_jpeg(pixels, quality))


def to_png_uri(pixels: Array) -> str:
    """Return the 8-bit grayscale, RGB or RGBA `pixels` as a PNG data URI."""
    opencv_pixels = pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return "data:image/png;base64," + to_base64(cv2.imencode(".png", opencv_pixels)[1].tobytes())


@dataclass(frozen=True, eq=False)
class ContactSheetCase:
    """An 8-bit image with its reference and predicted masks."""

    caption: str
    grayscale: Array
    reference: Array
    prediction: Array


def draw_contact_sheet(cases: Sequence[ContactSheetCase]) -> Array:
    """Return an RGB image with a tile for each of `cases`, showing the contours of both its masks."""
    row_height = TILE_SIZE + CAPTION_HEIGHT
    row_count = math.ceil(len(cases) / COLUMN_COUNT)
    sheet = np.full((CAPTION_HEIGHT + row_count * row_height, COLUMN_COUNT * TILE_SIZE, 3), 24, np.uint8)
    _draw_text(sheet, "reference", 6, 0, REFERENCE_COLOR)
    _draw_text(sheet, "prediction", 100, 0, PREDICTION_COLOR)
    for index, case in enumerate(cases):
        tile = _draw_tile(case)
        row, column = divmod(index, COLUMN_COUNT)
        left = column * TILE_SIZE + 2
        top = 2 * CAPTION_HEIGHT + row * row_height
        _draw_text(sheet, case.caption[-MAX_CAPTION_LENGTH:], left + 4, top - CAPTION_HEIGHT, CAPTION_COLOR)
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return sheet


def _draw_tile(case: ContactSheetCase) -> Array:
    scale = (TILE_SIZE - 4) / max(case.grayscale.shape)
    size = [max(1, round(length * scale)) for length in case.grayscale.shape[::-1]]
    tile = cv2.cvtColor(cv2.resize(case.grayscale, size, interpolation=cv2.INTER_AREA), cv2.COLOR_GRAY2RGB)
    for mask, color in ((case.reference, REFERENCE_COLOR), (case.prediction, PREDICTION_COLOR)):
        polygons = [((points + 0.5) * scale).astype(np.int32) for points in find_contours(mask)]
        cv2.polylines(tile, polygons, True, color, 1, cv2.LINE_AA)
    return tile


def _draw_text(sheet: Array, text: str, left: int, top: int, color: Color) -> None:
    cv2.putText(sheet, text, (left, top + 16), cv2.FONT_HERSHEY_SIMPLEX, 0.45, color, 1, cv2.LINE_AA)
