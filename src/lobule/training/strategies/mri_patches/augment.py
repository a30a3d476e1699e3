"""Intensity augmentation of MRI patches. Tensors have the shape (batch, channels, *spatial)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lobule.training.transforms import interpolate_knots


def sample_uniform(low: float, high: float, batch: Tensor, channel_count: int = 1) -> Tensor:
    """Sample one value for each patch of `batch` and each channel, in a shape that broadcasts."""
    shape = (len(batch), channel_count, *[1] * (batch.ndim - 2))
    return torch.empty(shape, device=batch.device).uniform_(low, high)


def sample_bernoulli(probability: float, batch: Tensor) -> Tensor:
    """Sample 1 with `probability`, and else 0, for each patch of `batch`."""
    return (sample_uniform(0, 1, batch) < probability).float()


def blur_patches(values: Tensor, iterations: int = 1) -> Tensor:
    """Apply a binomial filter of width 3 along each spatial axis."""
    for axis in list(range(2, values.ndim)) * iterations:
        values = (values.roll(1, axis) + values.roll(-1, axis)).add_(values, alpha=2).mul_(0.25)
    return values


def randomize_scanner(signal: Tensor, strength: float) -> Tensor:
    """Vary sharpness, shading, gain and noise. All channels change alike, which preserves their ratios."""
    is_in_view = signal[:, :1] > 0
    blur_weight = (strength * sample_uniform(-1.2, 1, signal)).clamp(max=1)  # Negative values sharpen.
    signal = torch.lerp(signal, blur_patches(signal), blur_weight).clamp(min=0)
    shading = _sample_field(signal, 3 if signal.ndim == 4 else 5) * sample_uniform(0, 0.6, signal)
    signal = signal * (strength * (shading + sample_uniform(-0.5, 0.5, signal))).exp()
    if signal.shape[1] == 1:
        gamma = (strength * sample_uniform(-0.2, 0.2, signal)).exp()
        signal = ((signal + 1e-4).log() * gamma).exp()
    noise_sigma = strength * sample_uniform(-0.06, 0.09, signal).clamp(min=0)
    noise_sigma = noise_sigma * (0.5 * _sample_field(signal, 3)).exp()
    # Uniform noise is much cheaper to sample than Gaussian noise, and equivalent after a convolution.
    signal = signal + noise_sigma * 3.46 * (torch.rand_like(signal) - 0.5)
    return (signal.square() + (noise_sigma * sample_uniform(0, 2, signal)).square()).sqrt() * is_in_view


def randomize_protocol(phases: Tensor, strength: float) -> Tensor:
    """Vary the contrast dose and timing. Some patches lose their late phase or their fat suppression."""
    pre, early, late = phases.split(1, dim=1)
    late = torch.lerp(late, early, sample_bernoulli(0.1 * strength, pre))
    log_dose = strength * (sample_uniform(-0.45, 0.4, pre) + sample_uniform(-0.12, 0.12, pre, 2))
    rises = (torch.cat([early, late], dim=1) - pre) * log_dose.exp()
    smoothed = blur_patches(pre)
    fat = (1 - smoothed / 0.75).clamp(min=0) * (smoothed * 12 - 0.5).clamp(0, 1) * sample_uniform(2, 5, pre)
    has_bright_fat = sample_bernoulli(0.08 * strength, pre)
    phases = torch.cat([pre, pre + rises], dim=1).clamp(min=0) + fat * has_bright_fat
    return phases * (1 - 0.55 * has_bright_fat)


def crop_field_of_view(inputs: Tensor, target: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    """Blank one end of each axis of canonical volumes with `probability`, but never the anterior end."""
    is_in_view = torch.ones_like(inputs[:, :1])
    for axis in range(2, inputs.ndim):
        shape = [-1 if index == axis else 1 for index in range(inputs.ndim)]
        positions = torch.linspace(-1, 1, inputs.shape[axis], device=inputs.device).view(shape)
        if axis != inputs.ndim - 2:
            positions = positions * (2 * sample_bernoulli(0.5, inputs) - 1)
        limit = sample_uniform(0.15, 1, inputs) + 2 * sample_bernoulli(1 - probability, inputs)
        is_in_view = is_in_view * (positions < limit)
    return inputs * is_in_view, target * is_in_view


def add_unsuppressed_fat(signal: Tensor, fgt: Tensor, is_selected: Tensor) -> Tensor:
    """Simulate failed fat suppression in smooth regions of the patches where `is_selected` is 1."""
    smoothed = blur_patches(signal)
    tissue = ((smoothed - 0.08) / 0.12).clamp(0, 1)
    fat = tissue * (1 - sample_uniform(0, 0.8, signal) * blur_patches(fgt))
    fat = fat * (1 - 0.5 * smoothed.clamp(max=1))
    field = _sample_field(signal, 3 if signal.ndim == 4 else 5) + 0.25 * _sample_field(signal, 7)
    failure = ((field - sample_uniform(-0.1, 0.6, signal)) * sample_uniform(1.5, 5, signal)).clamp(0, 1)
    failure = failure.square() * (3 - 2 * failure)
    return signal + fat * failure * sample_uniform(0.3, 1.8, signal) * is_selected


def add_coarse_noise(signal: Tensor, probability: float) -> Tensor:
    """Darken the fat of some patches and add correlated noise, as in fast fat-suppressed sequences."""
    is_selected = sample_bernoulli(probability, signal)
    darkened = signal - sample_uniform(0, 0.7, signal) * signal * (1 - signal).clamp(min=0)
    noise = blur_patches(torch.rand_like(signal) - 0.5) * sample_uniform(0.2, 1.1, signal)
    return torch.lerp(signal, (darkened + noise).abs() * (signal > 0), is_selected)


def add_motion(phases: Tensor, probability: float) -> Tensor:
    """Shift the pre-contrast phase of some patches by up to 2 pixels."""
    pre = phases[:, :1]
    shifted = pre.roll(torch.randint(-2, 3, (2,)).tolist(), (-2, -1))
    weight = sample_bernoulli(probability, pre) * sample_uniform(0, 1, pre)
    return torch.cat([torch.lerp(pre, shifted, weight), phases[:, 1:]], dim=1)


def reduce_resolution(phases: Tensor, fraction: float) -> Tensor:
    """Blur one axis of a `fraction` of the 2D patches, as in a plane that cuts across the slices."""
    count = round(fraction * len(phases))
    if not count:
        return phases
    height, width = phases.shape[2:]
    factor = int(torch.randint(2, 5, ()))
    size = (height // factor, width) if torch.rand(()) < 0.5 else (height, width // factor)
    blurred = F.interpolate(F.adaptive_avg_pool2d(phases[:count], size), (height, width), mode="bilinear")
    return torch.cat([blurred, phases[count:]])


def _sample_field(batch: Tensor, knot_count: int) -> Tensor:
    knots = torch.rand(len(batch), 1, *[knot_count] * (batch.ndim - 2), device=batch.device) * 2 - 1
    return interpolate_knots(knots, batch.shape[2:])
