"""The interface between the one training path and a kind of recipe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.datasets.manifest import ManifestRow
from lobule.models.card import Card, Stage
from lobule.training.cache import ArrayCache, Sample
from lobule.training.checkpoint import Metrics
from lobule.training.distributed import DistributedContext
from lobule.training.schema import Recipe, Schedule

RecipeT = TypeVar("RecipeT", bound=Recipe)


@dataclass(frozen=True)
class ExportGraph:
    """A network to export to ONNX.

    Attributes:
        network: The module to trace.
        output_names: The graph's outputs.
        sample_inputs: Argument lists on which ONNX must agree with PyTorch. The first one is traced.
        dynamic_size: Whether the spatial axes are dynamic.
    """

    network: nn.Module
    output_names: Sequence[str]
    sample_inputs: Sequence[Sequence[Array]]
    dynamic_size: bool = True


class TrainingStrategy(ABC, Generic[RecipeT]):
    """Sampling, augmentation, loss and metrics for one network of a recipe.

    `train_model` calls the methods in the order in which they are declared. A subclass implements the six
    abstract ones; the others have defaults.

    Attributes:
        recipe: The validated recipe.
        name: The network's name, one of `recipe.network_names`.
        context: The device and precision. Run networks through `context.run_network`.
        cache: The prepared samples, available from `attach_cache` onwards.
    """

    cache: ArrayCache

    def __init__(self, recipe: RecipeT, name: str, context: DistributedContext) -> None:
        self.recipe, self.name, self.context = recipe, name, context

    @classmethod
    def validate_rows(cls, recipe: RecipeT, rows: Sequence[ManifestRow]) -> None:
        """Raise InputError if `rows` lack an input or a label that the recipe needs."""

    @classmethod
    def plan_recipe(cls, recipe: RecipeT, training_rows: Sequence[ManifestRow]) -> RecipeT:
        """Return the recipe with the settings that depend on the data filled in."""
        return recipe

    @classmethod
    def check_pretrained_weights(cls, recipe: RecipeT) -> None:
        """Raise InputError if pretrained weights are unavailable; `compare` calls this before training."""

    @abstractmethod
    def build_network(self, load_pretrained: bool) -> nn.Module:
        """Create the network. `load_pretrained` is false if a model or checkpoint supplies the weights."""

    def load_parent_weights(self, network: nn.Module, weights: Mapping[str, Tensor]) -> None:
        """Load the weights of the model that is fine-tuned or reused."""
        network.load_state_dict(weights)

    def attach_upstream(self, network: nn.Module, upstream: Mapping[str, nn.Module], is_new: bool) -> None:
        """Receive the recipe's earlier, trained networks. `is_new` is false if `network` has a parent."""

    def get_cache_key(self) -> object:
        """Return a value whose `repr` identifies the preprocessing. Runs with equal keys share a cache."""
        return self.name, self.recipe.model_dump_json()

    @abstractmethod
    def prepare_samples(self, row: ManifestRow) -> Iterable[Sample]:
        """Read and preprocess one manifest row. This is called from several threads."""

    def attach_cache(self, cache: ArrayCache) -> None:
        """Receive the prepared samples. Override this to index them, or to reject them with InputError."""
        self.cache = cache

    def compute_fingerprint(self) -> str:
        """Identify the prepared samples. Checkpoints store this value, so its formula must not change."""
        return self.cache.compute_fingerprint()

    def needs_bundled_model(self, row: ManifestRow) -> bool:
        """Return whether preparing `row` runs a bundled model, which differs between releases."""
        return False

    def get_schedule(self) -> Schedule:
        """Return the optimizer's settings and the step count."""
        return self.recipe.get_schedule()

    @abstractmethod
    def sample_batch(self, rng: np.random.Generator) -> Any:
        """Sample one step's batch on the CPU. This may run in a worker, so only `rng` may be random."""

    @abstractmethod
    def compute_loss(self, network: nn.Module, batch: Any) -> Tensor:
        """Return the loss of a batch. Augmentation on the device may use PyTorch's seeded generator."""

    @abstractmethod
    def compute_metrics(self, network: nn.Module) -> Metrics:
        """Score the validation samples, main metric first. A metric without samples is None."""

    def get_monitored_score(self, metrics: Metrics) -> float | None:
        """Return the value that early stopping maximizes; by default the first of `metrics`."""
        return next(iter(metrics.values()), None)

    def finalize_network(self, network: nn.Module) -> bool:
        """Adjust the trained network in place, and return whether it changed."""
        return False

    @abstractmethod
    def export_stages(self, network: nn.Module) -> tuple[list[Stage], dict[str, ExportGraph]]:
        """Return the card's stages for this network, and their graphs by file name."""

    def calibrate_card(
        self, card: Card, validation_rows: Sequence[ManifestRow], save_card: Callable[[Card], Path]
    ) -> Card:
        """Return the card with its final threshold and scores.

        Args:
            card: Its `min_confidence` is the parent model's, or 0.5 without a parent.
            validation_rows: The rows on which a threshold may be fitted.
            save_card: Writes a card beside the exported graphs, and returns the loadable model's directory.
        """
        return card


def require_rows(rows: Sequence[ManifestRow], is_valid: Callable[[ManifestRow], bool], problem: str) -> None:
    """Raise InputError unless every row is valid. `problem` completes "3 of 10 cases ..."."""
    invalid = [row for row in rows if not is_valid(row)]
    if invalid:
        raise InputError(f"{len(invalid)} of {len(rows)} cases {problem}; the first is '{invalid[0].case}'")
