"""seg.dcm: a binary DICOM Segmentation (PS3.3 A.51) on the pixels of the source images."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from pydicom import uid
from pydicom.datadict import dictionary_description
from pydicom.dataset import Dataset
from pydicom.tag import Tag

from lobule.core.grid import Array, Grid
from lobule.core.provenance import MaskKind
from lobule.core.ultrasound import Side
from lobule.core.version import __version__
from lobule.io.dicom.results import codes
from lobule.io.dicom.results.context import ExportContext, create_item, to_ascii
from lobule.io.dicom.results.frames import Plane, add_frames, format_decimals

SERIES_NUMBER = 9901
# The recommended display colors in CIELab: red, blue and yellow.
COLORS = {"lesions": (55.0, 70.0, 45.0), "breast": (65.0, -10.0, -40.0), "fgt": (85.0, 0.0, 75.0)}


@dataclass(frozen=True, eq=False)
class ResultSegment:
    """The voxels where `labels`, of shape (slices, rows, columns), equals `value`."""

    kind: MaskKind
    name: str
    side: Side | None
    labels: Array
    value: int
    model: str | None  # None if the user supplied the mask
    is_prompted: bool = False


def find_occupied_slices(segments: Sequence[ResultSegment]) -> list[list[int]]:
    """Return the indices of the slices that each segment occupies."""
    slice_indices = []
    for _, group in groupby(segments, key=lambda segment: id(segment.labels)):
        members = list(group)
        # One pass serves all segments of an array. Only the first pixel of each run is examined.
        planes = members[0].labels.reshape(len(members[0].labels), -1)
        values_by_slice = [{plane[0], *np.unique(plane[1:][plane[1:] != plane[:-1]])} for plane in planes]
        for segment in members:
            slice_indices.append(
                [index for index, values in enumerate(values_by_slice) if segment.value in values]
            )
    return slice_indices


def build_seg(
    context: ExportContext,
    segments: Sequence[ResultSegment],
    slice_indices: Sequence[Sequence[int]],
    pixel_data: bytes,
    grid: Grid,
    frame_index: int,
) -> Dataset:
    """Build the Segmentation.

    Args:
        context: The source images and the result's identity.
        segments: Segment number i is `segments[i - 1]`.
        slice_indices: The slices that each segment occupies.
        pixel_data: The packed frames, in that order.
        grid: The grid of the source images.
        frame_index: For a 2D `grid`, the segmented frame of the source.
    """
    origin = context.origin
    seg = context.create_instance(uid.SegmentationStorage, "SEG", "outlines", SERIES_NUMBER)
    seg.ImageType = ["DERIVED", "PRIMARY"]
    seg.ContentLabel = "LOBULE"
    seg.ContentDescription = "Research use only"
    seg.SegmentationType = "BINARY"
    seg.SegmentSequence = [
        _describe_segment(context, number, segment) for number, segment in enumerate(segments, 1)
    ]
    seg.SegmentsOverlap = "NO" if len({segment.kind for segment in segments}) == 1 else "UNDEFINED"
    seg.Rows, seg.Columns = grid.shape[-2:]
    seg.SamplesPerPixel = seg.BitsAllocated = seg.BitsStored = 1
    seg.HighBit = seg.PixelRepresentation = 0
    seg.PhotometricInterpretation = "MONOCHROME2"
    seg.PresentationLUTShape = "IDENTITY"
    seg.LossyImageCompression = "01" if origin.lossy else "00"
    seg.add_new("PixelData", "OB", pixel_data)
    dimensions = {"ReferencedSegmentNumber": "SegmentIdentificationSequence"}
    if grid.ndim == 3:
        dimensions["ImagePositionPatient"] = "PlanePositionSequence"
        seg.FrameOfReferenceUID = origin.frame_of_reference or context.create_uid("frame of reference")
        seg.PositionReferenceIndicator = None
        seg.SharedFunctionalGroupsSequence = [_describe_geometry(grid)]
        images = [origin.images.get(index) for index in range(grid.shape[0])]
        planes = [
            Plane(image, image.position if image else grid.to_patient(np.array([0, 0, index])).tolist())
            for index, image in enumerate(images)
        ]
    else:
        seg.PatientOrientation = None
        seg.SharedFunctionalGroupsSequence = [Dataset()]
        planes = [Plane(origin.images[frame_index], None)]
    organization_uid = context.create_uid("dimensions")
    seg.DimensionOrganizationSequence = [create_item(DimensionOrganizationUID=organization_uid)]
    seg.DimensionIndexSequence = [
        create_item(
            DimensionOrganizationUID=organization_uid,
            DimensionIndexPointer=Tag(keyword),
            FunctionalGroupPointer=Tag(group_keyword),
            DimensionDescriptionLabel=dictionary_description(keyword),
        )
        for keyword, group_keyword in dimensions.items()
    ]
    frames = [(number, index) for number, indices in enumerate(slice_indices, 1) for index in indices]
    add_frames(seg, origin.series, planes, frames)
    return seg


def _describe_geometry(grid: Grid) -> Dataset:
    axes = grid.affine[:3, :3] / grid.spacing[::-1]
    (slice_spacing,) = format_decimals([abs(float(np.cross(axes[:, 0], axes[:, 1]) @ grid.affine[:3, 2]))])
    measures = create_item(
        PixelSpacing=format_decimals(round(spacing, 7) for spacing in grid.spacing[1:]),
        SliceThickness=slice_spacing,
        SpacingBetweenSlices=slice_spacing,
    )
    orientation = create_item(ImageOrientationPatient=format_decimals(axes[:, :2].T.ravel()))
    return create_item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])


def _describe_segment(context: ExportContext, number: int, segment: ResultSegment) -> Dataset:
    category, property_type = codes.PROPERTIES[segment.kind]
    lightness, a, b = COLORS[segment.kind]
    # PS3.3 C.10.7.1.1 scales L* from 0 to 100, and a* and b* from -128 to 127, to 16 bits.
    color = [int(0xFFFF * fraction) for fraction in (lightness / 100, (a + 128) / 255, (b + 128) / 255)]
    item = create_item(
        SegmentNumber=number,
        SegmentLabel=segment.name,
        SegmentedPropertyCategoryCodeSequence=category.to_sequence(),
        SegmentedPropertyTypeCodeSequence=property_type.to_sequence(),
        AnatomicRegionSequence=codes.BREAST.to_sequence(),
        SegmentAlgorithmType="MANUAL",
        RecommendedDisplayCIELabValue=color,
        TrackingID=segment.name,
        TrackingUID=context.create_uid(segment.name),
    )
    if segment.side:
        laterality = codes.LATERALITY[segment.side]
        item.AnatomicRegionSequence[0].AnatomicRegionModifierSequence = laterality.to_sequence()
    if segment.model is not None:
        # A fine-tuned model's name is the user's text. A backslash would separate DICOM values.
        name = to_ascii(f"Lobule {segment.model}").replace("\\", "/")[:64]
        item.SegmentAlgorithmType = "SEMIAUTOMATIC" if segment.is_prompted else "AUTOMATIC"
        item.SegmentAlgorithmName = name
        item.SegmentationAlgorithmIdentificationSequence = [
            create_item(
                AlgorithmFamilyCodeSequence=codes.ARTIFICIAL_INTELLIGENCE.to_sequence(),
                AlgorithmName=name,
                AlgorithmVersion=__version__,
            )
        ]
    return item
