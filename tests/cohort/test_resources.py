import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from lobule.cohort import resources
from lobule.cohort.jobs import Job
from lobule.io.sources import Source

IMAGE = Job(Source(Path("absent.png")), print, [Source(Path("absent.png"))])
STUDY = replace(IMAGE, is_mri=True, voxel_count=20_000_000)


@pytest.mark.parametrize(
    ("jobs", "memory_in_studies", "device", "cores"),
    [
        ([IMAGE] * 1000, 100, "cpu", [1] * 8),
        ([IMAGE] * 3, 100, "cpu", [8]),
        ([IMAGE] * 1000, 100, "cuda", [4, 4]),
        ([STUDY] * 2, 100, "cpu", [4, 4]),
        ([STUDY] * 50, 3.5, "cpu", [3, 3, 2]),
        ([STUDY] * 50, 0.5, "cpu", [8]),
    ],
)
def test_allocate_cores_divides_cores_among_workers_that_fit(
    jobs, memory_in_studies, device, cores, monkeypatch
):
    monkeypatch.setattr(resources, "get_core_count", lambda: 8)
    assert (
        resources.allocate_cores(jobs, memory_in_studies * resources.estimate_job_memory(STUDY) / 1e9, device)
        == cores
    )


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_available_memory_respects_cgroup_limit(tmp_path, line, file):
    for name, text in {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": "12345\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert resources.get_available_memory(tmp_path) == 12345


def test_limit_cores_applies_to_worker_libraries():
    program = """
import sys, lobule.cli.app, lobule.cohort.dask_pool
from lobule.core.parallel import get_core_count, limit_cores
assert "numpy" not in sys.modules
limit_cores(1)
import cv2, SimpleITK
print(get_core_count(), cv2.getNumThreads(), SimpleITK.ProcessObject.GetGlobalDefaultNumberOfThreads())
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"1"] * 3


@pytest.mark.parametrize(
    "options", [("--memory-gb", "0"), ("--device", "abacus"), ("--scheduler", "nonsense://", "--cores", "1")]
)
def test_invalid_resources_are_one_error_and_create_no_directory(run, cohort, tmp_path, options):
    result = run("analyze", cohort / "p0", "-o", tmp_path / "out", *options)
    assert (result.status, len(result.err.splitlines()), (tmp_path / "out").exists()) == (2, 1, False)


def test_resampling_is_independent_of_core_count():
    """A rerun has fewer pending cases, so each worker gets more cores."""
    program = """
import hashlib, sys
from lobule.core.parallel import limit_cores
limit_cores(int(sys.argv[1]))
import numpy as np
from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.processing.resampling import resample_image
grid = Grid((60, 256, 255), np.eye(4))
image = Image(np.random.default_rng(0).random(grid.shape, np.float32), grid)
print(hashlib.sha256(resample_image(image, grid.with_spacing((2.3, 1.7, 3.1))).array).hexdigest())
"""
    assert len({subprocess.check_output([sys.executable, "-c", program, cores]) for cores in "12"}) == 1
