"""The analysis of an MRI study: obtain each mask from a model or from the user, then measure."""

from collections.abc import Collection
from importlib import import_module
from typing import NamedTuple

import numpy as np

from lobule.analysis.findings import Findings
from lobule.analysis.models import Model, Models
from lobule.analysis.mri_context import MriContext, RegisteredPhases, get_origin
from lobule.analysis.mri_findings import MriFindings
from lobule.analysis.mri_measurements import create_mri_findings, create_rejected_findings, measure_lesions
from lobule.analysis.quality import check_breast_anatomy
from lobule.analysis.user_masks import NO_USER_MASKS, UserMasks
from lobule.analysis.user_masks_mri import (
    clip_fgt_mask,
    restore_breasts,
    separate_lesions,
    split_breast_mask,
)
from lobule.core.errors import InputError, NotAnImageError
from lobule.core.findings import LesionIdentity
from lobule.core.image import Image, LabelMap
from lobule.core.mri import MriOptions, MriStudy
from lobule.core.parallel import prefetch, run_concurrently
from lobule.core.provenance import MaskKind, Provenance
from lobule.core.version import __version__
from lobule.io.masks.supplied import read_supplied_volume
from lobule.processing.resampling import resample_image
from lobule.tasks.breast_density import Breasts, find_breasts, find_fgt, select_anatomical_volume
from lobule.tasks.dce_lesion import find_study_lesions

MAX_MASK_LEVELS = 8  # A volume with at most this many distinct values is a mask.


class _LesionMasks(NamedTuple):
    """The lesions before they are measured. Without DCE, there are no `phases` and no `labels`."""

    phases: RegisteredPhases | None
    labels: LabelMap | None
    identities: dict[int, LesionIdentity]


def analyze_mri(
    study: MriStudy,
    models: Models,
    options: MriOptions,
    user_masks: UserMasks = NO_USER_MASKS,
    previous: Findings | None = None,
    retained_kinds: Collection[MaskKind] = (),
) -> MriFindings:
    """Segment and measure the breasts, the FGT and, if the study has a usable DCE series, the lesions.

    Args:
        study: The study to analyze.
        models: The models for the masks that are neither supplied nor retained.
        options: The phases, the FTV rule and motion correction.
        user_masks: Mask files to measure in place of the models' masks.
        previous: Earlier results of the same study.
        retained_kinds: The masks to take from `previous`, with their lesions' identities.

    Raises:
        InputError: The study has no T1-weighted volume or no breast, or a mask in `user_masks` is unusable.
    """
    prefetch(lambda: import_module("scipy.ndimage"))  # Its import overlaps the breast network.
    breast_model = models.get("mri-breast")
    series, volume, model_warnings = select_anatomical_volume(breast_model, study)
    warnings: list[str] = list(model_warnings)
    has_dce, task_names = study.has_dce, ["mri-breast"]
    if user_masks.lesions or "lesions" in retained_kinds:
        study.require_phases()
    elif has_dce:
        task_names.append("dce-lesion")
    models.prefetch_graphs(task_names)
    lesion_volume = study.phases[1].volume if has_dce else volume
    origin = get_origin(lesion_volume)
    grids = {"lesions": lesion_volume.grid, "breast": volume.grid, "fgt": volume.grid}
    supplied = {
        kind: read_supplied_volume(path, kind, grids[kind], origin) for kind, path in user_masks.files.items()
    }
    provenance: Provenance = {
        "lobule": __version__,
        "input_sha256": study.compute_fingerprint(),
        "models": {},
        "supplied": list(supplied),
    }
    if previous is not None:
        supplied |= {kind: resample_image(previous.masks[kind], grids[kind]) for kind in retained_kinds}
        _inherit_provenance(provenance, previous, retained_kinds)
    anatomy = volume.load()
    if not has_dce and _is_mask(anatomy):
        raise NotAnImageError("has only a few gray levels, so it is a mask and not a scan", study.location)
    if not supplied and (rejection := check_breast_anatomy(study, anatomy)):
        return create_rejected_findings(study, series, anatomy, rejection, provenance)

    breasts = find_breasts(breast_model, anatomy)
    if previous is not None and "breast" in retained_kinds:
        breasts = restore_breasts(supplied["breast"], previous.density)
    elif "breast" in supplied:
        breasts, breast_warnings = split_breast_mask(supplied["breast"], breasts)
        warnings += breast_warnings
    if not breasts.coarse.array.any():
        cause = f"no breast was found in series {series.number}; this may not be a breast MRI"
        raise InputError(cause, study.location)

    if "fgt" in supplied:
        supplied["fgt"], fgt_warnings = clip_fgt_mask(supplied["fgt"], breasts)
        warnings += fgt_warnings

    def get_fgt() -> LabelMap:
        if "fgt" in supplied:
            return supplied["fgt"]
        return find_fgt(breast_model, anatomy, breasts, series.protocol.fat_suppressed)

    def get_lesions() -> _LesionMasks:
        if "lesions" in supplied:
            identities = previous.identities if previous and "lesions" in retained_kinds else None
            return _adopt_lesions(study, options, breasts, supplied["lesions"], identities)
        if has_dce:
            return _detect_lesions(models.get("dce-lesion"), study, options, breasts)
        return _LesionMasks(None, None, {})

    # Each has serial steps, during which the other uses the idle cores.
    fgt, lesion_masks = run_concurrently(get_fgt, get_lesions)
    phases, labels, identities = lesion_masks
    provenance["models"] |= {name: models.get(name).directory.get_identity() for name in task_names}
    context = MriContext(study, options, series, anatomy, origin, breasts, phases)
    lesions = measure_lesions(context, labels, identities) if labels else []
    return create_mri_findings(context, fgt, labels, lesions, provenance, warnings)


def _adopt_lesions(
    study: MriStudy,
    options: MriOptions,
    breasts: Breasts,
    mask: LabelMap,
    identities: dict[int, LesionIdentity] | None,
) -> _LesionMasks:
    """Take the lesions from `mask`. Without `identities`, they are separated and numbered anew."""
    phases = RegisteredPhases.from_study(study, options, breasts, mask)
    labels = resample_image(mask, phases.grid)
    if identities is None:
        labels = separate_lesions(labels)
        identities = dict.fromkeys(range(1, int(labels.array.max()) + 1), LesionIdentity(None, "supplied"))
    return _LesionMasks(phases, labels, identities)


def _detect_lesions(model: Model, study: MriStudy, options: MriOptions, breasts: Breasts) -> _LesionMasks:
    search = find_study_lesions(model, study, breasts, options)
    identities = {
        lesion_id: LesionIdentity(round(candidate.confidence, 3), "model")
        for lesion_id, candidate in enumerate(search.found, 1)
    }
    return _LesionMasks(
        RegisteredPhases(search.timing, search.images, search.motion), search.labels, identities
    )


def _inherit_provenance(provenance: Provenance, previous: Findings, kinds: Collection[MaskKind]) -> None:
    """Copy into `provenance` what `previous` records about its masks of `kinds`."""
    provenance["supplied"] += [kind for kind in previous.provenance["supplied"] if kind in kinds]
    if edited := [kind for kind in previous.provenance.get("edited", ()) if kind in kinds]:
        provenance["edited"] = edited
    if "lesions" in kinds:
        provenance["models"] = dict(previous.provenance["models"])
        provenance["last_lesion_id"] = previous.next_lesion_id - 1


def _is_mask(image: Image) -> bool:
    return 1 < len(np.unique(image.array[::3, ::7, ::7])) <= MAX_MASK_LEVELS
