import pytest
import torch

from lobule.core.errors import InputError
from lobule.training.strategies.ultrasound.recipe import UltrasoundNetworkSettings
from lobule.training.strategies.ultrasound.strategy import build_ultrasound_network


@pytest.mark.parametrize("encoder", ["plain", "resnet18", "convnext_atto", "edgenext_small"])
def test_any_encoder_at_an_odd_size(encoder):
    network = build_ultrasound_network(UltrasoundNetworkSettings(encoder=encoder), load_pretrained=False)
    mask, presence = network(torch.rand(2, 2, 75, 101))
    assert (mask.shape, presence.shape) == ((2, 1, 75, 101), (2,))
    (mask.mean() + presence.mean()).backward()
    assert all(weight.grad is not None for weight in network.parameters())


def test_gain_makes_no_difference():
    network, inputs = (
        build_ultrasound_network(UltrasoundNetworkSettings(), load_pretrained=False).eval(),
        torch.rand(1, 2, 64, 64),
    )
    inputs[:, 1] = 0
    assert torch.allclose(network(inputs)[0], network(inputs * 0.7)[0], atol=0.02)


def test_an_unknown_encoder():
    with pytest.raises(InputError, match="did you mean 'resnet18'"):
        build_ultrasound_network(UltrasoundNetworkSettings(encoder="resnet_18"), load_pretrained=False)
