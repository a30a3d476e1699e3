"""report.html for an MRI study."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lobule.core.findings import MriData, MriLesion
from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.report.charts import KineticChart, create_kinetic_chart
from lobule.report.html import render_template
from lobule.report.scene import Scene, crop_lesion_mask, find_interior_point
from lobule.report.slices import (
    FGT_COLORS,
    SER_COLORS,
    SER_THRESHOLDS,
    SliceFigure,
    apply_window,
    classify_ser,
    create_figure,
    crop_to_nearest_slice,
    get_acquisition_axis,
    project_maximum,
    resample_region,
    resample_slice,
)
from lobule.report.viewer import encode_viewer_data

MAX_CARD_COUNT = 12  # The table and the viewer have all lesions.
CARD_SIZE_PIXELS = 201
MIN_CARD_SIZE_MM = 50


@dataclass(frozen=True)
class LesionCard:
    """The section of the report on one lesion."""

    lesion: MriLesion
    figures: list[SliceFigure]
    chart: KineticChart


def render_mri(findings: MriData, scene: Scene, fgt: LabelMap) -> str:
    """Render the report of an MRI study.

    Args:
        findings: The measurements.
        scene: The images, with the masks of the breasts and lesions.
        fgt: Nonzero for fibroglandular tissue.

    Returns:
        A self-contained HTML page.
    """
    mask, phases = scene.mask, scene.phases
    display_fgt = resample_region(fgt, scene.grid) > 0
    dce = findings.provenance.get("dce")
    lesion_points = {}
    cards = []
    if mask is not None and dce is not None:
        lesion_points = {lesion.id: find_interior_point(lesion, mask) for lesion in findings.lesions}
        for lesion in findings.lesions[:MAX_CARD_COUNT]:
            figures = _create_lesion_figures(lesion, mask, lesion_points[lesion.id], phases)
            cards.append(LesionCard(lesion, figures, create_kinetic_chart(lesion.kinetics.curve, dce)))
    ser_legend = list(zip((None, *SER_THRESHOLDS), SER_COLORS[1:, :3].tolist(), strict=True))
    return render_template(
        "mri.html",
        findings=findings,
        projections=_create_projections(scene) if phases else [],
        cards=cards,
        tissue_figures=_create_tissue_figures(scene, display_fgt),
        viewer=encode_viewer_data(scene, display_fgt, lesion_points),
        voxel_size_mm=scene.grid.spacing[::-1],
        ser_legend=ser_legend if len(phases) > 2 else [],
    )


def _format_side_suffix(scene: Scene) -> str:
    """Name the side of a unilateral study, which the letters R and L do not identify."""
    return f", {next(iter(scene.breast_centers))} breast" if len(scene.breast_centers) == 1 else ""


def _split_columns(scene: Scene) -> dict[str, slice]:
    """Return each breast's columns, split where the fewest breast voxels fall on the wrong side."""
    if len(scene.breast_centers) < 2:
        return dict.fromkeys(scene.breast_centers, slice(None))
    labels = scene.breast_labels[::2, ::3]
    right_counts, left_counts = (np.count_nonzero(labels == label, axis=(0, 1)) for label in (1, 2))
    costs = np.cumsum(left_counts - right_counts)[:-1]
    split_column = 1 + int(np.median(np.flatnonzero(costs == costs.min())))
    return {"right": slice(split_column), "left": slice(split_column, None)}


def _create_projections(scene: Scene) -> list[SliceFigure]:
    """Return an axial and a coronal MIP of both breasts, and a sagittal MIP of each."""
    views = [(_format_side_suffix(scene), axis, slice(None)) for axis in (0, 1)]
    views += [(f", {side} breast", 2, columns) for side, columns in _split_columns(scene).items()]
    return [
        create_figure(
            title_suffix,
            project_maximum(scene.masked_subtraction[..., columns], axis),
            scene.grid,
            axis,
            lesions=project_maximum(scene.lesion_labels[..., columns], axis),
        )
        for title_suffix, axis, columns in views
    ]


def _create_lesion_figures(
    lesion: MriLesion, mask: LabelMap, point: Array, phases: Sequence[Image]
) -> list[SliceFigure]:
    """Return three planes of the early phase through `point`, and the acquisition plane with SER colors."""
    lesion_mask = crop_lesion_mask(lesion, mask)
    lower, upper = np.reshape(lesion.box_mm, (2, 3))
    size_mm = max(MIN_CARD_SIZE_MM, 2.3 * np.maximum(point - lower, upper - point).max())
    spacing = size_mm / CARD_SIZE_PIXELS
    cube = lesion_mask.grid.to_canonical().with_spacing((spacing,) * 3, (CARD_SIZE_PIXELS,) * 3)
    affine = cube.affine.copy()
    affine[:3, 3] += point - cube.center
    # The mask is interpolated like the image, so that its contour is equally smooth.
    soft_mask = Image(lesion_mask.array.astype(np.float32), lesion_mask.grid)
    lesion_intensities = resample_region(phases[1], lesion_mask.grid)[lesion_mask.array]
    window_max = 1.15 * float(np.percentile(lesion_intensities, 98))
    figures, ser_figures = [], []
    for axis in range(3):
        grid = crop_to_nearest_slice(Grid(cube.shape, affine), point, axis)
        is_lesion = resample_slice(soft_mask, grid, axis) >= 0.5
        pixels = apply_window(resample_slice(phases[1], grid, axis), window_max)
        figures.append(create_figure("", pixels, grid, axis, lesions=is_lesion))
        if len(phases) > 2 and axis == get_acquisition_axis(lesion_mask.grid):
            ser_classes = classify_ser([resample_slice(phase, grid, axis) for phase in phases]) * is_lesion
            ser_figures.append(create_figure(", SER", pixels, grid, axis, overlay=SER_COLORS[ser_classes]))
    return figures + ser_figures


def _create_tissue_figures(scene: Scene, fgt: Array) -> list[SliceFigure]:
    """Return an axial slice through both breasts, and a sagittal slice through each."""
    views = [(_format_side_suffix(scene), 0, scene.center)]
    views += [(f", {side} breast", 2, center) for side, center in scene.breast_centers.items()]
    figures = []
    for title_suffix, axis, point in views:
        grid = crop_to_nearest_slice(scene.grid, point, axis)
        pixels, breast_slice, fgt_slice = (
            resample_slice(Image(volume, scene.grid), grid, axis)
            for volume in (scene.windowed_volumes[0], scene.breast_labels, fgt)
        )
        # The scene's window includes enhancement, which would leave the pre-contrast phase dark.
        pixels = apply_window(pixels, 1.1 * float(np.percentile(pixels, 99.7)))
        overlay = FGT_COLORS[fgt_slice.astype(int)]
        figures.append(create_figure(title_suffix, pixels, grid, axis, breast=breast_slice, overlay=overlay))
    return figures
