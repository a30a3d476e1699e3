"""The Python entry points: read a study, and analyze it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lobule.analysis.editing import add_lesion
from lobule.analysis.findings import Findings
from lobule.analysis.models import ModelLike, Models, select_models
from lobule.analysis.ultrasound import analyze_ultrasound, measure_ultrasound
from lobule.analysis.user_masks import UserMasks
from lobule.core.box import Box
from lobule.core.errors import InputError, NotAnImageError, wrap_read_errors
from lobule.core.grid import Array
from lobule.core.mri import MriOptions, MriReadOptions, MriStudy, PhaseScale, Role
from lobule.core.ultrasound import UltrasoundStudy
from lobule.io.arrays import ImageLike, MaskLike, create_ultrasound_study
from lobule.io.discovery import complete_study, find_contents
from lobule.io.pacs.fetch import fetch_study, is_url
from lobule.io.read import read_ultrasound

Study = UltrasoundStudy | MriStudy
Coordinates = Sequence[float] | Sequence[Sequence[float]]


def read(
    path: str | Path,
    *,
    roles: Mapping[int, Role] | None = None,
    b_values: Mapping[int, Sequence[float]] | None = None,
    pre_frames: int | None = None,
    fill_gaps: bool = False,
    voxel_size_mm: Sequence[float] | None = None,
    orientation: str | None = None,
    fat_suppressed: bool | None = None,
    phase_scale: PhaseScale = "check",
) -> Study:
    """Read one study. Pixels are loaded when they are needed.

    Args:
        path: A file, or a directory or zip that holds one study.
        roles: MRI: the role of each series whose detected role is wrong, by series number.
        b_values: MRI: the b-value of each volume of a DWI series that states none, by series number.
        pre_frames: MRI: the number of DCE volumes before contrast. Default: detected.
        fill_gaps: MRI: accept a series with missing slices.
        voxel_size_mm: MRI: the spacing along the three axes of a file whose header has none.
        orientation: MRI: the direction of each of those axes, such as "RAS", for a file whose header has
            none.
        fat_suppressed: MRI: whether the DCE series, or else the T1 series, is fat-suppressed. Default:
            detected.
        phase_scale: MRI: for DCE phases that differ in intensity scale, "check" refuses them, "restore"
            rescales them by non-enhancing tissue, and "keep" uses them as stored.

    Returns:
        An `UltrasoundStudy` or `MriStudy`, for `analyze`.

    Raises:
        LobuleError: `path` holds no study or several, or cannot be read.
    """
    options = MriReadOptions.from_arguments(locals())
    return read_single_study(Path(path), options)


def read_single_study(path: Path, options: MriReadOptions) -> Study:
    """Read the one MRI study or ultrasound image at `path`."""
    contents = find_contents(path, options)
    if len(contents.acquired_mri) == 1:
        return complete_study(contents.acquired_mri[0], options)
    if contents.mri or len(contents.images) > 1:
        raise InputError("holds several studies or images; read them one by one, or use analyze_cohort", path)
    for error in contents.excluded:
        if not isinstance(error, NotAnImageError):
            raise error
    if contents.images:
        return read_ultrasound(contents.images[0])
    if path.is_file() and len(contents.excluded) == 1:
        raise contents.excluded[0]
    raise InputError("holds no image", path)


def analyze(
    study: str | Path | Study | Array | ImageLike,
    *,
    model: ModelLike | Sequence[ModelLike] = (),
    box: Coordinates | None = None,
    point: Coordinates | None = None,
    spacing_mm: float | None = None,
    early: int | None = None,
    late: int | None = None,
    min_neighbors: int = 4,
    correct_motion: bool = True,
    lesions: str | Path | MaskLike | None = None,
    breast: str | Path | MaskLike | None = None,
    fgt: str | Path | MaskLike | None = None,
    device: str = "cpu",
) -> Findings:
    """Segment and measure the lesions of one study, and for MRI its density.

    Args:
        study: A path, a DICOMweb study URL, the result of `read` or `create_mri_study`, or one ultrasound
            image as a gray or RGB array or a 2D SimpleITK or nibabel image.
        model: Models that replace the bundled ones, each for its own task.
        box: One box or several. For ultrasound, (x0, y0, x1, y1) in pixels; only the boxed lesions are
            segmented. For MRI, (x0, y0, z0, x1, y1, z1) in LPS mm; the lesion is added to those detected.
        point: One point or several: (x, y) in pixels for ultrasound, (x, y, z) in LPS mm for MRI. The lesion
            at each is added to those detected.
        spacing_mm: The pixel size of an ultrasound image that has none.
        early: The index of the early DCE phase, with 0 as pre-contrast. Default: the nearest to 150 s.
        late: The index of the late DCE phase. Default: the nearest to 450 s.
        min_neighbors: The number of its 26 neighbors that must also qualify for a voxel to count as FTV.
        correct_motion: Register the DCE phases to the first post-contrast phase.
        lesions: A mask file or image to measure in place of the model's lesions. For ultrasound, also an
            array.
        breast: The same for the MRI breast mask.
        fgt: The same for the MRI fibroglandular tissue mask.
        device: "cpu" or "cuda".

    Returns:
        `UltrasoundFindings` or `MriFindings`. Input that is not a breast image has the status "rejected".

    Raises:
        LobuleError: The study, a mask, a model or an argument cannot be used.
    """
    user_masks = UserMasks.from_paths(lesions, breast, fgt)
    input_paths = list(user_masks.files.values())
    models = select_models(model, device)
    options = MriOptions(early, late, min_neighbors, correct_motion)
    with ExitStack() as stack:
        if isinstance(study, str) and is_url(study):
            loaded = read(stack.enter_context(fetch_study(study)))
        elif isinstance(study, str | Path):
            loaded = read(study)
            input_paths.append(Path(study))
        else:
            loaded = study if isinstance(study, Study) else create_ultrasound_study(study)
        is_ultrasound = isinstance(loaded, UltrasoundStudy)
        dimension = 2 if is_ultrasound else 3
        boxes = parse_coordinates(box, "box", 2 * dimension)
        points = parse_coordinates(point, "point", dimension)
        with wrap_read_errors(study if isinstance(study, str | Path) else loaded.name, "a study"):
            pixel_boxes = [Box.from_corners(*corners) for corners in boxes if is_ultrasound]
            findings = analyze_study(loaded, models, options, pixel_boxes, spacing_mm, user_masks)
            for corners in () if is_ultrasound else boxes:
                findings = add_lesion(findings, box=corners, models=models)
            for position in points:
                findings = add_lesion(findings, point=position, models=models)
    return replace(findings, input_paths=[path.resolve() for path in input_paths])


def analyze_study(
    study: Study,
    models: Models,
    options: MriOptions,
    boxes: Sequence[Box],
    spacing_mm: float | None,
    user_masks: UserMasks,
) -> Findings:
    """Run the analysis for the modality of `study`. `boxes` limit ultrasound to the lesions in them.

    Raises:
        InputError: An argument does not apply to that modality, or the study cannot be analyzed.
    """
    with user_masks.as_files() as mask_files:
        if isinstance(study, MriStudy):
            from lobule.analysis.mri import analyze_mri

            if boxes:
                raise InputError("a box in MRI needs six coordinates in LPS millimeters", study.location)
            return analyze_mri(study, models, options, mask_files)
        if user_masks.breast or user_masks.fgt:
            raise InputError("--breast and --fgt are for MRI")
        study = study.with_spacing(spacing_mm)
        if user_masks.lesions is None:
            return analyze_ultrasound(study, models, boxes)
        if boxes:
            raise InputError("give either --box or --lesions")
        return measure_ultrasound(study, mask_files.files["lesions"], models)


def parse_coordinates(values: Coordinates | None, name: str, length: int | None = None) -> list[list[float]]:
    """Return one sequence of coordinates, or several, as a list of rows.

    Raises:
        InputError: The parameter `name` has a value that is not finite, or a row without `length` values.
    """
    if values is None or not len(values):
        return []
    with suppress(TypeError, ValueError):
        rows = np.atleast_2d(np.asarray(values, float))
        if rows.ndim == 2 and length in (None, rows.shape[1]) and np.isfinite(rows).all():
            return rows.tolist()
    raise InputError(f"expected each {name} to be {length or 'a list of'} finite numbers, found {values}")
