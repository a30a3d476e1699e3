"""Checkpoints: one safetensors file for each network, with the training state as JSON in its header.

No random state is stored, because each step is seeded from the recipe's seed and the step number.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from lobule.core.errors import ModelError, wrap_read_errors
from lobule.io.output_directory import write_atomically

CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT_FORMAT = 1
OPTIMIZER_PREFIX = "optimiser."

Metrics = dict[str, float | None]


@dataclass
class TrainingState:
    """The progress of one network's training. Field names are the header's JSON keys."""

    recipe: dict[str, Any]
    data: str  # The fingerprint of the prepared samples.
    minutes: float | None = None  # The time limit.
    started_from: str | None = None
    inherited_credits: list[dict[str, str]] = field(default_factory=list)
    inherited_fingerprints: list[str] = field(default_factory=list)
    inherited_threshold: float | None = None  # The parent's min_confidence.
    version: str = "0.1.0"  # Of the Lobule that prepared the samples. Version 0.1.0 did not store it.
    step: int = 0
    seconds: float = 0.0
    history: list[Metrics] = field(default_factory=list)


def format_file_name(network_name: str, file_name: str) -> str:
    """Prefix `file_name` with the network's name, unless the network is unnamed."""
    return f"{network_name}-{file_name}" if network_name else file_name


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in a run's directory, which need not exist."""
    return sorted(directory.glob(f"*{CHECKPOINT_FILE}"))


def save_checkpoint(
    path: Path, state: TrainingState, networks: torch.nn.ModuleDict, optimizer: torch.optim.Optimizer
) -> None:
    """Write the state, the networks' weights and the optimizer's moments atomically."""
    tensors = dict(networks.state_dict())
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"{OPTIMIZER_PREFIX}{index}.{name}": value for name, value in moments.items()}
    header = json.dumps({"format": CHECKPOINT_FORMAT, **asdict(state)})
    content = save({key: value.contiguous() for key, value in tensors.items()}, {"lobule": header})
    write_atomically(path, content)


def read_training_state(path: Path) -> TrainingState:
    """Read a checkpoint's header.

    Raises:
        InputError: The file is not a checkpoint.
        ModelError: Its format is unsupported.
    """
    with wrap_read_errors(path, "a checkpoint"), safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["lobule"])
        if (version := header.pop("format")) != CHECKPOINT_FORMAT:
            raise ModelError(f"checkpoint format {version}, but this Lobule reads format {CHECKPOINT_FORMAT}")
        return TrainingState(**header)


def load_checkpoint(path: Path, networks: torch.nn.ModuleDict, optimizer: torch.optim.Optimizer) -> None:
    """Restore `networks` and `optimizer` in place.

    Raises:
        InputError: The file is damaged or does not match the networks.
    """
    with wrap_read_errors(path, "a checkpoint"):
        tensors = load_file(path)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        moments: dict[int, dict[str, torch.Tensor]] = {}
        for key in [key for key in tensors if key.startswith(OPTIMIZER_PREFIX)]:
            _, index, name = key.split(".")
            value = tensors.pop(key)
            # Fused optimizers iterate in memory order, so a moment needs its parameter's memory layout.
            restored = torch.empty_like(parameters[int(index)]).copy_(value) if value.ndim else value.clone()
            moments.setdefault(int(index), {})[name] = restored
        if "best" in networks and not any(key.startswith("best.") for key in tensors):
            # With early stopping, version 0.1 stored the best weights as "average".
            for key in networks["best"].state_dict():
                tensors[f"best.{key}"] = tensors[f"average.{key}"]
        networks.load_state_dict(tensors)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
