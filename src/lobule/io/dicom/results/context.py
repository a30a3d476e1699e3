"""What SEG and SR share: UIDs derived from the result, and the patient and study that they belong to."""

import io
import re
from dataclasses import dataclass
from typing import Any

from pydicom import uid
from pydicom.charset import convert_encodings
from pydicom.dataset import Dataset, FileMetaDataset

from lobule.core.version import __version__
from lobule.io.dicom.files import get_text
from lobule.io.dicom.origin import Origin

DEFAULT_DATE = "19000101"
CORRECTED_SERIES_OFFSET = 10


def create_item(**values: Any) -> Dataset:
    """Create a dataset from DICOM keywords and their values."""
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def to_ascii(text: str) -> str:
    """Replace the characters that the source's character set may lack."""
    return text.encode("ascii", "replace").decode()


@dataclass(frozen=True)
class ExportContext:
    """The source and identity of one result's DICOM objects.

    Attributes:
        origin: The source images.
        digest: A hash of the input, models, options and result.
        is_corrected: The user supplied or edited a mask.
    """

    origin: Origin
    digest: str
    is_corrected: bool

    def create_uid(self, purpose: str) -> uid.UID:
        """Return a UID that depends only on `digest` and `purpose`."""
        return uid.generate_uid(entropy_srcs=["lobule", self.digest, purpose])

    def create_instance(self, sop_class: uid.UID, modality: str, title: str, series_number: int) -> Dataset:
        """Create an object with the patient, study, series, equipment and SOP Common modules."""
        identity = self.origin.identity
        # The current time would make two runs differ under one UID, so objects have the time of their study.
        date = get_text(identity, "StudyDate")
        time = get_text(identity, "StudyTime")
        if self.is_corrected:
            series_number += CORRECTED_SERIES_OFFSET
        description = f"{title}, corrected" if self.is_corrected else title
        dataset = create_item(
            SOPClassUID=sop_class,
            SOPInstanceUID=self.create_uid(title),
            InstanceNumber=1,
            Modality=modality,
            SeriesInstanceUID=self.create_uid(f"{title} series"),
            SeriesNumber=series_number,
            SeriesDescription=f"Lobule {description} (research use only)",
            Manufacturer="Lobule",
            ManufacturerModelName="Lobule",
            SoftwareVersions=__version__,
            DeviceSerialNumber="0",
            ContentDate=date if re.fullmatch(r"\d{8}", date) else DEFAULT_DATE,
            ContentTime=time if re.fullmatch(r"(\d\d){1,3}|\d{6}\.\d{1,6}", time) else "000000",
        )
        dataset.update(identity)
        return dataset


def encode_instance(dataset: Dataset) -> bytes:
    """Return `dataset` as a DICOM file in Explicit VR Little Endian."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    # If the original encoding equals the target's, pydicom copies pre-encoded elements without parsing them.
    charset = dataset.get("SpecificCharacterSet")
    dataset.set_original_encoding(False, True, convert_encodings(charset) if charset else "iso8859")
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
