"""Transferring a baseline's boxes to a follow-up visit.

The breast is positioned differently at each visit, and the tumor may have vanished. So the pre-contrast
images are registered: the whole breast with an affine transform, then each box's tissue with a shift.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from lobule.analysis.ftv import with_margin
from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.measure.ftv import create_voi_mask
from lobule.processing.filters import dilate_volume
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.processing.resampling import resample_image

VOXEL_SIZE_MM = 2.5
SKIN_MARGIN_VOXELS = 3  # The dilation of the breast mask, which includes the skin's edge.
BREAST_SEARCH_RADIUS_MM = 40
BOX_SEARCH_RADIUS_MM = 15
BOX_CONTEXT_MM = 20
MIN_SHIFT_MM = 0.5  # A smaller shift is noise, which would move a box's faces across voxels.
MAX_STRETCH = 1.4
MIN_CORRELATION = 0.5  # Below it, the images differ in breast or in contrast.
MIN_MASK_VOXELS = 100


@dataclass(frozen=True, eq=False)
class BreastImage:
    """One breast before contrast, on a coarse grid along the patient's axes."""

    image: Image
    mask: Array

    @classmethod
    def from_volume(cls, anatomy: Image, breast: LabelMap) -> Self:
        corners = breast.grid.crop(compute_bounding_slices(breast, breast.grid)).compute_corners()
        low = corners.min(axis=0) - BREAST_SEARCH_RADIUS_MM
        high = corners.max(axis=0) + BREAST_SEARCH_RADIUS_MM
        affine = np.diag([VOXEL_SIZE_MM] * 3 + [1.0])
        affine[:3, 3] = low
        grid = Grid(tuple(np.ceil((high - low) / VOXEL_SIZE_MM).astype(int)[::-1]), affine)
        # The volume is averaged along its own axes first, since oblique resampling would alias.
        coarse_grid = anatomy.grid.with_spacing(tuple(np.maximum(anatomy.grid.spacing, VOXEL_SIZE_MM)))
        image = _resample_with_nan(resample_image(anatomy, coarse_grid), grid)
        return cls(image, resample_image(breast, grid).array > 0)

    @property
    def centroid(self) -> Array:
        return self.image.grid.to_patient(np.argwhere(self.mask).mean(axis=0)[::-1])


def transfer_boxes(
    baseline: BreastImage, follow_up: BreastImage, boxes: list[list[float]]
) -> tuple[list[list[float]], float]:
    """Return `boxes` translated to their positions in `follow_up`, and the correlation of the breasts.

    Raises:
        InputError: The correlation is below `MIN_CORRELATION`.
    """
    fixed, moving = baseline.image, follow_up.image
    tissue = dilate_volume(baseline.mask, SKIN_MARGIN_VOXELS) & np.isfinite(fixed.array)
    translation = np.eye(4)
    initial_shift = follow_up.centroid - baseline.centroid
    translation[:3, 3] = _search_shift(fixed, moving, tissue, initial_shift, BREAST_SEARCH_RADIUS_MM)[0]
    candidates = []
    for transform in (translation, _register_affine(fixed, moving, tissue, translation)):
        moved_grid = Grid(moving.grid.shape, np.linalg.inv(transform) @ moving.grid.affine)
        aligned = _resample_with_nan(Image(moving.array, moved_grid), fixed.grid)
        candidates.append((_search_shift(fixed, aligned, tissue, np.zeros(3), 0)[1], transform, aligned))
    correlation, transform, aligned = max(candidates, key=lambda candidate: candidate[0])
    if correlation < MIN_CORRELATION:
        raise InputError(
            f"its breast does not match the baseline's (correlation {correlation:.2f}, expected at least "
            f"{MIN_CORRELATION}); give its box with --later-voi, or in a manifest"
        )
    moved_boxes = []
    for box in boxes:
        context = tissue & create_voi_mask(fixed.grid, with_margin(box, BOX_CONTEXT_MM))
        shift, local_correlation = _search_shift(fixed, aligned, context, np.zeros(3), BOX_SEARCH_RADIUS_MM)
        center = np.reshape(box, (2, 3)).mean(axis=0)
        refined_center = center + shift if local_correlation >= MIN_CORRELATION else center
        displacement = transform[:3] @ [*refined_center, 1] - center
        if np.linalg.norm(displacement) <= MIN_SHIFT_MM:
            displacement = np.zeros(3)
        moved_boxes.append((box + np.tile(displacement, 2)).round(2).tolist())
    return moved_boxes, round(correlation, 3)


def _resample_with_nan(image: Image, grid: Grid) -> Image:
    """Resample `image` to `grid`, with NaN where it has no data."""
    is_valid = np.isfinite(image.array)
    values = resample_image(Image(np.where(is_valid, image.array, 0), image.grid), grid).array
    valid_fraction = resample_image(Image(is_valid.astype(np.float32), image.grid), grid).array
    return Image(np.where(valid_fraction > 0.99, values, np.nan).astype(np.float32), grid)


