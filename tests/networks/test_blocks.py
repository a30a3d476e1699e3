"""Each block against its equations, restated in NumPy."""

import numpy as np
import pytest
import torch
from scipy.signal import correlate
from scipy.special import expit, softmax

from lobule.networks.architecture import Architecture
from lobule.networks.blocks.attention import AttentionGate, DynamicReLU, ResidualScab, Scab
from lobule.networks.blocks.convolution import ConvolutionFactory, Dense, MultiScale, Residual
from lobule.networks.blocks.fusion import PyramidPooling, RelationFusion
from lobule.networks.blocks.transformer import Transformer
from lobule.networks.blocks.upsampling import create_sub_pixel_convolution, create_up_convolution
from lobule.networks.fusion_classifier import FusionClassifier, VotingClassifier, compute_principal_components

X = np.random.default_rng(0).normal(size=(16, 5, 7))
GROUP = ConvolutionFactory(norm="group")


def randomize_weights(module):
    torch.manual_seed(0)
    for weight in module.double().requires_grad_(False).parameters():
        weight.normal_(0, 0.3)
    return module


def assert_output(module, expected, *inputs):
    actual = module(*(torch.from_numpy(array)[None] for array in inputs or [X]))[0]
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def apply_convolution(layer, x, mode="same"):
    filters = zip(layer.weight.numpy(), layer.bias.numpy(), strict=True)
    return np.array([sum(correlate(p, k, mode) for p, k in zip(x, w, strict=True)) + b for w, b in filters])


def apply_linear(layer, x):
    return x @ layer.weight.numpy().T + (0 if layer.bias is None else layer.bias.numpy())


def apply_relu(x):
    return np.maximum(x, 0)


def apply_mlp(layers, x):
    return apply_linear(layers[2], apply_relu(apply_linear(layers[0], x)))


