"""Reading a manifest's row as channels and targets: ultrasound, 2D MRI slices or an MRI study."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.core.mri import ROLES, MriOptions, MriReadOptions, MriStudy, Volume
from lobule.datasets.manifest import CHANNELS, ManifestRow
from lobule.io.discovery import complete_study, find_contents, read_mri
from lobule.io.mri.files import CHANNEL_ROLES, create_study_from_channels
from lobule.io.raster import open_raster
from lobule.io.sources import SUFFIXES, Source
from lobule.measure.kinetics import select_phases
from lobule.processing.components import Patch
from lobule.processing.intensity import to_gray
from lobule.processing.preprocess.resize import crop_scan_area
from lobule.processing.preprocess.slices import PHASES, as_volume, get_reference_channel
from lobule.processing.scan_area import create_full_image_area, find_scan_areas

POSITIVE_LABELS = ("1", "1.0", "1,0", "true")
CROP_THICKNESS_MM = 10  # nominal


def is_mri_row(row: ManifestRow) -> bool:
    """Return whether `row` has MRI channels, or an `image` that is a directory, zip, volume or MR file."""
    if "image" not in row.paths:
        return bool(set(row.paths) & set(CHANNEL_ROLES))
    path = row.paths["image"]
    if path.is_dir() or path.suffix.lower() == ".zip":
        return True
    return path.is_file() and SUFFIXES.get(Source(path).suffix) != "raster" and bool(find_contents(path).mri)


def is_crop(row: ManifestRow) -> bool:
    """Return whether `row` is a 2D MRI slice, with one raster image for each channel."""
    return SUFFIXES.get(Source(get_primary_path(row)).suffix) == "raster"


def is_tumor_present(row: ManifestRow) -> bool:
    """Return whether `label` is positive."""
    return row.columns.get("label", "").lower() in POSITIVE_LABELS


def has_weak_label(row: ManifestRow) -> bool:
    """Return whether `row` is a 2D MRI slice with a box and no mask."""
    return is_crop(row) and "mask" not in row.paths and row.box is not None


def get_primary_path(row: ManifestRow) -> Path:
    """Return the file of the early phase, or else of the first MRI channel."""
    return next((row.paths[name] for name in ("early", *CHANNELS[1:]) if name in row.paths), Path())


def read_crop_plane(path: Path) -> Array:
    """Read one channel of a 2D MRI slice."""
    _, read_page = open_raster(Source(path))
    return np.atleast_3d(read_page(0))[..., 0]


def create_crop_grid(shape: Sequence[int], spacing_mm: float) -> Grid:
    """Create the one-slice 3D grid of a 2D MRI slice."""
    return Grid((1, *shape), np.diag([spacing_mm, spacing_mm, CROP_THICKNESS_MM, 1]))


def read_labeled_scan_area(row: ManifestRow) -> tuple[Array, Array, Patch]:
    """Return an ultrasound's gray pixels and mask, both cropped to the scan area, and that area."""
    study = row.read_still()
    gray = to_gray(study.frame(0))
    mask = row.read_mask(study.grid)
    areas = find_scan_areas(gray, study.regions) or [create_full_image_area(gray)]
    # The other half of a split screen often shows the same lesion without a mask.
    area = max(areas, key=lambda area: np.count_nonzero(crop_scan_area(mask, area)))
    return crop_scan_area(gray, area), crop_scan_area(mask, area), area


def read_study(row: ManifestRow, options: MriReadOptions | None = None) -> MriStudy:
    """Read an MRI study from the channel columns, or from `image`. Raise InputError if there is neither."""
    channels = set(row.paths) & set(CHANNEL_ROLES)
    if not channels:
        raise InputError("the manifest gives no 'image', 'pre' or 't1'", f"case {row.case}")
    if channels == {"image"}:
        return read_mri(row.paths["image"], options)
    return complete_study(create_study_from_channels(row.case, row.paths), options)


def get_channel_volume(study: MriStudy, name: str, options: MriOptions | None = None) -> Volume:
    """Return the volume of the channel `name`.

    `early` and `late` are the phases used for kinetics, `first` follows `pre`, and `dwi` has the highest
    b-value.

    Raises:
        InputError: The study has no such series.
    """
    options = options or MriOptions()
    if name == "pre" and not study.phases and study.get_usable_series("dce"):
        return study.get_anatomical_volume()[1]
    if name == "first":
        return study.require_phases()[1].volume
    if name in PHASES:
        phases = study.require_phases()
        selection = select_phases([phase.time for phase in phases], options.early, options.late)
        return phases[selection.indices[PHASES.index(name)]].volume
    series_list = [series for role in ROLES if role == name for series in study.get_usable_series(role)]
    volumes = [volume for series in series_list for volume in series.volumes]
    if not volumes:
        advice = f"`lobule inspect` shows each role, and --role N={name} sets one"
        raise InputError(
            f"the model takes a {name} series, and there is none; {advice}", study.location or None
        )
    # Where b-values are unknown, scanners store the highest last.
    return max(volumes[::-1], key=lambda volume: volume.b_value or 0) if name == "dwi" else volumes[0]


