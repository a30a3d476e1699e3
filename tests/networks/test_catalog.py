import pytest
import torch
from torch.nn import functional as F

from lobule.networks.architecture import CLASSIFIERS, SEGMENTERS, Architecture
from lobule.networks.catalog import build_network
from lobule.networks.encoders import create_backbone
from lobule.training.losses import compute_bce_dice_loss
from lobule.training.onnx_export import MAX_PROBABILITY_DIFFERENCE, export_onnx
from lobule.training.strategy import ExportGraph


@pytest.mark.parametrize("name", [*SEGMENTERS, *CLASSIFIERS])
def test_network_overfits_one_batch_and_exports_at_odd_sizes(name):
    """Odd sizes, a gradient for every weight, overfitting one batch, and ONNX."""
    torch.manual_seed(0)
    network = build_network(Architecture(name=name, width=0.06, layers=1, backbone="test_resnet"), 2)
    target = torch.zeros(2, 1, 33, 37)
    target[0, :, :18, 12:] = target[1, :, 14:, :20] = 1
    inputs = [torch.randn(2, 2, 33, 37) * 0.3 + 2 * target - 0.7]
    if name in CLASSIFIERS:
        inputs, target = [inputs[0][:, :1], torch.randn(2, 1, 45, 41)], torch.tensor([[0.0], [1.0]])
    optimizer = torch.optim.Adam(network.parameters(), 0.005, fused=True)
    for step in range(150):
        logits = network(*inputs)
        if step > 5 and ((logits > 0) == (target > 0)).float().mean() > 0.93:
            break
        optimizer.zero_grad()
        if name in CLASSIFIERS:
            F.binary_cross_entropy_with_logits(logits, target.expand_as(logits)).backward()
        else:
            compute_bce_dice_loss(logits, target).backward()
        assert all(
            weight.grad is not None and weight.grad.isfinite().all() for weight in network.parameters()
        )
        optimizer.step()
    else:
        pytest.fail("it did not learn one batch")
    assert network.eval()(*inputs).shape == target.shape
    sample = [tensor[:1].contiguous().numpy() for tensor in inputs]
    assert (
        export_onnx(ExportGraph(network, ["logits"], [sample], dynamic_size=False))[1]
        <= MAX_PROBABILITY_DIFFERENCE
    )


@pytest.mark.parametrize("backbone", ["resnet50", "alexnet", "vgg16", "inception_v3", "densenet121"])
def test_published_backbones_fit_classifier_and_unet(backbone):
    with torch.device("meta"):
        classifier, unet = (
            build_network(Architecture(name=name, backbone=backbone), 1) for name in ("fms-pcnn", "su-net")
        )
        assert classifier.extract_features(torch.zeros(2, 1, 99, 131)).shape == (2, 21 * 128)
        assert classifier(torch.zeros(2, 1, 14, 41)).shape == (2, 1)
        assert unet(torch.zeros(2, 1, 99, 131)).shape == (2, 1, 99, 131)
    assert unet.encoder.inner.state_dict().keys() == classifier.paths[0].encoder.state_dict().keys()


def test_untrained_alexnet_preserves_the_signal_amplitude():
    torch.manual_seed(0)
    features = create_backbone("alexnet", 1)(torch.randn(4, 1, 64, 64))[-1]
    assert 0.1 < features.std(dim=0).mean() < 10
