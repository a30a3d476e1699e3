"""Validating the rows for an MRI recipe, and planning the spacings and patch sizes that it leaves unset."""

from collections.abc import Sequence

import numpy as np

from lobule.core.errors import InputError
from lobule.datasets.manifest import ManifestRow, require_labels
from lobule.datasets.samples import has_weak_label, is_crop, read_study
from lobule.training.strategies.mri_patches.prepare import is_pre_contrast_slice
from lobule.training.strategies.mri_patches.recipe import MriRecipe
from lobule.training.strategy import require_rows

PATCH_VOXELS = {2: 96**2, 3: 80**3}
MAX_PLANNING_CASES = 50  # enough for a median
MIN_BREAST_SPACING_MM = 2.0  # At a finer spacing, a patch would not contain a whole breast.


def plan_mri_recipe(recipe: MriRecipe, training: Sequence[ManifestRow]) -> MriRecipe:
    """Fill in each stage's missing `spacing` and `patch` from the median geometry of `training`."""
    if all(stage.spacing and stage.patch for stage in recipe.stages.values()):
        return recipe
    rows = [row for row in training if not is_crop(row)]
    if not rows:
        raise InputError("planning takes volumes; for 2D cases, give each stage its spacing and patch")
    studies = [read_study(row) for row in rows[:: max(1, len(rows) // MAX_PLANNING_CASES)]]
    grids = [study.get_anatomical_volume()[1].grid.to_canonical() for study in studies]
    median = np.median([grid.spacing for grid in grids], axis=0)
    extent = np.median([np.multiply(grid.shape, grid.spacing) for grid in grids], axis=0)
    stages = {}
    for name, stage in recipe.stages.items():
        # Kernels are cubes, which suits voxels up to twice as long as wide.
        spacing = np.minimum(median, 2 * median.min()) if stage.view == "volume" else np.sort(median)[::-1]
        spacing = np.array(
            stage.spacing or np.maximum(spacing, MIN_BREAST_SPACING_MM if name == "breast" else 0).round(2)
        )
        multiple = stage.size_multiple
        # A cube in millimetres, but no larger than the images.
        steps = spacing[-stage.dimensions :]
        side = (PATCH_VOXELS[stage.dimensions] * steps.prod()) ** (1 / stage.dimensions)
        sizes = (
            np.maximum(2, (np.minimum(side, extent[-stage.dimensions :]) / steps / multiple).round())
            * multiple
        )
        patch = stage.patch or sizes.astype(int).tolist()
        stages[name] = stage.model_copy(update={"spacing": spacing.tolist(), "patch": patch})
    return recipe.model_copy(update={"stages": stages})


def validate_mri_rows(recipe: MriRecipe, rows: Sequence[ManifestRow]) -> None:
    """Raise InputError if a row lacks an image or a label that `recipe` needs."""
    has_breast_stage = "breast" in recipe.stages
    if has_breast_stage or any(stage.view == "volume" for stage in recipe.stages.values()):
        require_rows(rows, lambda row: not is_crop(row), "are 2D, but this recipe takes volumes")
    if has_breast_stage:
        require_rows(rows, lambda row: "breast_mask" in row.paths, "have no 'breast_mask'")
        if not any("fgt_mask" in row.paths for row in rows):
            raise InputError("no case has an 'fgt_mask'; add some, or simulated ones from `lobule simulate`")
    else:
        require_rows(
            rows,
            lambda row: (
                {"pre", "early"} <= set(row.paths) or "image" in row.paths or is_pre_contrast_slice(row)
            ),
            "lack 'pre' and 'early'",
        )
        require_labels([row for row in rows if not has_weak_label(row)])
