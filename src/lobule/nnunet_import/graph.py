"""From the weights of nnU-Net's plain or residual U-Net straight to an ONNX graph."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile

import numpy as np

from lobule.core.errors import ModelError
from lobule.core.grid import Array
from lobule.nnunet_import.layers import GraphBuilder, Tensor
from lobule.nnunet_import.plans import Layout

# Aliases of other weights, and weights that only training uses.
IGNORED_WEIGHTS = re.compile(r"^decoder\.(encoder|seg_layers)\.|\.all_modules\.|\.num_batches_tracked$")
UNIT_STRIDE = (1, 1, 1)
SHAPE_MISMATCH_MESSAGE = "its weights do not fit the strides and the patch size in the plans"


def build_graph(weights: Mapping[str, Array], layout: Layout, channels: int, mix: Array) -> bytes:
    """`mix` takes the network's heads to the graph's outputs."""
    return _Unet(weights, layout, channels).build_graph(mix)


class _Unet:
    """Widths, kernels and the number of blocks are inferred from the weights, all of which must be used."""

    def __init__(self, weights: Mapping[str, Array], layout: Layout, channels: int) -> None:
        self._unused_weights, self._layout = dict(weights), layout
        shard_count = math.prod(stride[0] for stride in layout.strides)
        if layout.patch[0] % shard_count:
            raise ModelError(SHAPE_MISMATCH_MESSAGE)
        self._layers = GraphBuilder(channels, layout.patch, shard_count)

    def build_graph(self, mix: Array) -> bytes:
        layers, skips = self._layers, []
        x = self._add_stack("encoder.stem", layers.input) if self._layout.residual else layers.input
        for level, stride in enumerate(self._layout.strides):
            if self._layout.residual:
                for index, block in enumerate(self._iterate_numbered_names(f"encoder.stages.{level}.blocks")):
                    x = self._add_residual_block(block, x, UNIT_STRIDE if index else stride)
            else:
                x = self._add_stack(f"encoder.stages.{level}.0", x, stride)
            skips.append(x)
        for level, skip in enumerate(skips[-2::-1]):
            x = layers.add_transposed_convolution(
                x, *self._pop_kernel(f"decoder.transpconvs.{level}", x, transposed=True)
            )
            if x.size != skip.size:
                raise ModelError(SHAPE_MISMATCH_MESSAGE)
            x = self._add_stack(f"decoder.stages.{level}", layers.add_concatenation(x, skip))
        kernel, bias = self._pop_kernel(f"decoder.seg_layers.{len(skips) - 2}", x)
        if len(kernel) != mix.shape[1]:
            raise ModelError(f"expected {mix.shape[1]} outputs, as in dataset.json, found {len(kernel)}")
        if unexpected := [name for name in self._unused_weights if not IGNORED_WEIGHTS.search(name)]:
            raise ModelError(f"the layer '{unexpected[0]}' is not part of a plain or residual U-Net")
        return layers.serialize_graph(layers.add_convolution(x, np.tensordot(mix, kernel, 1), mix @ bias))

    def _iterate_numbered_names(self, prefix: str) -> Iterator[str]:
        """Always yield `prefix.0`, so that its absence is reported."""
        yield f"{prefix}.0"
        names = (f"{prefix}.{index}" for index in count(1))
        yield from takewhile(
            lambda name: any(key.startswith(f"{name}.") for key in self._unused_weights), names
        )

    def _add_stack(self, prefix: str, x: Tensor, stride: Sequence[int] = UNIT_STRIDE) -> Tensor:
        for index, name in enumerate(self._iterate_numbered_names(f"{prefix}.convs")):
            x = self._add_activation(self._add_unit(name, x, UNIT_STRIDE if index else stride))
        return x

    def _add_residual_block(self, prefix: str, x: Tensor, stride: Sequence[int]) -> Tensor:
        y = self._add_unit(
            f"{prefix}.conv2", self._add_activation(self._add_unit(f"{prefix}.conv1", x, stride))
        )
        if pooled := max(stride) > 1:
            x = self._layers.add_average_pool(x, stride)
        if x.channels != y.channels:
            x = self._add_unit(f"{prefix}.skip.{int(pooled)}", x)
        return self._add_activation(self._layers.add_sum(x, y))

    def _add_unit(self, prefix: str, x: Tensor, stride: Sequence[int] = UNIT_STRIDE) -> Tensor:
        """A convolution and its normalization."""
        kernel, bias = self._pop_kernel(f"{prefix}.conv", x)
        scale = self._unused_weights.pop(f"{prefix}.norm.weight", np.ones_like(bias))
        shift = self._unused_weights.pop(f"{prefix}.norm.bias", np.zeros_like(bias))
        if f"{prefix}.norm.running_var" not in self._unused_weights:
            y = self._layers.add_convolution(x, kernel, bias, stride)
            return self._layers.add_instance_norm(y, scale, shift, self._layout.epsilon)
        # Stored statistics fold into the convolution.
        scale = scale / np.sqrt(self._unused_weights.pop(f"{prefix}.norm.running_var") + self._layout.epsilon)
        bias = (bias - self._unused_weights.pop(f"{prefix}.norm.running_mean")) * scale + shift
        return self._layers.add_convolution(x, kernel * scale.reshape(-1, 1, 1, 1, 1), bias, stride)

    def _add_activation(self, x: Tensor) -> Tensor:
        return self._layers.add_activation(x, float(self._layout.slope))

    def _pop_kernel(self, prefix: str, x: Tensor, transposed: bool = False) -> tuple[Array, Array]:
        if (kernel := self._unused_weights.pop(f"{prefix}.weight", None)) is None:
            raise ModelError(f"it lacks the layer '{prefix}', so it is not the network in the plans")
        inputs, outputs = kernel.shape[:2] if transposed else kernel.shape[1::-1]
        if inputs != x.channels:
            raise ModelError(f"expected the layer '{prefix}' to take {x.channels} channels, found {inputs}")
        bias = self._unused_weights.pop(f"{prefix}.bias", np.zeros(outputs, np.float32))
        return kernel if kernel.ndim == 5 else kernel[:, :, None], bias
