"""The measurements of one visit, and their change since baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from lobule.analysis.ftv import measure_ftv_in_boxes
from lobule.analysis.mri_findings import MriFindings
from lobule.core.errors import InputError
from lobule.core.findings import MriLesion
from lobule.core.grid import Grid
from lobule.core.image import LabelMap
from lobule.core.mri import MriStudy
from lobule.core.ultrasound import Side
from lobule.core.warnings import get_warning_code
from lobule.measure.ftv import FtvRule, Voi, create_voi_mask, get_voi_corners

SIZE_NAMES = {"ftv_ml": "ftv", "long_axis_mm": "long_axis", "volume_ml": "volume"}
DENSITY_SIDES: dict[str, Side] = {"density_right": "right", "density_left": "left"}
# The name of each measurement's change, which is relative for a size and a difference for a percentage.
CHANGE_NAMES = {
    **{name: f"{stem}_change_percent" for name, stem in SIZE_NAMES.items()},
    **{name: f"{name}_change_points" for name in DENSITY_SIDES},
}
MIN_IMAGED_FRACTION = 0.5  # of each box
REGION_TOLERANCE_MM = 2
FTV_LABEL = 2


@dataclass(frozen=True)
class Region:
    """The boxes in which FTV is measured."""

    boxes: list[list[float]]  # (x0, y0, z0, x1, y1, z1) in LPS mm, the low corner first
    source: Literal["found", "registered", "supplied"]
    match: float | None = None  # the correlation with the baseline's breast after registration


@dataclass(frozen=True, eq=False)
class VisitResult:
    """The result of one visit. A value of `figures` that is None is unknown, and must not be read as 0."""

    visit: str
    side: Side | None
    figures: dict[str, float | None]
    region: Region
    rule: FtvRule
    warnings: list[str]
    findings: MriFindings = field(repr=False)
    mask: LabelMap | None = field(repr=False)  # 1 is the region, and 2 the FTV within it
    patient: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields other than `findings`, `mask` and `patient`, as JSON data."""
        return {
            "visit": self.visit,
            "side": self.side,
            **self.figures,
            "region": asdict(self.region),
            "thresholds": asdict(self.rule),
            "warnings": self.warnings,
        }


def measure_visit(
    name: str,
    study: MriStudy,
    findings: MriFindings,
    side: Side | None,
    region: Region,
    rule: FtvRule,
    baseline: VisitResult | None,
    earlier_warnings: Sequence[str],
) -> VisitResult:
    """Return the result of the visit `name`. FTV depends on `region` alone, not on the lesions in it.

    Raises:
        InputError: Less than `MIN_IMAGED_FRACTION` of a box lies within the image.
    """
    warnings = [*earlier_warnings]
    warnings += [warning for warning in findings.warnings if get_warning_code(warning) != "no_adc"]
    is_misaligned = any(flag.code == "residual_motion" and flag.side == side for flag in findings.quality)
    mask = None if is_misaligned else _compute_ftv_mask(study, findings, region, rule, warnings)
    ftv_ml = round(int((mask.array == FTV_LABEL).sum()) * mask.grid.voxel_ml, 3) if mask else None
    side_lesions = [lesion for lesion in findings.lesions if lesion.side == side]
    lesions = [
        lesion for lesion in side_lesions if any(_overlaps_box(lesion, findings, box) for box in region.boxes)
    ]
    if region.boxes and not lesions and findings.mask:
        remark = f"but {ftv_ml:g} ml still enhances" if ftv_ml else "which does not prove that there is none"
        warnings.append(f"No lesion was segmented in the region, {remark}; its size is unknown.")
    if region.boxes and len(side_lesions) > len(lesions):
        outside_ml = sum(lesion.volume_ml for lesion in side_lesions if lesion not in lesions)
        warnings.append(f"{outside_ml:.2f} ml of lesion in the {side} breast lies outside the region.")
    if baseline and mask and not all(_is_within_boxes(lesion, region.boxes) for lesion in lesions):
        warnings.append("A lesion extends beyond the region, so FTV omits part of it.")
    measurements: dict[str, float | None] = {
        "ftv_ml": ftv_ml,
        "long_axis_mm": max((lesion.long_axis for lesion in lesions), default=None),
        "volume_ml": round(sum(lesion.volume_ml for lesion in lesions), 3) if lesions else None,
    }
    for density_name, density_side in DENSITY_SIDES.items():
        density = findings.density.get(density_side)
        measurements[density_name] = density.percent if density else None
    measurements |= _compute_changes(baseline.figures if baseline else {}, measurements)
    return VisitResult(name, side, measurements, region, rule, warnings, findings, mask)


def _compute_changes(
    baseline: Mapping[str, float | None], current: Mapping[str, float | None]
) -> dict[str, float | None]:
    changes: dict[str, float | None] = {}
    for name, change_name in CHANGE_NAMES.items():
        old, new = baseline.get(name), current[name]
        if old is None or new is None or (name in SIZE_NAMES and not old):
            changes[change_name] = None
        elif name in SIZE_NAMES:
            # Rounding must not turn a residual tumor into a complete response.
            changes[change_name] = max(round(100 * (new - old) / old, 1), -99.9 if new else -100)
        else:
            changes[change_name] = round(new - old, 1)
    return changes


def _compute_ftv_mask(
    study: MriStudy, findings: MriFindings, region: Region, rule: FtvRule, warnings: list[str]
) -> LabelMap | None:
    dce = findings.provenance["dce"]
    if not region.boxes or dce is None or dce["late"] is None:
        return None
    grid = study.phases[1].volume.grid
    fraction = min(_estimate_imaged_fraction(box, grid) for box in region.boxes)
    if fraction < MIN_IMAGED_FRACTION:
        raise InputError(f"only {fraction:.0%} of the region lies within the image, so FTV would be too low")
    if fraction < 1:
        warnings.append(f"Only {fraction:.0%} of the region lies within the image.")
    volumes = [study.phases[index].volume for index in (0, dce["early"], dce["late"])]
    labels = np.zeros(grid.shape, np.uint8)
    results = measure_ftv_in_boxes(volumes, grid, region.boxes, rule)
    for box, (window, voxels) in zip(region.boxes, results, strict=True):
        box_labels = create_voi_mask(grid.crop(window), box).view(np.uint8) + voxels.mask
        np.maximum(labels[window], box_labels, out=labels[window])
    return LabelMap(labels, grid)


def _estimate_imaged_fraction(box: Voi, grid: Grid) -> float:
    samples = (np.array(list(np.ndindex(10, 10, 10))) + 0.5) / 10
    indices = grid.to_index(np.add(box[:3], samples * np.subtract(box[3:], box[:3])))
    return float(((indices > -0.5) & (indices < np.subtract(grid.shape[::-1], 0.5))).all(axis=1).mean())


def _overlaps_box(lesion: MriLesion, findings: MriFindings, box: Voi) -> bool:
    mask = findings.masks["lesions"]
    window = mask.grid.compute_window(get_voi_corners(lesion.box_mm))
    return bool(create_voi_mask(mask.grid.crop(window), box)[mask.array[window] == lesion.id].any())


def _is_within_boxes(lesion: MriLesion, boxes: Sequence[Voi]) -> bool:
    margins = np.subtract(lesion.box_mm, boxes) * np.repeat([1, -1], 3)
    return bool((margins > -REGION_TOLERANCE_MM).all(axis=1).any())
