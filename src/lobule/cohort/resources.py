"""The number of workers that the cores and the memory allow."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path

from lobule.cohort.jobs import Job
from lobule.core.parallel import get_core_count
from lobule.models.card import Tiling
from lobule.models.store import ModelDirectory

MB = 10**6
ULTRASOUND_WORKER_BYTES = 350 * MB  # libraries and models
BYTES_PER_FILE_BYTE = 4  # the decoded pixels of an ultrasound file
MRI_WORKER_BYTES = 600 * MB
BYTES_PER_VOXEL = 40
DEFAULT_VOXEL_COUNT = 512 * 512 * 160  # assumed for a manifest row
BYTES_PER_TILE_VOXEL = 1000
BYTES_PER_GRAPH_BYTE = 3
DEFAULT_MEMORY_FRACTION = 0.8  # of the available memory
MAX_GPU_WORKERS = 2  # Each has a copy of the models on the GPU.
# A cost of 1 is the run time of one ultrasound image.
MRI_COST = 100
WORKER_START_COST = 16
CINE_BYTES_PER_COST = 2 * MB


def estimate_model_memory(directories: Iterable[ModelDirectory]) -> int:
    """Return the bytes that tiled models add to a worker. `estimate_job_memory` covers the bundled ones."""
    return sum(
        BYTES_PER_TILE_VOXEL * prod(stage.preprocessing.patch)
        + BYTES_PER_GRAPH_BYTE * sum((directory.path / graph).stat().st_size for graph in stage.graphs)
        for directory in directories
        for stage in directory.card.stages
        if isinstance(stage.preprocessing, Tiling)
    )


def estimate_job_memory(job: Job) -> int:
    """Return the estimated peak memory of the worker that runs `job`, in bytes."""
    if job.is_mri:
        voxel_count = DEFAULT_VOXEL_COUNT if job.voxel_count is None else job.voxel_count
        return MRI_WORKER_BYTES + BYTES_PER_VOXEL * voxel_count
    return ULTRASOUND_WORKER_BYTES + BYTES_PER_FILE_BYTE * _get_file_size(job)


def estimate_cost(job: Job) -> int:
    """Return the approximate run time of `job`, relative to one ultrasound image."""
    return MRI_COST if job.is_mri else 1 + _get_file_size(job) // CINE_BYTES_PER_COST


def _get_file_size(job: Job) -> int:
    with suppress(OSError):
        return job.inputs[0].get_size()
    return 0


def allocate_cores(
    jobs: Sequence[Job],
    memory_gb: float | None,
    device: str,
    model_bytes: int = 0,
    max_cores: int | None = None,
) -> list[int]:
    """Return the core count of each worker. If fewer workers than cores fit in memory, each gets several.

    Args:
        jobs: The jobs to run.
        memory_gb: The memory budget. Default: `DEFAULT_MEMORY_FRACTION` of the available memory.
        device: `cpu` or `cuda`.
        model_bytes: The result of `estimate_model_memory`.
        max_cores: The maximum total core count. Default: all that this process may use.
    """
    budget = DEFAULT_MEMORY_FRACTION * get_available_memory() if memory_gb is None else memory_gb * 1000 * MB
    core_count = min(get_core_count(), max_cores or get_core_count())
    useful_count = len(jobs) if model_bytes else max(1, sum(map(estimate_cost, jobs)) // WORKER_START_COST)
    max_count = min(core_count, useful_count, core_count if device == "cpu" else MAX_GPU_WORKERS)
    # The largest jobs may run concurrently.
    peaks = sorted((estimate_job_memory(job) + model_bytes for job in jobs), reverse=True)[:max_count]
    worker_count = 1
    while worker_count < len(peaks) and sum(peaks[: worker_count + 1]) <= budget:
        worker_count += 1
    return [len(range(index, core_count, worker_count)) for index in range(worker_count)]


def get_available_memory(root: Path = Path("/")) -> int:
    """Return the available bytes: the machine's, or the lower cgroup limit of a SLURM job or container."""
    import psutil  # type: ignore[import-untyped, unused-ignore]

    limits = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            file_name = "memory.limit_in_bytes" if controller else "memory.max"
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                with suppress(OSError, ValueError):
                    limits.append(int((root / "sys/fs/cgroup" / controller / level / file_name).read_text()))
    return min(limits)
