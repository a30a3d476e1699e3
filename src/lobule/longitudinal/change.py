"""`change`: the Python form of `lobule change`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lobule.analysis.models import ModelLike, Models
from lobule.analysis.mri_findings import MriFindings
from lobule.cohort.config import CaseOptions
from lobule.cohort.results import require_cohort
from lobule.cohort.tables import CASES_FILE
from lobule.core.errors import InputError, LobuleError, OutputError
from lobule.core.mri import MriOptions, MriReadOptions, MriStudy, PhaseScale
from lobule.io.discovery import read_mri
from lobule.io.output_directory import lock_directory
from lobule.io.tables.reader import TABLE_SUFFIXES
from lobule.longitudinal.manifest import read_visits
from lobule.longitudinal.measurements import VisitResult
from lobule.longitudinal.store import VisitStore
from lobule.longitudinal.table import ChangeTable
from lobule.longitudinal.visits import ChangeConfig, Visit, create_baseline_error, measure_patient, parse_side
from lobule.measure.ftv import FtvRule, Voi


@dataclass(frozen=True)
class VisitOutcome:
    """The `result` or the `error` of one visit. `results_case` names the directory that has its findings."""

    patient: str
    visit: str
    result: VisitResult | None = None
    error: LobuleError | None = None
    results_case: str | None = None

    @property
    def case(self) -> str:
        """The name of the visit's directory."""
        return f"{self.patient}_{self.visit}"

    def to_dict(self) -> dict[str, Any]:
        """Return the visit's entry in the output of `--json`."""
        names = {"case": self.case, "patient": self.patient, "visit": self.visit}
        if self.result is None:
            return names | {"status": "failed", "error": self.error and self.error.cause}
        return names | {
            "status": self.result.findings.status,
            **self.result.to_dict(),
            "results": self.results_case,
        }


def change(
    *studies: str | Path | MriStudy,
    vois: Sequence[Voi | None] = (),
    side: str | None = None,
    model: ModelLike | Sequence[ModelLike] = (),
    same_patient: bool = False,
    background: float = 60,
    min_pe: float = 70,
    min_neighbors: int = 4,
    min_ser: float = 0,
    washout_ser: float = 0.9,
    correct_motion: bool = True,
    fill_gaps: bool = False,
    voxel_size_mm: Sequence[float] | None = None,
    orientation: str | None = None,
    fat_suppressed: bool | None = None,
    phase_scale: PhaseScale = "check",
    output: str | Path | None = None,
    results: str | Path | None = None,
    overwrite: bool = False,
    on_visit: Callable[[VisitOutcome], None] | None = None,
) -> list[VisitResult]:
    """Measure FTV, lesion size and density at each visit, and their change since the first.

    Args:
        studies: One patient's studies, the baseline first; or one manifest of visits.
        vois: A box in LPS mm for each of the first visits. Without one, the baseline's region is that of its
            lesions, and a later visit's is registered from the baseline.
        side: The breast to follow, "left" or "right". Default: that of the box, or of the first lesion.
        model: Models that replace the bundled ones for their tasks.
        same_patient: Accept Patient IDs that differ from the baseline's.
        background: FTV: the minimum pre-contrast signal, in percent of the box's 95th percentile.
        min_pe: FTV: the minimum early enhancement, in percent.
        min_neighbors: FTV: how many of a voxel's 26 neighbors must enhance.
        min_ser: FTV: the minimum signal enhancement ratio.
        washout_ser: FTV: the ratio above which a voxel counts as washout.
        correct_motion: Register the DCE phases.
        fill_gaps: See `read`, also for the next four parameters.
        voxel_size_mm: The voxel size of files without geometry.
        orientation: The axis directions of files without geometry.
        fat_suppressed: Whether fat is suppressed. Default: detected.
        phase_scale: "check", "restore" or "keep" the phases' intensity scale.
        output: A directory for change.csv and each visit's files. Finished visits in it are reused.
        results: An output directory of `analyze`, whose cases and corrections are reused. Default: `output`.
        overwrite: Discard the visits' corrections in `output`, and replace other inputs' results.
        on_visit: Receives each `VisitOutcome`, in place of the return value. A manifest's failed visits then
            raise no exception, and no images stay in memory.

    Returns:
        The result of each visit; nothing if `on_visit` is given.

    Raises:
        LobuleError: A visit is refused. With a manifest, the other visits are measured and saved first.
    """
    read_options = MriReadOptions(
        fill_gaps=fill_gaps,
        voxel_size_mm=voxel_size_mm,
        orientation=orientation,
        fat_suppressed=fat_suppressed,
        phase_scale=phase_scale,
    )
    patients = _list_patients(studies, vois, side, read_options)
    rule = FtvRule(background, min_pe, min_neighbors, min_ser, washout_ser)
    output_directory = None if output is None else Path(output)
    if results is not None:
        require_cohort(Path(results))
    elif output_directory is not None and (output_directory / CASES_FILE).is_file():
        results = output_directory
    options = CaseOptions(
        read_options, MriOptions(min_neighbors=min_neighbors, correct_motion=correct_motion)
    )
    models = Models([model] if isinstance(model, ModelLike) else model)
    store = VisitStore(
        output_directory, None if results is None else Path(results), options, models, overwrite
    )
    if output_directory is not None:
        ChangeTable(output_directory)  # Another table of that name is refused before any analysis.

    outcomes: list[VisitOutcome] = []
    for patient, visits in patients.items():
        measured = _measure_outcomes(patient, visits, store, rule, same_patient)
        if output_directory is not None:
            measured = _save_outcomes(measured, visits, store, output_directory)
        for outcome in measured:
            (on_visit or outcomes.append)(outcome)
    for outcome in outcomes:
        if outcome.error is not None:
            raise outcome.error
    return [outcome.result for outcome in outcomes if outcome.result is not None]


