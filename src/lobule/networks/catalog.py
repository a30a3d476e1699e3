"""The published networks, their ablations and their baselines, each as a composition of blocks."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from lobule.core.errors import InputError
from lobule.networks.architecture import Architecture
from lobule.networks.blocks.attention import AttentionGate, DynamicReLU, ResidualScab
from lobule.networks.blocks.convolution import BlockFactory, ConvolutionFactory, Dense, MultiScale, Residual
from lobule.networks.blocks.transformer import Transformer
from lobule.networks.blocks.upsampling import (
    create_sub_pixel_convolution,
    create_transposed_convolution,
    create_up_convolution,
)
from lobule.networks.encoders import AlexNetEncoder, BlockEncoder, Encoder, ImageSkipEncoder, create_backbone
from lobule.networks.fusion_classifier import FusionClassifier, VotingClassifier
from lobule.networks.unet import DecoderConfig, UNet, create_mask_head, resize_like

BATCH_NORM = ConvolutionFactory(norm="batch")
GROUP_NORM = ConvolutionFactory(norm="group")
DEFAULT_WIDTHS = (32, 64, 128, 256, 512)


def _build_symmetric_unet(encoder: Encoder, decoder: DecoderConfig) -> UNet:
    return UNet(encoder, encoder.widths[::-1], decoder)


def _build_tr_imunet(
    settings: Architecture,
    channels: int,
    activation: Literal["relu", "dy-relu", "idy-relu"] = "relu",
    transformer: bool = False,
    mspcf: bool = False,
) -> UNet:
    factory = GROUP_NORM
    if activation != "relu":
        dynamic = partial(DynamicReLU, improved=activation == "idy-relu", reduction=settings.reduction or 8)
        factory = ConvolutionFactory(norm="group", activation=dynamic)

    def create_level(in_channels: int, out_channels: int) -> nn.Module:
        fusion = [MultiScale(out_channels, GROUP_NORM, average=True)] if mspcf else []
        return nn.Sequential(factory.create_double_unit(in_channels, out_channels), *fusion)

    def create_bottleneck(in_channels: int, out_channels: int) -> nn.Module:
        attention = [Transformer(out_channels, settings.layers, settings.heads or 8)] if transformer else []
        return nn.Sequential(GROUP_NORM.create_unit(in_channels, out_channels), *attention)

    widths = settings.scale_widths(32, 64, 128, 256, 128)
    encoder = BlockEncoder(channels, widths, [*[create_level] * 4, create_bottleneck])
    return _build_symmetric_unet(encoder, DecoderConfig(factory.create_double_unit))


def _build_block_unet(
    settings: Architecture, channels: int, block: BlockFactory, gate: BlockFactory | None = None
) -> UNet:
    encoder = BlockEncoder(channels, settings.scale_widths(*DEFAULT_WIDTHS), [block] * 5)
    return _build_symmetric_unet(encoder, DecoderConfig(block, create_transposed_convolution, gate=gate))


def _build_v_net(settings: Architecture, channels: int) -> UNet:
    factory = ConvolutionFactory(norm="batch", activation=nn.PReLU)
    blocks = [partial(Residual, factory=factory, kernel=5, depth=depth) for depth in (1, 2, 3, 3, 3)]
    decoder_blocks = iter(blocks[-2::-1])  # The decoder mirrors the encoder's depths.

    def create_downsampling(width: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(width, width, 2, 2), nn.PReLU(width))

    def create_decoder_level(in_channels: int, out_channels: int) -> nn.Module:
        return next(decoder_blocks)(in_channels, out_channels)

    encoder = BlockEncoder(channels, settings.scale_widths(16, 32, 64, 128, 256), blocks, create_downsampling)
    return _build_symmetric_unet(encoder, DecoderConfig(create_decoder_level, create_transposed_convolution))


def _build_res_scab_unet(settings: Architecture, channels: int, in_encoder: bool = False) -> UNet:
    rscab = partial(ResidualScab, reduction=settings.reduction or 16)
    residual = partial(Residual, factory=BATCH_NORM)

    def create_level(block: BlockFactory, in_channels: int, out_channels: int) -> nn.Module:
        return nn.Sequential(
            block(in_channels, out_channels), MultiScale(out_channels, BATCH_NORM, average=False)
        )

    encoder_level = partial(create_level, rscab if in_encoder else residual)
    encoder = BlockEncoder(channels, settings.scale_widths(*DEFAULT_WIDTHS), [encoder_level] * 5)
    skip = nn.Identity if in_encoder else rscab
    decoder = DecoderConfig(partial(create_level, residual), create_transposed_convolution, skip)
    return _build_symmetric_unet(encoder, decoder)


def _build_fcn(settings: Architecture, channels: int) -> UNet:
    """AlexNet's convolutions; the scores of its last two levels are added, as in FCN-16s."""
    *widths, top_width = settings.scale_widths(64, 192, 384, 256, 256, 1024)
    decoder = DecoderConfig(nn.Identity, skip=BATCH_NORM.create_convolution, is_additive=True)
    return UNet(AlexNetEncoder(channels, widths, top_width), [2, 2], decoder)


