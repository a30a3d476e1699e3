"""The base class of predictors."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import onnxruntime

from lobule.core.box import Box
from lobule.core.errors import ModelError, wrap_read_errors
from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.inference.session import name_inputs, open_session
from lobule.models.card import Stage, StrictModel
from lobule.models.store import ModelDirectory

Config = TypeVar("Config", bound=StrictModel)


@dataclass(frozen=True, eq=False)
class StageInput:
    """Everything that a stage may use.

    Attributes:
        channels: Images by channel name. A 2D image is a volume of one slice.
        breast: A breast mask from another model, to restrict the region of interest.
        box: A box prompt, in pixels of the channels.
        upstream_logits: The logits of the model's earlier stages, by stage name.
    """

    channels: Mapping[str, Image]
    breast: LabelMap | None = None
    box: Box | None = None
    upstream_logits: Mapping[str, Image] = field(default_factory=dict)


class Predictor(ABC, Generic[Config]):
    """Runs one stage of a model: preprocessing, graphs, and the mapping back to the input grid.

    Graphs load on first use. Methods may be called from several threads.
    """

    def __init__(self, directory: ModelDirectory, stage: Stage, threads: int, device: str) -> None:
        self.stage = stage
        self.preprocessing = cast(Config, stage.preprocessing)
        self.threads = threads
        self.device = device
        self._directory = directory
        self._sessions: list[onnxruntime.InferenceSession] = []
        self._lock = threading.Lock()

    @property
    def needs_box(self) -> bool:
        """Whether the stage cannot run without a box prompt."""
        return False

    @property
    def uses_breast(self) -> bool:
        """Whether `predict_logits` uses `StageInput.breast`."""
        return False

    @abstractmethod
    def predict_logits(self, stage_input: StageInput) -> Image:
        """Return the stage's logits on the grid of its reference channel."""

    def share_sessions(self, earlier: "Predictor[Any]") -> None:
        """Use the sessions of an earlier stage if they suit this one. Neither may have loaded them yet."""

    def open_graph(self, graph: bytes) -> onnxruntime.InferenceSession:
        """Create the session for one graph. Subclasses override this to select session options."""
        return open_session(graph, (), self.threads, self.device)

    def load_sessions(self) -> list[onnxruntime.InferenceSession]:
        """Return one session for each graph of the stage.

        Raises:
            ModelError: If a graph is missing, fails its checksum or is not valid ONNX.
        """
        with self._lock, wrap_read_errors(self._directory.path, "an ONNX model", ModelError):
            if not self._sessions:
                self._sessions += [
                    self.open_graph(self._directory.read_file(name)) for name in self.stage.graphs
                ]
        return self._sessions

    def run_graphs(self, *inputs: Array) -> list[Array]:
        """Run the graphs on preprocessed `inputs`, and return each output averaged over the graphs."""
        results = [session.run(None, name_inputs(inputs)) for session in self.load_sessions()]
        return [sum(outputs[1:], outputs[0]) / len(outputs) for outputs in zip(*results, strict=True)]
