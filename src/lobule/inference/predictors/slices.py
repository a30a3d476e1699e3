"""The predictor for the published methods' 2D networks: the view `plane`."""

from functools import partial

import numpy as np
import onnxruntime

from lobule.core.image import Image, LabelMap
from lobule.core.parallel import map_ordered
from lobule.inference.predictors.base import Predictor, StageInput
from lobule.inference.session import open_session
from lobule.models.card import BREAST_STAGE, CLASSIFIER_STAGE, Slicing
from lobule.processing.preprocess.slices import (
    SliceStack,
    compute_slice_logits,
    get_reference_channel,
    merge_window_logits,
    prepare_slice_stacks,
)
from lobule.processing.resampling import resample_image


class SlicePredictor(Predictor[Slicing]):
    """Runs a network slice by slice. Earlier breast and classifier stages restrict where it runs."""

    @property
    def needs_box(self) -> bool:
        return self.preprocessing.window == "box"

    @property
    def uses_breast(self) -> bool:
        return self.preprocessing.uses_breast

    @property
    def is_classifier(self) -> bool:
        """Whether the network returns one logit for each slice."""
        return self.stage.name == CLASSIFIER_STAGE

    def open_graph(self, graph: bytes) -> onnxruntime.InferenceSession:
        size = self.preprocessing.size
        return open_session(graph, [size] if size else (), 1, self.device)

    def predict_logits(self, stage_input: StageInput) -> Image:
        """Return logits on the reference channel's grid or, for a classifier, one voxel for each slice."""
        presence = stage_input.upstream_logits.get(CLASSIFIER_STAGE)
        windows = [self._run_stack(stack, presence) for stack in self.prepare_stacks(stage_input)]
        if self.is_classifier:
            return windows[0]
        reference_channel = stage_input.channels[get_reference_channel(self.stage.inputs)]
        return merge_window_logits(windows, reference_channel.grid)

    def prepare_stacks(self, stage_input: StageInput) -> list[SliceStack]:
        """Return the network's inputs: one stack of slices for each window."""
        breast = stage_input.breast
        breast_logits = stage_input.upstream_logits.get(BREAST_STAGE)
        if breast_logits is not None and self.stage.name != BREAST_STAGE:
            breast = LabelMap(breast_logits.array > 0, breast_logits.grid)
        channels = {name: stage_input.channels[name] for name in self.stage.inputs}
        return prepare_slice_stacks(self.preprocessing, channels, breast, stage_input.box, self.is_classifier)

    def _run_stack(self, stack: SliceStack, presence: Image | None) -> Image:
        selected_slices = None
        if presence is not None:
            positive = resample_image(LabelMap(presence.array > 0, presence.grid), stack.grid)
            selected_slices = np.asarray(positive.array.any(axis=(1, 2)))
        return compute_slice_logits(
            stack,
            lambda *inputs: self.run_graphs(*inputs)[0],
            self.is_classifier,
            selected_slices,
            partial(map_ordered, workers=min(self.threads, stack.grid.shape[0])),
        )
