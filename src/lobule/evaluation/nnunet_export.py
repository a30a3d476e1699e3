"""`lobule dataset export`: a data set in the raw format of nnU-Net v2."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lobule.core.errors import InputError
from lobule.core.image import Image, LabelMap
from lobule.core.parallel import map_ordered
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.datasets.layouts.files import UNLABELED_SPLIT
from lobule.datasets.layouts.nnunet import CASES_FILE, DESCRIPTION_FILE
from lobule.datasets.manifest import ManifestRow, read_manifest
from lobule.datasets.samples import create_weak_label, has_weak_label, is_crop, is_mri_row, read_label
from lobule.datasets.splits import assign_folds, group_patients, select_fitting_rows
from lobule.evaluation.outputs import create_handlers
from lobule.evaluation.outputs.base import OutputHandler
from lobule.io.output_directory import require_empty_directory, stage_output
from lobule.io.raster import encode_png
from lobule.io.tables.writer import write_table
from lobule.io.volumes import encode_nifti
from lobule.tasks.base import Task
from lobule.tasks.registry import get_task, infer_task

FOLD_COUNT = 5  # As nnU-Net expects.


def export_nnunet(
    dataset: str | Path,
    output: str | Path,
    *,
    task: str | None = None,
    seed: int = 0,
    on_progress: ProgressCallback = ignore_progress,
) -> tuple[int, int]:
    """Write the rows that training may use to imagesTr, and the others to imagesTs.

    Args:
        dataset: A manifest, its directory, or a public data set's directory.
        output: A new or empty directory.
        task: The task whose masks become the labels. Default: inferred from the manifest.
        seed: The seed of the patient-wise folds in splits_final.json.
        on_progress: Called with the fraction done and a short text.

    Returns:
        The number of training cases, and the number of test cases.

    Raises:
        InputError: If a row does not suit the task, or a training row lacks a mask.
        OutputError: If `output` is not empty.
    """
    output_directory = Path(output)
    rows = read_manifest(dataset)
    require_empty_directory(output_directory)
    if not (training_rows := select_fitting_rows(rows)):
        raise InputError("no case has a mask and is in the split 'train'", dataset)
    selected_task = get_task(task) if task else infer_task(training_rows[0])
    _validate_inputs(selected_task, rows)
    handlers = _select_label_handlers(selected_task, training_rows)
    extension = ".png" if selected_task.modality == "ultrasound" or is_crop(rows[0]) else ".nii.gz"
    training_names = {row.case for row in training_rows}

    with stage_output(output_directory, last=DESCRIPTION_FILE) as staging_directory:

        def write_case(row: ManifestRow) -> list[str]:
            """Write the row's images and label, and return its channel names."""
            subset = "Tr" if row.case in training_names else "Ts"
            channels = selected_task.open_case(row).load_export_channels()
            images = list(channels.values())
            files = {f"images{subset}/{row.case}_{index:04d}": image for index, image in enumerate(images)}
            if row.split != UNLABELED_SPLIT and all(handler.has_reference(row) for handler in handlers):
                columns = [handler.output.manifest_column for handler in handlers]
                files[f"labels{subset}/{row.case}"] = _read_labels(row, images, columns)
            for name, image in files.items():
                (staging_directory / name).parent.mkdir(exist_ok=True)
                (staging_directory / (name + extension)).write_bytes(_encode_image(image, extension))
            return list(channels)

        channel_names = []
        for names in map_ordered(write_case, rows):
            channel_names.append(names)
            on_progress(0.8 * len(channel_names) / len(rows), f"{len(channel_names)} of {len(rows)}")
        # By default nnU-Net splits by case, which puts one patient in both training and validation.
        if len(groups := group_patients(training_rows, seed)) > 1:
            folds = [
                {"train": [row.case for row in fold_rows], "val": [row.case for row in validation_rows]}
                for fold_rows, validation_rows in assign_folds(
                    training_rows, groups, min(FOLD_COUNT, len(groups))
                )
            ]
            (staging_directory / "splits_final.json").write_text(json.dumps(folds, indent=1))
        write_table(staging_directory / CASES_FILE, [_get_metadata(row) for row in rows])
        label_names = ["background", *(handler.output.name for handler in handlers)]
        description = {
            "channel_names": dict(enumerate(channel_names[0])),
            "labels": {name: value for value, name in enumerate(label_names)},
            "numTraining": len(training_rows),
            "file_ending": extension,
        }
        (staging_directory / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2))
    return len(training_rows), len(rows) - len(training_rows)


def _validate_inputs(task: Task, rows: Sequence[ManifestRow]) -> None:
    for row in rows:
        if is_mri_row(row) != (task.modality == "mri"):
            raise InputError(f"the case '{row.case}' is not an input of the task '{task.name}'")
        if is_crop(row) != is_crop(rows[0]):
            raise InputError(
                f"of '{rows[0].case}' and '{row.case}' one is 2D and one 3D; export them separately"
            )


def _select_label_handlers(task: Task, training_rows: Sequence[ManifestRow]) -> list[OutputHandler[Any]]:
    """Select the required masks, and the optional ones that the training rows have."""
    handlers = []
    for handler in create_handlers(task):
        if handler.output.kind == "mask" and (labeled_rows := handler.select_rows(training_rows)):
            if len(labeled_rows) < len(training_rows):
                row = next(row for row in training_rows if not handler.has_reference(row))
                raise InputError(f"the case '{row.case}' needs '{handler.output.manifest_column}'")
            handlers.append(handler)
    if not handlers:
        raise InputError(f"the task '{task.name}' has no mask to export")
    return handlers


def _read_labels(row: ManifestRow, images: Sequence[Image], columns: Sequence[str]) -> LabelMap:
    """Combine the masks in `columns` as the values 1, 2 and so on. Later masks overwrite earlier ones."""
    if has_weak_label(row):
        return create_weak_label(row, images)
    grid = images[0].grid
    labels = np.zeros(grid.shape, np.uint8)
    for value, column in enumerate(columns, 1):
        mask = row.read_mask(grid, column) if grid.ndim == 2 else read_label(row, column, grid).array > 0
        labels[mask] = value
    return LabelMap(labels, grid)


def _encode_image(image: Image, extension: str) -> bytes:
    if extension != ".png":
        return encode_nifti(image)
    pixels = image.array.reshape(image.grid.shape[-2:])
    if pixels.dtype not in (np.uint8, np.uint16):
        raise InputError(f"2D cases are exported as PNG, which cannot hold {pixels.dtype} values")
    return encode_png(pixels)


def _get_metadata(row: ManifestRow) -> dict[str, str]:
    cells = {name: cell for name, cell in row.columns.items() if name != "mask_labels"}
    return {"case": row.case} | cells | {"patient": row.patient}
