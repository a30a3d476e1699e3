"""Decoding one frame of a DICOM file."""

import struct
from io import BytesIO
from typing import Any, NamedTuple

import cv2
import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import get_frame, parse_basic_offsets, parse_fragments
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import convert_color_space

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.core.limits import PIXELS
from lobule.io.dicom.files import get_number, get_text, suppress_pydicom_warnings

JPEG_SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes)
# The start-of-frame markers of ITU-T T.81 table B.1, and F7 of JPEG-LS.
START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
START_OF_SCAN = 0xDA
SINGLE_SAMPLE_MODELS = ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR")
YCBCR_MODELS = ("YBR_FULL", "YBR_FULL_422")
# The declared color model is overridden if it makes a frame this many times as saturated as the other model.
MAX_SATURATION_RATIO = 3

FrameTable = tuple[list[int], list[int]]  # The offsets and lengths of an Extended Offset Table.


class CodestreamHeader(NamedTuple):
    """The (rows, columns) and the number of components that compressed data declare."""

    shape: tuple[int, ...]
    sample_count: int


def get_frame_count(dataset: Dataset) -> int:
    """Return NumberOfFrames, or 1 if it is absent."""
    return max(1, int(get_number(dataset, "NumberOfFrames") or 1))


def index_fragments(dataset: Dataset) -> FrameTable | None:
    """Return the frames' positions if they have one fragment each and no offset table, and otherwise None.

    Without a table, pydicom walks all fragments for each frame, so a cine loop would take quadratic time.
    """
    stream = BytesIO(content := dataset.PixelData)
    if not dataset.file_meta.TransferSyntaxUID.is_encapsulated or parse_basic_offsets(stream):
        return None
    fragment_count, offsets = parse_fragments(stream)
    if fragment_count != get_frame_count(dataset):
        return None
    lengths = [int.from_bytes(content[offset + 4 : offset + 8], "little") for offset in offsets]
    return [offset - offsets[0] for offset in offsets], lengths


@suppress_pydicom_warnings()
def decode_frame(dataset: Dataset, index: int, frame_table: FrameTable | None = None) -> Array:
    """Decode frame `index`. Where the DICOM header contradicts the pixel data, the pixel data decide.

    `frame_table`, from `index_fragments`, only shortens the search for the frame.

    Returns:
        Stored values of shape (rows, columns), or RGB of shape (rows, columns, 3).

    Raises:
        InputError: The compressed data are damaged, or their size is not the header's.
    """
    syntax = dataset.file_meta.TransferSyntaxUID
    PIXELS.require(dataset.Rows * dataset.Columns)
    options: dict[str, Any] = {"planar_configuration": dataset.get("PlanarConfiguration") or 0}
    if frame_table:
        options["extended_offsets"] = frame_table
    sample_count = dataset.get("SamplesPerPixel") or 1
    if syntax in JPEG_SYNTAXES or syntax in uid.JPEG2000TransferSyntaxes:
        sample_count = _read_codestream_header(dataset, index, frame_table).sample_count
        # PS3.5 8.2: the codestream defines the component order. A decoder that returns planes resets this.
        options["planar_configuration"] = 0
    options["samples_per_pixel"] = sample_count
    options["photometric_interpretation"] = _resolve_color_model(dataset, sample_count)
    pixels, properties = get_decoder(syntax).as_array(
        dataset,
        index=index,
        raw=True,
        decoding_plugin=_select_plugin(syntax),
        **options,
    )
    if sample_count != 3:
        return pixels
    is_ycbcr = properties["photometric_interpretation"] in YCBCR_MODELS
    if pixels.dtype == np.uint8:
        return _convert_ycbcr(pixels) if _detect_ycbcr(pixels, is_ycbcr) else pixels
    return convert_color_space(pixels, "YBR_FULL", "RGB") if is_ycbcr else pixels


def _resolve_color_model(dataset: Dataset, sample_count: int) -> str:
    """Return PhotometricInterpretation, replaced where the pixel data cannot have it."""
    color_model = get_text(dataset, "PhotometricInterpretation")
    if sample_count == 1:
        return color_model if color_model in SINGLE_SAMPLE_MODELS else "MONOCHROME2"
    if color_model == "YBR_FULL_422" and not dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        # Converters decompress JPEG to three samples for each pixel, and keep the old value.
        full_size = 3 * dataset.Rows * dataset.Columns * get_frame_count(dataset) * dataset.BitsAllocated // 8
        return "YBR_FULL" if len(dataset.PixelData) >= full_size else color_model
    # JPEG 2000 decoders invert YBR_ICT and YBR_RCT themselves.
    return color_model if color_model in YCBCR_MODELS else "RGB"


