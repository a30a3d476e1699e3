"""A parser for selected top-level elements of a classic DICOM image, many times as fast as pydicom."""

from collections.abc import Container
from struct import Struct
from typing import IO, Any

from pydicom import uid
from pydicom.valuerep import EXPLICIT_VR_LENGTH_16, EXPLICIT_VR_LENGTH_32

# The stated value representation, the value (bytes unless already decoded), and whether it is little endian.
Element = tuple[str | None, Any, bool]

TRANSFER_SYNTAX_TAG = 0x00020010
PIXEL_DATA_TAG = 0x7FE00010
ITEM_GROUP = 0xFFFE
ITEM_ELEMENT = 0xE000
UNDEFINED_LENGTH = 0xFFFFFFFF
SHORT_VRS = {vr.encode(): vr.value for vr in EXPLICIT_VR_LENGTH_16}
LONG_VRS = {vr.encode(): vr.value for vr in EXPLICIT_VR_LENGTH_32}
CHUNK_BYTES = 1 << 14
MAX_HEADER_BYTES = 1 << 20
_unpack_element_header = Struct("<HH2sH").unpack_from
_unpack_length = Struct("<I").unpack_from


def scan_elements(stream: IO[bytes], tags: Container[int]) -> tuple[dict[int, Element], str, int, int] | None:
    """Read the top-level elements in `tags` without decoding them.

    Returns:
        The elements by tag, the transfer syntax, and the offset and stated length of the pixel data. None
        unless the file is little endian, conforms up to its pixel data, and has a short header.
    """
    data = stream.read(CHUNK_BYTES)
    if data[128:132] != b"DICM":
        return None
    elements: dict[int, Element] = {}
    offset = 132
    depth = 0
    previous_tag = -1
    syntax = ""
    is_implicit = False
    while True:
        # Read ahead, so that any requested value can be sliced from `data` at once.
        if offset + CHUNK_BYTES // 2 > len(data):
            if offset < MAX_HEADER_BYTES:
                data += stream.read(max(0, offset - len(data)) + CHUNK_BYTES)
            if offset + 12 > len(data):
                return None
        group, element, vr_code, length = _unpack_element_header(data, offset)
        offset += 8
        if group == ITEM_GROUP or (is_implicit and group != 2):
            vr = None
            (length,) = _unpack_length(data, offset - 4)
        elif (vr := SHORT_VRS.get(vr_code)) is None:
            if (vr := LONG_VRS.get(vr_code)) is None:
                return None
            (length,) = _unpack_length(data, offset)
            offset += 4
        if not depth:
            tag = group << 16 | element
            if tag <= previous_tag or tag > PIXEL_DATA_TAG:
                return None
            previous_tag = tag
            if tag == PIXEL_DATA_TAG:
                return (elements, syntax, offset, length) if syntax else None
            if tag == TRANSFER_SYNTAX_TAG:
                syntax = data[offset : offset + length].decode("latin-1").strip(" \0")
                if syntax in (uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian):
                    return None
                is_implicit = syntax == uid.ImplicitVRLittleEndian
            elif tag in tags:
                if offset + length > len(data):
                    return None
                elements[tag] = vr, data[offset : offset + length], True
        # Descend into sequences and items of undefined length, and skip every other value.
        if length == UNDEFINED_LENGTH:
            if vr not in (None, "SQ"):
                return None
            depth += 1
        elif group == ITEM_GROUP and element != ITEM_ELEMENT:
            depth -= 1
        else:
            offset += length
