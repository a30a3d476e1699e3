"""FTV, lesion size and density at each of a patient's MRI visits, relative to the first."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lobule.analysis.ftv import with_margin
from lobule.analysis.mri_findings import MriFindings
from lobule.cohort.edits import CorrectionRequest
from lobule.core.errors import InputError, LobuleError, ModelError, wrap_read_errors
from lobule.core.image import LabelMap
from lobule.core.mri import MriStudy
from lobule.core.parallel import map_ordered
from lobule.core.ultrasound import Side
from lobule.longitudinal.measurements import Region, VisitResult, measure_visit
from lobule.longitudinal.registration import BreastImage, transfer_boxes
from lobule.measure.ftv import FtvRule, Voi, get_voi_corners
from lobule.tasks.breast_density import SIDES

GOOD_MATCH_CORRELATION = 0.7
MAX_PHASE_TIME_DEVIATION = 0.3  # as a fraction of the baseline's phase time
SIDE_SPELLINGS: dict[str, Side | None] = {
    "": None,
    "left": "left",
    "l": "left",
    "right": "right",
    "r": "right",
}


@dataclass(frozen=True)
class Visit:
    """One study of a patient, with the box, side and masks that the user gives for it."""

    name: str
    read: Callable[[], MriStudy]
    voi: Voi | None = None
    side: Side | None = None
    request: CorrectionRequest = field(default_factory=CorrectionRequest)


@dataclass(frozen=True)
class ChangeConfig:
    """The settings of every visit.

    Attributes:
        get_findings: Returns the findings of a visit's study.
        rule: The FTV thresholds.
        same_patient: Accept Patient IDs that differ from the baseline's.
    """

    get_findings: Callable[[Visit, MriStudy], MriFindings]
    rule: FtvRule
    same_patient: bool


@dataclass(frozen=True, eq=False)
class _Baseline:
    study: MriStudy
    result: VisitResult


def parse_side(text: str) -> Side | None:
    """Return the side that `text` names, or None if it is empty.

    Raises:
        InputError: `text` is not a side.
    """
    if text.lower() not in SIDE_SPELLINGS:
        raise InputError(f"side is '{text}'; expected 'left' or 'right'")
    return SIDE_SPELLINGS[text.lower()]


def measure_patient(visits: Sequence[Visit], config: ChangeConfig) -> Iterator[VisitResult | LobuleError]:
    """Yield a result or an error for each of `visits`. Only the baseline's failure fails the others."""
    baseline = None
    for index, visit in enumerate(visits):
        try:
            if index and baseline is None:
                raise create_baseline_error(visits)
            with wrap_read_errors(f"visit {visit.name}", "MRI"):
                if baseline is None:
                    baseline = _measure_baseline(visit, config)
                    result = baseline.result
                else:
                    result = _measure_follow_up(visit, baseline, config)
            yield result
        except ModelError:
            raise
        except LobuleError as error:
            yield error


def create_baseline_error(visits: Sequence[Visit]) -> InputError:
    """Return the error of a follow-up whose baseline failed."""
    return InputError(f"there is no baseline, as visit {visits[0].name} failed")


def _get_findings(visit: Visit, study: MriStudy, config: ChangeConfig) -> MriFindings:
    findings = config.get_findings(visit, study)
    if findings.rejection is not None:
        raise InputError(findings.rejection.message, study.location or None)
    return findings


def _measure_baseline(visit: Visit, config: ChangeConfig) -> _Baseline:
    study = visit.read()
    findings = _get_findings(visit, study, config)
    side = visit.side or (_find_nearest_side(visit.voi, findings) if visit.voi else None)
    if side is None and findings.lesions:
        side = findings.lesions[0].side
    _check_side(findings, side, visit)
    if visit.voi:
        region = Region([_sort_corners(visit.voi)], "supplied")
    else:
        boxes = [with_margin(lesion.box_mm) for lesion in findings.lesions if lesion.side == side]
        region = Region(boxes, "found")
    warnings = []
    if not region.boxes:
        warnings.append(
            "No lesion was found at baseline, so there is no region for FTV; give one with --voi."
        )
    if visit.side is None and any(lesion.side != side for lesion in findings.lesions):
        warnings.append(f"Only the {side} breast's lesions are followed; --side selects the other.")
    result = measure_visit(visit.name, study, findings, side, region, config.rule, None, warnings)
    return _Baseline(study, result)


