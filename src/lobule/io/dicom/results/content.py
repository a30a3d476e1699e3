"""The content items of a structured report (PS3.3 C.17.3)."""

from collections.abc import Sequence
from typing import Any

from pydicom.dataset import Dataset
from pydicom.valuerep import format_number_as_ds

from lobule.io.dicom.origin import Reference
from lobule.io.dicom.results.codes import Code
from lobule.io.dicom.results.context import create_item, to_ascii

CONTAINS, MODIFIER, CONTEXT = "CONTAINS", "HAS CONCEPT MOD", "HAS OBS CONTEXT"  # RelationshipType


def create_container(name: Code, children: Sequence[Dataset], template: str = "") -> Dataset:
    """Create a CONTAINER. `template` is the number of the TID that it follows."""
    item = _create_content_item(
        "CONTAINER", name, CONTAINS, ContinuityOfContent="CONTINUOUS", ContentSequence=list(children)
    )
    if template:
        item.ContentTemplateSequence = [create_item(MappingResource="DCMR", TemplateIdentifier=template)]
    return item


def create_code_item(name: Code, value: Code, relationship: str = CONTAINS) -> Dataset:
    """Create a CODE item."""
    return _create_content_item("CODE", name, relationship, ConceptCodeSequence=value.to_sequence())


def create_text_item(name: Code, text: str, relationship: str = CONTAINS) -> Dataset:
    """Create a TEXT item, in ASCII."""
    return _create_content_item("TEXT", name, relationship, TextValue=to_ascii(text))


def create_uid_item(name: Code, value: str, relationship: str = CONTAINS) -> Dataset:
    """Create a UIDREF item."""
    return _create_content_item("UIDREF", name, relationship, UID=value)


def create_number_item(name: Code, unit: Code, value: float) -> Dataset:
    """Create a NUM item."""
    measured_value = create_item(
        MeasurementUnitsCodeSequence=unit.to_sequence(),
        NumericValue=format_number_as_ds(float(value)),
        FloatingPointValue=float(value),
    )
    return _create_content_item("NUM", name, CONTAINS, MeasuredValueSequence=[measured_value])


def create_image_item(name: Code, image: Reference, segment_number: int | None = None) -> Dataset:
    """Create an IMAGE item that references `image`, or one segment of it."""
    reference = create_item(ReferencedSOPClassUID=image.sop_class, ReferencedSOPInstanceUID=image.instance)
    if image.frame:
        reference.ReferencedFrameNumber = image.frame
    if segment_number:
        reference.ReferencedSegmentNumber = segment_number
    return _create_content_item("IMAGE", name, CONTAINS, ReferencedSOPSequence=[reference])


def _create_content_item(value_type: str, name: Code, relationship: str, **values: Any) -> Dataset:
    return create_item(
        RelationshipType=relationship,
        ValueType=value_type,
        ConceptNameCodeSequence=name.to_sequence(),
        **values,
    )
