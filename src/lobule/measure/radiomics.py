"""IBSI features of one lesion in one image, computed by Z-Rad."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.processing.filters import find_mask_window
from lobule.processing.resampling import resample_image

Family = Literal[
    "morphology",
    "local_intensity",
    "intensity_statistics",
    "intensity_histogram",
    "ivh",
    "glcm",
    "glrlm",
    "glszm",
    "gldzm",
    "ngtdm",
    "ngldm",
]
PLANAR_FAMILIES: tuple[Family, ...] = (
    *("intensity_statistics", "intensity_histogram", "ivh"),
    *("glcm", "glrlm", "glszm", "gldzm", "ngtdm", "ngldm"),
)
CROP_MARGIN_MM = 8  # exceeds the 6.2 mm radius of the local intensity features
IVH_BIN_COUNT = 1000  # as IBSI recommends for arbitrary intensity units
IDENTITY_DIRECTION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)


class FeatureSettings(BaseModel):
    """The preprocessing and the feature families. docs/radiomics.md describes each field."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    families: Annotated[tuple[Family, ...], Field(min_length=1)] = PLANAR_FAMILIES
    spacing_mm: Annotated[float, Field(ge=0)] = 0  # 0 keeps the acquired voxels
    intensity_range: tuple[float, float] | None = None
    outlier_sigma: PositiveFloat | None = None
    bin_count: Annotated[int, Field(ge=2, le=1024)] = 32
    bin_width: PositiveFloat | None = None  # replaces `bin_count`
    aggregation: Literal["average", "merge"] = "average"

    @model_validator(mode="after")
    def _check_bins(self) -> Self:
        if self.intensity_range is not None and not self.intensity_range[0] < self.intensity_range[1]:
            raise ValueError(f"expected intensity_range to increase, found {list(self.intensity_range)}")
        if self.bin_width is not None:
            if self.intensity_range is None or not math.isfinite(self.intensity_range[0]):
                raise ValueError(
                    "bin_width requires an intensity_range, whose lower bound starts the first bin"
                )
            if "bin_count" in self.model_fields_set:
                raise ValueError("expected either bin_count or bin_width, found both")
        return self


def extract_features(image: Image, mask: LabelMap, settings: FeatureSettings) -> dict[str, float | None]:
    """Compute the features of the voxels of `image` where `mask` is nonzero.

    Args:
        image: A 2D image on the grid of `mask`, or a volume on any grid.
        mask: A mask that is not empty.
        settings: The preprocessing and the families.

    Returns:
        The values by IBSI tag, such as "cm_contrast_3D_avg". A family that is undefined for this lesion,
        because it is too small or uniform, is omitted.
    """
    from zrad.exceptions import DataStructureError
    from zrad.radiomics import Radiomics

    is_volume = mask.grid.ndim == 3
    merge_method = "MERG" if is_volume else "SLICE_MERG"
    extractor = Radiomics(
        "3D" if is_volume else "2D", "AVER" if settings.aggregation == "average" else merge_method
    )
    features: dict[str, Any] = {}
    with np.errstate(all="ignore"), suppress(DataStructureError):
        roi = _prepare_roi(*(_crop_volume(image, mask) if is_volume else _crop_plane(image, mask)), settings)
        for family in settings.families if roi is not None else ():
            with suppress(DataStructureError):
                features |= extractor.extract_features(roi, families=family)
    return {name: float(value) if np.isfinite(value) else None for name, value in features.items()}


def _crop_volume(image: Image, mask: LabelMap) -> tuple[Array, Array, Grid]:
    """Crop to the lesion in canonical axis order, on which the mesh and the resampling grid depend."""
    corners = mask.grid.crop(find_mask_window(mask.array)).compute_corners()
    grid = mask.grid.to_canonical()
    indices = grid.to_index(corners).round().astype(int)[:, ::-1]
    margins = [math.ceil(voxels) for voxels in grid.to_voxels(CROP_MARGIN_MM)]
    starts, stops = np.maximum(indices.min(axis=0) - margins, 0), indices.max(axis=0) + margins + 1
    grid = grid.crop(tuple(map(slice, starts, stops)))
    return resample_image(image, grid).array, resample_image(mask, grid).array > 0, grid


def _crop_plane(image: Image, mask: LabelMap) -> tuple[Array, Array, Grid]:
    """Crop to the lesion with a margin of two pixels, as a volume of one slice."""
    window = find_mask_window(mask.array[None])[1:]
    window = tuple(slice(max(0, axis_slice.start - 2), axis_slice.stop + 2) for axis_slice in window)
    pixels = image.array[window]
    return (
        pixels[None],
        mask.array[window][None] > 0,
        Grid(pixels.shape, mask.grid.affine, mask.grid.calibrated),
    )


def _prepare_roi(values: Array, mask: Array, grid: Grid, settings: FeatureSettings) -> Any:
    """Apply IBSI's steps in order, and return Z-Rad's `RoiData`, or None if no voxel remains."""
    from zrad import preprocessing
    from zrad.image import Image as ZradImage

    # Files store spacings in single precision, and the rounding must not change the resampled size.
    spacing = [*(round(step, 5) for step in grid.spacing[::-1]), 1.0][:3]
    zrad_image, zrad_mask = (
        ZradImage(array.astype(np.float64), (0.0, 0.0, 0.0), spacing, IDENTITY_DIRECTION, array.shape[::-1])
        for array in (values, mask)
    )
    if settings.spacing_mm and grid.calibrated:
        resolution = [settings.spacing_mm] * grid.ndim + spacing[grid.ndim :]
        zrad_image = preprocessing.ImageResampler(resolution, "linear").apply(zrad_image)
        zrad_mask = preprocessing.MaskResampler(resolution, "linear").apply(zrad_mask)
    if not zrad_mask.array.any():
        return None
    roi = preprocessing.IntensityMaskBuilder().apply(
        preprocessing.RoiData(image=zrad_image, morphological_mask=zrad_mask)
    )
    if settings.intensity_range or settings.outlier_sigma:
        roi = preprocessing.Resegmenter(settings.intensity_range, settings.outlier_sigma).apply(roi)
    if np.isnan(roi.intensity_mask.array).all():
        return None
    if settings.bin_width is None:
        roi = preprocessing.TextureDiscretizer(number_of_bins=settings.bin_count).apply(roi)
        return preprocessing.IVHIntensityDiscretizer("fixed_bin_number", IVH_BIN_COUNT).apply(roi)
    roi = preprocessing.TextureDiscretizer(bin_size=settings.bin_width).apply(roi)
    return preprocessing.IVHIntensityDiscretizer("fixed_bin_size", bin_size=settings.bin_width).apply(roi)
