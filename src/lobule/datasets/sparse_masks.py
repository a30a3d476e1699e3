"""Reference volumes in which only some slices are labeled."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.core.limits import find_volume_problem
from lobule.io.masks.binarize import SPARSE_TUMOR, find_sparse_axis
from lobule.io.sources import Source
from lobule.processing.resampling import is_overlapping, resample_image


@dataclass(frozen=True, eq=False)
class SparseMask:
    """The labeled slices of a reference, on the reference's own voxels.

    Attributes:
        tumor: Boolean, of shape (labeled slices, rows, columns).
        slab_grid: The part of the reference's grid from its first labeled slice to its last.
        axis: The array axis across which the slices lie.
        indices: The labeled slices' indices in `slab_grid`.
    """

    tumor: Array
    slab_grid: Grid
    axis: int
    indices: Array

    def sample_slices(self, image: Image) -> Array:
        """Resample `image` to the labeled slices, in the shape of `tumor`."""
        return np.moveaxis(resample_image(image, self.slab_grid).array, self.axis, 0)[self.indices]


def read_sparse_mask(path: Path, image_grid: Grid) -> SparseMask | None:
    """Read a volume with 0 on unlabeled slices, and 1 for background and 2 for tumor on the others.

    No lesion mask covers whole slices from edge to edge, so such a file cannot be an ordinary mask.

    Returns:
        The labeled slices, or None if `path` is any other mask.

    Raises:
        InputError: If the file is unreadable, or its labeled slices lie outside `image_grid`.
    """
    from lobule.io.volumes import read_layout, read_volume

    source = Source(path)
    with wrap_read_errors(path, "a mask"):
        if source.detect_format() not in ("nifti", "itk"):
            return None
        layout = read_layout(source)
        if layout.problem or find_volume_problem(layout.grid.shape, layout.grid.spacing):
            return None  # The mask reader reports these.
        values = read_volume(source)[0]
    if values.size != np.prod(layout.grid.shape):
        return None
    values = values.reshape(layout.grid.shape)
    axis = find_sparse_axis(values)
    if axis is None:
        return None
    slices = np.moveaxis(values, axis, 0)
    indices = np.flatnonzero(slices[:, 0, 0])
    window = [slice(None)] * 3
    window[axis] = slice(int(indices[0]), int(indices[-1]) + 1)
    slab_grid = layout.grid.crop(tuple(window))
    if not is_overlapping(image_grid, slab_grid):
        raise InputError("the labeled slices lie outside the image; they may belong to another study", path)
    return SparseMask(slices[indices] == SPARSE_TUMOR, slab_grid, axis, indices - indices[0])
