"""An imported full-size nnU-Net against nnU-Net's own predictor: end to end, and each gain apart.

In 3D, nnU-Net needs half an hour for a study on two cores. So the runs from files to the mask's file take
part of a simulated study, and on the whole study the passes through the network are counted.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from nnunet_stand_in import CHANNELS, Study, create_stand_in, nnunet_reference, simulate_study

import lobule
from lobule.core.grid import Array
from lobule.core.parallel import get_core_count
from lobule.io.volumes import encode_nifti
from lobule.metrics.overlap import compute_overlap
from lobule.nnunet_import.convert import import_nnunet
from lobule.processing.preprocess.nnunet import prepare_inputs
from lobule.tasks.breast_density import find_breasts

PATCH, TILE_MM = {3: 128, 2: 512}, {3: 128, 2: 384}
BLOCK_MM = (127, 127, 190)  # two tiles
SLICES = 10
STEPS = {3: 400, 2: 1200}  # of training
SHORTCUTS = {
    "Same settings (`--exact`)": [],
    "Cropping to the breast alone": ["breast"],
    "Skipping air alone": ["air"],
    "Screening alone": ["screen"],
    "Screening and stopping early": ["early_stop"],
    "The defaults, which are all four": ["breast", "air", "screen", "early_stop"],
}


def time_result(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def crop_study(study: Study, rank: int) -> Study:
    """In 3D a block around the lesion, and in 2D slices from all through the study."""
    grid, center = study["pre"].grid, np.median(np.argwhere(study["lesions"].array), axis=0).astype(int)
    if rank == 3:
        sizes = np.minimum(grid.shape, np.divide(BLOCK_MM, grid.spacing).astype(int))
        starts = (center - sizes // 2).clip(0, grid.shape - sizes)
        window = tuple(map(slice, starts.tolist(), (starts + sizes).tolist()))
    else:
        step = grid.shape[0] // SLICES
        window = (slice(center[0] % step, step * SLICES, step), slice(None), slice(None))
    return {name: type(image)(image.array[window], grid.crop(window)) for name, image in study.items()}


def write_study(study: Study, directory: Path) -> list[Path]:
    directory.mkdir()
    for name in CHANNELS:
        (directory / f"{name}.nii.gz").write_bytes(encode_nifti(study[name]))
    (directory / "manifest.csv").write_text("case,pre,early\none,pre.nii.gz,early.nii.gz\n")
    return [directory / f"{name}.nii.gz" for name in CHANNELS]


def load_with_shortcuts(directory: Path, shortcuts: list[str]) -> Any:
    card = json.loads((directory / "card.json").read_text())
    card["stages"][0]["preprocessing"]["shortcuts"] = shortcuts
    (directory / "card.json").write_text(json.dumps(card))
    return lobule.load_model(directory)


def report_end_to_end(results: Path, directory: Path, study: Study, root: Path) -> None:
    """Time model loading, file reading, inference and mask writing in both tools."""
    files, breast = write_study(study, root / "part"), study["breast"].array > 0

    def read_mask(path: Path) -> Array:
        return sitk.GetArrayFromImage(sitk.ReadImage(path)) > 0

    peer_seconds, path = time_result(
        lambda: nnunet_reference.predict(nnunet_reference.create_predictor(results), files, root / "peer")
    )
    expected = read_mask(path)
    actual, reference = expected & breast, study["lesions"].array > 0
    print(
        f"End to end on {expected.shape} voxels. In the breast nnU-Net marks {actual.sum()}, at Dice "
        f"{compute_overlap(actual, reference).dice:.2f} with the simulated lesion.\n\n"
        "| Run | Seconds | Gain | Dice in the breast | Dice everywhere |\n|---|---|---|---|---|\n"
        f"| nnU-Net | {peer_seconds:.1f} | | | |",
        flush=True,
    )
    for name, shortcuts in SHORTCUTS.items():
        if len(shortcuts) != 1:
            paths = root / "part/manifest.csv", root / f"masks{len(shortcuts)}"
            lobule_seconds, predictions = time_result(
                lambda selected=shortcuts, paths=paths: lobule.predict(
                    load_with_shortcuts(directory, selected), *paths
                )
            )
            actual = read_mask(predictions.written[0])
            inside = compute_overlap(actual & breast, expected & breast)
            everywhere = compute_overlap(actual, expected)
            print(
                f"| {name} | {lobule_seconds:.1f} | {peer_seconds / lobule_seconds:.1f}× "
                f"| {inside.dice:.4f} | {everywhere.dice:.4f} |",
                flush=True,
            )


def report_steps(results: Path, directory: Path, study: Study, root: Path) -> None:
    peer = nnunet_reference.create_predictor(results)
    model = lobule.load_model(directory).predictors["lesion"]
    files, images = write_study(study, root / "whole"), [study[name] for name in CHANNELS]
    arrays, properties = peer.plans_manager.image_reader_writer_class().read_images(list(map(str, files)))
    preprocessing_arguments = properties, peer.plans_manager, peer.configuration_manager, peer.dataset_json
    preprocessor = peer.configuration_manager.preprocessor_class(False)
    tile = np.random.default_rng(0).normal(size=(2, *[1, *model.preprocessing.patch][-3:])).astype(np.float32)
    batch = torch.from_numpy(tile).reshape(1, 2, *model.preprocessing.patch)
    model.run_pass(tile, 0, ())  # Load the graph before timing.
    steps = {
        "Normalising and resampling the study": (
            lambda: preprocessor.run_case_npy(arrays, None, *preprocessing_arguments),
            lambda: prepare_inputs(model.preprocessing, images, images[0].grid),
        ),
        "One pass, in float32": (lambda: peer.network.eval()(batch), lambda: model.run_pass(tile, 0, ())),
    }
    print("\n| Part | nnU-Net, s | Lobule, s | Gain |\n|---|---|---|---|")
    for name, pair in steps.items():
        with torch.inference_mode():
            peer_seconds, lobule_seconds = (time_result(function)[0] for function in pair)
        print(
            f"| {name} | {peer_seconds:.2f} | {lobule_seconds:.2f} | {peer_seconds / lobule_seconds:.1f}× |",
            flush=True,
        )


def report_passes(narrow: Path, study: Study) -> None:
    """Count the passes, running each distinct one once."""
    elapsed, breasts = time_result(lambda: find_breasts(lobule.load_model("mri-breast"), study["pre"]))
    run_pass = load_with_shortcuts(narrow, []).predictors["lesion"].run_pass
    pass_logits = {}
    counts = []

    def count_pass(tile: Array, fold: int, flips: tuple[int, ...]) -> Array:
        counts[-1] += 1
        if (key := (tile[..., ::8, ::8].tobytes(), flips)) not in pass_logits:
            pass_logits[key] = run_pass(tile, fold, flips)
        return pass_logits[key].copy()

    print(f"\nThe whole study has {study['pre'].grid.shape} voxels. Finding the breasts: {elapsed:.1f} s.\n")
    print("| Shortcuts | Passes | Gain |\n|---|---|---|")
    for name, shortcuts in SHORTCUTS.items():
        model = load_with_shortcuts(narrow, shortcuts)
        model.predictors["lesion"].run_pass = count_pass
        counts.append(0)
        model.predict_logits(study, breasts.coarse)
        print(f"| {name} | {counts[-1]} | {counts[0] / counts[-1]:.1f}× |", flush=True)


def main(root: Path, rank: int, shrink: int) -> None:
    patch = PATCH[rank] // shrink
    print(f"\n## {rank}D: tiles of {patch}, one fold, mirrored; {get_core_count()} cores\n", flush=True)
    results, narrow = create_stand_in(root, [patch] * rank, TILE_MM[rank] / patch, STEPS[rank])
    study = simulate_study(0, 1.2, 1)
    for name, trained in (("model", results), ("narrow-model", narrow)):
        import_nnunet(trained, root / name)
    report_end_to_end(results, root / "model", crop_study(study, rank), root)
    report_steps(results, root / "model", study, root)
    report_passes(root / "narrow-model", study)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimensions", type=int, choices=[2, 3], help="both by default")
    parser.add_argument("--shrink", type=int, choices=[1, 2, 4], default=1, help="tiles of coarser voxels")
    options = parser.parse_args()
    torch.set_num_threads(get_core_count())
    for rank in [options.dimensions] if options.dimensions else [3, 2]:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), rank, options.shrink)
