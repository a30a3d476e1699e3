"""Preprocessing for the published methods' networks, and its inverse. Training and inference share it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import cv2
import numpy as np

from lobule.core.box import Box
from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.processing.filters import dilate_volume
from lobule.processing.preprocess.config import Slicing
from lobule.processing.preprocess.volume import compute_bounding_slices, compute_slice_grid
from lobule.processing.resampling import resample_image

PHASES = ("pre", "early", "late")
CHEST_WALL_MARGIN_MM = 15  # mm around the breasts that the window `breast` keeps
NIPPLE_MARGIN_MM = 10  # mm
MIN_TILE_OVERLAP = 0.25  # Fraction of a tile's side.
BACKGROUND_LOGIT = np.float32(-10)  # For voxels outside the network's input.

Channels = Mapping[str, Image]


@dataclass(frozen=True, eq=False)
class SliceStack:
    inputs: list[Array]  # for each channel, (slices, rows, columns)
    grid: Grid  # of the leading channel
    allowed: Array  # on that grid: where a mask may lie


def as_volume(pixels: Array, spacing: Sequence[float] = (1, 1)) -> Image:
    """A 2D image as a single slice, whose corner lies at the origin."""
    affine = np.diag([spacing[1], spacing[0], 10.0, 1.0])
    affine[:2, 3] = np.diag(affine)[:2] / 2
    return Image(pixels[None], Grid((1, *pixels.shape), affine))


def get_reference_channel(names: Sequence[str]) -> str:
    """Return the channel whose grid the others are resampled to."""
    return next((name for name in ("early", "first") if name in names), names[0])


def is_single_tile(config: Slicing, grid: Grid) -> bool:
    """Return whether one tile covers `grid`. Such a crop shows no breast outline, so it is used whole."""
    return config.tile is not None and len(_split_window(compute_slice_grid(grid), config.tile)) == 1


def prepare_slice_stacks(
    config: Slicing,
    channels: Channels,
    breast: LabelMap | None,
    box: Box | None = None,
    is_classifier: bool = False,
) -> list[SliceStack]:
    """Return one stack for each window or tile. A classifier's channels keep their native pixel sizes."""
    reference_channel, stacks = channels[get_reference_channel(list(channels))], []
    if is_single_tile(config, reference_channel.grid):
        breast = None
    windows = _select_windows(config, reference_channel, breast, box)
    if config.tile is not None:
        windows = [tile for window in windows for tile in _split_window(window, config.tile)]
    for window in windows:
        native_grids = {name: _compute_native_grid(window, image.grid) for name, image in channels.items()}
        pixels = {
            name: resample_image(channels[name], native_grid).array.astype(np.float32)
            for name, native_grid in native_grids.items()
        }
        grid = _compute_network_grid(window, config)
        allowed = np.ones(grid.shape, bool)
        if config.breast_margin is not None and breast is not None:
            radius = grid.to_voxel_radius(config.breast_margin)
            allowed = dilate_volume(resample_image(breast, grid).array > 0, radius)
        inputs = []
        for name, native_grid in native_grids.items():
            # Phases share a scale, as enhancement is the ratio between them.
            scale = next(pixels[other] for other in pixels if other == name or {other, name} <= set(PHASES))
            target = _compute_network_grid(native_grid, config) if is_classifier else grid
            values = resample_image(
                Image(normalize_slices(pixels[name], config, scale), native_grid), target
            ).array
            inputs.append(values * resample_image(LabelMap(allowed, grid), target).array)
        stacks.append(SliceStack(inputs, grid, allowed))
    return stacks


def compute_slice_logits(
    stack: SliceStack,
    run: Callable[..., Array],
    is_classifier: bool,
    selected_slices: Array | None = None,
    map_slices: Callable[[Callable[[int], None], Iterable[int]], Iterable[None]] = map,
) -> Image:
    """Run a network on the `selected_slices`. A classifier's logit is one voxel that spans its slice."""
    grid = stack.grid
    if is_classifier:
        spans = np.multiply(grid.spacing, grid.shape)
        grid = grid.with_spacing((grid.spacing[0], *spans[1:]), (grid.shape[0], 1, 1))
    logits = np.full(grid.shape, BACKGROUND_LOGIT)

    def run_slice(index: int) -> None:
        images = [channel[index][None, None] for channel in stack.inputs]
        logits[index] = run(*images)[0, 0] if is_classifier else run(np.concatenate(images, axis=1))[0, 0]

    is_selected = stack.allowed.any(axis=(1, 2)) & (True if selected_slices is None else selected_slices)
    for _ in map_slices(run_slice, np.flatnonzero(is_selected).tolist()):
        pass
    return Image(logits if is_classifier else np.where(stack.allowed, logits, BACKGROUND_LOGIT), grid)


def merge_window_logits(windows: Iterable[Image], grid: Grid) -> Image:
    """Return the maximum of the windows' logits on `grid`."""
    # Resampling fills in with zeros, so the logits are offset first.
    resampled = (
        resample_image(
            Image(window.array.clip(min=BACKGROUND_LOGIT) - BACKGROUND_LOGIT, window.grid), grid
        ).array
        for window in windows
    )
    return Image(reduce(np.maximum, resampled) + BACKGROUND_LOGIT, grid)


