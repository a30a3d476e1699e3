"""Exporting findings as seg.dcm and sr.dcm."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from lobule.core.findings import FindingsData
from lobule.core.grid import Grid
from lobule.core.image import LabelMap
from lobule.core.provenance import MaskKind
from lobule.core.ultrasound import Side
from lobule.io.dicom.files import suppress_pydicom_warnings
from lobule.io.dicom.origin import Origin
from lobule.io.dicom.results.context import ExportContext, encode_instance
from lobule.io.dicom.results.frames import pack_frames
from lobule.io.dicom.results.measurements import build_sr
from lobule.io.dicom.results.segmentation import ResultSegment, build_seg, find_occupied_slices

SIDE_VALUES: dict[Side, int] = {"right": 1, "left": 2}
ANATOMY_NAMES: dict[MaskKind, str] = {"breast": "Breast", "fgt": "Fibroglandular tissue"}


@suppress_pydicom_warnings()
def encode_dicom_objects(
    findings: FindingsData, origin: Origin, masks: Mapping[MaskKind, LabelMap], frame_index: int = 0
) -> tuple[bytes | None, bytes]:
    """Encode the results for the images of `origin`.

    Args:
        findings: The measurements.
        origin: The source images.
        masks: The masks by kind, on the grid of those images.
        frame_index: For a cine loop, the frame of the masks.

    Returns:
        The SEG, or None if all masks are empty; and the SR.
    """
    grid = next(iter(masks.values())).grid
    candidates = _list_segments(findings, masks)
    candidate_slices = find_occupied_slices(candidates)
    segments = [segment for segment, indices in zip(candidates, candidate_slices, strict=True) if indices]
    slice_indices = [indices for indices in candidate_slices if indices]
    frames = (
        segment.labels[index] == segment.value
        for segment, indices in zip(segments, slice_indices, strict=True)
        for index in indices
    )
    pixel_data = b"".join(pack_frames(frames))
    context = ExportContext(
        origin,
        _compute_digest(findings, origin, grid, slice_indices, pixel_data),
        is_corrected=bool(findings.provenance["supplied"] or findings.provenance.get("edited")),
    )
    seg = build_seg(context, segments, slice_indices, pixel_data, grid, frame_index) if segments else None
    image = origin.images.get(frame_index) or next(iter(origin.images.values()))
    report = encode_instance(build_sr(context, findings, segments, seg, image))
    return None if seg is None else encode_instance(seg), report


def _list_segments(findings: FindingsData, masks: Mapping[MaskKind, LabelMap]) -> list[ResultSegment]:
    """List the lesions in the order of their ids, then the breasts, then FGT."""
    provenance = findings.provenance
    segments = []
    kind: MaskKind
    for kind in ("lesions", *ANATOMY_NAMES):
        if (mask := masks.get(kind)) is None:
            continue
        labels = mask.array.reshape(-1, *mask.array.shape[-2:])
        lesion_task = "dce-lesion" if mask.grid.ndim == 3 else "ultrasound-lesion"
        identity = provenance["models"].get(lesion_task if kind == "lesions" else "mri-breast")
        model = None if kind in provenance["supplied"] or identity is None else identity["name"]
        if kind == "lesions":
            for lesion in findings.lesions:
                name = f"Lesion {lesion.id}"
                is_prompted = lesion.source != "model"
                segments.append(ResultSegment(kind, name, lesion.side, labels, lesion.id, model, is_prompted))
        else:
            is_edited = kind in provenance.get("edited", ())
            for side in findings.density:
                name = f"{ANATOMY_NAMES[kind]}, {side}"
                segments.append(ResultSegment(kind, name, side, labels, SIDE_VALUES[side], model, is_edited))
    return segments


def _compute_digest(
    findings: FindingsData,
    origin: Origin,
    grid: Grid,
    slice_indices: Sequence[Sequence[int]],
    pixel_data: bytes,
) -> str:
    """Hash the result. The input counts by its UIDs, so renaming or transcoding it changes nothing."""
    result = findings.to_dict()
    del result["case"], result["provenance"]["input_sha256"]
    instance_uids = [image.instance for image in origin.images.values()]
    record = [result, origin.identity.to_json_dict(), origin.series, instance_uids, grid.shape, slice_indices]
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    digest.update(pixel_data)
    return digest.hexdigest()
