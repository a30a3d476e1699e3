"""How a result was produced. The dictionaries are stored in findings.json as they are."""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

from lobule.core.box import Box

MaskKind = Literal["lesions", "breast", "fgt"]


@dataclass(frozen=True)
class Scanner:
    """The device that acquired a study. A value that the files do not state is None."""

    manufacturer: str | None = None
    model: str | None = None
    field_strength_t: float | None = None


class ModelIdentity(TypedDict):
    """A model's name, a checksum of all that affects its results, and a summary of its card."""

    name: str
    sha256: str
    card: dict[str, Any]


class DensityProvenance(TypedDict):
    """The series on which density was measured."""

    series: int
    fat_suppressed: bool | None


class DceProvenance(TypedDict):
    """The DCE phases, counted from 0, which is the pre-contrast phase."""

    series: list[int]
    times_s: list[float | None]
    early: int
    late: int | None
    motion_mm: dict[str, float] | None  # by phase index; None without motion correction
    ftv: dict[str, float]


class Provenance(TypedDict):
    """The version, input, models and settings behind a result."""

    lobule: str
    input_sha256: str
    models: dict[str, ModelIdentity]  # by task
    supplied: list[MaskKind]  # masks that the user supplied in place of a model's
    edited: NotRequired[list[MaskKind]]  # masks that were changed after the analysis
    last_lesion_id: NotRequired[int]  # the highest id ever assigned; recorded by edits
    spacing_mm: NotRequired[list[float] | None]  # ultrasound: (row, column)
    box: NotRequired[Box | None]  # ultrasound: the first box prompt
    density: NotRequired[DensityProvenance]  # MRI
    dce: NotRequired[DceProvenance | None]  # MRI
