"""Findings in a notebook: a Matplotlib overlay and an HTML summary."""

import base64
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

import numpy as np
from markupsafe import Markup

from lobule.analysis.case_files import THUMBNAIL_FILE
from lobule.analysis.findings import Findings, require_study_data
from lobule.analysis.mri_findings import MriFindings
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.core.box import Box
from lobule.core.errors import InputError, format_suggestion, wrap_read_errors
from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.measure.kinetics import compute_subtraction
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.processing.resampling import resample_image

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Plane = Literal["axial", "coronal", "sagittal"]

# The normal axis of a canonical array, and the patient directions at the left and right of the plot.
PLANES: dict[Plane, tuple[int, str, str]] = {
    "axial": (0, "R", "L"),
    "coronal": (1, "R", "L"),
    "sagittal": (2, "A", "P"),
}
LESION_COLOR = "#ffc400"
FGT_COLOR = "#00c8ff"
SUMMARY_COLUMNS = ("id", "side", "confidence", "long_axis", "short_axis", "unit", "volume_ml", "malignancy")


def plot_findings(findings: Findings, axes: "Axes | None", lesion_id: int | None, plane: Plane) -> "Axes":
    """Implement `Findings.plot`."""
    if plane not in PLANES:
        raise InputError(f"there is no plane '{plane}'; {format_suggestion(plane, PLANES)}")
    if lesion_id is not None and lesion_id not in findings.identities:
        raise InputError(f"there is no lesion with id {lesion_id}; the ids are {list(findings.identities)}")
    if axes is None:
        from matplotlib import pyplot

        axes = pyplot.subplots()[1]
    if isinstance(findings, UltrasoundFindings) and findings.context is not None:
        _draw_overlay(axes, findings.pixels, findings.mask.array, findings.mask.grid.spacing, LESION_COLOR)
    elif isinstance(findings, MriFindings) and findings.images is not None:
        _draw_mri(axes, findings, lesion_id, plane)
    elif lesion_id is None and plane == "axial":
        from matplotlib.image import imread

        path = require_study_data(findings.directory) / THUMBNAIL_FILE
        with wrap_read_errors(path, "a thumbnail"):
            axes.imshow(imread(path))
    else:
        require_study_data(None)
    axes.set_title(findings.case, parse_math=False)
    axes.set_axis_off()
    return axes


def render_summary(findings: Findings) -> str:
    """Return an HTML fragment with the thumbnail, the main measurements and the warnings."""
    import pandas

    title = f"{findings.modality}, {findings.status}, {len(findings.lesions)} lesion(s). Research use only."
    parts = [Markup("<p><b>{}</b>: {}</p>").format(findings.case, title)]
    if thumbnail := _get_thumbnail(findings):
        source = base64.b64encode(thumbnail).decode()
        parts.append(Markup('<img alt="Overlay" src="data:image/jpeg;base64,{}">').format(source))
    lesions = findings.to_dataframe().filter(SUMMARY_COLUMNS).dropna(axis="columns", how="all")
    density = pandas.DataFrame([{"side": side, **asdict(value)} for side, value in findings.density.items()])
    parts += [Markup(table.to_html(index=False)) for table in (lesions, density) if len(table)]
    parts += [Markup("<p>⚠ {}</p>").format(warning) for warning in findings.warnings]
    return str(Markup("<div>{}</div>").format(Markup("\n").join(parts)))


def _get_thumbnail(findings: Findings) -> bytes | None:
    if findings.has_images:
        return findings.render_thumbnail()
    path = require_study_data(findings.directory) / THUMBNAIL_FILE
    return path.read_bytes() if path.is_file() else None


def _draw_mri(axes: "Axes", findings: MriFindings, lesion_id: int | None, plane: Plane) -> None:
    """Draw the early subtraction through a lesion, or without lesions the anatomical volume with its FGT."""
    mask: LabelMap
    if findings.mask is not None and findings.lesions:
        pre, early = findings.phases[:2]
        image = Image(compute_subtraction(pre.array, early.array).clip(min=0), early.grid)
        mask, color = findings.mask, LESION_COLOR
        grid = image.grid.to_canonical()
    else:
        image, mask, color = findings.anatomy, findings.fgt, FGT_COLOR
        grid = image.grid.to_canonical()
        grid = grid.crop(compute_bounding_slices(findings.breast, grid, 10))
    labels = resample_image(mask, grid).array
    target = labels == (lesion_id or findings.lesions[0].id) if findings.lesions else labels > 0
    axis, left_label, right_label = PLANES[plane]
    index = (
        int(np.moveaxis(target, axis, 0).sum(axis=(1, 2)).argmax()) if target.any() else grid.shape[axis] // 2
    )
    pixels, labels = (array.take(index, axis) for array in (resample_image(image, grid).array, labels))
    if plane != "axial":
        pixels, labels = pixels[::-1], labels[::-1]  # superior at the top
    _draw_overlay(axes, pixels, labels, tuple(np.delete(grid.spacing, axis)), color)
    for label, x in ((left_label, 0.03), (right_label, 0.97)):
        axes.text(x, 0.5, label, color="white", ha="center", transform=axes.transAxes)


def _draw_overlay(axes: "Axes", pixels: Array, labels: Array, spacing: tuple[float, ...], color: str) -> None:
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=np.percentile(pixels, 99.9), aspect=spacing[0] / spacing[1])
    for value in np.unique(labels[labels > 0]).tolist():
        axes.contour(labels == value, levels=[0.5], colors=color, linewidths=1)
        if color == LESION_COLOR:
            box = Box.from_mask(labels == value)
            axes.text(box.x1, box.y0, str(value), color=color)
