"""The training loop."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lobule.core.errors import ModelError
from lobule.training.averaging import list_batch_norms, reestimate_batch_norm, update_average
from lobule.training.checkpoint import Metrics, TrainingState, load_checkpoint, save_checkpoint
from lobule.training.data_loader import StepDataset, create_data_loader, get_worker_count
from lobule.training.distributed import is_main_process
from lobule.training.optimizer import create_optimizer, set_learning_rates
from lobule.training.strategy import TrainingStrategy

CHECKPOINT_INTERVAL_SECONDS = 60
MIN_BATCH_NORM_BATCHES, MAX_BATCH_NORM_BATCHES = 4, 32
# A run is undertrained if its time limit allows fewer steps than these.
MIN_STEPS = 100
MIN_SCHEDULE_FRACTION = 0.05  # Does not apply to fine-tuning.


class LossModule(nn.Module):
    """A whole step as one forward pass, as DistributedDataParallel requires."""

    def __init__(self, network: nn.Module, strategy: TrainingStrategy[Any]) -> None:
        super().__init__()
        self.network, self.strategy = network, strategy

    def forward(self, batch: Any) -> Tensor:
        return self.strategy.compute_loss(self.network, batch)


class Trainer:
    """Trains one network, and updates `state` in place.

    `average` holds the EMA of the weights, and is the network that is validated. With early stopping, `best`
    holds a copy of it from the best validation.
    """

    def __init__(self, network: nn.Module, strategy: TrainingStrategy[Any], state: TrainingState) -> None:
        self.strategy, self.state, self.schedule = strategy, state, strategy.get_schedule()
        precision = self.schedule.precision
        use_bfloat16 = precision == "bfloat16" or (precision == "auto" and strategy.context.has_bfloat16())
        self.context = strategy.context = replace(strategy.context, use_bfloat16=use_bfloat16)
        self.dataset = StepDataset(strategy.sample_batch, strategy.recipe.seed)
        self.network = network.to(self.context.device).train()
        for weight in network.parameters():
            if weight.ndim > 3:
                layout = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
                weight.data = weight.data.to(memory_format=layout)
        self.average = copy.deepcopy(network).eval().requires_grad_(False)
        # These keys prefix the tensors in a checkpoint.
        self.networks = nn.ModuleDict({"network": network, "average": self.average})
        if self.schedule.patience:
            self.networks["best"] = copy.deepcopy(self.average)
        self.optimizer = create_optimizer(network, self.schedule)
        self.has_stopped_early = self._should_stop_early()

    @property
    def progress(self) -> float:
        """The completed fraction of the schedule: by steps, or by time if that is further."""
        if self.has_stopped_early:
            return 1.0
        time_fraction = self.state.seconds / (60 * self.state.minutes) if self.state.minutes else 0.0
        return min(1.0, max(self.state.step / self.schedule.steps, time_fraction))

    @property
    def is_undertrained(self) -> bool:
        """Whether the time limit ended the run after too few steps to give a usable model."""
        min_fraction = 0 if self.state.started_from else MIN_SCHEDULE_FRACTION
        min_steps = max(MIN_STEPS, min_fraction * self.schedule.steps)
        return not self.has_stopped_early and self.state.step < min(min_steps, self.schedule.steps)

    def train_network(self, checkpoint: Path, on_step: Callable[[], None]) -> tuple[nn.Module, Metrics]:
        """Train to the end of the schedule, resuming from `checkpoint` if it exists.

        Returns:
            The averaged network and its record in the history: the last, or with early stopping the best.

        Raises:
            ModelError: The loss is not finite.
        """
        if checkpoint.exists():
            load_checkpoint(checkpoint, self.networks, self.optimizer)
        loss_module = self.context.wrap_module(LossModule(self.network, self.strategy))
        remaining_steps = range(self.state.step, self.schedule.steps if self.progress < 1 else 0)
        losses: list[float] = []
        last_save_time = last_step_time = time.monotonic()
        for seed, batch in create_data_loader(self.dataset, remaining_steps, get_worker_count(self.context)):
            losses.append(self._run_step(loss_module, seed, batch))
            now = time.monotonic()
            self.state.seconds += self.context.broadcast_value(now - last_step_time)
            last_step_time = now
            is_validation_step = self.state.step % self.schedule.validate_every == 0 or self.progress == 1
            if is_validation_step:
                self._validate_network(float(np.mean(losses)))
                losses.clear()
            if is_main_process() and (
                is_validation_step or now - last_save_time > CHECKPOINT_INTERVAL_SECONDS
            ):
                save_checkpoint(checkpoint, self.state, self.networks, self.optimizer)
                last_save_time = now
            on_step()
            if self.progress == 1:
                break
        if not self.state.history or self.state.history[-1]["step"] != self.state.step:
            # The run was resumed with a time limit that it had already used.
            self._validate_network(None)
        if self.schedule.patience:
            return self.networks["best"], self.state.history[self._find_best_index()]
        return self.average, self.state.history[-1]

    def _run_step(self, loss_module: nn.Module, seed: int, batch: Any) -> float:
        self._set_seed(seed)
        set_learning_rates(self.optimizer, self.schedule, self.progress)
        loss = loss_module(batch)
        loss.backward()
        loss_value: float = loss.item()
        if not math.isfinite(loss_value):
            raise ModelError(f"the loss is {loss_value} at step {self.state.step}; lower the learning rates")
        if self.schedule.clip:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.schedule.clip, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state.step += 1
        if self.schedule.averaging:
            update_average(self.average, self.network, self.schedule.averaging, self.state.step)
        return loss_value

    def _set_seed(self, seed: int) -> None:
        # torch.manual_seed also formats a stack trace for every backend that is not initialized.
        torch.default_generator.manual_seed(seed)
        if self.context.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _validate_network(self, training_loss: float | None) -> None:
        if not self.schedule.averaging:
            self.average.load_state_dict(self.network.state_dict())
        for average_buffer, buffer in zip(self.average.buffers(), self.network.buffers(), strict=True):
            average_buffer.copy_(buffer)
        metrics: Metrics = {}
        if is_main_process():
            self._update_batch_norm()
            with torch.no_grad():
                metrics = self.strategy.compute_metrics(self.average)
        record: Metrics = {"step": self.state.step, "loss": training_loss}
        self.state.history.append(record | self.context.broadcast_value(metrics))
        if self.schedule.patience and self._find_best_index() == len(self.state.history) - 1:
            self.networks["best"].load_state_dict(self.average.state_dict())
        self.has_stopped_early = self._should_stop_early()

    def _update_batch_norm(self) -> None:
        if not list_batch_norms(self.average):
            return
        interval = min(self.schedule.validate_every, self.schedule.steps)
        batch_count = min(MAX_BATCH_NORM_BATCHES, max(MIN_BATCH_NORM_BATCHES, interval // 4))
        with reestimate_batch_norm(self.average):
            for seed, batch in create_data_loader(self.dataset, range(batch_count), worker_count=0):
                self._set_seed(seed)
                self.strategy.compute_loss(self.average, batch)

    def _find_best_index(self) -> int:
        """Return the first validation with the highest score; a lower validation loss breaks ties.

        Without validation samples there is no score, and the latest validation is the best.
        """
        ranks = []
        for index, record in enumerate(self.state.history):
            metrics = {name: value for name, value in record.items() if name not in ("step", "loss")}
            score, loss = self.strategy.get_monitored_score(metrics), metrics.get("validation_loss")
            has_metrics = score is not None or loss is not None
            ranks.append((score or 0, -(loss or 0), -index if has_metrics else index))
        return ranks.index(max(ranks))

    def _should_stop_early(self) -> bool:
        if not self.schedule.patience or not self.state.history:
            return False
        return len(self.state.history) - 1 - self._find_best_index() >= self.schedule.patience
