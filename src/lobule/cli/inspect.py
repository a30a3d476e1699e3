"""`lobule inspect`."""

import json
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lobule.cli.console import print_table, sanitize_text
from lobule.cli.options import (
    BValues,
    FatSuppressed,
    FillGaps,
    Json,
    Orientation,
    PhaseScale,
    PreFrames,
    Roles,
    VoxelSize,
    parse_read_options,
)
from lobule.core.errors import InputError
from lobule.core.progress import format_count

if TYPE_CHECKING:
    from lobule.core.mri import MriReadOptions, MriStudy, Series


def inspect(
    location: Annotated[
        str, typer.Argument(metavar="INPUT", help="A file, directory or zip, or a DICOMweb study.")
    ],
    role: Roles = None,
    b_values: BValues = None,
    pre_frames: PreFrames = None,
    fill_gaps: FillGaps = False,
    voxel_size_mm: VoxelSize = None,
    orientation: Orientation = None,
    fat_suppressed: FatSuppressed = None,
    phase_scale: PhaseScale = "check",
    as_json: Json = False,
) -> None:
    """Show each series, its role and the evidence for it, and the excluded files."""
    from lobule.io.pacs.fetch import fetch_study, is_url

    options = parse_read_options(locals())
    with fetch_study(location) if is_url(location) else nullcontext(Path(location)) as path:
        _print_contents(path, options, as_json)


def _print_contents(path: Path, options: "MriReadOptions", as_json: bool) -> None:
    from lobule.io.discovery import complete_study, find_contents

    contents = find_contents(path, options)
    studies = [_describe_study(complete_study(study, options)) for study in contents.studies]
    study_sources = {source for study in contents.studies for source in study.sources}
    plain_images = [source for source in contents.images if source not in study_sources]
    if not studies and not plain_images:
        raise contents.excluded[0] if len(contents.excluded) == 1 else InputError("holds no image", path)
    studies += [
        {
            "case": source.stem,
            "series": [
                {"number": 1, "description": source.name, "role": "ultrasound", "reason": "a 2D image"}
            ],
            "dce_phases": 0,
        }
        for source in plain_images
    ]
    if as_json:
        excluded = [{"file": error.source, "reason": error.cause} for error in contents.excluded]
        print(json.dumps({"studies": studies, "set_aside": excluded}, indent=2))
        return
    for study in studies[: len(contents.studies)]:
        _print_study(study)
    if plain_images:
        print(f"{format_count(len(plain_images), 'plain image')}, taken for ultrasound")
    by_cause = defaultdict(list)
    for error in contents.excluded:
        by_cause[error.cause].append(error.source)
    for cause, (first, *others) in by_cause.items():
        print(sanitize_text(f"Excluded: {first}{f' and {len(others)} more' if others else ''}: {cause}"))


def _describe_study(study: "MriStudy") -> dict[str, Any]:
    return {
        "case": study.name,
        "patient": study.patient,
        "scanner": asdict(study.scanner),
        "body_part": study.body_part,
        "series": [_describe_series(series) for series in study.series],
        "dce_phases": len(study.phases),
        "phases": [{"series": phase.volume.series, "time_s": phase.time} for phase in study.phases],
        "earlier_baselines": len(study.baselines),
        "dce_problem": study.dce_problem,
        "warnings": list(study.warnings),
    }


def _describe_series(series: "Series") -> dict[str, Any]:
    grid = series.volumes[0].grid if series.volumes else None
    return {
        "number": series.number,
        "description": series.description,
        "role": series.role,
        "reason": series.reason,
        "images": series.image_count,
        "volumes": len(series.volumes),
        "size": grid and grid.shape[::-1],
        "spacing_mm": grid and [round(spacing, 3) for spacing in grid.spacing[::-1]],
        "fat_suppressed": series.protocol.fat_suppressed,
        "post_contrast": series.post_contrast,
        "b_values": [volume.b_value for volume in series.volumes] if series.role == "dwi" else None,
        "problem": series.problem,
        "notes": list(series.notes),
    }


def _print_study(study: dict[str, Any]) -> None:
    print(sanitize_text(f"{study['case']}, patient {study['patient']}"))
    rows = []
    remarks = []
    for series in study["series"]:
        size = "×".join(map(str, series["size"] or ()))
        if series["volumes"] > 1:
            size += f" ×{series['volumes']}"
        fat = {True: "suppressed", False: "bright", None: ""}[series["fat_suppressed"]]
        number = str(series["number"])
        rows.append([number, series["description"], series["role"], size, fat, series["reason"]])
        if series["problem"]:
            remarks.append(f"Series {number} is refused: {series['problem']}")
        remarks += [f"Series {number}: {note}" for note in series["notes"]]
    print_table(["series", "description", "role", "voxels", "fat", "why"], rows)
    phases = [
        f"{index} is series {phase['series']}"
        + ("" if phase["time_s"] is None else f" at {phase['time_s']:.0f} s")
        for index, phase in enumerate(study["phases"])
    ]
    if phases:
        timing = "; the timing is unknown" if study["phases"][0]["time_s"] is None else ""
        remarks.append(f"DCE phases: {', '.join(phases)}{timing}")
    if study["dce_problem"]:
        remarks.append(f"DCE cannot be used: {study['dce_problem']}")
    for remark in [*remarks, *study["warnings"], ""]:
        print(sanitize_text(remark))
