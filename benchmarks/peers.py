"""Timings of other tools on the input of a benchmark row."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
from inputs import BenchmarkInputs
from PIL import Image
from table import BenchmarkRow
from timing import OUTPUT_DIRECTORY, time_call, time_command

import lobule
from lobule.datasets.manifest import read_manifest, select_split
from lobule.datasets.samples import read_channels
from lobule.io.masks.reader import read_mask
from lobule.metrics.overlap import compute_overlap
from lobule.processing.resampling import resample_image
from lobule.tasks.breast_density import find_breasts

# nnU-Net's times are scaled from a sample, because a full run takes most of an hour.
TIMED_IMAGE_COUNT = 12
TIMED_TILE_COUNT = 4
DUKE_PATCH_COUNT = 8 * 8 * 3


def time_nnunet_2d(
    inputs: BenchmarkInputs, row: BenchmarkRow, dataset: Path, image_count: int = TIMED_IMAGE_COUNT
) -> None:
    from nnunet_peer import create_predictor

    training, cases = select_split(read_manifest(inputs.ultrasound), "train"), read_manifest(dataset)
    median_shape = np.median(
        [Image.open(case.paths["image"]).size[::-1] for case in training], axis=0
    ).astype(int)
    peer = create_predictor(median_shape, mirroring=True)
    sample_indices = np.linspace(0, len(cases) - 1, 1 if inputs.quick else image_count).astype(int)

    def predict_sample(output_directory: Path) -> None:
        for index in sample_indices:
            image = np.asarray(Image.open(cases[index].paths["image"]).convert("L"), np.float32)[None, None]
            mask = peer.predict_single_npy_array(image, {"spacing": (999, 1, 1)})
            Image.fromarray(mask[0].astype(np.uint8)).save(output_directory.with_suffix(".png"))

    row.peer = f"nnU-Net 2D, one fold with mirroring; scaled from {len(sample_indices)} images"
    row.peer_s = time_call(predict_sample, 1) * len(cases) / len(sample_indices)


def time_nnunet_3d(inputs: BenchmarkInputs, row: BenchmarkRow, study: Path) -> None:
    from nnunet_peer import create_predictor, time_volume

    phase = lobule.read(study).phases[1].volume.load()
    voxels, tile_size, timed_count = (
        (phase.array[:40, :80, :80], 32, 2) if inputs.quick else (phase.array, 128, TIMED_TILE_COUNT)
    )
    row.peer_s, tile_count = time_volume(
        create_predictor((tile_size,) * 3, mirroring=False), voxels[None], phase.grid.spacing, timed_count
    )
    row.peer = (
        "nnU-Net 3D on one phase, one fold, no mirroring; "
        f"network scaled from {timed_count} of {tile_count} tiles"
    )


def time_imported_nnunet(inputs: BenchmarkInputs, row: BenchmarkRow, manifest: Path, mask_path: Path) -> None:
    """Time all of nnU-Net's predictor, from the files to its mask, and compare that with `mask_path`."""
    from nnunet_stand_in import CHANNELS, nnunet_reference

    (case,), start = read_manifest(manifest), time.perf_counter()
    peer = nnunet_reference.create_predictor(inputs.prepare_imported_nnunet() / "full")
    files = [case.paths[name] for name in CHANNELS]
    peer_path = nnunet_reference.predict(peer, files, inputs.root / "nnunet-mask")
    row.peer, row.peer_s = "nnU-Net's predictor, with mirroring", time.perf_counter() - start
    anatomy = read_channels(case, ["pre"])["pre"]
    breast = resample_image(find_breasts(lobule.load_model("mri-breast"), anatomy).coarse, anatomy.grid)
    actual, expected = (
        (read_mask(path, anatomy.grid) > 0) & (breast.array > 0) for path in (mask_path, peer_path)
    )
    row.peer += (
        f"; Dice {compute_overlap(actual, expected).dice:.4f} on its {expected.sum()} voxels in the breast"
    )


def time_duke_density(inputs: BenchmarkInputs, row: BenchmarkRow, _: Path) -> None:
    """Time the two networks of Lew et al. with random weights, as their predict.py configures them."""
    import torch
    from unet import UNet3D

    def time_pass(channel_count: int, class_count: int, shape: Sequence[int], repeats: int) -> float:
        network = UNet3D(
            in_channels=channel_count,
            out_classes=class_count,
            num_encoding_blocks=3,
            padding=True,
            normalization="batch",
        ).eval()
        batch = torch.randn(1, channel_count, *([16] * 3 if inputs.quick else shape))
        with torch.inference_mode():
            return min(time_call(lambda _: network(batch), 1) for _ in range(repeats))

    row.peer = f"Duke's two networks alone; scaled from {TIMED_TILE_COUNT} of {DUKE_PATCH_COUNT} patches"
    patch_seconds = time_pass(2, 3, (96, 96, 96), TIMED_TILE_COUNT)
    row.peer_s = time_pass(1, 1, (144, 144, 96), 1) + DUKE_PATCH_COUNT * patch_seconds


def time_pydicom_headers(row: BenchmarkRow, directory: Path) -> None:
    paths = list(directory.rglob("*.dcm"))
    row.peer = f"pydicom, only the {len(paths)} headers, warm"
    row.peer_s = time_call(lambda _: [pydicom.dcmread(path, stop_before_pixels=True) for path in paths])


def time_dcm2niix(row: BenchmarkRow, directory: Path) -> None:
    row.peer, row.peer_s = (
        "`dcm2niix -z y`",
        time_command("dcm2niix", "-z", "y", "-o", OUTPUT_DIRECTORY, directory, repeats=1)[0],
    )
