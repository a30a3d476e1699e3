"""Checks that the format libraries omit, applied before they see a file."""

import re
from typing import IO, NamedTuple

from zlib_ng import zlib_ng

from lobule.core.errors import InputError
from lobule.core.limits import FILE_BYTES, Limit
from lobule.io.sources import Source

MAX_HEADER_BYTES = 1 << 20
RAW_DEFLATE = -zlib_ng.MAX_WBITS
ZLIB_OR_GZIP = 32 + zlib_ng.MAX_WBITS


class HeaderPatterns(NamedTuple):
    """What matches the end of a text header, and the fields that ITK does not check or report."""

    end: bytes
    external_data: bytes
    compressed: bytes
    spacing: bytes
    orientation: bytes


class ItkHeader(NamedTuple):
    """`compressed_offset` is where compressed voxels start. ITK invents a missing spacing or orientation."""

    compressed_offset: int | None
    has_spacing: bool
    has_orientation: bool


HEADER_PATTERNS = {
    ".nrrd": HeaderPatterns(
        end=rb"\n\r?\n",
        external_data=rb"(?i)[\r\n]\s*data ?file\s*:",
        compressed=rb"(?i)\nencoding: *gz",
        spacing=rb"(?i)\n(space ?directions|spacings):",
        # ITK writes a 4D image in LPS, but can only state the dimension of its space.
        orientation=rb"(?is)^(?=.*\nspace ?directions:).*\nspace(: *(left|right|LPS|RAS|LAS)| dimension: *4)",
    ),
    ".mha": HeaderPatterns(
        end=rb"\nElementDataFile\b.*\n",
        external_data=rb"ElementDataFile(?!\s*=\s*(?:LOCAL|Local|local)\s*\n)",
        compressed=rb"\nCompressedData\s*=\s*[Tt1]",
        spacing=rb"\nElement(Spacing|Size)\s*=",
        orientation=rb"\n(TransformMatrix|Rotation|Orientation)\s*=",
    ),
}


def measure_inflated_size(stream: IO[bytes], window_bits: int, limit: Limit) -> int:
    """Return the decompressed size of the rest of `stream`, without keeping the data.

    Raises:
        InputError: The data are truncated, or their size exceeds `limit`.
    """
    inflater = zlib_ng.decompressobj(window_bits)
    size = 0
    while not inflater.eof:
        if not (chunk := stream.read(1 << 14)):
            raise InputError("its compressed data end early; it is probably truncated")
        size += len(inflater.decompress(chunk))
        limit.require(size)
    return size


def check_itk_header(source: Source) -> ItkHeader:
    """Check the text header of a NRRD or MHA file.

    Raises:
        InputError: The header is damaged, or names another file, from which ITK would read the voxels.
    """
    patterns = HEADER_PATTERNS[source.suffix]
    with source.open() as stream:
        start = stream.read(MAX_HEADER_BYTES)
    end = re.search(patterns.end, start)
    header = start[: end.end()] if end else start
    if re.search(patterns.external_data, header):
        raise InputError("names another file as its voxels, which is not read; save it as a single file")
    # MetaIO writes past the end of its arrays when given over ten dimensions.
    if not end or re.search(rb"NDims(?!\s*=\s*\d\s*\n)", header):
        raise InputError("cannot be read as NRRD or MHA; its header is truncated or damaged")
    return ItkHeader(
        compressed_offset=len(header) if re.search(patterns.compressed, header) else None,
        has_spacing=bool(re.search(patterns.spacing, header)),
        has_orientation=bool(re.search(patterns.orientation, header)),
    )


def check_itk_voxels(source: Source, offset: int, expected_bytes: int) -> None:
    """Check the checksum and size of the compressed voxels at `offset`, both of which ITK ignores.

    Raises:
        InputError: They do not decompress to `expected_bytes`.
    """
    with source.open() as stream:
        stream.seek(offset)
        actual_bytes = measure_inflated_size(stream, ZLIB_OR_GZIP, FILE_BYTES)
    if actual_bytes != expected_bytes:
        raise InputError(f"its header says {expected_bytes:,} bytes of voxels, but it holds {actual_bytes:,}")
