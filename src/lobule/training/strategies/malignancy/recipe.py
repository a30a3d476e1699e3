"""The recipe of the malignancy model."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field

from lobule.training.registry import register_strategy
from lobule.training.schema import DataSettings, NonNegative, PositiveCount, Schedule, SingleScheduleRecipe
from lobule.training.strategies.ultrasound.recipe import UltrasoundEncoderSettings


class MalignancyData(DataSettings):
    box_size: int = Field(128, ge=32, le=1024)
    box_context: float = Field(1.15, ge=1, le=4)


class MalignancyNetworkSettings(UltrasoundEncoderSettings):
    # A lesion model whose encoder is used in place of the other settings. Empty for none.
    encoder_from: str = "ultrasound-lesion"


class MalignancySchedule(Schedule):
    batch: PositiveCount = 256
    l2_penalty: NonNegative = 0.1


class MalignancyRecipe(SingleScheduleRecipe):
    task: Literal["ultrasound-malignancy"] = "ultrasound-malignancy"
    description: str = "Gives each breast lesion in B-mode ultrasound a malignancy score for research."
    data: MalignancyData = MalignancyData()
    network: MalignancyNetworkSettings = MalignancyNetworkSettings()
    optimisation: MalignancySchedule = MalignancySchedule()

    def list_pretrained_encoders(self) -> list[str]:
        return [] if self.network.encoder_from else self.network.list_pretrained_encoders()

    def list_inherited_keys(self) -> list[str]:
        return ["network", "data.box_size", "data.box_context"]

    def inherit_settings(self, parent_settings: Mapping[str, Any]) -> Self:
        """The parent model supplies the encoder, whatever its `encoder_from` named."""
        recipe = super().inherit_settings(parent_settings)
        return recipe.model_copy(update={"network": recipe.network.model_copy(update={"encoder_from": ""})})


register_strategy(
    "malignancy",
    MalignancyRecipe,
    "lobule.training.strategies.malignancy.strategy:MalignancyStrategy",
    tasks=["ultrasound-malignancy"],
)
