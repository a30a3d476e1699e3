"""The entry point of `lobule explain`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lobule.core.box import Box
from lobule.core.errors import InputError, format_suggestion
from lobule.core.image import LabelMap
from lobule.datasets.manifest import ManifestRow, read_manifest
from lobule.datasets.samples import read_channels, read_labeled_scan_area, read_target
from lobule.datasets.splits import select_scoring_rows
from lobule.evaluation.explanation.charts import (
    PREDICTION_COLOR,
    create_activation_charts,
    create_classifier_charts,
    create_equalization_chart,
    create_mask_chart,
)
from lobule.evaluation.explanation.surfaces import plot_surfaces
from lobule.evaluation.figures import REFERENCE_COLOR, Chart, save_charts
from lobule.inference.predictors.base import StageInput
from lobule.inference.predictors.slices import SlicePredictor
from lobule.io.output_directory import check_overwrite, stage_output
from lobule.models.store import WEIGHTS_FILE
from lobule.processing.preprocess.slices import as_volume, get_reference_channel
from lobule.processing.prompts import find_reference_lesions, simulate_box_prompt
from lobule.processing.resampling import resample_image
from lobule.report.html import render_template
from lobule.tasks.breast_density import find_breast_roi
from lobule.tasks.model import Model, ModelLike, load_model
from lobule.tasks.outputs import Point
from lobule.training.strategies.slices.prepare import TARGET_COLUMNS
from lobule.training.strategies.slices.probe import record_activations

RECORD_FILE = "explanation.json"
PAGE_FILE = "explanation.html"
DEFAULT_POINTS = [(0.2, 0.2), (0.8, 0.8)]  # Attention is drawn from these and from the mask's centroid.


def explain(
    model: ModelLike,
    dataset: str | Path,
    output: str | Path,
    *,
    case: str | None = None,
    points: Sequence[Point] = (),
    overwrite: bool = False,
) -> Path:
    """Draw the inputs, intermediate tensors and outputs of a published method's networks for one case.

    Args:
        model: A model that was trained from a method's recipe. For an ensemble, give one fold.
        dataset: A manifest, its directory, or a public data set's directory.
        output: The output directory.
        case: The case to draw. Default: the first scored case with a lesion.
        points: The query positions of attention maps, as (x, y) fractions of the network's input.
        overwrite: Replace the figures of a different model or case in `output`.

    Returns:
        The path of the HTML page.

    Raises:
        InputError: If the model is of another kind, or `case` or `points` is invalid.
        OutputError: If `output` holds other figures and `overwrite` is false.
    """
    loaded = load_model(model)
    output_directory = Path(output)
    views = {stage.preprocessing.view for stage in loaded.card.stages}
    if views != {"plane"} or WEIGHTS_FILE not in loaded.card.checksums:
        raise InputError(
            "explain takes one model of a published method; of an ensemble, give a fold",
            loaded.directory.path,
        )
    for point in points:
        if len(point) != 2 or not 0 <= min(point) <= max(point) <= 1:
            raise InputError(f"a point is {tuple(point)}, expected X,Y with both from 0 to 1")
    row = _select_row(read_manifest(dataset), case)
    record = {"model": loaded.directory.get_identity(), "case": row.case}
    if not overwrite:
        check_overwrite(output_directory, RECORD_FILE, record, [PAGE_FILE])
    charts = list(_create_charts(loaded, row, points))
    with stage_output(output_directory, last=RECORD_FILE) as staging_directory:
        page = render_template(
            "figures.html",
            title=f"{loaded.card.name} on {row.case}",
            table=None,
            notes=["The reference is green and the prediction orange. Slices lie as in the network's input."],
            figures=save_charts(charts, staging_directory),
        )
        (staging_directory / PAGE_FILE).write_bytes(page.encode(errors="replace"))
        (staging_directory / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
    return output_directory / PAGE_FILE


def _select_row(manifest: list[ManifestRow], case_name: str | None) -> ManifestRow:
    if case_name is None:
        rows = select_scoring_rows(manifest, None)
        return next((row for row in rows if not row.normal), rows[0])
    rows_by_name = {row.case: row for row in manifest}
    if case_name not in rows_by_name:
        suggestion = format_suggestion(case_name, rows_by_name)[:200]
        raise InputError(f"the manifest has no case '{case_name}'; {suggestion}")
    return rows_by_name[case_name]


def _create_charts(model: Model, row: ManifestRow, points: Sequence[Point]) -> Iterator[Chart]:
    box, breast, ultrasound_mask = None, None, None
    if model.modality == "ultrasound":
        gray, ultrasound_mask, _ = read_labeled_scan_area(row)
        channels = {"image": as_volume(gray)}
        if model.needs_box:
            if not ultrasound_mask.any():
                raise InputError(
                    "this model takes a box around the reference mask; choose a case that has one"
                )
            box = simulate_box_prompt(find_reference_lesions(ultrasound_mask)[0], Box.from_shape(gray.shape))
    else:
        channels = read_channels(row, model.inputs)
        breast = find_breast_roi(row, model) if model.needs_breast else None
    stage_input = StageInput(channels, breast, box, model.predict_logits(channels, breast, box))
    columns = TARGET_COLUMNS | {output.name: output.manifest_column for output in model.task.outputs}
    for stage in model.card.stages:
        grid = channels[get_reference_channel(stage.inputs)].grid
        if ultrasound_mask is None:
            reference = read_target(row, columns[stage.name], grid)
        else:
            reference = LabelMap(ultrasound_mask[None], grid)
        for name, caption, figure in _create_stage_charts(model, stage.name, stage_input, reference, points):
            yield Chart(f"{stage.name}-{name}", f"Stage '{stage.name}': {caption}.", figure)


def _create_stage_charts(
    model: Model, stage_name: str, stage_input: StageInput, reference: LabelMap, points: Sequence[Point]
) -> Iterator[Chart]:
    predictor = model.get_predictor(stage_name, SlicePredictor)
    input_names = predictor.stage.inputs
    logits = stage_input.upstream_logits[stage_name]
    prediction = LabelMap(logits.array > 0, logits.grid)
    # Show the slice in which the reference is largest or, if it is empty, the prediction is.
    guide = reference if reference.array.any() else prediction
    guide_stack, stack = max(
        ((resample_image(guide, stack.grid).array, stack) for stack in predictor.prepare_stacks(stage_input)),
        key=lambda pair: pair[0].sum(axis=(1, 2)).max(),
    )
    areas = guide_stack.sum(axis=(1, 2))
    index = int(areas.argmax()) if areas.any() else len(areas) // 2
    inputs = [channel[index] for channel in stack.inputs]

    if predictor.preprocessing.intensity == "equalised":
        image = stage_input.channels[get_reference_channel(input_names)].array
        yield create_equalization_chart(
            image[len(image) // 2], stage_input.box, inputs[0], predictor.preprocessing
        )
    if predictor.is_classifier:
        yield from create_classifier_charts(input_names, stack, index, reference, logits)
    else:
        yield create_mask_chart(input_names, stack, index, reference, logits)
        if reference.grid.shape[0] > 1 and guide.array.any():
            masks = {"reference": (reference, REFERENCE_COLOR), "prediction": (prediction, PREDICTION_COLOR)}
            yield Chart("surfaces", "surfaces", plot_surfaces(masks))
    centroid = [0.5, 0.5]
    if areas.any():
        centroid = ((np.argwhere(guide_stack[index]).mean(axis=0) + 0.5) / guide_stack.shape[1:])[
            ::-1
        ].tolist()
    activations = record_activations(model.directory, stage_name, inputs)
    yield from create_activation_charts(activations, inputs[0], points or [centroid, *DEFAULT_POINTS])
