"""The task `ultrasound-malignancy`: a calibrated research score for each lesion of an ultrasound frame."""

import numpy as np

from lobule.core.grid import Array
from lobule.core.ultrasound import UltrasoundStudy
from lobule.inference.predictors.resize import ResizePredictor
from lobule.inference.session import sigmoid
from lobule.models.card import CLASSIFIER_STAGE, Preprocessing
from lobule.processing.components import Patch, split_labels
from lobule.processing.preprocess.resize import create_network_input, crop_scan_area
from lobule.processing.prompts import simulate_box_prompt
from lobule.tasks.base import Task
from lobule.tasks.inputs import select_frame_index
from lobule.tasks.model import Model
from lobule.tasks.outputs import OutputSpec, Prediction, PredictOptions, Study
from lobule.tasks.registry import register_task
from lobule.tasks.ultrasound_lesion import UltrasoundLesionTask, assign_scan_area, prepare_frame

MALIGNANCY = OutputSpec("malignancy", "lesion_class", "diagnosis", class_names=("benign", "malignant"))


class UltrasoundMalignancyTask(Task):
    """The stage `classify` scores a box view of each lesion. The mask determines only the box."""

    name = "ultrasound-malignancy"
    modality = "ultrasound"
    outputs = (MALIGNANCY,)
    stage_names = (CLASSIFIER_STAGE,)

    def predict(self, model: Model, study: Study, options: PredictOptions) -> Prediction:
        assert isinstance(study, UltrasoundStudy)
        index = select_frame_index(study, options.frame_index)
        lesions = options.lesions
        if lesions is None:
            lesions = model.load_auxiliary(UltrasoundLesionTask.name).predict(study, frame_index=index).mask
        frame, gray = prepare_frame(study, index)
        scores = np.zeros(int(lesions.array.max()), np.float32)
        for lesion_id, patch in split_labels(lesions.array).items():
            area = assign_scan_area(frame.areas, patch)
            scores[lesion_id - 1] = score_malignancy(model, gray, patch, area)
        return Prediction({"lesion": lesions}, {MALIGNANCY.name: scores})


def score_malignancy(model: Model, gray: Array, patch: Patch, area: Patch) -> float:
    """Return a lesion's malignancy score, from 0 to 1.

    Args:
        model: A model for `ultrasound-malignancy`.
        gray: The 8-bit frame.
        patch: The lesion's mask, in frame coordinates.
        area: The scan area that contains `patch`.
    """
    classifier = model.get_predictor(CLASSIFIER_STAGE, ResizePredictor)
    view = create_lesion_view(gray, patch, area, classifier.preprocessing)
    (logit,) = classifier.run_graphs(view)
    return float(sigmoid(logit.item()))


def create_lesion_view(gray: Array, patch: Patch, area: Patch, preprocessing: Preprocessing) -> Array:
    """Return the network input of a loose box around `patch`, with shape (1, 2, size, size)."""
    box = simulate_box_prompt(patch, area.box).relative_to(area.box)
    window = box.scale(preprocessing.context or 1)
    return create_network_input(crop_scan_area(gray, area), window, preprocessing.size, preprocessing.context)


register_task(UltrasoundMalignancyTask())
