"""Baselines that a method must exceed: predictions that ignore the image, and clustering for density."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.core.parallel import map_ordered
from lobule.datasets.manifest import ManifestRow
from lobule.evaluation.outputs import create_handlers
from lobule.evaluation.prompts import Prompting
from lobule.evaluation.sources import PredictionSource, merge_predictions
from lobule.measure.clustering import cluster_fgt
from lobule.metrics.overlap import compute_overlap
from lobule.processing.resampling import resample_image
from lobule.tasks.base import Task
from lobule.tasks.cases import AnatomyCase, Case
from lobule.tasks.outputs import OutputSpec, Prediction

TEMPLATE_SIZE = 48  # Of the mean mask, along each axis.
TRAINING_CASE_COUNT = 200  # The baseline is fitted to between one and two times this many cases.
THRESHOLD_COUNT = 12

Predict = Callable[[Case], Prediction]


def fit_trivial_baseline(
    task: Task,
    training_rows: Sequence[ManifestRow],
    rows: Sequence[ManifestRow],
    input_names: Sequence[str],
    prompting: Prompting,
) -> PredictionSource:
    """Predict the training set's class frequency, or its mean mask stretched over each image or box."""
    training_rows = training_rows[:: max(1, len(training_rows) // TRAINING_CASE_COUNT)]
    fit_functions = {"mask": _fit_mask, "slice_class": _fit_slice_class, "lesion_class": _fit_lesion_class}
    predictors = []
    for handler in create_handlers(task):
        if labeled_rows := [row for row in training_rows if handler.has_reference(row)]:
            cases = map_ordered(lambda row: task.open_case(row, input_names), labeled_rows)
            predictors.append(fit_functions[handler.output.kind](handler.output, cases, prompting))

    def predict(case: Case) -> Prediction:
        return merge_predictions(predictor(case) for predictor in predictors)

    return PredictionSource(task, rows, predict, prompting.kind is not None, input_names)


def create_clustering_baseline(task: Task, rows: Sequence[ManifestRow]) -> PredictionSource:
    """Predict FGT by two-means clustering within the reference breast, which is therefore not scored.

    Raises:
        InputError: If `task` does not output a breast and its FGT.
    """
    columns = {output.name: output.manifest_column for output in task.outputs}
    if not {"breast", "fgt"} <= set(columns):
        raise InputError(f"the baseline 'clustering' is for density, but the task is {task.name}")

    def predict(case: Case) -> Prediction:
        assert isinstance(case, AnatomyCase)
        fat_suppressed = case.series.protocol.fat_suppressed
        if fat_suppressed is None:
            raise InputError("clustering needs to know whether fat is suppressed", f"case {case.row.case}")
        fgt = cluster_fgt(case.volume.load(), case.read_mask(columns["breast"]), fat_suppressed)
        return Prediction({"fgt": LabelMap(fgt, case.grid)})

    return PredictionSource(task, rows, predict)


def _fit_slice_class(output: OutputSpec, cases: Iterable[Case], prompting: Prompting) -> Predict:
    frequency = np.concatenate([case.read_slice_labels(output.manifest_column) for case in cases]).mean()

    def predict(case: Case) -> Prediction:
        slice_count = len(case.read_slice_labels(output.manifest_column))
        return Prediction(probabilities={output.name: np.full(slice_count, frequency)})

    return predict


def _fit_lesion_class(output: OutputSpec, cases: Iterable[Case], prompting: Prompting) -> Predict:
    frequency = np.mean([bool(output.read_class(case.row)) for case in cases])
    return lambda case: Prediction(probabilities={output.name: np.array([frequency])})


def _fit_mask(output: OutputSpec, cases: Iterable[Case], prompting: Prompting) -> Predict:
    def list_windows(case: Case) -> list[tuple[slice, ...]]:
        boxes = prompting.create_options(case).boxes
        if boxes is None:
            return [(slice(None),)]
        clipped = [box.intersect(Box.from_shape(case.grid.shape)) for box in boxes]
        return [box.slices for box in clipped if box.area]

    resized_masks = []
    for case in cases:
        mask = case.read_mask(output.manifest_column)
        if mask.ndim == 3:
            mask = resample_image(Image(mask, case.grid), case.grid.to_canonical()).array
        resized_masks += [
            _resize_mask(mask[window], (TEMPLATE_SIZE,) * mask.ndim) for window in list_windows(case)
        ]
    # Slices and volumes may share a manifest, so each dimensionality has its own template.
    templates = {
        ndim: _fit_template(masks)
        for ndim in (2, 3)
        if (masks := [mask for mask in resized_masks if mask.ndim == ndim and mask.any()])
    }

    def predict(case: Case) -> Prediction:
        grid = case.grid.to_canonical() if case.grid.ndim == 3 else case.grid
        mask = np.zeros(grid.shape, bool)
        for window in list_windows(case) if grid.ndim in templates else ():
            mask[window] |= _resize_mask(templates[grid.ndim], mask[window].shape)
        if grid.ndim == 3:
            mask = resample_image(Image(mask, grid), case.grid).array
        return Prediction({output.name: LabelMap(mask, case.grid)})

    return predict


def _resize_mask(mask: Array, shape: Sequence[int]) -> Array:
    """Resize by nearest-neighbor interpolation."""
    indices = [
        ((np.arange(new_size) + 0.5) * old_size / new_size).astype(int)
        for old_size, new_size in zip(mask.shape, shape, strict=True)
    ]
    return mask[np.ix_(*indices)]


def _fit_template(masks: Sequence[Array]) -> Array:
    """Threshold the mean of `masks` at the level that maximizes their Dice."""
    mean = np.mean(masks, axis=0)
    templates = [mean > level for level in np.linspace(0, mean.max(), THRESHOLD_COUNT, endpoint=False)]
    return max(templates, key=lambda template: sum(compute_overlap(template, mask).dice for mask in masks))
