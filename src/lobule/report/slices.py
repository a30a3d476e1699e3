"""MRI slices in radiological convention: the patient's right is on the viewer's left."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.measure.kinetics import compute_signal_enhancement_ratio
from lobule.processing.resampling import resample_image
from lobule.report.overlays import to_jpeg_uri, to_png_uri, to_svg_path

# For each array axis of a canonical grid: the plane normal to it, and the orientation letters at that
# plane's left, right, top and bottom.
PLANES = (("Axial", "RLAP"), ("Coronal", "RLSI"), ("Sagittal", "APSI"))
SER_THRESHOLDS = (0.9, 1.0, 1.3, 1.75)
# RGBA palettes. Index 0 is transparent.
SER_COLORS = np.array(
    [
        (0, 0, 0, 0),
        (40, 110, 255, 255),
        (170, 70, 220, 255),
        (40, 200, 90, 255),
        (240, 50, 40, 255),
        (255, 235, 60, 255),
    ],
    np.uint8,
)
FGT_COLORS = np.array([(0, 0, 0, 0), (125, 255, 155, 110)], np.uint8)


@dataclass(frozen=True)
class SliceFigure:
    """A slice or projection with its overlays, as the template draws it."""

    title: str
    orientation_letters: str
    image_uri: str
    column_count: int
    row_count: int
    width_mm: float
    height_mm: float
    overlay_uri: str | None  # an RGBA image drawn over the slice
    contours: list[tuple[str, str]]  # CSS class and SVG path in pixels
    lesion_labels: list[tuple[int, float, float]]  # lesion id, and x and y as fractions of the image


def get_acquisition_axis(grid: Grid) -> int:
    """Return the canonical axis of `grid` with the largest spacing, or the axial one if it is isotropic."""
    return int(np.argmax(np.multiply(grid.to_canonical().spacing, (1.05, 1, 1))))


def find_slice_index(grid: Grid, point: Array, axis: int) -> int:
    """Return the index along `axis` of the slice of `grid` that is nearest to the LPS `point`."""
    return int(np.clip(round(grid.to_index(point)[2 - axis]), 0, grid.shape[axis] - 1))


def crop_to_slice(grid: Grid, axis: int, index: int) -> Grid:
    """Return the part of `grid` at `index` along `axis`."""
    window = [slice(None)] * 3
    window[axis] = slice(index, index + 1)
    return grid.crop(tuple(window))


def crop_to_nearest_slice(grid: Grid, point: Array, axis: int) -> Grid:
    """Return the slice of `grid` along `axis` that is nearest to the LPS `point`."""
    return crop_to_slice(grid, axis, find_slice_index(grid, point, axis))


def project_maximum(volume: Array, axis: int) -> Array:
    """Return the maximum of a canonical `volume` along `axis`, with superior at the top."""
    projection = volume.max(axis=axis)
    return np.ascontiguousarray(projection[::-1] if axis else projection)


def resample_region(image: Image, grid: Grid) -> Array:
    """Return `image` resampled to `grid`, reading only the voxels that `grid` covers."""
    window = image.grid.compute_window(grid.compute_corners(), margin=1)
    if any(axis_slice.start >= axis_slice.stop for axis_slice in window):
        return np.zeros(grid.shape, image.array.dtype)
    return resample_image(type(image)(image.array[window], image.grid.crop(window)), grid).array


def resample_slice(image: Image, slice_grid: Grid, axis: int) -> Array:
    """Return `image` on `slice_grid`, which has length 1 along `axis`, as a 2D array for display."""
    return project_maximum(resample_region(image, slice_grid), axis)


def apply_window(intensities: Array, window_max: float) -> Array:
    """Return `intensities` scaled from [0, `window_max`] to 8 bits."""
    rows = np.asarray(intensities, np.float32).reshape(-1, intensities.shape[-1])
    gain = 255 / window_max if window_max > 0 else 0
    # OpenCV scales, clips and rounds in one pass.
    return cv2.addWeighted(rows, gain, rows, 0, 0, dtype=cv2.CV_8U).reshape(intensities.shape)


def classify_ser(phases: Sequence[Array]) -> Array:
    """Return each voxel's index into `SER_COLORS`, from its pre-contrast, early and late intensities."""
    ser = compute_signal_enhancement_ratio(*phases)
    return ((np.digitize(ser, SER_THRESHOLDS, right=True) + 1) * (ser > 0)).astype(np.uint8)


def create_figure(
    title_suffix: str,
    pixels: Array,
    grid: Grid,
    axis: int,
    *,
    lesions: Array | None = None,
    breast: Array | None = None,
    overlay: Array | None = None,
) -> SliceFigure:
    """Encode a slice and its overlays, all of which are 2D arrays from `project_maximum`.

    Args:
        title_suffix: Text after the plane's name.
        pixels: The 8-bit image.
        grid: The canonical grid from which the arrays were projected.
        axis: The axis of the projection.
        lesions: Lesion ids, or a boolean mask, which gets no label.
        breast: The breast mask.
        overlay: An RGBA image.

    Returns:
        The figure.
    """
    row_count, column_count = pixels.shape
    row_spacing, column_spacing = np.delete(grid.spacing, axis).tolist()
    contours = [] if breast is None else [("breast", to_svg_path(breast))]
    lesion_labels = []
    if lesions is not None:
        for lesion_id in np.unique(lesions[lesions > 0]).tolist():
            lesion_mask = np.asarray(lesions == lesion_id)
            contours.append(("lesion", to_svg_path(lesion_mask)))
            if lesions.dtype != bool:
                row, column = np.argwhere(lesion_mask)[0].tolist()
                lesion_labels.append((lesion_id, (column + 0.5) / column_count, row / row_count))
    plane_name, orientation_letters = PLANES[axis]
    return SliceFigure(
        title=f"{plane_name}{title_suffix}",
        orientation_letters=orientation_letters,
        image_uri=to_jpeg_uri(pixels),
        column_count=column_count,
        row_count=row_count,
        width_mm=round(column_count * column_spacing, 2),
        height_mm=round(row_count * row_spacing, 2),
        overlay_uri=None if overlay is None else to_png_uri(overlay),
        contours=contours,
        lesion_labels=lesion_labels,
    )
