"""The confidence threshold of an exported ultrasound model, and its scores, from validation patients."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from lobule.core.parallel import map_ordered
from lobule.datasets.manifest import ManifestRow
from lobule.metrics.overlap import compute_overlap
from lobule.models.card import Card
from lobule.tasks.model import Model
from lobule.training.strategies.ultrasound.recipe import UltrasoundDecision

MIN_NORMAL_COUNT = 20  # A threshold fitted to fewer normal images is mostly noise.
MIN_THRESHOLD = 0.3


def calibrate_threshold(
    card: Card,
    decision: UltrasoundDecision,
    validation_rows: Sequence[ManifestRow],
    save_card: Callable[[Card], Path],
) -> Card:
    """Return `card` with its `min_confidence` and its validation scores.

    Args:
        card: The exported card. Its threshold is retained if none is given and none can be fitted.
        decision: A fixed threshold, or the false alarm rate to fit one to.
        validation_rows: The rows to fit and score on.
        save_card: Writes a card beside the graphs, and returns the model directory.
    """

    def load_with_threshold(threshold: float) -> Model:
        return Model(save_card(card.model_copy(update={"min_confidence": threshold})), threads=1)

    threshold = decision.min_confidence
    if threshold is None:
        threshold = _fit_threshold(load_with_threshold(MIN_THRESHOLD), validation_rows, decision.false_alarms)
    if threshold is None:
        threshold = card.min_confidence
    scores = dict(card.scores)
    if validation_rows:
        scores["validation"] = _compute_scores(load_with_threshold(threshold), validation_rows)
    return card.model_copy(update={"min_confidence": threshold, "scores": scores})


def _fit_threshold(model: Model, rows: Sequence[ManifestRow], false_alarm_rate: float) -> float | None:
    """Return the lowest threshold at which at most `false_alarm_rate` of normal images have a finding."""

    def compute_normal_confidence(row: ManifestRow) -> float | None:
        study = row.read()
        if row.read_mask(study.grid).any():
            return None
        return max(model.predict(study).confidences.values(), default=0.0)

    confidences = [value for value in map_ordered(compute_normal_confidence, rows) if value is not None]
    if len(confidences) < MIN_NORMAL_COUNT:
        return None
    quantile = float(np.quantile(confidences, 1 - false_alarm_rate, method="inverted_cdf"))
    return min(1.0, max(MIN_THRESHOLD, round(quantile + 0.001, 3)))


def _compute_scores(model: Model, rows: Sequence[ManifestRow]) -> dict[str, float | None]:
    def score_row(row: ManifestRow) -> dict[str, float]:
        study = row.read()
        reference = row.read_mask(study.grid)
        predicted = model.predict(study).mask.array > 0
        if not reference.any():
            return {"false_alarms": float(predicted.any())}
        prompted = model.predict(study, boxes=row.create_box_prompts(study.grid, seed=0)).mask.array > 0
        return {
            "dice": compute_overlap(predicted, reference).dice,
            "prompted_dice": compute_overlap(prompted, reference).dice,
        }

    cases = list(map_ordered(score_row, rows))
    columns = {
        name: [case[name] for case in cases if name in case]
        for name in ("dice", "false_alarms", "prompted_dice")
    }
    means = {name: round(float(np.mean(values)), 4) if values else None for name, values in columns.items()}
    return {
        "images_with_lesion": len(columns["dice"]),
        "normal_images": len(columns["false_alarms"]),
        **means,
    }
