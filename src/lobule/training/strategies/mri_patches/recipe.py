"""The recipes of the MRI models."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lobule.models.card import StrictModel
from lobule.processing.preprocess.volume import CONTEXT_CHANNELS, POINT_CHANNEL
from lobule.training.registry import register_strategy
from lobule.training.schema import (
    DataSettings,
    NonNegative,
    PositiveCount,
    SingleScheduleRecipe,
    UnitFraction,
)

STAGE_NAMES = {"mri-breast": ("breast", "fgt"), "dce-lesion": ("lesion",)}  # By task, in order.
STAGE_INPUTS = {"breast": ("t1",), "fgt": ("t1", "polarity"), "lesion": ("pre", "early", "late")}


class MriData(DataSettings):
    site_shares: dict[str, UnitFraction] = {}  # Of each batch; other sites divide the rest by patient.
    label_smoothing_mm: NonNegative = 0
    synthetic_enhancements: PositiveCount = 3  # For each slice that has only `pre` and a mask.
    synthetic_unsuppressed: bool = False  # The stage `breast` also gets each volume with bright fat.


class MriStage(StrictModel):
    """A `stages.NAME` table. An absent `spacing` or `patch` is planned from the data."""

    view: Literal["volume", "slices"]
    spacing: list[Annotated[float, Field(ge=0.2, le=20)]] | None = Field(None, min_length=3, max_length=3)
    patch: list[Annotated[int, Field(ge=8)]] | None = None
    batch: PositiveCount = 2
    foreground: UnitFraction = 0.5
    widths: list[PositiveCount] = Field([16, 32, 64, 96], min_length=2)
    decoder_widths: list[PositiveCount] = [96, 64, 32, 16]
    first_stride: int = Field(2, ge=1, le=2)
    context: bool = False  # The stage `fgt` also takes the adjacent slices and the depth in the breast.
    distractors: UnitFraction = 0  # Of a volume's patches; centered on bright non-FGT, or other enhancement.
    # The remaining keys apply to the stage `lesion`.
    multiplanar: bool = False  # Train and predict in all three planes.
    point_prompts: UnitFraction = 0  # Of the patches. Above 0, the network has a point channel.
    edge_refinement: bool = False

    @property
    def size_multiple(self) -> int:
        """The stride of the coarsest level."""
        return self.first_stride << (len(self.widths) - 1)

    @property
    def dimensions(self) -> int:
        return 3 if self.view == "volume" else 2

    @model_validator(mode="after")
    def _validate_patch(self) -> Self:
        if self.patch is not None and len(self.patch) != self.dimensions:
            raise ValueError(f"the view '{self.view}' takes a patch of {self.dimensions} sizes")
        for key in ("multiplanar", "context"):
            if getattr(self, key) and self.view != "slices":
                raise ValueError(f"{key} needs the view 'slices', but the view is '{self.view}'")
        return self


class MriAugmentation(StrictModel):
    rotation: NonNegative = 15
    zoom: NonNegative = 0.25
    warp: NonNegative = 0.04
    intensity: NonNegative = 1
    blend: UnitFraction = 0.25
    shrink: float = Field(1, gt=0, le=1)
    # Probabilities for each patch, in `mri-breast`.
    field_of_view: UnitFraction = 0
    unsuppressed_fat: UnitFraction = 0
    coarse_noise: UnitFraction = 0  # In the stage `fgt`.
    # Probabilities for each patch, in `dce-lesion`. The last three apply to the view `slices`.
    fade: UnitFraction = 0
    motion: UnitFraction = 0
    vessels: UnitFraction = 0
    lymph_nodes: UnitFraction = 0
    thick_slices: UnitFraction = 0


class MriLoss(StrictModel):
    """The weights of the terms that are added to cross-entropy and batch Dice."""

    patch_dice: NonNegative = 0  # In the stages `lesion` and `fgt`.
    false_positives: NonNegative = 0  # In the stage `lesion`.


class MriDecision(StrictModel):
    min_confidence: UnitFraction | None = None  # Default: the parent model's, or 0.5.


class MriRecipe(SingleScheduleRecipe):
    task: Literal["mri-breast", "dce-lesion"]
    description: str = "Segments structures in breast MRI."
    data: MriData = MriData()
    stages: dict[str, MriStage]
    augmentation: MriAugmentation = MriAugmentation()
    loss: MriLoss = MriLoss()
    decision: MriDecision = MriDecision()

    @property
    def stage_names(self) -> tuple[str, ...]:
        return STAGE_NAMES[self.task]

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        if set(self.stages) != set(self.stage_names):
            raise ValueError(f"the task {self.task} takes the stages {' and '.join(self.stage_names)}")
        for name, stage in self.stages.items():
            if name != "lesion" and (stage.multiplanar or stage.point_prompts or stage.edge_refinement):
                raise ValueError(f"stages.{name} cannot set multiplanar, point_prompts or edge_refinement")
            if name != "fgt" and stage.context:
                raise ValueError(f"stages.{name} cannot set context")
        return self

    def list_input_names(self, stage_name: str) -> list[str]:
        """Return the input channels of a stage's network."""
        stage, names = self.stages[stage_name], list(STAGE_INPUTS[stage_name])
        if stage.context:
            names += CONTEXT_CHANNELS
        if stage.point_prompts:
            names.append(POINT_CHANNEL)
        return names

    def list_inherited_keys(self) -> list[str]:
        """The whole stage, since the weights suit only the spacing that they were trained at."""
        return [f"stages.{name}" for name in self.stages]

    def list_retained_keys(self, parent_settings: Mapping[str, Any]) -> list[str]:
        keys = []
        for name, stage in self.stages.items():
            keys += [f"stages.{name}.batch", f"stages.{name}.foreground"]
            if name == "fgt":
                keys.append("stages.fgt.distractors")
            if stage.patch and stage.view == parent_settings["stages"][name]["view"]:
                keys.append(f"stages.{name}.patch")
        return keys


register_strategy(
    "mri-patches",
    MriRecipe,
    "lobule.training.strategies.mri_patches.strategy:MriPatchStrategy",
    tasks=list(STAGE_NAMES),
)
