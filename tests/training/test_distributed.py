import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lobule
from lobule.simulation.cohort import simulate_cohort

SETTINGS = [
    f"stages.*.{setting}"
    for setting in (
        *("view.size=32", "network.name=unet", "network.width=0.06", "optimisation.batch=5"),
        *("optimisation.steps=4", "optimisation.validate_every=4", "optimisation.precision=float32"),
        *("optimisation.optimiser=sgd", "optimisation.learning_rate=0.05", "optimisation.clip=none"),
    )
]
# The breast stage then predicts every pixel, so the lesion stage's slices do not depend on rounding.
SETTINGS += ["stages.breast.network.starting_logit=5", "data.validation=0"]


def test_three_processes_match_one_across_dependent_stages(tmp_path):
    manifest = simulate_cohort(tmp_path / "data", 2, seed=2011, sequences=["dce"], pixel_mm=3)
    lobule.train("tr-imunet", manifest, tmp_path / "one", overrides=SETTINGS, device="cpu")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = f"launch --multi_gpu --num_processes 3 --main_process_ip 127.0.0.1 --main_process_port {port} -m"
    command = ["lobule", "train", "tr-imunet", manifest, "-o", tmp_path / "three", "--device", "cpu"]
    command += [f"--set={setting}" for setting in SETTINGS]
    subprocess.run(
        [Path(sys.executable).with_name("accelerate"), *launch.split(), *command], check=True, timeout=600
    )
    for stage, initial_bias in (("breast", 5), ("lesion", -2.5)):
        expected, actual = (
            load_file(tmp_path / name / f"{stage}-checkpoint.safetensors") for name in ("one", "three")
        )
        assert abs(expected["network.mask_head.bias"] - initial_bias) > 1e-4
        for key in (key for key in expected if key.startswith("network.")):
            torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=2e-5)
    assert lobule.load_model(tmp_path / "three").card.training.steps == 8
    assert not list((tmp_path / "three").glob(".lobule*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is available")
def test_cuda_without_a_gpu_is_an_error(manifest, run, tmp_path):
    result = run("train", "res-scab-unet", manifest, "-o", tmp_path / "model", "--device", "cuda")
    assert result.status == 2
    assert "no CUDA GPU" in result.err
