"""The pixel size of an ultrasound image, from its US Region Calibration module (PS3.3 C.8.5.5)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydicom.dataset import Dataset

from lobule.core.box import Box
from lobule.core.grid import Grid
from lobule.core.ultrasound import Region
from lobule.core.warnings import WarningMessage
from lobule.io.dicom.files import get_number, get_numbers

SPATIAL_FORMAT_2D = 1
UNIT_CENTIMETERS = 3
TISSUE, COLOR_FLOW, PULSED_DOPPLER, CONTINUOUS_DOPPLER = 1, 2, 3, 4  # RegionDataType
EDGE_TOLERANCE = 2  # pixels; some scanners write exclusive or 1-based bounds
MIN_REGION_AREA = 256  # pixels; smaller bounds are placeholders
ADVICE = "Sizes are in pixels; give the pixel size with --spacing-mm (spacing_mm)."


@dataclass(frozen=True)
class Calibration:
    """The grid of the whole image, its tissue regions, and the reason if a stated pixel size was not used."""

    grid: Grid
    regions: tuple[Region, ...] = ()
    warnings: tuple[str, ...] = ()


def read_calibration(dataset: Dataset, shape: tuple[int, int]) -> Calibration:
    """Read the calibration of an image of `shape`. It is in pixels unless the header is consistent."""
    image_box = Box.from_shape(shape)
    regions = _read_tissue_regions(dataset)
    pixel_spacing = _read_pixel_spacing(dataset)
    spacings = [region.spacing for region in regions if region.spacing]
    if not spacings:
        grid = Grid.from_plane(shape, pixel_spacing) if pixel_spacing else _create_pixel_grid(dataset, shape)
        return Calibration(grid, _fit_regions(regions, image_box))
    width = max(region.box.x1 for region in regions)
    height = max(region.box.y1 for region in regions)
    overshoots = np.subtract((height, width), shape) > EDGE_TOLERANCE
    is_uniform = np.allclose(spacings, spacings[0], rtol=1e-3)
    if pixel_spacing and is_uniform and not np.allclose(pixel_spacing, spacings[0], rtol=0.01):
        resized_extent = np.multiply((height, width), spacings[0]) / pixel_spacing
        if overshoots.any() and (resized_extent <= np.add(shape, EDGE_TOLERANCE)).all():
            # The program that shrank the image updated PixelSpacing, at which the regions fit again.
            return Calibration(Grid.from_plane(shape, pixel_spacing))
        cause = (
            f"Pixel Spacing ({pixel_spacing[1]:.4g} mm) disagrees with the scanner's calibration region "
            f"({spacings[0][1]:.4g} mm), so the image may have been resized."
        )
    elif overshoots.all():
        # Overshoot on one axis is the usual result of cropping a banner, which keeps the pixel size.
        cause = (
            f"The calibration regions span {width}×{height} pixels but the image is {shape[1]}×{shape[0]}, "
            "so it may have been resized."
        )
    else:
        # Without a uniform pixel size, each lesion takes that of its region.
        grid = Grid.from_plane(shape, spacings[0]) if is_uniform else Grid.from_plane(shape)
        return Calibration(grid, _fit_regions(regions, image_box))
    uncalibrated_regions = [Region(region.box, None) for region in regions]
    return Calibration(
        _create_pixel_grid(dataset, shape),
        _fit_regions(uncalibrated_regions, image_box),
        (WarningMessage("inconsistent_calibration", f"{cause} {ADVICE}"),),
    )


def _read_tissue_regions(dataset: Dataset) -> list[Region]:
    regions = []
    for item in dataset.get("SequenceOfUltrasoundRegions") or []:
        is_tissue = get_number(item, "RegionDataType") in (TISSUE, COLOR_FLOW)
        if get_number(item, "RegionSpatialFormat") != SPATIAL_FORMAT_2D or not is_tissue:
            continue
        x0, y0, x1, y1 = (
            int(get_number(item, f"RegionLocation{name}") or 0)
            for name in ("MinX0", "MinY0", "MaxX1", "MaxY1")
        )
        row_mm, column_mm = (10 * abs(get_number(item, f"PhysicalDelta{axis}") or 0) for axis in "YX")
        has_unit = all(get_number(item, f"PhysicalUnits{axis}Direction") == UNIT_CENTIMETERS for axis in "XY")
        spacing = (row_mm, column_mm) if has_unit and row_mm and column_mm else None
        regions.append(Region(Box(x0, y0, x1 + 1, y1 + 1), spacing))
    return regions


def _fit_regions(regions: Sequence[Region], image_box: Box) -> tuple[Region, ...]:
    """Clip `regions` to the image. Bounds that predate a crop are replaced by the whole image."""
    outer_box = Box(0, 0, image_box.x1 + EDGE_TOLERANCE, image_box.y1 + EDGE_TOLERANCE)
    has_stale_bounds = any(
        region.box.area < MIN_REGION_AREA or outer_box.intersect(region.box) != region.box
        for region in regions
    )
    if has_stale_bounds and len({region.spacing for region in regions}) == 1:
        return (Region(image_box, regions[0].spacing),)
    clipped_regions = [Region(region.box.intersect(image_box), region.spacing) for region in regions]
    return tuple(region for region in clipped_regions if region.box.area)


def _read_pixel_spacing(dataset: Dataset) -> tuple[float, ...] | None:
    """Return PixelSpacing, unless it is invalid or 1 mm, which converters write for an unknown size."""
    spacing = get_numbers(dataset, "PixelSpacing")
    return spacing if len(spacing) == 2 and min(spacing) > 0 and spacing != (1, 1) else None


def _create_pixel_grid(dataset: Dataset, shape: tuple[int, int]) -> Grid:
    aspect = get_numbers(dataset, "PixelAspectRatio")
    pixel_height = aspect[0] / aspect[1] if len(aspect) == 2 and min(aspect) > 0 else 1.0
    return Grid(shape, np.diag([1, pixel_height, 1, 1]), calibrated=False)
