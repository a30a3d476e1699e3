"""Reading the pixels of MR images in real-world units."""

from collections.abc import Sequence

import numpy as np
from pydicom.dataset import Dataset

from lobule.core.errors import wrap_read_errors
from lobule.core.grid import Array
from lobule.io.dicom.decoding import decode_frame
from lobule.io.dicom.files import read_dataset
from lobule.io.dicom.headers import Header
from lobule.io.sources import Source


def read_slices(headers: Sequence[Header]) -> Array:
    """Read (slices, rows, columns): the stored integers where no scaling applies, and otherwise float32."""
    dataset_cache: dict[Source, Dataset] = {}
    stored = np.stack([_read_stored_values(header, dataset_cache) for header in headers])
    scaling = np.array([_get_scaling(header) for header in headers], np.float32)[:, :, None, None]
    if (scaling[:, 0] == 1).all() and not scaling[:, 1].any():
        return stored
    values = stored.astype(np.float32)
    values *= scaling[:, 0]
    values += scaling[:, 1]
    return values


def _get_scaling(header: Header) -> tuple[float, float]:
    slope = header.get_number("RescaleSlope") or 1.0
    intercept = header.get_number("RescaleIntercept") or 0.0
    scale = header.get_number("PhilipsScaleSlope")
    # Philips scales each series for display, and only its private slope makes phases comparable. An ADC map
    # is already in physical units.
    if scale and not any("ADC" in word for word in header.get_words("ImageType")):
        return 1 / scale, intercept / (slope * scale)
    return slope, intercept


def _read_stored_values(header: Header, dataset_cache: dict[Source, Dataset]) -> Array:
    bits = int(header.get_number("BitsStored") or 16)
    is_signed = header.get_number("PixelRepresentation") == 1
    with wrap_read_errors(header.source, "DICOM pixels; it may be truncated"):
        if header.offset is not None and header.get_number("BitsAllocated") == 16:
            size = 2 * header.shape[0] * header.shape[1]
            with header.source.open() as stream:
                stream.seek(header.offset + header.frame * size)
                pixels: Array = np.frombuffer(stream.read(size), "<i2" if is_signed else "<u2").reshape(
                    header.shape
                )
            # The unused high bits may hold anything.
            pixels = (pixels << (16 - bits)) >> (16 - bits) if bits < 16 else pixels
        else:
            if header.source not in dataset_cache:
                dataset_cache.clear()
                dataset_cache[header.source] = read_dataset(header.source)
            pixels = decode_frame(dataset_cache[header.source], header.frame)
    if header.get_text("PhotometricInterpretation") == "MONOCHROME1":
        return (2 ** (bits - is_signed) - 1 - pixels.astype(np.int32)).astype(np.float32)
    return pixels
