"""An ultrasound image or cine loop on the review page."""

import numpy as np

from lobule.analysis.findings import require_study_data
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.cohort.edits import AddLesion, Edit, RemoveLesion, ReplaceMask
from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.report.overlays import to_png_uri
from lobule.report.ultrasound import compute_view_box
from lobule.review.brush import apply_stroke, compute_stroke_distances
from lobule.review.messages import Action, BoxAction, PointAction, RemoveAction, SliceRequest
from lobule.review.view import (
    JsonObject,
    check_mask_changed,
    check_slice_index,
    describe_lesion,
    trace_lesions,
)


class UltrasoundView:
    """A `CaseView` with one plane, whose slices are the frames."""

    def __init__(self, findings: UltrasoundFindings) -> None:
        self._findings = findings
        self._frame_count = len(findings.frames) or 1

    def describe_case(self) -> JsonObject:
        findings = self._findings
        plane = {
            "name": "Frame",
            "letters": "",
            "shape": findings.mask.grid.shape,
            "spacing": findings.mask.grid.spacing,
            "sliceCount": self._frame_count,
            "viewBox": compute_view_box(findings),
        }
        return {
            "planes": [plane],
            "axis": 0,
            "indices": [findings.frame],
            "images": [],
            "kinds": ["lesions"],
            "summary": [f"Measured on frame {findings.frame + 1}."] if findings.frames else [],
            "projection": None,
        }

    def render_slice(self, request: SliceRequest) -> JsonObject:
        findings = self._findings
        labels = self._get_labels(request.index)
        cine = findings.cine
        if cine is None or request.index == findings.frame:
            pixels, lesions = findings.pixels, findings.lesions
        else:
            pixels, lesions = cine[request.index][0], findings.frames[request.index].lesions
        return {
            "image": to_png_uri(pixels),
            "contours": trace_lesions(labels),
            "lesions": [describe_lesion(lesion) for lesion in lesions],
        }

    def create_edit(self, action: Action) -> Edit:
        labels = self._get_labels(action.index)
        frame = action.index if self._findings.frames else None
        if isinstance(action, PointAction):
            return AddLesion(point=action.position, frame=frame)
        if isinstance(action, BoxAction):
            # Box coordinates count pixel edges, whereas positions count pixel centers.
            corners = np.clip(np.sort(action.corners, axis=0) + 0.5, 0, labels.shape[::-1])
            return AddLesion(box=tuple(corners.round().astype(int).ravel().tolist()), frame=frame)
        if isinstance(action, RemoveAction):
            return RemoveLesion(action.lesion_id, frame=frame)
        if action.kind != "lesions":
            raise InputError(f"ultrasound has no '{action.kind}' mask")
        distances = compute_stroke_distances(action.positions, labels.shape, self._findings.mask.grid.spacing)
        new_label = max(self._findings.next_lesion_id, int(labels.max()) + 1)
        edited_labels = apply_stroke(
            labels, distances <= action.radius, erase=action.erase, new_label=new_label
        )
        check_mask_changed(labels, edited_labels)
        return ReplaceMask("lesions", edited_labels, frame=frame)

    def _get_labels(self, frame_index: int) -> Array:
        check_slice_index(frame_index, self._frame_count)
        return require_study_data(self._findings.context).create_labels(frame_index)
