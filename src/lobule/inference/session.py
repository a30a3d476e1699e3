"""Creating ONNX Runtime sessions."""

import os
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import onnxruntime

from lobule.core.grid import Array
from lobule.inference.device import get_providers

onnxruntime.disable_telemetry_events()


@cache
def _register_shared_arena() -> None:
    allocator_type = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory_info = onnxruntime.OrtMemoryInfo("Cpu", allocator_type, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory_info, onnxruntime.OrtArenaCfg({}))


def open_session(
    graph: bytes, sizes: Collection[int], threads: int, device: str = "cpu", tiled: bool = False
) -> onnxruntime.InferenceSession:
    """Create a session that runs on `device` or fails.

    Args:
        graph: A serialized ONNX model.
        sizes: Each input height and width, in pixels, that will be used. Empty if they vary freely.
        threads: The number of threads for one call.
        device: `cpu` or `cuda`.
        tiled: Whether the inputs are nnU-Net tiles, whose sessions share one memory arena.

    Raises:
        InputError: If `device` is unknown or unavailable.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # A graph may reference external weight files. No checksum covers those, so disable their lookup.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    # With variable input sizes, an arena would retain the memory of the largest input.
    options.enable_cpu_mem_arena = bool(sizes)
    if tiled:
        # A tile needs gigabytes, and page faults cost as much as the arithmetic, so folds share one arena.
        _register_shared_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.enable_mem_pattern = False
    if len(sizes) == 1:
        # Fixed dimensions let the graph's shape arithmetic be constant-folded at load time.
        for dimension in ("height", "width"):
            options.add_free_dimension_override_by_name(dimension, *sizes)
    # Without enable_fallback=0, a provider's failure prints to standard output and retries on the CPU.
    return onnxruntime.InferenceSession(graph, options, providers=get_providers(device), enable_fallback=0)


def name_inputs(inputs: Sequence[Array]) -> dict[str, Array]:
    """Key `inputs` by a graph's input names: `inputs`, `inputs1`, `inputs2` and so on."""
    return {f"inputs{index or ''}": array for index, array in enumerate(inputs)}


def sigmoid(logits: Array | float) -> Array:
    """Convert logits to probabilities without overflow."""
    return np.asarray(0.5 + 0.5 * np.tanh(np.divide(logits, 2)))
