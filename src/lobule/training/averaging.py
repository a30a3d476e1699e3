"""Weight averaging, and the batch-norm statistics that belong to the averaged weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, max_decay: float, step: int) -> None:
    """Move the parameters of `average` towards those of `network` after `step` (from 1).

    The EMA decay rises from 0 to `max_decay`, so that the initial weights do not dominate a short run.
    """
    decay = min(max_decay, 1 - 10 / (step + 9))
    update = get_ema_multi_avg_fn(decay)  # type: ignore[no-untyped-call]
    update(list(average.parameters()), list(network.parameters()), None)


def list_batch_norms(network: nn.Module) -> list[nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d]:
    """Return the network's batch-norm layers."""
    return [layer for layer in network.modules() if isinstance(layer, BATCH_NORM_TYPES)]


@contextmanager
def reestimate_batch_norm(network: nn.Module) -> Iterator[None]:
    """Replace the running statistics by their mean over the forward passes in this block.

    Running statistics describe earlier weights: they lag while the weights change quickly, start from
    ImageNet's in a pretrained encoder, and never describe averaged weights. `network` must be in eval mode.
    """
    layers = list_batch_norms(network)
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None  # Cumulative average.
        layer.train()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
            layer.eval()
