"""The predictor for MRI networks at a fixed voxel spacing: the views `volume` and `slices`."""

from collections.abc import Callable

import numpy as np
import onnxruntime

from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.core.parallel import map_ordered
from lobule.inference.predictors.base import Predictor, StageInput
from lobule.inference.session import open_session
from lobule.models.card import BREAST_STAGE, Sampling
from lobule.processing.preprocess.slices import BACKGROUND_LOGIT, get_reference_channel, merge_window_logits
from lobule.processing.preprocess.volume import compute_network_grid, normalize_intensities

TILE_MULTIPLE = 16  # Tiles start at multiples of this, so that their levels are aligned.
MAX_TILE_VOXELS = 4_000_000  # Bounds the memory of one call.
TILE_OVERLAP = 32  # Voxels of context on each side of a tile boundary.


class VolumePredictor(Predictor[Sampling]):
    """Runs a network on a resampled volume, whole or slice by slice."""

    def open_graph(self, graph: bytes) -> onnxruntime.InferenceSession:
        # One thread for each slice is faster than several threads within a slice. The breast stage is short,
        # and its low-order bits would depend on the thread count, and so on a cohort's worker count.
        is_single_threaded = self.preprocessing.view == "slices" or self.stage.name == BREAST_STAGE
        return open_session(graph, (), 1 if is_single_threaded else self.threads, self.device)

    def predict_logits(self, stage_input: StageInput) -> Image:
        images = [stage_input.channels[name] for name in self.stage.inputs]
        source_grid = stage_input.channels[get_reference_channel(self.stage.inputs)].grid
        grid = self.compute_grid(source_grid)
        logits = self.compute_logits(normalize_intensities(images, grid, stage_input.breast))[0]
        return merge_window_logits([Image(logits, grid)], source_grid)

    def compute_grid(self, image_grid: Grid) -> Grid:
        """Return the grid on which the network sees an image on `image_grid`."""
        return compute_network_grid(image_grid, self.preprocessing.view, self.preprocessing.spacing)

    def compute_logits(self, inputs: Array, roi_mask: Array | None = None) -> Array:
        """Run the network on normalized inputs.

        Args:
            inputs: Shape (channels, slices, rows, columns), on the grid from `compute_grid`.
            roi_mask: Where the logits are needed. The view `slices` skips the rest.

        Returns:
            Logits of shape (masks, slices, rows, columns).
        """
        if self.preprocessing.view == "volume":
            return run_tiled(self._run_padded, inputs)
        logits = np.full((1, *inputs.shape[1:]), BACKGROUND_LOGIT)

        def run_slice(index: int) -> None:
            windows = [(slice(None), slice(None))] if roi_mask is None else _find_windows(roi_mask[index])
            for rows, columns in windows:
                logits[:, index, rows, columns] = self._run_padded(inputs[:, index, rows, columns])

        list(map_ordered(run_slice, range(inputs.shape[1]), self.threads))
        return logits

    def _run_padded(self, inputs: Array) -> Array:
        multiple = self.preprocessing.size_multiple
        padded = np.pad(inputs, [(0, 0), *((0, -size % multiple) for size in inputs.shape[1:])])
        logits = self.run_graphs(padded[None])[0][0]
        return logits[:, *map(slice, inputs.shape[1:])]


def _find_windows(roi_mask: Array, margin: int = 8) -> list[tuple[slice, slice]]:
    """Return windows around a slice's ROI, which exclude the air in front of and between the breasts."""
    columns = np.flatnonzero(roi_mask.any(axis=0))
    if not len(columns):
        return []
    windows = []
    for column_run in np.split(columns, np.flatnonzero(np.diff(columns) > 2 * margin) + 1):
        rows = np.flatnonzero(roi_mask[:, column_run].any(axis=1))
        row_slice, column_slice = (
            slice(max(0, indices[0] - margin), indices[-1] + margin + 1) for indices in (rows, column_run)
        )
        windows.append((row_slice, column_slice))
    return windows


def run_tiled(run: Callable[[Array], Array], inputs: Array, max_voxels: int = MAX_TILE_VOXELS) -> Array:
    """Apply `run` to overlapping halves of `inputs` until each has at most `max_voxels`.

    The networks normalize by stored statistics, so tiles agree away from their edges without blending.
    """
    axis = 1 + int(np.argmax(inputs.shape[1:]))
    size = inputs.shape[axis]
    if inputs[0].size <= max_voxels or size <= 4 * TILE_OVERLAP:
        return run(inputs)
    middle = size // 2 // TILE_MULTIPLE * TILE_MULTIPLE
    leading_axes = (slice(None),) * axis
    first = run_tiled(run, inputs[*leading_axes, : middle + TILE_OVERLAP], max_voxels)
    second = run_tiled(run, inputs[*leading_axes, middle - TILE_OVERLAP :], max_voxels)
    return np.concatenate([first[*leading_axes, :middle], second[*leading_axes, TILE_OVERLAP:]], axis)