def normalize_slices(pixels: Array, config: Slicing, scale: Array) -> Array:
    if config.intensity == "equalised":
        return (
            np.stack([compute_equalization_steps(plane, config)[-1] for plane in pixels]).astype(np.float32)
            / 255
        )
    if config.intensity == "mean":
        # Scanners' units are arbitrary, so the volume's bright tissue is the unit.
        return (pixels - pixels.mean(axis=(1, 2), keepdims=True)) / np.float32(np.percentile(scale, 99) or 1)
    axes: tuple[int, ...] = (1, 2)
    if config.intensity == "clipped-z":
        limits = np.percentile(pixels, [config.clip_percent, 100 - config.clip_percent]).astype(np.float32)
        pixels, axes = pixels.clip(*limits), (0, 1, 2)
    deviation = pixels.std(axis=axes, keepdims=True)
    return (pixels - pixels.mean(axis=axes, keepdims=True)) / np.where(deviation > 0, deviation, 1)


def compute_equalization_steps(plane: Array, config: Slicing) -> tuple[Array, Array, Array]:
    """Return the slice in 8 bits: unfiltered, after the bilateral filter, and equalized."""
    gray = (plane * (255 / max(255, plane.max()))).clip(min=0).round().astype(np.uint8)
    smooth = cv2.bilateralFilter(
        gray, config.bilateral_diameter, 255 * config.bilateral_range, config.bilateral_pixels
    )
    levels = np.bincount(smooth.ravel(), minlength=256).cumsum() * (255 / smooth.size)
    return gray, smooth, cv2.LUT(smooth, levels.round().astype(np.uint8))


def _select_windows(
    config: Slicing, reference_channel: Image, breast: LabelMap | None, box: Box | None
) -> list[Grid]:
    grid = compute_slice_grid(reference_channel.grid)
    if box is not None:
        return [grid.crop((slice(None), *box.slices))]
    if config.window == "breast" and breast is not None and breast.array.any():
        return [grid.crop(compute_bounding_slices(breast, grid, CHEST_WALL_MARGIN_MM))]
    # A sagittal slice holds one side only.
    if config.window != "side" or np.abs(grid.affine[:3, 0]).argmax() != 0:
        return [grid]
    middle, rows = grid.shape[2] // 2, slice(None)
    if np.abs(grid.affine[:3, 1]).argmax() == 1:
        rows = _find_breast_rows(resample_image(reference_channel, grid).array, grid, config.sternum_depth)
    return [grid.crop((slice(None), rows, half)) for half in (slice(middle), slice(middle, None))]


def _find_breast_rows(pixels: Array, grid: Grid, sternum_depth: float | None) -> slice:
    """Return the rows of axial slices from just before the body to behind the breasts.

    Rows run from front to back. They span half the image's width, or more to reach `sternum_depth` mm
    behind the skin over the sternum.
    """
    _, row_mm, column_mm = grid.spacing
    row_count, column_count = grid.shape[1:]
    profile = np.percentile(pixels[::2, :, ::2], 99, axis=(0, 2))
    front = int((profile > 0.3 * profile.max()).argmax()) - round(NIPPLE_MARGIN_MM / row_mm)
    length = round(column_count // 2 * column_mm / row_mm)
    if sternum_depth is not None:
        # Among the central columns, the skin lies farthest back over the sternum.
        projection = pixels[::2, :, column_count // 4 : column_count - column_count // 4].mean(axis=0)
        sternum = int((projection > 0.3 * projection.max(axis=0)).argmax(axis=0).max())
        length = max(length, min(row_count, sternum + round(sternum_depth / row_mm)) - max(0, front))
    start = max(0, min(front, row_count - length))
    return slice(start, start + length)


def _split_window(window: Grid, side_mm: float) -> list[Grid]:
    """Cover `window` with overlapping squares of `side_mm`. A shorter axis is padded at both ends."""
    sides = [max(1, round(side_mm / spacing)) for spacing in window.spacing[1:]]
    window = window.with_spacing(window.spacing, (window.shape[0], *map(max, window.shape[1:], sides)))
    axis_slices = []
    for length, side in zip(window.shape[1:], sides, strict=True):
        tile_count = 1 + math.ceil((length - side) / (side * (1 - MIN_TILE_OVERLAP)))
        starts = np.linspace(0, length - side, tile_count).round().astype(int).tolist()
        axis_slices.append([slice(start, start + side) for start in starts])
    return [window.crop((slice(None), rows, columns)) for rows, columns in product(*axis_slices)]


def _compute_native_grid(window: Grid, grid: Grid) -> Grid:
    """The window's slices, with the pixel size of an image on `grid`."""
    steps = np.abs(np.linalg.solve(grid.affine[:3, :3] / grid.spacing[::-1], window.affine[:3, 1::-1]))
    return window.with_spacing((window.spacing[0], *np.array(grid.spacing[::-1])[steps.argmax(axis=0)]))


def _compute_network_grid(window: Grid, config: Slicing) -> Grid:
    shape = [config.size or max(1, round(size / config.shrink)) for size in window.shape[1:]]
    spacing = np.multiply(window.spacing[1:], window.shape[1:]) / shape
    return window.with_spacing((window.spacing[0], *spacing), (window.shape[0], *shape))