def _register_affine(fixed: Image, moving: Image, mask: Array, initial: Array) -> Array:
    """Return the transform from `fixed` to `moving` points, or `initial` if no plausible one is found."""
    import SimpleITK as sitk

    # ITK visits every voxel of `fixed` in each iteration, even outside the mask.
    window = compute_bounding_slices(Image(mask, fixed.grid), fixed.grid, 4 * VOXEL_SIZE_MM)
    fixed, mask = Image(fixed.array[window], fixed.grid.crop(window)), mask[window]
    transform = sitk.AffineTransform(3)
    transform.SetCenter(fixed.grid.to_patient(np.argwhere(mask).mean(axis=0)[::-1]).tolist())
    transform.SetTranslation(initial[:3, 3].tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # The summation order, and so the result, depends on the thread count.
    method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(Image(mask, fixed.grid).to_sitk())
    method.SetMetricMovingMask(Image(np.isfinite(moving.array), moving.grid).to_sitk())
    method.SetInterpolator(sitk.sitkLinear)
    # The Gaussian gradient images take longer than all iterations, which then use central differences.
    method.MetricUseFixedImageGradientFilterOff()
    method.MetricUseMovingImageGradientFilterOff()
    method.SetShrinkFactorsPerLevel([4, 2])
    method.SetSmoothingSigmasPerLevel([2 * VOXEL_SIZE_MM, VOXEL_SIZE_MM])
    method.SetOptimizerAsRegularStepGradientDescent(2.0, 0.02, 60, 0.7, 1e-9)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(transform)
    try:
        method.Execute(
            *(Image(np.nan_to_num(image.array), image.grid).to_sitk() for image in (fixed, moving))
        )
    except RuntimeError:  # The images overlap too little.
        return initial
    matrix = np.eye(4)
    matrix[:3, :3] = np.reshape(transform.GetMatrix(), (3, 3))
    matrix[:3, 3] = transform.TransformPoint((0, 0, 0))
    stretches = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    return matrix if np.abs(np.log(stretches)).max() < np.log(MAX_STRETCH) else initial


def _search_shift(
    fixed: Image, moving: Image, mask: Array, initial_shift: Array, radius_mm: float
) -> tuple[Array, float]:
    """Return the best shift in mm and its correlation. An exhaustive search avoids local optima."""
    if np.count_nonzero(mask) < MIN_MASK_VOXELS:
        return initial_shift, 0.0
    radius = round(radius_mm / VOXEL_SIZE_MM)
    window = compute_bounding_slices(Image(mask, fixed.grid), fixed.grid)
    template = np.where(mask, fixed.array, np.nan)[window]
    # The search grid is offset from the moving grid by whole voxels, which avoids interpolation.
    origin = fixed.grid.crop(window).affine[:3, 3]
    affine = moving.grid.affine.copy()
    affine[:3, 3] = moving.grid.to_patient(moving.grid.to_index(origin + initial_shift).round() - radius)
    search_grid = Grid(tuple(size + 2 * radius for size in template.shape), affine)
    scores = _compute_correlations(template, _resample_with_nan(moving, search_grid).array)
    peak = np.array(np.unravel_index(scores.argmax(), scores.shape))
    position = peak + [_interpolate_peak(scores, peak, axis) for axis in range(3)]
    return search_grid.to_patient(position[::-1]) - origin, float(scores.max())


def _compute_correlations(template: Array, volume: Array) -> Array:
    """Return Pearson's correlation at each offset of `template` in `volume`, ignoring NaN in either.

    SimpleITK's MaskedFFTNormalizedCorrelation gives the same scores, but is over 15 times slower.
    """
    shape, axes = [cv2.getOptimalDFTSize(size) for size in volume.shape], (0, 1, 2)
    valid = tuple(slice(large - small + 1) for large, small in zip(volume.shape, template.shape, strict=True))

    def compute_spectra(values: Array) -> list[Array]:
        """Return the spectra of the powers 0, 1 and 2 of `values`."""
        is_valid = np.isfinite(values)
        scale = np.abs(values[is_valid]).max(initial=0) or 1
        scaled = np.where(is_valid, values / scale, 0).astype(np.float64)
        return [
            np.fft.rfftn(power, shape, axes) for power in (is_valid.astype(np.float64), scaled, scaled**2)
        ]

    template_spectra, volume_spectra = compute_spectra(template), compute_spectra(volume)

    def sum_products(template_power: int, volume_power: int) -> Array:
        product = template_spectra[template_power].conj() * volume_spectra[volume_power]
        return np.fft.irfftn(product, shape, axes)[valid]

    count = np.maximum(sum_products(0, 0), 1)
    template_sum, volume_sum = sum_products(1, 0), sum_products(0, 1)
    template_variance = sum_products(2, 0) - template_sum**2 / count
    volume_variance = sum_products(0, 2) - volume_sum**2 / count
    covariance = sum_products(1, 1) - template_sum * volume_sum / count
    scores = covariance / np.sqrt(np.maximum(template_variance * volume_variance, 1e-6))
    # A small overlap correlates by chance.
    return np.where(count >= 0.5 * np.isfinite(template).sum(), scores, 0)


def _interpolate_peak(scores: Array, peak: Array, axis: int) -> float:
    """Return the offset along `axis` of the vertex of a parabola through `peak` and its two neighbors."""
    if not 0 < peak[axis] < scores.shape[axis] - 1:
        return 0.0
    before, center, after = (scores[tuple(peak + step * np.eye(3, dtype=int)[axis])] for step in (-1, 0, 1))
    return float((after - before) / max(2 * (2 * center - before - after), 1e-9))
