"""The U-Net that all segmentation networks configure, in two or three dimensions.

Attribute names of modules are keys in stored weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lobule.core.errors import InputError
from lobule.networks.blocks.convolution import BlockFactory, ConvolutionFactory
from lobule.networks.encoders import Encoder

PRIOR_LOGIT = -2.5  # Initial bias of a mask head; most masks cover little of an image.


@dataclass(frozen=True)
class DecoderConfig:
    """The decoder's blocks. Each level merges its skip connection with the resized coarser level.

    Attributes:
        level: Processes the merged features.
        upsampling: Precedes the resizing. Without it, the channel count does not change.
        skip: Processes the skip connection.
        gate: Takes the skip connection and the upsampled features, and returns the weighted skip connection.
        is_additive: Add instead of concatenating. The coarsest level then has `skip` and `level` blocks too.
        smooth: Resize linearly. Nearest-neighbor resizing is faster.
        dimensions: 2 or 3.
    """

    level: BlockFactory
    upsampling: BlockFactory | None = None
    skip: BlockFactory = nn.Identity
    gate: BlockFactory | None = None
    is_additive: bool = False
    smooth: bool = True
    dimensions: int = 2

    @classmethod
    def create_additive(cls, factory: ConvolutionFactory, smooth: bool) -> Self:
        """Return the bundled models' decoder, which has one 3×3 unit for each level."""
        return cls(
            factory.create_unit,
            factory.create_convolution,
            partial(factory.create_unit, kernel=1),
            is_additive=True,
            smooth=smooth,
            dimensions=factory.dimensions,
        )


class UNet(nn.Module):
    """`widths` are the decoder's, coarsest first. Encoder levels finer than the last are not decoded."""

    def __init__(
        self, encoder: Encoder, widths: Sequence[int], decoder: DecoderConfig, mask_count: int = 1
    ) -> None:
        super().__init__()
        if not 2 <= len(widths) <= len(encoder.widths):
            raise InputError(f"expected 2 to {len(encoder.widths)} decoder widths, found {len(widths)}")
        self.encoder, self.decoder = encoder, decoder
        skip_widths = list(encoder.widths[::-1][: len(widths)])
        if decoder.is_additive:
            self.skips = nn.ModuleList(map(decoder.skip, skip_widths, widths))
        else:
            self.skips = nn.ModuleList([nn.Identity(), *map(decoder.skip, skip_widths[1:], skip_widths[1:])])
        self.reductions = nn.ModuleList(
            (decoder.upsampling or nn.Identity)(*pair) for pair in pairwise(widths)
        )
        upsampled_widths = widths[1:] if decoder.upsampling else widths[:-1]
        if decoder.is_additive:
            self.levels = nn.ModuleList(map(decoder.level, widths, widths))
        else:
            merged_widths = [sum(pair) for pair in zip(skip_widths[1:], upsampled_widths, strict=True)]
            self.levels = nn.ModuleList([nn.Identity(), *map(decoder.level, merged_widths, widths[1:])])
        self.gates = nn.ModuleList(
            map(decoder.gate, skip_widths[1:], upsampled_widths) if decoder.gate else ()
        )
        self.mask_head = create_mask_head(widths[-1], mask_count, decoder.dimensions)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.decode(inputs.contiguous(memory_format=torch.channels_last))[0]

    def decode(self, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the masks' logits at the input's size, and each decoder level's features, coarsest first."""
        return self.decode_features(self.encoder(inputs), inputs)

    def decode_features(self, encoded: Sequence[Tensor], inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Like `decode`, given the encoder's output `encoded` for `inputs`."""
        features = encoded[::-1]
        decoded = [self.levels[0](self.skips[0](features[0]))]
        for index, reduction in enumerate(self.reductions, 1):
            skip = self.skips[index](features[index])
            upsampled = resize_like(reduction(decoded[-1]), skip, self.decoder.smooth)
            if self.gates:
                skip = self.gates[index - 1](skip, upsampled)
            merged = skip + upsampled if self.decoder.is_additive else torch.cat([skip, upsampled], dim=1)
            decoded.append(self.levels[index](merged))
        return resize_like(self.mask_head(decoded[-1]).float().contiguous(), inputs), decoded


def create_mask_head(channels: int, mask_count: int = 1, dimensions: int = 2) -> nn.Module:
    """Return a 1×1 convolution to `mask_count` logits, whose bias starts at `PRIOR_LOGIT`."""
    head = ConvolutionFactory(dimensions).create_convolution(channels, mask_count)
    assert head.bias is not None
    nn.init.constant_(head.bias, PRIOR_LOGIT)
    return head


def resize_like(features: Tensor, reference: Tensor, smooth: bool = True) -> Tensor:
    """Resize `features` to the size of `reference`: linearly if `smooth`, else by nearest neighbor."""
    # An exported graph keeps the operation, because other input sizes may need it.
    if not torch.onnx.is_in_onnx_export() and features.shape[2:] == reference.shape[2:]:
        return features
    linear_mode = "bilinear" if features.ndim == 4 else "trilinear"
    return F.interpolate(features, size=reference.shape[2:], mode=linear_mode if smooth else "nearest")