def _list_patients(
    studies: Sequence[str | Path | MriStudy],
    vois: Sequence[Voi | None],
    side: str | None,
    options: MriReadOptions,
) -> Mapping[str, Sequence[Visit]]:
    """Return the visits of each patient. Without a manifest, the one patient has no name yet."""
    if (
        len(studies) == 1
        and isinstance(studies[0], str | Path)
        and Path(studies[0]).suffix.lower() in TABLE_SUFFIXES
    ):
        if side or any(voi is not None for voi in vois):
            raise InputError("a manifest has its own boxes and sides; omit --voi, --later-voi and --side")
        return read_visits(Path(studies[0]), options)
    if len(studies) < max(2, len(vois)):
        raise InputError(
            f"expected a manifest, or two or more studies with at most a box each; found {len(studies)}"
        )

    def read_study(study: str | Path | MriStudy) -> MriStudy:
        return study if isinstance(study, MriStudy) else read_mri(Path(study), options)

    boxes = {index: list(voi) for index, voi in enumerate(vois) if voi is not None}
    followed_side = parse_side(side or "")
    visits = [
        Visit(f"T{index}", partial(read_study, study), boxes.get(index), followed_side)
        for index, study in enumerate(studies)
    ]
    return {"": visits}


def _measure_outcomes(
    patient: str, visits: Sequence[Visit], store: VisitStore, rule: FtvRule, same_patient: bool
) -> Iterator[VisitOutcome]:
    """Yield the outcome of each visit. A `patient` without a name is named after the baseline study."""
    is_from_manifest = bool(patient)

    def get_findings(visit: Visit, study: MriStudy) -> MriFindings:
        nonlocal patient
        patient = patient or study.name
        return store.get_findings(VisitOutcome(patient, visit.name).case, study, visit.request)

    results: Iterable[VisitResult | LobuleError] = measure_patient(
        visits, ChangeConfig(get_findings, rule, same_patient)
    )
    if not is_from_manifest:
        # Every visit is measured before any is saved, so that a refused comparison writes nothing.
        results = [_require_result(result) for result in results]
    for visit, result in zip(visits, results, strict=True):
        if isinstance(result, LobuleError):
            yield VisitOutcome(patient, visit.name, error=result)
        else:
            outcome = VisitOutcome(patient, visit.name, replace(result, patient=patient))
            yield replace(outcome, results_case=store.get_reused_case(outcome.case))


def _require_result(result: VisitResult | LobuleError) -> VisitResult:
    if isinstance(result, LobuleError):
        raise result
    return result


def _save_outcomes(
    outcomes: Iterable[VisitOutcome], visits: Sequence[Visit], store: VisitStore, output_directory: Path
) -> Iterator[VisitOutcome]:
    """Save and yield `outcomes`. A visit that cannot be saved becomes a failure."""
    has_baseline, is_foreign_baseline = True, False
    for visit, outcome in zip(visits, outcomes, strict=True):
        is_baseline = visit is visits[0]
        with lock_directory(output_directory):
            try:
                if not has_baseline:
                    raise create_baseline_error(visits)
                if outcome.result is not None:
                    store.save_visit(outcome.case, outcome.result, visit.request)
                    outcome = replace(outcome, results_case=outcome.results_case or outcome.case)
            except LobuleError as error:
                outcome = replace(outcome, result=None, error=error)
            # If the directory holds another input's results, so does the row.
            is_foreign = is_foreign_baseline or isinstance(outcome.error, OutputError)
            table = ChangeTable(output_directory)
            if not (is_foreign and table.has_visit(outcome.case)):
                table.write_visit(outcome.to_dict(), is_baseline)
        if is_baseline:
            has_baseline, is_foreign_baseline = outcome.error is None, is_foreign
        yield outcome
