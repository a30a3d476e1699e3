"""Converting an nnU-Net results directory to a model directory."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
from pydantic import ValidationError

from lobule.core.errors import InputError, ModelError, wrap_read_errors
from lobule.inference.session import open_session
from lobule.io.output_directory import require_absent_files, stage_output
from lobule.models.card import Card, Credit, Shortcut, Stage, Tiling, Training, format_validation_error
from lobule.models.store import CARD_FILE, compute_checksum
from lobule.nnunet_import import plans as plan_reader
from lobule.nnunet_import.checkpoint import Checkpoint, find_checkpoints, read_checkpoint
from lobule.nnunet_import.dataset import list_channel_names, select_channels, select_outputs
from lobule.nnunet_import.graph import build_graph
from lobule.nnunet_import.plans import IMAGE_READER, READERS, Settings

PLANS_FILE, DATASET_FILE = "plans.json", "dataset.json"
STEPS_PER_EPOCH = 250


def import_nnunet(
    results_directory: str | Path,
    output: str | Path,
    *,
    channels: Sequence[str] = (),
    labels: Sequence[str] = (),
    folds: Sequence[str] = (),
    checkpoint: str = "checkpoint_final.pth",
    orientation: str | None = None,
    exact: bool = False,
    mirroring: bool = True,
    overwrite: bool = False,
) -> Card:
    """Convert a trained nnU-Net v2 model to a model directory.

    Args:
        results_directory: Holds plans.json, dataset.json and the folds, or has one such directory beneath it.
        output: The model directory to write.
        channels: Lobule's name for each input channel. Default: inferred from dataset.json.
        labels: The labels or regions that are lesions. Required if there are several.
        folds: The folds to average. Default: every numbered fold.
        checkpoint: The name of the checkpoint file in each fold.
        orientation: The orientation of the training volumes, such as `RAS`. Default: as stored.
        exact: Run every tile, fold and mirror image, as nnU-Net does.
        mirroring: Average over mirror images.
        overwrite: Replace a model in `output`.

    Returns:
        The new model's card.

    Raises:
        InputError: If an argument is invalid, or a channel or label is ambiguous.
        ModelError: If the plans or the weights are not supported.
        OutputError: If `output` holds a model and `overwrite` is false.
    """
    results_directory = _find_results_directory(Path(results_directory))
    output = Path(output)
    if not overwrite:
        require_absent_files(output, [CARD_FILE], "a model")
    plans, dataset = _read_json(results_directory / PLANS_FILE), _read_json(results_directory / DATASET_FILE)
    paths = find_checkpoints(results_directory, folds, checkpoint)
    first = read_checkpoint(next(iter(paths.values())))
    with wrap_read_errors(results_directory / DATASET_FILE, "nnU-Net's description of a data set"):
        names, outputs = list_channel_names(dataset), select_outputs(dataset, labels)
    with wrap_read_errors(results_directory / PLANS_FILE, "nnU-Net v2 plans"):
        settings = plan_reader.resolve_configuration(plans, first.configuration)
        layout = plan_reader.read_layout(settings)
        planar = plans["original_median_shape_after_transp"][0] == 1 and len(settings["patch_size"]) == 2
    inputs = select_channels(names, planar, channels)
    if orientation and planar:
        raise InputError("--orientation is for volumes, and this model was trained on 2D images")
    # Ultrasound has no breast to find, and its dark parts are not air.
    shortcuts = [] if exact else ["screen", "early_stop"] if "image" in inputs else list(get_args(Shortcut))
    with wrap_read_errors(results_directory / PLANS_FILE, "nnU-Net v2 plans"):
        tiling = _create_tiling(
            plans,
            settings,
            inputs,
            orientation,
            planar=planar,
            mirror_axes=first.mirror_axes if mirroring else [],
            lesion_outputs=len(outputs.names),
            shortcuts=shortcuts,
        )

    with stage_output(
        output, last=CARD_FILE, outdated=[path.name for path in output.glob("fold-*.onnx")]
    ) as staging_directory:
        checksums: dict[str, str] = {}
        for index, path in enumerate(paths.values()):
            fold = read_checkpoint(path) if index else first
            with wrap_read_errors(path, "an nnU-Net v2 network"):
                if (fold.configuration, fold.trainer) != (first.configuration, first.trainer):
                    raise ModelError("is of another configuration or trainer than the first fold")
                if not all(np.isfinite(values).all() for values in fold.weights.values()):
                    raise ModelError("some weights are not numbers; leave this fold out with --folds")
                graph = build_graph(fold.weights, layout, len(inputs), outputs.mix)
                open_session(graph, (), threads=1)  # Creating a session validates every shape.
            name = f"fold-{index}.onnx"
            (staging_directory / name).write_bytes(graph)
            checksums[name] = compute_checksum(graph)
        channel_description = ", ".join(
            f"'{name}' as {input_name}" for name, input_name in zip(names, inputs, strict=True)
        )
        card = Card(
            name=output.resolve().name,
            task="ultrasound-lesion" if "image" in inputs else "dce-lesion",
            description=f"An imported nnU-Net that takes {channel_description}, "
            f"and segments {', '.join(outputs.names)}.",
            labels={1: "lesion"},
            stages=[Stage(name="lesion", inputs=inputs, preprocessing=tiling, graphs=list(checksums))],
            min_confidence=0.5,
            training=_describe_training(plans, dataset, first, list(paths)),
            scores={},
            checksums=checksums,
        )
        (staging_directory / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", "utf-8")
    return card


def _find_results_directory(directory: Path) -> Path:
    if not directory.is_dir():
        raise InputError(
            "is not a directory; give the one that holds plans.json and fold_0, unzipped", directory
        )
    for depth in range(4):
        matches = sorted(path.parent for path in directory.glob("*/" * depth + PLANS_FILE))
        if len(matches) > 1:
            listed = ", ".join(str(path.relative_to(directory)) for path in matches)
            raise InputError(f"holds {len(matches)} models; give one of {listed}", directory)
        if matches:
            return matches[0]
    cause = (
        "is from nnU-Net v1, which is not supported"
        if (directory / "plans.pkl").exists()
        else f"has no {PLANS_FILE}"
    )
    raise InputError(f"{cause}; give a directory such as nnUNetTrainer__nnUNetPlans__3d_fullres", directory)


def _read_json(path: Path) -> Settings:
    with wrap_read_errors(path, "JSON"):
        return dict(json.loads(path.read_bytes()))


def _create_tiling(
    plans: Settings, settings: Settings, inputs: Sequence[str], orientation: str | None, **fields: object
) -> Tiling:
    reader = plan_reader.require_supported("image reader", plans["image_reader_writer"], READERS)
    in_pixels = reader == IMAGE_READER or "image" in inputs
    if in_pixels and not np.allclose(settings["spacing"], 1):
        raise ModelError(
            f"a 2D model that resamples images to a spacing of {settings['spacing']} is not supported"
        )
    try:
        return Tiling.model_validate(
            {
                "orientation": orientation.upper() if orientation else READERS[reader],
                "axes": plans["transpose_forward"],
                "spacing": None if in_pixels else settings["spacing"],
                "scaling": [plan_reader.read_scaling(plans, settings, index) for index in range(len(inputs))],
                "forth": plan_reader.read_interpolation(settings, "data"),
                "back": plan_reader.read_interpolation(settings, "probabilities"),
                "patch": settings["patch_size"],
                **fields,
            }
        )
    except ValidationError as error:
        raise ModelError(format_validation_error(error).lstrip(": ")) from error


def _describe_training(
    plans: Settings, dataset: Settings, first: Checkpoint, folds: Sequence[str]
) -> Training:
    name = str(plans.get("dataset_name", "unnamed data set"))
    terms = dataset.get("licence") or dataset.get("license") or "not stated"
    return Training(
        data=[Credit(name=name, terms=str(terms))],
        summary=f"Trained on {name} by {first.trainer} ({first.configuration}; folds: {', '.join(folds)}).",
        started_from=None,
        steps=first.epochs * STEPS_PER_EPOCH * len(folds),
        minutes=0,
        recipe={},
    )
