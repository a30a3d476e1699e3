"""A full-size nnU-Net that finds lesions, made in minutes.

Training one takes days. So a narrow, shallow network is trained, and embedded in nnU-Net's default one.
The other weights are random: they have their full cost, and little effect on the output.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet

from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.inference.sliding_window import Tiles
from lobule.processing.resampling import resample_image
from lobule.simulation.mri import simulate_mri

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import nnunet_reference

CHANNELS = ["pre", "early"]
NARROW_WIDTHS = [8, 8, 16, 8]  # its last level only stands for the full network's deeper ones
TRAINING_STUDY_COUNT = 8
RANDOM_WEIGHT_SCALE = 0.05
LOGIT_SCALE = 3  # widens the margins as a long training would, and changes no mask
CROP_COUNT, CROP_SIZE = {3: 10, 2: 24}, {3: 24, 2: 48}
Study = dict[str, Image]


def simulate_study(seed: int, pixel_mm: float, lesions: int) -> Study:
    """An axial study of both breasts: the channels, `lesions` and `breast`."""
    options = {"sagittal": False, "implant": False, "mastectomy": False, "fat_suppressed": True}
    case = simulate_mri(seed, sequences=["dce"], pixel_mm=pixel_mm, lesions=lesions, **options)
    images = {name: phase.volume.load() for name, phase in zip(CHANNELS, case.study.phases, strict=False)}
    masks = {name: case.masks[name] for name in ("lesions", "breast")}
    return images | {
        name: LabelMap((mask.array > 0).astype(np.uint8), mask.grid) for name, mask in masks.items()
    }


def create_training_volumes(studies: Iterable[Study], spacing: float, rank: int, tile: Array) -> list[Array]:
    """Each is (pre, early, lesions), normalised and padded to a tile as nnU-Net would."""
    volumes = []
    for study in studies:
        source = study["pre"].grid
        steps = (*source.spacing[: 3 - rank], *[spacing] * rank)
        shape = (np.multiply(source.shape, source.spacing) / steps).astype(int)
        grid = source.with_spacing(steps, tuple(shape.tolist()))
        *images, mask = (
            resample_image(study[name], grid).array.astype(np.float32) for name in (*CHANNELS, "lesions")
        )
        volume = np.stack([*((image - image.mean()) / image.std() for image in images), mask])
        volumes.append(Tiles(grid.shape, tile.tolist()).pad(volume))
    return volumes


def sample_crops(
    volume: Array, lesion: Array | None, tile: Array, crop: Array, count: int, rng: np.random.Generator
) -> Array:
    """From one tile. The first holds the lesion, if there is one, and the second something that enhances."""
    shape = np.array(volume.shape[1:])
    corner = rng.integers(shape) - tile // 2 if lesion is None else lesion - rng.integers(tile)
    corner = corner.clip(0, shape - tile)
    starts = corner + rng.integers(tile - crop + 1, size=(count, 3))
    positions = corner + rng.integers(tile, size=(1000, 3))
    starts[1] = positions[np.argmax(volume[1][*positions.T] - volume[0][*positions.T])] - crop // 2
    if lesion is not None:
        starts[0] = lesion - rng.integers(crop // 4, crop - crop // 4)
    return np.stack([volume[:, *map(slice, start, start + crop)] for start in starts.clip(0, shape - crop)])


def train_narrow(
    studies: Iterable[Study], patch: Sequence[int], spacing: float, steps: int
) -> dict[str, torch.Tensor]:
    """Normalising over small crops of one tile is like normalising the tile, and far cheaper."""
    rank, rng = len(patch), np.random.default_rng(0)
    tile, crop = np.array([1, *patch][-3:]), np.array([1, *[CROP_SIZE[rank]] * rank][-3:])
    torch.manual_seed(0)
    network = PlainConvUNet(
        *(
            len(CHANNELS),
            len(NARROW_WIDTHS),
            NARROW_WIDTHS,
            getattr(torch.nn, f"Conv{rank}d"),
            3,
            [1, 2, 2, 2],
            2,
            2,
            2,
        ),
        conv_bias=True,
        norm_op=getattr(torch.nn, f"BatchNorm{rank}d"),
        norm_op_kwargs={"track_running_stats": False},
        nonlin=torch.nn.LeakyReLU,
    )
    for values in network.decoder.transpconvs[0].requires_grad_(False).parameters():
        values.zero_()
    head = network.decoder.seg_layers[-1]
    head.bias.data[:] = torch.tensor([4.0, -4.0])
    layout = torch.channels_last_3d if rank == 3 else torch.channels_last  # twice as fast
    optimizer = torch.optim.Adam(network.to(memory_format=layout).parameters(), 0.01, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    volumes = create_training_volumes(studies, spacing, rank, tile)
    lesions = [np.argwhere(volume[-1]) for volume in volumes]
    for step in range(steps):
        index = rng.integers(len(volumes))
        center = rng.choice(lesions[index]) if step % 2 else None
        batch = torch.from_numpy(
            sample_crops(volumes[index], center, tile, crop, CROP_COUNT[rank], rng)
        ).reshape(CROP_COUNT[rank], -1, *crop[-rank:])
        batch = batch.flip([axis for axis in range(2, 2 + rank) if rng.random() < 0.5])
        outputs, mask = network(batch[:, :-1].contiguous(memory_format=layout)), batch[:, -1]
        probabilities = outputs.softmax(1)[:, 1]
        dice = 2 * (probabilities * mask).sum() / (probabilities.sum() + mask.sum() + 1)
        optimizer.zero_grad()
        (10 * torch.nn.functional.cross_entropy(outputs, mask.long()) - dice).backward()
        optimizer.step()
        schedule.step()
    for values in head.requires_grad_(False).parameters():
        values *= LOGIT_SCALE
    return dict(network.named_parameters())


def embed_weights(
    narrow: dict[str, torch.Tensor], extra_level_count: int, full: dict[str, torch.Tensor]
) -> None:
    for name, small in narrow.items():
        # The decoder's stages are numbered from the bottom.
        full_name = re.sub(
            r"^(decoder\.\w+\.)(\d+)", lambda match: f"{match[1]}{int(match[2]) + extra_level_count}", name
        )
        small, large = small.detach(), full[full_name]
        if small.ndim == 1:
            large[: len(small)] = small
            continue
        if "transpconvs" in name:
            small, large = small.swapaxes(0, 1), large.swapaxes(0, 1)
        large[: len(small)] *= RANDOM_WEIGHT_SCALE
        # The first convolution of a decoder stage takes two tensors, joined.
        chunk_count = 2 if re.match(r"decoder\.stages\.\d+\.convs\.0\.", name) else 1
        for source, target in zip(small.chunk(chunk_count, 1), large.chunk(chunk_count, 1), strict=True):
            target[: len(source), : source.shape[1]] += source


def create_stand_in(
    directory: Path, patch: Sequence[int], spacing: float, steps: int, real_studies: Sequence[Study] = ()
) -> tuple[Path, Path]:
    """Write and return the results directories of the full-size network for `patch` and the narrow one.

    Both are trained on `real_studies`, and on simulated ones up to `TRAINING_STUDY_COUNT`.
    """
    simulated = (simulate_study(seed + 1, 1.5, 3) for seed in range(len(real_studies), TRAINING_STUDY_COUNT))
    rank, narrow = len(patch), train_narrow(chain(real_studies, simulated), patch, spacing, steps)

    def write_results_directory(name: str, widths: Sequence[int]) -> Path:
        plans = nnunet_reference.create_plans(
            patch, [spacing] * rank, [1] + [2] * (len(widths) - 1), widths, channels=2
        )
        fill = partial(embed_weights, narrow, len(widths) - len(NARROW_WIDTHS))
        return nnunet_reference.write_untrained_model(
            directory / name, plans, nnunet_reference.describe_dataset(CHANNELS), modify_weights=fill
        )

    widths = [min(32 * 2**level, 320 if rank == 3 else 512) for level in range(int(np.log2(patch[0])) - 1)]
    return write_results_directory("full", widths), write_results_directory("narrow", NARROW_WIDTHS)
