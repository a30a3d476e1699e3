import numpy as np
import torch

from lobule.simulation.enhancement import add_vessels, synthesize_enhancement
from lobule.training.strategies.mri_patches.augment import crop_field_of_view
from lobule.training.strategies.mri_patches.lesions import compute_false_positive_loss, sample_point_channel

TUMOR = np.hypot(*(np.indices((64, 64)) - 24)) < 8
TARGET = torch.from_numpy(TUMOR).float()[None, None]


def test_synthesize_enhancement_enhances_the_tumor_most():
    for seed in range(10):
        pre, early, _ = synthesize_enhancement(np.ones((64, 64), "f4"), TUMOR, np.random.default_rng(seed))
        assert np.percentile((early - pre)[TUMOR], 75) > np.median((early - pre)[~TUMOR])


def test_add_vessels_leaves_the_tumor_unchanged():
    phases = np.full((3, 64, 64), 0.3, "f4")
    add_vessels(phases, TUMOR.astype("f4"), np.random.default_rng(0))
    assert (phases[:, TUMOR] == np.float32(0.3)).all()
    assert (phases[1] - phases[0]).max() > 0.2


def test_sample_point_channel_peaks_within_the_lesion_and_skips_empty_patches():
    channel = sample_point_channel(torch.cat([TARGET, 0 * TARGET]), [2, 1, 1], probability=1)
    assert channel[0].max() == 1
    assert TUMOR.ravel()[channel[0].argmax()]
    assert not channel[1].any()


def test_compute_false_positive_loss_ignores_the_lesion_and_counts_a_small_false_finding():
    logits, weight = 20 * TARGET - 10, torch.ones_like(TARGET)
    assert compute_false_positive_loss(logits, TARGET, weight) < 0.001
    logits[..., 50:54, 50:54] = 5
    assert compute_false_positive_loss(logits, TARGET, weight) > 4


def test_crop_field_of_view_crops_image_and_target_alike_but_not_the_front():
    torch.manual_seed(0)
    volumes = torch.ones(8, 1, 12, 12, 12)
    inputs, target = crop_field_of_view(volumes, volumes, probability=1)
    assert torch.equal(inputs, target)
    assert inputs.mean() < 0.8
    assert inputs[:, :, 6, 0, 6].all()
