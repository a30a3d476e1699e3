"""The model class: a model directory, its task, and one predictor for each stage."""

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from lobule.core.box import Box
from lobule.core.errors import InputError, ModelError
from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.core.parallel import get_core_count
from lobule.inference.device import get_providers
from lobule.inference.predictors import create_predictors
from lobule.inference.predictors.base import Predictor, StageInput
from lobule.models.card import BREAST_STAGE, Card
from lobule.models.store import ModelDirectory, list_bundled_models
from lobule.tasks.outputs import Modality, Point, Prediction, PredictOptions, Study
from lobule.tasks.registry import get_task

PredictorType = TypeVar("PredictorType", bound=Predictor[Any])


class Model:
    """A loaded model, from `load_model`. It may be called from several threads.

    Attributes:
        directory: The model's files and card.
        task: What the model predicts.
        threads: The number of threads that one call may use.
        device: `cpu` or `cuda`.
        inputs: The names of the channels that its stages take.
        predictors: One predictor for each stage, by stage name.
        classifier: A slice classifier whose negative slices suppress this model's findings.
    """

    def __init__(self, model: str | Path, threads: int | None = None, device: str = "cpu") -> None:
        self.directory = ModelDirectory.open(model)
        try:
            self.task = get_task(self.card.task)
        except InputError as error:
            raise ModelError(error.cause, self.directory.path) from None
        get_providers(device)  # Fail now, and not once for each case.
        self.threads = threads or get_core_count()
        self.device = device
        self.inputs = list(dict.fromkeys(name for stage in self.card.stages for name in stage.inputs))
        self.predictors = create_predictors(self.directory, self.threads, device)
        self.classifier: Model | None = None
        self.task.validate_model(self)

    def __repr__(self) -> str:
        return f"<Model {self.card.name} for {self.task.name} on {self.device}>"

    @property
    def card(self) -> Card:
        """The model card."""
        return self.directory.card

    @property
    def modality(self) -> Modality:
        """The type of study that the model takes."""
        return self.task.get_modality(self.inputs)

    @property
    def is_end_to_end(self) -> bool:
        """Whether its masks are its thresholded logits, with no task-specific postprocessing."""
        return self.card.is_end_to_end

    @property
    def is_exclusive(self) -> bool:
        """Whether cases and frames must run one at a time."""
        return self.card.is_exclusive

    @property
    def needs_box(self) -> bool:
        """Whether the model cannot run without box prompts."""
        return any(predictor.needs_box for predictor in self.predictors.values())

    @property
    def needs_breast(self) -> bool:
        """Whether `predict_logits` uses a breast mask that no stage of this model provides."""
        uses_breast = any(predictor.uses_breast for predictor in self.predictors.values())
        return uses_breast and BREAST_STAGE not in self.predictors

    def predict(
        self,
        study: Study | Array | str | Path,
        *,
        spacing_mm: float | None = None,
        boxes: Sequence[Sequence[float]] | None = None,
        points: Sequence[Point] | None = None,
        lesions: LabelMap | Array | None = None,
        frame_index: int | None = None,
    ) -> Prediction:
        """Return the model's outputs for one study, in memory.

        Args:
            study: A study, its path, or one ultrasound image as a 2D gray or RGB array.
            spacing_mm: The pixel size of an ultrasound image that carries none.
            boxes: (x0, y0, x1, y1) in pixels around each lesion to segment.
            points: A point in each lesion to segment: (x, y) in pixels, or (x, y, z) in LPS mm for MRI.
            lesions: For a lesion classifier, the lesions to classify. Value i is lesion i.
            frame_index: The frame of a cine, counting from 0.

        Returns:
            The outputs by name. `prediction.mask` is the first mask, on the study's grid.

        Raises:
            InputError: If the study has another modality, or the model does not take a given option.
        """
        from lobule.tasks.inputs import open_study, validate_lesion_mask

        opened = open_study(study, self.modality, spacing_mm)
        if boxes is not None and any(np.shape(box) != (4,) for box in boxes):
            raise InputError(f"boxes is {boxes}, expected a sequence of (x0, y0, x1, y1)")
        coordinate_count = 2 if self.modality == "ultrasound" else 3
        if points is not None and any(np.shape(point) != (coordinate_count,) for point in points):
            raise InputError(
                f"points is {points}, expected a sequence of {coordinate_count} coordinates each"
            )
        options = PredictOptions(
            boxes=None if boxes is None else [Box.from_corners(*box) for box in boxes],
            points=points,
            lesions=None if lesions is None else validate_lesion_mask(lesions, opened),
            frame_index=frame_index,
        )
        self.task.validate_inputs(self, options.prompt_kinds, lesions is not None)
        return self.task.predict(self, opened, options)

    def predict_logits(
        self,
        channels: Mapping[str, Image],
        breast: LabelMap | None = None,
        box: Box | None = None,
        stages: Collection[str] | None = None,
    ) -> dict[str, Image]:
        """Run the stages in order, without postprocessing.

        Args:
            channels: An image for each name in `inputs`. A 2D image is a volume of one slice.
            breast: The breast mask, if the model `needs_breast`.
            box: The box prompt, if the model `needs_box`.
            stages: The stages to run. Default: all.

        Returns:
            Logits by stage name, each on the grid of the stage's reference channel.
        """
        logits: dict[str, Image] = {}
        for stage in self.card.stages:
            if stages is None or stage.name in stages:
                stage_input = StageInput(channels, breast, box, logits)
                logits[stage.name] = self.predictors[stage.name].predict_logits(stage_input)
        return logits

    def run(self, stage_name: str, *inputs: Array) -> list[Array]:
        """Run one stage's graphs on preprocessed `inputs`, and return each output averaged over them."""
        return self.predictors[stage_name].run_graphs(*inputs)

    def get_predictor(self, stage_name: str, predictor_class: type[PredictorType]) -> PredictorType:
        """Return the predictor of a stage that must be of `predictor_class`.

        Raises:
            ModelError: If the card gives the stage another kind of preprocessing.
        """
        predictor = self.predictors[stage_name]
        if not isinstance(predictor, predictor_class):
            view = predictor.stage.preprocessing.view
            raise ModelError(f"the stage '{stage_name}' cannot take the view '{view}'", self.directory.path)
        return predictor

    def load_auxiliary(self, name: str) -> "Model":
        """Load the bundled model `name` with this model's threads and device."""
        return load_model(name, self.threads, self.device)

    def with_classifier(self, classifier: "Model") -> Self:
        """Return a copy whose findings `classifier` filters. Its identity covers both models."""
        combined = self._with_card(
            name=f"{classifier.card.name} and {self.card.name}",
            checksums=classifier.card.checksums | self.card.checksums,
        )
        combined.classifier = classifier
        return combined

    def without_stage(self, stage_name: str) -> Self:
        """Return a copy whose `predict_logits` skips one stage."""
        return self._with_card(stages=[stage for stage in self.card.stages if stage.name != stage_name])

    def _with_card(self, **card_fields: object) -> Self:
        model = copy.copy(self)
        model.directory = ModelDirectory(self.directory.path, self.card.model_copy(update=card_fields))
        return model


ModelLike = str | Path | Model

_load_bundled_model = lru_cache(Model)


def load_model(
    model: ModelLike = "ultrasound-lesion", threads: int | None = None, device: str = "cpu"
) -> Model:
    """Load a model, to call its `predict` or to pass it to other functions.

    Args:
        model: A bundled model's name, or a model directory. A loaded model is returned unchanged.
        threads: The number of threads that one call may use. Default: one for each core.
        device: `cpu`, or `cuda` for a GPU.

    Returns:
        The loaded model.

    Raises:
        ModelError: If the model does not exist, or its card is invalid.
        InputError: If `device` is unknown or unavailable.
    """
    if isinstance(model, Model):
        return model
    # A directory may be retrained while a program runs, so only bundled models are cached.
    if model in list_bundled_models():
        return _load_bundled_model(model, threads, device)
    return Model(model, threads, device)


def load_case_model(model: ModelLike, device: str = "cpu") -> Model:
    """Load a model for many cases: single-threaded, to run one case on each core, unless it is exclusive."""
    card = model.card if isinstance(model, Model) else ModelDirectory.open(model).card
    return load_model(model, None if card.is_exclusive else 1, device)
