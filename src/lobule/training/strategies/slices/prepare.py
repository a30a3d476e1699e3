"""From a manifest's rows to the slice stacks that one stage trains on."""

import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.core.image import Image, LabelMap
from lobule.datasets.manifest import CHANNELS, ManifestRow, require_labels
from lobule.datasets.samples import (
    get_channel_volume,
    has_weak_label,
    is_crop,
    is_mri_row,
    is_tumor_present,
    read_channels,
    read_labeled_scan_area,
    read_study,
    read_target,
)
from lobule.io.tables.cells import parse_number_cell
from lobule.processing.preprocess.slices import (
    Channels,
    as_volume,
    get_reference_channel,
    is_single_tile,
    prepare_slice_stacks,
)
from lobule.processing.prompts import find_reference_lesions, simulate_box_prompt
from lobule.processing.resampling import resample_image
from lobule.tasks.breast_density import find_breast_roi
from lobule.training.cache import Sample
from lobule.training.strategies.slices.recipe import MethodRecipe, StageName
from lobule.training.strategy import require_rows

TARGET_COLUMNS = {"breast": "breast_mask", "fgt": "fgt_mask", "lesion": "mask", "classify": "mask"}
MIN_POSITIVE_FRACTION = 0.01  # A slice is positive if the mask fills more than this of some pixel.


def validate_method_rows(recipe: MethodRecipe, rows: Sequence[ManifestRow]) -> None:
    """Raise InputError if some stage of `recipe` could not use `rows`."""
    is_ultrasound = recipe.all_channels == {"image"}
    if is_ultrasound:
        require_rows(rows, lambda row: not is_mri_row(row), "are MRI, but this recipe takes ultrasound")
    else:
        require_rows(rows, is_mri_row, 'are not MRI; for ultrasound, set each stage\'s inputs to ["image"]')
    for name, stage in recipe.stages.items():
        for channel in sorted(map(str, stage.inputs)):
            _require_column(_select_stage_rows(recipe, name, rows), {channel, "image"}, f"lack '{channel}'")
    if "fgt" in recipe.stages:
        require_rows(rows, lambda row: not is_crop(row), "are 2D, but density takes volumes")
    if recipe.all_channels & {"early", "late"}:
        _require_column(
            [row for row in rows if not is_crop(row)],
            {"pre", "image"},
            "lack 'pre', which is needed to order the phases and to find the breasts",
        )
    for row in rows:
        read_sampling_weight(row)
        if not is_ultrasound and set(row.paths) & set(CHANNELS) == {"image"}:
            study = read_study(row)
            for channel in recipe.all_channels:
                get_channel_volume(study, channel)
    for name in (name for name in recipe.network_names if name in ("breast", "fgt")):
        advice = "; the override stages.breast=none omits that stage" if "lesion" in recipe.stages else ""
        column = TARGET_COLUMNS[name]
        _require_column(_select_stage_rows(recipe, name, rows), {column}, f"have no '{column}'{advice}")

    def needs_mask(row: ManifestRow) -> bool:
        # A classifier alone can use the `label` column of a 2D image.
        has_usable_label = (
            "lesion" not in recipe.stages and is_tumor_present(row) and (is_ultrasound or is_crop(row))
        )
        return not has_weak_label(row) and not has_usable_label

    if "lesion" in recipe.stages or "classify" in recipe.stages:
        require_labels([row for row in _select_stage_rows(recipe, "lesion", rows) if needs_mask(row)])


def read_sampling_weight(row: ManifestRow) -> float:
    """Return the relative frequency with which the row's slices are sampled; 1 if the cell is empty.

    Raises:
        InputError: `sampling_weight` is not a positive number.
    """
    weight = parse_number_cell(row.columns, "sampling_weight")
    if weight is not None and weight <= 0:
        raise InputError(f"sampling_weight is {weight:g}, expected a number above 0", f"case {row.case}")
    return weight or 1


