"""The `network` table of a method's stage. It imports no PyTorch, so recipes load without it."""

from typing import Literal, get_args

from pydantic import Field

from lobule.models.card import StrictModel

ClassifierName = Literal["fms-pcnn", "decision-fusion"]
SegmenterName = Literal[
    "unet",
    "dy-unet",
    "iunet",
    "tr-unet",
    "tr-iunet",
    "tr-imunet",
    "v-net",
    "resunet",
    "denseunet",
    "attention-unet",
    "res-scab-unet",
    "rscab-encoder-unet",
    "fcn",
    "m-net",
    "su-net",
    "backbone-unet",
    "density-unet",
]
CLASSIFIERS: tuple[str, ...] = get_args(ClassifierName)
SEGMENTERS: tuple[str, ...] = get_args(SegmenterName)
BACKBONE_NETWORKS = ("su-net", "backbone-unet", *CLASSIFIERS)


class Architecture(StrictModel):
    """A published network and its size. docs/methods/README.md lists the keys that each network uses."""

    name: SegmenterName | ClassifierName
    width: float = Field(1, gt=0, le=4)  # Multiplies the published channel counts, except a backbone's.
    starting_logit: float = -2.5  # Initial bias of the mask head; most masks cover little of an image.
    layers: int = Field(4, ge=1)
    heads: int | None = Field(None, ge=1, le=8)  # Default: 8 in the transformer, 4 in relation fusion.
    reduction: int | None = Field(None, ge=1)  # Default: 8 in IDy-ReLU, 16 in SCAB.
    backbone: str = "resnet50"
    pretrained: bool = True
    fine_tune: bool = True
    from_classifier: bool = False
    pyramid: list[int] = Field([4, 2, 1], min_length=1)
    key_length: int = Field(64, ge=1)
    fsr: float | None = Field(None, gt=0, le=1)
    votes: float = Field(0.75, gt=0, le=1)

    @property
    def has_backbone(self) -> bool:
        """Whether the network uses the keys `backbone`, `pretrained` and `fine_tune`."""
        return self.name in BACKBONE_NETWORKS

    @property
    def starts_from_imagenet(self) -> bool:
        """Whether a new network loads ImageNet weights into its backbone."""
        return self.has_backbone and self.pretrained and not self.from_classifier

    def scale_widths(self, *widths: int) -> list[int]:
        """Multiply `widths` by `width`, rounding to multiples of 8 so that heads and groups divide them."""
        return [8 * max(1, round(width * self.width / 8)) for width in widths]
