"""Creating the jobs of a manifest's rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from lobule.analysis.analyze import Study
from lobule.cohort.edits import AddLesion, CorrectionRequest
from lobule.cohort.jobs import Job, find_common_path, get_relative_path
from lobule.core.mri import MriReadOptions
from lobule.core.progress import format_count
from lobule.datasets.manifest import CHANNELS, ManifestRow, read_manifest
from lobule.datasets.samples import is_mri_row, read_study
from lobule.io.discovery import list_sidecars
from lobule.io.sources import Source
from lobule.io.tables.cells import parse_number_cell

MRI_BOX_COLUMNS = ("x0", "y0", "z0", "x1", "y1", "z1")


def read_manifest_jobs(path: Path, use_masks: bool, on_message: Callable[[str], None]) -> list[Job]:
    """Return a job for each row of the manifest at `path`.

    Args:
        path: The manifest.
        use_masks: Request each row's masks or box as its correction.
        on_message: Receives a notice if the manifest has masks or boxes that are not used.

    Raises:
        InputError: The manifest is invalid.
    """
    jobs = []
    unused_count = 0
    for row in read_manifest(path):
        job = _create_row_job(row, path)
        request = _create_request(row, job.is_mri)
        if use_masks:
            job = replace(job, request=request)
        elif request is not None:
            unused_count += 1
        jobs.append(job)
    if unused_count:
        rows = format_count(unused_count, "row")
        on_message(f"{path}: the masks or boxes of {rows} are not used; --use-masks measures them")
    return jobs


def _create_row_job(row: ManifestRow, manifest_path: Path) -> Job:
    paths = {name: row.paths[name] for name in CHANNELS if name in row.paths}
    job = Job(
        Source(next(iter(paths.values()), manifest_path)),
        partial(_read_ultrasound_row, row),
        [Source(path) for path in paths.values()],
        name=row.case,
        spacing_mm=row.spacing_mm,
        columns=row.columns,
    )
    if not is_mri_row(row):
        return job
    job = replace(job, read=partial(read_study, row), is_mri=True, spacing_mm=None)
    if list(paths) != ["image"]:
        job = locate_channels(job, paths)
    return replace(job, inputs=[*job.inputs, *list_sidecars(list(job.inputs))])


def locate_channels(job: Job, paths: Mapping[str, Path]) -> Job:
    """Return `job` with the `source` and `files` of a study that has a file for each manifest column."""
    location = find_common_path(list(paths.values()))
    files = {name: get_relative_path(path, location) for name, path in paths.items()}
    return replace(job, source=Source(location), files=files)


def _create_request(row: ManifestRow, is_mri: bool) -> CorrectionRequest | None:
    """Return the correction that `row` describes: its masks, and its box if it has no lesion mask."""
    request = CorrectionRequest(manifest_row=row)
    if "lesions" not in request.mask_kinds and row.box is not None:
        corners = (
            [parse_number_cell(row.columns, name) for name in MRI_BOX_COLUMNS] if is_mri else list(row.box)
        )
        request = replace(
            request, additions=[AddLesion(box=[value for value in corners if value is not None])]
        )
    return request if request.descriptions else None


def _read_ultrasound_row(row: ManifestRow, options: MriReadOptions) -> Study:
    # The job applies the row's pixel size, so that it is stored with the case's options.
    return replace(row, spacing_mm=None).read()
