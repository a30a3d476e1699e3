"""Reading a case's results back from its directory."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from lobule.analysis.analyze import Study, analyze_study, read
from lobule.analysis.case_files import CINE_MASK_FILE, FINDINGS_FILE, ULTRASOUND_MASK_FILE
from lobule.analysis.findings import Findings, require_study_data
from lobule.analysis.models import Models
from lobule.analysis.mri_findings import MriFindings
from lobule.analysis.ultrasound import remeasure_frame
from lobule.analysis.ultrasound_context import UltrasoundContext, read_frame_masks
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.analysis.user_masks import NO_USER_MASKS, UserMasks
from lobule.core.box import Box
from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.findings import MriData, UltrasoundData
from lobule.core.findings_json import parse_findings
from lobule.core.grid import Grid
from lobule.core.image import LabelMap
from lobule.core.mri import MriOptions, MriStudy
from lobule.core.provenance import MaskKind
from lobule.core.ultrasound import UltrasoundStudy
from lobule.io.raster import open_raster
from lobule.io.sources import Source
from lobule.processing.components import Patch
from lobule.processing.intensity import to_gray
from lobule.processing.scan_area import create_scan_mask


def load_findings(
    directory: str | Path, study: str | Path | Study | None = None, *, check_fingerprint: bool = True
) -> Findings:
    """Read one case's results and masks. No model is run.

    Args:
        directory: A case directory, which holds findings.json.
        study: The input that was analyzed, or its path. With it, the findings can also be edited and saved.
        check_fingerprint: Refuse a `study` whose checksum differs from the one in findings.json.

    Returns:
        `UltrasoundFindings` or `MriFindings`.

    Raises:
        LobuleError: A file is missing or damaged, or `study` is not the input of these results.
    """
    directory = Path(directory)
    path = directory / FINDINGS_FILE
    if not path.is_file():
        raise InputError(f"expected a case directory with a {FINDINGS_FILE}; see also load_cohort", directory)
    with wrap_read_errors(path, "findings"):
        data = parse_findings(json.loads(path.read_bytes()), path)
    findings = _load_mri(data, directory) if isinstance(data, MriData) else _load_ultrasound(data, directory)
    if study is None:
        return findings

    study = read(study) if isinstance(study, str | Path) else study
    fingerprint = study.fingerprint if isinstance(study, UltrasoundStudy) else study.compute_fingerprint()
    if check_fingerprint and fingerprint != data.provenance["input_sha256"]:
        raise InputError("study is not the input of these results: its checksum differs", directory)
    if isinstance(findings, UltrasoundFindings) and isinstance(study, UltrasoundStudy):
        grid = findings.mask.grid
        return _attach_ultrasound(
            findings, study.with_spacing(grid.spacing[1] if grid.calibrated else None), directory
        )
    if isinstance(findings, MriFindings) and isinstance(study, MriStudy):
        from lobule.analysis.mri_editing import attach_study

        return attach_study(findings, study)
    raise InputError(f"expected study of modality {data.modality}, found {study.modality}", directory)


def reanalyze_study(
    study: Study,
    directory: Path,
    kinds: Collection[MaskKind],
    models: Models,
    options: MriOptions,
    spacing_mm: float | None,
    user_masks: UserMasks = NO_USER_MASKS,
) -> Findings:
    """Analyze `study` again, and retain the masks of `kinds` from the results in `directory`.

    Retained lesions keep their ids, confidences and sources. `user_masks` take precedence, and `models`
    produce the remaining masks. Everything is measured with `options` and `spacing_mm`.
    """
    kinds = [kind for kind in kinds if kind not in user_masks.kinds]
    if isinstance(study, MriStudy):
        from lobule.analysis.mri import analyze_mri

        with user_masks.as_files() as mask_files:
            return analyze_mri(study, models, options, mask_files, load_findings(directory), kinds)
    if "lesions" not in kinds:
        return analyze_study(study, models, options, (), spacing_mm, user_masks)

    stored = load_findings(directory)
    if not isinstance(stored, UltrasoundFindings):
        raise InputError(f"expected results of modality {study.modality}, found {stored.modality}", directory)
    previous = _attach_ultrasound(stored, study.with_spacing(spacing_mm), directory)
    findings, context = previous, require_study_data(previous.context)
    if context.study.grid.voxel_size_mm != previous.voxel_size_mm:
        for frame in previous.frames:
            labels = context.create_labels(frame.frame)
            if labels.any():
                findings = remeasure_frame(findings, frame.frame, labels, frame.identities, models)
    findings = remeasure_frame(findings, previous.frame, previous.mask.array, previous.identities, models)
    grid, provenance = context.study.grid, findings.provenance.copy()
    provenance["input_sha256"] = study.fingerprint
    provenance["spacing_mm"] = list(grid.spacing) if grid.calibrated else None
    return replace(findings, case=study.name, voxel_size_mm=grid.voxel_size_mm, provenance=provenance)


def _load_mri(data: MriData, directory: Path) -> MriFindings:
    from lobule.io.volumes import read_volume

    def read_mask(kind: MaskKind) -> LabelMap:
        values, layout = read_volume(Source(directory / f"{kind}.nii.gz"))
        return LabelMap(np.ascontiguousarray(values[0, ..., 0]), layout.grid)

    return MriFindings(
        **vars(data),
        mask=read_mask("lesions") if data.provenance.get("dce") else None,
        breast=read_mask("breast"),
        fgt=read_mask("fgt"),
        images=None,
        directory=directory,
    )


def _load_ultrasound(data: UltrasoundData, directory: Path) -> UltrasoundFindings:
    path = directory / ULTRASOUND_MASK_FILE
    _, read_page = open_raster(Source(path))
    labels = read_page(0)
    if labels.ndim != 2:
        raise InputError("expected a grayscale label image, found a color image", path)
    spacing = data.provenance.get("spacing_mm")
    grid = Grid.from_plane(labels.shape, tuple(spacing) if spacing else None)
    return UltrasoundFindings(**vars(data), mask=LabelMap(labels, grid), context=None, directory=directory)


def _attach_ultrasound(
    findings: UltrasoundFindings, study: UltrasoundStudy, directory: Path
) -> UltrasoundFindings:
    labels = findings.mask.array
    expected, actual = (labels.shape, len(findings.frames) or 1), (study.grid.shape, study.frame_count)
    if actual != expected:
        raise InputError(f"expected study with (shape, frame count) {expected}, found {actual}", directory)
    frame_masks: list[dict[int, Patch]] = [{} for _ in range(study.frame_count)]
    # Version 0.1 stored only the reported frame's mask.
    if (path := directory / CINE_MASK_FILE).is_file():
        with wrap_read_errors(path, "cine masks"):
            frame_masks = read_frame_masks(path, study.frame_count)
    frame_masks[findings.frame] = {}
    for lesion_id in np.unique(labels[labels > 0]).tolist():
        box = Box.from_mask(labels == lesion_id)
        frame_masks[findings.frame][lesion_id] = Patch(box, labels[box.slices] == lesion_id)

    pixels = study.frame(findings.frame)
    context = UltrasoundContext(study, pixels, create_scan_mask(to_gray(pixels), study.regions), frame_masks)
    return replace(findings, mask=LabelMap(labels, study.grid), context=context, origin=study.origin)
