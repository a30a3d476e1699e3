"""One predictor for each kind of preprocessing that a model card's stage can declare."""

from importlib import import_module
from typing import Any

from lobule.inference.predictors.base import Predictor
from lobule.models.store import ModelDirectory

# Module and class by the card's `view`. Imported on demand, so that ultrasound does not load SimpleITK.
PREDICTOR_CLASSES = {
    "scan_area": ("resize", "ResizePredictor"),
    "box": ("resize", "ResizePredictor"),
    "volume": ("volume", "VolumePredictor"),
    "slices": ("volume", "VolumePredictor"),
    "plane": ("slices", "SlicePredictor"),
    "tiles": ("nnunet", "NnunetPredictor"),
}


def create_predictors(directory: ModelDirectory, threads: int, device: str) -> dict[str, Predictor[Any]]:
    """Create a predictor for each stage of a model, by the stage's name. Graphs load on first use."""
    predictors: dict[str, Predictor[Any]] = {}
    for stage in directory.card.stages:
        module_name, class_name = PREDICTOR_CLASSES[stage.preprocessing.view]
        predictor_class = getattr(import_module(f"{__name__}.{module_name}"), class_name)
        predictor = predictor_class(directory, stage, threads, device)
        for earlier in predictors.values():
            predictor.share_sessions(earlier)
        predictors[stage.name] = predictor
    return predictors
