"""Sampling, loss and metrics for one stage of a published method."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.core.image import LabelMap
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.samples import is_crop, is_mri_row
from lobule.models.card import Stage
from lobule.networks.catalog import build_network
from lobule.networks.encoders import Backbone, create_backbone
from lobule.networks.fusion_classifier import FusionClassifier
from lobule.processing.preprocess.slices import (
    Channels,
    compute_slice_logits,
    get_reference_channel,
    merge_window_logits,
    prepare_slice_stacks,
)
from lobule.training.cache import ArrayCache, Sample
from lobule.training.checkpoint import Metrics
from lobule.training.distributed import DistributedContext
from lobule.training.losses import compute_bce_dice_loss, compute_bce_loss, compute_tversky_loss
from lobule.training.schema import Schedule
from lobule.training.strategies.slices.augment import augment_examples, stack_examples
from lobule.training.strategies.slices.prepare import prepare_stacks, validate_method_rows
from lobule.training.strategies.slices.recipe import MethodRecipe, StageName
from lobule.training.strategy import ExportGraph, TrainingStrategy

MAX_VALIDATION_SLICES = 256
MAX_PCA_SLICES = 8000
MIN_TRACED_SHAPE = (1, 1, 140, 170)  # The exporter would treat a one-pixel feature map as a constant size.

SliceBatch = tuple[list[Tensor], Tensor, Tensor]  # Network inputs, target and loss weight.


class SliceStrategy(TrainingStrategy[MethodRecipe]):
    """A slice table has a row for each slice: sample index, slice index, and 1 if it is positive."""

    def __init__(self, recipe: MethodRecipe, name: str, context: DistributedContext) -> None:
        super().__init__(recipe, name, context)
        self.stage_name = cast(StageName, name)
        self.stage = recipe.stages[self.stage_name]
        self.is_classifier = name == "classify"
        self.breast_network: nn.Module | None = None

    @classmethod
    def validate_rows(cls, recipe: MethodRecipe, rows: Sequence[ManifestRow]) -> None:
        validate_method_rows(recipe, rows)

    @classmethod
    def check_pretrained_weights(cls, recipe: MethodRecipe) -> None:
        for stage in recipe.stages.values():
            if stage.network.has_backbone:
                _check_backbone(stage.network.backbone, stage.network.starts_from_imagenet)

    def build_network(self, load_pretrained: bool) -> nn.Module:
        architecture = self.stage.network
        network = build_network(architecture, len(self.stage.inputs))
        for module in network.modules():
            if architecture.has_backbone and isinstance(module, Backbone):
                if load_pretrained and architecture.starts_from_imagenet:
                    module.load_pretrained()
                module.requires_grad_(architecture.fine_tune)
        return network

    def attach_upstream(self, network: nn.Module, upstream: Mapping[str, nn.Module], is_new: bool) -> None:
        if self.stage.network.from_classifier and is_new:
            path_index = self.recipe.stages["classify"].inputs.index(self.stage.inputs[0])
            encoder = upstream["classify"].get_submodule(f"paths.{path_index}.encoder")
            network.get_submodule("encoder.inner").load_state_dict(encoder.state_dict())
        if self.stage.view.uses_breast:
            self.breast_network = upstream.get("breast")

    def get_cache_key(self) -> object:
        """Omit the network and the schedule, so that the arms of a comparison share a cache."""
        key = [self.name, self.stage.inputs, self.stage.view, self.recipe.data.boxes, self.recipe.seed]
        if self.breast_network is not None:
            digest = hashlib.sha256()
            for weight in self.breast_network.parameters():
                digest.update(weight.detach().cpu().numpy().tobytes())
            key += [self.recipe.stages["breast"].view, digest.hexdigest()]
        return key

    def prepare_samples(self, row: ManifestRow) -> Iterable[Sample]:
        predict_breast = None if self.breast_network is None else self._predict_breast
        return prepare_stacks(self.recipe, self.stage_name, row, predict_breast)

    def needs_bundled_model(self, row: ManifestRow) -> bool:
        is_volume = is_mri_row(row) and not is_crop(row)
        return self.stage.view.uses_breast and self.breast_network is None and is_volume

    def attach_cache(self, cache: ArrayCache) -> None:
        super().attach_cache(cache)
        self.training_slices = self._list_slices(validation=False)
        self.validation_slices = self._list_slices(validation=True)
        is_positive = self.training_slices[:, 2] == 1
        if not is_positive.any() or (self.is_classifier and is_positive.all()):
            missing = "without a tumour" if is_positive.any() else "with anything in its mask"
            region = "" if self.stage.view.breast_margin is None else " within the predicted breast"
            raise InputError(f"the stage '{self.name}' has no training slice {missing}{region}")
        positive_fraction = self.stage.optimisation.foreground
        sample_weights = np.array([sample.metadata["sampling_weight"] for sample in cache.samples], float)
        weights = sample_weights[self.training_slices[:, 0]]
        positive_sum, negative_sum = weights[is_positive].sum(), weights[~is_positive].sum()
        if positive_fraction is None or is_positive.all():
            positive_fraction = positive_sum / (positive_sum + negative_sum)
        self.probabilities = weights * np.where(
            is_positive, positive_fraction / positive_sum, (1 - positive_fraction) / (negative_sum or 1)
        )
        if positive_fraction == 1:
            self.validation_slices = self.validation_slices[self.validation_slices[:, 2] == 1]

    def compute_fingerprint(self) -> str:
        records = [
            {
                "files": [
                    f"{sample.row_index}-{sample.sample_index}-{k}.npy" for k in range(len(sample.arrays))
                ],
                "validation": sample.is_validation,
                "slices": sample.metadata["slices"],
                "sha256": sample.sha256,
            }
            for sample in self.cache.samples
        ]
        return hashlib.sha256(json.dumps(records).encode()).hexdigest()

    def get_schedule(self) -> Schedule:
        return self.stage.optimisation.resolve_steps(int(np.count_nonzero(self.probabilities)))

    def sample_batch(self, rng: np.random.Generator) -> SliceBatch:
        slices = rng.choice(self.training_slices, self.stage.optimisation.batch, p=self.probabilities)
        planes = augment_examples(self._read_examples(slices), self.stage.augmentation, rng)
        return self._assemble_batch(slices, planes)

    def compute_loss(self, network: nn.Module, batch: SliceBatch) -> Tensor:
        return self._compute_logit_loss(*self._run_batch(network, batch))

    def compute_metrics(self, network: nn.Module) -> Metrics:
        losses, numerator, denominator = [], 0.0, 0.0
        for batch in self._iterate_batches(self.validation_slices, MAX_VALIDATION_SLICES):
            logits, target, weight = self._run_batch(network, batch)
            losses.append(float(self._compute_logit_loss(logits, target, weight)))
            predicted, reference = (logits > 0) * weight, (target >= 0.5) * weight
            if self.is_classifier:
                numerator += float((predicted == reference).sum())
                denominator += len(reference)
            else:
                numerator += float(2 * (predicted * reference).sum())
                denominator += float((predicted + reference).sum())
        return {
            "accuracy" if self.is_classifier else "dice": numerator / denominator if denominator else None,
            "validation_loss": float(np.mean(losses)) if losses else None,
        }

    def finalize_network(self, network: nn.Module) -> bool:
        """Fit PCA and a new head to the frozen features of training slices."""
        if self.stage.network.fsr is None or not isinstance(network, FusionClassifier):
            return False
        device, features, labels = self.context.device, [], []
        with torch.no_grad():
            for inputs, target, _ in self._iterate_batches(self.training_slices, MAX_PCA_SLICES):
                features.append(network.extract_features(*(image.to(device) for image in inputs)))
                labels.append(target[:, 0].to(device))
        network.refit_head(torch.cat(features), torch.cat(labels), self.stage.network.fsr)
        return True

    def export_stages(self, network: nn.Module) -> tuple[list[Stage], dict[str, ExportGraph]]:
        file_name, dynamic_size = f"{self.name}.onnx", self.stage.view.size is None
        inputs = [tensor.numpy() for tensor in next(self._iterate_batches(self.training_slices[:1], 1))[0]]
        sample_inputs = [inputs]
        if dynamic_size:
            repeats = [np.ceil(np.divide(MIN_TRACED_SHAPE, array.shape)).astype(int) for array in inputs]
            sample_inputs.insert(0, list(map(np.tile, inputs, repeats)))
        stage = Stage(
            name=self.stage_name,
            inputs=list(self.stage.inputs),
            preprocessing=self.stage.view,
            graphs=[file_name],
        )
        return [stage], {file_name: ExportGraph(network, ["logits"], sample_inputs, dynamic_size)}

    def _predict_breast(self, channels: Channels) -> LabelMap:
        network, stage = self.breast_network, self.recipe.stages["breast"]
        assert network is not None

        @torch.no_grad()
        def run_network(inputs: Array) -> Array:
            return network(torch.from_numpy(inputs).to(self.context.device)).cpu().numpy()

        stacks = prepare_slice_stacks(stage.view, {name: channels[name] for name in stage.inputs}, None)
        windows = [compute_slice_logits(stack, run_network, False) for stack in stacks]
        logits = merge_window_logits(windows, channels[get_reference_channel(stage.inputs)].grid)
        return LabelMap(logits.array > 0, logits.grid)

    def _list_slices(self, validation: bool) -> Array:
        slices = [
            (sample_index, slice_index, is_positive)
            for sample_index, sample in enumerate(self.cache.samples)
            if sample.is_validation == validation
            for slice_index, is_positive in sample.metadata["slices"]
        ]
        return np.array(slices, int).reshape(-1, 3)

    def _read_examples(self, slices: Array) -> list[list[Array]]:
        return [
            [array[slice_index] for array in self.cache.samples[sample_index].arrays.values()]
            for sample_index, slice_index, _ in slices
        ]

    def _assemble_batch(self, slices: Array, planes: Sequence[Tensor]) -> SliceBatch:
        *inputs, target, weight = planes
        if not self.is_classifier:
            return [torch.cat(inputs, dim=1)], target, weight
        labels = torch.tensor(slices[:, 2:], dtype=torch.float32)
        return inputs, labels, torch.ones_like(labels)

    def _iterate_batches(self, slices: Array, max_count: int) -> Iterator[SliceBatch]:
        """Yield at most `max_count` evenly spaced slices, unaugmented, in batches of equal shapes."""
        by_shape = defaultdict(list)
        for row in slices[:: max(1, math.ceil(len(slices) / max_count))]:
            by_shape[tuple(array.shape[1:] for array in self.cache.samples[row[0]].arrays.values())].append(
                row
            )
        batch_size = self.stage.optimisation.batch
        for rows in by_shape.values():
            for start in range(0, len(rows), batch_size):
                selected = np.array(rows[start : start + batch_size])
                yield self._assemble_batch(selected, stack_examples(self._read_examples(selected)))

    def _run_batch(self, network: nn.Module, batch: SliceBatch) -> tuple[Tensor, Tensor, Tensor]:
        inputs, target, weight = batch
        logits = self.context.run_network(network, *inputs)
        return logits, target.to(logits.device), weight.to(logits.device)

    def _compute_logit_loss(self, logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        loss = self.stage.loss
        if self.is_classifier:
            return compute_bce_loss(logits, target)
        if loss.name == "bce-dice":
            return compute_bce_dice_loss(
                logits,
                target,
                weight,
                bce_weight=loss.bce,
                dice_weight=1 - loss.bce,
                smoothing=loss.smoothing,
            )
        return compute_tversky_loss(
            logits.sigmoid() * weight,
            target * weight,
            loss.false_positives,
            loss.false_negatives,
            loss.smoothing,
        )


@cache
def _check_backbone(name: str, load_pretrained: bool) -> None:
    backbone = create_backbone(name, 1)
    if load_pretrained:
        backbone.load_pretrained()
