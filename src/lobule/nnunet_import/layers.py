"""ONNX layers for volumes, built from 2D images.

ONNX Runtime's fast convolutions are 2D only, so a 3D one is written as a sum of them. A volume's slices are
assigned round-robin to shards, each a batch of images. A slice's neighbors are then the same image of the
adjacent shards, so nothing is shifted or padded, and each shard is small enough to stay in the cache.
Winograd's method then halves the products, across the slices or else down the rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lobule.core.grid import Array
from lobule.inference.session import name_inputs

# Winograd's F(4, 3), at the points 0, ±1, ±2 and infinity: four outputs from six products, not twelve.
POWERS = np.vstack([np.vander([0, 1, -1, 2, -2], 6, increasing=True), np.eye(6)[-1]])
INPUT_TRANSFORM = np.linalg.inv(POWERS).T.round(12)
KERNEL_TRANSFORM = np.vstack([POWERS[:-1, :3], np.eye(3)[-1]])
OUTPUT_TRANSFORM = np.vstack([POWERS[:-1, :4], np.eye(4)[-1]]).T
MIN_WINOGRAD_CHANNELS = 16  # with fewer channels, the transforms cost more than they save
MIN_WINOGRAD_ROWS = 32  # with fewer rows, so does reading twice the weights


class Tensor(NamedTuple):
    shards: list[str]  # slice i is in shards[i % len(shards)]
    channels: int
    size: tuple[int, ...]  # slices, rows, columns

    @property
    def shape(self) -> list[int]:
        return [self.size[0], self.channels, *self.size[1:]]


class GraphBuilder:
    """A graph under construction. Kernels are laid out as PyTorch's, with three spatial axes."""

    def __init__(self, channels: int, size: Sequence[int], shard_count: int) -> None:
        """`shard_count` is the product of the strides across slices, so the deepest level has one shard."""
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._batch = size[0] // shard_count
        self._name = tensor_name = next(iter(name_inputs([np.empty(0)])))
        input_shards = [
            self._add_node("Slice", tensor_name, [first], [size[0]], [0], [shard_count])
            for first in range(shard_count)
        ]
        self.input = Tensor(input_shards, channels, tuple(size))

    def add_convolution(
        self, x: Tensor, kernel: Array, bias: Array, stride: Sequence[int] = (1, 1, 1)
    ) -> Tensor:
        if max(stride) == 1 and min(kernel.shape[:2]) >= MIN_WINOGRAD_CHANNELS:
            if kernel.shape[2] == 3 and len(x.shards) % 4 == 0:
                return self._convolve_winograd_slices(x, kernel, bias)
            if kernel.shape[2:4] == (1, 3) and x.size[1] % 4 == 0 and x.size[1] >= MIN_WINOGRAD_ROWS:
                return self._convolve_winograd_rows(x, kernel, bias)
        radius, *margins = ((width - 1) // 2 for width in kernel.shape[2:])
        taps, offset = (
            [self._add_constant(tap) for tap in np.moveaxis(kernel, 2, 0)],
            self._add_constant(bias),
        )
        shards = []
        for center in range(0, len(x.shards), stride[0]):
            total = ""
            for index, tap in enumerate(taps, center - radius):
                operand = self._get_shard(x, index), tap, *([] if total else [offset])
                term = self._add_node("Conv", *operand, pads=margins * 2, strides=stride[1:])
                total = self._add_node("Add", term, total) if total else term
            shards.append(total)
        return Tensor(shards, len(kernel), _divide_size(x.size, stride))

    def _convolve_winograd_slices(self, x: Tensor, kernel: Array, bias: Array) -> Tensor:
        windows = [
            [self._get_shard(x, first + index) for index in range(-1, 5)]
            for first in range(0, len(x.shards), 4)
        ]
        blocks = self._apply_winograd(windows, np.moveaxis(kernel, 2, 0), bias, x.size[1:])
        shards = [self._add_node("Gather", block, index, axis=1) for block in blocks for index in range(4)]
        return Tensor(shards, len(kernel), x.size)

    def _convolve_winograd_rows(self, x: Tensor, kernel: Array, bias: Array) -> Tensor:
        _, rows, columns = x.size
        padded = self._map_shards("Pad", x, self._add_constant([0, 0, 1, 0] * 2)).shards
        windows = [
            [self._add_node("Slice", shard, [row], [row + rows - 3], [2], [4]) for row in range(6)]
            for shard in padded
        ]
        blocks = self._apply_winograd(windows, np.moveaxis(kernel, 3, 0), bias, (rows // 4, columns))
        interleaved = self._map_shards("Transpose", Tensor(blocks, len(kernel), x.size), perm=[0, 2, 3, 1, 4])
        return self._map_shards("Reshape", interleaved, self._add_constant([-1, *interleaved.shape[1:]]))

    def _apply_winograd(
        self, windows: list[list[str]], taps: Array, bias: Array, plane: Sequence[int]
    ) -> list[str]:
        """From each six neighbours, the middle four's outputs: (images, 4, channels, *plane)."""
        kernel = self._add_constant(np.concatenate(np.tensordot(KERNEL_TRANSFORM, taps, 1)))
        # The product at the point 1 goes once into every output.
        offset = self._add_constant(np.outer(np.eye(6)[1], bias).ravel())
        pads = [(width - 1) // 2 for width in taps.shape[3:]] * 2

        def apply_transform(matrix: Array, name: str, shape: list[int]) -> str:
            flat = self._add_node("Reshape", name, [self._batch, 6, -1])
            return self._add_node(
                "Reshape", self._add_node("MatMul", matrix, flat), [self._batch, *shape, *plane]
            )

        transformed = [
            apply_transform(INPUT_TRANSFORM, self._add_node("Concat", *window, axis=1), [-1])
            for window in windows
        ]
        return [
            apply_transform(
                OUTPUT_TRANSFORM,
                self._add_node("Conv", transformed_window, kernel, offset, pads=pads, group=6),
                [4, -1],
            )
            for transformed_window in transformed
        ]

    def add_transposed_convolution(self, x: Tensor, kernel: Array, bias: Array) -> Tensor:
        """A transposed convolution whose stride is its kernel."""
        taps, offset = (
            [self._add_constant(tap) for tap in np.moveaxis(kernel, 2, 0)],
            self._add_constant(bias),
        )
        shards = [
            self._add_node("ConvTranspose", shard, tap, offset, strides=kernel.shape[3:])
            for shard in x.shards
            for tap in taps
        ]
        return Tensor(shards, len(bias), tuple(np.multiply(x.size, kernel.shape[2:]).tolist()))

    def add_average_pool(self, x: Tensor, stride: Sequence[int]) -> Tensor:
        planes = self._map_shards("AveragePool", x, kernel_shape=stride[1:], strides=stride[1:]).shards
        groups = [planes[first : first + stride[0]] for first in range(0, len(planes), stride[0])]
        return Tensor(
            [self._add_node("Mean", *group) for group in groups], x.channels, _divide_size(x.size, stride)
        )

    def add_instance_norm(self, x: Tensor, scale: Array, shift: Array, epsilon: float) -> Tensor:
        if x.size[0] == 1:
            return self._map_shards(
                "InstanceNormalization", x, *map(self._add_constant, (scale, shift)), epsilon=epsilon
            )
        centered = self._map_shards("Sub", x, self._average_slices(self._map_shards("GlobalAveragePool", x)))
        variance = self._average_slices(
            self._map_shards(
                "GlobalAveragePool", self._map_shards("Pow", centered, self._add_constant(np.array(2)))
            )
        )
        spread = self._add_node("Sqrt", self._add_node("Add", variance, np.array(epsilon)))
        scaled = self._map_shards("Mul", centered, self._add_node("Div", scale[:, None, None], spread))
        return self._map_shards("Add", scaled, self._add_constant(shift[:, None, None]))

    def add_activation(self, x: Tensor, slope: float) -> Tensor:
        return self._map_shards("LeakyRelu", x, alpha=slope)

    def add_sum(self, first: Tensor, second: Tensor) -> Tensor:
        pairs = zip(first.shards, second.shards, strict=True)
        return first._replace(shards=[self._add_node("Add", *pair) for pair in pairs])

    def add_concatenation(self, first: Tensor, second: Tensor) -> Tensor:
        shards = [
            self._add_node("Concat", *pair, axis=1) for pair in zip(first.shards, second.shards, strict=True)
        ]
        return Tensor(shards, first.channels + second.channels, first.size)

    def serialize_graph(self, output: Tensor) -> bytes:
        tensor_name = self._add_node(
            "Reshape", self._add_node("Concat", *output.shards, axis=1), output.shape
        )
        ends = [
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, end.shape)]
            for name, end in ((self._name, self.input), (tensor_name, output))
        ]
        graph = helper.make_graph(self._nodes, "nnunet", ends[0], ends[1], self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return model.SerializeToString()

    def _get_shard(self, x: Tensor, index: int) -> str:
        """An `index` out of range wraps around, shifted by one image, with zeros beyond the volume."""
        wrap_count, index = divmod(index, len(x.shards))
        if not wrap_count:
            return x.shards[index]
        before, after = max(0, -wrap_count), max(0, wrap_count)
        padded = self._add_node("Pad", x.shards[index], [before, 0, 0, 0, after, 0, 0, 0])
        return self._add_node("Slice", padded, [after], [after + self._batch], [0])

    def _average_slices(self, x: Tensor) -> str:
        return self._add_node("ReduceMean", self._add_node("Concat", *x.shards, axis=0), axes=[0])

    def _map_shards(self, kind: str, x: Tensor, *others: str, **attributes: Any) -> Tensor:
        return x._replace(shards=[self._add_node(kind, shard, *others, **attributes) for shard in x.shards])

    def _add_node(self, kind: str, *inputs: str | Array | list[int] | int, **attributes: Any) -> str:
        names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in inputs]
        self._nodes.append(helper.make_node(kind, names, [f"n{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def _add_constant(self, operand: Array | list[int] | int) -> str:
        values = np.asarray(operand, np.int64 if isinstance(operand, list | int) else np.float32)
        self._constants.append(numpy_helper.from_array(values, f"c{len(self._constants)}"))
        return self._constants[-1].name


def _divide_size(size: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-length // step) for length, step in zip(size, stride, strict=True))
