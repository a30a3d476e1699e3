"""sr.dcm: the measurements of findings.json as a TID 1500 report.

3D Slicer makes a table of the groups under "Imaging Measurements": it fills the columns by position, and
takes group i for segment i. So these groups describe the first segments, which are of one kind, and have the
same measurements. Everything else is in "Supplementary measurements" containers. Empty NUM items are no
alternative, because highdicom cannot read them.
"""

from collections.abc import Collection, Sequence

from pydicom import uid
from pydicom.dataset import Dataset

from lobule.core.findings import FindingsData, Lesion, MriLesion
from lobule.io.dicom.origin import Reference
from lobule.io.dicom.results import codes
from lobule.io.dicom.results.codes import Code
from lobule.io.dicom.results.content import (
    CONTEXT,
    MODIFIER,
    create_code_item,
    create_container,
    create_image_item,
    create_number_item,
    create_text_item,
    create_uid_item,
)
from lobule.io.dicom.results.context import ExportContext, create_item
from lobule.io.dicom.results.segmentation import ResultSegment

SERIES_NUMBER = 9902
DISCLAIMER = "Research use only."
MALIGNANCY_DISCLAIMER = (
    "The malignancy score is a research score. It is not a diagnosis or a BI-RADS category."
)

Quantity = tuple[Code, Code]  # concept name and unit


def build_sr(
    context: ExportContext,
    findings: FindingsData,
    segments: Sequence[ResultSegment],
    seg: Dataset | None,
    image: Reference,
) -> Dataset:
    """Build the report, with a group for each segment and a summary.

    Args:
        context: The source images and the result's identity.
        findings: The measurements.
        segments: The segments of `seg`, in order.
        seg: The Segmentation, or None if there are no segments.
        image: A source image.
    """
    evidence = {context.origin.series: image}
    table_groups: list[Dataset] = []
    other_groups: list[Dataset] = []
    if seg is not None:
        evidence[seg.SeriesInstanceUID] = seg_reference = Reference(seg.SOPClassUID, seg.SOPInstanceUID)
        table_rows = [
            _collect_measurements(findings, row) for row in segments if row.kind == segments[0].kind
        ]
        table_columns = set(table_rows[0]).intersection(*table_rows)
        for number, segment in enumerate(segments, 1):
            is_in_table = number <= len(table_rows)
            columns = table_columns if is_in_table else None
            group = _create_segment_group(context, findings, segment, columns, seg_reference, number, image)
            (table_groups if is_in_table else other_groups).append(group)
    content = [
        create_code_item(codes.LANGUAGE, codes.ENGLISH, MODIFIER),
        create_code_item(codes.OBSERVER_TYPE, codes.DEVICE, CONTEXT),
        create_uid_item(codes.DEVICE_UID, uid.generate_uid(entropy_srcs=["lobule"]), CONTEXT),
        create_text_item(codes.DEVICE_NAME, "Lobule", CONTEXT),
        create_code_item(codes.PROCEDURE_REPORTED, codes.PROCEDURES[findings.modality], MODIFIER),
    ]
    if table_groups:
        content.append(create_container(codes.IMAGING_MEASUREMENTS, table_groups))
    content += [
        create_container(codes.QUALITATIVE_EVALUATIONS, [create_text_item(codes.COMMENT, DISCLAIMER)]),
        create_container(codes.SUPPLEMENT, [*other_groups, _create_summary_group(context, findings, image)]),
    ]
    document = context.create_instance(uid.ComprehensiveSRStorage, "SR", "measurements", SERIES_NUMBER)
    document.update(create_container(codes.REPORT, content, "1500"))
    del document.RelationshipType
    document.CodingSchemeIdentificationSequence = [
        create_item(CodingSchemeDesignator=codes.PRIVATE, CodingSchemeName="Lobule")
    ]
    document.CurrentRequestedProcedureEvidenceSequence = [_create_evidence(context.origin.study, evidence)]
    document.ReferencedPerformedProcedureStepSequence = []
    document.PerformedProcedureCodeSequence = []
    document.CompletionFlag = "COMPLETE"
    document.VerificationFlag = "UNVERIFIED"
    document.PreliminaryFlag = "PRELIMINARY"
    return document


def _create_evidence(study_uid: str, images_by_series: dict[str, Reference]) -> Dataset:
    series_items = [
        create_item(
            SeriesInstanceUID=series_uid,
            ReferencedSOPSequence=[
                create_item(ReferencedSOPClassUID=image.sop_class, ReferencedSOPInstanceUID=image.instance)
            ],
        )
        for series_uid, image in images_by_series.items()
    ]
    return create_item(StudyInstanceUID=study_uid, ReferencedSeriesSequence=series_items)


