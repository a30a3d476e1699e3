"""The attributes that sort a study, read quickly from each of its thousands of files."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.dataset import Dataset
from pydicom.tag import Tag

from lobule.core.errors import InputError, NotAnImageError, wrap_read_errors
from lobule.core.grid import Array
from lobule.io.dicom.elements import Element, scan_elements
from lobule.io.dicom.files import as_numbers, as_texts, require_bounded, suppress_pydicom_warnings
from lobule.io.sources import Source

Tags = dict[str, tuple[str, ...]]

KEYWORDS = """
SOPClassUID SOPInstanceUID PatientID StudyInstanceUID SeriesInstanceUID FrameOfReferenceUID Modality
Manufacturer ManufacturerModelName MagneticFieldStrength BodyPartExamined StudyDate StudyTime
SeriesNumber SeriesDescription SpecificCharacterSet ImageType ComplexImageComponent InstanceNumber
AcquisitionNumber TemporalPositionIdentifier AcquisitionDate AcquisitionTime AcquisitionDateTime
AcquisitionDuration TriggerTime ContentTime SeriesTime ScanningSequence SequenceName ScanOptions
MRAcquisitionType RepetitionTime EchoTime InversionTime FlipAngle DiffusionBValue
SpectrallySelectedSuppression ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness
Rows Columns NumberOfFrames SamplesPerPixel PhotometricInterpretation BitsAllocated BitsStored
PixelRepresentation RescaleSlope RescaleIntercept
""".split()  # noqa: SIM905
# Tags are plain integers here, because pydicom's `Tag` is slow to look up.
KEYWORD_BY_TAG = {int(Tag(keyword)): keyword for keyword in KEYWORDS}
# For each private tag: its name here, the value representation that implicit VR files omit, and the prefix
# of its private creator.
PRIVATE_TAGS = {
    0x0019_100C: ("SiemensBValue", "IS", "SIEMENS"),
    0x0019_105A: ("GeMicroseconds", "FL", "GE"),
    0x0019_10A4: ("GeSaturation", "SS", "GE"),
    0x0021_1175: ("SiemensImageType", "CS", "SIEMENS"),
    0x0043_102F: ("GeComplexComponent", "SS", "GE"),
    0x0043_1039: ("GeBValue", "IS", "GE"),
    0x0065_1009: ("UihBValue", "FD", "IMAGE PRIVATE HEADER"),
    0x2001_1003: ("PhilipsBValue", "FL", "PHILIPS"),
    0x2005_100E: ("PhilipsScaleSlope", "FL", "PHILIPS"),
    0x2005_1011: ("PhilipsImageType", "CS", "PHILIPS"),
}
# The classic keyword for each tag of enhanced multi-frame files.
ENHANCED_TAGS = {
    int(Tag(enhanced)): classic
    for enhanced, classic in {
        "FrameType": "ImageType",
        "EffectiveEchoTime": "EchoTime",
        "FrameAcquisitionDateTime": "AcquisitionDateTime",
        "FrameAcquisitionNumber": "AcquisitionNumber",
        "TemporalPositionIndex": "TemporalPositionIdentifier",
        "PulseSequenceName": "SequenceName",
        "InversionTimes": "InversionTime",
    }.items()
}
SHARED_GROUPS_TAG = 0x5200_9229
PER_FRAME_GROUPS_TAG = 0x5200_9230
DESCRIPTION_TAG = 0x0008_103E
MANUFACTURER_TAG = 0x0008_0070
CREATOR_TAGS = {tag: tag & 0xFFFF0000 | (tag & 0xFF00) >> 8 for tag in PRIVATE_TAGS}
READ_TAGS = frozenset(
    [
        *KEYWORD_BY_TAG,
        *PRIVATE_TAGS,
        *CREATOR_TAGS.values(),
        *ENHANCED_TAGS,
        SHARED_GROUPS_TAG,
        PER_FRAME_GROUPS_TAG,
    ]
)
PYDICOM_READ_TAGS = [Tag(tag) for tag in READ_TAGS]
NATIVE_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)


@dataclass(frozen=True, eq=False, slots=True)
class Header:
    """The attributes of one image: a whole file, or one frame of it.

    Attributes:
        offset: The position of the file's pixel data, if they are uncompressed and little endian.
        truncated: The file ends before its pixel data do.
        has_pixels: False for an object that is no image, such as Philips Raw Data or a spectrum.
    """

    source: Source
    frame: int
    tags: Tags
    offset: int | None = None
    truncated: bool = False
    has_pixels: bool = True

    def get_text(self, name: str) -> str:
        """Return the values of the attribute `name`, joined by backslashes."""
        return "\\".join(self.tags.get(name, ()))

    def get_words(self, name: str) -> tuple[str, ...]:
        """Return the values of the attribute `name` in upper case."""
        return tuple(word.upper() for word in self.tags.get(name, ()))

    def get_numbers(self, name: str) -> tuple[float, ...]:
        """Return the numbers in the attribute `name`; empty if it is absent or malformed."""
        return as_numbers(self.tags.get(name, ()))

    def get_number(self, name: str) -> float | None:
        """Return the first number in the attribute `name`; None if it is absent or malformed."""
        numbers = as_numbers(self.tags[name]) if name in self.tags else ()
        return numbers[0] if numbers else None

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns; 0 where absent."""
        return int(self.get_number("Rows") or 0), int(self.get_number("Columns") or 0)


