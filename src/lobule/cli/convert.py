"""`lobule convert`."""

from pathlib import Path
from typing import Annotated

import typer

from lobule.cli.console import compute_exit_status, print_message
from lobule.cli.options import (
    BValues,
    Early,
    FatSuppressed,
    FillGaps,
    Late,
    Orientation,
    Output,
    Overwrite,
    PhaseScale,
    PreFrames,
    Roles,
    VoxelSize,
    parse_read_options,
)
from lobule.core.errors import InputError, LobuleError
from lobule.core.progress import format_count


def convert(
    path: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A directory or zip of one or more MRI studies.")
    ],
    output: Output,
    align: Annotated[bool, typer.Option("--align", help="Correct motion, and put all on one grid.")] = False,
    maps: Annotated[
        bool, typer.Option("--maps", help="Add subtraction, MIP, PE, SER, curves and ADC.")
    ] = False,
    early: Early = None,
    late: Late = None,
    role: Roles = None,
    b_values: BValues = None,
    pre_frames: PreFrames = None,
    fill_gaps: FillGaps = False,
    voxel_size_mm: VoxelSize = None,
    orientation: Orientation = None,
    fat_suppressed: FatSuppressed = None,
    phase_scale: PhaseScale = "check",
    overwrite: Overwrite = False,
) -> None:
    """Write each MRI study as NIfTI, one file per role and phase.

    Example: lobule convert study.zip -o nifti
    """
    from lobule.cohort.mri_batches import convert_studies
    from lobule.io.discovery import find_contents

    options = parse_read_options(locals())
    contents = find_contents(path, options, skip=lambda directory: directory.resolve() == output.resolve())
    for error in contents.failures:
        print_message(f"excluded: {error}")
    if not contents.mri:
        raise InputError("holds no MRI study", path)
    converted_count = failed_count = 0
    for result in convert_studies(
        contents, output, options, align=align, maps=maps, early=early, late=late, overwrite=overwrite
    ):
        if isinstance(result, LobuleError):
            print_message(f"failed: {result}")
            failed_count += 1
            continue
        converted_count += 1
        failed_count += result.is_partial
        print_message(f"{result.directory}: {format_count(len(result.sidecar['files']), 'file')}")
        for warning in result.sidecar["warnings"]:
            print_message(f"  {warning}")
    raise typer.Exit(compute_exit_status(converted_count, failed_count))
