"""Loading each step's batch. With a GPU, worker processes sample ahead of the training loop."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lobule.core.parallel import get_core_count
from lobule.training.distributed import DistributedContext

MAX_WORKERS = 8


@dataclass(frozen=True)
class StepDataset(Dataset[tuple[int, Any]]):
    """Each step's PyTorch seed and batch. Both depend only on `seed` and the step, so resuming is exact."""

    sample_batch: Callable[[np.random.Generator], Any]
    seed: int

    def __getitem__(self, step: int) -> tuple[int, Any]:
        rng = np.random.default_rng([self.seed, step])
        return int(rng.integers(2**62)), self.sample_batch(rng)


def get_worker_count(context: DistributedContext) -> int:
    """Return the number of loader processes: 0 unless a GPU trains and workers can be forked.

    Only forked workers share the mapped cache and do not import the caller's script again.
    """
    if context.device.type != "cuda" or sys.platform != "linux":
        return 0
    return min(MAX_WORKERS, max(0, get_core_count() // context.process_count - 1))


def create_data_loader(dataset: StepDataset, steps: range, worker_count: int) -> Iterable[tuple[int, Any]]:
    """Return an iterable over the seeds and batches of `steps`, in order."""
    if not worker_count:
        return (dataset[step] for step in steps)
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        multiprocessing_context="fork",
        pin_memory=torch.cuda.is_available(),
    )
