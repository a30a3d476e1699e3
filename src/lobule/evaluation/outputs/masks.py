"""Outputs that are masks."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.image import LabelMap
from lobule.datasets.manifest import ManifestRow, require_labels
from lobule.datasets.samples import has_weak_label, is_crop
from lobule.datasets.sparse_masks import SparseMask
from lobule.evaluation.outputs.base import Curve, OutputHandler
from lobule.evaluation.references import read_sparse_reference
from lobule.evaluation.scores import CaseScores, Observation, OutputScores, Samples
from lobule.io.masks.reader import read_mask
from lobule.io.raster import encode_png
from lobule.io.sources import SUFFIXES, Source
from lobule.io.volumes import encode_nifti
from lobule.metrics.detection import (
    Detections,
    RankedDetections,
    compute_froc_curve,
    is_found_in_boxes,
    label_findings,
    match_lesions,
    match_solid_lesions,
    match_sparse_tumor,
)
from lobule.metrics.overlap import Overlap, compute_overlap
from lobule.metrics.surface import Distances, compute_boundary_distances
from lobule.tasks.base import Task
from lobule.tasks.cases import Case
from lobule.tasks.outputs import OutputSpec, Prediction

Scores = TypeVar("Scores", bound=OutputScores)
VolumePair = tuple[float, float]  # Predicted and reference ml.


@dataclass(frozen=True)
class MaskScores:
    """One case's scores for a task's first mask."""

    unit: str
    overlap: Overlap
    detections: Detections
    is_predicted: bool  # Whether the prediction is not empty.
    distances: Distances | None = None  # None against a sparse reference.
    volumes_ml: VolumePair | None = None
    ranked_detections: RankedDetections | None = None  # For the lesions of a volume.
    off_slice_count: int | None = None  # False findings that cross no labeled slice of a sparse reference.
    box_counts: tuple[int, int, int] | None = None  # Against a box: pixels in both, predicted, in the box.
    slice_dice: float | None = None  # On slices with a lesion, with the model's classifier stage disabled.

    @property
    def has_lesion(self) -> bool:
        return self.detections.lesions > 0

    @property
    def has_reference_mask(self) -> bool:
        """Whether overlap and distances are defined: the reference is neither empty nor only a box."""
        return self.has_lesion and self.box_counts is None

    def to_record(self) -> dict[str, object]:
        distances = self.distances._asdict() if self.distances else dict.fromkeys(Distances._fields)
        metrics = {**self.overlap._asdict(), **distances}
        record: dict[str, object] = {
            **self.detections._asdict(),
            **(metrics if self.has_reference_mask else dict.fromkeys(metrics)),
            "unit": self.unit,
        }
        if self.slice_dice is not None:
            record["slice_dice"] = self.slice_dice
        if self.off_slice_count is not None:
            record["false_findings_off_slices"] = self.off_slice_count
        if self.box_counts is not None:
            record |= dict(zip(("pixels_in_box", "pixels", "box_pixels"), self.box_counts, strict=True))
        return record | _format_volume_cells("", self.volumes_ml)


@dataclass(frozen=True)
class SecondaryMaskScores:
    """One case's scores for any later output that is a mask, such as FGT."""

    prefix: str
    metrics: dict[str, float]
    has_lesion: bool
    volumes_ml: VolumePair | None

    def to_record(self) -> dict[str, object]:
        record: dict[str, object] = {self.prefix + name: value for name, value in self.metrics.items()}
        return record | _format_volume_cells(self.prefix, self.volumes_ml)