def load_mri_channels(
    study: MriStudy, names: Sequence[str], options: MriOptions | None = None
) -> dict[str, Image]:
    """Load the channels `names` without cropping or motion correction, as in training."""
    return {name: get_channel_volume(study, name, options).load() for name in names}


def read_channels(row: ManifestRow, names: Sequence[str]) -> dict[str, Image]:
    """Read the MRI channels `names`. Raster images of different sizes are taken to show one field of view.

    Raises:
        InputError: The row lacks a channel.
    """
    if not is_crop(row):
        return load_mri_channels(read_study(row), names)
    columns = {name: "early" if name == "first" else name for name in names}
    if missing := [column for column in columns.values() if column not in row.paths]:
        raise InputError(
            f"the model takes '{missing[0]}', which the manifest does not give", f"case {row.case}"
        )
    planes = {name: read_crop_plane(row.paths[columns[name]]) for name in names}
    field_of_view = np.multiply(planes[get_reference_channel(names)].shape, row.spacing_mm or 1)
    return {name: as_volume(plane, (field_of_view / plane.shape).tolist()) for name, plane in planes.items()}


def read_phases(row: ManifestRow) -> list[Image]:
    """Read the pre-contrast, early and late phases. A single post-contrast phase is both early and late.

    Raises:
        InputError: The row has no DCE, or it is a 2D slice without `spacing_mm` or with unequal sizes.
    """
    if not is_crop(row):
        study = read_study(row)
        study.require_phases()
        return list(load_mri_channels(study, PHASES).values())
    if not {"pre", "early"} <= set(row.paths) or row.spacing_mm is None:
        raise InputError("a 2D case needs 'pre', 'early' and 'spacing_mm'", f"case {row.case}")
    planes = [read_crop_plane(row.paths.get(name, row.paths["early"])) for name in PHASES]
    if len({plane.shape for plane in planes}) > 1:
        raise InputError("its phases differ in size", f"case {row.case}")
    grid = create_crop_grid(planes[0].shape, row.spacing_mm)
    return [Image(plane[None], grid) for plane in planes]


def read_label(row: ManifestRow, column: str, grid: Grid) -> LabelMap:
    """Read the MRI mask in `column` on `grid`. It is empty if the row has no such file."""
    mask = row.read_mask(Grid.from_plane(grid.shape[1:]) if is_crop(row) else grid, column)
    return LabelMap(mask.reshape(grid.shape).view(np.uint8), grid)


def read_target(row: ManifestRow, column: str, grid: Grid) -> LabelMap:
    """Read an MRI training target: the mask in `column`, or else the weak label."""
    if column == "mask" and has_weak_label(row):
        return LabelMap(create_weak_label(row, read_phases(row)).array, grid)
    return read_label(row, column, grid)


def create_weak_label(row: ManifestRow, phases: Sequence[Image]) -> LabelMap:
    """Select the `area_mm2` of the row's box that enhances most or, without an area, Otsu's upper class.

    Raises:
        InputError: The box lies outside the image.
    """
    assert row.box is not None
    grid = phases[0].grid
    difference = np.subtract(phases[1].array[0], phases[0].array[0], dtype=np.float32)
    enhancement: Array = cv2.GaussianBlur(difference, (0, 0), 0.7)
    window = row.box.intersect(row.box.from_shape(enhancement.shape))
    if not window.area:
        raise InputError("its box lies outside the image", f"case {row.case}")
    mask = np.zeros(grid.shape, np.uint8)
    values = enhancement[window.slices]
    if row.area_mm2 is None:
        levels = cv2.normalize(values, values.copy(), 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
        mask[0][window.slices] = cv2.threshold(levels, 0, 1, cv2.THRESH_OTSU)[1]
    else:
        fraction = row.area_mm2 / (window.area * grid.spacing[1] * grid.spacing[2])
        mask[0][window.slices] = values >= np.quantile(values, np.clip(1 - fraction, 0, 1))
    return LabelMap(mask, grid)
