"""The recipe of the ultrasound model."""

from typing import Literal

from pydantic import Field

from lobule.models.card import StrictModel
from lobule.training.registry import register_strategy
from lobule.training.schema import (
    DataSettings,
    NonNegative,
    PositiveCount,
    Schedule,
    SingleScheduleRecipe,
    UnitFraction,
)


class UltrasoundData(DataSettings):
    size: int = Field(224, ge=32, le=1024)
    box_size: int = Field(128, ge=32, le=1024)
    box_context: float = Field(1.15, ge=1, le=4)
    normal_share: float = Field(0.3, ge=0, lt=1)
    site_balance: UnitFraction = 0
    whole_size: int | None = Field(None, ge=32, le=1024)  # Replaces size for whole views, but not the cache.
    point_fraction: UnitFraction = 0
    malignant_weight: float = Field(1, gt=0)
    diagnosis_excluded_sites: list[str] = []


class UltrasoundEncoderSettings(StrictModel):
    encoder: str = "plain"
    pretrained: bool = True
    plain_widths: list[PositiveCount] = Field([16, 32, 64, 128], min_length=2)
    drop_path: UnitFraction = 0
    freeze_wide_depthwise: bool = False

    def list_pretrained_encoders(self) -> list[str]:
        """Return the encoder's name if it starts from ImageNet weights."""
        return [self.encoder] if self.pretrained and self.encoder != "plain" else []


class UltrasoundNetworkSettings(UltrasoundEncoderSettings):
    decoder_widths: list[PositiveCount] = [96, 64, 48, 32]


class UltrasoundAugmentation(StrictModel):
    rotation: NonNegative = 10
    zoom: NonNegative = 0.35
    warp: NonNegative = 0.02
    intensity: NonNegative = 1
    marks: UnitFraction = 0.4
    splice: UnitFraction = 0.3
    fade: UnitFraction = 0
    shadows: UnitFraction = 0


class UltrasoundSchedule(Schedule):
    batch: PositiveCount = 8
    box_batch: PositiveCount = 8
    encoder_learning_rate: NonNegative | None = 3e-4
    presence_weight: NonNegative = 0.2
    diagnosis_weight: NonNegative = 0


class UltrasoundDecision(StrictModel):
    false_alarms: UnitFraction = 0.1
    min_confidence: UnitFraction | None = None


class UltrasoundRecipe(SingleScheduleRecipe):
    task: Literal["ultrasound-lesion"] = "ultrasound-lesion"
    description: str = "Outlines breast lesions in B-mode ultrasound."
    data: UltrasoundData = UltrasoundData()
    network: UltrasoundNetworkSettings = UltrasoundNetworkSettings()
    augmentation: UltrasoundAugmentation = UltrasoundAugmentation()
    optimisation: UltrasoundSchedule = UltrasoundSchedule()
    decision: UltrasoundDecision = UltrasoundDecision()

    def list_pretrained_encoders(self) -> list[str]:
        return self.network.list_pretrained_encoders()

    def list_inherited_keys(self) -> list[str]:
        return ["network"]


register_strategy(
    "ultrasound",
    UltrasoundRecipe,
    "lobule.training.strategies.ultrasound.strategy:UltrasoundStrategy",
    tasks=["ultrasound-lesion"],
)
