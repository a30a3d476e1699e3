"""The MRI strategy: a network for each stage, trained side by side on patches."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lobule.core.errors import InputError
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.samples import is_crop
from lobule.models.card import Card, Sampling, Stage
from lobule.networks.mri import STAGE_MASKS, MriNetwork
from lobule.simulation.enhancement import add_lymph_node, add_vessels
from lobule.training.cache import ArrayCache, Sample
from lobule.training.checkpoint import Metrics
from lobule.training.losses import MIN_MASK_PIXELS, compute_bce_dice_loss, compute_soft_dice
from lobule.training.strategies.mri_patches.augment import (
    add_coarse_noise,
    add_motion,
    add_unsuppressed_fat,
    crop_field_of_view,
    randomize_protocol,
    randomize_scanner,
    reduce_resolution,
    sample_bernoulli,
    sample_uniform,
)
from lobule.training.strategies.mri_patches.lesions import (
    attenuate_lesions,
    compute_false_positive_loss,
    sample_point_channel,
    transplant_tumors,
)
from lobule.training.strategies.mri_patches.patches import compute_sampling_probabilities, sample_patch
from lobule.training.strategies.mri_patches.plan import plan_mri_recipe, validate_mri_rows
from lobule.training.strategies.mri_patches.prepare import prepare_volumes
from lobule.training.strategies.mri_patches.recipe import MriAugmentation, MriRecipe
from lobule.training.strategy import ExportGraph, TrainingStrategy

VALIDATION_BATCHES = 16
MIN_PATCH_DICE_PIXELS = 20
SINGLE_SLICE_PROBABILITY = 0.15
DEPTH_ERROR_RANGE = (-0.1, 0.25)  # of the depth channel at the surface: from 2 mm inward to 5 mm outward
NO_AUGMENTATION = MriAugmentation(rotation=0, zoom=0, warp=0, intensity=0, blend=0)


class MriPatchStrategy(TrainingStrategy[MriRecipe]):
    @classmethod
    def validate_rows(cls, recipe: MriRecipe, rows: Sequence[ManifestRow]) -> None:
        validate_mri_rows(recipe, rows)

    @classmethod
    def plan_recipe(cls, recipe: MriRecipe, training_rows: Sequence[ManifestRow]) -> MriRecipe:
        return plan_mri_recipe(recipe, training_rows)

    def build_network(self, load_pretrained: bool) -> nn.Module:
        stages = {name: self.recipe.stages[name] for name in self.recipe.stage_names}
        return nn.ModuleDict(
            {
                name: MriNetwork(
                    name,
                    len(self.recipe.list_input_names(name)),
                    stage.dimensions,
                    stage.widths,
                    stage.decoder_widths,
                    stage.first_stride,
                    stage.edge_refinement,
                )
                for name, stage in stages.items()
            }
        )

    def prepare_samples(self, row: ManifestRow) -> Iterable[Sample]:
        return prepare_volumes(row, self.recipe)

    def needs_bundled_model(self, row: ManifestRow) -> bool:
        return "lesion" in self.recipe.stages and "breast_mask" not in row.paths and not is_crop(row)

    def attach_cache(self, cache: ArrayCache) -> None:
        super().attach_cache(cache)
        self.pools = {}
        for name in self.recipe.stage_names:
            for validation in (False, True):
                samples = [
                    sample for sample in cache.select_samples(validation) if sample.metadata["stage"] == name
                ]
                if not validation and not any(sample.metadata["foreground"] for sample in samples):
                    raise InputError(f"no training case has a non-empty {name} mask")
                if samples:
                    probabilities = compute_sampling_probabilities(samples, self.recipe.data.site_shares)
                    self.pools[name, validation] = samples, probabilities

    def compute_fingerprint(self) -> str:
        records = [
            {
                "name": f"{sample.row_index}-{sample.sample_index}",
                "stage": sample.metadata["stage"],
                "patient": sample.patient,
                "site": sample.site,
                "validation": sample.is_validation,
                "foreground": sample.metadata["foreground"],
                "digest": sample.sha256,
            }
            for sample in self.cache.samples
        ]
        return hashlib.sha256(json.dumps(records).encode()).hexdigest()

    def sample_batch(self, rng: np.random.Generator) -> list[Tensor]:
        augmentation = self.recipe.augmentation
        return [self._sample_patches(name, False, augmentation, rng) for name in self.recipe.stage_names]

    def compute_loss(self, network: nn.Module, batch: list[Tensor]) -> Tensor:
        losses = []
        for name, patches in zip(self.recipe.stage_names, batch, strict=True):
            inputs, target, weight = self._augment_patches(name, patches, self.recipe.augmentation)
            logits = self.context.run_network(network.get_submodule(name), inputs)
            # Rare masks, such as implants, are absent from most batches, and then have no Dice term.
            losses.append(
                compute_bce_dice_loss(
                    logits, target, weight, smoothing=MIN_MASK_PIXELS, min_mask_pixels=MIN_MASK_PIXELS
                )
            )
            if name != "breast":
                patch_dice_loss = compute_bce_dice_loss(
                    logits,
                    target,
                    weight,
                    bce_weight=0,
                    dice_weight=self.recipe.loss.patch_dice,
                    per_image=True,
                    min_mask_pixels=MIN_PATCH_DICE_PIXELS,
                )
                losses.append(patch_dice_loss)
            if name == "lesion":
                false_positive_loss = compute_false_positive_loss(logits, target, weight)
                losses.append(self.recipe.loss.false_positives * false_positive_loss)
        return torch.stack(losses).sum()

    def compute_metrics(self, network: nn.Module) -> Metrics:
        metrics: Metrics = {}
        for name in self.recipe.stage_names:
            rng, dice = np.random.default_rng(0), []
            for _ in range(VALIDATION_BATCHES if (name, True) in self.pools else 0):
                patches = self._sample_patches(name, True, NO_AUGMENTATION, rng)
                inputs, target, weight = self._augment_patches(name, patches, NO_AUGMENTATION)
                predicted = self.context.run_network(network.get_submodule(name), inputs) > 0
                scores = compute_soft_dice(predicted * weight, (target >= 0.5) * weight, MIN_MASK_PIXELS)
                dice.append(float(scores[0, 0]))
            metrics[f"{name}_dice" if metrics else "dice"] = float(np.mean(dice)) if dice else None
        return metrics

    def get_monitored_score(self, metrics: Metrics) -> float | None:
        """The mean over the stages, which stop together."""
        scores = [score for score in metrics.values() if score is not None]
        return float(np.mean(scores)) if scores else None

    def export_stages(self, network: nn.Module) -> tuple[list[Stage], dict[str, ExportGraph]]:
        stages, graphs = [], {}
        for name in self.recipe.stage_names:
            stage, rng = self.recipe.stages[name], np.random.default_rng(0)
            settings = stage.model_dump(include={"view", "spacing", "multiplanar"})
            sampling = Sampling(**settings, size_multiple=stage.size_multiple)
            input_names = self.recipe.list_input_names(name)
            stages.append(
                Stage(name=name, inputs=input_names, preprocessing=sampling, graphs=[f"{name}.onnx"])
            )
            patches = self._sample_patches(name, False, NO_AUGMENTATION, rng)[:1]
            sample = self._augment_patches(name, patches, NO_AUGMENTATION)[0].cpu().numpy()
            # A second size verifies that the graph's axes are dynamic.
            samples = [[np.ascontiguousarray(sample)], [np.concatenate([sample, sample], axis=-1)]]
            graphs[f"{name}.onnx"] = ExportGraph(network.get_submodule(name), ["mask"], samples)
        return stages, graphs

    def calibrate_card(
        self, card: Card, validation_rows: Sequence[ManifestRow], save_card: Callable[[Card], Path]
    ) -> Card:
        threshold = self.recipe.decision.min_confidence
        return card if threshold is None else card.model_copy(update={"min_confidence": threshold})

    def _sample_patches(
        self, name: str, validation: bool, augmentation: MriAugmentation, rng: np.random.Generator
    ) -> Tensor:
        stage = self.recipe.stages[name]
        samples, probabilities = self.pools[name, validation]
        indices = rng.choice(len(samples), stage.batch, p=probabilities)
        patches = torch.stack([sample_patch(samples[index], stage, augmentation, rng) for index in indices])
        if name == "lesion" and stage.view == "slices":
            for patch in patches.numpy():
                if rng.random() < augmentation.vessels:
                    add_vessels(patch[:3], patch[3], rng)
                if rng.random() < augmentation.lymph_nodes:
                    add_lymph_node(patch[:3], patch[3], rng)
        return patches

    def _augment_patches(
        self, name: str, patches: Tensor, augmentation: MriAugmentation
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Move `patches` to the device, and return the network's inputs, the target and the loss weight."""
        stage = self.recipe.stages[name]
        patches = patches.to(self.context.device, non_blocking=True)
        mask_count = len(STAGE_MASKS[name])
        inputs, target, weight = patches.split([patches.shape[1] - mask_count - 1, mask_count, 1], dim=1)
        is_training = augmentation is not NO_AUGMENTATION
        if is_training and name == "lesion":
            inputs, target = _augment_lesions(inputs, target, augmentation)
        elif is_training:
            inputs, target = _augment_anatomy(name, inputs, target, augmentation)
        if stage.point_prompts:
            assert stage.spacing is not None
            points = sample_point_channel(target, stage.spacing, stage.point_prompts if is_training else 0)
            inputs = torch.cat([inputs, points], dim=1)
        return inputs, target, weight


