"""Writing, reading and scoring a task's outputs: one handler for each kind of output."""

from typing import Any

from lobule.evaluation.outputs.base import OutputHandler
from lobule.evaluation.outputs.classes import LesionClassHandler, SliceClassHandler
from lobule.evaluation.outputs.masks import create_mask_handler
from lobule.tasks.base import Task


def create_handlers(task: Task) -> list[OutputHandler[Any]]:
    """Create a handler for each output of `task`, in order."""
    factories: dict[str, Any] = {
        "mask": create_mask_handler,
        "slice_class": SliceClassHandler,
        "lesion_class": LesionClassHandler,
    }
    return [factories[output.kind](task, output) for output in task.outputs]
