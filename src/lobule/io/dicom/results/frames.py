"""The frames of a binary segmentation: their pixels and their functional groups.

Two breasts have hundreds of frames. Building a pydicom dataset for each takes seconds, so what frames have in
common is encoded once, and the sequences are assembled from bytes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from struct import Struct
from typing import Any

import numpy as np
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.dataset import Dataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import format_number_as_ds

from lobule.core.grid import Array
from lobule.io.dicom.origin import Reference
from lobule.io.dicom.results import codes

ITEM_TAG = b"\xfe\xff\x00\xe0"
SEQUENCE_HEADER = Struct("<HH2sxxI")  # Explicit VR little endian: the tag, the VR and the length.


@dataclass(frozen=True)
class Plane:
    """A slice or cine frame. An interpolated slice has no `source`, and ultrasound has no `position`."""

    source: Reference | None
    position: Sequence[float] | None


def format_decimals(values: Iterable[float]) -> list[str]:
    """Format `values` as DICOM decimal strings."""
    return [format_number_as_ds(round(float(value), 9)) for value in values]


def pack_frames(frames: Iterable[Array]) -> Iterator[bytes]:
    """Pack boolean frames at eight pixels to a byte, with no padding between frames."""
    remainder = np.empty(0, bool)
    for frame in frames:
        bits = np.concatenate([remainder, frame.ravel()]) if len(remainder) else frame.ravel()
        whole_bytes, remainder = np.split(bits, [len(bits) // 8 * 8])
        yield np.packbits(whole_bytes, bitorder="little").tobytes()
    yield np.packbits(remainder, bitorder="little").tobytes()


def add_frames(
    seg: Dataset, series_uid: str, planes: Sequence[Plane], frames: Sequence[tuple[int, int]]
) -> None:
    """Add the per-frame functional groups and the source references to `seg`.

    Args:
        seg: The segmentation.
        series_uid: The series of the source images.
        planes: All planes of the source.
        frames: The segment number and the index into `planes` of each frame.
    """
    derivation_code = _encode_values(DerivationCodeSequence=codes.SEGMENTATION.to_sequence())
    purpose = _encode_values(
        SpatialLocationsPreserved="YES", PurposeOfReferenceCodeSequence=codes.PROCESSING_SOURCE.to_sequence()
    )
    ranks = {index: rank for rank, index in enumerate(sorted({index for _, index in frames}), 1)}

    encode_reference = cache(_encode_reference)

    @cache
    def encode_derivation(index: int) -> bytes:
        if (image := planes[index].source) is None:
            return _encode_sequence("DerivationImageSequence")
        frame = _encode_values(ReferencedFrameNumber=image.frame) if image.frame else b""
        source = _encode_sequence("SourceImageSequence", encode_reference(image) + frame + purpose)
        return _encode_sequence("DerivationImageSequence", source + derivation_code)

    @cache
    def encode_position(index: int) -> bytes:
        if (position := planes[index].position) is None:
            return b""
        item = _encode_values(ImagePositionPatient=format_decimals(position))
        return _encode_sequence("PlanePositionSequence", item)

    @cache
    def encode_segment(number: int) -> bytes:
        item = _encode_values(ReferencedSegmentNumber=number)
        return _encode_sequence("SegmentIdentificationSequence", item)

    def encode_frame(number: int, index: int) -> bytes:
        indices = [number, ranks[index]] if encode_position(index) else [number]
        content = _encode_sequence("FrameContentSequence", _encode_values(DimensionIndexValues=indices))
        return encode_derivation(index) + content + encode_position(index) + encode_segment(number)

    # Viewers take the extent of the volume from these references, so they include the empty slices.
    images = dict.fromkeys(encode_reference(plane.source) for plane in planes if plane.source)
    instances = _encode_sequence("ReferencedInstanceSequence", *images)
    sequences = {
        "PerFrameFunctionalGroupsSequence": [encode_frame(*frame) for frame in frames],
        "ReferencedSeriesSequence": [instances + _encode_values(SeriesInstanceUID=series_uid)],
        "SourceImageSequence": list(images),
    }
    seg.NumberOfFrames = len(frames)
    for keyword, items in sequences.items():
        seg[keyword] = _create_raw_sequence(keyword, items)


def _encode_reference(image: Reference) -> bytes:
    return _encode_values(ReferencedSOPClassUID=image.sop_class, ReferencedSOPInstanceUID=image.instance)


def _encode_values(**values: Any) -> bytes:
    buffer = DicomBytesIO()
    buffer.is_implicit_VR = False
    buffer.is_little_endian = True
    for keyword in sorted(values, key=_get_tag):
        tag = _get_tag(keyword)
        write_data_element(buffer, DataElement(tag, dictionary_VR(tag), values[keyword]))
    return buffer.getvalue()


@cache
def _get_tag(keyword: str) -> BaseTag:
    return Tag(keyword)


def _create_raw_sequence(keyword: str, items: Iterable[bytes]) -> RawDataElement:
    """Create a sequence. Each of `items` is its elements, encoded in the order of their tags."""
    value = b"".join(ITEM_TAG + len(item).to_bytes(4, "little") + item for item in items)
    return RawDataElement(_get_tag(keyword), "SQ", len(value), value, 0, False, True)


def _encode_sequence(keyword: str, *items: bytes) -> bytes:
    tag, _, length, value, *_ = _create_raw_sequence(keyword, items)
    assert value is not None
    return SEQUENCE_HEADER.pack(tag.group, tag.element, b"SQ", length) + value
