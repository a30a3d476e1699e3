"""`lobule convert`: a study as NIfTI, with one file for each role and phase."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lobule.analysis.ftv import MAX_MAP_SER
from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.core.mri import MriStudy, Series, Volume
from lobule.core.parallel import get_core_count, map_ordered
from lobule.core.version import __version__
from lobule.io.discovery import read_mri
from lobule.io.mri.sidecars import SIDECAR, SIDECAR_FORMAT
from lobule.io.output_directory import check_overwrite, lock_directory, require_absent_files, stage_output
from lobule.io.volumes import encode_nifti
from lobule.measure import kinetics
from lobule.measure.diffusion import fit_adc, select_diffusion_volumes
from lobule.processing.registration import correct_motion
from lobule.processing.resampling import resample_image

MAX_VOLUME_WORKERS = 4  # Each holds a whole volume.
MAX_MAP_WORKERS = 2


@dataclass(frozen=True)
class ConvertedFile:
    """A file to write: its name without a suffix, what loads its image, and its entry in the sidecar."""

    stem: str
    load: Callable[[], Image]
    entry: dict[str, Any]

    @property
    def name(self) -> str:
        """The file name."""
        return f"{self.stem}.nii.gz"


def convert(
    study: str | Path | MriStudy,
    folder: str | Path,
    *,
    align: bool = False,
    maps: bool = False,
    early: int | None = None,
    late: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write one MRI study as NIfTI files, and return the content of its study.json.

    Args:
        study: A study, or a path that holds one.
        folder: The output directory.
        align: Correct motion, and resample every file to one grid.
        maps: Add subtraction, MIP, PE, SER, curve types and ADC.
        early: The index of the early phase for `maps`; by default, the one nearest 150 s.
        late: The index of the late phase for `maps`; by default, the one nearest 450 s.
        overwrite: Replace the files of another study.

    Raises:
        InputError: The study has nothing to convert, or `maps` needs a DCE series that is unusable.
        OutputError: `folder` holds another study, or another process is writing to it.
    """
    study = study if isinstance(study, MriStudy) else read_mri(Path(study))
    directory = Path(folder)
    files = list(_iter_volume_files(study))
    sidecar = _create_sidecar(study, align)
    if not files:
        cause = " ".join(sidecar["warnings"]) or "no DCE, T1, T2, DWI or ADC series to convert"
        raise InputError(cause, study.location)
    grid = None
    if align:
        fixed = study.phases[1].volume.load() if study.phases else None
        grid = (fixed or files[0].load()).grid
        files = [replace(file, load=partial(_load_aligned, file, grid, fixed)) for file in files]
    selection = None
    if maps and (study.phases or study.dce_problem):
        selection = kinetics.select_phases([phase.time for phase in study.require_phases()], early, late)
        sidecar["warnings"] += selection.warnings
    if not overwrite:
        expected = {key: sidecar[key] for key in ("format", "input_sha256")}
        check_overwrite(directory, SIDECAR, expected, [file.name for file in files])
    previous_names = _list_previous_files(directory)
    map_stems = {f"dce_{index}" for index in selection.indices} if selection else set()
    map_inputs: dict[str, Image] = {}
    # Taking the lock also removes what a killed conversion left.
    with lock_directory(directory), stage_output(directory, last=SIDECAR, outdated=previous_names) as stage:

        def write_file(file: ConvertedFile) -> tuple[str, dict[str, Any]]:
            if not overwrite and file.name not in previous_names:
                require_absent_files(directory, [file.name], "a file that convert did not write")
            image = file.load()
            if file.stem in map_stems:
                map_inputs[file.stem] = image
            (stage / file.name).write_bytes(encode_nifti(image))
            return file.name, file.entry

        sidecar["files"] = dict(map_ordered(write_file, files, min(get_core_count(), MAX_VOLUME_WORKERS)))
        if maps:
            map_files = _iter_map_files(study, map_inputs, selection, grid)
            sidecar["files"] |= map_ordered(write_file, map_files, min(get_core_count(), MAX_MAP_WORKERS))
        (stage / SIDECAR).write_text(json.dumps(sidecar, indent=2) + "\n")
    return sidecar


def _create_sidecar(study: MriStudy, is_aligned: bool) -> dict[str, Any]:
    unusable = [series for series in study.series if series.problem]
    warnings = [*study.warnings, *(f"Series {series.number}: {series.problem}." for series in unusable)]
    if study.dce_problem and not any(series.role == "dce" for series in unusable):
        warnings.append(f"DCE: {study.dce_problem}.")
    sidecar: dict[str, Any] = {
        "format": SIDECAR_FORMAT,
        "lobule": __version__,
        "case": study.name,
        "input_sha256": study.compute_fingerprint(),
        "aligned": is_aligned,
        "warnings": warnings,
        "scanner": asdict(study.scanner),
        "body_part": study.body_part,
    }
    if study.has_dce:
        first_time = study.phases[1].time
        sidecar["pre_frames"] = len(study.baselines) + 1
        sidecar["phase_duration_s"] = first_time and 2 * first_time
    return sidecar


