"""Applying mask files that were edited inside a case directory."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from lobule.analysis.case_files import MASK_FILES
from lobule.analysis.editing import replace_mask
from lobule.analysis.findings import Findings, require_study_data
from lobule.analysis.models import Models
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.cohort.corrections import unpack_snapshot
from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.io.masks.supplied import read_supplied_frames, read_supplied_volume
from lobule.processing.components import create_label_array, find_components


def apply_edited_masks(
    findings: Findings, edited_masks: Mapping[str, bytes], frame_index: int | None, models: Models
) -> Findings:
    """Return `findings` with the masks in `edited_masks`. Lesions that remain keep their ids and confidences.

    Args:
        findings: The results before the edit, with their study.
        edited_masks: The content of each edited file, by name.
        frame_index: The cine frame that lesions.png belongs to.
        models: The models that describe lesions.

    Raises:
        InputError: A file is not a valid mask of this case.
    """
    with unpack_snapshot(edited_masks) as directory:
        for name in edited_masks:
            try:
                findings = _apply_mask_file(findings, directory / name, frame_index, models)
            except InputError as error:
                cause = f"{name} was edited in place and is invalid ({error.cause}); repair or delete it"
                raise InputError(cause) from error
    provenance = findings.provenance.copy()
    provenance["supplied"] = list(
        dict.fromkeys([*provenance["supplied"], *map(MASK_FILES.__getitem__, edited_masks)])
    )
    return replace(findings, provenance=provenance)


def _apply_mask_file(findings: Findings, path: Path, frame_index: int | None, models: Models) -> Findings:
    kind = MASK_FILES[path.name]
    if isinstance(findings, UltrasoundFindings):
        context = require_study_data(findings.context)
        (labels,) = read_supplied_frames(path, context.study).values()
        patches = [
            patch for value in range(1, int(labels.max()) + 1) for patch in find_components(labels == value)
        ]
        if len(patches) > np.iinfo(np.uint8).max:
            raise InputError(f"it has {len(patches)} separate components")
        lesions = create_label_array(patches, labels.shape)
        previous = context.create_labels(frame_index or 0)
    else:
        from lobule.analysis.user_masks_mri import separate_lesions

        if kind not in findings.masks:
            raise InputError(f"the case no longer has a {kind} mask")
        mask = read_supplied_volume(path, kind, findings.masks[kind].grid, None)
        if kind != "lesions":
            return replace_mask(findings, kind, mask, models=models)
        lesions, previous = separate_lesions(mask).array, findings.masks[kind].array
    labels = match_lesion_ids(lesions, previous, findings.next_lesion_id)
    return replace_mask(findings, kind, labels, frame=frame_index, models=models)


def match_lesion_ids(labels: Array, previous: Array, next_id: int) -> Array:
    """Give each lesion in `labels` the id in `previous` that it overlaps most, or else a new id."""
    is_shared = (labels > 0) & (previous > 0)
    pairs, counts = np.unique(np.stack([labels[is_shared], previous[is_shared]]), axis=1, return_counts=True)
    ids = np.zeros(int(labels.max()) + 1, np.int32)
    for label, previous_id in pairs.T[np.argsort(-counts, kind="stable")]:
        if not ids[label] and previous_id not in ids:
            ids[label] = previous_id
    unmatched = [label for label in np.unique(labels[labels > 0]) if not ids[label]]
    ids[unmatched] = max(next_id, int(previous.max()) + 1) + np.arange(len(unmatched))
    return ids[labels]
