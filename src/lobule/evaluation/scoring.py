"""Scoring a source of predictions, output by output."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lobule.core.parallel import map_ordered
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.datasets.manifest import ManifestRow
from lobule.evaluation.outputs import create_handlers
from lobule.evaluation.outputs.base import Curve, OutputHandler
from lobule.evaluation.scores import CaseScores, Samples, estimate_metric, group_cases
from lobule.evaluation.sources import PredictionSource
from lobule.metrics.overlap import compute_overlap
from lobule.metrics.statistics import Estimate
from lobule.processing.preprocess.volume import to_slice_stack
from lobule.tasks.cases import Case
from lobule.tasks.outputs import OutputSpec, Prediction

SUMMARY_FORMAT = 1


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. `groups["all"]["dice"].mean` is the headline metric of a segmentation.

    Attributes:
        subject: What was scored, and on which cases.
        cases: Each case's scores.
        groups: Estimates by group (`all`, `site=NAME` and so on) and by metric.
        samples: The observations behind the estimates of the group `all`, by metric.
        seconds: The mean CPU time to read and predict one case, summed over threads.
        curves: The ROC, calibration or FROC curves, by name.
    """

    subject: dict[str, Any]
    cases: list[CaseScores] = field(repr=False)
    groups: dict[str, dict[str, Estimate]]
    samples: Samples = field(repr=False)
    seconds: float
    curves: dict[str, Curve] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        lesion_case_count = sum(case.has_lesion for case in self.cases)
        return {
            "format": SUMMARY_FORMAT,
            "subject": self.subject,
            "cases_with_lesion": lesion_case_count,
            "normal_cases": len(self.cases) - lesion_case_count,
            "curves": list(self.curves),
            "groups": {
                group: {metric: estimate._asdict() for metric, estimate in estimates.items()}
                for group, estimates in self.groups.items()
            },
        }


def score_predictions(
    source: PredictionSource, subject: dict[str, Any], on_progress: ProgressCallback = ignore_progress
) -> Evaluation:
    """Score every row of `source`. `subject` describes it in the result.

    Raises:
        LobuleError: If any case cannot be scored, since a mean over the others would pass for the whole.
    """
    return score_sources([source], subject, on_progress)[0]


def score_sources(
    sources: Sequence[PredictionSource],
    subject: dict[str, Any],
    on_progress: ProgressCallback = ignore_progress,
) -> list[Evaluation]:
    """Like `score_predictions`, for sources with the same task, rows and inputs. Each case is opened once.

    Each result's `seconds` is the mean over `sources`.
    """
    first_source = sources[0]
    handlers = create_handlers(first_source.task)

    def score_row(row: ManifestRow) -> tuple[list[CaseScores], float]:
        case, scores, scoring_seconds = first_source.open_case(row), [], 0.0
        for source in sources:
            prediction = source.predict(case)
            scoring_start = time.thread_time()
            scores.append(_score_case(source, handlers, case, prediction))
            scoring_seconds += time.thread_time() - scoring_start
        return scores, scoring_seconds

    # Predictions use further threads, so their cost is the process's CPU time less that of scoring.
    scores_by_row = []
    excluded_seconds = time.process_time()
    for scores, scoring_seconds in map_ordered(score_row, first_source.rows, first_source.workers):
        scores_by_row.append(scores)
        excluded_seconds += scoring_seconds
        on_progress(
            len(scores_by_row) / len(first_source.rows), f"{len(scores_by_row)} of {len(first_source.rows)}"
        )
    seconds = (time.process_time() - excluded_seconds) / len(first_source.rows) / len(sources)

    def summarize_source(source: PredictionSource, cases: Sequence[CaseScores]) -> Evaluation:
        summaries = {
            name: _summarize_group(handlers, group, source.prompted)
            for name, group in group_cases(cases).items()
        }
        groups = {name: estimates for name, (_, estimates) in summaries.items()}
        curves = {curve.name: curve for handler in handlers for curve in handler.compute_curves(cases)}
        return Evaluation(subject, list(cases), groups, summaries["all"][0], seconds, curves)

    return list(map(summarize_source, sources, zip(*scores_by_row, strict=True)))


def _score_case(
    source: PredictionSource, handlers: Sequence[OutputHandler[Any]], case: Case, prediction: Prediction
) -> CaseScores:
    outputs = {}
    for handler in handlers:
        if handler.output.name in prediction and (scores := handler.score_case(case, prediction)) is not None:
            outputs[handler.output.name] = scores
    first = source.task.outputs[0]
    # A sparse reference gives no distances, and its Dice already covers only the labeled slices.
    if source.predict_unfiltered and outputs[first.name].has_lesion and outputs[first.name].distances:
        slice_dice = _compute_slice_dice(case, first, source.predict_unfiltered(case))
        outputs[first.name] = replace(outputs[first.name], slice_dice=slice_dice)
    return CaseScores(case.row, outputs)


def _compute_slice_dice(case: Case, output: OutputSpec, prediction: Prediction) -> float:
    """Return the mean Dice of the slices that intersect the reference."""
    masks = to_slice_stack(prediction.masks[output.name].array > 0, case.grid)
    references = to_slice_stack(case.read_mask(output.manifest_column), case.grid)
    values = [
        compute_overlap(mask, reference).dice
        for mask, reference in zip(masks, references, strict=True)
        if reference.any()
    ]
    return sum(values) / len(values)


def _summarize_group(
    handlers: Sequence[OutputHandler[Any]], cases: Sequence[CaseScores], prompted: bool
) -> tuple[Samples, dict[str, Estimate]]:
    samples: Samples = {}
    estimates = {}
    for handler in handlers:
        for name, observations in handler.collect_samples(cases, prompted).items():
            samples[handler.prefix + name] = observations
            if (estimate := estimate_metric(observations)) is not None:
                estimates[handler.prefix + name] = estimate
        for name, estimate in handler.estimate_pooled_metrics(cases).items():
            estimates[handler.prefix + name] = estimate
    return samples, estimates