def _convert_ycbcr(pixels: Array) -> Array:
    """Convert 8-bit YCbCr to RGB, many times faster than pydicom and within one level of its result."""
    luma, blue_difference, red_difference = cv2.split(pixels)
    return cv2.cvtColor(cv2.merge([luma, red_difference, blue_difference]), cv2.COLOR_YCrCb2RGB)


def _compute_saturation(rgb: Array) -> float:
    """Return the mean range of each pixel's three components."""
    return float(np.ptp(cv2.split(rgb), axis=0).mean())


def _detect_ycbcr(pixels: Array, is_declared_ycbcr: bool) -> bool:
    """Return whether three 8-bit components are YCbCr rather than RGB.

    A scanner's screen is mostly gray or black, and the wrong model turns both into saturated green and pink.
    """
    sample = np.ascontiguousarray(pixels[::8, ::8])
    saturation_as_rgb = _compute_saturation(sample)
    saturation_as_ycbcr = _compute_saturation(_convert_ycbcr(sample))
    if is_declared_ycbcr:
        return bool(saturation_as_ycbcr <= MAX_SATURATION_RATIO * saturation_as_rgb)
    return bool(saturation_as_rgb > MAX_SATURATION_RATIO * saturation_as_ycbcr)


def _select_plugin(syntax: uid.UID) -> str:
    """Return pydicom's plugin name. Its default, GDCM, aborts the process on some damaged files."""
    if syntax == uid.JPEGBaseline8Bit:
        return "pillow"
    if syntax in uid.JPEGLSTransferSyntaxes:
        return "pyjpegls"
    if syntax in uid.JPEG2000TransferSyntaxes:
        return "pylibjpeg"
    return "pydicom" if syntax == uid.RLELossless else ""


def _read_codestream_header(dataset: Dataset, index: int, frame_table: FrameTable | None) -> CodestreamHeader:
    """Validate the header of a compressed frame, because a decoder allocates whatever it declares."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in JPEG_SYNTAXES and not (dataset.BitsAllocated in (8, 16) and 1 < dataset.BitsStored <= 16):
        raise InputError(f"JPEG cannot hold {dataset.BitsStored} bits in {dataset.BitsAllocated}")
    stream = get_frame(
        dataset.PixelData, index, extended_offsets=frame_table, number_of_frames=get_frame_count(dataset)
    )
    if syntax in JPEG_SYNTAXES:
        header = _parse_jpeg_header(stream, is_for_gdcm=not _select_plugin(syntax))
    else:
        header = _parse_jpeg_2000_header(stream)
    expected_shape = (dataset.Rows, dataset.Columns)
    if header.shape != expected_shape:
        raise InputError(f"its header says {expected_shape} pixels, but it holds {header.shape}")
    if header.sample_count not in (1, 3):
        raise InputError(f"its compressed data have {header.sample_count} components, expected 1 or 3")
    return header


def _parse_jpeg_header(stream: bytes, is_for_gdcm: bool) -> CodestreamHeader:
    """Parse every segment before the scan. GDCM aborts the process on faults that libjpeg only warns of."""
    offset = 2
    header = CodestreamHeader((), 0)
    while stream[offset : offset + 1] == b"\xff" and (marker := stream[offset + 1]) >= min(START_OF_FRAME):
        if marker == START_OF_SCAN:
            return header
        if marker in START_OF_FRAME:
            precision, row_count, column_count, sample_count = struct.unpack_from(">BHHB", stream, offset + 4)
            header = CodestreamHeader((row_count, column_count), sample_count)
            if not 2 <= precision <= 16:
                break
        if is_for_gdcm and stream[offset + 4 : offset + 9] == b"JFIF\0" and stream[offset + 9] != 1:
            break  # An unknown JFIF version.
        # Any number of FF fill bytes may precede a marker.
        offset += 1 if marker == 0xFF else 2 + int.from_bytes(stream[offset + 2 : offset + 4])
    raise InputError("its JPEG data are damaged")


def _parse_jpeg_2000_header(stream: bytes) -> CodestreamHeader:
    """Parse the SIZ segment, which follows the start of the codestream (ITU-T T.800 A.5.1)."""
    if (offset := stream.find(b"\xff\x4f\xff\x51")) < 0:
        raise InputError("its JPEG 2000 data are damaged")
    right, bottom, left, top, *_, sample_count = struct.unpack_from(">8IH", stream, offset + 8)
    return CodestreamHeader((bottom - top, right - left), sample_count)
