"""Batches of slices, with one random spatial transform for all planes of an example."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lobule.core.grid import Array
from lobule.training.strategies.slices.recipe import MethodAugmentation
from lobule.training.transforms import create_sampling_grid, interpolate_knots

ELASTIC_KNOT_COUNT = 5  # Along each axis.
SHADING_KNOT_COUNT = 3


def stack_examples(examples: Sequence[Sequence[Array]]) -> list[Tensor]:
    """Stack each plane over the examples, as (batch, 1, rows, columns) at the first example's size."""
    batch = []
    for planes in zip(*examples, strict=True):
        shape = planes[0].shape
        # PyTorch converts float16 faster than NumPy does.
        tensors = [torch.from_numpy(np.ascontiguousarray(plane))[None, None].float() for plane in planes]
        resized = [
            tensor if tensor.shape[2:] == shape else F.interpolate(tensor, shape, mode="bilinear")
            for tensor in tensors
        ]
        batch.append(torch.cat(resized))
    return batch


def augment_examples(
    examples: Sequence[Sequence[Array]], augmentation: MethodAugmentation, rng: np.random.Generator
) -> list[Tensor]:
    """Stack and transform examples, each a list of input planes, then the target, then the weight."""
    if augmentation.quarter_turns and any(
        plane.shape[0] != plane.shape[1] for example in examples for plane in example
    ):
        # Rotating a non-square image within its frame would stretch it, so the whole batch is rotated.
        turn_count = int(rng.integers(4))
        examples = [[np.rot90(plane, turn_count) for plane in example] for example in examples]
        augmentation = augmentation.model_copy(update={"quarter_turns": False})
    batch = stack_examples(examples)
    if augmentation == MethodAugmentation():
        return batch
    transforms = [_sample_transform(example[-2], augmentation, rng) for example in examples]
    matrix, offset, displacement = (
        torch.from_numpy(np.stack(values)).float() for values in zip(*transforms, strict=True)
    )
    for shape in {planes.shape[2:] for planes in batch}:
        indices = [index for index, planes in enumerate(batch) if planes.shape[2:] == shape]
        grid = create_sampling_grid(matrix, offset, shape, displacement)
        channels = torch.cat([batch[index] for index in indices], dim=1)
        transformed = F.grid_sample(channels, grid, padding_mode="border", align_corners=False)
        for index, planes in zip(indices, transformed.split(1, dim=1), strict=True):
            batch[index] = planes
    if augmentation.shading:
        knots = rng.uniform(-1, 1, (len(examples), 1, SHADING_KNOT_COUNT, SHADING_KNOT_COUNT))
        log_gain = torch.from_numpy(knots * augmentation.shading).float()
        batch[:-2] = [_apply_shading(planes, log_gain) for planes in batch[:-2]]
    return batch if augmentation.crop is None else _crop_batch(batch, augmentation.crop, rng)


def _apply_shading(planes: Tensor, log_gain: Tensor) -> Tensor:
    """Scale each plane's intensities above its minimum by a smooth gain. Blanked pixels stay 0."""
    minimum = planes.amin(dim=(2, 3), keepdim=True)
    gain = interpolate_knots(log_gain, planes.shape[2:]).exp()
    return ((planes - minimum) * gain + minimum) * (planes != 0)


def _crop_batch(batch: Sequence[Tensor], side: int, rng: np.random.Generator) -> list[Tensor]:
    """Crop each example to `side` pixels around a random pixel that has loss weight, if any has."""
    windows = []
    for weight in batch[-1][:, 0].numpy():
        center = rng.choice(np.argwhere(weight >= 0.5 * weight.max()))
        top, left = np.clip(center - side // 2, 0, np.subtract(weight.shape, side))
        windows.append(np.s_[:, top : top + side, left : left + side])
    return [
        torch.stack([plane[window] for plane, window in zip(planes, windows, strict=True)])
        for planes in batch
    ]


def _sample_transform(
    target: Array, augmentation: MethodAugmentation, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return one example's matrix, offset and displacement for `create_sampling_grid`."""
    degrees = rng.uniform(-1, 1) * augmentation.rotation
    if augmentation.quarter_turns:
        degrees += 90 * rng.integers(4)
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    flips = np.where([augmentation.mirror != "no", augmentation.mirror == "both"], rng.choice([-1, 1], 2), 1)
    crop_fraction = rng.uniform(augmentation.patch, 1)
    zoom = rng.uniform(min(augmentation.scale), max(augmentation.scale))
    matrix = np.array([[cosine, -sine], [sine, cosine]]) * flips * crop_fraction / zoom

    low, high = np.full(2, crop_fraction - 1), np.full(2, 1 - crop_fraction)
    if crop_fraction < 1 and (peak := (target := target.astype(np.float32)).max()) > 0:
        # The crop of a positive slice must contain part of its mask.
        pixel = rng.choice(np.argwhere(target >= 0.5 * peak))
        point = ((2 * pixel + 1) / target.shape - 1)[::-1]
        radius = 0.8 * crop_fraction
        low, high = np.clip(point - radius, low, high), np.clip(point + radius, low, high)
    displacement = rng.uniform(-2, 2, (ELASTIC_KNOT_COUNT, ELASTIC_KNOT_COUNT, 2)) * augmentation.elastic
    return matrix, rng.uniform(low, high), displacement
