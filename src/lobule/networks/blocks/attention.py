"""Attention blocks, which weight features by channel or by position."""

import torch
from torch import Tensor, nn


def _create_mlp(channels: int, reduction: int, out_channels: int) -> nn.Sequential:
    hidden_channels = max(1, channels // reduction)
    return nn.Sequential(
        nn.Linear(channels, hidden_channels), nn.ReLU(), nn.Linear(hidden_channels, out_channels)
    )


def _apply_pooled_mlp(mlp: nn.Module, features: Tensor) -> Tensor:
    # Pooling keeps the maximum's index, so its gradient is much cheaper than that of `amax`.
    maximum = nn.functional.adaptive_max_pool2d(features, 1).flatten(1)
    return mlp(features.mean(dim=(2, 3))) + mlp(maximum)


class SpatialGate(nn.Module):
    """A weight from 0 to 1 for each pixel, from the mean and the maximum of its channels."""

    def __init__(self, kernel: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(2, 1, kernel, padding=kernel // 2)

    def forward(self, features: Tensor) -> Tensor:
        maximum = features.max(dim=1, keepdim=True).values
        summary = torch.cat([features.mean(dim=1, keepdim=True), maximum], dim=1)
        return self.convolution(summary).sigmoid()


class DynamicReLU(nn.Module):
    """The maximum of two linear functions with input-dependent coefficients, initially equal to ReLU.

    This is Dy-ReLU-B. `improved` makes it IDy-ReLU, which gates the input and pools its maximum too.
    """

    def __init__(self, channels: int, improved: bool, reduction: int = 8) -> None:
        super().__init__()
        self.gate = SpatialGate(3) if improved else None
        self.mlp = _create_mlp(channels, reduction, 4 * channels)
        for weight in self.mlp[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, features: Tensor) -> Tensor:
        if self.gate is None:
            coefficients = self.mlp(features.mean(dim=(2, 3)))
        else:
            coefficients = _apply_pooled_mlp(self.mlp, self.gate(features) * features)
        a1, a2, b1, b2 = (2 * coefficients.sigmoid() - 1)[..., None, None].chunk(4, dim=1)
        # max(p, q) as q + relu(p − q), whose gradient is much cheaper.
        second = torch.addcmul(0.5 * b2, a2, features)
        return second + torch.addcmul(0.5 * (b1 - b2), 1 + a1 - a2, features).relu()


class Scab(nn.Module):
    """SCAB: the sum of parallel spatial and channel attention."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.mlp, self.spatial = _create_mlp(channels, reduction, channels), SpatialGate(7)

    def forward(self, features: Tensor) -> Tensor:
        channel_weights = _apply_pooled_mlp(self.mlp, features).sigmoid()[..., None, None]
        return (channel_weights + self.spatial(features)) * features


class ResidualScab(nn.Module):
    """RSCAB: conv3×3(SCAB(conv1×1(x)) + conv3×3(x))."""

    def __init__(self, in_channels: int, out_channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.widen, self.scab = nn.Conv2d(in_channels, out_channels, 1), Scab(out_channels, reduction)
        self.bypass = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.merge = nn.Conv2d(out_channels, out_channels, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        return self.merge(self.scab(self.widen(features)) + self.bypass(features))


class AttentionGate(nn.Module):
    """Attention U-Net's gate: the decoder's features weight each pixel of the skip connection."""

    def __init__(self, skip_channels: int, decoder_channels: int) -> None:
        super().__init__()
        hidden_channels = max(1, skip_channels // 2)
        self.from_skip, self.from_decoder = (
            nn.Conv2d(skip_channels, hidden_channels, 1),
            nn.Conv2d(decoder_channels, hidden_channels, 1),
        )
        self.weigh = nn.Conv2d(hidden_channels, 1, 1)

    def forward(self, skip: Tensor, decoded: Tensor) -> Tensor:
        return skip * self.weigh((self.from_skip(skip) + self.from_decoder(decoded)).relu()).sigmoid()
