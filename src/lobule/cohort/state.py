"""What a case directory holds of the user's work: corrections, and masks that were edited in place."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lobule.analysis.case_files import (
    CHECKSUMS_FILE,
    CINE_MASK_FILE,
    FINDINGS_FILE,
    MASK_FILES,
    ULTRASOUND_MASK_FILE,
)
from lobule.cohort.corrections import CorrectionHistory, Snapshot
from lobule.cohort.run_log import RunRecord
from lobule.core.box import Box
from lobule.core.errors import LobuleError, OutputError
from lobule.core.findings import FINDINGS_FORMAT
from lobule.core.formats import require_format
from lobule.core.provenance import MaskKind
from lobule.models.store import compute_checksum

# The measurements in findings.json are rounded, so a mask that agrees with them differs by up to this.
LESION_TOLERANCE = 0.006  # ml, or mm² or pixels
BREAST_TOLERANCE_ML = 0.06


@dataclass(frozen=True)
class CaseState:
    """The stored results of a case.

    Attributes:
        snapshot: The last revision, or else the case directory's files.
        findings: The parsed findings.json of `snapshot`.
        retained_kinds: The masks that a new analysis must not replace.
        edited_masks: The mask files that were edited in place since `snapshot`, by name.
        is_consistent: Whether the masks of `snapshot` are the ones that its findings describe.
        is_published: Whether the case directory's findings.json is that of `snapshot`.
        is_external: Whether `Findings.save` wrote `snapshot` over the cohort's results.
    """

    snapshot: Snapshot
    findings: Mapping[str, Any]
    retained_kinds: Sequence[MaskKind]
    edited_masks: Mapping[str, bytes]
    is_consistent: bool = True
    is_published: bool = True
    is_external: bool = False

    @property
    def has_corrections(self) -> bool:
        return bool(self.retained_kinds or self.edited_masks)


def read_case_state(directory: Path, record: RunRecord | None, is_accepted: bool) -> CaseState | None:
    """Return the state of the case in `directory`, or None if it has no results.

    Args:
        directory: The case directory.
        record: The case's record, whose checksums reveal edits.
        is_accepted: Whether a reviewer accepted the case, which retains all of its masks.

    Raises:
        OutputError: The correction history is corrupt, or a file has a later format.
    """
    history = CorrectionHistory(directory)
    head = history.read_snapshot() if history.revisions else None
    known_checksums = record.checksums if record else {}
    files = _read_files(directory, [FINDINGS_FILE])
    disk_findings = parse_stored_findings(files.get(FINDINGS_FILE), directory)
    findings = parse_stored_findings(head[FINDINGS_FILE], directory) if head else disk_findings
    if findings is None:
        return None
    mask_names = _list_mask_names(disk_findings or findings)
    files |= _read_files(directory, [*mask_names, CINE_MASK_FILE])

    changed_names = [
        name
        for name in (FINDINGS_FILE, *mask_names)
        if name in files and compute_checksum(files[name]) not in known_checksums.get(name, ())
    ]
    edited_names = [name for name in changed_names if name != FINDINGS_FILE]
    is_external = False
    if edited_names and FINDINGS_FILE in changed_names and disk_findings is not None:
        checksums = {name: compute_checksum(content) for name, content in files.items()}
        saved_checksums = _read_saved_checksums(directory)
        is_saved = saved_checksums.get(FINDINGS_FILE) == checksums[FINDINGS_FILE]
        if is_saved:
            edited_names = [name for name in edited_names if saved_checksums.get(name) != checksums[name]]
        else:
            # Version 0.1 recorded no checksums, so the measurements are the only evidence.
            edited_names = [
                name for name in edited_names if not _matches_findings(directory / name, disk_findings)
            ]
        is_external = bool(known_checksums) and (is_saved or not edited_names)
    if head and not is_external:
        edited_masks = {name: files[name] for name in edited_names if files[name] != head.get(name)}
        is_published = all(files.get(name) == content for name, content in head.items())
        kinds = _list_retained_kinds(findings, is_accepted)
        return CaseState(head, findings, kinds, edited_masks, is_published=is_published)

    findings = disk_findings or findings
    # Corrections are committed before files are replaced, so a pending record without them had none.
    is_interrupted = record is not None and bool(known_checksums) and not record.findings and not is_external
    return CaseState(
        files,
        findings,
        [] if is_interrupted else _list_retained_kinds(findings, is_accepted),
        {name: files[name] for name in edited_names},
        is_consistent=not (is_interrupted or edited_names) and all(name in files for name in mask_names),
        is_external=is_external,
    )


def parse_stored_findings(content: bytes | None, directory: Path) -> dict[str, Any] | None:
    """Return the content of a findings.json, or None if it is not Lobule's.

    Raises:
        OutputError: It has a later format.
    """
    with suppress(ValueError, LookupError, TypeError):
        findings = dict(json.loads(content or b""))
        if findings["provenance"]["input_sha256"] is not None:
            require_format(findings, "findings", FINDINGS_FORMAT, directory, OutputError)
            return findings
    return None


def list_corrected_kinds(provenance: Mapping[str, Any]) -> list[MaskKind]:
    """Return the kinds of the masks that the user supplied, edited or prompted."""
    kinds = {*provenance["supplied"], *provenance.get("edited", ())}
    if provenance.get("box"):
        kinds.add("lesions")
    return sorted(kinds)


def _list_retained_kinds(findings: Mapping[str, Any], is_accepted: bool) -> list[MaskKind]:
    if is_accepted and not findings.get("rejection"):
        return [MASK_FILES[name] for name in _list_mask_names(findings)]
    return list_corrected_kinds(findings["provenance"])


def _list_mask_names(findings: Mapping[str, Any]) -> list[str]:
    """Return the names of the case's editable mask files, in the order in which edits of them apply."""
    if findings["modality"] != "mri":
        return [ULTRASOUND_MASK_FILE]
    has_lesion_mask = bool(findings["provenance"].get("dce"))
    return ["breast.nii.gz", "fgt.nii.gz", *(["lesions.nii.gz"] if has_lesion_mask else [])]