@suppress_pydicom_warnings()
def read_headers(source: Source) -> list[Header]:
    """Return a header for each frame of an enhanced MR file, or one for any other DICOM file.

    Raises:
        NotAnImageError: The file is a DICOMDIR.
        InputError: The file cannot be parsed, or belongs to no series.
    """
    with wrap_read_errors(source, "DICOM"), source.open() as stream:
        if header := _scan_classic_header(source, stream):
            return [header]
        stream.seek(0)
        require_bounded(stream)
        dataset = pydicom.dcmread(
            stream, stop_before_pixels=True, specific_tags=PYDICOM_READ_TAGS, force=True
        )
        header = _create_header(source, dataset, stream)
        if (
            PER_FRAME_GROUPS_TAG not in dataset
            or header.get_text("Modality") != "MR"
            or not header.has_pixels
        ):
            return [header]
        return list(_iter_frame_headers(header, dataset))


def _scan_classic_header(source: Source, stream: IO[bytes]) -> Header | None:
    """Return the header of a single-frame image without calling `dcmread`; None if that is needed."""
    if (scanned := scan_elements(stream, READ_TAGS)) is None:
        return None
    elements, syntax, offset, length = scanned
    if PER_FRAME_GROUPS_TAG in elements or _needs_character_set(elements):
        return None
    tags = _decode_tags(elements, elements)
    if "SeriesInstanceUID" not in tags:
        return None
    if syntax not in NATIVE_SYNTAXES:
        return Header(source, 0, tags)
    return Header(source, 0, tags, offset, truncated=offset + length > source.get_size())


def _create_header(source: Source, dataset: Dataset, stream: IO[bytes]) -> Header:
    """Return the top-level header of `dataset`. `dcmread` has left `stream` at the pixel data element."""
    start = stream.tell()
    pixel_element = stream.read(12)
    elements = _get_elements(dataset)
    tags = _decode_tags(elements, elements)
    if "SeriesInstanceUID" not in tags and "SeriesNumber" not in tags:
        if "DirectoryStorage" in uid.UID(dataset.file_meta.get("MediaStorageSOPClassUID") or "").keyword:
            raise NotAnImageError("a DICOMDIR index; the images themselves are read instead")
        raise InputError("belongs to no series; it may be cut off within its header")
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        return Header(source, 0, tags, has_pixels="BitsAllocated" in tags)
    if syntax in NATIVE_SYNTAXES and pixel_element[:4] == b"\xe0\x7f\x10\x00":
        is_implicit = dataset.original_encoding[0]
        offset = start + (8 if is_implicit else 12)
        length = int.from_bytes(pixel_element[4:8] if is_implicit else pixel_element[8:], "little")
        return Header(source, 0, tags, offset, truncated=offset + length > source.get_size())
    if pixel_element:
        return Header(source, 0, tags)
    is_image_class = "Image" in uid.UID(dataset.get("SOPClassUID") or "").name
    truncated = is_image_class and tags.get("Modality") == ("MR",)
    return Header(source, 0, tags, truncated=truncated, has_pixels=truncated)


