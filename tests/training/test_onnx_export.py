import numpy as np
import pytest
import torch
from torch import nn

from lobule.core.errors import ModelError
from lobule.networks.blocks.fusion import PyramidPooling
from lobule.training.onnx_export import export_onnx
from lobule.training.strategy import ExportGraph


def create_inputs(*sizes):
    return [[np.random.default_rng(0).normal(size=(1, 2, *size)).astype(np.float32)] for size in sizes]


def test_export_rejects_a_graph_that_disagrees_with_pytorch():
    class SizeDependent(nn.Module):
        def forward(self, image):
            return image + 1 if image.shape[-1] > 4 else image - 1

    with pytest.raises(ModelError, match=r"ONNX and PyTorch differ by 0\.4"):
        export_onnx(ExportGraph(SizeDependent(), ["logits"], create_inputs((8, 8), (4, 4))))


def test_exported_pyramid_pooling_accepts_any_size():
    graph = ExportGraph(PyramidPooling([4, 2, 1]), ["features"], create_inputs((9, 11), (5, 7), (1, 3)))
    assert export_onnx(graph)[1] <= torch.finfo().eps
