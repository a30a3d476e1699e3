"""Sources of predictions: a model, one model for each fold, a baseline, or another tool's files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from lobule.core.errors import InputError, wrap_read_errors
from lobule.datasets.manifest import ManifestRow
from lobule.evaluation.outputs import create_handlers
from lobule.evaluation.outputs.base import OutputHandler
from lobule.evaluation.prompts import Prompting
from lobule.models.card import CLASSIFIER_STAGE
from lobule.tasks.base import Task
from lobule.tasks.cases import Case
from lobule.tasks.model import Model, ModelLike, load_case_model
from lobule.tasks.outputs import Prediction
from lobule.tasks.registry import infer_task


@dataclass(frozen=True)
class PredictionSource:
    """Predictions for the rows of a manifest.

    Attributes:
        task: The task that the predictions belong to.
        rows: The rows to score.
        predict: Returns the prediction for an opened row.
        prompted: Whether the predictions were made from prompts.
        input_names: The channels that the model takes.
        predict_unfiltered: For a model that classifies slices first: the prediction without that stage.
        workers: The number of cases to run at once. Default: one for each core.
    """

    task: Task
    rows: Sequence[ManifestRow]
    predict: Callable[[Case], Prediction]
    prompted: bool = False
    input_names: Sequence[str] = ()
    predict_unfiltered: Callable[[Case], Prediction] | None = None
    workers: int | None = None

    @classmethod
    def from_models(
        cls,
        models: Mapping[str, ModelLike],
        rows: Sequence[ManifestRow],
        prompting: Prompting | None = None,
        seed: int = 0,
    ) -> Self:
        """Predict each row with its model.

        Args:
            models: A model for each case name. All have the same task and stages.
            rows: The rows to score.
            prompting: Default: boxes seeded by `seed` if the model needs them, and otherwise no prompts.
            seed: See `prompting`.

        Raises:
            InputError: If a row lacks its reference, or the model does not take the prompts.
        """

        @lru_cache(2)
        def load_model(model: ModelLike) -> Model:
            loaded = load_case_model(model)
            for predictor in loaded.predictors.values():
                predictor.load_sessions()
            return loaded

        first = load_model(models[rows[0].case])
        prompts = prompting or Prompting("box" if first.needs_box else None, seed)
        prompts.validate_model(first)

        def predict(case: Case) -> Prediction:
            return run_model(load_model(models[case.row.case]), case, prompts)

        def predict_unfiltered(case: Case) -> Prediction:
            return run_model(load_model(models[case.row.case]).without_stage(CLASSIFIER_STAGE), case, prompts)

        # Rows of one model are adjacent, so that each model is loaded once.
        rows = sorted(select_scored_rows(first.task, rows), key=lambda row: str(models[row.case]))
        is_filtered = first.card.stages[0].name == CLASSIFIER_STAGE and first.task.outputs[0].kind == "mask"
        return cls(
            first.task,
            rows,
            predict,
            prompted=prompts.kind is not None,
            input_names=first.inputs,
            predict_unfiltered=predict_unfiltered if is_filtered else None,
            workers=1 if first.is_exclusive else None,
        )

    @classmethod
    def from_directory(
        cls, directory: Path, rows: Sequence[ManifestRow], task: Task | None = None, prompted: bool = False
    ) -> Self:
        """Read each row's prediction from files that are named as `lobule predict` names them.

        Raises:
            InputError: If a row lacks its reference, or has no prediction file or several.
        """
        if not directory.is_dir():
            raise InputError("no such directory of predictions", directory)
        files = {path.name.casefold(): path for path in directory.iterdir()}
        task = task or infer_task(rows[0], files)
        rows = select_scored_rows(task, rows)
        paths_by_handler = {
            handler: paths
            for handler in create_handlers(task)
            if (paths := _find_prediction_files(handler, rows, files, directory))
        }

        def predict(case: Case) -> Prediction:
            return merge_predictions(
                handler.read_prediction(paths[case.row.case], case)
                for handler, paths in paths_by_handler.items()
            )

        return cls(task, rows, predict, prompted)

    def open_case(self, row: ManifestRow) -> Case:
        """Open `row` for `predict`."""
        return self.task.open_case(row, self.input_names)


def run_model(model: Model, case: Case, prompting: Prompting) -> Prediction:
    """Run `model` on an opened row."""
    options = prompting.create_options(case)
    if "image" not in case.row.paths:
        return model.task.predict_case(model, case, options)
    # The file's pixels are decoded on first use, which is within the prediction.
    with wrap_read_errors(case.row.paths["image"], f"an input of {model.card.name}"):
        return model.task.predict_case(model, case, options)


def merge_predictions(predictions: Iterable[Prediction]) -> Prediction:
    """Combine predictions of different outputs."""
    predictions = list(predictions)
    return Prediction(
        masks={name: mask for prediction in predictions for name, mask in prediction.masks.items()},
        probabilities={
            name: values for prediction in predictions for name, values in prediction.probabilities.items()
        },
    )


def select_scored_rows(task: Task, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
    """Return the rows on which any output of `task` can be scored.

    Raises:
        InputError: If a row lacks a required reference.
    """
    case_names = {row.case for handler in create_handlers(task) for row in handler.select_rows(rows)}
    return [row for row in rows if row.case in case_names]


def _find_prediction_files(
    handler: OutputHandler[Any], rows: Sequence[ManifestRow], files: Mapping[str, Path], directory: Path
) -> dict[str, Path]:
    """Return each case's file for one output. An optional output may be absent for all cases."""
    suffix = handler.output.file_suffix
    extensions = handler.list_readable_extensions()
    matches = {
        row.case: [
            files[name] for end in extensions if (name := (row.case + suffix).casefold() + end) in files
        ]
        for row in rows
    }
    if not handler.output.is_required and not any(matches.values()):
        return {}
    for row in rows:
        if len(matches[row.case]) != 1:
            cause = "several predictions" if matches[row.case] else "no prediction"
            example = row.case + suffix + handler.get_extension(row)
            raise InputError(
                f"{cause} for the case '{row.case}'; expected one file such as {example}", directory
            )
    return {case_name: paths[0] for case_name, paths in matches.items()}
