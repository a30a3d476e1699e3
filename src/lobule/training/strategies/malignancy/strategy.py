"""The malignancy strategy: logistic regression on a frozen encoder, calibrated on validation patients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from lobule.core.box import Box
from lobule.core.errors import InputError, ModelError
from lobule.core.grid import Array
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.samples import read_labeled_scan_area
from lobule.metrics.classification import compute_roc_curve
from lobule.models.card import CLASSIFIER_STAGE, Card, Preprocessing, Stage
from lobule.models.store import ModelDirectory
from lobule.networks.ultrasound import MalignancyNet
from lobule.processing.components import Patch, find_components
from lobule.tasks.ultrasound_lesion import UltrasoundLesionTask
from lobule.tasks.ultrasound_malignancy import MALIGNANCY, create_lesion_view
from lobule.training.cache import ArrayCache, Sample
from lobule.training.checkpoint import Metrics
from lobule.training.losses import compute_bce_loss
from lobule.training.run import read_network_weights
from lobule.training.strategies.malignancy.recipe import MalignancyRecipe
from lobule.training.strategies.ultrasound.recipe import UltrasoundEncoderSettings
from lobule.training.strategies.ultrasound.strategy import GRAPH_FILE, build_ultrasound_encoder
from lobule.training.strategy import ExportGraph, TrainingStrategy, require_rows

FEATURE_BATCH_SIZE = 8
MIN_CALIBRATION_CLASS_COUNT = 10  # With fewer validation lesions of a class, the logits are left as trained.


class MalignancyStrategy(TrainingStrategy[MalignancyRecipe]):
    """The encoder is frozen, so each lesion's features are computed once and a step trains only the head."""

    @classmethod
    def validate_rows(cls, recipe: MalignancyRecipe, rows: Sequence[ManifestRow]) -> None:
        diagnosed = [row for row in rows if MALIGNANCY.read_class(row) is not None]
        require_rows(diagnosed, lambda row: "mask" in row.paths, "have a diagnosis but no 'mask'")
        if not diagnosed:
            raise InputError("no case has 'benign' or 'malignant' in the column 'diagnosis'")

    @classmethod
    def plan_recipe(cls, recipe: MalignancyRecipe, training_rows: Sequence[ManifestRow]) -> MalignancyRecipe:
        """Record the settings of the encoder that `network.encoder_from` names."""
        source = _open_encoder_source(recipe)
        if source is None:
            return recipe
        stored = source.card.training.recipe.get("network", {})
        if "decoder_widths" not in stored:
            raise ModelError("was not trained with the recipe ultrasound-lesion", source.path)
        settings = {key: stored[key] for key in UltrasoundEncoderSettings.model_fields if key in stored}
        return recipe.model_copy(update={"network": recipe.network.model_copy(update=settings)})

    @property
    def view(self) -> Preprocessing:
        """The box view of a lesion."""
        return Preprocessing(view="box", size=self.recipe.data.box_size, context=self.recipe.data.box_context)

    def build_network(self, load_pretrained: bool) -> nn.Module:
        source = _open_encoder_source(self.recipe)
        encoder = build_ultrasound_encoder(self.recipe.network, load_pretrained and source is None)
        if source is not None:
            encoder.load_state_dict(read_network_weights(source, "encoder"))
        return MalignancyNet(encoder)

    def load_parent_weights(self, network: nn.Module, weights: Mapping[str, Tensor]) -> None:
        network.load_state_dict({**weights, "prior_weight": weights["head.weight"]})

    def get_cache_key(self) -> object:
        return self.view

    def prepare_samples(self, row: ManifestRow) -> Iterable[Sample]:
        """Return the largest lesion of a row, which is the one that its diagnosis describes."""
        is_malignant = MALIGNANCY.read_class(row)
        if is_malignant is None:
            return []
        gray, mask, frame_area = read_labeled_scan_area(row)
        area = Patch(Box.from_shape(gray.shape), frame_area.mask)
        views = [create_lesion_view(gray, patch, area, self.view) for patch in find_components(mask)[:1]]
        return [Sample({"view": view}, {"is_malignant": is_malignant}) for view in views]

    def attach_cache(self, cache: ArrayCache) -> None:
        super().attach_cache(cache)
        self.labels = torch.tensor([float(sample.metadata["is_malignant"]) for sample in cache.samples])
        self.is_validation = torch.tensor(
            [sample.is_validation for sample in cache.samples], dtype=torch.bool
        )
        self.training_indices = np.flatnonzero(~self.is_validation.numpy())
        if len(self.labels[self.training_indices].unique()) < 2:
            raise InputError("the training cases need both a benign and a malignant lesion, each with a mask")
        self._features: Tensor | None = None

    @torch.no_grad()
    def _get_features(self, network: MalignancyNet) -> Tensor:
        """Return every sample's features. They are computed on first use, after any checkpoint is loaded."""
        if self._features is not None:
            return self._features
        network.encoder.eval()
        batches = []
        for start in range(0, len(self.cache.samples), FEATURE_BATCH_SIZE):
            samples = self.cache.samples[start : start + FEATURE_BATCH_SIZE]
            views = np.concatenate([sample.arrays["view"][...] for sample in samples])
            batches.append(network.extract_features(torch.from_numpy(views).to(self.context.device)))
        self._features = torch.cat(batches)
        if not network.feature_mean.any():  # A parent model or a checkpoint has already set these values.
            training_features = self._features[self.training_indices]
            network.feature_mean.copy_(training_features.mean(dim=0))
            network.feature_scale.copy_(1 / (training_features.std(dim=0) + 1e-3))
            network.head.bias.fill_(float(self.labels[self.training_indices].mean().logit()))
        return self._features

    def sample_batch(self, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(rng.choice(self.training_indices, self.recipe.optimisation.batch))

    def compute_loss(self, network: nn.Module, batch: Tensor) -> Tensor:
        assert isinstance(network, MalignancyNet)
        logits = network.classify_features(self._get_features(network)[batch])
        penalty = (network.head.weight - network.prior_weight).square().sum()
        loss = compute_bce_loss(logits, self.labels[batch].to(self.context.device))
        return loss + self.recipe.optimisation.l2_penalty * penalty

    def compute_metrics(self, network: nn.Module) -> Metrics:
        logits, labels = self._predict_validation(network)
        if len(set(labels)) < 2:
            return {"auc": None}
        false_positive_rates, true_positive_rates = compute_roc_curve(logits, labels)
        return {"auc": float(np.trapezoid(true_positive_rates, false_positive_rates))}

    def finalize_network(self, network: nn.Module) -> bool:
        """Fit Platt scaling to the validation lesions. It preserves the order of scores, and so the AUC."""
        assert isinstance(network, MalignancyNet)
        logits, labels = self._predict_validation(network)
        if min(np.count_nonzero(labels), np.count_nonzero(~labels)) >= MIN_CALIBRATION_CLASS_COUNT:
            network.calibration.copy_(torch.from_numpy(fit_platt_scaling(logits, labels)))
        return False

    @torch.no_grad()
    def _predict_validation(self, network: nn.Module) -> tuple[Array, Array]:
        """Return the uncalibrated logits and the boolean labels of the validation lesions."""
        assert isinstance(network, MalignancyNet)
        logits = network.classify_features(self._get_features(network)[self.is_validation])
        return logits.cpu().numpy(), self.labels[self.is_validation].numpy() > 0

    def export_stages(self, network: nn.Module) -> tuple[list[Stage], dict[str, ExportGraph]]:
        stage = Stage(name=CLASSIFIER_STAGE, inputs=["image"], preprocessing=self.view, graphs=[GRAPH_FILE])
        sample_inputs = [[self.cache.samples[0].arrays["view"][...]]]
        return [stage], {GRAPH_FILE: ExportGraph(network, ["malignancy"], sample_inputs)}

    def calibrate_card(
        self, card: Card, validation_rows: Sequence[ManifestRow], save_card: Callable[[Card], Path]
    ) -> Card:
        """Add the credits and the image fingerprints of the encoder's training data."""
        source = _open_encoder_source(self.recipe)
        if source is None:
            return card
        inherited = source.card.training
        training = {
            "data": list(dict.fromkeys([*inherited.data, *card.training.data])),
            "fingerprints": sorted({*inherited.fingerprints, *card.training.fingerprints}),
        }
        return card.model_copy(update={"training": card.training.model_copy(update=training)})


def fit_platt_scaling(logits: Array, labels: Array) -> Array:
    """Return the positive slope and the intercept that calibrate `logits` to the boolean `labels`.

    The targets are smoothed by one pseudo-count for each class (Platt, 1999), so that the slope is finite
    for separable data.
    """
    targets = np.where(labels, 1 - 1 / (labels.sum() + 2), 1 / ((~labels).sum() + 2))

    def compute_cross_entropy(parameters: Array) -> float:
        calibrated = parameters[0] * logits.astype(np.float64) + parameters[1]
        return float((np.logaddexp(0, calibrated) - targets * calibrated).mean())

    return np.asarray(minimize(compute_cross_entropy, [1.0, 0.0], bounds=[(0.01, None), (None, None)]).x)


def _open_encoder_source(recipe: MalignancyRecipe) -> ModelDirectory | None:
    if not recipe.network.encoder_from:
        return None
    return ModelDirectory.open(recipe.network.encoder_from).require_task(UltrasoundLesionTask.name)