def _iter_frame_headers(file_header: Header, dataset: Dataset) -> Iterator[Header]:
    root = _get_elements(dataset)
    shared_tags = dict(file_header.tags)
    for item in _iter_nested_items(dataset.get("SharedFunctionalGroupsSequence") or []):
        shared_tags |= _decode_tags(_get_elements(item), root)
    for index, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        tags = dict(shared_tags)
        for item in _iter_nested_items([groups]):
            tags |= _decode_tags(_get_elements(item), root)
        tags["SOPInstanceUID"] = (*file_header.tags.get("SOPInstanceUID", ()), str(index))
        yield Header(file_header.source, index, tags, file_header.offset, file_header.truncated)


def _iter_nested_items(items: Any) -> Iterator[Dataset]:
    """Yield `items` and every item within them, private sequences first so that standard values win."""
    for item in items:
        sequences = [element for element in item if element.VR == "SQ"]
        for element in sorted(sequences, key=lambda element: not element.tag.is_private):
            if element.keyword not in ("ReferencedImageSequence", "DerivationImageSequence"):
                yield from _iter_nested_items(element.value)
        yield item


def _get_elements(item: Dataset) -> dict[int, Element]:
    elements: dict[int, Element] = {
        int(tag): (element.VR, element.value, getattr(element, "is_little_endian", True))
        for tag, element in item.items()
    }
    if _needs_character_set(elements):
        elements[DESCRIPTION_TAG] = None, item[DESCRIPTION_TAG].value, True
    return elements


def _needs_character_set(elements: dict[int, Element]) -> bool:
    description = elements[DESCRIPTION_TAG][1] if DESCRIPTION_TAG in elements else None
    return isinstance(description, bytes) and (not description.isascii() or b"\x1b" in description)


def _decode_tags(elements: dict[int, Element], root: dict[int, Element]) -> Tags:
    """Return the non-empty known attributes in `elements`. `root` holds the file's top-level elements."""
    tags = {}
    for tag in elements:
        name = KEYWORD_BY_TAG.get(tag) or ENHANCED_TAGS.get(tag)
        vr = None
        if name is None:
            if tag not in PRIVATE_TAGS:
                continue
            name, vr, creator_prefix = PRIVATE_TAGS[tag]
            creator = _get_values(elements, CREATOR_TAGS[tag]) or _get_values(root, MANUFACTURER_TAG)
            if not "".join(creator).upper().startswith(creator_prefix):
                continue
        if any(values := _get_values(elements, tag, vr)):
            tags[name] = values
    return tags


def _get_values(elements: dict[int, Element], tag: int, default_vr: str | None = None) -> tuple[str, ...]:
    vr, value, is_little_endian = elements.get(tag) or (None, None, True)
    if not isinstance(value, bytes):
        return as_texts(value)
    if not value:
        return ()
    return _decode_value(tag, vr if vr and vr != "UN" else default_vr, value, is_little_endian)


@lru_cache(maxsize=8192)
def _decode_value(tag: int, vr: str | None, value: bytes, is_little_endian: bool) -> tuple[str, ...]:
    """Cached, because most values repeat through a series, and decoding costs more than reading."""
    raw = RawDataElement(Tag(tag), vr, len(value), value, 0, vr is None, is_little_endian)
    try:
        return as_texts(convert_raw_data_element(raw).value)
    except (ValueError, pydicom.errors.BytesLengthException):
        return ()


def get_image_plane(header: Header) -> Array | None:
    """Return three LPS vectors: the column step, the row step, and the centre of the first pixel.

    Returns None if `header` lacks a valid orientation, spacing or position.
    """
    cosines = header.get_numbers("ImageOrientationPatient")
    spacing = header.get_numbers("PixelSpacing")
    position = header.get_numbers("ImagePositionPatient")
    if (len(cosines), len(spacing), len(position)) != (6, 2, 3) or min(spacing) <= 0 or not any(cosines):
        return None
    # PixelSpacing gives the distance between rows first.
    return np.array([cosines[:3], cosines[3:], position]) * [[spacing[1]], [spacing[0]], [1]]
