"""Recording a trained stage's intermediate tensors. ONNX returns only outputs, so this runs PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lobule.core.errors import wrap_read_errors
from lobule.core.grid import Array
from lobule.models.store import ModelDirectory
from lobule.networks.architecture import Architecture
from lobule.networks.blocks.attention import DynamicReLU
from lobule.networks.blocks.convolution import MultiScale
from lobule.networks.blocks.transformer import Transformer
from lobule.networks.catalog import build_network
from lobule.networks.encoders import Backbone, BlockEncoder
from lobule.networks.unet import UNet
from lobule.training.run import read_network_weights

ACTIVATION_SAMPLE_COUNT = 3000


@dataclass
class StageActivations:
    """Intermediate tensors for one slice. A feature map is reduced to its mean magnitude over channels.

    Attributes:
        features: Each encoder and decoder level's feature map, by title.
        multi_scale: The input and output of each multi-scale block in the encoder.
        activations: Sampled input and output values of each dynamic ReLU, by title.
        attention: The last transformer layer's weights, averaged over heads: (rows, columns, rows, columns).
    """

    features: dict[str, Array] = field(default_factory=dict)
    multi_scale: list[tuple[Array, Array]] = field(default_factory=list)
    activations: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    attention: Array | None = None


def record_activations(model: ModelDirectory, stage: str, inputs: Sequence[Array]) -> StageActivations:
    """Run a method's `stage` on one slice, whose channels are `inputs`, and return what it computed."""
    settings = Architecture.model_validate(model.card.training.recipe["stages"][stage]["network"])
    network = build_network(settings, len(inputs)).eval()
    with wrap_read_errors(model.path, f"the weights of the stage '{stage}'"):
        network.load_state_dict(read_network_weights(model, stage))
    recorded = StageActivations()
    module_names = {module: name for name, module in network.named_modules()}
    attention_weights: list[Tensor] = []

    def record_levels(title: str, levels: Sequence[Tensor]) -> None:
        for level, features in enumerate(levels, 1):
            recorded.features[f"{title} {level}"] = _compute_magnitude(features)

    def record_module(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        name = module_names[module]
        if isinstance(module, Backbone | BlockEncoder):
            prefix = f"path {int(name.split('.')[1]) + 1}, " if name.startswith("paths.") else ""
            record_levels(f"{prefix}encoder", list(output))
        elif isinstance(module, MultiScale) and name.startswith("encoder."):
            recorded.multi_scale.append((_compute_magnitude(arguments[0]), _compute_magnitude(output)))
        elif isinstance(module, DynamicReLU):
            generator = torch.Generator().manual_seed(0)
            indices = torch.randperm(output.numel(), generator=generator)[:ACTIVATION_SAMPLE_COUNT]
            title = f"{'encoder' if name.startswith('encoder.') else 'decoder'} {name.split('levels.')[1][0]}"
            recorded.activations[title] = (
                arguments[0].flatten()[indices].numpy(),
                output.flatten()[indices].numpy(),
            )
        elif isinstance(module, nn.Softmax):
            attention_weights.append(output[0].mean(dim=0))
        elif isinstance(module, Transformer):
            recorded.attention = attention_weights[-1].reshape(output.shape[2:] * 2).numpy()

    for module in module_names:
        module.register_forward_hook(record_module)
    images = [torch.from_numpy(channel.copy())[None, None] for channel in inputs]
    with torch.no_grad():
        if isinstance(network, UNet):
            record_levels("decoder", network.decode(torch.cat(images, dim=1))[1][1:])
        else:
            network(*images)
    return recorded


def _compute_magnitude(features: Tensor) -> Array:
    return features[0].abs().mean(dim=0).numpy()
