"""Edits of a case's masks in memory. Each returns new findings, and leaves its argument unchanged."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, cast, get_args

import numpy as np

from lobule.analysis.findings import Findings, require_study_data
from lobule.analysis.models import Models
from lobule.analysis.mri_findings import MriFindings
from lobule.analysis.ultrasound import remeasure_frame, segment_prompt
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.core.box import Box
from lobule.core.errors import InputError, format_suggestion
from lobule.core.findings import LesionIdentity
from lobule.core.grid import Array
from lobule.core.image import LabelMap
from lobule.core.provenance import MaskKind
from lobule.processing.resampling import resample_image

FindingsT = TypeVar("FindingsT", bound=Findings)

MAX_LESION_ID = 255  # Masks are 8-bit.
SAME_LESION_OVERLAP = 0.5  # Two masks are one lesion if this fraction of the smaller lies in the larger.


def add_lesion(
    findings: FindingsT,
    *,
    point: Sequence[float] | None = None,
    box: Sequence[float] | None = None,
    frame: int | None = None,
    models: Models | None = None,
) -> FindingsT:
    """Segment the lesion at `point` or in `box`, and add it with the id `findings.next_lesion_id`.

    If the new mask mostly coincides with an existing lesion, it replaces that lesion's mask and takes its id.
    Other lesions keep their voxels.

    Args:
        findings: Results that have their study.
        point: (x, y) in pixels for ultrasound; (x, y, z) in LPS mm for MRI.
        box: Two opposite corners, in the same coordinates.
        frame: The index of a cine frame, which becomes the reported one. Default: the reported frame.
        models: The models to use. Default: the bundled ones.

    Raises:
        InputError: The prompt is malformed or outside the image, or no new lesion is found there.
    """
    models = models or Models()
    labels, identities = _get_lesions(findings, frame)
    _check_prompt(point, box, labels.ndim)
    edited: Findings = findings
    if isinstance(findings, UltrasoundFindings):
        study = require_study_data(findings.context).study
        mask, confidence = segment_prompt(
            study,
            findings.frame if frame is None else frame,
            models,
            point=None if point is None else (point[0], point[1]),
            box=None if box is None else Box.from_corners(*box),
        )
    else:
        from lobule.analysis.mri_editing import segment_mri_prompt

        edited, mask, confidence = segment_mri_prompt(cast(MriFindings, findings), models, point, box)

    lesion_id = _find_same_lesion(labels, mask) or max(
        findings.next_lesion_id, max(identities, default=0) + 1
    )
    _check_lesion_id(lesion_id)
    labels = labels.copy()
    labels[labels == lesion_id] = 0
    new_voxels = mask & (labels == 0)
    if not new_voxels.any():
        raise InputError(f"no new lesion was found at {'point' if box is None else 'box'}={box or point}")
    labels[new_voxels] = lesion_id
    identities[lesion_id] = LesionIdentity(None if confidence is None else round(confidence, 3), "prompt")
    return cast(FindingsT, _update_lesions(edited, frame, labels, identities, {lesion_id}, models))


def remove_lesion(
    findings: FindingsT, lesion_id: int, *, frame: int | None = None, models: Models | None = None
) -> FindingsT:
    """Remove the lesion with `lesion_id`. See `add_lesion` for the other parameters.

    Raises:
        InputError: No lesion has that id.
    """
    labels, identities = _get_lesions(findings, frame)
    if lesion_id not in identities:
        raise InputError(f"there is no lesion with id {lesion_id}; the ids are {list(identities)}")
    del identities[lesion_id]
    labels = labels * (labels != lesion_id)
    return cast(FindingsT, _update_lesions(findings, frame, labels, identities, (), models or Models()))


def replace_mask(
    findings: FindingsT,
    kind: MaskKind,
    mask: LabelMap | Array,
    *,
    frame: int | None = None,
    models: Models | None = None,
) -> FindingsT:
    """Replace one mask. See `add_lesion` for the other parameters.

    Args:
        kind: "lesions", or for MRI "breast" or "fgt".
        mask: An array on the grid of the current mask, or a label map, which is resampled to that grid. For
            lesions, value i is the lesion with id i, and an existing lesion keeps its confidence. For the
            other kinds, any value above 0 is foreground, and position decides the side.

    Raises:
        InputError: This case has no such mask, or `mask` has the wrong shape or values.
    """
    if kind not in get_args(MaskKind):
        raise InputError(f"there is no mask kind '{kind}'; {format_suggestion(kind, get_args(MaskKind))}")
    if kind != "lesions":
        from lobule.analysis.mri_editing import replace_anatomy_mask

        if not isinstance(findings, MriFindings):
            raise InputError(f"ultrasound has no '{kind}' mask")
        _check_editable(findings)
        foreground = LabelMap(_convert_to_labels(mask, findings.masks[kind]) > 0, findings.breast.grid)
        return cast(FindingsT, _record_edit(replace_anatomy_mask(findings, kind, foreground), findings, kind))

    old_labels, old_identities = _get_lesions(findings, frame)
    labels = _convert_to_labels(mask, findings.masks[kind])
    lesion_ids = np.unique(labels[labels > 0]).tolist()
    if lesion_ids == [255] and 255 not in old_identities:
        labels, lesion_ids = labels > 0, [1]
    _check_lesion_id(max(lesion_ids, default=0))
    labels = labels.astype(np.uint8)
    is_changed = labels != old_labels
    changed_ids = {*np.unique(labels[is_changed]).tolist(), *np.unique(old_labels[is_changed]).tolist()}
    identities = {}
    for lesion_id in lesion_ids:
        identity = old_identities.get(lesion_id, LesionIdentity(None, "edited"))
        identities[lesion_id] = identity._replace(source="edited") if lesion_id in changed_ids else identity
    return cast(
        FindingsT, _update_lesions(findings, frame, labels, identities, changed_ids, models or Models())
    )


def _get_lesions(findings: Findings, frame: int | None) -> tuple[Array, dict[int, LesionIdentity]]:
    """Return the label array of `frame`, or of the volume, and the identity of each lesion by id."""
    if isinstance(findings, UltrasoundFindings):
        frame_count = len(findings.frames) or 1
        if frame is not None and not 0 <= frame < frame_count:
            raise InputError(f"expected frame from 0 to {frame_count - 1}, found {frame}")
        if frame is not None and frame != findings.frame:
            labels = require_study_data(findings.context).create_labels(frame)
            return labels, findings.frames[frame].identities
    else:
        _check_editable(findings)
    if findings.mask is None:
        raise InputError(f"this case has no lesion mask: {findings.not_run['lesions']}")
    return findings.mask.array, findings.identities


def _update_lesions(
    findings: Findings,
    frame: int | None,
    labels: Array,
    identities: Mapping[int, LesionIdentity],
    changed_ids: Collection[int],
    models: Models,
) -> Findings:
    edited: Findings
    if isinstance(findings, UltrasoundFindings):
        require_study_data(findings.context)
        edited = remeasure_frame(
            findings, findings.frame if frame is None else frame, labels, identities, models
        )
    else:
        from lobule.analysis.mri_editing import replace_lesion_mask

        edited = replace_lesion_mask(cast(MriFindings, findings), labels, identities, changed_ids)
    return _record_edit(edited, findings, "lesions")


def _record_edit(edited: Findings, original: Findings, kind: MaskKind) -> Findings:
    provenance = edited.provenance.copy()
    provenance["edited"] = sorted({kind, *original.provenance.get("edited", ())})
    provenance["last_lesion_id"] = max(original.next_lesion_id, edited.next_lesion_id) - 1
    return replace(edited, case=original.case, provenance=provenance, input_paths=original.input_paths)


def _find_same_lesion(labels: Array, mask: Array) -> int | None:
    """Return the id of the existing lesion that `mask` mostly coincides with, if there is one."""
    overlaps = np.bincount(labels[mask], minlength=2)
    lesion_id = int(overlaps[1:].argmax()) + 1
    smaller_count = min(overlaps.sum(), np.count_nonzero(labels == lesion_id))
    is_same = overlaps[lesion_id] > 0 and overlaps[lesion_id] >= SAME_LESION_OVERLAP * smaller_count
    return lesion_id if is_same else None


def _convert_to_labels(mask: LabelMap | Array, current: LabelMap) -> Array:
    """Return `mask` as an array on the grid of `current`."""
    if isinstance(mask, LabelMap) and mask.grid.ndim == current.grid.ndim == 3:
        array = resample_image(mask, current.grid).array
        if mask.array.any() and not array.any():
            raise InputError("mask lies outside the image")
    else:
        array = mask.array if isinstance(mask, LabelMap) else np.asarray(mask)
    if array.shape != current.grid.shape:
        raise InputError(f"expected mask of shape {current.grid.shape}, found {array.shape}")
    if array.dtype.kind not in "buif" or array.min() < 0 or (array.dtype.kind == "f" and (array % 1).any()):
        raise InputError("expected mask to hold whole numbers from 0")
    return array.astype(np.int32) if array.dtype.kind in "bf" else array


def _check_prompt(point: Sequence[float] | None, box: Sequence[float] | None, ndim: int) -> None:
    if (point is None) == (box is None):
        raise InputError("expected exactly one of point and box")
    for name, values, length in (("point", point, ndim), ("box", box, 2 * ndim)):
        if values is not None and (len(values) != length or not np.isfinite(values).all()):
            unit = "pixels" if ndim == 2 else "LPS millimeters"
            raise InputError(f"expected {name} to be {length} finite numbers in {unit}, found {list(values)}")


def _check_lesion_id(lesion_id: int) -> None:
    if lesion_id > MAX_LESION_ID:
        raise InputError(f"lesion id {lesion_id} exceeds the maximum of {MAX_LESION_ID}")


def _check_editable(findings: Findings) -> None:
    if findings.rejection is not None:
        raise InputError(
            f"this study was rejected ({findings.rejection.code}); analyze it with a breast mask to override"
        )
