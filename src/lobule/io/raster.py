"""Reading PNG, JPEG, BMP and TIFF, and encoding PNG."""

import io
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.grid import Array
from lobule.core.limits import FRAMES, PIXELS, require_frames
from lobule.io.sources import Source

# Browsers save GIF and WebP under any suffix. Some of Pillow's other readers run external programs.
FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP")


def open_raster(source: Source) -> tuple[int, Callable[[int], Array]]:
    """Return the page count, and a function that decodes a page to gray or RGB as a viewer shows it.

    Raises:
        InputError: The file is not a supported image, or exceeds a size limit.
    """
    with wrap_read_errors(source, "an image"):
        image = _open_image(io.BytesIO(source.read_bytes()))
        # Only a TIFF's full-size pages are frames. Its thumbnails and a JPEG's extra images are previews.
        page_indices = [0]
        size = image.size
        with suppress(EOFError):
            for index in count(1) if image.format == "TIFF" else ():
                image.seek(index)
                if image.size == size:
                    page_indices.append(index)
                FRAMES.require(index + 1)
        require_frames(len(page_indices), *size)

    def read_page(index: int) -> Array:
        with wrap_read_errors(source, "an image"):
            image.seek(page_indices[index])
            return _to_array(ImageOps.exif_transpose(image))

    return len(page_indices), read_page


def read_raster_size(path: Path) -> tuple[int, int]:
    """Read the stored width and height from the header."""
    with wrap_read_errors(path, "an image"), _open_image(path) as image:
        return image.size


def _open_image(file: Path | io.BytesIO) -> Image.Image:
    """Open `file`, reading only its header."""
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        raise InputError("not a PNG, JPEG, BMP or TIFF image; it may be empty or damaged") from None
    except Image.DecompressionBombError:
        raise InputError(f"past the limit of {PIXELS.maximum:,} {PIXELS.unit}") from None


def _to_array(image: Image.Image) -> Array:
    if image.has_transparency_data and not image.mode.startswith("I"):
        black = Image.new("RGBA", image.size, "black")
        layer = image.convert("RGBA")
        image = Image.alpha_composite(black, layer)
        # A mask painted in black on a transparent layer exists only in the alpha channel.
        if not image.convert("RGB").getbbox() and layer.getchannel("A").getextrema() == (0, 255):
            image = layer.getchannel("A")
    if image.mode == "1":
        image = image.convert("L")
    if image.mode not in ("L", "RGB", "F") and not image.mode.startswith("I"):
        image = image.convert("RGB")
    return np.asarray(image)


def encode_png(pixels: Array) -> bytes:
    """Encode a gray or RGB array as PNG."""
    return cv2.imencode(".png", pixels if pixels.ndim == 2 else pixels[..., ::-1])[1].tobytes()
