"""The optimizer and its learning-rate schedule."""

import torch
from torch import nn

from lobule.training.schema import Schedule


def create_optimizer(network: nn.Module, schedule: Schedule) -> torch.optim.Optimizer:
    """Create a fused optimizer whose parameter groups hold their peak rate as `peak_lr`.

    Checkpoints index the optimizer's state by parameter position, so the order of the groups is fixed.
    """
    trainable = [(name, weight) for name, weight in network.named_parameters() if weight.requires_grad]
    encoder_rate = schedule.encoder_learning_rate
    if encoder_rate is None:
        encoder_rate = schedule.learning_rate
    groups = []
    for is_encoder, rate in ((True, encoder_rate), (False, schedule.learning_rate)):
        weights = [weight for name, weight in trainable if name.startswith("encoder.") == is_encoder]
        # Biases and normalization scales are not decayed.
        for is_matrix, decay in ((True, schedule.weight_decay), (False, 0.0)):
            parameters = [weight for weight in weights if (weight.ndim > 1) == is_matrix]
            groups.append({"params": parameters, "peak_lr": rate, "weight_decay": decay})
    if schedule.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)
    optimizer_type = torch.optim.AdamW if schedule.optimiser == "adamw" else torch.optim.Adam
    return optimizer_type(groups, fused=True)


def set_learning_rates(optimizer: torch.optim.Optimizer, schedule: Schedule, progress: float) -> None:
    """Set each group's rate for the step that starts at `progress`, a fraction of the run."""
    warm_up = min(1.0, (progress + 1 / schedule.steps) / schedule.warm_up) if schedule.warm_up else 1.0
    if schedule.drops == "linear":
        decay = 1 - progress
    else:
        decay = 0.1 ** sum(progress >= drop for drop in schedule.drops)
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * warm_up * decay
