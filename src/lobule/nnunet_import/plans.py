"""What nnU-Net's plans say, as data. No class that they name is ever imported."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lobule.core.errors import ModelError
from lobule.processing.preprocess.config import Interpolation, Scaling

Settings = Mapping[str, Any]

IMAGE_READER = "NaturalImage2DIO"
# The orientation that each reader gives a volume.
READERS = {
    **dict.fromkeys([IMAGE_READER, "SimpleITKIO", "NibabelIO"]),
    **dict.fromkeys(["SimpleITKIOWithReorient", "NibabelIOWithReorient"], "RAS"),
}
SCHEMES = [f"{name}Normalization" for name in ("ZScore", "CT", "No", "RescaleTo01", "RGBTo01")]
NORMS = [f"{kind}Norm{rank}d" for kind in ("Instance", "Batch") for rank in (2, 3)]
# These are read below, show in the weights, or act in training only.
SUPPORTED_OPTIONS = {
    *("strides", "norm_op", "norm_op_kwargs", "nonlin", "nonlin_kwargs"),
    *("n_stages", "features_per_stage", "conv_op", "kernel_sizes", "conv_bias", "stem_channels"),
    *("n_conv_per_stage", "n_blocks_per_stage", "n_conv_per_stage_decoder"),
    *("dropout_op", "dropout_op_kwargs", "deep_supervision"),
}


@dataclass(frozen=True)
class Layout:
    """The settings that the weights do not determine. Sizes have three axes, also in 2D."""

    residual: bool
    patch: tuple[int, ...]
    strides: list[tuple[int, ...]]
    epsilon: float
    slope: float


def require_supported(kind: str, name: object, known: Collection[str]) -> str:
    """Return the last component of the dotted `name`, or raise `ModelError` if it is not in `known`."""
    class_name = str(name).rpartition(".")[2]
    if class_name not in known:
        raise ModelError(f"the {kind} '{name}' is not supported; Lobule imports {', '.join(known)}")
    return class_name


def resolve_configuration(plans: Settings, name: str) -> Settings:
    """Return the configuration `name`, merged with those that it inherits from."""
    settings: dict[str, Any] = {}
    chain: list[str] = []
    parent: str | None = name
    while parent is not None:
        if parent in chain or parent not in plans["configurations"]:
            raise ModelError(
                f"the configuration '{parent}' is missing from the plans, or inherits from itself"
            )
        chain.append(parent)
        settings = plans["configurations"][parent] | settings
        parent = plans["configurations"][parent].get("inherits_from")
    if previous := settings.get("previous_stage"):
        raise ModelError(
            f"'{name}' is a cascade on '{previous}', and cascades are not supported; "
            "import 3d_fullres, 3d_lowres or 2d"
        )
    require_supported("preprocessor", settings["preprocessor_name"], ["DefaultPreprocessor"])
    require_supported("label manager", plans.get("label_manager", "LabelManager"), ["LabelManager"])
    return settings


def read_layout(settings: Settings) -> Layout:
    if "architecture" in settings:
        name, options = (
            settings["architecture"]["network_class_name"],
            settings["architecture"]["arch_kwargs"],
        )
    else:  # earlier releases of nnU-Net v2 keep it among the other settings
        name, options = settings["UNet_class_name"], {"strides": settings["pool_op_kernel_sizes"]}
    kind = require_supported("network", name, ["PlainConvUNet", "ResidualEncoderUNet"])
    if unsupported := [key for key, value in options.items() if value and key not in SUPPORTED_OPTIONS]:
        raise ModelError(f"the network option '{unsupported[0]}' is not supported")
    require_supported("normalization layer", options.get("norm_op", NORMS[0]), NORMS)
    activation = require_supported("activation", options.get("nonlin", "LeakyReLU"), ["LeakyReLU", "ReLU"])
    rank = len(settings["patch_size"])

    def expand_to_3d(sizes: int | Sequence[int]) -> tuple[int, ...]:
        return (1, *np.broadcast_to(sizes, rank).tolist())[-3:]

    return Layout(
        kind == "ResidualEncoderUNet",
        expand_to_3d(settings["patch_size"]),
        [expand_to_3d(stride) for stride in options["strides"]],
        (options.get("norm_op_kwargs") or {}).get("eps", 1e-5),
        0 if activation == "ReLU" else (options.get("nonlin_kwargs") or {}).get("negative_slope", 0.01),
    )


def read_scaling(plans: Settings, settings: Settings, channel: int) -> Scaling:
    scheme = require_supported("normalization", settings["normalization_schemes"][channel], SCHEMES)
    if scheme == "ZScoreNormalization":
        return Scaling(scheme="z-nonzero" if settings["use_mask_for_norm"][channel] else "z")
    if scheme == "RescaleTo01Normalization":
        return Scaling(scheme="range")
    if scheme == "CTNormalization":
        statistics = plans["foreground_intensity_properties_per_channel"][str(channel)]
        limits = statistics["percentile_00_5"], statistics["percentile_99_5"]
        return Scaling(
            scheme="fixed", limits=limits, mean=statistics["mean"], std=max(statistics["std"], 1e-8)
        )
    return Scaling(scheme="fixed", std=255 if scheme == "RGBTo01Normalization" else 1)


def read_interpolation(settings: Settings, kind: str) -> Interpolation:
    require_supported("resampling", settings[f"resampling_fn_{kind}"], ["resample_data_or_seg_to_shape"])
    options = dict(settings[f"resampling_fn_{kind}_kwargs"])
    config = Interpolation(
        order=options.pop("order", 3),
        thick_order=options.pop("order_z", 0),
        separate=options.pop("force_separate_z", False),
    )
    if unsupported := [key for key, value in options.items() if value]:
        raise ModelError(f"the resampling option '{unsupported[0]}' is not supported")
    return config
