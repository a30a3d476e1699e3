"""Overlapping tiles, placed and weighted as nnU-Net does."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import product

import cv2
import numpy as np

from lobule.core.grid import Array

MAX_STEP_FRACTION = 0.5  # As a fraction of the tile's size.
GAUSSIAN_SIGMA_FRACTION = 1 / 8  # As a fraction of the tile's size.
MIN_TILE_WEIGHT_FRACTION = 0.02  # A tile with less of a voxel's total weight is negligible there.

Tile = tuple[slice, ...]


class Tiles:
    """A volume's tiles. A volume that is smaller than one is padded evenly."""

    def __init__(self, shape: Sequence[int], patch: Sequence[int]) -> None:
        sizes = np.maximum(shape, patch).tolist()
        self.shape = tuple(sizes)
        self.inner: tuple[slice, ...] = tuple(
            slice((size - length) // 2, (size - length) // 2 + length)
            for length, size in zip(shape, sizes, strict=True)
        )
        self._spans = [_compute_spans(size, width) for size, width in zip(sizes, patch, strict=True)]
        self.all: list[Tile] = list(product(*self._spans))
        gaussians = [
            np.exp(-0.5 * ((np.arange(width) - width // 2) / (GAUSSIAN_SIGMA_FRACTION * width)) ** 2)
            for width in patch
        ]
        self.weight = _compute_outer_product(gaussians)
        # For each axis, the weight that each span gives to each position along it.
        self._axis_weights = [
            np.array([np.pad(gaussian, (span.start, size - span.stop)) for span in spans], np.float32)
            for gaussian, spans, size in zip(gaussians, self._spans, sizes, strict=True)
        ]

    def pad(self, array: Array) -> Array:
        if array.shape[-3:] == self.shape:
            return array
        padded = np.zeros((*array.shape[:-3], *self.shape), array.dtype)
        padded[(slice(None),) * (array.ndim - 3) + self.inner] = array
        return padded

    def has_weight_in(self, tile: Tile, mask: Array) -> bool:
        """Whether `tile` has more than `MIN_TILE_WEIGHT_FRACTION` anywhere in the padded `mask`."""
        if not mask[tile].any():
            return False
        total = _compute_outer_product(
            [gaussians[:, span].sum(axis=0) for gaussians, span in zip(self._axis_weights, tile, strict=True)]
        )
        return bool((mask[tile] & (self.weight > MIN_TILE_WEIGHT_FRACTION * total)).any())

    def blend(self, tile_logits: Iterable[tuple[Tile, Array]], fill_value: np.float32) -> Array:
        """Return the padded, weighted mean of float32 (outputs, *patch) logits; `fill_value` elsewhere."""
        sums, has_logits = None, np.zeros([len(spans) for spans in self._spans], np.float32)
        # Each tile is accumulated while the next is computed.
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(lambda: None)
            for tile, logits in tile_logits:
                sums = np.zeros((len(logits), *self.shape), np.float32) if sums is None else sums
                pending.result()
                pending = pool.submit(self._accumulate_tile, sums[:, *tile], logits)
                has_logits[*map(list.index, self._spans, tile)] = 1
            pending.result()
        assert sums is not None
        # The weights are separable, so their sum over the given tiles is a product for each axis.
        slice_weights, row_weights, column_weights = self._axis_weights
        for totals, tile_weights in zip(
            sums.swapaxes(0, 1), np.tensordot(slice_weights, has_logits, (0, 0)), strict=True
        ):
            weights = row_weights.T @ tile_weights @ column_weights
            if not weights.all():
                totals[:, weights == 0], weights[weights == 0] = fill_value, 1
            totals /= weights
        return sums

    def _accumulate_tile(self, sums: Array, logits: Array) -> None:
        for totals, output in zip(sums, logits, strict=True):
            for total, plane, weight in zip(totals, output, self.weight, strict=True):
                cv2.accumulateProduct(plane, weight, total)


def _compute_spans(size: int, width: int) -> list[slice]:
    steps = math.ceil((size - width) / max(1, MAX_STEP_FRACTION * width))
    starts = [round((size - width) / max(1, steps) * index) for index in range(steps + 1)]
    return [slice(start, start + width) for start in starts]


def _compute_outer_product(vectors: Sequence[Array]) -> Array:
    return reduce(np.multiply.outer, [vector.astype(np.float32) for vector in vectors])