def standardize_rows(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def apply_group_norm_unit(unit, x):
    y = apply_convolution(unit[0], x)
    scale, shift = (array.numpy()[:, None, None] for array in unit[1].parameters())
    return standardize_rows(y.reshape(8, -1)).reshape(y.shape) * scale + shift


def apply_spatial_gate(block, x):
    return expit(apply_convolution(block.convolution, [x.mean(0), x.max(0)]))


def apply_scab(block, x):
    by_channel = expit(apply_mlp(block.mlp, x.mean((1, 2))) + apply_mlp(block.mlp, x.max((1, 2))))
    return by_channel[:, None, None] * x + apply_spatial_gate(block.spatial, x) * x


@pytest.mark.parametrize("improved", [False, True])
def test_dynamic_relu_matches_its_equation(improved):
    assert_output(DynamicReLU(16, improved).double().requires_grad_(False), apply_relu(X))
    block = randomize_weights(DynamicReLU(16, improved))
    u = apply_spatial_gate(block.gate, X) * X if improved else X
    z = apply_mlp(block.mlp, u.mean((1, 2))) + (apply_mlp(block.mlp, u.max((1, 2))) if improved else 0)
    da, db = (2 * expit(z) - 1).reshape(2, 2, 16, 1, 1)
    assert_output(block, ((np.reshape([1, 0], (2, 1, 1, 1)) + da) * X + 0.5 * db).max(0))


@pytest.mark.parametrize("average", [False, True])
def test_multi_scale_matches_its_equation(average):
    block = randomize_weights(MultiScale(16, GROUP, average))
    assert [branch[0].kernel_size[0] for branch in block.branches] == [1, 3, 5]
    branches = [apply_relu(apply_group_norm_unit(branch, X)) for branch in block.branches]
    branches += [X.mean((1, 2), keepdims=True) + 0 * X] * average
    assert_output(block, apply_relu(apply_group_norm_unit(block.fuse, np.concatenate(branches))))


def test_residual_matches_its_equation():
    block = randomize_weights(Residual(16, 8, GROUP))
    assert_output(
        block,
        apply_relu(
            apply_group_norm_unit(block.body[1], apply_relu(apply_group_norm_unit(block.body[0], X)))
            + apply_convolution(block.shortcut, X)
        ),
    )


def test_dense_matches_its_equation():
    block, features = randomize_weights(Dense(16, 16, GROUP)), X
    for unit in block.units:
        features = np.concatenate([features, apply_relu(apply_group_norm_unit(unit, features))])
    assert_output(block, apply_relu(apply_group_norm_unit(block.transition, features)))


def test_scab_matches_its_equation():
    block = randomize_weights(Scab(16, 4))
    assert_output(block, apply_scab(block, X))


def test_rscab_matches_its_equation():
    block = randomize_weights(ResidualScab(16, 8, 2))
    assert_output(
        block,
        apply_convolution(
            block.merge,
            apply_scab(block.scab, apply_convolution(block.widen, X)) + apply_convolution(block.bypass, X),
        ),
    )


def test_attention_gate_matches_its_equation():
    block, decoded = randomize_weights(AttentionGate(16, 4)), X[:4] ** 2
    weights = expit(
        apply_convolution(
            block.weigh,
            apply_relu(
                apply_convolution(block.from_skip, X) + apply_convolution(block.from_decoder, decoded)
            ),
        )
    )
    assert_output(block, X * weights, X, decoded)


def test_transformer_matches_its_equation():
    block, x = randomize_weights(Transformer(8, 2, 2)), np.random.default_rng(1).normal(size=(8, 32, 32))
    z = (x + block.positions[0].numpy()).reshape(8, -1).T
    for layer in block.layers:
        q, k, v = (np.split(array, 2, 1) for array in np.split(apply_linear(layer.qkv, z), 3, 1))
        heads = np.hstack([softmax(q[h] @ k[h].T / np.sqrt(4), 1) @ v[h] for h in range(2)])
        first, second = (
            [array.numpy() for array in n.parameters()] for n in (layer.first_norm, layer.second_norm)
        )
        z = standardize_rows(z + apply_linear(layer.output, heads)) * first[0] + first[1]
        z = standardize_rows(z + apply_mlp(layer.feed_forward, z)) * second[0] + second[1]
    assert_output(block, z.T.reshape(x.shape), x)


def test_sub_pixel_starts_without_a_checkerboard():
    block = create_sub_pixel_convolution(16, 3).double().requires_grad_(False)
    assert_output(block, apply_convolution(block[0], X)[::4].repeat(2, 1).repeat(2, 2))
    wide = apply_convolution(randomize_weights(block)[0], X)
    assert_output(block, wide.reshape(3, 2, 2, 5, 7).transpose(0, 3, 1, 4, 2).reshape(3, 10, 14))


def test_up_convolution_matches_its_equation():
    block = randomize_weights(create_up_convolution(16, 3))
    assert_output(
        block,
        apply_relu(
            apply_convolution(
                block[2], np.pad(X.repeat(2, 1).repeat(2, 2), [(0, 0), (0, 1), (0, 1)]), "valid"
            )
        ),
    )


@pytest.mark.parametrize("x", [X, X[:, :1, :3]])
def test_pyramid_pooling_matches_its_equation(x):
    def list_bins(m, n):
        return [slice(i * m // n, int(np.ceil((i + 1) * m / n))) for i in range(n)]

    cells = [
        p[r, c].max()
        for n in (4, 2, 1)
        for p in x
        for r in list_bins(len(p), n)
        for c in list_bins(len(p.T), n)
    ]
    assert_output(PyramidPooling([4, 2, 1]), cells, x)


def test_relation_fusion_matches_its_equation():
    block, t = randomize_weights(RelationFusion(12, 4, 5)), np.random.default_rng(2).normal(size=(3, 12))
    u, v, s = (np.split(layer.weight.numpy(), 4) for layer in (block.key, block.query, block.value))

    def compute_relation(h, n):
        w = softmax([(u[h] @ c) @ (v[h] @ n) / np.sqrt(5) for c in t])
        return sum(weight * s[h] @ c for weight, c in zip(w, t, strict=True))

    assert_output(
        block, np.concatenate([n + np.concatenate([compute_relation(h, n) for h in range(4)]) for n in t]), t
    )


def test_fsr_counts_components_of_standardised_features():
    f = np.random.default_rng(3).normal(size=(11, 30)) * np.linspace(1, 9, 30)
    mean, projection = compute_principal_components(torch.from_numpy(f), 0.8)
    z = (f - f.mean(0)) / f.std(0, ddof=1)
    expected = z @ np.linalg.eigh(np.cov(z.T))[1][:, ::-1][:, :8]
    np.testing.assert_allclose(np.abs((f - mean.numpy()) @ projection.numpy()), np.abs(expected), atol=1e-8)


def test_refit_head_folds_pca_into_one_linear_layer():
    network = FusionClassifier(Architecture(name="fms-pcnn", backbone="alexnet", width=0.1, pyramid=[1]), 1)
    labels = (torch.arange(40) % 2).float()
    features = 50 + torch.randn(40, 16, generator=torch.manual_seed(0)) + 2 * labels[:, None]
    network.refit_head(features, labels, 0.25)
    assert (network.head(features).argmax(1) == labels).all()


@pytest.mark.parametrize("votes, tumour", [([1, 2, 3, -9], True), ([9, 9, -1, -1], False)])
def test_voting_requires_three_of_four_sequences(votes, tumour):
    network = VotingClassifier(Architecture(name="decision-fusion", backbone="alexnet"), 4).eval()
    for head, vote in zip(network.requires_grad_(False).heads, votes, strict=True):
        head.weight.zero_(), head.bias.copy_(torch.tensor([0, vote]))
    assert bool(network(*[torch.zeros(1, 1, 32, 32)] * 4) > 0) == tumour
