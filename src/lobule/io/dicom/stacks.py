"""Stacking the images of one series into volumes: by position first, and then by time or b-value."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.limits import find_volume_problem
from lobule.core.mri import Volume
from lobule.io.dicom.acquisition import (
    get_acquisition_time,
    get_b_value,
    get_clocks,
    get_content_time,
    get_duration,
    is_content_time_plausible,
)
from lobule.io.dicom.headers import Header, get_image_plane
from lobule.io.dicom.pixels import read_slices
from lobule.io.mri.timing import unwrap_midnight

POSITION_TOLERANCE_MM = 0.15  # Rounding moves a slice less than this, and no slices are so thin.
SPACING_TOLERANCE = 0.15  # As a fraction of the slice spacing.
MAX_INTERPOLATED_SLICES = 3  # `fill_gaps` leaves longer gaps empty.
MIN_COMPLETE_FRACTION = 0.8  # Of the positions, for `fill_gaps` to apply.

SortKey = tuple[float, ...]
# What orders the images at one position, the most reliable first.
SORT_ATTRIBUTES: tuple[Callable[[Header], float | None], ...] = (
    lambda header: header.get_number("TemporalPositionIdentifier"),
    get_acquisition_time,
    lambda header: header.get_number("TriggerTime"),
    get_content_time,
    lambda header: header.get_number("AcquisitionNumber"),
    lambda header: header.get_number("InstanceNumber"),
    lambda header: header.frame,
)


@dataclass
class Stack:
    """The volumes of a series. With a `problem`, their grids are approximate and they must not be read."""

    volumes: list[Volume] = field(default_factory=list)
    problem: str | None = None
    notes: list[str] = field(default_factory=list)


def build_stack(headers: Sequence[Header], number: int, is_diffusion: bool, fill_gaps: bool) -> Stack:
    """Sort images into volumes on one grid.

    Args:
        headers: Images of one size and orientation, each with a position.
        number: The series number.
        is_diffusion: Order the volumes by b-value first.
        fill_gaps: Interpolate missing slices, instead of reporting a problem.
    """
    stack = Stack()
    planes = np.array([get_image_plane(header) for header in headers])
    normal = np.cross(planes[0, 0], planes[0, 1])
    normal /= np.linalg.norm(normal)
    image_heights = planes[:, 2] @ normal
    order = np.argsort(image_heights, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(image_heights[order]) > POSITION_TOLERANCE_MM) + 1)
    use_content_time = is_content_time_plausible(headers)
    keys = _compute_sort_keys(headers, is_diffusion, use_content_time)
    repeats = [_sort_repeats([(keys[index], headers[index]) for index in group], stack) for group in groups]
    if duplicate_count := len(headers) - sum(map(len, repeats)):
        stack.notes.append(f"{duplicate_count} duplicate images excluded")

    points = np.array([planes[group, 2].mean(axis=0) for group in groups])
    heights = points @ normal
    step = np.median(np.diff(heights)) if len(points) > 1 else headers[0].get_number("SliceThickness") or 1.0
    slice_indices = np.cumsum([0, *np.maximum(1, np.diff(heights) / step).round()]).astype(int)
    last_index = slice_indices[-1]
    affine = np.eye(4)
    affine[:3, :2] = planes[0, :2].T
    affine[:3, 2] = (points[-1] - points[0]) / last_index if last_index else normal * step
    affine[:3, 3] = points[0]
    residuals = points - points[0] - np.outer(slice_indices, affine[:3, 2])
    shear = affine[:3, 2] - normal * (affine[:3, 2] @ normal)
    if np.linalg.norm(shear) * last_index < POSITION_TOLERANCE_MM:
        affine[:3, 2] -= shear  # This much is rounding, not a tilt.
    grid = Grid((last_index + 1, *headers[0].shape), affine)

    volume_count = max(map(len, repeats))
    complete = [index for index, images in enumerate(repeats) if len(images) == volume_count]
    missing_count = grid.shape[0] - len(complete)
    is_uneven = np.linalg.norm(residuals, axis=1).max() > max(SPACING_TOLERANCE * step, POSITION_TOLERANCE_MM)
    can_fill = not is_uneven and len(complete) >= MIN_COMPLETE_FRACTION * len(repeats)
    if missing_count and fill_gaps and can_fill:
        stack.notes.append(f"{missing_count} missing slices filled in")
    elif missing_count or is_uneven:
        advice = "--fill-gaps fills it in" if can_fill else "export it again"
        stack.problem = f"{_describe_gap(heights, step, repeats)}; {advice}"
    stack.problem = find_volume_problem(grid.shape, grid.spacing) or stack.problem
    for volume_index in range(volume_count):
        images = {int(slice_indices[index]): repeats[index][volume_index] for index in complete}
        stack.volumes.append(_create_volume(images, grid, number, is_diffusion, use_content_time))
    return stack


def _compute_sort_keys(
    headers: Sequence[Header], is_diffusion: bool, use_content_time: bool
) -> list[SortKey]:
    """Return a key for each image, from the attributes that all of them have."""
    # Some vendors omit the b-value where it is 0.
    columns = [[get_b_value(header) or 0.0 for header in headers]] if is_diffusion else []
    for get_value in SORT_ATTRIBUTES:
        if get_value is get_content_time and not use_content_time:
            continue
        values = [value for header in headers if (value := get_value(header)) is not None]
        if len(values) == len(headers):
            is_time_of_day = get_value in (get_acquisition_time, get_content_time)
            columns.append(unwrap_midnight(values) if is_time_of_day else values)
    return list(zip(*columns, strict=True))


def _sort_repeats(images: list[tuple[SortKey, Header]], stack: Stack) -> list[Header]:
    """Return the images at one position in order, without copies. Sets `stack.problem` if there is a tie."""
    by_key = defaultdict(list)
    for key, header in images:
        by_key[key].append(header)
    for first, *others in by_key.values():
        if others and not (read_slices(others) == read_slices([first])).all():
            stack.problem = "different images share a position, and no time or number puts them in order"
    return [by_key[key][0] for key in sorted(by_key)]


def _describe_gap(heights: Array, step: float, repeats: Sequence[Sequence[Header]]) -> str:
    counts = [len(images) for images in repeats]
    if short_count := sum(count < max(counts) for count in counts):
        return (
            f"images are missing: {short_count} of {len(counts)} slice positions "
            f"have fewer than {max(counts)}"
        )
    low, high = max(pairwise(heights), key=lambda pair: abs(pair[1] - pair[0] - step))
    if abs(high - low - step) <= SPACING_TOLERANCE * step:
        return "its slices do not lie evenly along one line"
    return f"a gap of {high - low:.1f} mm between slices that are {step:.1f} mm apart, at {low:.1f} mm"


def _create_volume(
    images: dict[int, Header], grid: Grid, number: int, is_diffusion: bool, use_content_time: bool
) -> Volume:
    headers = list(images.values())
    acquisition = headers[0].get_number("AcquisitionNumber")
    return Volume(
        grid=grid,
        read=partial(_read_filled_slices, images),
        series=number,
        clocks=get_clocks(headers, use_content_time),
        duration=get_duration(headers[0]),
        acquisition=None if acquisition is None else int(acquisition),
        b_value=get_b_value(headers[0]) if is_diffusion else None,
        headers=images,
    )


def _read_filled_slices(images: dict[int, Header], indices: Sequence[int]) -> Array:
    """Read the slices `indices`, interpolating linearly those that are not in `images`."""
    if all(index in images for index in indices):
        return read_slices([images[index] for index in indices])
    values = np.zeros((len(indices), *next(iter(images.values())).shape), np.float32)
    for row, index in enumerate(indices):
        below = max((present for present in images if present <= index), default=min(images))
        above = min((present for present in images if present >= index), default=max(images))
        if above - below <= MAX_INTERPOLATED_SLICES + 1:
            weight = (index - below) / (above - below) if above > below else 0.0
            pair = read_slices([images[below], images[above]])
            values[row] = (1 - weight) * pair[0] + weight * pair[1]
    return values
