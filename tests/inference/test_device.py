"""Requesting a GPU on a machine without one."""

import onnxruntime
import pytest

import lobule
from lobule.analysis.models import Models
from lobule.inference import device
from lobule.inference.session import open_session

pytestmark = pytest.mark.skipif(
    "CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="this machine may have a GPU"
)


@pytest.fixture(autouse=True)
def clear_probe_cache():
    device._diagnose_cuda.cache_clear()
    yield
    device._diagnose_cuda.cache_clear()


@pytest.mark.parametrize("name", ["ultrasound-lesion", "dce-lesion"])
def test_cuda_with_cpu_build_names_package_to_install(name):
    with pytest.raises(lobule.LobuleError, match=r"^no GPU can be used: .* onnxruntime-gpu"):
        lobule.load_model(name, device="cuda")


@pytest.mark.filterwarnings("ignore")
def test_cuda_that_does_not_start_is_rejected(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: device.PROVIDERS["cuda"])
    with pytest.raises(lobule.LobuleError, match="CUDA does not start"):
        Models(device="cuda")


def test_unknown_device_is_rejected():
    with pytest.raises(lobule.LobuleError, match="cuda for a GPU"):
        Models(device="cuda0")


def test_probe_graph_is_valid():
    session = onnxruntime.InferenceSession(device.PROBE_GRAPH, providers=device.get_providers("cpu"))
    assert session.run(None, {"x": [-1.0]})[0].tolist() == [0]


def test_open_session_disables_fallback_on_the_cpu(monkeypatch):
    options = {}
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *_, **keywords: options.update(keywords))
    open_session(device.PROBE_GRAPH, (), threads=1)
    assert options["enable_fallback"] == 0