def _list_previous_files(directory: Path) -> list[str]:
    """Return the files of an earlier conversion in `directory`, which would not match the new ones."""
    try:
        return [Path(name).name for name in json.loads((directory / SIDECAR).read_bytes())["files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _describe_volume(stem: str, volume: Volume, series: Series, **details: Any) -> ConvertedFile:
    protocol = series.protocol
    entry = {
        "role": series.role,
        "series": series.number,
        "fat_suppressed": protocol.fat_suppressed,
        **details,
    }
    entry |= {
        "tr_ms": protocol.repetition_time,
        "te_ms": protocol.echo_time,
        "flip_angle": protocol.flip_angle,
    }
    if series.role == "t1" and series.post_contrast:
        entry["post_contrast"] = True
    return ConvertedFile(stem, volume.load, entry)


def _iter_volume_files(study: MriStudy) -> Iterator[ConvertedFile]:
    series_by_volume = {volume: series for series in study.series for volume in series.volumes}
    for index, phase in enumerate(study.baselines, 1):
        series = series_by_volume[phase.volume]
        yield _describe_volume(f"dce_baseline_{index}", phase.volume, series, time_s=phase.time)
    for index, phase in enumerate(study.phases):
        series = series_by_volume[phase.volume]
        yield _describe_volume(f"dce_{index}", phase.volume, series, phase=index, time_s=phase.time)
    stem_counts: Counter[str] = Counter()
    for role in ("t1", "t2", "dwi", "adc"):
        for series in study.get_usable_series(role):
            for volume in series.volumes:
                stem = role if volume.b_value is None else f"{role}_b{volume.b_value:g}"
                stem_counts[stem] += 1
                unique_stem = stem if stem_counts[stem] == 1 else f"{stem}_{stem_counts[stem]}"
                details = {"b_value": volume.b_value} if role == "dwi" else {}
                yield _describe_volume(unique_stem, volume, series, **details)


def _load_aligned(file: ConvertedFile, grid: Grid, fixed: Image | None) -> Image:
    """Load `file` on `grid`. A DCE phase is registered to `fixed`, and its motion added to its entry."""
    if fixed is None or file.entry["role"] != "dce" or file.entry.get("phase") == 1:
        return resample_image(file.load(), grid)
    corrected, motion_mm = correct_motion(fixed, file.load())
    file.entry["motion_mm"] = round(motion_mm, 2)
    return corrected


def _iter_map_files(
    study: MriStudy,
    phases: dict[str, Image],
    selection: kinetics.PhaseSelection | None,
    common_grid: Grid | None,
) -> Iterator[ConvertedFile]:
    if volumes := select_diffusion_volumes(study):
        adc_entry = {"role": "derived", "unit": "1e-6 mm2/s", "b_values": [item.b_value for item in volumes]}
        adc_grid = common_grid or volumes[0].grid
        yield ConvertedFile("adc_fitted", lambda: resample_image(fit_adc(volumes), adc_grid), adc_entry)
    if selection is None:
        return
    grid = study.phases[1].volume.grid
    pre, early, late = (resample_image(phases[f"dce_{index}"], grid).array for index in selection.indices)
    entry = {"role": "derived", "early": selection.early, "late": selection.late}

    def describe_map(stem: str, compute: Callable[[], Array], map_grid: Grid = grid) -> ConvertedFile:
        return ConvertedFile(stem, lambda: Image(compute(), map_grid), entry)

    def compute_mip() -> Array:
        return kinetics.compute_subtraction(pre, early).max(axis=0, keepdims=True)

    def compute_ser() -> Array:
        return kinetics.compute_signal_enhancement_ratio(pre, early, late).clip(-MAX_MAP_SER, MAX_MAP_SER)

    middle = grid.shape[0] // 2
    yield describe_map("subtraction", partial(kinetics.compute_subtraction, pre, early))
    yield describe_map("mip", compute_mip, grid.crop((slice(middle, middle + 1), slice(None), slice(None))))
    yield describe_map("pe", partial(kinetics.compute_percent_enhancement, pre, early))
    if selection.late is not None:
        yield describe_map("ser", compute_ser)
        yield describe_map("curves", partial(kinetics.compute_curve_map, pre, early, late))
