"""Selecting the model for each task of an analysis."""

import threading
from collections.abc import Iterable, Sequence

from lobule.core.errors import ModelError
from lobule.core.parallel import prefetch
from lobule.inference.device import get_providers
from lobule.tasks.model import Model, ModelLike, load_model
from lobule.tasks.registry import list_task_names

__all__ = ["Model", "ModelLike", "Models", "load_model", "select_models", "split_model_argument"]


def split_model_argument(argument: str) -> tuple[str | None, str]:
    """Split `TASK=MODEL` into its parts. The task is None if `argument` names only a model."""
    task_name, _, model = argument.partition("=")
    if model and task_name in list_task_names():
        return task_name, model
    return None, argument


class Models:
    """One model for each task: the selected one, or else the bundled one, loaded on first use.

    Args:
        selected: Models that replace bundled ones. A string may have the form `TASK=DIRECTORY`.
        device: `cpu` or `cuda`.

    Raises:
        ModelError: If two models have one task, or a model's task differs from the stated one.
        InputError: If `device` is unknown or unavailable.
    """

    def __init__(self, selected: Iterable[ModelLike] = (), device: str = "cpu") -> None:
        get_providers(device)  # Fail before any case starts.
        self._device = device
        self._models: dict[str, Model] = {}
        self._locks: dict[str, threading.Lock] = {}  # By task, so that models load in parallel.
        for argument in selected:
            task_name = None
            if isinstance(argument, str):
                task_name, argument = split_model_argument(argument)
            model = load_model(argument, device=device)
            model.directory.require_task(task_name or model.task.name)
            if self._models.setdefault(model.task.name, model) is not model:
                raise ModelError(f"two models were given for {model.task.name}")
        for model in list(self._models.values()):
            if filtered_task := model.task.get_filtered_task(model):
                self._models[filtered_task] = self.get(filtered_task).with_classifier(model)

    def get(self, task_name: str) -> Model:
        """Return the model for the task `task_name`."""
        with self._locks.setdefault(task_name, threading.Lock()):
            if task_name not in self._models:
                self._models[task_name] = load_model(task_name, None, self._device)
            return self._models[task_name]

    def prefetch_graphs(self, task_names: Sequence[str]) -> None:
        """Start loading the graphs of the tasks' models in a thread. That mostly releases the GIL."""

        def load_graphs() -> None:
            for task_name in task_names:
                for predictor in self.get(task_name).predictors.values():
                    predictor.load_sessions()

        prefetch(load_graphs)


def select_models(model: ModelLike | Sequence[ModelLike], device: str = "cpu") -> Models:
    """Return the bundled models, with `model` or each of its elements in place of the one for its task."""
    return Models([model] if isinstance(model, ModelLike) else model, device)
