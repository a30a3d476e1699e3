"""Reading DICOM segmentations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from pydicom.dataset import Dataset

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.grid import Array, Grid
from lobule.core.image import LabelMap
from lobule.core.limits import PIXELS, VALUES, find_volume_problem
from lobule.io.dicom.decoding import decode_frame, get_frame_count
from lobule.io.dicom.files import get_number, get_numbers, get_text, read_dataset, suppress_pydicom_warnings
from lobule.io.dicom.origin import Origin
from lobule.io.masks.segments import Segment, SegmentSelector
from lobule.io.sources import Source

MIN_SLICE_GAP_MM = 0.15  # Frames closer than this are on one slice.


@suppress_pydicom_warnings()
def read_seg_volume(
    source: Source, image_grid: Grid, selector: SegmentSelector, origin: Origin | None
) -> LabelMap:
    """Read a SEG of a volume. Frames are located by position, because references may be absent.

    Args:
        source: The file.
        image_grid: Supplies the slice spacing where it fits, because a SEG omits empty slices.
        selector: The segments to read.
        origin: If given, the SEG must belong to this study.

    Returns:
        Segment numbers, on the SEG's own pixels.

    Raises:
        InputError: The file is not such a SEG, or lacks the selected structure.
    """
    with wrap_read_errors(source, "a DICOM segmentation"):
        dataset = _open_seg(source, origin)
        frames = dataset.PerFrameFunctionalGroupsSequence
        measures = _get_group(dataset, frames[0], "PixelMeasuresSequence")
        orientation = _get_group(dataset, frames[0], "PlaneOrientationSequence")
        if "ImageOrientationPatient" not in orientation:
            raise InputError("gives no position in the patient, so it is not the mask of a volume")
        cosines = np.reshape(orientation.ImageOrientationPatient, (2, 3))
        positions = np.array(
            [_get_group(dataset, frame, "PlanePositionSequence").ImagePositionPatient for frame in frames],
            float,
        )
        normal = np.cross(*cosines.astype(float))
        offsets = positions @ normal - (positions @ normal).min()
        spacing = get_numbers(measures, "PixelSpacing")
        slice_spacing = _infer_slice_spacing(offsets, normal, spacing, measures, image_grid)
        slice_indices = (offsets / slice_spacing).round().astype(int)
        axes = [cosines[0] * spacing[1], cosines[1] * spacing[0], normal * slice_spacing]
        affine = np.eye(4)
        affine[:3] = np.column_stack([*axes, positions[offsets.argmin()]])
        grid = Grid((slice_indices.max() + 1, dataset.Rows, dataset.Columns), affine)
        if problem := find_volume_problem(grid.shape, grid.spacing):
            raise InputError(problem)
        labels = np.zeros(grid.shape, np.uint16)
        for index, values in _iter_selected_frames(dataset, selector):
            np.copyto(labels[slice_indices[index]], values, where=values > 0)
        return LabelMap(labels, grid)


@suppress_pydicom_warnings()
def read_seg_planes(
    source: Source, selector: SegmentSelector, origin: Origin | None
) -> dict[int | None, Array]:
    """Read a SEG of a 2D image or cine loop.

    Returns:
        Segment numbers by referenced frame, counted from 0. The key is None where no frame is referenced.

    Raises:
        InputError: The file is not a SEG, references another image than `origin`, or lacks the structure.
    """
    with wrap_read_errors(source, "a DICOM segmentation"):
        dataset = _open_seg(source, origin)
        planes: dict[int | None, Array] = {}
        for index, values in _iter_selected_frames(dataset, selector):
            frame = dataset.PerFrameFunctionalGroupsSequence[index]
            derivation = _get_group(dataset, frame, "DerivationImageSequence")
            image = (derivation.get("SourceImageSequence") or [Dataset()])[0]
            instance_uid = get_text(image, "ReferencedSOPInstanceUID")
            if origin and origin.complete and instance_uid not in ("", origin.images[0].instance):
                raise InputError("outlines another image than this one")
            frame_number = get_number(image, "ReferencedFrameNumber")
            frame_index = None if frame_number is None else int(frame_number) - 1
            np.copyto(planes.setdefault(frame_index, np.zeros_like(values)), values, where=values > 0)
        return planes


def _open_seg(source: Source, origin: Origin | None) -> Dataset:
    dataset = read_dataset(source)
    if get_text(dataset, "Modality") != "SEG":
        raise InputError(f"a DICOM file of modality {get_text(dataset, 'Modality')}, not a segmentation")
    if origin and origin.study and get_text(dataset, "StudyInstanceUID") != origin.study:
        raise InputError("belongs to another study: its Study Instance UID is not that of the images")
    PIXELS.require(dataset.Rows * dataset.Columns)
    VALUES.require(dataset.Rows * dataset.Columns * get_frame_count(dataset))
    return dataset


def _get_group(dataset: Dataset, frame: Dataset, keyword: str) -> Dataset:
    """Return the functional group `keyword` of `frame`, else the shared one, else an empty dataset."""
    shared = dataset.get("SharedFunctionalGroupsSequence") or [Dataset()]
    return (frame.get(keyword) or shared[0].get(keyword) or [Dataset()])[0]


def _iter_selected_frames(dataset: Dataset, selector: SegmentSelector) -> Iterator[tuple[int, Array]]:
    """Yield the index of each frame of a selected segment, and its pixels as segment numbers."""
    segments = [
        Segment(get_text(item, "SegmentLabel"), int(item.SegmentNumber))
        for item in dataset.get("SegmentSequence") or []
        if int(item.SegmentNumber)  # Segment 0 of a label map is its background.
    ] or [Segment("", 1)]
    described_numbers = [0, *(segment.value or 0 for segment in segments)]
    selected_numbers = [segment.value or 0 for segment in selector.select_segments(segments)]
    segmentation_type = get_text(dataset, "SegmentationType")
    fractional_planes: dict[int, dict[int, Array]] = defaultdict(dict)
    frames = dataset.PerFrameFunctionalGroupsSequence
    for index, (frame, plane) in enumerate(zip(frames, _iter_planes(dataset), strict=True)):
        if segmentation_type == "LABELMAP":
            if not np.isin(plane, described_numbers).all():
                raise InputError(f"frame {index + 1} holds a value that no segment describes")
            yield index, np.where(np.isin(plane, selected_numbers), plane, 0).astype(np.uint16)
            continue
        identification = _get_group(dataset, frame, "SegmentIdentificationSequence")
        number = int(get_number(identification, "ReferencedSegmentNumber") or 1)
        if number not in described_numbers and plane.any():
            raise InputError(f"frame {index + 1} belongs to segment {number}, which is not described")
        if number in selected_numbers and segmentation_type == "FRACTIONAL":
            fractional_planes[number][index] = plane
        elif number in selected_numbers:
            yield index, (plane > 0) * np.uint16(number)
    max_value = get_number(dataset, "MaximumFractionalValue") or 255
    for number, planes in fractional_planes.items():
        threshold = _select_threshold(list(planes.values()), max_value, number)
        for index, plane in planes.items():
            yield index, (plane >= threshold) * np.uint16(number)


def _select_threshold(planes: Sequence[Array], max_value: float, number: int) -> float:
    """Return the lowest foreground value of the fractional segment `number`."""
    peak = max(int(plane.max()) for plane in planes)
    if peak == 0 or peak >= max_value / 2:
        return max_value / 2
    # dcmjs stores binary masks as 0 and 1, and declares a maximum of 255.
    if all(np.isin(plane, (0, peak)).all() for plane in planes):
        return peak
    raise InputError(
        f"the fractions of segment {number} reach only {peak} of {max_value:g}, so it would be empty at a "
        "threshold of 0.5; save it as a binary segmentation"
    )


def _iter_planes(dataset: Dataset) -> Iterator[Array]:
    frame_count = get_frame_count(dataset)
    if dataset.BitsAllocated != 1 or dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        yield from (decode_frame(dataset, index) for index in range(frame_count))
        return
    # pydicom reads one byte too few of some frames that start within a byte.
    packed = np.frombuffer(dataset.PixelData, np.uint8)
    pixel_count = dataset.Rows * dataset.Columns
    for index in range(frame_count):
        byte_offset, bit_offset = divmod(index * pixel_count, 8)
        bits = np.unpackbits(packed[byte_offset : byte_offset + pixel_count // 8 + 2], bitorder="little")
        yield bits[bit_offset : bit_offset + pixel_count].reshape(dataset.Rows, dataset.Columns)


def _infer_slice_spacing(
    offsets: Array, normal: Array, spacing: tuple[float, ...], measures: Dataset, image_grid: Grid
) -> float:
    step = abs(float(image_grid.affine[:3, 2] @ normal))
    is_image_lattice = step > 0.99 * image_grid.spacing[0] and np.allclose(
        sorted(spacing), sorted(image_grid.spacing[1:]), 0.01
    )
    if is_image_lattice and np.abs(offsets / step - (offsets / step).round()).max() < 0.1:
        return step
    gaps = np.diff(np.sort(offsets))
    gaps = gaps[gaps > MIN_SLICE_GAP_MM]
    return abs(
        get_number(measures, "SpacingBetweenSlices")
        or (gaps.min() if gaps.size else None)
        or get_number(measures, "SliceThickness")
        or 1.0
    )
