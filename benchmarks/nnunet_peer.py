"""nnU-Net's own predictor on its default network. The weights are random, which does not change its speed."""

import os
import time
from collections.abc import Sequence
from typing import Any

os.environ |= {
    "nnUNet_raw": ".",
    "nnUNet_preprocessed": ".",
    "nnUNet_results": ".",
    "nnUNet_compile": "false",
}

import numpy as np
import torch
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager


def create_predictor(patch: Sequence[int], mirroring: bool) -> Any:
    """One fold at 1 mm, laid out as nnU-Net's planner would for this patch."""
    rank = len(patch)
    _, strides, kernels, padded, _ = get_pool_and_conv_props([1.0] * rank, list(patch), 4, 999999)
    stages = len(strides)
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": {
            "n_stages": stages,
            "features_per_stage": [min(32 * 2**level, 512 if rank == 2 else 320) for level in range(stages)],
            "conv_op": f"torch.nn.Conv{rank}d",
            "kernel_sizes": kernels,
            "strides": strides,
            "n_conv_per_stage": [2] * stages,
            "n_conv_per_stage_decoder": [2] * (stages - 1),
            "conv_bias": True,
            "norm_op": f"torch.nn.InstanceNorm{rank}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [int(size) for size in padded],
        "spacing": [1.0] * rank,
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
        "architecture": architecture,
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        options = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}_kwargs"] = options
    plans = PlansManager(
        {
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "label_manager": "LabelManager",
            "foreground_intensity_properties_per_channel": {"0": {}},
            "configurations": {"peer": configuration},
        }
    )
    network = get_network_from_plans(*architecture.values(), 1, 2, allow_init=True, deep_supervision=False)
    peer = nnUNetPredictor(
        use_mirroring=mirroring,
        perform_everything_on_device=False,
        device=torch.device("cpu"),
        allow_tqdm=False,
    )
    dataset = {"channel_names": {"0": "image"}, "labels": {"background": 0, "lesion": 1}}
    axes = tuple(range(rank))
    peer.manual_initialization(
        network,
        plans,
        plans.get_configuration("peer"),
        [network.state_dict()],
        dataset,
        "nnUNetTrainer",
        axes,
    )
    return peer


def time_volume(
    peer: Any, voxels: np.ndarray, spacing: Sequence[float], timed_count: int
) -> tuple[float, int]:
    """Return the seconds for one (channels, slices, rows, columns) volume, and its tile count.

    Preprocessing, blending and export all run. The network runs on only the first `timed_count` tiles.
    Each other tile reuses the last logits, and is counted at the duration of the fastest tile.
    """
    run, durations, logits, tile_count = peer._internal_maybe_mirror_and_predict, [], None, 0

    def predict_tile(tile: torch.Tensor) -> torch.Tensor:
        nonlocal logits, tile_count
        tile_count += 1
        if tile_count <= timed_count:
            start = time.perf_counter()
            logits = run(tile)
            durations.append(time.perf_counter() - start)
        return logits.clone()

    peer._internal_maybe_mirror_and_predict = predict_tile
    start = time.perf_counter()
    peer.predict_single_npy_array(voxels.astype(np.float32), {"spacing": spacing})
    return time.perf_counter() - start + (tile_count - len(durations)) * min(durations), tile_count
