"""Learned layers that double a feature map's size."""

import torch
from torch import nn


def create_transposed_convolution(in_channels: int, out_channels: int) -> nn.Module:
    """Return a 2×2 transposed convolution with stride 2."""
    return nn.ConvTranspose2d(in_channels, out_channels, 2, 2)


def create_up_convolution(in_channels: int, out_channels: int) -> nn.Module:
    """Return the original U-Net's: nearest-neighbor upsampling, then a 2×2 convolution padded on one side."""
    return nn.Sequential(
        nn.Upsample(scale_factor=2),
        nn.ZeroPad2d((0, 1, 0, 1)),
        nn.Conv2d(in_channels, out_channels, 2),
        nn.ReLU(),
    )


def create_sub_pixel_convolution(in_channels: int, out_channels: int) -> nn.Module:
    """Return a sub-pixel convolution with ICNR initialization, which avoids checkerboard artifacts."""
    convolution = nn.Conv2d(in_channels, 4 * out_channels, 3, padding=1)
    assert convolution.bias is not None
    with torch.no_grad():
        shared_filters = nn.init.kaiming_normal_(torch.empty(out_channels, in_channels, 3, 3))
        convolution.weight.copy_(shared_filters.repeat_interleave(4, dim=0))
        convolution.bias.zero_()
    return nn.Sequential(convolution, nn.PixelShuffle(2))
