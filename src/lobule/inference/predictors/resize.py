"""The predictor for 2D networks with a fixed, square input: the views `scan_area` and `box`."""

from typing import Any

import numpy as np
import onnxruntime

from lobule.core.box import Box
from lobule.core.grid import Array
from lobule.core.image import Image
from lobule.inference.predictors.base import Predictor, StageInput
from lobule.inference.session import open_session
from lobule.models.card import Preprocessing, Stage
from lobule.models.store import ModelDirectory
from lobule.processing.components import crop_with_padding
from lobule.processing.preprocess.resize import create_network_input, resize_image


class ResizePredictor(Predictor[Preprocessing]):
    """Resizes an 8-bit image, or a window around a box, to the network's input size."""

    def __init__(self, directory: ModelDirectory, stage: Stage, threads: int, device: str) -> None:
        super().__init__(directory, stage, threads, device)
        self._sizes = {self.preprocessing.size}

    def share_sessions(self, earlier: Predictor[Any]) -> None:
        if isinstance(earlier, ResizePredictor) and earlier.stage.graphs == self.stage.graphs:
            earlier._sizes |= self._sizes
            self._sizes, self._sessions, self._lock = earlier._sizes, earlier._sessions, earlier._lock

    def open_graph(self, graph: bytes) -> onnxruntime.InferenceSession:
        # One thread for each image or cine frame is faster than several threads within such a small input.
        return open_session(graph, self._sizes, 1, self.device)

    def predict_logits(self, stage_input: StageInput) -> Image:
        image = stage_input.channels[self.stage.inputs[0]]
        box = stage_input.box or Box.from_shape(image.grid.shape[1:])
        logits = np.full(image.grid.shape, -np.inf, np.float32)
        for index, pixels in enumerate(image.array):
            logits[index][box.slices] = self.compute_box_logits(pixels, box)
        return Image(logits, image.grid)

    def compute_box_logits(self, pixels: Array, box: Box) -> Array:
        """Return the logits within `box`, from a window that is enlarged by the stage's `context`."""
        context = self.preprocessing.context
        window = box.scale(context or 1)
        logits = self.run_graphs(create_network_input(pixels, window, self.preprocessing.size, context))[0]
        window_logits = resize_image(logits[0, 0], (window.height, window.width))
        return crop_with_padding(window_logits, box.relative_to(window))
