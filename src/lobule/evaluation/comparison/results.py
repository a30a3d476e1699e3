"""The tables of a comparison: scores with intervals, and paired tests against the first arm."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from lobule.evaluation.comparison.experiment import Arm
from lobule.evaluation.outputs import create_handlers
from lobule.evaluation.outputs.masks import VolumePair
from lobule.evaluation.scores import Observation, clip_interval, estimate_metric
from lobule.evaluation.scoring import Evaluation
from lobule.evaluation.sources import PredictionSource
from lobule.metrics.statistics import Estimate, add_seed_variance, adjust_holm, compute_paired_p_value
from lobule.models.store import ModelDirectory

COST_COLUMNS = ("megabytes", "steps", "training_minutes", "ms_per_case")


@dataclass(frozen=True)
class ArmRun:
    """One evaluation of an arm, with its model if it has one, and its seed if it was trained."""

    evaluation: Evaluation
    model: ModelDirectory | None = None
    seed: int | None = None


@dataclass(frozen=True)
class ArmResult:
    """An arm with one run for each seed. `source` predicts as the first run does."""

    arm: Arm
    source: PredictionSource
    runs: list[ArmRun]

    @property
    def evaluation(self) -> Evaluation:
        """The first run's evaluation."""
        return self.runs[0].evaluation

    @property
    def model(self) -> ModelDirectory | None:
        """The first run's model."""
        return self.runs[0].model

    @cached_property
    def scores(self) -> dict[str, Estimate]:
        """Each metric's estimate. With several seeds, the mean is over them and the interval covers them."""
        estimates_by_run = [run.evaluation.groups["all"] for run in self.runs]
        if len(self.runs) == 1:
            return estimates_by_run[0]
        scores = {}
        for metric in estimates_by_run[0]:
            if all(metric in estimates for estimates in estimates_by_run):
                seed_estimates = [estimates[metric] for estimates in estimates_by_run]
                averaged = estimate_metric(self.average_observations(metric)) or _average_estimates(
                    seed_estimates
                )
                pooled, _ = add_seed_variance(averaged, [estimate.mean for estimate in seed_estimates])
                scores[metric] = clip_interval(metric, pooled)
        return scores

    def average_observations(self, metric: str) -> list[Observation]:
        """Return each case's observation of `metric`, averaged over the runs."""
        return _average_by_case([run.evaluation.samples.get(metric, []) for run in self.runs])

    def list_case_values(self, metric: str) -> list[float]:
        """List each case's value of `metric`, averaged over the runs."""
        return [(total or 0) / count for _, total, count in self.average_observations(metric)]

    def list_volumes(self) -> dict[str, list[VolumePair]]:
        """List each case's predicted and reference ml in the first run, by the prefix of each 3D mask."""
        volumes = {}
        for handler in create_handlers(self.source.task):
            scored = handler.select_scores(self.evaluation.cases) if handler.output.kind == "mask" else []
            if pairs := [scores.volumes_ml for _, scores in scored if scores.volumes_ml]:
                volumes[handler.prefix] = pairs
        return volumes

    def compute_costs(self) -> dict[str, float | None]:
        """Return the values of `COST_COLUMNS`, averaged over the runs. They are None without a model."""
        if self.model is None:
            return dict.fromkeys(COST_COLUMNS)
        graphs = {graph for stage in self.model.card.stages for graph in stage.graphs}
        trainings = [run.model.card.training for run in self.runs if run.model]
        costs = (
            round(sum((self.model.path / graph).stat().st_size for graph in graphs) / 1e6, 2),
            round(fmean(training.steps for training in trainings)),
            round(fmean(training.minutes for training in trainings), 2),
            round(1000 * fmean(run.evaluation.seconds for run in self.runs), 1),
        )
        return dict(zip(COST_COLUMNS, costs, strict=True))


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        description: The study's description.
        task: The name of the arms' task.
        arms: Each arm's result. The others are tested against the first.
        settings: The content of comparison.json.
    """

    description: str
    task: str
    arms: list[ArmResult]
    settings: dict[str, Any]

    @property
    def tested_metrics(self) -> list[str]:
        """The metrics on which differences are tested."""
        first = self.arms[0]
        handlers = create_handlers(first.source.task)
        names = [handler.prefix + name for handler in handlers for name in handler.list_tested_metrics()]
        return [name for name in names if name in first.scores]

    @cached_property
    def scores(self) -> list[dict[str, Any]]:
        """The rows of scores.csv."""
        rows = []
        for result in self.arms:
            for metric, estimate in result.scores.items():
                row = {"arm": result.arm.name, "metric": metric, **estimate._asdict()}
                if len(values := result.list_case_values(metric)) > 1:
                    row |= {"sd": float(np.std(values, ddof=1)), "min": min(values), "max": max(values)}
                if len(result.runs) > 1:
                    seed_means = [run.evaluation.groups["all"][metric].mean for run in result.runs]
                    row |= {"seeds": len(seed_means), "seed_sd": float(np.std(seed_means, ddof=1))}
                rows.append(row)
            for prefix, pairs in result.list_volumes().items():
                if len(pairs) > 2 and np.std(pairs, axis=0).all():
                    correlation = float(np.corrcoef(np.transpose(pairs))[0, 1])
                    metric = f"{prefix}volume_r"
                    rows.append(
                        {"arm": result.arm.name, "metric": metric, "mean": correlation, "cases": len(pairs)}
                    )
        return rows

    @cached_property
    def tests(self) -> list[dict[str, Any]]:
        """The rows of tests.csv. Holm's correction is over all of them."""
        first, *others = self.arms
        rows: list[dict[str, Any]] = [
            {"arm": result.arm.name, "against": first.arm.name, "metric": metric, **test}
            for metric in self.tested_metrics
            for result in others
            if (test := _test_difference(result, first, metric))
        ]
        adjusted = adjust_holm([row["p"] for row in rows])
        return [row | {"p_holm": p_value} for row, p_value in zip(rows, adjusted, strict=True)]


