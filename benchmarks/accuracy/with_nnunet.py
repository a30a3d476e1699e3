"""Train nnU-Net v2 in 2D for a given time, and write its masks for the held-out images.

    python benchmarks/accuracy/with_nnunet.py WORK/Dataset001_Ultrasound OUT MINUTES [--size PIXELS]

The data set is from `lobule dataset export --format nnunet`. Plans, augmentation, loss and predictor are
nnU-Net's own. Only its steps are timed, and its learning rate falls over the time given. On a CPU it
trains in bfloat16 where Lobule would.
"""

import argparse
import json
import os
import shutil
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from lobule.training.distributed import DistributedContext

RESIZED_BATCH = 8  # For small images nnU-Net plans a batch that fills a GPU, which allows few steps on a CPU.


def resize_dataset(raw: Path, size: int) -> Path:
    """Write a copy of the training data whose images are squares of `size` pixels, and return its path."""
    resized = raw.parent / f"size-{size}" / raw.name
    for directory, scale in (("imagesTr", 1), ("labelsTr", 255)):
        (resized / directory).mkdir(parents=True, exist_ok=True)
        for path in (raw / directory).iterdir():
            pixels = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) * scale
            pixels = cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA)
            cv2.imwrite(str(resized / directory / path.name), (pixels / scale).round().astype(np.uint8))
    shutil.copy(raw / "dataset.json", resized)
    return resized


def main(raw: Path, output: Path, minutes: float, size: int | None) -> None:
    test_directory, raw = raw / "imagesTs", resize_dataset(raw.resolve(), size) if size else raw.resolve()
    prepared = raw.parent / "preprocessed"
    os.environ.update(
        nnUNet_raw=str(raw.parent),
        nnUNet_preprocessed=str(prepared),
        nnUNet_results=str(raw.parent / "results"),
    )
    # Compiling would take much of a short run.
    os.environ.setdefault("nnUNet_compile", "false")
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.run.run_training import get_trainer_from_args

    dataset_id, core_count = int(raw.name[7:10]), len(os.sched_getaffinity(0))
    if not (prepared / raw.name / "gt_segmentations").exists():
        planning.extract_fingerprints([dataset_id], num_processes=core_count, verbose=False)
        planning.plan_experiments([dataset_id])
        planning.preprocess([dataset_id], configurations=["2d"], num_processes=[core_count])

    os.environ.update(nnUNet_n_proc_DA=str(core_count - 1))  # 0 augments in this process.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = True
    trainer = get_trainer_from_args(raw.name, "2d", "all", device=device)
    if size:
        trainer.configuration_manager.configuration["batch_size"] = RESIZED_BATCH
    trainer.on_train_start()
    trainer.network.to(memory_format=torch.channels_last).train()
    use_bfloat16 = device.type == "cpu" and DistributedContext(device).has_bfloat16()

    def run_step() -> float:
        batch = next(trainer.dataloader_train)
        with torch.autocast("cpu", enabled=use_bfloat16):
            return float(trainer.train_step(batch)["loss"])

    run_step()
    start, step_count = time.monotonic(), 1
    while (progress := (time.monotonic() - start) / (60 * minutes)) < 1:
        trainer.lr_scheduler.step(progress * trainer.num_epochs)
        loss = run_step()
        step_count += 1
        if step_count % trainer.num_iterations_per_epoch == 0:
            print(f"step {step_count}, loss {loss:.3f}", flush=True)
    trainer.on_train_end()

    trainer.set_deep_supervision_enabled(False)
    # On a CPU at full size, mirroring would make predicting take several times as long as training.
    use_mirroring = bool(size) or device.type == "cuda"
    predictor = nnUNetPredictor(use_mirroring=use_mirroring, device=device, allow_tqdm=False)
    plan = trainer.configuration_manager
    predictor.manual_initialization(
        trainer.network,
        trainer.plans_manager,
        plan,
        [trainer.network.state_dict()],
        trainer.dataset_json,
        type(trainer).__name__,
        trainer.inference_allowed_mirroring_axes,
    )
    output.mkdir(parents=True)
    for path in sorted(test_directory.iterdir()):
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        resized = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA) if size else image
        _, probabilities = predictor.predict_single_npy_array(
            resized[None, None].astype(np.float32), {"spacing": (999, 1, 1)}, None, None, True
        )
        mask = cv2.resize(probabilities[1, 0], image.shape[::-1]) > 0.5
        cv2.imwrite(str(output / path.name.replace("_0000.png", ".png")), mask.view(np.uint8))
    print(
        json.dumps(
            {"minutes": minutes, "steps": step_count, "batch": trainer.batch_size, "patch": plan.patch_size}
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("minutes", type=float)
    parser.add_argument("--size", type=int, help="resize the images to squares of this many pixels")
    main(**vars(parser.parse_args()))
