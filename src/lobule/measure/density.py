"""Breast density and background parenchymal enhancement (BPE)."""

import numpy as np

from lobule.core.findings import Density
from lobule.core.grid import Array
from lobule.core.image import LabelMap
from lobule.measure.kinetics import compute_percent_enhancement

MIN_FGT_ML = 1  # BPE requires this volume; less is mostly partial volume.


def measure_bpe(pre: Array, early: Array, voxel_ml: float) -> float | None:
    """Return the mean early PE of FGT voxels, excluding dark ones, whose ratio is dominated by noise."""
    if len(pre) * voxel_ml < MIN_FGT_ML:
        return None
    is_bright = pre >= 0.5 * np.median(pre)
    return round(float(compute_percent_enhancement(pre[is_bright], early[is_bright]).mean()), 1)


def measure_density(
    breast: LabelMap, fgt: LabelMap, value: int, flags: list[str], bpe: float | None
) -> Density:
    """Measure the side with the label `value`. A measurement that one of `flags` invalidates is None."""
    if "absent" in flags:
        return Density(None, None, None, None, flags)
    breast_ml, fgt_ml = (
        int(np.count_nonzero(mask.array == value)) * mask.grid.voxel_ml for mask in (breast, fgt)
    )
    if "cut_off" in flags or "implant" in flags:
        return Density(None, None, None, None if "implant" in flags else bpe, flags)
    return Density(round(breast_ml, 1), round(fgt_ml, 1), round(100 * fgt_ml / breast_ml, 1), bpe, flags)
