"""`lobule change`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lobule.cli.console import compute_exit_status, print_message, print_table
from lobule.cli.options import (
    FatSuppressed,
    FillGaps,
    Json,
    MinNeighbors,
    ModelChoices,
    Orientation,
    Overwrite,
    PhaseScale,
    VoxelSize,
)

if TYPE_CHECKING:
    from lobule.longitudinal.change import VisitOutcome

CHANGE_FORMAT = 1
Corners = tuple[float, float, float, float, float, float]
BOX_METAVAR = "X0 Y0 Z0 X1 Y1 Z1"
HEADINGS = {
    "ftv_ml": "FTV, ml",
    "long_axis_mm": "Long axis, mm",
    "volume_ml": "Volume, ml",
    "density_right": "Right density, %",
    "density_left": "Left density, %",
}


def change(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="STUDY...", help="One patient's MRI studies, baseline first; or a manifest."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Write change.csv and each visit here."),
    ] = None,
    results: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Reuse the cases and corrections that analyze wrote here."),
    ] = None,
    voi: Annotated[
        Corners | None, typer.Option(metavar=BOX_METAVAR, help="The baseline's box, in LPS mm.")
    ] = None,
    later_voi: Annotated[
        Corners | None,
        typer.Option(metavar=BOX_METAVAR, help="The second study's box, in place of registration."),
    ] = None,
    side: Annotated[str | None, typer.Option(metavar="left|right", help="The breast to follow.")] = None,
    min_neighbors: MinNeighbors = 4,
    background: Annotated[
        float, typer.Option(metavar="PERCENT", help="FTV: minimum signal, of the box's 95th percentile.")
    ] = 60,
    min_pe: Annotated[float, typer.Option(metavar="PERCENT", help="FTV: minimum early enhancement.")] = 70,
    same_patient: Annotated[
        bool, typer.Option("--same-patient", help="Accept differing Patient IDs.")
    ] = False,
    model: ModelChoices = None,
    correct_motion: Annotated[bool, typer.Option(help="Register the DCE phases.")] = True,
    fill_gaps: FillGaps = False,
    voxel_size_mm: VoxelSize = None,
    orientation: Orientation = None,
    fat_suppressed: FatSuppressed = None,
    phase_scale: PhaseScale = "check",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Measure FTV, lesion size and density at each visit, and their change since baseline.

    Example: lobule change baseline/ week12/ -o change
    """
    from lobule.longitudinal.change import change as measure_change

    records: list[dict[str, Any]] = []

    def print_outcome(outcome: "VisitOutcome") -> None:
        records.append(outcome.to_dict())
        if outcome.result is None:
            print_message(f"failed: {outcome.case}: {outcome.error}")
            return
        for warning in outcome.result.warnings:
            print_message(f"{outcome.case}: {warning}")

    measure_change(
        *inputs,
        vois=[voi, later_voi] if voi or later_voi else [],
        side=side,
        model=model or (),
        same_patient=same_patient,
        background=background,
        min_pe=min_pe,
        min_neighbors=min_neighbors,
        correct_motion=correct_motion,
        fill_gaps=fill_gaps,
        voxel_size_mm=voxel_size_mm,
        orientation=orientation,
        fat_suppressed=fat_suppressed,
        phase_scale=phase_scale,  # type: ignore[arg-type]  # MriReadOptions validates it.
        output=output,
        results=results,
        overwrite=overwrite,
        on_visit=print_outcome,
    )
    measured = [record for record in records if record["status"] != "failed"]
    if as_json:
        print(json.dumps({"format": CHANGE_FORMAT, "visits": records}, indent=2))
    elif measured:
        print_table(["Patient", "Visit", "Side", *HEADINGS.values()], list(map(_format_row, measured)))
    raise typer.Exit(compute_exit_status(len(measured), sum(record["status"] != "ok" for record in records)))


def _format_row(record: Mapping[str, Any]) -> list[str]:
    from lobule.longitudinal.measurements import CHANGE_NAMES, SIZE_NAMES

    cells = [record["patient"], record["visit"], record["side"] or ""]
    for name in HEADINGS:
        value, difference = record[name], record[CHANGE_NAMES[name]]
        cell = "unknown" if value is None else f"{value:g}"
        if difference is not None:
            cell += f" ({difference:+g}{'%' if name in SIZE_NAMES else ' points'})"
        cells.append(cell)
    return cells