def _augment_lesions(phases: Tensor, target: Tensor, augmentation: MriAugmentation) -> tuple[Tensor, Tensor]:
    if augmentation.blend:
        phases, target = transplant_tumors(phases, target, augmentation.blend, augmentation.shrink)
    phases = add_motion(attenuate_lesions(phases, target, augmentation.fade), augmentation.motion)
    if augmentation.intensity:
        phases = randomize_scanner(randomize_protocol(phases, augmentation.intensity), augmentation.intensity)
    if phases.ndim == 4:
        phases = reduce_resolution(phases, augmentation.thick_slices)
    return phases, target


def _augment_anatomy(
    name: str, inputs: Tensor, target: Tensor, augmentation: MriAugmentation
) -> tuple[Tensor, Tensor]:
    if name == "breast" and augmentation.field_of_view:
        inputs, target = crop_field_of_view(inputs, target, augmentation.field_of_view)
    signal, polarity, neighbors, depth = inputs.tensor_split((1, 2, 4), dim=1)
    signal = torch.cat([signal, neighbors], dim=1)
    if augmentation.unsuppressed_fat:
        is_selected = sample_bernoulli(augmentation.unsuppressed_fat, signal)
        fgt = torch.zeros_like(signal)
        if name == "fgt":
            fgt = target
            is_selected = is_selected * (polarity.amax(tuple(range(1, signal.ndim)), keepdim=True) > 0.5)
        signal = add_unsuppressed_fat(signal, fgt, is_selected)
    if name == "fgt" and augmentation.coarse_noise:
        signal = add_coarse_noise(signal, augmentation.coarse_noise)
    if augmentation.intensity:
        signal = randomize_scanner(signal, augmentation.intensity)
        # Users' files do not always state whether fat is suppressed.
        polarity = polarity * sample_bernoulli(0.9, signal)
    if depth.numel():
        # A single slice is its own neighbor, and a predicted breast mask is less exact than the reference.
        signal = torch.lerp(signal, signal[:, :1], sample_bernoulli(SINGLE_SLICE_PROBABILITY, signal))
        depth = depth + sample_uniform(*DEPTH_ERROR_RANGE, depth) * 4 * depth * (1 - depth)
    return torch.cat([signal[:, :1], polarity, signal[:, 1:], depth], dim=1), target
