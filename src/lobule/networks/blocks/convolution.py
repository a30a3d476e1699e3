"""Convolution units, and the blocks that are composed of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from timm.layers.norm import LayerNorm2d
from torch import Tensor, nn

BlockFactory = Callable[[int, int], nn.Module]  # Takes the input and output channel counts.
GROUP_COUNT = 8


def create_relu(channels: int) -> nn.Module:
    """Return the default activation; `channels` matters only to parametric ones."""
    return nn.ReLU(inplace=True)


@dataclass(frozen=True)
class ConvolutionFactory:
    """Creates layers with a network's dimensionality, normalization and activation.

    The norm `pixel` normalizes over each pixel's channels. In ultrasound, batch statistics would mix whole
    images with box views, and image statistics would amplify faint patterns of normal images into findings.
    """

    dimensions: int = 2
    norm: Literal["pixel", "batch", "group", "none"] = "pixel"
    activation: Callable[[int], nn.Module] = create_relu

    def create_convolution(
        self, in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1
    ) -> nn.Conv2d | nn.Conv3d:
        """Return a convolution with size-preserving padding."""
        layer_type = nn.Conv2d if self.dimensions == 2 else nn.Conv3d
        return layer_type(in_channels, out_channels, kernel, stride, kernel // 2)

    def create_normalization(self, channels: int) -> nn.Module:
        """Return the layer that `norm` names."""
        if self.norm == "batch":
            return (nn.BatchNorm2d if self.dimensions == 2 else nn.BatchNorm3d)(channels)
        if self.norm == "group":
            return nn.GroupNorm(math.gcd(GROUP_COUNT, channels), channels)
        return LayerNorm2d(channels) if self.norm == "pixel" else nn.Identity()

    def create_unit(
        self, in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1
    ) -> nn.Sequential:
        """Return a convolution, a normalization and an activation."""
        return nn.Sequential(
            self.create_convolution(in_channels, out_channels, kernel, stride),
            self.create_normalization(out_channels),
            self.activation(out_channels),
        )

    def create_double_unit(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return two 3×3 units."""
        return nn.Sequential(
            self.create_unit(in_channels, out_channels), self.create_unit(out_channels, out_channels)
        )


class Residual(nn.Module):
    """activation(F(x) + P(x)), where F has `depth` units and P is a 1×1 convolution."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        factory: ConvolutionFactory,
        kernel: int = 3,
        depth: int = 2,
    ) -> None:
        super().__init__()
        units = [
            factory.create_unit(out_channels if index else in_channels, out_channels, kernel)
            for index in range(depth)
        ]
        self.activation = units[-1].pop(-1)
        self.body = nn.Sequential(*units)
        self.shortcut = factory.create_convolution(in_channels, out_channels)

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.body(features) + self.shortcut(features))


class MultiScale(nn.Module):
    """Parallel 1×1, 3×3 and 5×5 units, fused by a 1×1 unit. With a global `average` branch it is MSPCF."""

    def __init__(self, channels: int, factory: ConvolutionFactory, average: bool) -> None:
        super().__init__()
        self.average = average
        self.branches = nn.ModuleList(factory.create_unit(channels, channels, kernel) for kernel in (1, 3, 5))
        self.fuse = factory.create_unit((4 if average else 3) * channels, channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        outputs = [branch(features) for branch in self.branches]
        if self.average:
            average = features.mean(dim=(2, 3), keepdim=True).expand_as(features)
            # With mixed layouts, `cat` returns channels-first and the next convolution copies it back.
            outputs.append(average.contiguous(memory_format=torch.channels_last))
        return self.fuse(torch.cat(outputs, dim=1))


class Dense(nn.Module):
    """A dense block: each unit receives all earlier outputs, and a 1×1 unit sets the output width."""

    def __init__(
        self, in_channels: int, out_channels: int, factory: ConvolutionFactory, depth: int = 4
    ) -> None:
        super().__init__()
        growth = max(1, out_channels // 2)
        self.units = nn.ModuleList(
            factory.create_unit(in_channels + index * growth, growth) for index in range(depth)
        )
        self.transition = factory.create_unit(in_channels + depth * growth, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        for unit in self.units:
            features = torch.cat([features, unit(features)], dim=1)
        return self.transition(features)
