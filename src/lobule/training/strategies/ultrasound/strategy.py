"""The ultrasound strategy: one network finds lesions in the scan area, and segments prompted ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lobule.core.box import Box
from lobule.datasets.manifest import ManifestRow, require_labels
from lobule.models.card import Card, Preprocessing, Stage
from lobule.networks.blocks.convolution import ConvolutionFactory
from lobule.networks.encoders import Encoder, PlainEncoder, TimmEncoder
from lobule.networks.ultrasound import UltrasoundNet
from lobule.processing.preprocess.resize import create_network_input
from lobule.tasks.ultrasound_lesion import POINT_INPUT
from lobule.training.cache import ArrayCache, Sample
from lobule.training.checkpoint import Metrics
from lobule.training.strategies.ultrasound.augment import add_point_prompts, create_batch, stack_examples
from lobule.training.strategies.ultrasound.batches import Example, ExampleSampler
from lobule.training.strategies.ultrasound.calibrate import calibrate_threshold
from lobule.training.strategies.ultrasound.losses import (
    compute_diagnosis_loss,
    compute_mask_loss,
    compute_presence_loss,
    has_lesion,
)
from lobule.training.strategies.ultrasound.prepare import ScanAreas, prepare_scan_area
from lobule.training.strategies.ultrasound.recipe import (
    UltrasoundEncoderSettings,
    UltrasoundNetworkSettings,
    UltrasoundRecipe,
)
from lobule.training.strategy import ExportGraph, TrainingStrategy

CHANNEL_COUNT = 2  # Gray levels and the prompt.
GRAPH_FILE = "model.onnx"
DIAGNOSIS_PREFIX = "diagnosis_head."


def build_ultrasound_encoder(settings: UltrasoundEncoderSettings, load_pretrained: bool) -> Encoder:
    """Create the encoder. ImageNet weights are loaded if both `load_pretrained` and `settings` say so."""
    if settings.encoder == "plain":
        return PlainEncoder(CHANNEL_COUNT, settings.plain_widths, ConvolutionFactory())
    encoder = TimmEncoder(settings.encoder, CHANNEL_COUNT, settings.drop_path)
    if settings.pretrained and load_pretrained:
        encoder.load_pretrained()
    if settings.pretrained and settings.freeze_wide_depthwise:
        # On a CPU their gradients cost ten times their forward pass, and pretrained ones need little change.
        for layer in encoder.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups > 1 and layer.kernel_size[0] > 3:
                layer.requires_grad_(False)
    return encoder


def build_ultrasound_network(
    settings: UltrasoundNetworkSettings, load_pretrained: bool, has_diagnosis_head: bool = False
) -> UltrasoundNet:
    """Create the lesion network on the encoder of `build_ultrasound_encoder`."""
    encoder = build_ultrasound_encoder(settings, load_pretrained)
    return UltrasoundNet(encoder, settings.decoder_widths, has_diagnosis_head)


class UltrasoundStrategy(TrainingStrategy[UltrasoundRecipe]):
    @classmethod
    def validate_rows(cls, recipe: UltrasoundRecipe, rows: Sequence[ManifestRow]) -> None:
        require_labels(rows)

    def build_network(self, load_pretrained: bool) -> nn.Module:
        has_diagnosis_head = self.recipe.optimisation.diagnosis_weight > 0
        return build_ultrasound_network(self.recipe.network, load_pretrained, has_diagnosis_head)

    def load_parent_weights(self, network: nn.Module, weights: Mapping[str, Tensor]) -> None:
        # The auxiliary head may be in either network or in both.
        initial = {
            key: value for key, value in network.state_dict().items() if key.startswith(DIAGNOSIS_PREFIX)
        }
        inherited = {
            key: value
            for key, value in weights.items()
            if key in initial or not key.startswith(DIAGNOSIS_PREFIX)
        }
        network.load_state_dict(initial | inherited)

    def get_cache_key(self) -> object:
        return self.recipe.data.size

    def prepare_samples(self, row: ManifestRow) -> Iterable[Sample]:
        return [prepare_scan_area(row, self.recipe.data.size)]

    def attach_cache(self, cache: ArrayCache) -> None:
        super().attach_cache(cache)
        data = self.recipe.data
        self.sampler = ExampleSampler(ScanAreas.from_cache(cache), self.recipe)
        self.whole_view = Preprocessing(view="scan_area", size=data.whole_size or data.size)
        self.box_view = Preprocessing(view="box", size=data.box_size, context=data.box_context)

    def compute_fingerprint(self) -> str:
        return self.sampler.cache.compute_fingerprint()

    def sample_batch(self, rng: np.random.Generator) -> list[list[Tensor]]:
        settings = self.recipe.optimisation
        whole_views = [self.sampler.sample_whole_view(rng) for _ in range(settings.batch)]
        box_views = [self.sampler.sample_box_view(rng) for _ in range(settings.box_batch)]
        diagnoses = [
            torch.tensor([float(bool(example.is_malignant)) for example in box_views]),
            torch.tensor([float(example.is_malignant is not None) for example in box_views]),
        ]
        return [stack_examples(whole_views), stack_examples(box_views), diagnoses]

    def compute_loss(self, network: nn.Module, batch: list[list[Tensor]]) -> Tensor:
        whole_views, box_views, (is_malignant, has_diagnosis) = batch
        data, settings, augmentation = self.recipe.data, self.recipe.optimisation, self.recipe.augmentation
        device = self.context.device
        inputs, target = create_batch(whole_views, self.whole_view, augmentation, device)
        if data.point_fraction:
            add_point_prompts(inputs, target, data.point_fraction)
        logits, presence, *_ = self.context.run_network(network, inputs)
        loss = compute_mask_loss(logits, target)
        loss += settings.presence_weight * compute_presence_loss(presence, target)

        inputs, target = create_batch(box_views, self.box_view, augmentation, device)
        logits, _, *diagnosis_logits = self.context.run_network(network, inputs)
        loss += compute_mask_loss(logits, target)
        if diagnosis_logits:
            loss += settings.diagnosis_weight * compute_diagnosis_loss(
                diagnosis_logits[0], is_malignant.to(device), has_diagnosis.to(device)
            )
        return loss

    def compute_metrics(self, network: nn.Module) -> Metrics:
        sampler, cache = self.sampler, self.sampler.cache
        rng = np.random.default_rng(0)
        indices = np.flatnonzero(cache.validation).tolist()
        whole_views = [
            Example(cache.images[index][...], cache.masks[index][...], sampler.bounds) for index in indices
        ]
        box_views = [
            sampler.create_box_view(index, lesion, rng)
            for index in indices
            for lesion in sampler.lesions[index][:1]
        ]
        dice, false_alarms = self._score_examples(network, whole_views, self.whole_view)
        scores = {
            "dice": dice,
            "false_alarms": false_alarms,
            "prompted_dice": self._score_examples(network, box_views, self.box_view)[0],
        }
        return {name: float(np.mean(values)) if values else None for name, values in scores.items()}

    def _score_examples(
        self, network: nn.Module, examples: Sequence[Example], view: Preprocessing
    ) -> tuple[list[float], list[float]]:
        """Return the Dice of each example with a lesion, and whether each other example has a finding."""
        dice, false_alarms = [], []
        for start in range(0, len(examples), self.recipe.optimisation.batch):
            stacked = stack_examples(examples[start : start + self.recipe.optimisation.batch])
            inputs, target = create_batch(stacked, view, None, self.context.device)
            logits, presence = self.context.run_network(network, inputs)
            predicted = (logits > 0).float()
            if view.view == "scan_area":
                predicted *= (presence > 0).view(-1, 1, 1, 1)
            overlap = 2 * (predicted * target).sum(dim=(1, 2, 3)) / (predicted + target).sum(dim=(1, 2, 3))
            dice += overlap[has_lesion(target) == 1].tolist()
            false_alarms += has_lesion(predicted)[has_lesion(target) == 0].tolist()
        return dice, false_alarms

    def export_stages(self, network: nn.Module) -> tuple[list[Stage], dict[str, ExportGraph]]:
        find_inputs = ["image", POINT_INPUT] if self.recipe.data.point_fraction else ["image"]
        stages = [
            Stage(name="find", inputs=find_inputs, preprocessing=self.whole_view, graphs=[GRAPH_FILE]),
            Stage(name="outline", inputs=["image", "box"], preprocessing=self.box_view, graphs=[GRAPH_FILE]),
        ]
        gray = self.sampler.cache.images[0][...]
        sample_inputs = [
            [create_network_input(gray, Box.from_shape(gray.shape), view.size, view.context)]
            for view in (self.whole_view, self.box_view)
        ]
        return stages, {GRAPH_FILE: ExportGraph(network, ["mask", "presence"], sample_inputs)}

    def calibrate_card(
        self, card: Card, validation_rows: Sequence[ManifestRow], save_card: Callable[[Card], Path]
    ) -> Card:
        return calibrate_threshold(card, self.recipe.decision, validation_rows, save_card)
