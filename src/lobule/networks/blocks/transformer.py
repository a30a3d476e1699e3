"""The transformer in the bottleneck of TR-IMUnet."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

POSITION_TABLE_SIZE = 32  # Tokens along each axis for a 512² image.


class TransformerLayer(nn.Module):
    """A post-norm layer. PyTorch's layer does not expose the attention weights that `explain` plots."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.output = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.attention = nn.Softmax(dim=-1)
        self.feed_forward = nn.Sequential(
            nn.Linear(channels, 4 * channels), nn.ReLU(), nn.Linear(4 * channels, channels)
        )
        self.first_norm, self.second_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = self.attention(query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5) @ value
        tokens = self.first_norm(tokens + self.output(heads.transpose(1, 2).flatten(2)))
        return self.second_norm(tokens + self.feed_forward(tokens))


class Transformer(nn.Module):
    """Takes and returns a feature map, with a token for each pixel."""

    def __init__(self, channels: int, layers: int, heads: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(
            0.02 * torch.randn(1, channels, POSITION_TABLE_SIZE, POSITION_TABLE_SIZE)
        )
        self.layers = nn.Sequential(*(TransformerLayer(channels, heads) for _ in range(layers)))

    def forward(self, features: Tensor) -> Tensor:
        embedded = features + F.interpolate(self.positions, features.shape[2:], mode="bilinear")
        return self.layers(embedded.flatten(2).transpose(-1, -2)).transpose(-1, -2).reshape(features.shape)
