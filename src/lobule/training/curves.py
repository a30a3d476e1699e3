"""The plot of a run's loss and validation metrics."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

LABELS = {
    "loss": "training",
    "validation_loss": "validation",
    "dice": "Dice",
    "prompted_dice": "Dice given a box",
    "false_alarms": "normal images with a finding",
}


def plot_curves(history: Sequence[Mapping[str, float | None]], path: Path) -> None:
    """Write a PNG with the losses of `history` on the left and its metrics on the right."""
    plot = Figure(figsize=(10, 4), layout="constrained")
    loss_axes, metric_axes = plot.add_subplot(1, 2, 1), plot.add_subplot(1, 2, 2)
    for name in history[-1]:
        if name != "step":
            points = [(record["step"], record[name]) for record in history if record.get(name) is not None]
            axes = loss_axes if name.endswith("loss") else metric_axes
            steps, values = zip(*points, strict=True) if points else ((), ())
            axes.plot(steps, values, marker=".", label=LABELS.get(name, name.replace("_", " ")))
    loss_axes.set(title="Loss", xlabel="step")
    metric_axes.set(title="Validation patients", xlabel="step", ylim=(0, 1))
    for axes in (loss_axes, metric_axes):
        if axes.lines:
            axes.legend()
        axes.grid(alpha=0.3)
    plot.savefig(path, dpi=100)
