"""`lobule analyze`."""

import gc
import json
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lobule.cli.console import compute_exit_status, print_message, show_progress
from lobule.cli.options import (
    BValues,
    Device,
    Early,
    FatSuppressed,
    FillGaps,
    Json,
    Late,
    MinNeighbors,
    ModelChoices,
    Orientation,
    Output,
    PhaseScale,
    PreFrames,
    Roles,
    VoxelSize,
    parse_coordinates,
    parse_read_options,
)
from lobule.core.parallel import limit_cores
from lobule.core.progress import format_count

if TYPE_CHECKING:
    from lobule.cohort.recorder import CaseResult

GC_THRESHOLD = 200_000  # Imports and DICOM headers allocate many objects, and almost no cyclic garbage.
SWITCH_INTERVAL_S = 0.0005  # After each native call, a thread waits this long for one that is importing.
MAX_LISTED = 10  # successful cases, and skipped files; more lines would hide the failures
MAX_LISTED_LESIONS = 3
INCOMPLETE_STATUSES = ("partial", "rejected")


def analyze(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT...",
            help="Files, directories, zips, manifests, or DICOMweb studies (the `pacs` extra).",
            show_default=False,
        ),
    ] = None,
    output: Output = ...,  # type: ignore[assignment]
    case: Annotated[
        str | None, typer.Option(metavar="NAME", help="Process only this case; INPUT is then optional.")
    ] = None,
    point: Annotated[
        list[str] | None,
        typer.Option(
            metavar="X Y [Z]", help="Add the lesion at this point, in pixels or LPS mm; may repeat."
        ),
    ] = None,
    box: Annotated[
        list[str] | None,
        typer.Option(metavar="X0 Y0 [Z0] X1 Y1 [Z1]", help="Segment the lesion in this box; may repeat."),
    ] = None,
    remove_lesion: Annotated[
        list[int] | None, typer.Option(metavar="ID", help="Remove this lesion from the results; may repeat.")
    ] = None,
    lesions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Measure this mask in place of the model's lesions.")
    ] = None,
    breast: Annotated[
        Path | None, typer.Option(metavar="FILE", help="MRI: measure this mask of the breasts.")
    ] = None,
    fgt: Annotated[
        Path | None, typer.Option(metavar="FILE", help="MRI: measure this mask of fibroglandular tissue.")
    ] = None,
    use_masks: Annotated[
        bool, typer.Option("--use-masks", help="Measure each manifest row's own masks or box.")
    ] = False,
    spacing_mm: Annotated[
        float | None, typer.Option(metavar="MM", help="Ultrasound: pixel size of files that have none.")
    ] = None,
    model: ModelChoices = None,
    export: Annotated[
        list[str] | None,
        typer.Option(
            metavar="radiomics", help="Add the image and mask as NRRD, and radiomics.csv, for pyradiomics."
        ),
    ] = None,
    radiomics: Annotated[
        bool, typer.Option("--radiomics", help="Write radiomics_features.csv (the `radiomics` extra).")
    ] = False,
    radiomics_parameters: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compute radiomics features with these parameters.")
    ] = None,
    early: Early = None,
    late: Late = None,
    min_neighbors: MinNeighbors = 4,
    correct_motion: Annotated[bool, typer.Option(help="MRI: register the DCE phases.")] = True,
    role: Roles = None,
    b_values: BValues = None,
    pre_frames: PreFrames = None,
    fill_gaps: FillGaps = False,
    voxel_size_mm: VoxelSize = None,
    orientation: Orientation = None,
    fat_suppressed: FatSuppressed = None,
    phase_scale: PhaseScale = "check",
    device: Device = "cpu",
    cores: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Use at most this many cores.")
    ] = None,
    memory_gb: Annotated[
        float | None, typer.Option(metavar="GB", help="Run only as many cases at once as fit in this memory.")
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run the cases on this Dask cluster (the `cluster` extra)."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Discard corrections, and replace other inputs' results.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Segment and measure lesions and density, and write a report for each case.

    A rerun into the same directory skips finished cases and keeps corrections.

    Example: lobule analyze scans/ study.zip -o out
    """
    if cores and scheduler is None:
        limit_cores(cores)
    gc.set_threshold(GC_THRESHOLD)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    from lobule.cohort.api import analyze_cohort

    read_options = parse_read_options(locals())
    summary = _RunSummary(as_json)
    with show_progress("Analyzing") as on_progress:
        analyze_cohort(
            inputs or [],
            output,
            case=case,
            point=parse_coordinates("--point", point),
            box=parse_coordinates("--box", box),
            remove_lesion=remove_lesion or (),
            lesions=lesions,
            breast=breast,
            fgt=fgt,
            use_masks=use_masks,
            spacing_mm=spacing_mm,
            model=model or (),
            export=export or (),
            radiomics=radiomics,
            radiomics_parameters=radiomics_parameters,
            early=early,
            late=late,
            min_neighbors=min_neighbors,
            correct_motion=correct_motion,
            **vars(read_options),
            device=device,
            cores=cores,
            memory_gb=memory_gb,
            scheduler=scheduler,
            overwrite=overwrite,
            on_result=summary.add_result,
            on_progress=on_progress,
            on_message=print_message,
        )
    raise typer.Exit(summary.print_totals(output))


class _RunSummary:
    """Prints the results of a run."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._counts = Counter[str]()
        self._json_cases: list[dict[str, Any]] = []

    def add_result(self, result: "CaseResult") -> None:
        status, findings = result.status, result.findings
        self._counts[status] += 1
        self._counts["resumed"] += result.is_resumed
        self._counts["flagged"] += bool(findings and findings["flags"])
        if status == "failed" or status in INCOMPLETE_STATUSES or self._counts[status] <= MAX_LISTED:
            print_message(
                f"{result.case}: {_format_findings(findings)}" if findings else f"{status}: {result.error}"
            )
        if self._as_json and findings:
            self._json_cases.append({"status": status, **findings})
        elif self._as_json and result.case and result.error:
            self._json_cases.append({"status": status, "case": result.case, "error": result.error.cause})

    def print_totals(self, output_directory: Path) -> int:
        """Print the totals, and return the exit status."""
        counts = self._counts
        if self._as_json:
            print(json.dumps({"cases": self._json_cases}, indent=2))
        incomplete_count = sum(counts[status] for status in INCOMPLETE_STATUSES)
        if analyzed_count := counts["ok"] + incomplete_count:
            resumed = f" ({counts['resumed']} by an earlier run)" if counts["resumed"] else ""
            parts = [f"{format_count(analyzed_count, 'case')} analyzed{resumed}"]
            parts += [
                f"{counts[name]} {name}"
                for name in (*INCOMPLETE_STATUSES, "failed", "flagged")
                if counts[name]
            ]
            if counts["skipped"]:
                parts.append(f"{format_count(counts['skipped'], 'other file')} skipped")
            print_message(f"{', '.join(parts)}. Open {output_directory / 'index.html'}")
        return compute_exit_status(analyzed_count, counts["failed"] + incomplete_count)


def _format_findings(findings: Mapping[str, Any]) -> str:
    lesions = findings["lesions"]
    parts = [f"{step} not analyzed: {reason}" for step, reason in findings["not_run"].items()]
    if not parts:
        size_format = "{long_axis:.1f} × {short_axis:.1f} {unit}"
        lesion_format = f"{{side}} {size_format}" if findings["modality"] == "mri" else size_format
        text = ", ".join(map(lesion_format.format_map, lesions[:MAX_LISTED_LESIONS]))
        if len(lesions) > MAX_LISTED_LESIONS:
            text += f" and {len(lesions) - MAX_LISTED_LESIONS} more"
        parts.append(text or "no lesion")
    for side, density in findings["density"].items():
        if density["percent"] is None:
            parts.append(f"{side} density unknown ({_format_codes(density['flags'])})")
        else:
            parts.append(f"{side} density {density['percent']}%")
    if findings["flags"] and not findings["density"]:
        parts.append(f"flagged: {_format_codes(findings['flags'])}")
    from lobule.cohort.state import list_corrected_kinds

    if corrected_kinds := list_corrected_kinds(findings["provenance"]):
        parts.append(f"corrected: {_format_codes(list(corrected_kinds))}")
    return "; ".join(parts)


def _format_codes(codes: list[str]) -> str:
    return ", ".join(codes).replace("_", " ")
