"""Computing one case, from its job to the bytes of its files. Nothing is written, so it can run anywhere."""

import json
import pickle
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib import import_module
from typing import Any

from lobule.analysis.analyze import Study, analyze_study
from lobule.analysis.case_files import FINDINGS_FILE, MASK_FILES, REPORT_FILE, encode_findings
from lobule.analysis.findings import Findings, preload_dicom_writers
from lobule.analysis.models import Models
from lobule.analysis.user_masks import NO_USER_MASKS, UserMasks
from lobule.cohort.config import CaseOptions, ModelConfig
from lobule.cohort.content import CaseContent, describe_content, identify_visit
from lobule.cohort.corrections import Snapshot, unpack_snapshot
from lobule.cohort.edits import CorrectionRequest
from lobule.cohort.jobs import Job
from lobule.cohort.state import CaseState, list_corrected_kinds
from lobule.cohort.tables import FEATURES_FILE
from lobule.core.box import Box
from lobule.core.errors import InputError, LobuleError, ModelError, wrap_read_errors
from lobule.core.parallel import prefetch
from lobule.core.provenance import MaskKind

# A case's name depends on the cases before it, so workers render this placeholder.
NAME_PLACEHOLDER = "lobule-unnamed-case-5d1c7e"


@dataclass(frozen=True)
class CaseTask:
    """A job together with what is stored of its case.

    Attributes:
        job: The input.
        options: The options to read and measure it with.
        request: The corrections to apply.
        stored_content: The content of the case's earlier input, unless the files are known to be unchanged.
        state: The earlier results to build on, if the input is of the same acquisition.
        needs_analysis: Whether `state` was measured with other options or models.
    """

    job: Job
    options: CaseOptions
    request: CorrectionRequest = field(default_factory=CorrectionRequest)
    stored_content: CaseContent | None = None
    state: CaseState | None = None
    needs_analysis: bool = True


@dataclass(frozen=True)
class ComputedCase:
    """The findings of a `CaseTask`.

    Attributes:
        findings: The results, with all corrections.
        content: The content of the input.
        uses_state: Whether they build on the task's `state`.
        is_measured: Whether they were measured with the task's options and the run's models.
        uncorrected: The results before the corrections, if no stored snapshot holds those.
    """

    findings: Findings
    content: CaseContent
    uses_state: bool
    is_measured: bool
    uncorrected: Findings | None = None


@dataclass(frozen=True)
class CaseArtifacts:
    """A `ComputedCase` as picklable data. `files` lacks findings.json, which holds the case's name."""

    findings: dict[str, Any]
    files: Mapping[str, bytes]
    content: CaseContent
    is_dicom: bool
    uses_state: bool
    is_measured: bool
    uncorrected: Snapshot | None = None

    def render_files(self, case: str) -> dict[str, bytes]:
        """Return all files, for the case name `case`."""
        from markupsafe import escape

        from lobule.report.html import quote_css_string

        report = self.files[REPORT_FILE]
        for quote in (escape, quote_css_string):
            report = report.replace(quote(NAME_PLACEHOLDER).encode(), quote(case).encode(errors="replace"))
        return {
            **self.files,
            REPORT_FILE: report,
            FINDINGS_FILE: encode_findings(self.findings | {"case": case}),
        }


def analyze_case(task: CaseTask, models: Models) -> CaseArtifacts | LobuleError:
    """Return the artifacts of `task`, or the error that fails its case.

    Raises:
        ModelError: A model is unusable, which would fail every case.
    """
    job = task.job
    prefetch(lambda: _load_report("mri" if job.is_mri else "ultrasound"))
    try:
        with wrap_read_errors(job.source, "MRI" if job.is_mri else "ultrasound"):
            computed = compute_case(task, models)
            findings = computed.findings.to_dict()
            json.dumps(findings, allow_nan=False)  # A NaN must fail this case, not the run.
            return CaseArtifacts(
                findings,
                render_outputs(replace(computed.findings, case=NAME_PLACEHOLDER), task.options),
                computed.content,
                computed.findings.origin is not None,
                computed.uses_state,
                computed.is_measured,
                None if computed.uncorrected is None else create_snapshot(computed.uncorrected),
            )
    except ModelError:
        raise
    except LobuleError as error:
        source = str(job.source) if error.source == NAME_PLACEHOLDER else error.source
        if job.url and (source or "").startswith(str(job.source)):
            source = job.url
        return type(error)(error.cause, source)  # The traceback would retain the case's pixels.


def _load_report(modality: str) -> None:
    from lobule.report.html import compile_templates

    import_module(f"lobule.report.{modality}")
    compile_templates(f"{modality}.html")


def compute_case(task: CaseTask, models: Models) -> ComputedCase:
    """Read the input of `task`, and analyze and correct it.

    Raises:
        LobuleError: The input or a correction is invalid, or the input is a part of the stored one.
    """
    study = task.job.read(task.options.read)
    if study.from_dicom:
        preload_dicom_writers()
    content, state = describe_content(study, task.stored_content is not None), task.state
    if task.stored_content is not None:
        content.require_complete(task.stored_content)
        if not content.is_same_acquisition(task.stored_content):
            state = None
    findings, is_measured, uncorrected = _compute_findings(study, replace(task, state=state), models)
    patient, day = identify_visit(findings)
    content = replace(content, fingerprint=findings.provenance["input_sha256"], patient=patient, day=day)
    return ComputedCase(
        replace(findings, case=study.name), content, state is not None, is_measured, uncorrected
    )