def is_stage_row(recipe: MethodRecipe, name: StageName, row: ManifestRow) -> bool:
    """Return whether `row` trains the stage `name`.

    With the stages `breast` and `lesion`, a volume that has `breast_mask` and no post-contrast phase trains
    only `breast`. If `lesion` is tiled, a 2D slice without `breast_mask` trains all stages except `breast`.
    """
    if not {"breast", "lesion"} <= set(recipe.stages):
        return True
    if name == "breast":
        return "breast_mask" in row.paths or not is_crop(row) or recipe.stages["lesion"].view.tile is None
    return not set(row.paths) <= {"pre", "breast_mask", "fgt_mask"} or "breast_mask" not in row.paths


def prepare_stacks(
    recipe: MethodRecipe,
    name: StageName,
    row: ManifestRow,
    predict_breast: Callable[[Channels], LabelMap] | None,
) -> Iterator[Sample]:
    """Yield a row's stacks: one for each window or box.

    Args:
        recipe: The method.
        name: The stage.
        row: The manifest row.
        predict_breast: Runs the recipe's trained breast stage. Without it, the bundled model is used.

    Yields:
        Float16 arrays of shape (slices, rows, columns): each input, the target and the loss weight. The
        metadata `slices` lists the index of each slice with any weight, and 1 if it is positive, else 0;
        `sampling_weight` is the row's.
    """
    if not is_stage_row(recipe, name, row):
        return
    stage, breast = recipe.stages[name], None
    boxes: Sequence[Box | None] = [None]
    if stage.inputs == ["image"]:
        gray, lesion_mask, _ = read_labeled_scan_area(row)
        channels, mask = {"image": as_volume(gray)}, as_volume(lesion_mask)
        if stage.view.window == "box":
            rng = np.random.default_rng([recipe.seed, zlib.crc32(row.case.encode())])
            lesions = find_reference_lesions(lesion_mask) * recipe.data.boxes
            prompts = [simulate_box_prompt(lesion, Box.from_shape(gray.shape), rng) for lesion in lesions]
            boxes = [box for box in prompts if box.area]
    else:
        breast_inputs = recipe.stages["breast"].inputs if predict_breast else []
        channels = read_channels(row, [*stage.inputs, *breast_inputs])
        mask = read_target(row, TARGET_COLUMNS[name], channels[get_reference_channel(stage.inputs)].grid)
        if stage.view.uses_breast and not is_single_tile(stage.view, mask.grid):
            breast = predict_breast(channels) if predict_breast else find_breast_roi(row)
    stage_channels: Channels = {channel: channels[channel] for channel in stage.inputs}
    is_labeled_positive = "mask" not in row.paths and is_tumor_present(row)
    for box in boxes:
        for stack in prepare_slice_stacks(stage.view, stage_channels, breast, box, name == "classify"):
            target = resample_image(Image(mask.array > 0, mask.grid), stack.grid).array
            is_positive = (target.max(axis=(1, 2)) > MIN_POSITIVE_FRACTION) | is_labeled_positive
            indices = np.flatnonzero(stack.allowed.any(axis=(1, 2))).tolist()
            arrays = {f"input{index}": array for index, array in enumerate(stack.inputs)}
            arrays |= {"target": target, "weight": stack.allowed}
            yield Sample(
                {key: array.astype(np.float16) for key, array in arrays.items()},
                {
                    "slices": [[index, int(is_positive[index])] for index in indices],
                    "sampling_weight": read_sampling_weight(row),
                },
            )


def _select_stage_rows(
    recipe: MethodRecipe, name: StageName, rows: Sequence[ManifestRow]
) -> Sequence[ManifestRow]:
    """Return the stage's rows or, if it has none, all rows, so that validation reports what they lack."""
    return [row for row in rows if is_stage_row(recipe, name, row)] or rows


def _require_column(rows: Sequence[ManifestRow], alternatives: set[str], problem: str) -> None:
    require_rows(rows, lambda row: not alternatives.isdisjoint(row.paths), problem)
