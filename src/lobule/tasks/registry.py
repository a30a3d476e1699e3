"""The registry of tasks."""

from collections.abc import Collection
from importlib import import_module
from typing import TYPE_CHECKING

from lobule.core.errors import InputError, format_suggestion
from lobule.tasks.base import Task

if TYPE_CHECKING:
    from lobule.datasets.manifest import ManifestRow

# Each module registers its task when it is imported, which happens on first use.
BUILT_IN_MODULES = {
    "dce-lesion": "lobule.tasks.dce_lesion",
    "mri-breast": "lobule.tasks.breast_density",
    "tumour-presence": "lobule.tasks.tumor_presence",
    "ultrasound-lesion": "lobule.tasks.ultrasound_lesion",
    "ultrasound-malignancy": "lobule.tasks.ultrasound_malignancy",
}
# An installed package adds a task with an entry point in this group, from the task's name to its module.
ENTRY_POINT_GROUP = "lobule.tasks"

TASKS: dict[str, Task] = {}


def register_task(task: Task) -> None:
    """Make `task` available to model cards, recipes and commands under `task.name`.

    Raises:
        ValueError: If the name belongs to a built-in task, or the outputs are empty or not distinct.
    """
    if BUILT_IN_MODULES.get(task.name, type(task).__module__) != type(task).__module__:
        raise ValueError(f"the task name '{task.name}' belongs to a built-in task")
    names = {output.name for output in task.outputs}
    suffixes = {output.file_suffix for output in task.outputs}
    if not task.outputs or len(task.outputs) > min(len(names), len(suffixes)):
        raise ValueError(f"the task '{task.name}' needs outputs that differ in name and in file_suffix")
    TASKS[task.name] = task


def list_task_names() -> list[str]:
    """List the built-in, installed and registered tasks, without importing them."""
    return sorted({*BUILT_IN_MODULES, *_find_installed_modules(), *TASKS})


def get_task(name: str) -> Task:
    """Return the task called `name`, importing its module if necessary.

    Raises:
        InputError: If there is no such task.
    """
    if name not in TASKS and (module := BUILT_IN_MODULES.get(name) or _find_installed_modules().get(name)):
        import_module(module)
    if name not in TASKS:
        raise InputError(f"there is no task '{name}'; {format_suggestion(name, list_task_names())}")
    return TASKS[name]


def infer_task(row: "ManifestRow", prediction_names: Collection[str] = ()) -> Task:
    """Return the built-in segmentation task that the images and masks of `row` belong to.

    Args:
        row: A manifest row.
        prediction_names: The names of prediction files. An FGT file among them selects `mri-breast`.
    """
    from lobule.datasets.samples import is_mri_row

    if not is_mri_row(row):
        return get_task("ultrasound-lesion")
    has_fgt = any("_fgt." in name for name in prediction_names)
    is_density = "breast_mask" in row.paths and (has_fgt or not row.is_labeled)
    return get_task("mri-breast" if is_density else "dce-lesion")


def _find_installed_modules() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.module for entry in entry_points(group=ENTRY_POINT_GROUP)}
