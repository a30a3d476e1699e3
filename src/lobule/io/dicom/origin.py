"""The DICOM images that a result refers to, and their patient and study."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pydicom
from pydicom.dataset import Dataset

from lobule.core.errors import wrap_read_errors
from lobule.io.dicom.decoding import get_frame_count
from lobule.io.dicom.files import get_sop_class, get_text, suppress_pydicom_warnings
from lobule.io.dicom.headers import Header

# The attributes that associate an object with its patient and study. The required ones may be empty.
REQUIRED_KEYWORDS = """
PatientName PatientID PatientBirthDate PatientSex StudyInstanceUID StudyDate StudyTime StudyID
AccessionNumber ReferringPhysicianName
""".split()  # noqa: SIM905
OPTIONAL_KEYWORDS = """
SpecificCharacterSet IssuerOfPatientID IssuerOfPatientIDQualifiersSequence IssuerOfAccessionNumberSequence
StudyDescription PatientIdentityRemoved DeidentificationMethod DeidentificationMethodCodeSequence
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Reference:
    """One source image."""

    sop_class: str
    instance: str
    frame: int | None = None  # counting from 1, in a file that holds several
    position: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Origin:
    """The source images of a result, and the patient and study attributes that it copies."""

    identity: Dataset = field(repr=False)
    series: str
    images: Mapping[int, Reference]  # by slice or cine frame; an interpolated slice has none
    frame_of_reference: str = ""
    lossy: bool = False

    @property
    def study(self) -> str:
        return get_text(self.identity, "StudyInstanceUID")

    @property
    def complete(self) -> bool:
        """Whether the images can be referenced. Some anonymizers blank their UIDs."""
        images = self.images.values()
        return bool(
            self.study and self.series and all(image.sop_class and image.instance for image in images)
        )


def create_frame_origin(dataset: Dataset) -> Origin:
    """Create the origin of an ultrasound image or cine loop."""
    count = get_frame_count(dataset)
    uids = (get_sop_class(dataset), get_text(dataset, "SOPInstanceUID"))
    return _create_origin(
        dataset, {index: Reference(*uids, index + 1 if count > 1 else None) for index in range(count)}
    )


@suppress_pydicom_warnings()
def create_slice_origin(headers: Mapping[int, Header]) -> Origin:
    """Create the origin of an MRI volume from its headers, by slice index."""
    first = next(iter(headers.values()))
    with wrap_read_errors(first.source, "DICOM"), first.source.open() as stream:
        dataset = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
        images = {
            index: Reference(
                header.get_text("SOPClassUID") or get_sop_class(dataset),
                header.tags.get("SOPInstanceUID", ("",))[0],
                header.frame + 1 if (header.get_number("NumberOfFrames") or 1) > 1 else None,
                header.get_numbers("ImagePositionPatient"),
            )
            for index, header in headers.items()
        }
        return _create_origin(dataset, images)


def _create_origin(dataset: Dataset, images: Mapping[int, Reference]) -> Origin:
    identity = Dataset()
    for keyword in (*REQUIRED_KEYWORDS, *OPTIONAL_KEYWORDS):
        if dataset.get(keyword):
            identity[keyword] = dataset[keyword]
        elif keyword in REQUIRED_KEYWORDS:
            setattr(identity, keyword, None)
    has_method = "DeidentificationMethod" in identity or "DeidentificationMethodCodeSequence" in identity
    if get_text(identity, "PatientIdentityRemoved") == "YES" and not has_method:
        identity.DeidentificationMethod = "Not stated in the source images"
    return Origin(
        identity,
        get_text(dataset, "SeriesInstanceUID"),
        images,
        get_text(dataset, "FrameOfReferenceUID"),
        get_text(dataset, "LossyImageCompression") == "01",
    )
