"""Export of a PyTorch network to an ONNX graph that is verified against it."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from lobule.core.errors import ModelError
from lobule.core.grid import Array
from lobule.inference.session import name_inputs, open_session
from lobule.training.strategy import ExportGraph

MAX_PROBABILITY_DIFFERENCE = 2e-3
MIN_FLOAT16_ELEMENTS = 1024  # Smaller tensors stay in float32.


def compact_weights(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Round large weights to float16 in place, which halves the files, and return all weights for saving."""
    weights = {
        name: value.half() if value.is_floating_point() and value.numel() >= MIN_FLOAT16_ELEMENTS else value
        for name, value in network.state_dict().items()
    }
    network.load_state_dict(weights)
    return {name: value.cpu().contiguous() for name, value in weights.items()}


def export_onnx(source: ExportGraph) -> tuple[bytes, float]:
    """Export a network.

    Returns:
        The serialized graph, and the largest difference between its probabilities and PyTorch's.

    Raises:
        ModelError: That difference exceeds `MAX_PROBABILITY_DIFFERENCE`.
    """
    network, traced_inputs = source.network.cpu().eval(), source.sample_inputs[0]
    input_names, file = list(name_inputs(traced_inputs)), io.BytesIO()
    axis_names = ("depth", "height", "width")[2 - traced_inputs[0].ndim :]
    dynamic_axes = {
        input_name: {axis: f"{axis_name}{index or ''}" for axis, axis_name in enumerate(axis_names, 2)}
        for index, input_name in enumerate(input_names)
    }
    # Tracing is ten times faster than torch.export. The comparison below detects its errors.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            tuple(map(torch.from_numpy, traced_inputs)),
            file,  # type: ignore[arg-type]
            input_names=input_names,
            output_names=list(source.output_names),
            dynamic_axes=dynamic_axes if source.dynamic_size else None,
            dynamo=False,
            do_constant_folding=False,  # Folded weights would not be exact in float16.
        )
    model = onnx.load_from_string(file.getvalue())
    _store_as_float16(model.graph)
    graph: bytes = model.SerializeToString()
    difference = max(_compute_difference(network, graph, inputs) for inputs in source.sample_inputs)
    if not difference <= MAX_PROBABILITY_DIFFERENCE:
        raise ModelError(
            f"ONNX and PyTorch differ by {difference:.4f} in probability; "
            f"the maximum is {MAX_PROBABILITY_DIFFERENCE}"
        )
    return graph, difference


def _store_as_float16(graph: onnx.GraphProto) -> None:
    """Arithmetic stays in float32: ONNX Runtime folds the casts when it loads the graph."""
    for tensor in graph.initializer:
        values, name = numpy_helper.to_array(tensor), tensor.name
        if values.dtype == np.float32 and values.size >= MIN_FLOAT16_ELEMENTS:
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
            cast = onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)


@torch.no_grad()
def _compute_difference(network: torch.nn.Module, graph: bytes, inputs: Sequence[Array]) -> float:
    onnx_outputs = open_session(graph, (), threads=1).run(None, name_inputs(inputs))
    torch_outputs = network(*map(torch.from_numpy, inputs))
    if not isinstance(torch_outputs, tuple):
        torch_outputs = (torch_outputs,)
    return max(
        float((expected.sigmoid() - torch.from_numpy(actual).sigmoid()).abs().max())
        for expected, actual in zip(torch_outputs, onnx_outputs, strict=True)
    )
