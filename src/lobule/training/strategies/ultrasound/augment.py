"""Conversion of examples to a batch on the training device, with one grid for all spatial transforms.

Images are never flipped vertically: the beam has a direction, and shadows lie along it.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lobule.models.card import Preprocessing
from lobule.processing.preprocess.resize import create_box_channel, create_point_channel
from lobule.training.losses import MIN_MASK_PIXELS
from lobule.training.strategies.ultrasound.batches import Example
from lobule.training.strategies.ultrasound.recipe import UltrasoundAugmentation
from lobule.training.transforms import create_sampling_grid, interpolate_knots


def stack_examples(examples: Sequence[Example]) -> list[Tensor]:
    """Return the stacked images, masks and windows of `examples`."""
    columns = zip(*((example.image, example.mask, example.window) for example in examples), strict=True)
    return [torch.from_numpy(np.stack(column)) for column in columns]


def create_batch(
    stacked: Sequence[Tensor],
    view: Preprocessing,
    augmentation: UltrasoundAugmentation | None,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return network inputs and target masks. Without `augmentation`, the views equal those of inference."""
    images, masks, windows = (column.to(device, non_blocking=True).float() for column in stacked)
    images, masks, side = images[:, None], masks[:, None], images.shape[-1]
    corners = windows * (2 / side) - 1
    grid = _create_grid(corners, view, augmentation)
    # Inference pads a box with black. Whole views are mirrored, which adds tissue in place of black.
    padding = "zeros" if view.view == "box" else "reflection"

    def sample_grid(source: Tensor) -> Tensor:
        return F.grid_sample(source, grid, padding_mode=padding, align_corners=False)

    # Reduced views sample a half-size copy, like area averaging at inference, as speckle aliases.
    gray = sample_grid(F.avg_pool2d(images, 2))
    if view.view == "box":
        shrinkage = (corners[:, 2:] - corners[:, :2]).mean(dim=1) * (side / 2 / view.size)
        gray = torch.lerp(sample_grid(images), gray, (shrinkage - 1).clamp(0, 1).view(-1, 1, 1, 1))
    gray, target = gray / 255, sample_grid(masks)
    if augmentation is not None and augmentation.fade:
        gray = _fade_lesions(gray, target, augmentation.fade)
    if augmentation is not None and augmentation.shadows and view.view == "scan_area":
        gray = _add_shadows(gray, target, augmentation.shadows)
    if augmentation is not None and augmentation.intensity:
        gray = _randomize_scanner(gray, augmentation.intensity)
    box = (
        torch.from_numpy(create_box_channel(view.size, view.context))
        .to(device, non_blocking=True)
        .expand_as(gray)
    )
    return torch.cat([gray, box], dim=1), target


def add_point_prompts(inputs: Tensor, target: Tensor, probability: float) -> None:
    """With `probability`, add a point in a lesion to each input and keep only that lesion in its target.

    Both tensors are modified in place. Points are sampled after augmentation, so that all are in view.
    """
    for index in (torch.rand(len(inputs)) < probability).nonzero()[:, 0].tolist():
        mask = (target[index, 0] > 0.5).cpu().numpy()
        pixels = np.argwhere(mask)
        if len(pixels) < MIN_MASK_PIXELS:
            continue
        y, x = pixels[int(torch.randint(len(pixels), ()))].tolist()
        labels = cv2.connectedComponents(mask.view(np.uint8))[1]
        # Dilation retains the interpolated edge of the selected lesion.
        selected = cv2.dilate((labels == labels[y, x]).view(np.uint8), np.ones((3, 3), np.uint8))
        target[index, 0] *= torch.from_numpy(selected).to(target.device)
        inputs[index, 1] = torch.from_numpy(create_point_channel(len(mask), (x, y))).to(inputs.device)


def _sample_uniform(limit: float, reference: Tensor, *shape: int) -> Tensor:
    return (torch.rand(len(reference), *shape, device=reference.device) * 2 - 1) * limit


def _sample_smooth_field(
    limit: float, reference: Tensor, channels: int, knots: tuple[int, int], size: int
) -> Tensor:
    return interpolate_knots(_sample_uniform(limit, reference, channels, *knots), (size, size))


