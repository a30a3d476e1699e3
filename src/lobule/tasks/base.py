"""The base class of tasks. docs/add-a-task.md shows how to write one."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from lobule.core.errors import InputError, ModelError
from lobule.core.image import LabelMap
from lobule.core.ultrasound import UltrasoundStudy
from lobule.tasks.outputs import Modality, OutputSpec, Prediction, PredictOptions, PromptKind, Study

# `lobule analyze` needs no manifest code, so the modules for cases are imported on use.
if TYPE_CHECKING:
    from lobule.datasets.manifest import ManifestRow
    from lobule.tasks.cases import Case
    from lobule.tasks.model import Model

__all__ = ["OutputSpec", "PredictOptions", "Prediction", "Task"]


class Task:
    """What a model predicts, from which input, and how its logits become outputs.

    A subclass sets `name`, `modality` and `outputs`. By default, each output is a mask: the positive logits
    of the stage with the same name. Override `predict` for any other postprocessing.

    Attributes:
        name: The value of `task` in model cards and recipes.
        modality: The type of study that the task takes.
        outputs: The first output gives the headline metrics.
        labels: The meaning of each value in the first mask, for the model card.
        stage_names: The stages that a model needs, unless it is end-to-end. Default: one for each output.
    """

    name: ClassVar[str]
    modality: ClassVar[Modality]
    outputs: ClassVar[Sequence[OutputSpec]]
    labels: ClassVar[Mapping[int, str]] = {1: "lesion"}
    stage_names: ClassVar[Sequence[str]] = ()

    def get_modality(self, input_names: Sequence[str]) -> Modality:
        """Return the modality of a model that takes the channels `input_names`."""
        return self.modality

    def get_filtered_task(self, model: "Model") -> str | None:
        """Return the task whose findings `model` filters in `lobule analyze`, if it is such a classifier."""
        return None

    def list_prompt_kinds(self, model: "Model") -> Sequence[PromptKind]:
        """List the kinds of prompt that `predict` accepts for `model`."""
        return ()

    def list_required_stages(self, model: "Model") -> Sequence[str]:
        """List the stages that the card of `model` must have. It may have others."""
        if self.stage_names and not model.is_end_to_end:
            return self.stage_names
        return [output.name for output in self.outputs]

    def validate_model(self, model: "Model") -> None:
        """Check a model as it loads.

        Raises:
            ModelError: If its card lacks a stage that the task needs.
        """
        required = self.list_required_stages(model)
        if not set(required) <= set(model.predictors):
            raise ModelError(
                f"a model for {self.name} needs the stages {' and '.join(required)}, "
                f"but its card has {' and '.join(model.predictors)}",
                model.directory.path,
            )

    def validate_inputs(self, model: "Model", prompt_kinds: Sequence[PromptKind], has_lesions: bool) -> None:
        """Check that `model` takes prompts of `prompt_kinds` and, if `has_lesions`, a lesion mask.

        Raises:
            InputError: If one of them would be ignored.
        """
        for kind in prompt_kinds:
            if kind not in self.list_prompt_kinds(model):
                raise InputError(f"the model {model.card.name} takes no {kind} prompts")
        if has_lesions and all(output.kind != "lesion_class" for output in self.outputs):
            raise InputError(f"the model {model.card.name} does not classify lesions, and takes no masks")

    def predict(self, model: "Model", study: Study, options: PredictOptions) -> Prediction:
        """Run `model` on a study of the task's modality, and return its outputs on the study's grid."""
        from lobule.processing.resampling import resample_image
        from lobule.tasks.cases import load_study_channels
        from lobule.tasks.inputs import get_output_grid

        logits = model.predict_logits(load_study_channels(study, model.inputs, options))
        grid = get_output_grid(study)
        masks = {}
        for output in self.outputs:
            if isinstance(study, UltrasoundStudy):
                values = logits[output.name].array[0]
            else:
                values = resample_image(logits[output.name], grid).array
            masks[output.name] = LabelMap((values > 0).view(np.uint8), grid)
        return Prediction(masks)

    def open_case(self, row: "ManifestRow", input_names: Sequence[str] = ()) -> "Case":
        """Open a manifest row for a model that takes the channels `input_names`."""
        from lobule.tasks.cases import MriCase, UltrasoundCase

        return UltrasoundCase(row) if self.modality == "ultrasound" else MriCase(row)

    def predict_case(self, model: "Model", case: "Case", options: PredictOptions) -> Prediction:
        """Run `model` on a case from `open_case`. Override this for cases that are not whole studies."""
        return self.predict(model, case.get_study(), options)
