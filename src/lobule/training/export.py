"""Writing model directories: from trained networks, and from the folds of a cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import nn

from lobule.core.progress import format_count
from lobule.datasets.manifest import ManifestRow
from lobule.io.output_directory import stage_output
from lobule.io.tables.writer import write_table
from lobule.models.card import Card, Credit, Training
from lobule.models.store import CARD_FILE, WEIGHTS_FILE, ModelDirectory, compute_checksum
from lobule.tasks.registry import get_task
from lobule.training.checkpoint import Metrics, TrainingState, format_file_name
from lobule.training.curves import plot_curves
from lobule.training.onnx_export import compact_weights, export_onnx
from lobule.training.schema import Recipe
from lobule.training.strategy import TrainingStrategy

DEFAULT_THRESHOLD = 0.5
UNDERTRAINED_KEY = "undertrained"  # In a card's scores: the completed and the scheduled step counts.


@dataclass(frozen=True)
class TrainedNetwork:
    """One network of a model, ready for export."""

    network: nn.Module
    strategy: TrainingStrategy[Any]
    state: TrainingState
    metrics: Metrics
    is_undertrained: bool = False


def export_model(
    trained_networks: Sequence[TrainedNetwork],
    training_rows: Sequence[ManifestRow],
    validation_rows: Sequence[ManifestRow],
    fingerprints: Sequence[str],
    output_directory: Path,
) -> Card:
    """Write the weights, graphs, curves and card of a model. The card is written last.

    Args:
        trained_networks: The recipe's networks, in order.
        training_rows: The rows that were trained on.
        validation_rows: The rows that were validated on.
        fingerprints: The image fingerprints of both.
        output_directory: The model's directory.

    Returns:
        The card.
    """
    last = trained_networks[-1]
    recipe: Recipe = last.strategy.recipe
    module = last.network
    if last.strategy.name:
        module = nn.ModuleDict({trained.strategy.name: trained.network for trained in trained_networks})
    files, differences, stages = {WEIGHTS_FILE: save(compact_weights(module))}, [], []
    for trained in trained_networks:
        network_stages, graphs = trained.strategy.export_stages(trained.network)
        stages += network_stages
        for file_name, graph in graphs.items():
            files[file_name], difference = export_onnx(graph)
            differences.append(difference)
    states = [trained.state for trained in trained_networks]
    scores: dict[str, Metrics] = {"export": {"largest_difference_from_pytorch": max(differences)}}
    for trained in trained_networks:
        scores[f"{trained.strategy.name}_last_check".lstrip("_")] = trained.metrics
    if undertrained := [trained for trained in trained_networks if trained.is_undertrained]:
        scores[UNDERTRAINED_KEY] = {
            "steps": sum(trained.state.step for trained in undertrained),
            "scheduled_steps": sum(trained.strategy.get_schedule().steps for trained in undertrained),
        }
    inherited_threshold = last.state.inherited_threshold
    card = Card(
        name=output_directory.resolve().name,
        task=recipe.task,
        description=recipe.description,
        labels=dict(get_task(recipe.task).labels),
        stages=stages,
        min_confidence=DEFAULT_THRESHOLD if inherited_threshold is None else inherited_threshold,
        training=Training(
            data=_collect_credits(recipe, states, training_rows),
            summary=_format_summary(training_rows, validation_rows, scores.get(UNDERTRAINED_KEY)),
            started_from=next((state.started_from for state in states if state.started_from), None),
            steps=sum(state.step for state in states),
            minutes=round(sum(state.seconds for state in states) / 60, 1),
            recipe=recipe.model_dump(mode="json", exclude={"credits"}),
            fingerprints=sorted(set(fingerprints).union(*(state.inherited_fingerprints for state in states))),
        ),
        scores=scores,
        checksums={file_name: compute_checksum(content) for file_name, content in files.items()},
    )
    with stage_output(output_directory, last=CARD_FILE) as staging_directory:
        for file_name, content in files.items():
            (staging_directory / file_name).write_bytes(content)
        card = last.strategy.calibrate_card(card, validation_rows, partial(_write_card, staging_directory))
        _write_card(staging_directory, card)
        for trained in trained_networks:
            if history := trained.state.history:
                name = trained.strategy.name
                write_table(staging_directory / format_file_name(name, "history.csv"), history)
                plot_curves(history, staging_directory / format_file_name(name, "curves.png"))
    return card


def export_ensemble(fold_directories: Sequence[Path], output_directory: Path, metrics: Metrics) -> None:
    """Write a model whose logits are the mean of the folds' logits, with cross-validation `metrics`."""
    models = [ModelDirectory.open(directory) for directory in fold_directories]
    cards = [model.card for model in models]
    first_card = cards[0]
    sources = {
        f"{model.path.name}-{graph}": (model, graph)
        for model in models
        for stage in model.card.stages
        for graph in stage.graphs
    }
    stages = [
        stage.model_copy(
            update={"graphs": [name for name, (_, graph) in sources.items() if graph in stage.graphs]}
        )
        for stage in first_card.stages
    ]
    training = {
        "data": list(dict.fromkeys(credit for card in cards for credit in card.training.data)),
        "summary": f"An ensemble of {len(cards)} folds. The first: {first_card.training.summary}",
        "steps": sum(card.training.steps for card in cards),
        "minutes": round(sum(card.training.minutes for card in cards), 1),
        "fingerprints": sorted({fingerprint for card in cards for fingerprint in card.training.fingerprints}),
    }
    scores = {"cross_validation": metrics}
    for card in cards:
        if UNDERTRAINED_KEY in card.scores:
            scores[UNDERTRAINED_KEY] = card.scores[UNDERTRAINED_KEY]
    ensemble_card = first_card.model_copy(
        update={
            "name": output_directory.resolve().name,
            "stages": stages,
            "min_confidence": round(sum(card.min_confidence for card in cards) / len(cards), 3),
            "training": first_card.training.model_copy(update=training),
            "scores": scores,
            "checksums": {name: model.card.checksums[graph] for name, (model, graph) in sources.items()},
        }
    )
    with stage_output(output_directory, last=CARD_FILE) as staging_directory:
        for name, (model, graph) in sources.items():
            (staging_directory / name).write_bytes(model.read_file(graph))
        _write_card(staging_directory, ensemble_card)