class MaskHandler(OutputHandler[Scores]):
    """The files and references that all masks share."""

    def get_extension(self, row: ManifestRow) -> str:
        if self.task.modality == "mri":
            return ".png" if is_crop(row) else ".nii.gz"
        is_volume_format = SUFFIXES.get(Source(row.paths.get("image", Path())).suffix) in ("nifti", "itk")
        return ".nii.gz" if is_volume_format else ".png"

    def list_readable_extensions(self) -> Collection[str]:
        return SUFFIXES

    def encode_prediction(self, prediction: Prediction, row: ManifestRow) -> bytes:
        mask = prediction.masks[self.output.name]
        if self.get_extension(row) == ".png":
            return encode_png((mask.array > 0).astype(np.uint8) * 255)
        values = mask.array > 0 if self.output.is_instance_mask else mask.array
        return encode_nifti(LabelMap(values.astype(np.uint8), mask.grid))

    def read_prediction(self, path: Path, case: Case) -> Prediction:
        return Prediction({self.output.name: LabelMap(read_mask(path, case.grid), case.grid)})

    def has_reference(self, row: ManifestRow) -> bool:
        column = self.output.manifest_column
        return row.is_labeled or has_weak_label(row) if column == "mask" else column in row.paths

    def select_rows(self, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        missing = [row for row in rows if not self.has_reference(row)]
        if missing and self.output.is_required:
            if self.output.manifest_column == "mask":
                require_labels([row for row in rows if not has_weak_label(row)])
            raise InputError(
                f"{len(missing)} of {len(rows)} cases lack '{self.output.manifest_column}', "
                f"the first being '{missing[0].case}'"
            )
        return [row for row in rows if self.has_reference(row)]


class PrimaryMaskHandler(MaskHandler[MaskScores]):
    """Scores a task's first output by overlap, boundary distance and detection."""

    def score_case(self, case: Case, prediction: Prediction) -> MaskScores | None:
        if not self.has_reference(case.row):
            return None
        values = prediction.masks[self.output.name].array
        if (sparse := read_sparse_reference(case, self.output.manifest_column)) is not None:
            return _score_sparse(sparse, *label_findings(values, prediction.confidences), case.grid)
        mask = values > 0
        reference = case.read_mask(self.output.manifest_column)
        ranked = None
        if case.grid.ndim == 3 and self.output.is_instance_mask:
            ranked = match_solid_lesions(*label_findings(values, prediction.confidences), reference)
        box_counts = None
        if has_weak_label(case.row):
            box_counts = (int((mask & reference).sum()), int(mask.sum()), int(reference.sum()))
        return MaskScores(
            unit=case.grid.unit,
            overlap=compute_overlap(mask, reference),
            detections=match_lesions(mask, reference) if ranked is None else ranked.count_detections(),
            is_predicted=bool(mask.any()),
            distances=compute_boundary_distances(mask, reference, case.grid.spacing),
            volumes_ml=_measure_volumes(mask, reference, case.grid),
            ranked_detections=ranked,
            box_counts=box_counts,
        )

    def list_tested_metrics(self) -> Sequence[str]:
        return ["dice", "slice_dice", "tumours_found"]

    def collect_samples(self, cases: Sequence[CaseScores], prompted: bool) -> Samples:
        scored = self.select_scores(cases)
        positive = [(row, scores) for row, scores in scored if scores.has_reference_mask]
        samples = {
            name: [Observation(row, getattr(scores.overlap, name)) for row, scores in positive]
            for name in Overlap._fields
        }
        # Millimeters and pixels are never averaged together.
        for unit in ("mm", "px"):
            for name in Distances._fields:
                samples[f"{name}_{unit}"] = [
                    Observation(row, getattr(scores.distances, name))
                    for row, scores in positive
                    if scores.distances and scores.unit == unit
                ]
        samples["lesion_recall"] = [
            Observation(row, scores.detections.found, scores.detections.lesions) for row, scores in positive
        ]
        samples["empty_predictions"] = [Observation(row, not scores.is_predicted) for row, scores in positive]
        samples["slice_dice"] = [Observation(row, scores.slice_dice) for row, scores in positive]
        samples["tumours_found"] = _collect_box_detections(scored)
        if prompted:
            return samples  # A normal image gets no prompt, so it cannot have a false finding.
        samples["false_alarms"] = [
            Observation(row, scores.is_predicted) for row, scores in scored if not scores.has_lesion
        ]
        samples["false_findings_per_image"] = [
            Observation(row, scores.detections.false_findings)
            for row, scores in scored
            if not scores.box_counts
        ]
        samples["false_findings_per_study"] = [
            Observation(row, scores.detections.false_findings)
            for row, scores in scored
            if scores.ranked_detections
        ]
        return samples

    def compute_curves(self, cases: Sequence[CaseScores]) -> list[Curve]:
        ranked = [
            scores.ranked_detections for _, scores in self.select_scores(cases) if scores.ranked_detections
        ]
        if not any(detections.lesion_count for detections in ranked):
            return []
        thresholds, false_rates, recalls = compute_froc_curve(ranked)
        columns = {"false_findings_per_study": false_rates, "lesion_recall": recalls, "threshold": thresholds}
        return [Curve("froc", "FROC curve, by the findings' confidence.", columns, has_diagonal=False)]


class SecondaryMaskHandler(MaskHandler[SecondaryMaskScores]):
    """Scores a later mask by Dice and accuracy, and by accuracy within the first mask's reference."""

    def score_case(self, case: Case, prediction: Prediction) -> SecondaryMaskScores | None:
        if not self.has_reference(case.row):
            return None
        mask = prediction.masks[self.output.name].array > 0
        reference = case.read_mask(self.output.manifest_column)
        overlap = compute_overlap(mask, reference)
        metrics = {"dice": overlap.dice, "accuracy": overlap.accuracy}
        first = self.task.outputs[0]
        if first.kind == "mask" and (region := case.read_mask(first.manifest_column)).any():
            metrics[f"accuracy_in_{first.name}"] = compute_overlap(mask[region], reference[region]).accuracy
        volumes_ml = _measure_volumes(mask, reference, case.grid)
        return SecondaryMaskScores(self.prefix, metrics, bool(reference.any()), volumes_ml)

    def list_tested_metrics(self) -> Sequence[str]:
        return ["dice"]

    def collect_samples(self, cases: Sequence[CaseScores], prompted: bool) -> Samples:
        samples: Samples = {}
        for row, scores in self.select_scores(cases):
            for name, value in scores.metrics.items():
                samples.setdefault(name, []).append(Observation(row, value))
        return samples


def create_mask_handler(task: Task, output: OutputSpec) -> MaskHandler[Any]:
    """Create the handler for a mask output of `task`."""
    return (PrimaryMaskHandler if output == task.outputs[0] else SecondaryMaskHandler)(task, output)


def _score_sparse(sparse: SparseMask, findings: Array, confidences: list[float], grid: Grid) -> MaskScores:
    sampled = sparse.sample_slices(LabelMap(findings, grid))
    ranked = match_sparse_tumor(sampled, confidences, sparse.tumor)
    return MaskScores(
        unit=grid.unit,
        overlap=compute_overlap(sampled > 0, sparse.tumor),
        detections=ranked.count_detections(),
        is_predicted=bool(confidences),
        ranked_detections=ranked,
        off_slice_count=len(confidences) - int(np.count_nonzero(np.unique(sampled))),
    )


def _measure_volumes(mask: Array, reference: Array, grid: Grid) -> VolumePair | None:
    if grid.ndim == 2:
        return None
    return int(mask.sum()) * grid.voxel_ml, int(reference.sum()) * grid.voxel_ml


def _format_volume_cells(prefix: str, volumes_ml: VolumePair | None) -> dict[str, object]:
    if volumes_ml is None:
        return {}
    return {f"predicted_{prefix}ml": volumes_ml[0], f"reference_{prefix}ml": volumes_ml[1]}


def _collect_box_detections(scored: Sequence[tuple[ManifestRow, MaskScores]]) -> list[Observation]:
    """Return one observation for each patient whose references are boxes, over all of their slices."""
    first_rows: dict[str, ManifestRow] = {}
    slice_counts = defaultdict(list)
    for row, scores in scored:
        if scores.box_counts is not None:
            first_rows.setdefault(row.patient, row)
            slice_counts[row.patient].append(scores.box_counts)
    return [Observation(row, is_found_in_boxes(slice_counts[patient])) for patient, row in first_rows.items()]
