"""Studies from images that are already in memory."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import LPS_TO_RAS, Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.core.limits import PIXELS, find_volume_problem
from lobule.core.mri import MriReadOptions, MriStudy, PhaseScale, Role, Series, Volume
from lobule.core.ultrasound import UltrasoundStudy
from lobule.processing.intensity import to_8bit

NIFTI_UNIT_MM = {"meter": 1000.0, "micron": 0.001}


@runtime_checkable
class SitkImage(Protocol):
    """A `SimpleITK.Image`, recognized without importing SimpleITK."""

    def GetDirection(self) -> Any: ...
    def GetOrigin(self) -> Any: ...
    def GetSpacing(self) -> Any: ...
    def GetDimension(self) -> Any: ...
    def GetNumberOfComponentsPerPixel(self) -> Any: ...


@runtime_checkable
class NibabelImage(Protocol):
    """A nibabel image, recognized without importing nibabel. `nibabel.load` declares no more than this."""

    @property
    def header(self) -> Any: ...
    def to_filename(self, filename: Any) -> None: ...


ImageLike: TypeAlias = Image | SitkImage | NibabelImage
MaskLike: TypeAlias = ImageLike | Array


def create_ultrasound_study(image: Array | ImageLike, spacing_mm: float | None = None) -> UltrasoundStudy:
    """Wrap one ultrasound image as a study.

    Args:
        image: An array of (rows, columns) gray levels or (rows, columns, 3 or 4) RGB or RGBA, or a 2D
            SimpleITK or nibabel image. Floats from 0 to 1 are scaled to 0 to 255; other types are converted
            as for a file.
        spacing_mm: The pixel size, if `image` has none. Without either, lengths are in pixels.

    Raises:
        InputError: `image` has another shape, or is not numeric.
    """
    pixels, spacing = (image, None) if isinstance(image, np.ndarray) else _extract_plane(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))) or not pixels.size:
        raise InputError(
            "expected an ultrasound array of shape (rows, columns) or (rows, columns, 3), "
            f"found {pixels.shape}; for MRI, use lobule.create_mri_study"
        )
    if pixels.dtype.kind not in "buif":
        raise InputError(f"expected an array of real numbers, found dtype {pixels.dtype}")
    PIXELS.require(pixels.shape[0] * pixels.shape[1])
    pixels = pixels if pixels.ndim == 2 else pixels[..., :3]
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    # Copy, so that the caller's later writes do not change the study.
    frame = to_8bit(pixels).copy()
    fingerprint = hashlib.sha256(repr(frame.shape).encode() + frame.tobytes()).hexdigest()
    study = UltrasoundStudy(Grid.from_plane(frame.shape, spacing), lambda _: frame, fingerprint=fingerprint)
    return study.with_spacing(spacing_mm)


def create_mri_study(
    phases: ImageLike | Sequence[ImageLike],
    times_s: Sequence[float | None] | None = None,
    t1: ImageLike | None = None,
    *,
    name: str = "study",
    fat_suppressed: bool | None = None,
    phase_scale: PhaseScale = "check",
) -> MriStudy:
    """Create an MRI study for `analyze`, `ftv` or `change` from SimpleITK or nibabel images.

    Args:
        phases: The DCE volumes in time order, starting with the pre-contrast one, or one 4D image. With one
            volume or none, only density is measured.
        times_s: The seconds from injection to the middle of each phase: 0, negative or None before contrast.
            Without them, the first and last post-contrast phases are the early and late ones.
        t1: A pre-contrast T1-weighted volume, usually without fat suppression.
        name: The case name in the results.
        fat_suppressed: As for `read`.
        phase_scale: As for `read`.

    Raises:
        LobuleError: An image is not a volume or has no geometry, or `times_s` does not match `phases`.
    """
    from lobule.io.discovery import complete_study
    from lobule.io.mri.timing import STATED_CLOCK

    options = MriReadOptions(fat_suppressed=fat_suppressed, phase_scale=phase_scale)
    images = list(phases) if isinstance(phases, list | tuple) else [phases]
    volumes = [volume for image in images for volume in _extract_volumes(image)]
    role: Role = "dce" if len(volumes) > 1 else "t1"
    series = [_create_series(volume, number, role) for number, volume in enumerate(volumes, 1)]
    if t1 is not None:
        series.append(_create_series(_extract_volumes(t1)[0], len(series) + 1, "t1"))
    if not series:
        raise InputError("expected at least one volume in phases or t1")
    if times_s is None or role != "dce":
        return complete_study(MriStudy(name, series, pre_frames=1), options)

    times = [None if time is None else float(time) for time in times_s]
    pre_count = max(1, sum(time is None or time <= 0 for time in times))
    post_times = [time or 0 for time in times[pre_count:]]
    if len(times) != len(volumes) or not post_times or not all(a < b for a, b in pairwise([0, *post_times])):
        raise InputError(
            f"expected times_s to hold {len(volumes)} increasing times, above 0 after contrast; found {times}"
        )
    # The clocks let the reader treat the timing as known. The exact times are set afterwards.
    series[: len(times)] = [
        replace(item, volumes=[replace(item.volumes[0], clocks={STATED_CLOCK: time or 0.0})])
        for item, time in zip(series, times, strict=False)
    ]
    study = complete_study(MriStudy(name, series, pre_frames=pre_count), options)
    return replace(
        study, phases=[replace(phase, time=times[phase.volume.series - 1]) for phase in study.phases]
    )


def convert_mask(mask: MaskLike) -> LabelMap:
    """Convert an in-memory mask to a label map.

    Raises:
        InputError: `mask` is a 3D array, which has no geometry, or not an image.
    """
    if isinstance(mask, np.ndarray):
        if mask.ndim != 2:
            raise InputError(
                f"expected a 2D mask array, found shape {mask.shape}; "
                "for MRI, pass a SimpleITK or nibabel image"
            )
        return LabelMap(mask, Grid.from_plane(mask.shape))
    array, affine = _extract_array(mask)
    return LabelMap(array, Grid(array.shape, affine))


def _extract_array(image: object) -> tuple[Array, Array]:
    """Return the values in ([time,] [slices,] rows, columns[, components]) order, and the LPS affine."""
    if isinstance(image, Image):
        return image.array, image.grid.affine
    if isinstance(image, SitkImage):
        import SimpleITK as sitk

        dimension, affine = image.GetDimension(), np.eye(4)
        count = min(dimension, 3)
        axes = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
        affine[:count, :count] = axes[:count, :count]
        affine[:count, 3] = image.GetOrigin()[:count]
        return sitk.GetArrayFromImage(image), affine
    nifti: Any = image
    if not isinstance(image, NibabelImage) or getattr(image, "affine", None) is None:
        raise InputError(
            f"expected a SimpleITK image, or a nibabel image with an affine; found {type(image)}"
        )
    unit = nifti.header.get_xyzt_units()[0] if hasattr(nifti.header, "get_xyzt_units") else "mm"
    scale = np.diag([NIFTI_UNIT_MM.get(unit, 1.0)] * 3 + [1.0])
    array = np.asarray(nifti.dataobj).T
    return array.astype(array.dtype.newbyteorder("="), order="C"), scale @ LPS_TO_RAS @ nifti.affine


def _extract_plane(image: ImageLike) -> tuple[Array, tuple[float, ...] | None]:
    """Return the pixels of a 2D image and their (row, column) spacing, or None for the default of 1."""
    array, affine = _extract_array(image)
    spacing = tuple(np.linalg.norm(affine[:3, 1::-1], axis=0).tolist())
    return array[0] if array.ndim > 2 and len(array) == 1 else array, None if np.allclose(
        spacing, 1
    ) else spacing


def _extract_volumes(image: object) -> list[Image]:
    array, affine = _extract_array(image)
    if isinstance(image, SitkImage) and image.GetNumberOfComponentsPerPixel() > 1:
        # ITK reads the phases of a 4D NRRD as components.
        array = np.moveaxis(array, -1, 0) if image.GetDimension() == 3 else array[..., 0]
    if array.ndim not in (3, 4):
        raise InputError(f"expected a 3D or 4D MRI image, found shape {array.shape}")
    if np.allclose(np.abs(affine), np.eye(4)):
        raise InputError(
            "the image has the default geometry, so its size and sides are unknown; set its spacing, origin "
            "and direction, or its affine"
        )
    grid = Grid(array.shape[-3:], affine)
    if problem := find_volume_problem(grid.shape, grid.spacing):
        raise InputError(problem)
    if array.dtype.kind == "f":
        array = np.nan_to_num(array.astype(np.float32), copy=False, posinf=0, neginf=0)
    return [Image(volume, grid) for volume in array.reshape(-1, *grid.shape)]


def _create_series(image: Image, number: int, role: Role) -> Series:
    volume = Volume(image.grid, partial(image.array.take, axis=0), number)
    return Series(
        number, f"{role} volume", role, "passed in memory", image.grid.shape[0], [volume], has_fixed_role=True
    )
