"""The quick reading of headers gives what pydicom's does, or leaves the file to it."""

import io

import numpy as np
import pytest
from pydicom import uid
from pydicom.dataset import Dataset
from support.synthetic_mri import PHASES, create_datasets

from lobule.core.errors import InputError
from lobule.io.dicom import headers
from lobule.io.dicom.elements import CHUNK_BYTES, scan_elements
from lobule.io.sources import Source

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value for VR")


def encode_image(syntax, undefined, padding):
    image = next(iter(create_datasets(PHASES[0], 5)))
    image.Manufacturer, image.EchoTime = "SIEMENS", None
    image.private_block(0x0019, "SIEMENS MR HEADER", create=True).add_new(0x0C, "IS", "800")
    image.private_block(0x0009, "PADDING", create=True).add_new(0x01, "OB", bytes(padding))
    # Values within sequences must not be taken for the image's own.
    inner, outer = Dataset(), Dataset()
    inner.SeriesNumber, inner.Rows = 99, 3
    outer.ReferencedImageSequence = [inner, inner]
    image.ReferencedStudySequence = [outer, Dataset()]
    image["ReferencedStudySequence"].is_undefined_length = undefined
    outer["ReferencedImageSequence"].is_undefined_length = undefined
    outer.is_undefined_length_sequence_item = undefined
    image.file_meta.TransferSyntaxUID = syntax
    image.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def read_both_ways(content, path, monkeypatch):
    def read_summary():
        try:
            return [
                (header.tags, header.offset, header.truncated)
                for header in headers.read_headers(Source(path))
            ]
        except InputError as error:
            return str(error)

    path.write_bytes(content)
    with monkeypatch.context() as patch:
        patch.setattr(headers, "scan_elements", lambda *_: None)
        parsed = read_summary()
    return read_summary(), parsed


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize("undefined", [False, True])
@pytest.mark.parametrize("padding", [2, CHUNK_BYTES - 900, 5 * CHUNK_BYTES])
def test_scan_elements_matches_pydicom(tmp_path, monkeypatch, syntax, undefined, padding):
    content = encode_image(syntax, undefined, padding)
    assert scan_elements(io.BytesIO(content), headers.READ_TAGS) is not None
    scanned, parsed = read_both_ways(content, tmp_path / "image.dcm", monkeypatch)
    assert scanned == parsed
    tags, offset, truncated = scanned[0]
    assert (tags["SeriesNumber"], tags["SiemensBValue"], truncated) == (("5",), ("800",), False)
    assert content[offset:] == PHASES[0][0].astype("<u2").tobytes()
    for end in [*np.random.default_rng(0).integers(132, offset, 8), offset - 1, offset, offset + 9]:
        scanned, parsed = read_both_ways(content[:end], tmp_path / "image.dcm", monkeypatch)
        assert scanned == parsed


def test_scan_elements_declines_misdeclared_encoding(tmp_path, monkeypatch):
    content = encode_image(uid.ExplicitVRLittleEndian, False, 2)
    content = content.replace(b"1.2.840.10008.1.2.1\0", b"1.2.840.10008.1.2\0\0\0")
    assert scan_elements(io.BytesIO(content), headers.READ_TAGS) is None
    assert read_both_ways(content, tmp_path / "image.dcm", monkeypatch)[0][0][0]["SeriesNumber"] == ("5",)
