"""Train a MONAI U-Net for a given time, and write its masks for the held-out images.

    python benchmarks/accuracy/with_monai.py WORK/Dataset001_Ultrasound OUT MINUTES

The data set is from `lobule dataset export --format nnunet`. Only the steps are timed.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import RandomSampler

SIZE, BATCH_SIZE, LEARNING_RATE = 256, 8, 2e-3
KEYS = ["image", "label"]


def read_pixels(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path), np.float32)[None]


def main(raw: Path, output: Path, minutes: float) -> None:
    set_determinism(0)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    resize = transforms.Resized(KEYS, (SIZE, SIZE), mode="area", allow_missing_keys=True)
    standardize = transforms.NormalizeIntensityd("image")
    augmentations = [
        transforms.RandFlipd(KEYS, 0.5, spatial_axis=1),
        transforms.RandAffined(
            KEYS, (SIZE, SIZE), 0.8, 0.2, translate_range=(20, 20), scale_range=(0.25, 0.25), cache_grid=True
        ),
        transforms.RandAdjustContrastd("image", 0.5, (0.7, 1.5)),
        standardize,
        transforms.RandGaussianNoised("image", 0.2),
    ]
    cases = [
        {"image": read_pixels(raw / "imagesTr" / f"{label.stem}_0000.png"), "label": read_pixels(label)}
        for label in sorted((raw / "labelsTr").iterdir())
    ]
    data = CacheDataset(cases, transforms.Compose([resize, *augmentations]), progress=False)
    sampler = RandomSampler(data, replacement=True, num_samples=10**9)
    batches = iter(DataLoader(data, len(os.sched_getaffinity(0)) - 1, batch_size=BATCH_SIZE, sampler=sampler))

    network = UNet(2, 1, 1, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch").to(device)
    optimizer, criterion = torch.optim.AdamW(network.parameters()), DiceCELoss(sigmoid=True, batch=True)

    def train_step(learning_rate: float) -> None:
        batch = next(batches)
        image, label = (batch[key].as_tensor().to(device) for key in KEYS)
        optimizer.param_groups[0]["lr"] = learning_rate
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = network(image)
        criterion(logits.float(), label).backward()
        optimizer.step()
        optimizer.zero_grad()

    train_step(LEARNING_RATE)
    start, step_count = time.monotonic(), 1
    while (progress := (time.monotonic() - start) / (60 * minutes)) < 1:
        train_step(LEARNING_RATE * (1 - progress))
        step_count += 1

    output.mkdir(parents=True)
    network.eval().requires_grad_(False)
    for path in (raw / "imagesTs").iterdir():
        image = read_pixels(path)
        logits = network(standardize(resize({"image": image}))["image"].as_tensor()[None].to(device))
        mask = F.interpolate(logits, image.shape[1:], mode="bilinear")[0, 0].cpu().numpy() > 0
        Image.fromarray(mask.astype(np.uint8)).save(output / path.name.replace("_0000.png", ".png"))
    print(json.dumps({"minutes": minutes, "steps": step_count, "batch": BATCH_SIZE, "patch": [SIZE, SIZE]}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), float(sys.argv[3]))
