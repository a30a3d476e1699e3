"""Reading an ultrasound image or cine loop from DICOM."""

from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.pixels.processing import apply_color_lut

from lobule.core.errors import InputError, NotAnImageError, wrap_read_errors
from lobule.core.grid import Array
from lobule.core.limits import require_frames
from lobule.core.provenance import Scanner
from lobule.core.ultrasound import Flag, Side, UltrasoundStudy
from lobule.io.dicom.calibration import COLOR_FLOW, CONTINUOUS_DOPPLER, PULSED_DOPPLER, read_calibration
from lobule.io.dicom.decoding import FrameTable, decode_frame, get_frame_count, index_fragments
from lobule.io.dicom.files import (
    create_pseudonym,
    get_number,
    get_sop_class,
    get_text,
    get_texts,
    read_dataset,
    suppress_pydicom_warnings,
)
from lobule.io.dicom.origin import create_frame_origin
from lobule.io.sources import Source
from lobule.processing.intensity import to_8bit

# Bits of the fourth value of ImageType: continuous, pulsed, color, color M-mode and power Doppler.
DOPPLER_BITS = 0x0004 | 0x0008 | 0x0010 | 0x0020 | 0x0100
SIDES: dict[str, Side] = {"L": "left", "R": "right"}


@suppress_pydicom_warnings()
def read_ultrasound_dicom(source: Source) -> UltrasoundStudy:
    """Read the header of `source`. Frames are decoded on demand.

    Raises:
        NotAnImageError: The object is not an image.
        InputError: The file is damaged, of another modality, or a 3D volume.
    """
    with wrap_read_errors(source, "DICOM"):
        dataset = read_dataset(source)
        _require_ultrasound(dataset)
        shape = (int(dataset.Rows), int(dataset.Columns))
        require_frames(get_frame_count(dataset), *shape)
        calibration = read_calibration(dataset, shape)
        decoder = _create_decoder(dataset)

        @lru_cache(maxsize=1)
        def read_frame(index: int) -> Array:
            with wrap_read_errors(source, "DICOM pixels; it may be truncated"):
                pixels = decoder(index)
                if pixels.shape[:2] != shape:
                    raise InputError(f"its header says {shape} pixels, but it holds {pixels.shape[:2]}")
                return pixels

        return UltrasoundStudy(
            grid=calibration.grid,
            frame=read_frame,
            frame_count=get_frame_count(dataset),
            name=create_pseudonym("us", get_text(dataset, "SOPInstanceUID") or source.compute_checksum()),
            regions=calibration.regions,
            side=SIDES.get((get_text(dataset, "ImageLaterality") or get_text(dataset, "Laterality")).upper()),
            flags=_read_flags(dataset),
            warnings=calibration.warnings,
            origin=create_frame_origin(dataset),
            scanner=Scanner(
                get_text(dataset, "Manufacturer") or None, get_text(dataset, "ManufacturerModelName") or None
            ),
            body_part=_read_body_part(dataset),
        )


def _require_ultrasound(dataset: Dataset) -> None:
    sop_class = get_sop_class(dataset)
    modality = get_text(dataset, "Modality").upper()
    is_ultrasound = modality == "US" or (not modality and "Ultrasound" in sop_class.name)
    is_known_class = bool(sop_class.keyword) and "Storage" in sop_class.name
    if is_known_class and "Image" not in sop_class.name and "Volume" not in sop_class.name:
        raise NotAnImageError(f"a DICOM object with no scan in it ({sop_class.name})")
    if modality and not is_ultrasound:
        raise InputError(f"its modality is {modality}, not ultrasound (US)")
    if not dataset.get("PixelData"):
        raise InputError("holds no pixel data; it is probably truncated")
    if not is_ultrasound:
        raise InputError("names no modality, so it cannot be taken for ultrasound")
    if sop_class == uid.EnhancedUSVolumeStorage:
        raise InputError("a 3D ultrasound volume; only 2D images and cine loops are analyzed")


def _create_decoder(dataset: Dataset) -> Callable[[int], Array]:
    if dataset.file_meta.TransferSyntaxUID in uid.MPEGTransferSyntaxes:
        from lobule.io.dicom.video import VideoDecoder

        return VideoDecoder(dataset).read_frame
    get_frame_table = cache(partial(index_fragments, dataset))
    return lambda index: _decode_8bit_frame(dataset, index, get_frame_table())


@suppress_pydicom_warnings()
def _decode_8bit_frame(dataset: Dataset, index: int, frame_table: FrameTable | None) -> Array:
    pixels = decode_frame(dataset, index, frame_table)
    color_model = get_text(dataset, "PhotometricInterpretation") if pixels.ndim == 2 else "RGB"
    if color_model == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)[..., :3]
        # Some scanners store 8-bit colors in the low byte of 16-bit entries.
        return (pixels >> 8 if pixels.max() > 255 else pixels).astype(np.uint8)
    if color_model == "MONOCHROME1":
        max_value = 2 ** (dataset.BitsStored - dataset.PixelRepresentation) - 1
        pixels = max_value - pixels.astype(np.int32)
    return to_8bit(pixels)


def _read_body_part(dataset: Dataset) -> str:
    region = (dataset.get("AnatomicRegionSequence") or [Dataset()])[0]
    return (get_text(dataset, "BodyPartExamined") or get_text(region, "CodeMeaning")).upper()


def _read_flags(dataset: Dataset) -> frozenset[Flag]:
    """Read the imaging modes. UltrasoundColorDataPresent is ignored: scanners set it for tinted B-mode."""
    regions = dataset.get("SequenceOfUltrasoundRegions") or []
    data_types = {get_number(item, "RegionDataType") for item in regions}
    image_type = get_texts(dataset, "ImageType")
    modes = image_type[3] if len(image_type) > 3 else ""
    mode_bits = int(modes, 16) if len(modes) == 4 and set(modes.upper()) <= set("0123456789ABCDEF") else 0
    flags: set[Flag] = set()
    if data_types & {COLOR_FLOW, PULSED_DOPPLER, CONTINUOUS_DOPPLER} or mode_bits & DOPPLER_BITS:
        flags.add("doppler")
    if "ELAST" in " ".join(image_type).upper():
        flags.add("elastography")
    return frozenset(flags)
