"""The rows that time one step from Python: surface distances, and tiling."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
from inputs import LARGE_SHAPE, BenchmarkInputs, create_scattered_labels, get_simulated_study
from table import BenchmarkRow
from timing import time_call

import lobule
from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.inference.sliding_window import GAUSSIAN_SIGMA_FRACTION, MAX_STEP_FRACTION, Tiles
from lobule.metrics.surface import compute_boundary_distances

Masks = tuple[Array, Array, tuple[float, ...]]


def _create_ball_pair(shape: tuple[int, ...], spacing: tuple[float, ...], radius: float) -> Masks:
    """Return the masks of a ball and of a smaller, offset ball, and `spacing`."""
    axes = [
        (axis - axis.mean()) * step
        for axis, step in zip(np.ogrid[tuple(map(slice, shape))], spacing, strict=True)
    ]
    first, second = (sum((axis - shift * radius) ** 2 for axis in axes) for shift in (0, 0.1))
    return first < radius**2, second < (0.9 * radius) ** 2, spacing


def _create_shifted_pair(mask: Array, grid: Grid) -> Masks:
    return mask > 0, np.roll(mask > 0, (1, 2, 1), (0, 1, 2)), grid.spacing


def _run_surface_distance(first: Array, second: Array, spacing: tuple[float, ...]) -> list[float]:
    import surface_distance

    distances = surface_distance.compute_surface_distances(first, second, spacing)
    robust = [surface_distance.compute_robust_hausdorff(distances, percent) for percent in (100, 95)]
    return [*robust, np.mean(surface_distance.compute_average_surface_distance(distances))]


def _run_monai(first: Array, second: Array, spacing: tuple[float, ...]) -> list[float]:
    """Return the Hausdorff and mean distances of MONAI's sub-voxel surfaces, which equal Lobule's."""
    import torch
    from monai.metrics.utils import get_edge_surface_distance

    pair = map(torch.from_numpy, (first, second))
    _, distances, areas = get_edge_surface_distance(
        *pair, spacing=spacing, use_subvoxels=True, symmetric=True
    )
    means = []
    for directed_distances, area in zip(distances, areas, strict=True):
        weights = area[area > 0]
        means.append(float((directed_distances * weights).sum() / weights.sum()))
    return [max(float(directed_distances.max()) for directed_distances in distances), np.mean(means)]


def _run_monai_hd95(first: Array, second: Array, spacing: tuple[float, ...]) -> None:
    import torch
    from monai.metrics import compute_hausdorff_distance

    pair = (torch.from_numpy(mask)[None, None] for mask in (first, second))
    compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=spacing)


def create_surface_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    grid = Grid((40, 200, 200) if inputs.quick else LARGE_SHAPE, np.diag([0.7, 0.7, 1, 1]))
    cases = {
        "2D lesion": lambda: _create_ball_pair((480, 576), (0.08, 0.08), 5),
        "3D lesion": lambda: _create_ball_pair((96, 256, 256), (2.0, 0.7, 0.7), 15),
        "two breasts": lambda: _create_shifted_pair(
            get_simulated_study().masks["breast"].array, get_simulated_study().masks["breast"].grid
        ),
        "500 lesions in {2}×{1}×{0}".format(*grid.shape): lambda: _create_shifted_pair(
            create_scattered_labels(grid, 500, 2 if inputs.quick else 4), grid
        ),
    }

    def measure_row(masks: Callable[[], Masks], peer: Callable[..., object], row: BenchmarkRow) -> None:
        arguments = masks()
        actual = compute_boundary_distances(*arguments)
        repeats = 1 if inputs.quick else 201 if arguments[0].ndim == 2 else 3
        row.warm_s = time_call(lambda _: compute_boundary_distances(*arguments), repeats)
        # Run the peer's imports before timing.
        peer(*_create_ball_pair((8,) * arguments[0].ndim, arguments[2], 3 * min(arguments[2])))
        values = []
        row.peer_s = time_call(lambda _: values.append(peer(*arguments)), 1 if row.warm_s > 0.5 else repeats)
        if peer is _run_surface_distance:
            np.testing.assert_allclose(actual, values[0], rtol=1e-6)
        elif values[0] is not None:
            np.testing.assert_allclose([actual.hausdorff, actual.mean_distance], values[0], rtol=1e-4)

    peers = {
        "`surface-distance`, equal values": _run_surface_distance,
        "MONAI, only HD95, between voxels": _run_monai_hd95,
    }
    for name, masks in cases.items():
        masks = cache(masks)
        for title, peer in peers.items():
            yield BenchmarkRow("Surface distances", name, partial(measure_row, masks, peer), peer=title)
        if name == "two breasts":
            title = "MONAI, sub-voxel; equal Hausdorff and mean"
            yield BenchmarkRow("Surface distances", name, partial(measure_row, masks, _run_monai), peer=title)


def time_network_calls(function: Callable[[], object]) -> tuple[float, float]:
    """Return the total and ONNX Runtime seconds of `function`, which must run one graph at a time."""
    run, durations = onnxruntime.InferenceSession.run, []

    def run_timed(*arguments: object) -> object:
        start = time.perf_counter()
        outputs = run(*arguments)
        durations.append(time.perf_counter() - start)
        return outputs

    with patch.object(onnxruntime.InferenceSession, "run", run_timed):
        return time_call(lambda _: function(), 1), sum(durations)


def create_tiling_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    shape = (64, 64, 96) if inputs.quick else (96, 128, 128)
    volume = np.random.default_rng(0).random(shape, np.float32)

    def compare_with_network(row: BenchmarkRow, function: Callable[[], object]) -> None:
        row.peer = "Its network alone"
        row.warm_s, row.peer_s = time_network_calls(function)

    def measure_imported(row: BenchmarkRow) -> None:
        from lobule.nnunet_import.convert import import_nnunet

        with tempfile.TemporaryDirectory() as directory:
            import_nnunet(
                inputs.prepare_nnunet_results(32), Path(directory, "model"), exact=True, mirroring=False
            )
            model = lobule.load_model(Path(directory, "model"))
            images = [Image(array, Grid(array.shape, np.eye(4))) for array in (volume[:64, :64, :64], volume)]
            model.predict_logits({"early": images[0]})
            compare_with_network(row, lambda: model.predict_logits({"early": images[1]}))

    def measure_bundled(stage: str, channels: int, row: BenchmarkRow) -> None:
        model = lobule.load_model("mri-breast", threads=1)
        stage_input = np.tile(volume, (channels, 1, 2, 2))
        model.predictors[stage].compute_logits(stage_input[:, :16, :32, :32])
        compare_with_network(row, lambda: model.predictors[stage].compute_logits(stage_input))

    def compare_with_monai(tile_size: int, row: BenchmarkRow) -> None:
        """Time only tiling and blending, with a network of negligible cost."""
        import torch
        from monai.inferers import sliding_window_inference

        channels, tile_shape = np.tile(volume, (1, 2, 2, 2)), (tile_size,) * 3

        def blend_with_lobule() -> Array:
            tiles = Tiles(channels.shape[1:], tile_shape)
            padded = tiles.pad(channels)
            tile_logits = ((tile, np.concatenate([padded[:, *tile]] * 2)) for tile in tiles.all)
            return tiles.blend(tile_logits, np.float32(0))

        def blend_with_monai() -> Array:
            options = {
                "overlap": 1 - MAX_STEP_FRACTION,
                "mode": "gaussian",
                "sigma_scale": GAUSSIAN_SIGMA_FRACTION,
            }
            batch = torch.from_numpy(channels)[None]
            logits = sliding_window_inference(batch, tile_shape, 1, lambda x: torch.cat([x, x], 1), **options)
            return logits[0].numpy()

        np.testing.assert_allclose(blend_with_lobule(), blend_with_monai(), atol=1e-4)
        row.peer = "MONAI's sliding window, equal values"
        row.warm_s = time_call(lambda _: blend_with_lobule(), 9)
        row.peer_s = time_call(lambda _: blend_with_monai(), 9)

    format_shape = "{2}×{1}×{0}".format
    doubled = format_shape(shape[0], 2 * shape[1], 2 * shape[2])
    yield BenchmarkRow("Tiles of an imported nnU-Net", f"{format_shape(*shape)}, 64³ tiles", measure_imported)
    yield BenchmarkRow("Tiles of `mri-breast`", doubled, partial(measure_bundled, "breast", 1))
    yield BenchmarkRow("Slices of `mri-breast`", doubled, partial(measure_bundled, "fgt", 2))
    for tile_size in (128, 64):
        input_name = f"{format_shape(*np.multiply(shape, 2))}, {tile_size}³ tiles"
        yield BenchmarkRow("Tiling and blending alone", input_name, partial(compare_with_monai, tile_size))
