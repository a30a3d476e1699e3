"""Encoders, which map an image to feature maps from fine to coarse."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lobule.core.errors import InputError, format_suggestion, wrap_read_errors
from lobule.networks.blocks.convolution import BlockFactory, ConvolutionFactory


class Encoder(nn.Module):
    """`widths` are the channel counts of the returned feature maps."""

    widths: Sequence[int]


class PlainEncoder(Encoder):
    """The classic contracting path, trained from scratch."""

    def __init__(
        self, channels: int, widths: Sequence[int], factory: ConvolutionFactory, first_stride: int = 2
    ) -> None:
        super().__init__()
        self.widths = widths
        self.levels = nn.ModuleList(
            nn.Sequential(
                factory.create_unit(in_channels, width, stride=2 if level else first_stride),
                factory.create_unit(width, width),
            )
            for level, (in_channels, width) in enumerate(pairwise([channels, *widths]))
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [image]
        for level in self.levels:
            features.append(level(features[-1]))
        return features[1:]


class BlockEncoder(Encoder):
    """A block for each level, from full size down. With `pyramid`, each also gets the resized image."""

    def __init__(
        self,
        channels: int,
        widths: Sequence[int],
        blocks: Sequence[BlockFactory],
        down: Callable[[int], nn.Module] = lambda width: nn.MaxPool2d(2),
        pyramid: bool = False,
    ) -> None:
        super().__init__()
        self.widths, self.pyramid = widths, pyramid
        inputs = [channels, *(width + pyramid * channels for width in widths[:-1])]
        self.levels = nn.ModuleList(block(*pair) for block, *pair in zip(blocks, inputs, widths, strict=True))
        self.downs = nn.ModuleList(map(down, widths[:-1]))

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [self.levels[0](image)]
        for index, down in enumerate(self.downs, 1):
            downsampled = down(features[-1])
            if self.pyramid:
                image = F.avg_pool2d(image, 2)
                downsampled = torch.cat([downsampled, image], dim=1)
            features.append(self.levels[index](downsampled))
        return features


class Backbone(Encoder):
    """An encoder that has ImageNet weights."""

    name: str
    body: nn.Module
    strides: Sequence[int]
    min_size = 1  # The shortest side of an input, in pixels, that leaves a feature map at every level.

    def fetch_pretrained_weights(self) -> dict[str, Tensor]:
        """Download the state dict of `body` for one input channel."""
        raise NotImplementedError

    def load_pretrained(self) -> None:
        """Load ImageNet weights. Filters for input channels after the first start at zero.

        Raises:
            InputError: The weights cannot be downloaded.
        """
        with wrap_read_errors(
            self.name, "pretrained weights; the first use needs a connection to download them"
        ):
            pretrained_weights = self.fetch_pretrained_weights()
        state = self.body.state_dict()
        with torch.no_grad():
            for key, weight in pretrained_weights.items():
                state[key].zero_()[tuple(slice(size) for size in weight.shape)] = weight


class AlexNetEncoder(Backbone):
    """AlexNet, which timm lacks. `top_width` adds its fully connected layers as convolutions, for FCN."""

    def __init__(
        self, channels: int, widths: Sequence[int] = (64, 192, 384, 256, 256), top_width: int = 0
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for index, (pair, kernel) in enumerate(
            zip(pairwise([channels, *widths]), (11, 5, 3, 3, 3), strict=True)
        ):
            layers += [nn.Conv2d(*pair, kernel, 1 if index else 4, kernel // 2), nn.ReLU()]
            if index < 2:
                layers.append(nn.MaxPool2d(3, 2, 1))
        if top_width:
            layers += [
                nn.Conv2d(widths[-1], top_width, 5, padding=2),
                nn.ReLU(),
                nn.Conv2d(top_width, top_width, 1),
                nn.ReLU(),
            ]
        # Without normalization layers, PyTorch's default initialization lets the signal vanish.
        for layer in layers:
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.name, self.body = "alexnet", nn.Sequential(*layers)
        self.widths, self.strides = [*widths[:2], top_width or widths[-1]], [4, 8, 16]

    def fetch_pretrained_weights(self) -> dict[str, Tensor]:
        from torchvision.models import alexnet

        weights = alexnet(weights="DEFAULT").features.state_dict()
        return weights | {"0.weight": weights["0.weight"].sum(dim=1, keepdim=True)}

    def forward(self, image: Tensor) -> list[Tensor]:
        features = []
        for layer in self.body.children():
            if isinstance(layer, nn.MaxPool2d):
                features.append(image)
            image = layer(image)
        return [*features, image]


class TimmEncoder(Backbone):
    """Any timm model that gives a feature pyramid. Building one downloads nothing."""

    def __init__(self, name: str, channels: int, drop_path: float) -> None:
        super().__init__()
        if not timm.is_model(name):
            raise InputError(
                f"timm has no encoder '{name}'; {format_suggestion(name, timm.list_models())[:200]}"
            )
        self.name = name
        self.min_size = 75 if name.startswith("inception") else 32  # Inception's convolutions do not pad.
        # Not every family takes this argument.
        regularization = {"drop_path_rate": drop_path} if drop_path else {}
        with wrap_read_errors(name, "an encoder"):
            self.body = timm.create_model(name, features_only=True, in_chans=channels, **regularization)  # type: ignore[arg-type]
        self.widths = self.body.feature_info.channels()  # type: ignore[operator, union-attr]
        self.strides = self.body.feature_info.reduction()  # type: ignore[operator, union-attr]

    def fetch_pretrained_weights(self) -> dict[str, Tensor]:
        return timm.create_model(self.name, pretrained=True, features_only=True, in_chans=1).state_dict()

    def forward(self, image: Tensor) -> list[Tensor]:
        return list(self.body(image))


def create_backbone(name: str, channels: int) -> Backbone:
    """Return AlexNet for the name "alexnet", else the timm model of that name, without pretrained weights."""
    return AlexNetEncoder(channels) if name == "alexnet" else TimmEncoder(name, channels, 0)


class ImageSkipEncoder(Encoder):
    """Adds the image as the finest level, if the backbone has no full-resolution features."""

    def __init__(self, inner: Backbone, channels: int) -> None:
        super().__init__()
        self.inner = inner
        self.widths = [channels, *inner.widths] if inner.strides[0] > 1 else inner.widths

    def forward(self, image: Tensor) -> list[Tensor]:
        return [image, *self.inner(image)][-len(self.widths) :]