class MNet(UNet):
    """M-Net: each encoder level also receives the image, and each decoder level predicts a mask."""

    def __init__(self, settings: Architecture, channels: int) -> None:
        widths, block = settings.scale_widths(*DEFAULT_WIDTHS), BATCH_NORM.create_double_unit
        encoder = BlockEncoder(channels, widths, [block] * 5, pyramid=True)
        super().__init__(encoder, widths[::-1], DecoderConfig(block, create_transposed_convolution))
        self.side_heads = nn.ModuleList(create_mask_head(width) for width in widths[-2:0:-1])

    def forward(self, inputs: Tensor) -> Tensor:
        logits, decoded = self.decode(inputs.contiguous(memory_format=torch.channels_last))
        side_logits = [
            resize_like(head(decoded[level]).float(), inputs) for level, head in enumerate(self.side_heads, 1)
        ]
        return torch.stack([logits, *side_logits]).mean(dim=0)


def _build_backbone_unet(
    settings: Architecture, channels: int, upsampling: BlockFactory | None = None
) -> UNet:
    encoder = ImageSkipEncoder(create_backbone(settings.backbone, channels), channels)
    widths = settings.scale_widths(256, 128, 64, 32, 16)[1 - len(encoder.widths) :]
    decoder = DecoderConfig(BATCH_NORM.create_double_unit, upsampling, smooth=False)
    return UNet(encoder, [encoder.widths[-1], *widths], decoder)


def _build_density_unet(settings: Architecture, channels: int) -> UNet:
    block = ConvolutionFactory(norm="none").create_double_unit
    encoder = BlockEncoder(channels, settings.scale_widths(64, 128, 256, 512, 1024), [block] * 5)
    return _build_symmetric_unet(encoder, DecoderConfig(block, create_up_convolution, smooth=False))


NETWORK_BUILDERS: dict[str, Callable[[Architecture, int], nn.Module]] = {
    "unet": _build_tr_imunet,
    "dy-unet": partial(_build_tr_imunet, activation="dy-relu"),
    "iunet": partial(_build_tr_imunet, activation="idy-relu"),
    "tr-unet": partial(_build_tr_imunet, transformer=True),
    "tr-iunet": partial(_build_tr_imunet, activation="idy-relu", transformer=True),
    "tr-imunet": partial(_build_tr_imunet, activation="idy-relu", transformer=True, mspcf=True),
    "v-net": _build_v_net,
    "resunet": partial(_build_block_unet, block=partial(Residual, factory=BATCH_NORM)),
    "denseunet": partial(_build_block_unet, block=partial(Dense, factory=BATCH_NORM)),
    "attention-unet": partial(_build_block_unet, block=BATCH_NORM.create_double_unit, gate=AttentionGate),
    "res-scab-unet": _build_res_scab_unet,
    "rscab-encoder-unet": partial(_build_res_scab_unet, in_encoder=True),
    "fcn": _build_fcn,
    "m-net": MNet,
    "su-net": partial(_build_backbone_unet, upsampling=create_sub_pixel_convolution),
    "backbone-unet": _build_backbone_unet,
    "density-unet": _build_density_unet,
    "fms-pcnn": FusionClassifier,
    "decision-fusion": VotingClassifier,
}


def build_network(settings: Architecture, channels: int) -> nn.Module:
    """Create a randomly initialized network. Nothing is downloaded.

    Args:
        settings: The network's name and size.
        channels: The number of input sequences.

    Returns:
        A classifier, which takes one tensor for each sequence, or a U-Net, which takes them concatenated.

    Raises:
        InputError: `heads` does not divide 8, or the backbone is unknown.
    """
    if 8 % (settings.heads or 8):
        raise InputError(f"expected 1, 2, 4 or 8 heads, found {settings.heads}")
    network = NETWORK_BUILDERS[settings.name](settings, channels)
    for name, weight in network.named_parameters():
        if name.startswith(("mask_head", "side_heads")) and name.endswith("bias"):
            nn.init.constant_(weight, settings.starting_logit)
    if not settings.has_backbone:
        for name, layer in network.named_modules():
            # With fan-out initialization, a gate with one output channel would start saturated.
            if isinstance(layer, nn.Conv2d) and layer.out_channels > 1 and "head" not in name:
                nn.init.kaiming_normal_(layer.weight, mode="fan_out" if "scab" in settings.name else "fan_in")
    return network
