"""A model's training data and validation scores, for the footer of a report."""

from typing import Any

from lobule.core.provenance import ModelIdentity

SCORE_LABELS = {
    "dice": "Dice",
    "fgt_dice": "Dice of fibroglandular tissue",
    "prompted_dice": "Dice within a given box",
    "false_alarms": "fraction of normal images with a false finding",
    "auc": "AUC",
}


def describe_model(model: ModelIdentity) -> dict[str, Any]:
    """Return the description, training data, summary and scores of an entry of `provenance["models"]`."""
    card = model["card"]
    # A model that was not evaluated after training has only the scores of its last validation step.
    scores = card["scores"].get("validation") or card["scores"].get("last_check", {})
    return {
        "description": card["description"],
        "data": card["training"]["data"],
        "summary": card["training"]["summary"],
        "scores": {label: scores[key] for key, label in SCORE_LABELS.items() if scores.get(key) is not None},
    }
