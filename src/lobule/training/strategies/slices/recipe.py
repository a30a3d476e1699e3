"""The recipe of a published method: stages, each with its own network, loss and schedule."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, model_validator

from lobule.models.card import Slicing, StrictModel
from lobule.networks.architecture import CLASSIFIERS, Architecture
from lobule.training.registry import register_strategy
from lobule.training.schema import (
    DataSettings,
    NonNegative,
    OptimizerSettings,
    PositiveCount,
    Recipe,
    Schedule,
    UnitFraction,
)

Channel = Literal["image", "pre", "early", "late", "t1", "t2", "dwi"]
StageName = Literal["breast", "classify", "lesion", "fgt"]
STAGE_ORDER: tuple[StageName, ...] = ("breast", "classify", "lesion", "fgt")
DEFAULT_VALIDATION_COUNT = 10  # For a schedule that is given in steps.


class MethodLoss(StrictModel):
    """A stage's `loss` table. A classifier always uses cross-entropy."""

    name: Literal["bce-dice", "tversky"] = "bce-dice"
    bce: UnitFraction = 0.5  # Dice has the weight 1 − bce.
    false_positives: NonNegative = 0.3
    false_negatives: NonNegative = 0.7
    smoothing: NonNegative = 1


class MethodAugmentation(StrictModel):
    """A stage's `augmentation` table. The defaults leave slices unchanged."""

    mirror: Literal["no", "horizontal", "both"] = "no"
    quarter_turns: bool = False
    rotation: NonNegative = 0  # Degrees.
    scale: list[Annotated[float, Field(gt=0)]] = Field([1, 1], min_length=2, max_length=2)
    elastic: NonNegative = 0  # Maximum displacement, as a fraction of the image's side.
    patch: float = Field(1, gt=0, le=1)  # Minimum side of a random crop, as a fraction of the image's.
    crop: int | None = Field(None, ge=32)  # Side in pixels of a random crop that is not resized.
    shading: NonNegative = 0  # Maximum logarithm of a smooth intensity gain.


class MethodSchedule(OptimizerSettings):
    """A stage's `optimisation` table, whose length may be given in epochs."""

    batch: PositiveCount = 8
    steps: PositiveCount | None = None  # Takes precedence over epochs.
    epochs: PositiveCount | None = None
    validate_every: PositiveCount | None = None
    foreground: UnitFraction | None = None  # Fraction of sampled slices with a mask; default: as in the data.
    weight_decay: NonNegative = 0
    averaging: float = Field(0, ge=0, lt=1)
    drops: list[UnitFraction] | Literal["linear"] = []

    def resolve_steps(self, slice_count: int) -> Schedule:
        """Return the schedule in steps, for an epoch of `slice_count` slices."""
        if self.steps is None and self.epochs is not None:
            interval = math.ceil(slice_count / self.batch)
            steps = interval * self.epochs
        else:
            steps = self.steps or Schedule().steps
            interval = math.ceil(steps / DEFAULT_VALIDATION_COUNT)
        settings = self.model_dump(include=set(OptimizerSettings.model_fields))
        return Schedule(**settings, steps=steps, validate_every=self.validate_every or interval)


class MethodStage(StrictModel):
    """A `stages.NAME` table."""

    inputs: list[Channel] = Field(min_length=1)
    view: Slicing = Slicing()
    network: Architecture
    loss: MethodLoss = MethodLoss()
    augmentation: MethodAugmentation = MethodAugmentation()
    optimisation: MethodSchedule = MethodSchedule()
    reuse: Path | None = None  # A model whose stage of this name is copied instead of trained.

    @field_serializer("reuse", when_used="json")
    def _omit_path(self, path: Path | None) -> None:
        """Cards and checkpoints hold no paths."""


class MethodData(DataSettings):
    """A method's `data` table."""

    boxes: PositiveCount = 3  # Jittered boxes for each lesion.


