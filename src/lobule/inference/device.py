"""Selecting ONNX Runtime execution providers."""

from functools import cache

import onnxruntime

from lobule.core.errors import InputError

PROVIDERS = {"cpu": ["CPUExecutionProvider"], "cuda": ["CUDAExecutionProvider", "CPUExecutionProvider"]}
# An ONNX graph of one Relu.
PROBE_GRAPH = bytes.fromhex(
    "08083a330a0c0a0178120179220452656c751201675a0f0a0178120a0a080801"
    "12040a020801620f0a0179120a0a08080112040a02080142040a001011"
)


def get_providers(device: str) -> list[str]:
    """Return the execution providers for `device`.

    Raises:
        InputError: If `device` is unknown or unavailable. ONNX Runtime would fall back on the CPU.
    """
    if device not in PROVIDERS:
        raise InputError(f"there is no device '{device}'; choose cpu, or cuda for a GPU")
    if device == "cuda" and (problem := _diagnose_cuda()):
        raise InputError(f"no GPU can be used: {problem}, or use --device cpu (device='cpu')")
    return PROVIDERS[device]


@cache
def _diagnose_cuda() -> str | None:
    """Return why CUDA cannot be used, or None if it can."""
    providers = PROVIDERS["cuda"]
    if providers[0] not in onnxruntime.get_available_providers():
        return "this ONNX Runtime has no CUDA support; install onnxruntime-gpu in place of onnxruntime"
    # The GPU build offers CUDA on any machine, so only a session can tell.
    onnxruntime.set_default_logger_severity(4)
    try:
        active_providers = onnxruntime.InferenceSession(
            PROBE_GRAPH, providers=providers, enable_fallback=0
        ).get_providers()
    except Exception:
        active_providers = []
    if providers[0] not in active_providers:
        return "CUDA does not start; check that nvidia-smi lists a GPU and that CUDA and cuDNN are installed"
    return None
