"""Metrics that count lesions and findings."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lobule.core.grid import Array
from lobule.processing.components import find_components
from lobule.processing.filters import label_components_3d
from lobule.processing.prompts import find_reference_lesions

MIN_IOU = 0.1
MIN_TUMOR_FRACTION = 0.1  # Of a true finding's voxels on labeled slices.


class Detections(NamedTuple):
    """One case's counts of reference lesions, of those that were found, and of findings that match none."""

    lesions: int
    found: int
    false_findings: int


class RankedDetections(NamedTuple):
    """One case's detections with their confidences.

    Attributes:
        lesion_count: The number of reference lesions.
        found_confidences: For each lesion that was found, the highest threshold that still finds it.
        false_confidences: The confidence of each false finding.
    """

    lesion_count: int
    found_confidences: list[float]
    false_confidences: list[float]

    def count_detections(self) -> Detections:
        return Detections(self.lesion_count, len(self.found_confidences), len(self.false_confidences))


def match_lesions(prediction: Array, reference: Array) -> Detections:
    """Match the components of two boolean masks. A pair matches if its IoU is at least `MIN_IOU`."""
    if reference.ndim == 3:
        return match_solid_lesions(*label_findings(prediction, {}), reference).count_detections()
    lesions = find_reference_lesions(reference)
    findings = find_components(prediction)
    areas = [finding.area for finding in findings]
    boxes = np.array([finding.box for finding in findings]).reshape(-1, 4)
    found_lesions, true_findings = set(), set()
    for lesion_index, lesion in enumerate(lesions):
        intersects = ((boxes[:, :2] < lesion.box[2:]) & (boxes[:, 2:] > lesion.box[:2])).all(axis=1)
        for index in np.flatnonzero(intersects).tolist():
            intersection = np.count_nonzero(findings[index].crop_to_box(lesion.box) & lesion.mask)
            if intersection >= MIN_IOU * (lesion.area + areas[index] - intersection):
                found_lesions.add(lesion_index)
                true_findings.add(index)
    return Detections(len(lesions), len(found_lesions), len(findings) - len(true_findings))


def label_findings(mask: Array, confidences: Mapping[int, float]) -> tuple[Array, list[float]]:
    """Label the connected components of a 3D mask.

    Args:
        mask: Non-zero is foreground.
        confidences: By value in `mask`. A value that is absent has confidence 1.

    Returns:
        The labels, and for the label i + 1, the highest confidence within that component.
    """
    labels, windows = label_components_3d(mask > 0)
    finding_confidences = [
        max(
            confidences.get(value, 1.0) for value in np.unique(mask[window][labels[window] == label]).tolist()
        )
        for label, window in enumerate(windows, 1)
    ]
    return labels, finding_confidences


def match_solid_lesions(findings: Array, confidences: Sequence[float], reference: Array) -> RankedDetections:
    """Match the result of `label_findings` to the components of a boolean `reference`, by `MIN_IOU`."""
    lesions, windows = label_components_3d(reference)
    both = (findings > 0) & reference
    (lesion_labels, finding_labels), intersections = np.unique(
        [lesions[both], findings[both]], axis=1, return_counts=True
    )
    lesion_sizes = np.bincount(lesions[reference])[lesion_labels]
    finding_sizes = np.bincount(findings[findings > 0])[finding_labels]
    is_match = intersections >= MIN_IOU * (lesion_sizes + finding_sizes - intersections)
    best_confidences: dict[int, float] = {}
    for lesion, finding in zip(
        lesion_labels[is_match].tolist(), finding_labels[is_match].tolist(), strict=True
    ):
        best_confidences[lesion] = max(best_confidences.get(lesion, 0), confidences[finding - 1])
    true_labels = set(finding_labels[is_match].tolist())
    false_confidences = [value for label, value in enumerate(confidences, 1) if label not in true_labels]
    return RankedDetections(len(windows), list(best_confidences.values()), false_confidences)


def match_sparse_tumor(findings: Array, confidences: Sequence[float], tumor: Array) -> RankedDetections:
    """Match findings to a tumor that is known only on some slices, where it counts as one lesion.

    A finding is true if at least `MIN_TUMOR_FRACTION` of its voxels on those slices are tumor. All others are
    false, including those that cross no labeled slice. The tumor is found once the true findings together
    reach `MIN_IOU`.

    Args:
        findings: The labels from `label_findings`, on the labeled slices only.
        confidences: The confidence of every finding in the study.
        tumor: The boolean reference on the same voxels.
    """
    sizes = np.bincount(findings.ravel(), minlength=len(confidences) + 1)[1:]
    intersections = np.bincount(findings[tumor], minlength=len(confidences) + 1)[1:]
    is_true = (intersections > 0) & (intersections >= MIN_TUMOR_FRACTION * sizes)
    values = np.array(confidences)
    order = np.flatnonzero(is_true)[np.argsort(-values[is_true])]
    unions = np.count_nonzero(tumor) + np.cumsum(sizes[order] - intersections[order])
    is_found = np.cumsum(intersections[order]) >= MIN_IOU * unions
    return RankedDetections(int(tumor.any()), values[order][is_found][:1].tolist(), values[~is_true].tolist())


def compute_froc_curve(cases: Sequence[RankedDetections]) -> tuple[Array, Array, Array]:
    """Return the descending thresholds, the false findings per case, and the fraction of lesions found.

    `cases` must contain at least one lesion. The first threshold is infinite.
    """
    found = np.sort([value for case in cases for value in case.found_confidences])
    false = np.sort([value for case in cases for value in case.false_confidences])
    thresholds = np.unique([*found, *false, np.inf])[::-1]
    false_counts = len(false) - np.searchsorted(false, thresholds)
    found_counts = len(found) - np.searchsorted(found, thresholds)
    return thresholds, false_counts / len(cases), found_counts / sum(case.lesion_count for case in cases)


def is_found_in_boxes(slice_counts: Sequence[tuple[int, int, int]]) -> bool:
    """Whether half of the prediction lies in the boxes and fills a tenth of them.

    Args:
        slice_counts: For each slice, the pixels in both, in the prediction, and in the box.
    """
    intersection, predicted, in_boxes = np.sum(slice_counts, axis=0)
    return bool(intersection >= 0.5 * predicted and intersection >= 0.1 * in_boxes)
