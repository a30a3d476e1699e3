"""The task `tumour-presence`: classifying each slice, or ultrasound image, by whether it shows a tumor."""

from collections.abc import Mapping, Sequence

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.core.ultrasound import UltrasoundStudy
from lobule.datasets.manifest import CHANNELS, ManifestRow
from lobule.datasets.samples import (
    is_crop,
    is_mri_row,
    is_tumor_present,
    read_channels,
    read_labeled_scan_area,
    read_target,
)
from lobule.inference.session import sigmoid
from lobule.models.card import CLASSIFIER_STAGE
from lobule.processing.preprocess.resize import crop_scan_area
from lobule.processing.preprocess.slices import as_volume, get_reference_channel
from lobule.processing.preprocess.volume import compute_slice_grid, to_slice_stack
from lobule.tasks.base import Task
from lobule.tasks.breast_density import find_breast_roi, find_breasts
from lobule.tasks.cases import Case, load_study_channels
from lobule.tasks.inputs import select_frame_index
from lobule.tasks.model import Model
from lobule.tasks.outputs import Modality, OutputSpec, Prediction, PredictOptions, Study
from lobule.tasks.registry import register_task
from lobule.tasks.ultrasound_lesion import prepare_frame

OUTPUT = OutputSpec("tumor", "slice_class", "mask")
ULTRASOUND_INPUTS = ["image"]


class ChannelCase(Case):
    """A row as the channels that a classifier takes, on the grid of the reference channel."""

    def __init__(self, row: ManifestRow, input_names: Sequence[str]) -> None:
        self.row = row
        self.is_ultrasound = list(input_names) == ULTRASOUND_INPUTS
        if self.is_ultrasound:
            self.channels = {"image": as_volume(read_labeled_scan_area(row)[0])}
        else:
            self.channels = read_channels(row, input_names)
        self._reference_channel = self.channels[get_reference_channel(input_names)]
        self.grid = self._reference_channel.grid

    def load_image(self) -> Array:
        return self._reference_channel.array

    def read_slice_labels(self, column: str) -> Array:
        row = self.row
        is_single_slice = self.is_ultrasound or is_crop(row)
        if is_single_slice and (row.normal or is_tumor_present(row)):
            return np.array([not row.normal])
        if not row.is_labeled and row.box is None:
            alternative = ", or a 'label' of 0 or 1" if is_single_slice else ""
            raise InputError(f"needs a '{column}'{alternative}", f"case {row.case}")
        if self.is_ultrasound:
            return np.array([read_labeled_scan_area(row)[1].any()])
        return np.asarray(
            to_slice_stack(read_target(row, column, self.grid).array, self.grid).any(axis=(1, 2))
        )


class TumorPresenceTask(Task):
    """One probability for each slice. The modality follows from the model's input channels."""

    name = "tumour-presence"
    modality = "mri"
    outputs = (OUTPUT,)

    def get_modality(self, input_names: Sequence[str]) -> Modality:
        return "ultrasound" if list(input_names) == ULTRASOUND_INPUTS else "mri"

    def get_filtered_task(self, model: Model) -> str:
        return "ultrasound-lesion" if model.modality == "ultrasound" else "dce-lesion"

    def list_required_stages(self, model: Model) -> Sequence[str]:
        return [CLASSIFIER_STAGE]

    def open_case(self, row: ManifestRow, input_names: Sequence[str] = ()) -> Case:
        if not input_names:
            # Another tool's predictions do not say which channels it took.
            mri_names = [name for name in CHANNELS[1:] if name in row.paths] or ["early"]
            input_names = [get_reference_channel(mri_names)] if is_mri_row(row) else ULTRASOUND_INPUTS
        return ChannelCase(row, input_names)

    def predict(self, model: Model, study: Study, options: PredictOptions) -> Prediction:
        if isinstance(study, UltrasoundStudy):
            frame, gray = prepare_frame(study, select_frame_index(study, options.frame_index))
            scan_area = max(frame.areas, key=lambda area: area.area)
            return _classify_slices(model, {"image": as_volume(crop_scan_area(gray, scan_area))}, None)
        breast = None
        if model.needs_breast:
            breast = find_breasts(
                model.load_auxiliary("mri-breast"), study.get_anatomical_volume()[1].load()
            ).coarse
        return _classify_slices(model, load_study_channels(study, model.inputs, options), breast)

    def predict_case(self, model: Model, case: Case, options: PredictOptions) -> Prediction:
        assert isinstance(case, ChannelCase)
        breast = find_breast_roi(case.row, model) if model.needs_breast and not case.is_ultrasound else None
        return _classify_slices(model, case.channels, breast)


def _classify_slices(model: Model, channels: Mapping[str, Image], breast: LabelMap | None) -> Prediction:
    logits = model.predict_logits(channels, breast)[CLASSIFIER_STAGE]
    grid = compute_slice_grid(channels[get_reference_channel(model.inputs)].grid)
    # The model may have run only on the slices that contain breast. The other slices have probability 0.
    first_index = round(grid.to_index(logits.grid.to_patient(np.zeros(3)))[2])
    probabilities = np.zeros(grid.shape[0])
    probabilities[first_index : first_index + len(logits.array)] = sigmoid(logits.array.ravel())
    return Prediction(probabilities={OUTPUT.name: probabilities}, slice_grid=grid)


register_task(TumorPresenceTask())
