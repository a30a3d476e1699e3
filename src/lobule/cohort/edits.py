"""The corrections that a user can request for a case."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lobule.analysis.analyze import Study
from lobule.analysis.findings import Findings
from lobule.analysis.models import Models
from lobule.analysis.user_masks import UserMasks
from lobule.cohort.checksums import hash_value
from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.image import LabelMap
from lobule.core.mri import MriStudy
from lobule.core.provenance import MaskKind
from lobule.io.sources import Source

if TYPE_CHECKING:
    from lobule.datasets.manifest import ManifestRow

MANIFEST_MASK_COLUMNS: dict[MaskKind, str] = {"lesions": "mask", "breast": "breast_mask", "fgt": "fgt_mask"}


@dataclass(frozen=True)
class AddLesion:
    """Segment the lesion at `point` or in `box`: pixels for ultrasound, LPS mm for MRI."""

    point: Sequence[float] | None = None
    box: Sequence[float] | None = None
    frame: int | None = None

    def apply_to(self, findings: Findings, models: Models) -> Findings:
        from lobule.analysis.editing import add_lesion

        return add_lesion(findings, point=self.point, box=self.box, frame=self.frame, models=models)

    @property
    def description(self) -> str:
        name, values = ("box", self.box) if self.point is None else ("point", self.point)
        return f"add lesion at {name} {' '.join(f'{value:g}' for value in values or ())}"


@dataclass(frozen=True)
class RemoveLesion:
    """Remove the lesion with `lesion_id`."""

    lesion_id: int
    frame: int | None = None

    def apply_to(self, findings: Findings, models: Models) -> Findings:
        from lobule.analysis.editing import remove_lesion

        return remove_lesion(findings, self.lesion_id, frame=self.frame, models=models)

    @property
    def description(self) -> str:
        return f"remove lesion {self.lesion_id}"


@dataclass(frozen=True, eq=False)
class ReplaceMask:
    """Replace the mask of `kind`. In a lesion mask, value i is the lesion with id i."""

    kind: MaskKind
    mask: LabelMap | Array
    frame: int | None = None

    def apply_to(self, findings: Findings, models: Models) -> Findings:
        from lobule.analysis.editing import replace_mask

        return replace_mask(findings, self.kind, self.mask, frame=self.frame, models=models)

    @property
    def description(self) -> str:
        return f"edit {self.kind} mask"


Edit = AddLesion | RemoveLesion | ReplaceMask


@dataclass(frozen=True)
class CorrectionRequest:
    """The corrections of one case in one run. They apply in this order: removals, masks, additions.

    Attributes:
        removals: Lesions to remove from the stored results.
        mask_paths: Mask files that replace whole masks.
        additions: Lesions to add.
        is_additive: Keep the model's lesions when a box is added to an ultrasound image.
        manifest_row: The manifest row whose masks replace whole masks.
    """

    removals: Sequence[RemoveLesion] = ()
    mask_paths: Mapping[MaskKind, Path] = field(default_factory=dict)
    additions: Sequence[AddLesion] = ()
    is_additive: bool = False
    manifest_row: "ManifestRow | None" = None

    @property
    def mask_kinds(self) -> list[MaskKind]:
        """The kinds of the masks that are replaced."""
        if (row := self.manifest_row) is None:
            return list(self.mask_paths)
        return [
            kind
            for kind, column in MANIFEST_MASK_COLUMNS.items()
            if column in row.paths or (kind == "lesions" and row.normal)
        ]

    @property
    def paths(self) -> list[Path]:
        """The mask files that are read."""
        row_paths = self.manifest_row.paths if self.manifest_row else {}
        return [*self.mask_paths.values(), *(path for name, path in row_paths.items() if "mask" in name)]

    @property
    def descriptions(self) -> list[str]:
        return [
            *(removal.description for removal in self.removals),
            *(f"supply {kind} mask" for kind in self.mask_kinds),
            *(addition.description for addition in self.additions),
        ]

    def compute_checksum(self) -> str:
        """Return a checksum of the edits and the masks' content, which identifies a repeated request."""
        fingerprints = []
        for path in self.paths:
            with suppress(InputError):  # The case fails when it reads the file.
                fingerprints.append(Source(path).compute_checksum())
        segments = self.manifest_row.segments if self.manifest_row else ()
        return hash_value([self.descriptions, fingerprints, segments])

    def read_masks(self, study: Study) -> UserMasks:
        """Return the masks that replace whole masks of `study`.

        Raises:
            InputError: A mask file is missing or invalid.
        """
        if (row := self.manifest_row) is None:
            return UserMasks(**{str(kind): path for kind, path in self.mask_paths.items()})
        masks: dict[str, Path | LabelMap] = {}
        has_other_masks = any(name.startswith("other_mask") for name in row.paths)
        for kind in self.mask_kinds:
            column = MANIFEST_MASK_COLUMNS[kind]
            if column in row.paths and not row.segments and not has_other_masks:
                masks[kind] = row.paths[column]  # The file's labels keep adjacent lesions separate.
            else:
                grid = _get_mask_grid(study, kind)
                masks[kind] = LabelMap(row.read_mask(grid, column).astype(np.uint8), grid)
        return UserMasks(**masks)


def _get_mask_grid(study: Study, kind: MaskKind) -> Grid:
    if not isinstance(study, MriStudy):
        return study.grid
    return (
        study.require_phases()[1].volume.grid if kind == "lesions" else study.get_anatomical_volume()[1].grid
    )
