"""nnU-Net's own plans, trainer and predictor, at a small size and in this process."""

import contextlib
import io
import json
import os
import warnings
from unittest.mock import patch

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

NAME = "Dataset001_Small"


def create_plans(patch, spacing, strides, features, *, residual=False, channels=1, reader="SimpleITKIO"):
    rank, levels = len(patch), len(strides)
    network = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    depths = {"n_blocks_per_stage": [1, 2, 2][:levels]} if residual else {"n_conv_per_stage": [2] * levels}
    options = {
        "n_stages": levels,
        "features_per_stage": list(features),
        "conv_op": f"torch.nn.modules.conv.Conv{rank}d",
        "kernel_sizes": [[3] * rank for _ in strides],
        "strides": [np.broadcast_to(stride, rank).tolist() for stride in strides],
        **depths,
        "n_conv_per_stage_decoder": [1 if residual else 2] * (levels - 1),
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{rank}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    settings = {
        "data_identifier": "prepared",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": True,
        "patch_size": list(patch),
        "spacing": list(spacing),
        "normalization_schemes": ["ZScoreNormalization"] * channels,
        "use_mask_for_norm": [False] * channels,
        "architecture": {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{network}",
            "arch_kwargs": options,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        settings[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        options_for_kind = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        settings[f"resampling_fn_{kind}_kwargs"] = options_for_kind
    intensity_statistics = {"mean": 90.0, "std": 30.0, "percentile_00_5": 20.0, "percentile_99_5": 180.0}
    return {
        "dataset_name": NAME,
        "plans_name": "nnUNetPlans",
        "original_median_shape_after_transp": [1 if reader == "NaturalImage2DIO" else 30, 50, 50],
        "image_reader_writer": reader,
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "configurations": {"small": settings},
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {
            str(index): intensity_statistics for index in range(channels)
        },
    }


def describe_dataset(channels, ending=".nii.gz", **labels):
    return {
        "channel_names": {str(index): name for index, name in enumerate(channels)},
        "labels": {"background": 0, **(labels or {"tumour": 1})},
        "file_ending": ending,
    }


@contextlib.contextmanager
def suppress_output():
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield


class FastTrainer(nnUNetTrainer):
    """Uses Adam, which converges in dozens of steps, unlike nnU-Net's SGD with momentum 0.99."""

    def configure_optimizers(self):
        _, schedule = super().configure_optimizers()
        heads = list(self.network.decoder.seg_layers.parameters())
        other_parameters = [
            parameter
            for parameter in self.network.parameters()
            if all(parameter is not head for head in heads)
        ]
        # A high learning rate for the heads gives the large logits of a long training run.
        groups = [{"params": other_parameters, "lr": 0.01}, {"params": heads, "lr": 0.05}]
        return torch.optim.Adam(groups, betas=(0.8, 0.9)), schedule

    def get_training_transforms(self, patch_size, *arguments, **options):
        return self.get_validation_transforms(arguments[1])

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self):
        rotation, flat, _, axes = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        return rotation, flat, self.configuration_manager.patch_size, axes

    def do_split(self):
        cases = self.dataset_class.get_identifiers(self.preprocessed_dataset_folder)
        return cases, cases


FastTrainer.__name__ = "nnUNetTrainer"  # The predictor looks up the network by this name.


def train(root, plans, dataset, cases, steps, folds=(0,)):
    """`cases` are (image files, mask file). Returns the results directory."""
    prepared = root / "preprocessed" / NAME / "prepared"
    prepared.mkdir(parents=True)
    (prepared.parent / "dataset_fingerprint.json").write_text("{}")
    settings = {f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")}
    with (
        suppress_output(),
        patch.dict(os.environ, settings | {"nnUNet_n_proc_DA": "0", "nnUNet_compile": "false"}),
    ):
        manager = PlansManager(plans)
        for index, (images, mask) in enumerate(cases):
            files = str(prepared / f"case{index}"), list(map(str, images)), str(mask)
            DefaultPreprocessor(False).run_case_save(
                *files, manager, manager.get_configuration("small"), dataset
            )
        for fold in folds:
            torch.manual_seed(fold)
            np.random.seed(fold)  # noqa: NPY002
            trainer = FastTrainer(
                plans | {"continue_training": False}, "small", fold, dataset, torch.device("cpu")
            )
            trainer.num_epochs, trainer.num_iterations_per_epoch = 1, steps
            trainer.num_val_iterations_per_epoch = 1
            trainer.logger.plot_progress_png = trainer.plot_network_architecture = lambda *_: None
            trainer.run_training()
    return next((root / "results" / NAME).iterdir())


def write_untrained_model(directory, plans, dataset, heads=2, modify_weights=None):
    """Write a results directory with random weights, which `modify_weights` may change."""
    with suppress_output():
        settings = PlansManager(json.loads(json.dumps(plans))).get_configuration("small")
        torch.manual_seed(0)
        network = get_network_from_plans(
            settings.network_arch_class_name,
            settings.network_arch_init_kwargs,
            settings.network_arch_init_kwargs_req_import,
            len(dataset["channel_names"]),
            heads,
        )
    weights = network.state_dict()
    for name, values in weights.items():
        # nnU-Net starts these at 0 or 1, which would hide a mistake.
        if values.ndim == 1:
            values.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.3, 0.3)))
    if modify_weights:
        modify_weights(weights)
    checkpoint = {
        "network_weights": weights,
        "init_args": {"configuration": "small"},
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": tuple(range(len(settings.patch_size))),
    }
    (directory / "fold_0").mkdir(parents=True)
    torch.save(checkpoint, directory / "fold_0/checkpoint_final.pth")
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset))
    return directory


def create_predictor(directory, mirroring=True):
    with suppress_output():
        peer = nnUNetPredictor(use_mirroring=mirroring, device=torch.device("cpu"), allow_tqdm=False)
        peer.initialize_from_trained_model_folder(str(directory), None)
    return peer


def predict(peer, files, output, probabilities=False):
    """Predict from the channel `files`, and return the path of the mask."""
    with suppress_output():
        images, properties = peer.plans_manager.image_reader_writer_class().read_images(list(map(str, files)))
        peer.predict_single_npy_array(images, properties, None, str(output), probabilities)
    return output.with_name(output.name + peer.dataset_json["file_ending"])