def _compute_findings(study: Study, task: CaseTask, models: Models) -> tuple[Findings, bool, Findings | None]:
    """Return the `findings`, `is_measured` and `uncorrected` of `ComputedCase`."""
    state, request = task.state, task.request
    snapshot: Snapshot = state.snapshot if state else {}
    kinds = set(state.retained_kinds if state else ())
    findings = uncorrected = None
    is_measured = False
    if study.modality != "mri" and set(request.mask_kinds) - {"lesions"}:
        raise InputError("--breast and --fgt are for MRI")

    edited_masks = dict(state.edited_masks) if state else {}
    edited_kinds = {MASK_FILES[name] for name in edited_masks}
    edited_masks = {
        name: data for name, data in edited_masks.items() if MASK_FILES[name] not in request.mask_kinds
    }
    if state and edited_masks:
        from lobule.cohort.in_place import apply_edited_masks

        if state.is_consistent:
            findings = load_snapshot(snapshot, study)
        else:
            # The edit overwrote the only copy of the mask, so the model reproduces it.
            findings = uncorrected = _run_analysis(study, task, models, snapshot, kinds - edited_kinds)
            is_measured = True
        findings = apply_edited_masks(findings, edited_masks, state.findings.get("frame"), models)

    # Removals come before any new analysis, which could renumber the lesions.
    if request.removals and findings is None:
        if state is None or not state.is_consistent:
            raise InputError("--remove-lesion needs existing results of this input; analyze it first")
        findings = load_snapshot(snapshot, study)
    if findings is not None:
        for removal in request.removals:
            findings = removal.apply_to(findings, models)
        kinds |= set(list_corrected_kinds(findings.provenance))

    additions, boxes = list(request.additions), []
    if study.modality != "mri" and not request.is_additive and "lesions" not in kinds:
        boxes = [Box.from_corners(*edit.box) for edit in additions if edit.box and len(edit.box) == 4]
        additions = [edit for edit in additions if not edit.box or len(edit.box) != 4]
    is_outdated = state is None or task.needs_analysis or not state.is_consistent
    if request.mask_kinds or boxes or (is_outdated and not is_measured):
        snapshot = snapshot if findings is None else create_snapshot(findings)
        findings = _run_analysis(study, task, models, snapshot, kinds, request.read_masks(study), boxes)
        is_measured = True
        if additions and state is None and not (request.mask_kinds or boxes):
            uncorrected = findings
    elif findings is None:
        findings = load_snapshot(snapshot, study)
    for addition in additions:
        findings = addition.apply_to(findings, models)
    return findings, is_measured, uncorrected


def _run_analysis(
    study: Study,
    task: CaseTask,
    models: Models,
    snapshot: Snapshot,
    retained_kinds: Collection[MaskKind],
    user_masks: UserMasks = NO_USER_MASKS,
    boxes: Sequence[Box] = (),
) -> Findings:
    """Analyze `study`, with the masks of `retained_kinds` from `snapshot`."""
    options = task.options
    if not set(retained_kinds) - set(user_masks.kinds):
        return analyze_study(study, models, options.mri, boxes, options.spacing_mm, user_masks)
    from lobule.analysis.storage import reanalyze_study

    with unpack_snapshot(snapshot) as directory:
        kinds = sorted(retained_kinds)
        return reanalyze_study(study, directory, kinds, models, options.mri, options.spacing_mm, user_masks)


def load_snapshot(snapshot: Snapshot, study: Study) -> Findings:
    """Return the editable findings in `snapshot`. The caller verifies that they are of `study`."""
    from lobule.analysis.storage import load_findings

    with unpack_snapshot(snapshot) as directory:
        return load_findings(directory, study, check_fingerprint=False)


def create_snapshot(findings: Findings) -> Snapshot:
    """Return findings.json and the mask files of `findings`."""
    return {FINDINGS_FILE: encode_findings(findings.to_dict()), **findings.render_masks()}


def render_outputs(findings: Findings, options: CaseOptions) -> dict[str, bytes]:
    """Return the files of `findings` other than findings.json, with the exports that `options` asks for."""
    files = findings.render_files() | findings.render_exports(options.export)
    if options.radiomics is not None:
        from lobule.analysis.radiomics import compute_radiomics

        with options.radiomics.open_parameters() as parameter_path:
            rows = compute_radiomics(findings, parameter_path)
        rows = [{name: value for name, value in row.items() if name != "case"} for row in rows]
        files[FEATURES_FILE] = json.dumps(rows, indent=2).encode()
    return files


def encode_payload(task: CaseTask, model_config: ModelConfig, model_checksum: str) -> bytes:
    """Return the argument of `analyze_payload`."""
    return pickle.dumps((task, model_config, model_checksum))


def analyze_payload(payload: bytes) -> CaseArtifacts | LobuleError:
    """Run `analyze_case` in a worker process."""
    task, model_config, model_checksum = pickle.loads(payload)
    return analyze_case(task, _load_models(model_config, task.job.is_mri, model_checksum))


@lru_cache(maxsize=1)
def _load_models(model_config: ModelConfig, is_mri: bool, model_checksum: str) -> Models:
    """A cluster's worker outlives a run, so `model_checksum` invalidates the cache after retraining."""
    models = Models(model_config.arguments, device=model_config.device)
    if model_config.compute_checksum(models, is_mri) != model_checksum:
        raise ModelError("a worker has another version of Lobule or of a model; install the same one on all")
    return models