def _test_difference(result: ArmResult, control: ArmResult, metric: str) -> dict[str, float | None]:
    """Pair the arms' cases and seeds. An arm with one run is paired with each seed of the other."""
    differences_by_seed = []
    for index in range(max(len(result.runs), len(control.runs))):
        observations, controls = (
            arm.runs[index % len(arm.runs)].evaluation.samples.get(metric, []) for arm in (result, control)
        )
        control_totals = {row.case: total for row, total, _ in controls if total is not None}
        differences_by_seed.append(
            [
                Observation(row, total - control_totals[row.case], count)
                for row, total, count in observations
                if total is not None and row.case in control_totals
            ]
        )
    differences = _average_by_case(differences_by_seed)
    estimate = estimate_metric(differences)
    if estimate is None:
        return {}
    if len(differences_by_seed) == 1:
        totals = [total or 0 for _, total, _ in differences]
        p_value = compute_paired_p_value(totals, [row.patient for row, _, _ in differences])
    else:
        seed_means = [
            sum(total or 0 for _, total, _ in seed) / sum(count for _, _, count in seed)
            for seed in differences_by_seed
        ]
        estimate, p_value = add_seed_variance(estimate, seed_means)
    return {"difference": estimate.mean, "low": estimate.low, "high": estimate.high, "p": p_value}


def _average_by_case(runs: Sequence[Sequence[Observation]]) -> list[Observation]:
    """Average the totals of the cases that every run defines."""
    totals = [{row.case: total for row, total, _ in run if total is not None} for run in runs]
    return [
        Observation(row, fmean(run[row.case] for run in totals), count)
        for row, _, count in runs[0]
        if all(row.case in run for run in totals)
    ]


def _average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Average the estimates of a metric such as AUC, which has no value for a single case."""
    lows = [estimate.low for estimate in estimates if estimate.low is not None]
    highs = [estimate.high for estimate in estimates if estimate.high is not None]
    return estimates[0]._replace(
        mean=fmean(estimate.mean for estimate in estimates),
        low=fmean(lows) if lows else None,
        high=fmean(highs) if highs else None,
    )
