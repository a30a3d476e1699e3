"""An MRI study: its series with their roles, and the DCE phases in time order. Pixels load on demand."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self, get_args

from lobule.core.errors import InputError, format_suggestion
from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.core.limits import require_pixel_size
from lobule.core.provenance import Scanner

Role = Literal["dce", "t1", "t2", "dwi", "adc", "derived", "localizer", "segmentation", "ultrasound", "other"]
ROLES: tuple[Role, ...] = get_args(Role)
IMAGE_ROLES: tuple[Role, ...] = ("dce", "t1", "t2", "dwi", "adc")  # The roles whose volumes are analyzed.
PhaseScale = Literal["check", "restore", "keep"]
# For each letter of an orientation code: the LPS axis, and the direction along it.
AXIS_CODES = {"L": (0, 1), "R": (0, -1), "P": (1, 1), "A": (1, -1), "S": (2, 1), "I": (2, -1)}


@dataclass(frozen=True, eq=False)
class Volume:
    """One 3D acquisition.

    Attributes:
        read: Returns the slices with the given indices, with the scanner's rescaling applied.
        series: The number of its series.
        clocks: Its start time in seconds by each clock in the files, the most reliable first.
        duration: The acquisition duration in seconds that the files state.
        acquisition: Its AcquisitionNumber.
        headers: The headers of its DICOM images, by slice index; empty for other formats.
    """

    grid: Grid
    read: Callable[[Sequence[int]], Array]
    series: int
    clocks: Mapping[str, float] = field(default_factory=dict)
    duration: float | None = None
    acquisition: int | None = None
    b_value: float | None = None
    headers: Mapping[int, Any] = field(default_factory=dict, repr=False)

    def load(self) -> Image:
        """Read all slices."""
        return Image(self.read(range(self.grid.shape[0])), self.grid)


@dataclass(frozen=True)
class Protocol:
    """The parameters that determine image contrast. Times are in milliseconds, and None is unknown."""

    repetition_time: float | None = None
    echo_time: float | None = None
    flip_angle: float | None = None
    sequence: str = ""
    spin_echo: bool = False
    fat_suppressed: bool | None = None
    water_only: bool = False  # A Dixon water image.
    reconstruction: frozenset[str] = frozenset()  # Markers of filters and corrections, such as NORM or ND.


@dataclass(frozen=True, eq=False)
class Series:
    """A DICOM series, or one NIfTI, NRRD or MHA file.

    Attributes:
        reason: The evidence for `role`.
        problem: Why `volumes` cannot be read; None if they can.
        has_fixed_role: The user, a manifest or a sidecar gave `role`, so the pixels do not change it.
        post_contrast: There is positive evidence that the first volume was acquired after injection.
    """

    number: int
    description: str
    role: Role
    reason: str
    image_count: int
    volumes: Sequence[Volume] = ()
    protocol: Protocol = Protocol()
    problem: str | None = None
    notes: Sequence[str] = ()
    has_fixed_role: bool = False
    frame_of_reference: str = ""
    post_contrast: bool = False


@dataclass(frozen=True, eq=False)
class Phase:
    """A DCE volume, with the seconds from injection to the middle of its acquisition if they are known."""

    volume: Volume
    time: float | None


@dataclass(frozen=True, eq=False)
class MriStudy:
    """One examination of one patient.

    Attributes:
        patient: A number that studies of one patient share when they are read together.
        phases: The last pre-contrast volume, then the post-contrast volumes.
        baselines: Any earlier pre-contrast volumes.
        dce_problem: Why the DCE series cannot be used; None if it can, or if there is none.
        location: The path of its file or directory, which may contain the patient's name.
        sources: Its image files.
        pre_frames: The number of pre-contrast DCE volumes according to file names or a sidecar.
        is_mri: False for a DICOM study that has only other modalities.
        body_part: BodyPartExamined of its T1-weighted series in upper case, or empty.
        patient_id: DICOM PatientID. Like `study_uid`, `date` and `time`, it is never written to results.
        date: StudyDate, as YYYYMMDD.
        time: StudyTime, as HHMMSS. Visits sort by `(date, time)`.
    """

    modality: ClassVar[str] = "mri"

    name: str
    series: Sequence[Series]
    patient: int = 1
    phases: Sequence[Phase] = ()
    baselines: Sequence[Phase] = ()
    dce_problem: str | None = None
    warnings: Sequence[str] = ()
    location: str = ""
    sources: Sequence[Any] = field(default=(), repr=False)
    pre_frames: int | None = None
    is_mri: bool = True
    scanner: Scanner = field(default_factory=Scanner)
    body_part: str = ""
    patient_id: str = field(default="", repr=False)
    study_uid: str = field(default="", repr=False)
    date: str = field(default="", repr=False)
    time: str = field(default="", repr=False)

    def __repr__(self) -> str:
        roles = ", ".join(f"{series.number}: {series.role}" for series in self.series)
        return f"<MriStudy {self.name} with {len(self.phases)} DCE phases; series {roles}>"

    @property
    def from_dicom(self) -> bool:
        """Whether the volumes were read from DICOM files."""
        return any(volume.headers for series in self.series for volume in series.volumes)

    @property
    def only_computed(self) -> bool:
        """Whether every series is a mask or a derived image, such as a subtraction."""
        return all(series.role in ("segmentation", "derived") for series in self.series)

    @property
    def has_dce(self) -> bool:
        """Whether `phases` can be analyzed."""
        return bool(self.phases) and not self.dce_problem

    @property
    def has_timing(self) -> bool:
        """Whether the study has DCE phases, and the time of each is known."""
        return bool(self.phases) and all(phase.time is not None for phase in self.phases)

    def require_phases(self) -> Sequence[Phase]:
        """Return `phases`.

        Raises:
            InputError: The study has no usable DCE series.
        """
        if not self.has_dce:
            absent = "no DCE series was found; `lobule inspect` shows each role, and --role N=dce sets one"
            raise InputError(self.dce_problem or absent, self.location or None)
        return self.phases

    def get_anatomical_volume(self) -> tuple[Series, Volume]:
        """Return the pre-contrast DCE volume, or else the best other T1-weighted one, with its series.

        Raises:
            InputError: The study has no readable T1-weighted volume.
        """
        candidates = [*self.get_usable_series("dce"), *self.get_usable_series("t1")]
        if self.has_dce:
            volume = self.phases[0].volume
            return next(series for series in candidates if volume in series.volumes), volume
        if not candidates:
            problems = [
                f"series {series.number}: {series.problem}"
                for series in self.series
                if series.problem and series.role in ("dce", "t1")
            ]
            absent = "no T1 or DCE series; `lobule inspect` shows each role, and --role N=t1 sets one"
            raise InputError("; ".join(problems) or absent, self.location or None)
        best = min(candidates, key=lambda series: (series.post_contrast, series.role != "t1", series.number))
        return best, best.volumes[0]

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of each volume's geometry and middle slice, which ignores how files are named."""
        digests = []
        for volume in (volume for series in self.series if not series.problem for volume in series.volumes):
            middle = volume.read([volume.grid.shape[0] // 2])
            digests.append(hashlib.sha256(volume.grid.affine.round(2).tobytes() + middle.tobytes()).digest())
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()

    def get_usable_series(self, role: Role) -> list[Series]:
        """Return the series with `role` whose volumes can be read."""
        return [
            series for series in self.series if series.role == role and series.volumes and not series.problem
        ]


@dataclass(frozen=True)
class MriReadOptions:
    """What the user states about a study where its files are ambiguous.

    Attributes:
        roles: The role of each series number.
        b_values: The b-values of each series number, in volume order.
        pre_frames: The number of leading DCE volumes that are pre-contrast.
        fill_gaps: Use series that lack slices.
        voxel_size_mm: The spacing along the three axes of a file whose header has none.
        orientation: The direction in which each of those axes increases, such as "RAS", for a file whose
            header has none.
        fat_suppressed: Whether the DCE series, or else the T1 series, is fat-suppressed.
        phase_scale: For DCE phases that differ in intensity scale: "check" refuses them, "restore" rescales
            them by non-enhancing tissue, and "keep" uses them as stored.

    Raises:
        InputError: A value is invalid.
    """

    roles: Mapping[int, Role] = field(default_factory=dict)
    b_values: Mapping[int, Sequence[float]] = field(default_factory=dict)
    pre_frames: int | None = None
    fill_gaps: bool = False
    voxel_size_mm: Sequence[float] | None = None
    orientation: str | None = None
    fat_suppressed: bool | None = None
    phase_scale: PhaseScale = "check"

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Select the options from the `locals()` of a function that has a parameter for each field.

        An argument of None takes the field's default.
        """
        values = {option.name: arguments[option.name] for option in fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None})

    def __post_init__(self) -> None:
        for role in self.roles.values():
            if role not in ROLES:
                raise InputError(f"there is no role '{role}'; {format_suggestion(role, ROLES)}")
        if self.voxel_size_mm is not None:
            if len(self.voxel_size_mm) != 3:
                raise InputError(f"voxel_size_mm is {list(self.voxel_size_mm)}; expected three numbers")
            require_pixel_size(self.voxel_size_mm)
        if self.orientation is not None:
            axes = [AXIS_CODES.get(letter, (-1, 0))[0] for letter in self.orientation.upper()]
            if sorted(axes) != [0, 1, 2]:
                raise InputError(
                    f"orientation is '{self.orientation}'; expected one letter each of L/R, A/P and S/I, "
                    "in the order of the file's axes, such as RAS"
                )
        if self.phase_scale not in get_args(PhaseScale):
            suggestion = format_suggestion(self.phase_scale, get_args(PhaseScale))
            raise InputError(f"phase_scale is '{self.phase_scale}'; {suggestion}")


@dataclass(frozen=True)
class MriOptions:
    """The settings of an MRI analysis. `early` and `late` are phase indices; None selects them by time."""

    early: int | None = None
    late: int | None = None
    min_neighbors: int = 4
    correct_motion: bool = True