def _create_grid(corners: Tensor, view: Preprocessing, augmentation: UltrasoundAugmentation | None) -> Tensor:
    center, half = (corners[:, 2:] + corners[:, :2]) / 2, (corners[:, 2:] - corners[:, :2]) / 2
    angle = torch.zeros_like(half[:, 0])
    displacement = None
    if augmentation is not None:
        if view.view == "scan_area":
            half = (
                half
                * (
                    _sample_uniform(augmentation.zoom, half, 1)
                    + _sample_uniform(augmentation.zoom / 2, half, 2)
                ).exp()
            )
            slack = (1 - half).clamp(min=0)
            # Keep the view near the top, as every scan starts at the skin.
            center_y = (
                half[:, 1] - 1 + slack[:, 1] * torch.rand_like(angle) ** 2 + _sample_uniform(0.03, half)
            )
            center = torch.stack(
                [_sample_uniform(1, half) * (slack[:, 0] + augmentation.zoom / 3), center_y], dim=1
            )
        angle = _sample_uniform(math.radians(augmentation.rotation), half)
        half = half * torch.stack(
            [torch.where(_sample_uniform(1, half) < 0, -1.0, 1.0), torch.ones_like(angle)], dim=1
        )
        displacement = _sample_uniform(2 * augmentation.warp, half, 2, 6, 6).movedim(1, -1)
    rotation = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)
    matrix = (half[:, :, None] * rotation).transpose(1, 2)
    return create_sampling_grid(matrix, center, (view.size, view.size), displacement)


def _fade_lesions(gray: Tensor, target: Tensor, probability: float) -> Tensor:
    """Reduce the contrast of lesions to their surroundings, with `probability`."""
    soft = F.avg_pool2d(target, 5, 1, 2)
    ring = F.interpolate(F.max_pool2d(F.avg_pool2d(target, 8), 3, 1, 1), gray.shape[2:]).sign() * (1 - soft)
    inside, surrounding = (
        (gray * region).sum((2, 3)) / (region.sum((2, 3)) + 1) for region in (target, ring)
    )
    strength = (0.35 + _sample_uniform(0.3, gray, 1)) * (_sample_uniform(1, gray, 1).abs() < probability)
    # Half of the increase is multiplicative, which preserves speckle.
    increase = (strength * (surrounding - inside).clamp(min=0))[..., None, None]
    return gray + soft * increase * (0.5 + 0.5 * (gray / (inside[..., None, None] + 0.02)).clamp(max=3))


def _add_shadows(gray: Tensor, target: Tensor, probability: float) -> Tensor:
    """Add a vertical shadow, like that of a nipple or a ligament, with `probability`."""
    axis = torch.linspace(0, 1, gray.shape[-1], device=gray.device)
    middle, half, top, edge, depth, selector = torch.rand(6, len(gray), 1, 1, 1, device=gray.device)
    edge_distance = (
        (axis - middle + _sample_smooth_field(0.025, gray, 1, (5, 1), len(axis))).abs()
        - 0.02
        - 0.13 * half**2
    )
    band = (-edge_distance / (0.005 + 0.025 * edge)).sigmoid() * (
        (axis[:, None] - 0.4 * top**2) * 25
    ).sigmoid()
    spares_lesion = (band * target).sum((1, 2, 3), keepdim=True) <= 0.1 * target.sum((1, 2, 3), keepdim=True)
    return gray * (1 - band * (0.35 + 0.55 * depth) * (selector < probability) * spares_lesion)


def _randomize_scanner(gray: Tensor, strength: float) -> Tensor:
    """Randomize scanner settings: smoothing, speckle, gain by depth and gray map."""
    size = gray.shape[-1]
    padded = F.pad(gray, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
    blurred = (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16
    gray = torch.lerp(gray, blurred, _sample_uniform(strength, gray, 1, 1, 1).clamp(max=1))
    speckle = _sample_smooth_field(1, gray, 1, (size * 3 // 4, size // 2), size)
    speckle = speckle * _sample_uniform(0.3 * strength, gray, 1, 1, 1).clamp(min=0)
    gain = _sample_smooth_field(0.25 * strength, gray, 1, (4, 1), size) + _sample_smooth_field(
        0.12 * strength, gray, 1, (3, 5), size
    )
    gray = gray * (speckle + gain + _sample_uniform(0.2 * strength, gray, 1, 1, 1)).exp()
    gray = (gray - _sample_uniform(0.06 * strength, gray, 1, 1, 1)).clamp(1e-4, 1)
    return (gray.log() * _sample_uniform(0.45 * strength, gray, 1, 1, 1).exp()).exp()
