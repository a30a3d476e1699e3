"""Outputs that are probabilities: one for each slice, or one for each lesion."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.grid import Array
from lobule.datasets.manifest import ManifestRow
from lobule.evaluation.outputs.base import Curve, OutputHandler
from lobule.evaluation.scores import CaseScores, Observation, Samples
from lobule.metrics.classification import compute_calibration_curve, compute_roc_curve, estimate_roc_metrics
from lobule.metrics.statistics import Estimate
from lobule.tasks.cases import Case
from lobule.tasks.outputs import Prediction

DECISION_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class ClassScores:
    """One case's probabilities with their boolean labels, and its cells of cases.csv."""

    probabilities: Array
    labels: Array
    has_lesion: bool
    cells: dict[str, object]
    is_empty: bool = False  # No lesion was found to classify.

    def to_record(self) -> dict[str, object]:
        return self.cells


class ClassHandler(OutputHandler[ClassScores]):
    """The JSON files, metrics and curves that both kinds of classifier share."""

    def get_extension(self, row: ManifestRow) -> str:
        return ".json"

    def list_readable_extensions(self) -> Collection[str]:
        return [".json"]

    def encode_prediction(self, prediction: Prediction, row: ManifestRow) -> bytes:
        probabilities = np.asarray(prediction.probabilities[self.output.name], np.float64)
        return json.dumps(
            {"probabilities": probabilities.round(4).tolist()} | self.get_position_fields(prediction)
        ).encode()

    def get_position_fields(self, prediction: Prediction) -> dict[str, object]:
        """Return the JSON fields that say which slice or lesion each probability belongs to."""
        return {}

    def read_prediction(self, path: Path, case: Case) -> Prediction:
        with wrap_read_errors(path, "JSON with a list of 'probabilities'"):
            probabilities = np.array(json.loads(path.read_bytes())["probabilities"], np.float64)
        if probabilities.ndim != 1 or not ((probabilities >= 0) & (probabilities <= 1)).all():
            raise InputError("expected 'probabilities' to be a list of numbers from 0 to 1", path)
        return Prediction(probabilities={self.output.name: probabilities})

    def list_tested_metrics(self) -> Sequence[str]:
        return ["accuracy"]

    def collect_samples(self, cases: Sequence[CaseScores], prompted: bool) -> Samples:
        samples: Samples = {"accuracy": [], "sensitivity": [], "specificity": [], "brier": []}
        for row, scores in self.select_scores(cases):
            is_correct = (scores.probabilities > DECISION_THRESHOLD) == scores.labels
            values_by_metric = {
                "accuracy": is_correct,
                "sensitivity": is_correct[scores.labels],
                "specificity": is_correct[~scores.labels],
                "brier": (scores.probabilities - scores.labels) ** 2,
            }
            for metric, values in values_by_metric.items():
                if len(values):
                    samples[metric].append(Observation(row, float(values.sum()), len(values)))
        return samples

    def estimate_pooled_metrics(self, cases: Sequence[CaseScores]) -> dict[str, Estimate]:
        probabilities, labels, patients = self._pool_scores(cases)
        return estimate_roc_metrics(probabilities, labels, patients) if _has_both_classes(labels) else {}

    def compute_curves(self, cases: Sequence[CaseScores]) -> list[Curve]:
        probabilities, labels, _ = self._pool_scores(cases)
        if not _has_both_classes(labels):
            return []
        false_rates, true_rates = compute_roc_curve(probabilities, labels)
        thresholds = np.unique([*probabilities, np.inf])[::-1]
        roc = {"false_positive_rate": false_rates, "sensitivity": true_rates, "threshold": thresholds}
        means, fractions, sizes = compute_calibration_curve(probabilities, labels)
        calibration = {"mean_probability": means, "positive_fraction": fractions, "count": sizes}
        return [
            Curve(f"{self.prefix}roc", "ROC curve.", roc),
            Curve(f"{self.prefix}calibration", "Calibration, in ten bins of probability.", calibration),
        ]

    def _pool_scores(self, cases: Sequence[CaseScores]) -> tuple[Array, Array, list[str]]:
        scored = self.select_scores(cases)
        probabilities = np.array(
            [value for _, scores in scored for value in scores.probabilities], np.float64
        )
        labels = np.array([label for _, scores in scored for label in scores.labels], bool)
        return probabilities, labels, [row.patient for row, scores in scored for _ in scores.labels]


class SliceClassHandler(ClassHandler):
    """Scores each slice against whether it intersects the reference."""

    def has_reference(self, row: ManifestRow) -> bool:
        return True  # `Case.read_slice_labels` reports a missing one.

    def get_position_fields(self, prediction: Prediction) -> dict[str, object]:
        grid = prediction.slice_grid
        if grid is None or grid.shape[0] == 1:
            return {}
        slice_count, row_count, column_count = grid.shape
        centers = np.array([[(column_count - 1) / 2, (row_count - 1) / 2, z] for z in range(slice_count)])
        return {"slice_centres_mm": grid.to_patient(centers).round(2).tolist()}

    def score_case(self, case: Case, prediction: Prediction) -> ClassScores:
        probabilities = prediction.probabilities[self.output.name]
        labels = case.read_slice_labels(self.output.manifest_column)
        if len(probabilities) != len(labels):
            raise InputError(
                f"there are {len(probabilities)} probabilities, expected {len(labels)}: one for each slice",
                f"case {case.row.case}",
            )
        cells = {
            "slices": len(labels),
            "slices_with_tumour": int(labels.sum()),
            "slices_right": int(((probabilities > DECISION_THRESHOLD) == labels).sum()),
            "highest_probability": float(probabilities.max()),
        }
        prefixed: dict[str, object] = {self.prefix + name: value for name, value in cells.items()}
        return ClassScores(probabilities, labels, bool(labels.any()), prefixed)


class LesionClassHandler(ClassHandler):
    """Scores each case's highest lesion probability against its class. A case without findings scores 0."""

    def has_reference(self, row: ManifestRow) -> bool:
        return self.output.read_class(row) is not None

    def select_rows(self, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        selected = [row for row in rows if self.has_reference(row)]
        if self.output.is_required and not selected:
            class_names = " or ".join(map(repr, self.output.class_names))
            raise InputError(f"no case has {class_names} in the column '{self.output.manifest_column}'")
        return selected

    def score_case(self, case: Case, prediction: Prediction) -> ClassScores | None:
        label = self.output.read_class(case.row)
        if label is None:
            return None
        probabilities = prediction.probabilities[self.output.name]
        highest = float(np.max(probabilities, initial=0))
        cells: dict[str, object] = {
            f"{self.prefix}probability": highest,
            f"{self.prefix}is_positive": int(label),
            f"{self.prefix}findings": len(probabilities),
        }
        return ClassScores(np.array([highest]), np.array([label]), True, cells, not len(probabilities))

    def collect_samples(self, cases: Sequence[CaseScores], prompted: bool) -> Samples:
        empty = [Observation(row, scores.is_empty) for row, scores in self.select_scores(cases)]
        return super().collect_samples(cases, prompted) | {"empty_predictions": empty}

    def list_tested_metrics(self) -> Sequence[str]:
        return ["accuracy", "brier"]


def _has_both_classes(labels: Array) -> bool:
    return bool(labels.any() and not labels.all())