def _write_card(directory: Path, card: Card) -> Path:
    (directory / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", "utf-8")
    return directory


def _collect_credits(
    recipe: Recipe, states: Sequence[TrainingState], training_rows: Sequence[ManifestRow]
) -> list[Credit]:
    credits = [Credit(**credit) for state in states for credit in state.inherited_credits]
    for site in sorted({row.site for row in training_rows}):
        credits.append(recipe.credits.get(site, Credit(name=site or "unnamed data set", terms="not stated")))
    if not all(state.started_from for state in states):
        for encoder in recipe.list_pretrained_encoders():
            credits.append(Credit(name=f"ImageNet encoder {encoder}", terms="those of its publisher"))
    return list(dict.fromkeys(credits))


def _format_summary(
    training_rows: Sequence[ManifestRow], validation_rows: Sequence[ManifestRow], undertrained: Metrics | None
) -> str:
    def format_rows(rows: Sequence[ManifestRow]) -> str:
        patient_count = len({row.patient for row in rows})
        return f"{format_count(len(rows), 'image')} of {format_count(patient_count, 'patient')}"

    summary = f"Trained on {format_rows(training_rows)}"
    summary += f"; validated on {format_rows(validation_rows)}." if validation_rows else "."
    if undertrained:
        summary += (
            f" Undertrained: the time limit allowed {undertrained['steps']:,} "
            f"of {undertrained['scheduled_steps']:,} steps."
        )
    return summary
