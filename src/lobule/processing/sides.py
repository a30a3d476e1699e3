"""Separating the right breast from the left, and checking that each can be measured."""

import numpy as np

from lobule.core.grid import Array, Grid

MIN_BILATERAL_WIDTH_MM = 230  # A field of view at least this wide contains both breasts.
MIN_BREAST_ML = 40
MIN_BREAST_THICKNESS_MM = 20  # from anterior to posterior
MIN_IMPLANT_ML = 30
MAX_MIDLINE_OFFSET_MM = 45  # from the center of the body
# The cross-section at the image's edge, as a fraction of the largest. An ellipsoid cut there lacks 15%.
MAX_EDGE_SECTION_FRACTION = 0.75


def find_midline(body: Array, breast: Array, grid: Grid) -> tuple[float, bool]:
    """Locate the sternum from the boolean masks `body` and `breast` on the canonical `grid`.

    Returns:
        The LPS x coordinate that separates the sides, and whether both sides are in the field of view.
    """
    x = grid.compute_coordinates(0)
    min_x, max_x = float(x.min()), float(x.max())
    if max_x - min_x < MIN_BILATERAL_WIDTH_MM:
        # With one breast in view, only the scanner's coordinates identify the side.
        return 0.0, min_x < -70 and max_x > 70
    # Converted files can lose their origin, so the search is centered on the body, not on x = 0.
    column_x = x[len(x) // 2, x.shape[1] // 2]
    body_profile = body.sum(axis=(0, 1))
    body_x = column_x[body_profile > 0.05 * body_profile.max()]
    center_x = float(body_x.min() + body_x.max()) / 2 if len(body_x) else (min_x + max_x) / 2
    breast_profile = breast.sum(axis=(0, 1))
    offsets = np.abs(column_x - center_x)
    costs = breast_profile / max(1, breast_profile.max()) + offsets / 400
    return float(column_x[np.where(offsets < MAX_MIDLINE_OFFSET_MM, costs, np.inf).argmin()]), True


def compute_side_flags(breast: Array, implant: Array, grid: Grid) -> list[str]:
    """Return which of `absent`, `implant` and `cut_off` apply to one side's masks on a canonical grid."""
    combined = breast | implant
    thickness_mm = np.sort(combined.sum(axis=1).ravel())[-20:].min() * grid.spacing[1]
    if combined.sum() * grid.voxel_ml < MIN_BREAST_ML or thickness_mm < MIN_BREAST_THICKNESS_MM:
        return ["absent"]
    flags = ["implant"] if implant.sum() * grid.voxel_ml >= MIN_IMPLANT_ML else []
    for axis in range(3):
        sections = np.moveaxis(combined, axis, 0).sum(axis=(1, 2))
        # The outermost section may lie half outside the image. A waist before the edge, such as the fold
        # above the abdomen, shows that the breast ended there.
        peak_index = int(sections.argmax())
        inner_sections = sections[min(1, peak_index) : peak_index + 1], sections[peak_index:-1]
        edge_section = max(values.min(initial=sections.max()) for values in inner_sections)
        if edge_section > MAX_EDGE_SECTION_FRACTION * sections.max():
            return [*flags, "cut_off"]
    return flags
