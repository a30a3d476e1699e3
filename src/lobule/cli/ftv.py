"""`lobule ftv`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lobule.cli.console import compute_exit_status, print_message, sanitize_text
from lobule.cli.options import (
    BValues,
    Command,
    Early,
    FatSuppressed,
    FillGaps,
    Json,
    Late,
    MinNeighbors,
    Orientation,
    Overwrite,
    PhaseScale,
    PreFrames,
    Roles,
    VoxelSize,
    parse_read_options,
)
from lobule.core.errors import InputError, LobuleError

if TYPE_CHECKING:
    from lobule.analysis.ftv import Ftv

CORNERS = "X0 Y0 Z0 X1 Y1 Z1"


class FtvCommand(Command):
    """Splits each --omit into six options, because Typer cannot repeat an option with several values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        while "--omit" in args:
            start = args.index("--omit")
            if len(args) < start + 7:
                raise InputError(f"expected --omit {CORNERS}")
            args[start : start + 7] = [f"--omit={number}" for number in args[start + 1 : start + 7]]
        return super().parse_args(ctx, args)


def ftv(
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="An MRI study, or a manifest of boxes.")],
    voi: Annotated[
        tuple[float, float, float, float, float, float] | None,
        typer.Option(metavar=CORNERS, help="Two opposite corners of the box, in LPS millimetres."),
    ] = None,
    omit: Annotated[
        list[float] | None, typer.Option(metavar=CORNERS, help="A box to leave out; may repeat.")
    ] = None,
    min_neighbors: MinNeighbors = 4,
    background: Annotated[
        float, typer.Option(metavar="PERCENT", help="Minimum signal, of the box's 95th percentile.")
    ] = 60,
    min_pe: Annotated[float, typer.Option(metavar="PERCENT", help="Minimum early enhancement.")] = 70,
    min_ser: Annotated[float, typer.Option(metavar="SER", help="Minimum SER.")] = 0,
    washout_ser: Annotated[float, typer.Option(metavar="SER", help="Washout is an SER above this.")] = 0.9,
    early: Early = None,
    late: Late = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Write the mask and SER map here.")
    ] = None,
    role: Roles = None,
    b_values: BValues = None,
    pre_frames: PreFrames = None,
    fill_gaps: FillGaps = False,
    voxel_size_mm: VoxelSize = None,
    orientation: Orientation = None,
    fat_suppressed: FatSuppressed = None,
    phase_scale: PhaseScale = "check",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Measure functional tumour volume within a box, by the I-SPY rule.

    Example: lobule ftv study.zip --voi 56.8 -78.9 -59.5 140.8 -3 27.7
    """
    from lobule.analysis.ftv import ftv as measure_ftv
    from lobule.cohort.mri_batches import measure_manifest_ftv
    from lobule.io.discovery import read_mri
    from lobule.io.tables.reader import TABLE_SUFFIXES

    options = parse_read_options(locals())
    settings: dict[str, Any] = {
        "omit": [omit[start : start + 6] for start in range(0, len(omit), 6)] if omit else [],
        "min_neighbors": min_neighbors,
        "background": background,
        "min_pe": min_pe,
        "min_ser": min_ser,
        "washout_ser": washout_ser,
        "early": early,
        "late": late,
    }
    is_manifest = study.suffix.lower() in TABLE_SUFFIXES and not study.is_dir()
    if is_manifest == (voi is not None):
        raise InputError(f"expected either a study with --voi {CORNERS}, or a manifest of boxes")
    if voi is None:
        outcomes = measure_manifest_ftv(study, output, options, overwrite, **settings)
        raise typer.Exit(_print_outcomes(outcomes, as_json))
    result = measure_ftv(read_mri(study, options), voi, **settings)
    if output is not None:
        result.save(output, overwrite=overwrite)
    for warning in result.warnings:
        print_message(warning)
    print(json.dumps(result.to_dict(), indent=2) if as_json else _format_result(result))


def _format_result(result: "Ftv") -> str:
    settings = result.settings
    return sanitize_text(
        f"{result.case}: FTV {result.volume_ml:.3f} ml ({result.voxels} voxels); SER above "
        f"{settings['washout_ser']:g}: {result.washout_volume_ml:.3f} ml ({result.washout_voxels} voxels); "
        f"phases {settings['early']} and {settings['late']}"
    )


def _print_outcomes(outcomes: Iterable[tuple[str, "Ftv | LobuleError"]], as_json: bool) -> int:
    """Print the result or error of each case, and return the exit status."""
    records: list[dict[str, Any]] = []
    for case, outcome in outcomes:
        if isinstance(outcome, LobuleError):
            print_message(f"failed: {case}: {outcome}")
            records.append({"case": case, "status": "failed", "error": outcome.cause})
            continue
        records.append({"status": "ok", **outcome.to_dict()})
        if not as_json:
            print(_format_result(outcome))
    if as_json:
        print(json.dumps({"cases": records}, indent=2))
    ok_count = sum(record["status"] == "ok" for record in records)
    return compute_exit_status(ok_count, len(records) - ok_count)
