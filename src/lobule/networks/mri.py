"""The MRI networks: one for each stage, on slices or volumes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lobule.networks.blocks.convolution import ConvolutionFactory
from lobule.networks.encoders import PlainEncoder
from lobule.networks.unet import DecoderConfig, UNet

# The masks that each stage predicts.
STAGE_MASKS = {"breast": ("breast", "implant"), "fgt": ("fgt",), "lesion": ("lesion",)}
INTENSITY_OFFSET = 0.1  # relative to bright tissue; keeps the noise in air out of the logarithms
EDGE_FEATURES = (1, 3)  # the lesion stage's relative and absolute early enhancement
LOCAL_MEAN_PIXELS = 7  # The FGT stage's contrast feature compares each pixel with a box of this width.


class MriNetwork(UNet):
    """Maps (batch, inputs, *spatial) to logits of shape (batch, masks, *spatial).

    Args:
        stage: A key of `STAGE_MASKS`.
        input_count: The number of input channels, including any point prompt or context.
        dimensions: 2 or 3.
        widths: The encoder's channel counts, from fine to coarse.
        decoder_widths: The decoder's channel counts, from coarse to fine.
        first_stride: The stride of the first convolution.
        edge_refinement: Also predict local weights for the full-resolution enhancement, which restores the
            edges that `first_stride` blurs at almost no cost. For the stage `lesion`.
    """

    def __init__(
        self,
        stage: str,
        input_count: int,
        dimensions: int,
        widths: Sequence[int],
        decoder_widths: Sequence[int],
        first_stride: int,
        edge_refinement: bool = False,
    ) -> None:
        factory = ConvolutionFactory(dimensions, "batch")
        feature_count = _compute_features(stage, torch.zeros(1, input_count, *[16] * dimensions)).shape[1]
        encoder = PlainEncoder(feature_count, widths, factory, first_stride)
        mask_count = len(STAGE_MASKS[stage])
        output_count = mask_count + edge_refinement * len(EDGE_FEATURES)
        decoder = DecoderConfig.create_additive(factory, smooth=False)
        super().__init__(encoder, decoder_widths, decoder, output_count)
        self.stage = stage
        self.edge_refinement = edge_refinement
        for parameter in self.mask_head.parameters():
            parameter.data[mask_count:] = 0

    def forward(self, inputs: Tensor) -> Tensor:
        features = _compute_features(self.stage, inputs)
        # The memory layout only affects speed, and ONNX cannot represent it.
        if not torch.onnx.is_in_onnx_export():
            layout = torch.channels_last if inputs.ndim == 4 else torch.channels_last_3d
            features = features.contiguous(memory_format=layout)
        outputs = self.decode(features)[0]
        if not self.edge_refinement:
            return outputs
        logits, *edge_weights = outputs.split(1, dim=1)
        for edge_weight, index in zip(edge_weights, EDGE_FEATURES, strict=True):
            logits = logits + edge_weight * features[:, index : index + 1]
        return logits


def _compute_features(stage: str, inputs: Tensor) -> Tensor:
    """Take logarithms, in which coil shading is an offset and enhancement is a difference."""
    if stage == "lesion":
        pre, early, late = (inputs[:, :3] + INTENSITY_OFFSET).log().split(1, dim=1)
        rise = inputs[:, 1:2] - inputs[:, :1]
        point = 3 * inputs[:, 3:]
        return torch.cat([pre, 2 * (early - pre), 2 * (late - early), rise.clamp(max=4), point], dim=1)
    signal = (inputs[:, :1] + INTENSITY_OFFSET / 2).log() + 1
    if stage == "breast":
        return signal
    polarity = inputs[:, 1:2]
    features = [signal, polarity, signal * polarity]
    if inputs.shape[1] > 2:
        neighbors, depth = (inputs[:, 2:4] + INTENSITY_OFFSET / 2).log() + 1, inputs[:, 4:]
        local_mean = _sum_box(signal) / _sum_box(torch.ones_like(signal))
        features += [2 * (neighbors - signal), 4 * (depth - 0.75), 4 * (signal - local_mean)]
    return torch.cat(features, dim=1)


def _sum_box(image: Tensor) -> Tensor:
    """Sum each pixel's box. In ONNX Runtime, average pooling would take a quarter of the network's time."""
    kernel, radius = torch.ones(1, 1, 1, LOCAL_MEAN_PIXELS, device=image.device), LOCAL_MEAN_PIXELS // 2
    return F.conv2d(F.conv2d(image, kernel, padding=(0, radius)), kernel.mT, padding=(radius, 0))
