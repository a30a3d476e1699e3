"""A lesion's kinetics, by the BI-RADS convention."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lobule.core.findings import Kinetics
from lobule.core.grid import Array, Grid
from lobule.measure.kinetics import (
    DELAYED_TYPES,
    MEDIUM_PE,
    PhaseSelection,
    classify_delayed_phase,
    classify_initial_phase,
    compute_delayed_change,
    compute_percent_enhancement,
)
from lobule.processing.filters import compute_box_mean

WORST_CURVE_CUBE_MM = 3  # the side of the cube over which the worst curve is averaged


def measure_kinetics(phases: Sequence[Array], mask: Array, grid: Grid, selection: PhaseSelection) -> Kinetics:
    """Measure the enhancement within the boolean `mask`. `phases` holds every DCE phase, on `grid`."""
    means = np.array([phase[mask].mean(dtype=np.float64) for phase in phases])
    curve = compute_percent_enhancement(np.full(len(means), means[0]), means)
    early_pe = float(curve[selection.early])
    kinetics = Kinetics(
        curve=[round(value, 1) for value in curve.tolist()],
        pe=round(early_pe, 1),
        initial=classify_initial_phase(early_pe),
    )
    if selection.late is None:
        return kinetics
    late_pe = float(curve[selection.late])
    pre, early, late = (phases[index] for index in selection.indices)
    fractions = np.bincount(classify_delayed_phase(early[mask], late[mask]), minlength=3) / mask.sum()
    return replace(
        kinetics,
        ser=round(early_pe / late_pe, 2) if late_pe > 0 else None,
        delayed=DELAYED_TYPES[classify_delayed_phase(means[[selection.early]], means[[selection.late]])[0]],
        shares=dict(zip(DELAYED_TYPES, fractions.round(3).tolist(), strict=True)),
        worst=_classify_worst_curve([pre, early, late], mask, grid),
    )


def _classify_worst_curve(phases: Sequence[Array], mask: Array, grid: Grid) -> str:
    """Classify the cube within `mask` with the most washout. Single voxels would be dominated by noise."""
    radius = [max(0, round((voxels - 1) / 2)) for voxels in grid.to_voxels(WORST_CURVE_CUBE_MM)]
    coverage = compute_box_mean(mask, radius)
    is_interior = coverage >= 0.999 * coverage.max()
    pre, early, late = (compute_box_mean(phase * mask, radius)[is_interior] for phase in phases)
    enhancement = compute_percent_enhancement(pre, early)
    eligible = np.flatnonzero(enhancement >= min(MEDIUM_PE, enhancement.max()))
    worst = eligible[[compute_delayed_change(early, late)[eligible].argmin()]]
    delayed_type = DELAYED_TYPES[classify_delayed_phase(early[worst], late[worst])[0]]
    return f"{classify_initial_phase(float(enhancement[worst][0]))} {delayed_type}"
