"""The results of an analysis as plain data. Every output is written from these types."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, NamedTuple, get_args

from lobule.core.box import Box
from lobule.core.descriptors import LesionDescriptors
from lobule.core.grid import Unit
from lobule.core.provenance import Provenance, Scanner
from lobule.core.ultrasound import Side
from lobule.core.warnings import get_warning_code

FINDINGS_FORMAT = 1

Point = tuple[float, float]  # (x, y) in pixels, with (0, 0) at the center of the top left pixel
Line = tuple[Point, Point]
Status = Literal["ok", "partial", "rejected"]
LesionSource = Literal["model", "prompt", "supplied", "edited"]
QualityCode = Literal[
    "fat_suppression_failed",
    "unknown_fat_suppression",
    "residual_motion",
    "asymmetry",
    "post_contrast_density",
    "negative_bpe",
    "unknown_timing",
    "not_breast_mri",
]
QUALITY_CODES: tuple[QualityCode, ...] = get_args(QualityCode)


class LesionIdentity(NamedTuple):
    """The attributes of a lesion that cannot be measured from its mask, and that edits preserve."""

    confidence: float | None
    source: LesionSource


@dataclass(frozen=True)
class Lesion:
    """An ultrasound lesion. Lengths are in `unit`, and `area` is in its square."""

    id: int  # the lesion's value in the mask; ids have gaps after a removal
    side: Side | None
    confidence: float | None  # None if the user supplied the mask
    unit: Unit
    long_axis: float
    short_axis: float
    area: float
    depth: float
    angle_to_skin: float
    orientation: Literal["parallel", "not parallel"]
    cut_off: bool
    box: Box
    long_axis_ends: Line
    short_axis_ends: Line
    malignancy: float | None = None  # a research score from 0 to 1
    descriptors: LesionDescriptors | None = None
    source: LesionSource = "model"


@dataclass(frozen=True)
class FrameFindings:
    """The lesions in one frame of a cine loop, counted from 0."""

    frame: int
    lesions: list[Lesion]
    interpolated: bool = False  # The frame was not segmented; its masks come from the adjacent frames.

    @property
    def identities(self) -> dict[int, LesionIdentity]:
        """The identity of each lesion, by id."""
        return _get_identities(self.lesions)


@dataclass(frozen=True)
class Kinetics:
    """A lesion's enhancement over time. `ser`, `delayed`, `shares` and `worst` require a late phase."""

    curve: list[float]  # percent enhancement of the lesion's mean signal, in each phase
    pe: float
    initial: str
    ser: float | None = None
    delayed: str | None = None
    shares: dict[str, float] | None = None  # the fraction of voxels with each delayed curve type
    worst: str | None = None


@dataclass(frozen=True, kw_only=True)
class MriLesion:
    """An enhancing lesion. Positions are in LPS millimeters."""

    id: int  # the lesion's value in the mask; ids have gaps after a removal
    side: Side
    confidence: float | None  # None if the user supplied the mask
    unit: Unit = "mm"
    long_axis: float
    short_axis: float
    volume_ml: float
    centroid_mm: list[float]
    box_mm: list[float]
    kinetics: Kinetics
    ftv_ml: float | None
    ftv_washout_ml: float | None  # SER above 0.9, as in the I-SPY trials
    adc: float | None  # 10⁻³ mm²/s
    source: LesionSource = "model"


@dataclass(frozen=True)
class Density:
    """The volumes, percent density and BPE of one breast. `flags` gives the reason for each None."""

    breast_ml: float | None
    fgt_ml: float | None
    percent: float | None
    bpe: float | None
    flags: list[str]


@dataclass(frozen=True)
class QualityFlag:
    """A failed quality check. `fields` names the affected results; `side` is None for the whole study."""

    code: QualityCode
    message: str
    side: Side | None
    fields: list[str]


@dataclass(frozen=True)
class Rejection:
    """Why an input was not analyzed."""

    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class FindingsData:
    """The content of findings.json that both modalities share. docs/findings.md gives the schema."""

    format: int = FINDINGS_FORMAT
    case: str
    modality: str
    status: Status = "ok"
    rejection: Rejection | None = None
    lesions: Sequence[Lesion | MriLesion]
    density: dict[Side, Density] = field(default_factory=dict)
    ftv_ml: float | None = None
    flags: Sequence[str]
    quality: list[QualityFlag] = field(default_factory=list)
    warnings: list[str]  # `WarningMessage`s
    not_run: dict[str, str] = field(default_factory=dict)  # the reason for each skipped step
    scanner: Scanner = field(default_factory=Scanner)
    voxel_size_mm: list[float] | None = None  # (column, row) or (column, row, slice); None if uncalibrated
    provenance: Provenance

    @property
    def warning_codes(self) -> list[str]:
        """The code of each entry of `warnings`."""
        return [get_warning_code(warning) for warning in self.warnings]

    @property
    def identities(self) -> dict[int, LesionIdentity]:
        """The identity of each lesion, by id."""
        return _get_identities(self.lesions)

    @property
    def next_lesion_id(self) -> int:
        """The id that the next added lesion gets. The id of a removed lesion is not reused."""
        return 1 + max([self.provenance.get("last_lesion_id", 0), *(lesion.id for lesion in self.lesions)])

    def to_dict(self) -> dict[str, Any]:
        """Return the content of findings.json."""
        content = {}
        # Subclasses declare the fields that hold pixels with `compare=False`.
        for name in (data_field.name for data_field in fields(self) if data_field.compare):
            content[name] = getattr(self, name)
            if name == "warnings":
                content["warning_codes"] = self.warning_codes
        return json.loads(json.dumps(content, default=asdict))


@dataclass(frozen=True, kw_only=True)
class UltrasoundData(FindingsData):
    """The content of findings.json for an ultrasound image or cine loop."""

    lesions: list[Lesion]
    frame: int  # the index of the frame that `lesions` and the mask describe
    frames: list[FrameFindings]  # every frame of a cine loop; empty for a still image
    scan_areas: list[Box]


@dataclass(frozen=True, kw_only=True)
class MriData(FindingsData):
    """The content of findings.json for an MRI study."""

    lesions: list[MriLesion]


def _get_identities(lesions: Sequence[Lesion | MriLesion]) -> dict[int, LesionIdentity]:
    return {lesion.id: LesionIdentity(lesion.confidence, lesion.source) for lesion in lesions}
