"""Scores of one case, and their aggregation into estimates, overall and by stratum."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lobule.datasets.manifest import KNOWN_COLUMNS, ManifestRow
from lobule.metrics.statistics import Estimate, bootstrap_by_patient

MAX_STRATA = 12  # A column with more distinct values does not define groups.
UNBOUNDED_METRIC_SUFFIXES = ("_mm", "_px", "_per_image", "_per_study")  # Other metrics are at most 1.


class Observation(NamedTuple):
    """One case's contribution to a metric: a sum, and the number of items that it is over."""

    row: ManifestRow
    total: float | None  # None if the metric is undefined for the case.
    item_count: int = 1


Samples = dict[str, list[Observation]]  # By metric name.


class OutputScores(Protocol):
    """The scores of one output for one case."""

    @property
    def has_lesion(self) -> bool:
        """Whether the reference is not empty."""

    def to_record(self) -> dict[str, object]:
        """Return the output's cells of cases.csv."""


@dataclass(frozen=True)
class CaseScores:
    """One case's `OutputScores`, by output name. An output without reference or prediction is absent."""

    row: ManifestRow
    outputs: Mapping[str, Any]

    @property
    def has_lesion(self) -> bool:
        """Whether the reference of the first scored output is not empty."""
        return bool(self.outputs) and next(iter(self.outputs.values())).has_lesion

    def to_record(self) -> dict[str, object]:
        """Return the case's row of cases.csv: its scores, then the manifest's other columns."""
        record: dict[str, object] = {
            "case": self.row.case,
            "patient": self.row.patient,
            "site": self.row.site,
        }
        for scores in self.outputs.values():
            record |= scores.to_record()
        return record | {name: cell for name, cell in self.row.columns.items() if name.lower() not in record}


def group_cases(cases: Sequence[CaseScores]) -> dict[str, list[CaseScores]]:
    """Group cases as `all`, `site=NAME`, and likewise by each other column with few distinct values."""
    groups = {"all": list(cases)}
    for column in cases[0].row.columns:
        values = sorted({case.row.columns.get(column, "") for case in cases} - {""})
        is_stratum = (column not in KNOWN_COLUMNS or column == "split") and 1 < len(values) <= MAX_STRATA
        if column == "site" or is_stratum:
            for value in values:
                groups[f"{column}={value}"] = [
                    case for case in cases if case.row.columns.get(column) == value
                ]
    return groups


def clip_interval(metric: str, estimate: Estimate) -> Estimate:
    """Limit the interval of `estimate` to the values that `metric` can take."""
    if estimate.low is None or estimate.high is None:
        return estimate
    maximum = math.inf if metric.endswith(UNBOUNDED_METRIC_SUFFIXES) else 1
    return estimate._replace(low=max(0, estimate.low), high=min(maximum, estimate.high))


def estimate_metric(observations: Sequence[Observation]) -> Estimate | None:
    """Estimate one metric's mean, or return None if no case defines it."""
    defined = [(float(total), row.patient, count) for row, total, count in observations if total is not None]
    if not defined:
        return None
    totals, patients, counts = zip(*defined, strict=True)
    return bootstrap_by_patient(totals, patients, counts)
