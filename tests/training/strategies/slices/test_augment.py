import numpy as np
import pytest
import torch

from lobule.core.box import Box
from lobule.training.strategies.slices.augment import augment_examples
from lobule.training.strategies.slices.recipe import MethodAugmentation


def test_crops_contain_the_mask_and_transform_all_sequences_alike():
    mask = np.zeros((64, 64))
    mask[2:12, 50:60] = 1
    augmentation = MethodAugmentation(mirror="both", quarter_turns=True, patch=0.4)
    examples = [[mask[::2, ::2], mask, mask, mask]] * 40
    coarse, _, target, _ = augment_examples(examples, augmentation, np.random.default_rng(0))
    assert (target.amax(dim=(1, 2, 3)) > 0.9).all()
    assert (coarse - torch.nn.functional.avg_pool2d(target, 2)).abs().mean() < 0.01


@pytest.mark.parametrize("seed", range(4))
def test_quarter_turns_do_not_stretch_non_square_slices(seed):
    mask = np.zeros((30, 90))
    mask[10:20, 40:50] = 1
    augmentation = MethodAugmentation(quarter_turns=True, mirror="horizontal")
    rotated = augment_examples([[mask] * 3], augmentation, np.random.default_rng(seed))[0]
    assert Box.from_mask(rotated[0, 0].numpy() > 0.5).width == 10


def test_default_augmentation_returns_the_slices_unchanged():
    image = np.random.default_rng(0).random((9, 13)).astype(np.float16)
    batch = augment_examples([[image] * 3], MethodAugmentation(), np.random.default_rng(0))
    np.testing.assert_array_equal(batch[0][0, 0], image)


def test_crop_contains_weighted_pixels_and_keeps_the_pixel_size():
    weight = np.zeros((128, 128), np.float32)
    weight[100:104, 10:14] = 1
    batch = augment_examples([[weight] * 3] * 8, MethodAugmentation(crop=32), np.random.default_rng(0))
    assert [planes.shape for planes in batch] == [(8, 1, 32, 32)] * 3
    assert batch[1].sum(dim=(1, 2, 3)).tolist() == pytest.approx([16] * 8, abs=0.01)


def test_shading_changes_only_inputs_and_keeps_blanked_pixels():
    image = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    image[:, :16] = 0
    examples = [[image, image, image]]
    shaded, target, _ = augment_examples(examples, MethodAugmentation(shading=0.4), np.random.default_rng(0))
    np.testing.assert_allclose(target[0, 0], image, atol=1e-4)
    assert (shaded - target).abs().max() > 0.1
    assert not shaded[..., :15].any()
