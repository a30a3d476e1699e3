"""The classical FGT segmentation, which needs no training: N4 bias correction, then K-means clustering."""

import numpy as np

from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.processing.resampling import resample_image

BIAS_SPACING_MM = 6.0  # The bias field is smooth, so it is estimated at this voxel size.


def cluster_fgt(image: Image, breast: Array, fat_suppressed: bool) -> Array:
    """Return the brighter of two clusters within the mask `breast` if `fat_suppressed`, else the darker."""
    fgt = np.zeros(breast.shape, bool)
    if breast.any():
        values = image.array[breast] / _estimate_bias_field(image, breast)[breast]
        fgt[breast] = (values > compute_two_means_threshold(values)) == fat_suppressed
    return fgt


def compute_two_means_threshold(values: Array) -> float:
    """Return the threshold of the optimal 2-means clustering of `values`, found by exhaustive search."""
    sorted_values = np.sort(values).astype(float)
    lower_counts = np.arange(1, len(values) + 1)
    upper_counts = np.maximum(1, len(values) - lower_counts)
    between_variance = (sorted_values - sorted_values.mean()).cumsum() ** 2 / (lower_counts * upper_counts)
    return float(sorted_values[between_variance.argmax()])


def _estimate_bias_field(image: Image, breast: Array) -> Array:
    import SimpleITK as sitk

    grid = image.grid.with_spacing((BIAS_SPACING_MM,) * 3)
    # N4 works on the histogram, and nearest-neighbor resampling keeps the modes of fat and FGT apart.
    signal = resample_image(LabelMap(image.array, image.grid), grid).array
    source = Image(signal.astype(np.float32).clip(min=1e-3), grid).to_sitk()
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations([80, 80])
    n4.SetConvergenceThreshold(1e-5)
    n4.SetBiasFieldFullWidthAtHalfMaximum(0.3)
    n4.Execute(source, resample_image(LabelMap(breast, image.grid), grid).to_sitk())
    log_bias = Image(sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(source)), grid)
    return np.exp(resample_image(log_bias, image.grid).array)