def _read_files(directory: Path, names: Sequence[str]) -> dict[str, bytes]:
    files = {}
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError):
            if content := (directory / name).read_bytes():
                files[name] = content
    return files


def _read_saved_checksums(directory: Path) -> dict[str, str]:
    """Return the checksums that `Findings.save` recorded in `directory`."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((directory / CHECKSUMS_FILE).read_bytes()))
    return {}


def _matches_findings(path: Path, findings: Mapping[str, Any]) -> bool:
    """Return whether the mask file at `path` has the sizes that `findings` states."""
    from lobule.io.raster import open_raster
    from lobule.io.sources import Source
    from lobule.io.volumes import read_volume

    try:
        if path.name == ULTRASOUND_MASK_FILE:
            return _matches_ultrasound_lesions(open_raster(Source(path))[1](0), findings)
        values, layout = read_volume(Source(path))
    except LobuleError:
        return False
    labels, counts = np.unique(values[values != 0], return_counts=True)
    volumes_ml = dict(zip(labels.tolist(), counts * layout.grid.voxel_ml, strict=True))
    if (kind := MASK_FILES[path.name]) == "lesions":
        expected = {lesion["id"]: lesion["volume_ml"] for lesion in findings["lesions"]}
        return volumes_ml.keys() == expected.keys() and all(
            abs(volumes_ml[label] - expected[label]) <= LESION_TOLERANCE for label in expected
        )
    for label, side in ((1, "right"), (2, "left")):
        expected_ml = findings["density"].get(side, {}).get(f"{kind}_ml")
        if expected_ml is not None and abs(volumes_ml.get(label, 0) - expected_ml) > BREAST_TOLERANCE_ML:
            return False
    return volumes_ml.keys() <= {1, 2}


def _matches_ultrasound_lesions(labels: Any, findings: Mapping[str, Any]) -> bool:
    lesions = {lesion["id"]: lesion for lesion in findings["lesions"]}
    if labels.ndim != 2 or set(np.unique(labels[labels > 0]).tolist()) != lesions.keys():
        return False
    spacing = findings["provenance"].get("spacing_mm")
    for lesion_id, lesion in lesions.items():
        mask = labels == lesion_id
        if list(Box.from_mask(mask)) != lesion["box"]:
            return False
        # The panels of a split screen can have pixel sizes that findings.json does not state.
        is_size_known = lesion["unit"] == "px" or (spacing and len(findings["scan_areas"]) == 1)
        area = np.count_nonzero(mask) * (np.prod(spacing) if spacing else 1)
        if is_size_known and abs(area - lesion["area"]) > LESION_TOLERANCE:
            return False
    return True
