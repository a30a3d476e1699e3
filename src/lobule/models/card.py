"""The model card: what is needed to run a model, and what it was trained and validated on."""

from typing import Annotated, Any

from pydantic import Field

from lobule.core.strict_model import StrictModel, format_validation_error
from lobule.processing.preprocess.config import Preprocessing, Sampling, Shortcut, Slicing, Tiling

__all__ = [
    "Card",
    "Credit",
    "Preprocessing",
    "Sampling",
    "Shortcut",
    "Slicing",
    "Stage",
    "StrictModel",
    "Tiling",
    "Training",
    "format_validation_error",
]

CARD_FORMAT = 1
# Stage names with a fixed meaning: later stages run only near the breast, or on positive slices.
BREAST_STAGE = "breast"
CLASSIFIER_STAGE = "classify"

# A plain file name, so that a card cannot point outside its directory.
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]


class Stage(StrictModel):
    """One step of a model. The outputs of several graphs are averaged."""

    name: FileName
    inputs: list[str]
    preprocessing: Preprocessing | Sampling | Slicing | Tiling = Field(discriminator="view")
    graphs: list[FileName] = Field(min_length=1)


class Credit(StrictModel):
    """A source of training data or starting weights."""

    name: str
    by: str = ""
    terms: str


class Training(StrictModel):
    data: list[Credit]
    summary: str
    started_from: str | None
    steps: int
    minutes: float
    recipe: dict[str, Any]
    fingerprints: list[str] = []  # Of the training images, which `evaluate` excludes.


class Card(StrictModel):
    """The content of a model's card.json: its task, stages, threshold, training data and scores."""

    format: int = CARD_FORMAT
    name: str
    task: str
    description: str
    labels: dict[int, str]
    stages: list[Stage] = Field(min_length=1)
    min_confidence: float = Field(ge=0, le=1)
    training: Training
    scores: dict[str, dict[str, float | None]]
    checksums: dict[FileName, str]

    @property
    def is_end_to_end(self) -> bool:
        """Whether the masks are the thresholded logits, as for the published methods and nnU-Net imports."""
        return isinstance(self.stages[0].preprocessing, Slicing | Tiling)

    @property
    def is_exclusive(self) -> bool:
        """Whether cases must run one at a time: an nnU-Net's tile uses every core and gigabytes of memory."""
        return any(isinstance(stage.preprocessing, Tiling) for stage in self.stages)
