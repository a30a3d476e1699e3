"""Rows that compare with hardware limits: arithmetic, file reading and compression."""

import math
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime
from inputs import BenchmarkInputs
from table import BenchmarkRow
from timing import time_call
from zlib_ng import zlib_ng

import lobule
from lobule.core.grid import Array
from lobule.core.parallel import get_core_count, map_ordered
from lobule.inference.session import open_session
from lobule.io.sources import Source
from lobule.io.volumes import GZIP_LEVEL, encode_nifti, read_volume
from lobule.models.card import Stage
from lobule.models.store import ModelDirectory, list_bundled_models

PRODUCT_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
MATRIX_SIZE = 1024
DEFAULT_INPUT_SHAPES = {2: (192, 192), 3: (64, 128, 128)}  # for networks that take any size


def _time_graph(graph: bytes, size: int | None, feed: dict[str, Array]) -> float:
    session = open_session(graph, [size] if size else (), threads=1)
    return min(time_call(lambda _: session.run(None, feed), 1) for _ in range(6))


@cache
def measure_peak_flops() -> float:
    """Return the FLOP/s of one core in ONNX Runtime's float32 matrix product."""
    matrix = f"float[{MATRIX_SIZE}, {MATRIX_SIZE}]"
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({matrix} a) => ({matrix} b) {{ b = MatMul(a, a) }}'
    feed = {"a": np.random.default_rng(0).random((MATRIX_SIZE, MATRIX_SIZE), np.float32)}
    return 2 * MATRIX_SIZE**3 / _time_graph(onnx.parser.parse_model(text).SerializeToString(), None, feed)


def count_flops(graph: bytes, feed: dict[str, Array]) -> int:
    """Return twice the multiplication count of the convolutions and matrix products of `graph`."""
    model = onnx.load_from_string(graph)
    nodes = [node for node in model.graph.node if node.op_type in PRODUCT_OPERATORS]
    names = list({name for node in nodes for name in (*node.input[:2], node.output[0])})
    for name in names:
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}/size"]))
        model.graph.output.append(
            onnx.helper.make_tensor_value_info(f"{name}/size", onnx.TensorProto.INT64, None)
        )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    shapes = dict(zip(names, session.run([f"{name}/size" for name in names], feed), strict=True))
    total = 0
    for node in nodes:
        input_shape, weight_shape, output_shape = (
            shapes[name].tolist() for name in (*node.input[:2], node.output[0])
        )
        element_count = math.prod(input_shape if node.op_type == "ConvTranspose" else output_shape)
        total += (
            2 * element_count * (math.prod(weight_shape[1:]) if "Conv" in node.op_type else input_shape[-1])
        )
    return total


def measure_network(directory: ModelDirectory, stage: Stage, row: BenchmarkRow) -> None:
    graph, size = directory.read_file(stage.graphs[0]), getattr(stage.preprocessing, "size", None)
    (graph_input,) = open_session(graph, [size] if size else (), threads=1).get_inputs()
    shape = (size, size) if size else DEFAULT_INPUT_SHAPES[len(graph_input.shape) - 2]
    feed = {graph_input.name: np.random.default_rng(0).random((1, graph_input.shape[1], *shape), np.float32)}
    flops = count_flops(graph, feed)
    row.input = f"{'×'.join(map(str, shape[::-1]))}, {flops / 1e9:.2g} GFLOP"
    row.warm_s = _time_graph(graph, size, feed)
    row.peer, row.peer_s = (
        f"Matrix product at {measure_peak_flops() / 1e9:.0f} GFLOP/s",
        flops / measure_peak_flops(),
    )


def create_ceiling_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    for name in list_bundled_models():
        directory = ModelDirectory.open(name)
        for stage in directory.card.stages:
            yield BenchmarkRow(
                f"Network `{name}`, {stage.name}, one core", "", partial(measure_network, directory, stage)
            )

    def list_volumes() -> list:
        return [
            volume
            for series in lobule.read(inputs.prepare_study_copies(1)).series
            for volume in series.volumes
        ]

    def measure_reading(row: BenchmarkRow) -> None:
        paths = list(inputs.prepare_study_copies(1).rglob("*.dcm"))
        row.warm_s = time_call(lambda _: [volume.load().array.size for volume in list_volumes()])
        row.peer_s = time_call(lambda _: [len(path.read_bytes()) for path in paths])
        row.peer = (
            f"Reading the {sum(path.stat().st_size for path in paths) / 1e6:.0f} MB from the page cache"
        )

    def measure_conversion(row: BenchmarkRow) -> None:
        arrays = [volume.load().array.tobytes() for volume in list_volumes()]
        compress = partial(zlib_ng.compress, level=GZIP_LEVEL)
        row.warm_s = time_call(
            lambda output_directory: lobule.convert(inputs.prepare_study_copies(1), output_directory), 1
        )
        row.peer_s = time_call(lambda _: list(map_ordered(compress, arrays)), 1)
        row.peer = (
            f"zlib-ng on the {sum(map(len, arrays)) / 1e6:.0f} MB of voxels, {get_core_count()} threads"
        )

    def measure_decompression(row: BenchmarkRow) -> None:
        content = encode_nifti(lobule.read(inputs.prepare_study_copies(1)).phases[1].volume.load())
        (path := inputs.root / "phase.nii.gz").write_bytes(content)
        row.warm_s = time_call(lambda _: read_volume(Source(path)))
        row.peer, row.peer_s = (
            "zlib-ng's inflation",
            time_call(lambda _: zlib_ng.decompress(content, wbits=31)),
        )

    yield BenchmarkRow("DICOM to arrays", "`siemens_axial`'s images", measure_reading)
    yield BenchmarkRow("DICOM to NIfTI", "`siemens_axial`'s images", measure_conversion)
    yield BenchmarkRow("NIfTI to an array", "one of its phases", measure_decompression)