def _create_segment_group(
    context: ExportContext,
    findings: FindingsData,
    segment: ResultSegment,
    columns: Collection[Quantity] | None,
    seg: Reference,
    number: int,
    image: Reference,
) -> Dataset:
    """Create the group of segment `number`. Measurements outside `columns` go into a nested container."""
    category, finding_type = codes.PROPERTIES[segment.kind]
    site = create_code_item(codes.FINDING_SITE, codes.BREAST, MODIFIER)
    if segment.side:
        site.ContentSequence = [
            create_code_item(codes.SITE_LATERALITY, codes.LATERALITY[segment.side], MODIFIER)
        ]
    items = [
        *_create_tracking_items(context, segment.name),
        create_code_item(codes.FINDING_CATEGORY, category),
        create_code_item(codes.FINDING, finding_type),
        site,
    ]
    supplement: list[Dataset] = []
    for quantity, value in _collect_measurements(findings, segment).items():
        (items if columns is None or quantity in columns else supplement).append(
            create_number_item(*quantity, value)
        )
    lesion = _get_lesion(findings, segment)
    items += _create_evaluations(lesion)
    if isinstance(lesion, Lesion):
        template = "1410"  # planar ROI
        items.append(create_image_item(codes.REFERENCED_FRAME, seg, number))
        items.append(create_image_item(codes.SOURCE_IMAGE, image))
    else:
        template = "1411"  # volumetric ROI
        items.append(create_image_item(codes.REFERENCED_SEGMENT, seg, number))
        items.append(create_uid_item(codes.SOURCE_SERIES, context.origin.series))
    if supplement:
        items.append(create_container(codes.SUPPLEMENT, supplement))
    return create_container(codes.MEASUREMENT_GROUP, items, template)


def _create_summary_group(context: ExportContext, findings: FindingsData, image: Reference) -> Dataset:
    """Create the group that states the lesion count, also where it is 0, and all warnings."""
    items = _create_tracking_items(context, "Summary")
    if "lesions" not in findings.not_run:
        items.append(create_number_item(codes.LESION_COUNT, codes.NO_UNITS, len(findings.lesions)))
    if findings.ftv_ml is not None:
        items.append(create_number_item(codes.FTV, codes.MILLILITERS, findings.ftv_ml))
    items.append(create_image_item(codes.MEASUREMENT_SOURCE, image))
    items += [create_text_item(codes.COMMENT, comment) for comment in (DISCLAIMER, *findings.warnings)]
    return create_container(codes.MEASUREMENT_GROUP, items, "1501")


def _create_tracking_items(context: ExportContext, name: str) -> list[Dataset]:
    return [
        create_text_item(codes.TRACKING_ID, name, CONTEXT),
        create_uid_item(codes.TRACKING_UID, context.create_uid(name), CONTEXT),
    ]


def _get_lesion(findings: FindingsData, segment: ResultSegment) -> Lesion | MriLesion | None:
    if segment.kind != "lesions":
        return None
    lesions_by_id: dict[int, Lesion | MriLesion] = {lesion.id: lesion for lesion in findings.lesions}
    return lesions_by_id[segment.value]


def _create_evaluations(lesion: Lesion | MriLesion | None) -> list[Dataset]:
    if lesion is None:
        return []
    if isinstance(lesion, MriLesion):
        curve = lesion.kinetics.delayed
        return [create_code_item(codes.CURVE, codes.CURVES[curve])] if curve else []
    items = [create_code_item(codes.ORIENTATION, codes.ORIENTATIONS[lesion.orientation])]
    for field, name in codes.DESCRIPTORS.items():
        if lesion.descriptors and (label := getattr(lesion.descriptors, field)):
            items.append(create_code_item(name, codes.DESCRIPTOR_LABELS[label]))
    if lesion.malignancy is not None:
        items.append(create_text_item(codes.COMMENT, MALIGNANCY_DISCLAIMER))
    return items


def _collect_measurements(findings: FindingsData, segment: ResultSegment) -> dict[Quantity, float]:
    """Return the values of `segment` that are not null, in a fixed order."""
    lesion = _get_lesion(findings, segment)
    values: dict[Quantity, float | None]
    if isinstance(lesion, Lesion):
        length_unit = codes.LENGTHS[lesion.unit]
        values = {
            (codes.LONG_AXIS, length_unit): lesion.long_axis,
            (codes.SHORT_AXIS, length_unit): lesion.short_axis,
            (codes.AREA, codes.AREAS[lesion.unit]): lesion.area,
            (codes.DEPTH, length_unit): lesion.depth,
            (codes.CONFIDENCE, codes.NO_UNITS): lesion.confidence,
            (codes.MALIGNANCY, codes.NO_UNITS): lesion.malignancy,
        }
        for field, name in codes.DESCRIPTOR_MEASUREMENTS.items():
            values[name, codes.NO_UNITS] = getattr(lesion.descriptors, field) if lesion.descriptors else None
    elif lesion is not None:
        values = {
            (codes.LONG_AXIS, codes.LENGTHS["mm"]): lesion.long_axis,
            (codes.SHORT_AXIS, codes.LENGTHS["mm"]): lesion.short_axis,
            (codes.VOLUME, codes.MILLILITERS): lesion.volume_ml,
            (codes.FTV, codes.MILLILITERS): lesion.ftv_ml,
            (codes.FTV_WASHOUT, codes.MILLILITERS): lesion.ftv_washout_ml,
            (codes.PE, codes.PERCENT): lesion.kinetics.pe,
            (codes.SER, codes.NO_UNITS): lesion.kinetics.ser,
            (codes.ADC, codes.DIFFUSIVITY): lesion.adc,
            (codes.CONFIDENCE, codes.NO_UNITS): lesion.confidence,
        }
    else:
        assert segment.side is not None
        density = findings.density[segment.side]
        if segment.kind == "fgt":
            values = {(codes.VOLUME, codes.MILLILITERS): density.fgt_ml}
        else:
            values = {
                (codes.VOLUME, codes.MILLILITERS): density.breast_ml,
                (codes.DENSITY, codes.PERCENT): density.percent,
                (codes.BPE, codes.PERCENT): density.bpe,
            }
    return {quantity: value for quantity, value in values.items() if value is not None}
