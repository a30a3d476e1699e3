"""One training run: build, prepare and train each network of a recipe in turn."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.progress import ProgressCallback
from lobule.core.version import __version__
from lobule.datasets.manifest import ManifestRow
from lobule.models.store import WEIGHTS_FILE, ModelDirectory
from lobule.training.cache import ArrayCache, write_cache
from lobule.training.checkpoint import CHECKPOINT_FILE, TrainingState, format_file_name, read_training_state
from lobule.training.distributed import DistributedContext, is_main_process
from lobule.training.export import TrainedNetwork
from lobule.training.registry import get_strategy_type
from lobule.training.schema import Recipe
from lobule.training.strategy import TrainingStrategy
from lobule.training.trainer import Trainer


def read_network_weights(model: ModelDirectory, network_name: str) -> dict[str, Tensor]:
    """Return the state dict of one of a model's networks."""
    prefix = f"{network_name}." if network_name else ""
    weights = load(model.read_file(WEIGHTS_FILE))
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


@dataclass(frozen=True)
class TrainingRun:
    """The inputs of a run. `minutes` and the progress range are divided evenly among the networks."""

    recipe: Recipe
    training_rows: Sequence[ManifestRow]
    validation_rows: Sequence[ManifestRow]
    output_directory: Path
    cache_directory: Path
    minutes: float | None
    parent: ModelDirectory | None
    context: DistributedContext
    on_progress: ProgressCallback

    def train_networks(self, open_caches: ExitStack) -> list[TrainedNetwork]:
        """Train every network. The caches stay mapped, for export, until `open_caches` closes."""
        strategy_type = get_strategy_type(self.recipe)
        strategies = [strategy_type(self.recipe, name, self.context) for name in self.recipe.network_names]
        reused = {name: ModelDirectory.open(path) for name, path in self.recipe.get_reused_models().items()}
        sources = [reused.get(strategy.name, self.parent) for strategy in strategies]
        # All networks are built first, so that unavailable weights fail before any training.
        networks = list(map(self._build_network, strategies, sources))
        trained: dict[str, TrainedNetwork] = {}
        for strategy, source, network in zip(strategies, sources, networks, strict=True):
            upstream = {name: result.network for name, result in trained.items()}
            strategy.attach_upstream(network, upstream, is_new=source is None)
            strategy.attach_cache(open_caches.enter_context(closing(self._prepare_cache(strategy))))
            state = self._load_state(strategy, source)
            if strategy.name in reused:
                result = TrainedNetwork(network.to(self.context.device).eval(), strategy, state, {})
            else:
                result = self._train_network(network, strategy, state)
            if is_main_process() and (strategy.finalize_network(result.network) or not result.metrics):
                with torch.no_grad():
                    result.metrics.update(strategy.compute_metrics(result.network))
            trained[strategy.name] = result
        return list(trained.values())

    def _get_checkpoint_path(self, network_name: str) -> Path:
        return self.output_directory / format_file_name(network_name, CHECKPOINT_FILE)

    def _build_network(self, strategy: TrainingStrategy[Any], source: ModelDirectory | None) -> nn.Module:
        torch.manual_seed(self.recipe.seed)
        has_checkpoint = self._get_checkpoint_path(strategy.name).exists()
        network = strategy.build_network(load_pretrained=source is None and not has_checkpoint)
        if source is not None:
            with wrap_read_errors(source.path, "weights for this recipe"):
                strategy.load_parent_weights(network, read_network_weights(source, strategy.name))
        return network

    def _prepare_cache(self, strategy: TrainingStrategy[Any]) -> ArrayCache:
        """Write the cache in the main process only, and open it in all."""
        counts = f"{len(self.training_rows)} training and {len(self.validation_rows)} validation images"
        self.on_progress(self._scale_progress(strategy.name, 0), f"preparing {counts}")
        cache_name = ""
        if is_main_process():
            cases = [[row.case for row in rows] for rows in (self.training_rows, self.validation_rows)]
            key = repr([type(strategy), strategy.get_cache_key(), cases])
            cache_name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]
            write_cache(
                self.cache_directory / cache_name,
                self.training_rows,
                self.validation_rows,
                strategy.prepare_samples,
            )
        return ArrayCache(self.cache_directory / self.context.broadcast_value(cache_name))

    def _load_state(self, strategy: TrainingStrategy[Any], source: ModelDirectory | None) -> TrainingState:
        checkpoint, fingerprint = self._get_checkpoint_path(strategy.name), strategy.compute_fingerprint()
        if checkpoint.exists():
            state = read_training_state(checkpoint)
            rows = (*self.training_rows, *self.validation_rows)
            if state.version != __version__ and any(map(strategy.needs_bundled_model, rows)):
                # Another release's model cropped the samples, so their fingerprint cannot be reproduced.
                state.data, state.version = fingerprint, __version__
            if state.data != fingerprint:
                raise InputError(
                    "the data differ from those of the checkpoint; restore them, or choose another directory",
                    self.output_directory,
                )
        else:
            state = TrainingState(self.recipe.model_dump(mode="json"), fingerprint, version=__version__)
            if source is not None:
                state.started_from = source.card.name
                state.inherited_credits = [credit.model_dump() for credit in source.card.training.data]
                state.inherited_fingerprints = source.card.training.fingerprints
        if source is not None and state.inherited_threshold is None:
            state.inherited_threshold = source.card.min_confidence
        return state

    def _train_network(
        self, network: nn.Module, strategy: TrainingStrategy[Any], state: TrainingState
    ) -> TrainedNetwork:
        if self.minutes is not None:
            state.minutes = self.minutes / len(self.recipe.network_names)
        self.output_directory.mkdir(parents=True, exist_ok=True)
        # Every process must have read the state before the main process writes a checkpoint.
        self.context.wait_for_processes()
        trainer = Trainer(network, strategy, state)

        def report_progress() -> None:
            status = f"{strategy.name} step {state.step}".strip() + _format_main_metric(state.history)
            self.on_progress(self._scale_progress(strategy.name, trainer.progress), status)

        network, metrics = trainer.train_network(self._get_checkpoint_path(strategy.name), report_progress)
        return TrainedNetwork(network, strategy, state, dict(metrics), trainer.is_undertrained)

    def _scale_progress(self, network_name: str, fraction: float) -> float:
        names = self.recipe.network_names
        return (names.index(network_name) + fraction) / len(names)


def _format_main_metric(history: Sequence[Mapping[str, float | None]]) -> str:
    for name, value in history[-1].items() if history else ():
        if name not in ("step", "loss"):
            return "" if value is None else f", validation {name} {value:.3f}"
    return ""
