"""An MRI study on the review page."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lobule.analysis.mri_findings import MriFindings
from lobule.cohort.edits import AddLesion, Edit, RemoveLesion, ReplaceMask
from lobule.core.errors import InputError, format_suggestion
from lobule.core.findings import Point
from lobule.core.grid import Array, Grid
from lobule.core.image import LabelMap
from lobule.measure.kinetics import compute_subtraction
from lobule.report.html import format_number
from lobule.report.overlays import to_png_uri, to_svg_path
from lobule.report.scene import PHASE_NAMES, SUBSAMPLE, Scene, find_interior_point
from lobule.report.slices import (
    PLANES,
    apply_window,
    crop_to_slice,
    find_slice_index,
    get_acquisition_axis,
    project_maximum,
    resample_region,
    resample_slice,
)
from lobule.review.brush import apply_stroke, compute_stroke_distances, rasterize_volume_stroke
from lobule.review.messages import (
    Action,
    BoxAction,
    PointAction,
    RemoveAction,
    SliceAddress,
    SliceRequest,
    StrokeAction,
)
from lobule.review.view import (
    JsonObject,
    check_mask_changed,
    check_slice_index,
    describe_lesion,
    trace_lesions,
)

ANATOMY, SUBTRACTION = "T1", "Subtraction"


@dataclass(frozen=True, eq=False)
class MriOverview:
    """The display settings and the MIP of a study. They are computed once, and edits do not change them."""

    grid: Grid  # the breast region
    center: Array
    window_maxima: dict[str, float]  # by image name
    projection: Array | None  # the axial MIP of the subtraction
    projection_depths: Array | None  # the slice index of each maximum

    @classmethod
    def from_findings(cls, findings: MriFindings) -> Self:
        scene = Scene(findings.anatomy, findings.breast, findings.mask, findings.phases[:2])
        anatomy_max = 1.1 * float(np.percentile(findings.anatomy.array[SUBSAMPLE], 99.8))
        if not findings.phases:
            return cls(scene.grid, scene.center, {ANATOMY: anatomy_max}, None, None)
        window_maxima = dict.fromkeys(PHASE_NAMES[: len(findings.phases)], scene.window_max)
        window_maxima |= {SUBTRACTION: scene.subtraction_window_max, ANATOMY: anatomy_max}
        volume = scene.masked_subtraction
        return cls(scene.grid, scene.center, window_maxima, volume.max(axis=0), volume.argmax(axis=0))


class MriView:
    """A `CaseView` with three planes, on the grid of the lesion mask or, without DCE, of the breast mask."""

    def __init__(self, findings: MriFindings, overview: MriOverview) -> None:
        self._findings = findings
        self._overview = overview
        self._grid = (findings.mask or findings.breast).grid.to_canonical()
        self._lesions = [
            describe_lesion(lesion, format_number(lesion.volume_ml, 2, " ml"))
            | {"indices": self._to_indices(find_interior_point(lesion, findings.masks["lesions"]))}
            for lesion in findings.lesions
        ]

    def describe_case(self) -> JsonObject:
        findings = self._findings
        summary = [
            f"{side.capitalize()} breast: {format_number(density.breast_ml, 0, ' ml')}, "
            f"FGT {format_number(density.fgt_ml, 0, ' ml')}, "
            f"density {format_number(density.percent, 1, '%')}, BPE {format_number(density.bpe, 0, '%')}"
            for side, density in findings.density.items()
        ]
        if findings.ftv_ml is not None:
            summary.append(f"FTV: {findings.ftv_ml:.2f} ml")
        return {
            "planes": [self._describe_plane(axis) for axis in range(3)],
            "axis": get_acquisition_axis(self._grid),
            "indices": self._lesions[0]["indices"]
            if self._lesions
            else self._to_indices(self._overview.center),
            "images": list(self._overview.window_maxima),
            "kinds": list(findings.masks),
            "summary": summary,
            "projection": self._render_projection(),
        }

    def render_slice(self, request: SliceRequest) -> JsonObject:
        grid = self._get_slice_grid(request)
        masks = {
            kind: resample_slice(mask, grid, request.axis) for kind, mask in self._findings.masks.items()
        }
        return {
            "image": to_png_uri(self._render_pixels(request.image, grid, request.axis)),
            "contours": trace_lesions(masks["lesions"]) if "lesions" in masks else [],
            "breast": to_svg_path(masks["breast"]),
            "fgt": to_svg_path(masks["fgt"]),
            "lesions": self._lesions,
        }

    def create_edit(self, action: Action) -> Edit:
        if isinstance(action, PointAction):
            return AddLesion(point=tuple(self._to_patient(action, action.position).round(3).tolist()))
        if isinstance(action, BoxAction):
            return AddLesion(box=self._compute_box(action))
        if isinstance(action, RemoveAction):
            return RemoveLesion(action.lesion_id)
        return self._create_stroke_edit(action)

    def locate_projection_pixel(self, x: float, y: float) -> list[int]:
        """Return the slice indices of the voxel that the MIP shows at pixel (`x`, `y`).

        Raises:
            InputError: The study has no MIP.
        """
        depths = self._overview.projection_depths
        if depths is None:
            raise InputError("this study has no DCE series")
        row, column = np.clip([round(y), round(x)], 0, np.subtract(depths.shape, 1))
        return self._to_indices(self._overview.grid.to_patient(np.array([column, row, depths[row, column]])))

    def _describe_plane(self, axis: int) -> JsonObject:
        window = list(self._grid.compute_window(self._overview.grid.compute_corners()))
        del window[axis]
        rows, columns = window
        shape = np.delete(self._grid.shape, axis).tolist()
        top, bottom = (shape[0] - rows.stop, shape[0] - rows.start) if axis else (rows.start, rows.stop)
        return {
            "name": PLANES[axis][0],
            "letters": PLANES[axis][1],
            "shape": shape,
            "spacing": np.delete(self._grid.spacing, axis).tolist(),
            "sliceCount": self._grid.shape[axis],
            "viewBox": [columns.start, top, columns.stop, bottom],
        }

    def _render_pixels(self, image_name: str, grid: Grid, axis: int) -> Array:
        window_maxima = self._overview.window_maxima
        if image_name not in window_maxima:
            raise InputError(
                f"there is no image '{image_name}'; {format_suggestion(image_name, window_maxima)}"
            )
        phases = self._findings.phases
        if image_name == SUBTRACTION:
            intensities = compute_subtraction(*(resample_slice(phase, grid, axis) for phase in phases[:2]))
        else:
            image = self._findings.anatomy if image_name == ANATOMY else phases[PHASE_NAMES.index(image_name)]
            intensities = resample_slice(image, grid, axis)
        return apply_window(intensities, window_maxima[image_name])

    def _render_projection(self) -> JsonObject | None:
        overview, mask = self._overview, self._findings.mask
        if overview.projection is None or mask is None:
            return None
        return {
            "image": to_png_uri(overview.projection),
            "contours": trace_lesions(project_maximum(resample_region(mask, overview.grid), 0)),
            "letters": PLANES[0][1],
            "shape": overview.projection.shape,
            "spacing": overview.grid.spacing[1:],
        }

    def _get_slice_grid(self, address: SliceAddress) -> Grid:
        check_slice_index(address.index, self._grid.shape[address.axis])
        return crop_to_slice(self._grid, address.axis, address.index)

    def _to_indices(self, point: Array) -> list[int]:
        return [find_slice_index(self._grid, point, axis) for axis in range(3)]

    def _to_patient(self, address: SliceAddress, position: Point) -> Array:
        """Convert a pixel of a slice to LPS. Coronal and sagittal slices are displayed with flipped rows."""
        x, y = position
        row = self._grid.shape[0] - 1 - y if address.axis else y
        return self._get_slice_grid(address).to_patient(np.insert([row, x], address.axis, 0)[::-1])

    def _compute_box(self, action: BoxAction) -> tuple[float, ...]:
        """Return the LPS bounds of the rectangle, extended through the slice by its longer side."""
        (x0, y0), (x1, y1) = action.corners
        corners = np.array([self._to_patient(action, (x, y)) for x in (x0, x1) for y in (y0, y1)])
        depth = np.linalg.norm(corners[1:3] - corners[0], axis=1).max()
        normal = self._grid.affine[:3, 2 - action.axis] / self._grid.spacing[action.axis]
        corners = np.concatenate([corners - normal * depth / 2, corners + normal * depth / 2])
        return tuple(np.round([*corners.min(axis=0), *corners.max(axis=0)], 3).tolist())

    def _create_stroke_edit(self, action: StrokeAction) -> ReplaceMask:
        mask: LabelMap | None = self._findings.masks.get(action.kind)
        if mask is None:
            raise InputError(f"this study has no '{action.kind}' mask")
        axis, grid = action.axis, self._get_slice_grid(action)
        shape, spacing = np.delete(grid.shape, axis).tolist(), np.delete(grid.spacing, axis).tolist()
        distances = compute_stroke_distances(action.positions, shape, spacing)
        distances = np.expand_dims(distances[::-1] if axis else distances, axis)
        stroke = rasterize_volume_stroke(
            distances, grid, axis, action.radius, mask.grid, spherical=action.spherical
        )
        if action.kind == "fgt":
            stroke &= self._findings.breast.array > 0
        # The analysis assigns sides to breast and FGT voxels by position, so any label will do for them.
        new_label = self._findings.next_lesion_id if action.kind == "lesions" else 1
        labels = apply_stroke(mask.array, stroke, erase=action.erase, new_label=new_label)
        check_mask_changed(mask.array, labels)
        return ReplaceMask(action.kind, labels)
