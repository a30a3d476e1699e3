"""Pooling each sequence's feature map to a vector, and fusing the sequences' vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class PyramidPooling(nn.Module):
    """SPP: the maximum in each cell of several grids, which gives one length for any size of map."""

    def __init__(self, grids: Sequence[int]) -> None:
        super().__init__()
        self.grids = grids

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([_pool_adaptively(features, count).flatten(1) for count in self.grids], dim=1)


def _pool_adaptively(features: Tensor, count: int) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return nn.functional.adaptive_max_pool2d(features, count)
    return _pool_last_axis(_pool_last_axis(features, count).transpose(-1, -2), count).transpose(-1, -2)


def _pool_last_axis(features: Tensor, count: int) -> Tensor:
    """Adaptive max-pooling, using masks: ONNX has no operator for it with dynamic sizes."""
    size = features.shape[-1]
    cell = torch.arange(count, device=features.device)
    position = torch.arange(size, device=features.device)
    # Cell i covers ⌊i·size/count⌋ up to, but excluding, ⌈(i+1)·size/count⌉.
    inside = ((position + 1) * count > cell[:, None] * size) & (position * count < (cell[:, None] + 1) * size)
    return features[..., None, :].masked_fill(~inside, -torch.inf).amax(dim=-1)


class RelationFusion(nn.Module):
    """Adds multi-head attention over sequences to each vector. Takes (batch, sequences, length)."""

    def __init__(self, length: int, heads: int, key_length: int) -> None:
        super().__init__()
        self.heads = heads
        self.key, self.query = (nn.Linear(length, heads * key_length, bias=False) for _ in range(2))
        self.value = nn.Linear(length, length, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        key, query, value = (
            layer(vectors).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.key, self.query, self.value)
        )
        weights = (query @ key.transpose(-1, -2) / key.shape[-1] ** 0.5).softmax(dim=-1)
        return (vectors + (weights @ value).transpose(1, 2).flatten(2)).flatten(1)
