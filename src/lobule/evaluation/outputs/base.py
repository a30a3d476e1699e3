"""The base class of output handlers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from lobule.core.grid import Array
from lobule.datasets.manifest import ManifestRow
from lobule.evaluation.scores import CaseScores, OutputScores, Samples
from lobule.metrics.statistics import Estimate
from lobule.tasks.base import Task
from lobule.tasks.cases import Case
from lobule.tasks.outputs import OutputSpec, Prediction

Scores = TypeVar("Scores", bound=OutputScores)


@dataclass(frozen=True, eq=False)
class Curve:
    """A curve over all scored cases.

    Attributes:
        name: The stem of its files, such as `roc`.
        caption: One sentence for its plot.
        columns: Equally long arrays by name. The first two are plotted as x and y.
        has_diagonal: Whether both axes run from 0 to 1, with the diagonal as a reference line.
    """

    name: str
    caption: str
    columns: Mapping[str, Array]
    has_diagonal: bool = True


class OutputHandler(ABC, Generic[Scores]):
    """Writes, reads and scores one output of a task.

    Attributes:
        prefix: The start of its metrics' names: empty for the task's first output, else as in `fgt_`.
    """

    def __init__(self, task: Task, output: OutputSpec) -> None:
        self.task = task
        self.output = output
        self.prefix = "" if output == task.outputs[0] else f"{output.name}_"

    @abstractmethod
    def get_extension(self, row: ManifestRow) -> str:
        """Return the extension of the file that `encode_prediction` produces for `row`."""

    @abstractmethod
    def list_readable_extensions(self) -> Collection[str]:
        """List the extensions of the files that `read_prediction` accepts."""

    @abstractmethod
    def encode_prediction(self, prediction: Prediction, row: ManifestRow) -> bytes:
        """Return the content of this output's file."""

    @abstractmethod
    def read_prediction(self, path: Path, case: Case) -> Prediction:
        """Read this output from any tool's file."""

    @abstractmethod
    def has_reference(self, row: ManifestRow) -> bool:
        """Whether `row` has a reference for this output."""

    def select_rows(self, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        """Return the rows on which this output can be scored.

        Raises:
            InputError: If a row lacks a required reference.
        """
        return list(rows)

    @abstractmethod
    def score_case(self, case: Case, prediction: Prediction) -> Scores | None:
        """Score this output of `prediction`, or return None if the case has no reference for it."""

    @abstractmethod
    def collect_samples(self, cases: Sequence[CaseScores], prompted: bool) -> Samples:
        """Return the observations of each metric that is a mean over cases, by unprefixed name."""

    def estimate_pooled_metrics(self, cases: Sequence[CaseScores]) -> dict[str, Estimate]:
        """Estimate the metrics that are not means over cases, by unprefixed name."""
        return {}

    def compute_curves(self, cases: Sequence[CaseScores]) -> list[Curve]:
        """Compute the curves over all `cases`."""
        return []

    @abstractmethod
    def list_tested_metrics(self) -> Sequence[str]:
        """List the unprefixed names of the metrics on which `compare` tests differences."""

    def select_scores(self, cases: Sequence[CaseScores]) -> list[tuple[ManifestRow, Scores]]:
        """Return this output's scores, for the cases that have them."""
        name = self.output.name
        return [(case.row, case.outputs[name]) for case in cases if name in case.outputs]
