"""Reference masks, dense or sparse, and the slices that figures show of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.datasets.sparse_masks import SparseMask, read_sparse_mask
from lobule.processing.preprocess.volume import compute_slice_grid, to_slice_stack
from lobule.tasks.cases import Case


class ExampleSlice(NamedTuple):
    """One 2D image with its boolean masks. `aspect` is a pixel's height divided by its width."""

    pixels: Array
    reference: Array
    predictions: list[Array]
    aspect: float


def read_sparse_reference(case: Case, column: str) -> SparseMask | None:
    """Return the labeled slices if the lesion reference in `column` is sparse, and otherwise None."""
    if case.grid.ndim == 2 or column != "mask" or column not in case.row.paths or case.row.segments:
        return None
    return read_sparse_mask(case.row.paths[column], case.grid)


def select_example_slice(case: Case, column: str, predictions: Sequence[Array]) -> ExampleSlice:
    """Select the slice in which the reference is largest or, if it is empty, the predictions are."""
    pixels = case.load_display_image()
    if case.grid.ndim == 2:
        row_spacing, column_spacing = case.grid.spacing
        return ExampleSlice(pixels, case.read_mask(column), list(predictions), row_spacing / column_spacing)
    if (sparse := read_sparse_reference(case, column)) is not None:
        masks = [sparse.sample_slices(LabelMap(mask, case.grid)) for mask in predictions]
        stacks = [sparse.sample_slices(Image(pixels, case.grid)), sparse.tumor, *masks]
        row_spacing, column_spacing = np.delete(sparse.slab_grid.spacing, sparse.axis)
        row_step = 1
    else:
        grid = compute_slice_grid(case.grid)
        stacks = [
            to_slice_stack(array, case.grid) for array in (pixels, case.read_mask(column), *predictions)
        ]
        _, row_spacing, column_spacing = grid.spacing
        # Rows that run towards the head are drawn upwards.
        row_step = -1 if np.abs(grid.affine[:3, 1]).argmax() == 2 else 1
    guide = stacks[1] if stacks[1].any() else np.any(stacks[1:], axis=0)
    index = guide.sum(axis=(1, 2)).argmax()
    image, reference, *predicted = (np.ascontiguousarray(stack[index, ::row_step]) for stack in stacks)
    return ExampleSlice(image, reference, predicted, row_spacing / column_spacing)