def _measure_follow_up(visit: Visit, baseline: _Baseline, config: ChangeConfig) -> VisitResult:
    study, first = visit.read(), baseline.result
    warnings = _compare_studies(baseline.study, study, config.same_patient)
    findings = _get_findings(visit, study, config)
    _check_side(findings, first.side, visit)
    if _split_breasts(findings).keys().isdisjoint(_split_breasts(first.findings)):
        raise InputError("shows the opposite breast to the baseline's")
    if visit.voi:
        region = Region([_sort_corners(visit.voi)], "supplied")
    elif first.side and first.region.boxes:
        sources = [(baseline.study, first.findings, first.side), (study, findings, first.side)]
        fixed, moving = map_ordered(lambda source: _create_breast_image(*source), sources)
        boxes, correlation = transfer_boxes(fixed, moving, first.region.boxes)
        region = Region(boxes, "registered", correlation)
        if correlation < GOOD_MATCH_CORRELATION:
            warnings.append(
                f"The breast matches the baseline's poorly ({correlation:.2f}): check the region."
            )
    else:
        region = Region([], "found")
    warnings += _compare_protocols(first.findings, findings)
    return measure_visit(visit.name, study, findings, first.side, region, config.rule, first, warnings)


def _compare_studies(baseline: MriStudy, follow_up: MriStudy, same_patient: bool) -> list[str]:
    warnings = []
    if not (baseline.patient_id and follow_up.patient_id):
        warnings.append(
            "The files give no Patient ID, so nothing confirms that this is the baseline's patient."
        )
    elif baseline.patient_id != follow_up.patient_id:
        if not same_patient:
            raise InputError(
                "is of another patient than the baseline, by its Patient ID; "
                "if each visit was anonymized separately, use --same-patient",
                follow_up.location or None,
            )
        warnings.append("The Patient ID differs from the baseline's.")
    if follow_up.date and follow_up.date < baseline.date:
        warnings.append("The study is dated before the baseline: the visits may be in the wrong order.")
    return warnings


def _compare_protocols(baseline: MriFindings, follow_up: MriFindings) -> list[str]:
    warnings = []
    old, new = baseline.provenance, follow_up.provenance
    if old["input_sha256"] == new["input_sha256"]:
        warnings.append("These are the same images as the baseline's.")
    if {old["density"]["fat_suppressed"], new["density"]["fat_suppressed"]} == {True, False}:
        warnings.append("Fat suppression differs from the baseline's, which alters density.")
    old_times, new_times = _get_phase_times(baseline), _get_phase_times(follow_up)
    for phase, old_time in old_times.items():
        new_time = new_times.get(phase)
        if old_time and new_time and abs(new_time - old_time) > MAX_PHASE_TIME_DEVIATION * old_time:
            warnings.append(
                f"The {phase} phase is at {new_time:.0f} s, but was at {old_time:.0f} s at baseline."
            )
    return warnings


def _get_phase_times(findings: MriFindings) -> dict[str, float | None]:
    if (dce := findings.provenance["dce"]) is None:
        return {}
    indices = {"early": dce["early"], "late": dce["late"]}
    return {phase: dce["times_s"][index] for phase, index in indices.items() if index is not None}


def _split_breasts(findings: MriFindings) -> dict[Side, LabelMap]:
    """Return the mask of each breast that the study shows."""
    breast = findings.breast
    masks = {side: LabelMap(breast.array == value, breast.grid) for value, side in SIDES.items()}
    return {side: mask for side, mask in masks.items() if mask.array.any()}


def _create_breast_image(study: MriStudy, findings: MriFindings, side: Side) -> BreastImage:
    # Reused findings have no images.
    anatomy = findings.anatomy if findings.images else study.get_anatomical_volume()[1].load()
    return BreastImage.from_volume(anatomy, _split_breasts(findings)[side])


def _find_nearest_side(voi: Voi, findings: MriFindings) -> Side:
    """Return the side of the breast that is nearest to the center of `voi`."""
    center = get_voi_corners(voi).mean(axis=0)
    distances = {}
    for side, mask in _split_breasts(findings).items():
        points = mask.grid.to_patient(np.argwhere(mask.array)[::7, ::-1])
        distances[side] = np.linalg.norm(points - center, axis=1).min()
    return min(distances, key=lambda side: distances[side])


def _check_side(findings: MriFindings, side: Side | None, visit: Visit) -> None:
    """Raise InputError unless the study shows the breast of `side`, and `visit` refers to that breast."""
    if side is None:
        return
    if side not in (breasts := _split_breasts(findings)):
        raise InputError(f"shows only the {next(iter(breasts))} breast, but the {side} one is followed")
    box_side = _find_nearest_side(visit.voi, findings) if visit.voi else None
    for name, actual_side in (("side", visit.side), ("box", box_side)):
        if actual_side and actual_side != side:
            raise InputError(f"its {name} is of the {actual_side} breast, but the {side} one is followed")


def _sort_corners(voi: Voi) -> list[float]:
    corners = get_voi_corners(voi)
    return [*map(float, corners.min(axis=0)), *map(float, corners.max(axis=0))]