class MethodRecipe(Recipe):
    """A recipe with a `method` key."""

    method: str
    task: str = ""  # Default: the built-in task that the stages and their inputs imply.
    description: str = "A published method."
    data: MethodData = MethodData()
    stages: dict[StageName, MethodStage] = Field(min_length=1)

    @property
    def network_names(self) -> list[StageName]:
        return [name for name in STAGE_ORDER if name in self.stages]

    @property
    def needs_box(self) -> bool:
        return any(stage.view.window == "box" for stage in self.stages.values())

    @property
    def input_channels(self) -> Sequence[str]:
        return self.stages[self.network_names[0]].inputs

    @property
    def all_channels(self) -> set[str]:
        """The input channels of all stages."""
        return {channel for stage in self.stages.values() for channel in stage.inputs}

    def get_reused_models(self) -> dict[str, Path]:
        return {name: stage.reuse for name, stage in self.stages.items() if stage.reuse is not None}

    def reuse_stages(self, source: Recipe, names: Sequence[str], model_directory: Path) -> Self:
        if not isinstance(source, MethodRecipe) or (self.seed, self.data) != (source.seed, source.data):
            return self
        stages = dict(self.stages)
        for name, stage in self.stages.items():
            if name not in names or name not in source.stages:
                continue
            # The head can be refitted at another fsr, but the head from before PCA is not stored.
            fsr = source.stages[name].network.fsr if stage.network.fsr else None
            network = stage.network.model_copy(update={"fsr": fsr})
            if stage.model_copy(update={"network": network}) == source.stages[name]:
                stages[name] = stage.model_copy(update={"reuse": model_directory})
        return self.model_copy(update={"stages": stages})

    def list_pretrained_encoders(self) -> list[str]:
        networks = [stage.network for stage in self.stages.values() if stage.reuse is None]
        return [network.backbone for network in networks if network.starts_from_imagenet]

    def list_inherited_keys(self) -> list[str]:
        return [f"stages.{name}.network" for name in self.stages]

    def list_retained_keys(self, parent_settings: Mapping[str, Any]) -> list[str]:
        return [f"stages.{name}.network.{key}" for name in self.stages for key in ("fine_tune", "fsr")]

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        names, channels = set(self.stages), self.all_channels
        if names == {"breast"} or ("fgt" in names and names != {"breast", "fgt"}):
            raise ValueError("the stage 'breast' requires 'lesion' or 'fgt', and 'fgt' allows only 'breast'")
        if "image" in channels and (len(channels) > 1 or "breast" in names):
            raise ValueError(
                "the input 'image' is ultrasound, which allows no other input and no 'breast' stage"
            )
        if "fgt" in names and channels not in ({"pre"}, {"t1"}):
            raise ValueError("the stages 'breast' and 'fgt' require one common input, 'pre' or 't1'")
        for name, stage in self.stages.items():
            self._validate_stage(name, stage)
        if not self.task:
            self.__dict__["task"] = self._infer_task()  # The model is frozen.
        return self

    def _validate_stage(self, name: StageName, stage: MethodStage) -> None:
        is_classifier = name == "classify"
        if is_classifier != (stage.network.name in CLASSIFIERS):
            raise ValueError(f"the network '{stage.network.name}' does not suit the stage '{name}'")
        if not is_classifier and stage.view.size is None:
            raise ValueError(f"the stage '{name}' requires view.size")
        if stage.view.window == "box" and (self.all_channels != {"image"} or set(self.stages) != {"lesion"}):
            raise ValueError("the window 'box' requires a single 'lesion' stage on ultrasound")
        if stage.view.window == "side" and is_classifier:
            raise ValueError("a classifier scores a whole slice, so it cannot use the window 'side'")
        if stage.view.tile is not None and (is_classifier or stage.inputs == ["image"]):
            raise ValueError("view.tile requires a stage that segments MRI")
        if stage.augmentation.crop is not None and (
            is_classifier or stage.augmentation.crop > (stage.view.size or 0)
        ):
            raise ValueError("augmentation.crop requires a segmentation stage, and must not exceed view.size")
        if stage.network.from_classifier:
            classifier = self.stages.get("classify")
            if classifier is None or stage.network.name not in ("su-net", "backbone-unet"):
                raise ValueError("from_classifier requires a 'classify' stage, and su-net or backbone-unet")
            has_classifier_input = len(stage.inputs) == 1 and stage.inputs[0] in classifier.inputs
            if classifier.network.backbone != stage.network.backbone or not has_classifier_input:
                raise ValueError("from_classifier requires the classifier's backbone, and one of its inputs")

    def _infer_task(self) -> str:
        if "lesion" in self.stages:
            return "ultrasound-lesion" if "image" in self.all_channels else "dce-lesion"
        return "mri-breast" if "fgt" in self.stages else "tumour-presence"


register_strategy(
    "slices", MethodRecipe, "lobule.training.strategies.slices.strategy:SliceStrategy", marker_key="method"
)
