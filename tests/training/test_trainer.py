"""The training loop, on a strategy with a two-parameter network and scripted metrics."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from lobule.core.errors import ModelError
from lobule.training.checkpoint import TrainingState, read_training_state
from lobule.training.distributed import DistributedContext
from lobule.training.schema import Schedule, SingleScheduleRecipe
from lobule.training.strategy import TrainingStrategy
from lobule.training.trainer import Trainer


class ScriptedStrategy(TrainingStrategy):
    """Each SGD step raises the bias. `metrics` are returned in turn, and `biases` logs each validation."""

    prepare_samples = export_stages = None

    def __init__(self, metrics=(), **settings):
        defaults = {"optimiser": "sgd", "learning_rate": 0.01, "precision": "float32", "validate_every": 2}
        recipe = SingleScheduleRecipe(task="toy", optimisation=Schedule(**defaults | settings))
        super().__init__(recipe, "", DistributedContext(torch.device("cpu")))
        self.metrics, self.biases = iter(metrics), []

    def build_network(self, load_pretrained=False):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(1, 1))

    def sample_batch(self, rng):
        return torch.from_numpy(rng.normal(size=(64, 1))).float()

    def compute_loss(self, network, batch):
        return -self.context.run_network(network, batch).mean()

    def compute_metrics(self, network):
        self.biases.append(network[0].bias.item())
        return next(self.metrics, {"dice": None})


def run_trainer(strategy, directory, network=None, state=None):
    trainer = Trainer(network or strategy.build_network(), strategy, state or TrainingState({}, ""))
    network, record = trainer.train_network(directory / "checkpoint.safetensors", lambda: None)
    return trainer, network, record


def test_early_stopping_follows_the_main_metric_and_returns_the_best_weights(tmp_path):
    scores = [0.2, 0.7, 0.6, 0.7, 0.9]
    metrics = [{"dice": score, "false_alarms": 0.1 * index} for index, score in enumerate(scores)]
    strategy = ScriptedStrategy(metrics, steps=100, patience=2)
    trainer, network, record = run_trainer(strategy, tmp_path)
    assert (trainer.state.step, record["step"], record["dice"]) == (8, 4, 0.7)
    assert network[0].bias.item() == strategy.biases[1] != strategy.biases[-1]
    assert not trainer.is_undertrained


def test_early_stopping_breaks_ties_by_validation_loss(tmp_path):
    metrics = [{"dice": 0, "validation_loss": loss} for loss in (0.9, 0.8, 0.7, 0.75)]
    trainer, _, record = run_trainer(ScriptedStrategy(metrics, steps=100, patience=1), tmp_path)
    assert (trainer.state.step, record["step"]) == (8, 6)


def test_early_stopping_without_validation_samples_runs_to_the_end(tmp_path):
    trainer, _, record = run_trainer(ScriptedStrategy(steps=10, patience=1), tmp_path)
    assert trainer.state.step == record["step"] == 10


@pytest.mark.parametrize("patience", [None, 50])
def test_weights_are_averaged_with_and_without_early_stopping(tmp_path, patience):
    strategy = ScriptedStrategy(steps=30, averaging=0.9, patience=patience, drops=[], validate_every=30)
    trainer, network, _ = run_trainer(strategy, tmp_path)
    assert strategy.build_network()[0].bias < network[0].bias < trainer.network[0].bias - 0.1


def test_checkpoint_from_version_0_1_supplies_the_best_weights(tmp_path):
    metrics = [{"dice": score} for score in (0.9, 0.1)]
    _, best, _ = run_trainer(ScriptedStrategy(metrics, steps=100, patience=1), tmp_path)
    path = tmp_path / "checkpoint.safetensors"
    tensors = {key: value for key, value in load_file(path).items() if not key.startswith("average.")}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(
        {key.replace("best.", "average."): value.clone() for key, value in tensors.items()}, path, metadata
    )
    strategy = ScriptedStrategy(steps=100, patience=1)
    trainer, resumed, _ = run_trainer(strategy, tmp_path, state=read_training_state(path))
    assert trainer.state.step == 4
    assert resumed[0].bias == best[0].bias


@pytest.mark.parametrize("averaging", [0, 0.99])
def test_batch_norm_statistics_describe_the_returned_weights(tmp_path, averaging):
    class DriftingStrategy(ScriptedStrategy):
        def compute_loss(self, network, batch):
            return 0 * network(batch).sum() - network[0].bias.sum()

    strategy = DriftingStrategy(steps=40, validate_every=40, learning_rate=0.1, drops=[], averaging=averaging)
    network = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    trainer, trained, _ = run_trainer(strategy, tmp_path, network)
    assert trained[1].running_mean.item() == pytest.approx(trained[0].bias.item(), abs=0.2)
    assert abs(trainer.network[1].running_mean - trained[0].bias) > 2
    assert (trained[1].training, trained[1].momentum) == (False, 0.1)


@pytest.mark.parametrize(
    ("scheduled", "completed", "parent", "expected"),
    [
        (8000, 2, "parent", True),
        (8000, 300, None, True),
        (8000, 300, "parent", False),
        (8000, 400, None, False),
        (6, 6, None, False),
        (6, 2, None, True),
    ],
)
def test_is_undertrained(scheduled, completed, parent, expected):
    strategy = ScriptedStrategy(steps=scheduled)
    state = TrainingState({}, "", started_from=parent, step=completed)
    assert Trainer(strategy.build_network(), strategy, state).is_undertrained == expected


def test_resuming_with_an_exhausted_time_limit_validates_the_last_step(tmp_path):
    state = TrainingState({}, "", minutes=1, step=7, seconds=61)
    _, _, record = run_trainer(ScriptedStrategy([{"dice": 0.4}], steps=100), tmp_path, state=state)
    assert record == {"step": 7, "loss": None, "dice": 0.4}


def test_non_finite_loss_raises(tmp_path):
    strategy = ScriptedStrategy(steps=4)
    network = strategy.build_network()
    nn.init.constant_(network[0].bias, torch.nan)
    with pytest.raises(ModelError, match="the loss is nan at step 0"):
        run_trainer(strategy, tmp_path, network)
