"""`analyze_cohort`: the Python form of `lobule analyze`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from lobule.analysis.analyze import Coordinates, parse_coordinates
from lobule.analysis.case_files import check_exports
from lobule.analysis.models import Model, ModelLike, Models, split_model_argument
from lobule.analysis.ultrasound import prefetch_ultrasound_models
from lobule.analysis.user_masks import UserMasks
from lobule.cohort.config import CaseOptions, ModelConfig, RadiomicsOptions
from lobule.cohort.dicom_index import DicomIndex
from lobule.cohort.directory import CohortDirectory
from lobule.cohort.discovery import fetch_jobs, find_jobs
from lobule.cohort.edits import AddLesion, CorrectionRequest, RemoveLesion
from lobule.cohort.jobs import Job
from lobule.cohort.recorder import CaseResult
from lobule.cohort.results import Cohort, require_cohort
from lobule.cohort.runner import RunCallbacks, RunConfig, run_jobs
from lobule.cohort.selection import attach_request
from lobule.core.errors import InputError
from lobule.core.mri import MriOptions, MriReadOptions, PhaseScale, Role
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.io.output_directory import lock_directory
from lobule.io.pacs.fetch import is_url
from lobule.io.sources import Source
from lobule.io.tables.reader import TABLE_SUFFIXES
from lobule.io.text import read_text
from lobule.models.store import list_bundled_models

MAX_SPACING_MM = 100


def analyze_cohort(
    inputs: str | Path | Sequence[str | Path],
    output_directory: str | Path,
    *,
    case: str | None = None,
    point: Coordinates | None = None,
    box: Coordinates | None = None,
    remove_lesion: int | Sequence[int] = (),
    lesions: str | Path | None = None,
    breast: str | Path | None = None,
    fgt: str | Path | None = None,
    use_masks: bool = False,
    spacing_mm: float | None = None,
    model: ModelLike | Sequence[ModelLike] = (),
    export: str | Collection[str] = (),
    radiomics: bool = False,
    radiomics_parameters: str | Path | None = None,
    early: int | None = None,
    late: int | None = None,
    min_neighbors: int = 4,
    correct_motion: bool = True,
    roles: Mapping[int, Role] | None = None,
    b_values: Mapping[int, Sequence[float]] | None = None,
    pre_frames: int | None = None,
    fill_gaps: bool = False,
    voxel_size_mm: Sequence[float] | None = None,
    orientation: str | None = None,
    fat_suppressed: bool | None = None,
    phase_scale: PhaseScale = "check",
    device: str = "cpu",
    cores: int | None = None,
    memory_gb: float | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    on_result: Callable[[CaseResult], None] = lambda result: None,
    on_progress: ProgressCallback = ignore_progress,
    on_message: Callable[[str], None] = lambda message: None,
) -> Cohort:
    """Analyze many studies into one directory, as `lobule analyze` does.

    Finished cases are skipped, and corrections are kept. A case that fails gets a row with its cause, and
    raises no exception.

    Args:
        inputs: Files, directories, zips, manifests or DICOMweb URLs. It may be empty if `case` is given.
        output_directory: Where the cases and tables are written.
        case: Process only this case, with the options of its last analysis.
        point: One or more points at which to add a lesion: (x, y) in pixels, or (x, y, z) in LPS mm.
        box: One or more boxes in which to add a lesion, each as two opposite corners.
        remove_lesion: The ids of lesions to remove from the existing results.
        lesions: A mask file that replaces one case's lesions.
        breast: MRI: a mask file that replaces one case's breast mask.
        fgt: MRI: a mask file that replaces one case's fibroglandular tissue.
        use_masks: Measure each manifest row's own masks or box.
        spacing_mm: Ultrasound: the pixel size of files that have none.
        model: Models that replace the bundled ones for their tasks.
        export: Additional outputs: "radiomics" writes NRRD files for pyradiomics.
        radiomics: Compute radiomics features. Requires the `radiomics` extra.
        radiomics_parameters: A file that overrides their default parameters. It implies `radiomics`.
        early: MRI: the early phase, counted from 1 after contrast. Default: the one nearest 150 s.
        late: MRI: the late phase. Default: the one nearest 450 s.
        min_neighbors: FTV: how many of a voxel's 26 neighbors must enhance.
        correct_motion: MRI: register the DCE phases.
        roles: MRI: see `read`, also for the next seven parameters.
        b_values: MRI: the b-values by series number.
        pre_frames: MRI: the number of pre-contrast DCE volumes.
        fill_gaps: MRI: use series that lack slices.
        voxel_size_mm: MRI: the voxel size of files without geometry.
        orientation: MRI: the axis directions of files without geometry.
        fat_suppressed: MRI: whether fat is suppressed. Default: detected.
        phase_scale: MRI: "check", "restore" or "keep" the phases' intensity scale.
        device: "cpu" or "cuda".
        cores: The maximum number of cores. Default: all.
        memory_gb: The memory budget of the workers. Default: 80% of the available memory.
        scheduler: The address of a Dask scheduler to run the cases on.
        overwrite: Discard corrections, and replace results that came from other inputs.
        on_result: Called with the `CaseResult` of each input, in order.
        on_progress: Called with the completed fraction and a state description.
        on_message: Called with notices, such as manifest masks that are not used.

    Returns:
        All results in `output_directory`, including those of earlier runs.

    Raises:
        LobuleError: An option or model is invalid, the inputs hold no image, or the directory is in use.
    """
    input_texts = [str(inputs)] if isinstance(inputs, str | Path) else list(map(str, inputs))
    output_directory = Path(output_directory)
    _check_limits(spacing_mm, cores, memory_gb, scheduler)
    export = (export,) if isinstance(export, str) else tuple(export)
    check_exports(export)
    options = CaseOptions(
        MriReadOptions.from_arguments(locals()),
        MriOptions(early, late, min_neighbors, correct_motion),
        spacing_mm,
        export,
        _create_radiomics_options(radiomics_parameters) if radiomics or radiomics_parameters else None,
    )
    model_config = ModelConfig(list_model_arguments(model), device)
    models = Models(model_config.arguments, "cpu" if scheduler else device)  # Only workers need the GPU.
    if cores is None and scheduler is None and _is_single_image(input_texts):
        prefetch_ultrasound_models(models)  # This overlaps the import of the file's reader.
    mask_paths = UserMasks.from_paths(lesions, breast, fgt).files
    request = CorrectionRequest(
        [RemoveLesion(int(lesion_id)) for lesion_id in np.atleast_1d(remove_lesion)],
        {kind: path.absolute() if scheduler else path for kind, path in mask_paths.items()},
        [
            *(AddLesion(box=corners) for corners in parse_coordinates(box, "box")),
            *(AddLesion(point=position) for position in parse_coordinates(point, "point")),
        ],
        is_additive=case is not None,
    )
    if request.removals and (overwrite or lesions):
        raise InputError(
            "--remove-lesion edits the existing lesions, which --overwrite and --lesions replace"
        )
    if scheduler is not None:
        input_texts = [_get_shared_input(text) for text in input_texts]
    if not input_texts:
        if case is None:
            raise InputError("expected an input, or --case with an existing case")
        require_cohort(output_directory)

    results = []

    def handle_result(result: CaseResult) -> None:
        results.append(result.status)
        on_result(result)

    with ExitStack() as stack:
        index = DicomIndex(output_directory, lambda: on_message("Reading DICOM headers, which a rerun skips"))
        with closing(index):
            jobs, roots = _create_jobs(
                input_texts, output_directory, options.read, use_masks, index, stack, on_message
            )
        if jobs or case is not None:
            stack.enter_context(lock_directory(output_directory))
            directory = CohortDirectory(output_directory)
            index.save(output_directory)
            if case is not None and not any(job.inputs for job in jobs):
                from lobule.cohort.reopen import reopen_job

                case = directory.require_case(case)
                jobs = [reopen_job(directory, case, stack)]
            if request.descriptions:
                jobs = attach_request(jobs, request, options.read, case is not None)
                roots = roots if len(jobs) > 1 else []
            config = RunConfig(options, model_config, overwrite, cores, memory_gb, scheduler, case, roots)
            run_jobs(jobs, directory, config, models, RunCallbacks(handle_result, on_progress, on_message))
    if set(results) <= {"skipped"}:
        raise InputError("no image to analyze", ", ".join(input_texts))
    return Cohort(output_directory)


def list_model_arguments(model: ModelLike | Sequence[ModelLike]) -> tuple[str, ...]:
    """Return `model` as `--model` values that do not depend on the working directory."""
    arguments = []
    for argument in [model] if isinstance(model, ModelLike) else model:
        if isinstance(argument, Model):
            argument = argument.directory.path
        task_name, name = split_model_argument(argument) if isinstance(argument, str) else (None, argument)
        location = name if name in list_bundled_models() else Path(name).absolute()
        arguments.append(f"{task_name}={location}" if task_name else str(location))
    return tuple(arguments)


def _is_single_image(input_texts: Sequence[str]) -> bool:
    """Return whether the only input is a raster or DICOM file, which is nearly always ultrasound."""
    if len(input_texts) != 1 or is_url(input_texts[0]) or not Path(input_texts[0]).is_file():
        return False
    with suppress(InputError):  # Reading the file reports this error for its case.
        return Source(Path(input_texts[0])).detect_format() in ("raster", "dicom")
    return False


def _check_limits(
    spacing_mm: float | None, cores: int | None, memory_gb: float | None, scheduler: str | None
) -> None:
    if scheduler is not None and (cores or memory_gb):
        raise InputError(
            "cores and memory_gb do not apply with a scheduler; set them where the workers start"
        )
    if cores is not None and cores < 1:
        raise InputError(f"cores is {cores}; expected at least 1")
    if memory_gb is not None and not memory_gb > 0:
        raise InputError(f"memory_gb is {memory_gb}; expected a value above 0")
    if spacing_mm is not None and not 0 < spacing_mm < MAX_SPACING_MM:
        raise InputError(f"spacing_mm is {spacing_mm}; expected a value above 0 and below {MAX_SPACING_MM}")


def _create_radiomics_options(parameter_path: str | Path | None) -> RadiomicsOptions:
    from lobule.analysis.radiomics import check_radiomics

    check_radiomics(parameter_path)
    if parameter_path is None:
        return RadiomicsOptions()
    return RadiomicsOptions(read_text(Path(parameter_path)), Path(parameter_path).suffix)


def _get_shared_input(text: str) -> str:
    """Return the input `text` for a cluster's workers, which have working directories of their own."""
    if is_url(text):
        raise InputError("a cluster's workers need files that they can all read, not a DICOMweb study")
    return str(Path(text).absolute())


def _create_jobs(
    input_texts: Sequence[str],
    output_directory: Path,
    options: MriReadOptions,
    use_masks: bool,
    index: DicomIndex,
    stack: ExitStack,
    on_message: Callable[[str], None],
) -> tuple[list[Job], list[Path]]:
    """Return the jobs of the inputs, and the absolute paths that were searched for them."""
    jobs: list[Job] = []
    paths = []
    has_manifest = False
    for text in input_texts:
        if is_url(text):
            jobs += fetch_jobs(text, stack, options)
        elif Path(text).suffix.lower() in TABLE_SUFFIXES and not Path(text).is_dir():
            from lobule.cohort.manifest_jobs import read_manifest_jobs

            jobs += read_manifest_jobs(Path(text), use_masks, on_message)
            has_manifest = True
        else:
            paths.append(Path(text))
    if use_masks and not has_manifest:
        raise InputError("--use-masks measures the masks that a manifest lists, but no input is a manifest")
    return [*jobs, *find_jobs(paths, output_directory, options, index)], [path.resolve() for path in paths]
