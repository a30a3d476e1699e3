"""`lobule dataset`."""

import json
from collections import Counter
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from lobule.cli.console import print_message, print_table, show_progress
from lobule.cli.options import Command, Dataset, Json, Output
from lobule.core.progress import format_count

PROBLEMS_FILE = "problems.csv"
MAX_SHOWN = 10  # problems of each kind

dataset = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Check, split or export a data set.")


class Format(StrEnum):
    nnunet = "nnunet"


@dataset.command(
    "check", cls=Command, short_help="Find duplicates, patients in two splits and masks that do not fit."
)
def run_check(
    source: Dataset,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help=f"Write every problem to DIR/{PROBLEMS_FILE}."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help=f"Replace an earlier {PROBLEMS_FILE}.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Find duplicates, patients in two splits and masks that do not fit. Exits with 1 if any is serious."""
    from lobule.datasets.check import check_dataset

    with show_progress("Checking") as on_progress:
        result = check_dataset(source, output, overwrite=overwrite, on_progress=on_progress)
    kinds: Counter[str] = Counter()
    lines = []
    for problem in result.problems:
        kinds[problem.kind] += 1
        if kinds[problem.kind] <= MAX_SHOWN:
            level = "serious" if problem.serious else "note"
            lines.append([level, problem.kind, problem.case, problem.other_case, problem.detail])
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    elif lines:
        print_table(["", "problem", "case", "other case", "detail"], lines)
        if len(lines) < len(result.problems):
            print_message(f"At most {MAX_SHOWN} of each kind are shown; --json and --output give them all.")
    serious = sum(problem.serious for problem in result.problems)
    counts_text = ", ".join(f"{number} {kind}" for kind, number in kinds.items())
    summary = f"{counts_text}; {serious} serious" if counts_text else "no problems"
    splits = ", ".join(f"{number} {split}" for split, number in result.splits.items())
    cases = format_count(result.cases, "case") + (f" ({splits})" if splits else "")
    print_message(f"{cases} of {format_count(result.patients, 'patient')}: {summary}")
    raise typer.Exit(1 if serious else 0)


@dataset.command("split", cls=Command)
def run_split(
    source: Dataset,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="PATH", help="A CSV file, or a directory for manifest.csv."),
    ],
    test: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION", help="Patients to move to `test`; 0.2, or 0 with --folds or a test split."
        ),
    ] = None,
    val: Annotated[float, typer.Option(metavar="FRACTION", help="Patients to move to `val`.")] = 0.0,
    folds: Annotated[
        int | None, typer.Option(metavar="K", min=2, help="Number K cross-validation folds in `fold`.")
    ] = None,
    stratify: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Balance this as well as `site`; else `diagnosis`.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Seed of the assignment.")] = 0,
    resplit: Annotated[
        bool, typer.Option("--resplit", help="Discard the data set's own splits and folds.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing manifest.")] = False,
    as_json: Json = False,
) -> None:
    """Write a manifest with splits and folds by patient.

    Example: lobule dataset split BUSBRA -o split.csv --folds 5
    """
    from lobule.datasets.split_manifest import split_dataset

    result = split_dataset(
        source,
        output,
        test=test,
        val=val,
        folds=folds,
        stratify=stratify,
        seed=seed,
        resplit=resplit,
        overwrite=overwrite,
    )
    if as_json:
        print(json.dumps(asdict(result), indent=2, default=str))
    else:
        lines = [
            [name, str(count), str(result.patient_counts[name])] for name, count in result.case_counts.items()
        ]
        print_table(["split", "cases", "patients"], lines)
    note = ", using the data set's own folds" if result.has_stated_folds else ""
    print_message(f"Wrote {result.manifest}{note}")


@dataset.command("export", cls=Command)
def run_export(
    source: Dataset,
    output: Output,
    _: Annotated[
        Format, typer.Option("--format", metavar="nnunet", help="The tool to write for.")
    ] = Format.nnunet,
    task: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="ultrasound-lesion, dce-lesion or mri-breast; else by the masks."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Seed of the folds.")] = 0,
) -> None:
    """Write a data set for nnU-Net, with folds by patient.

    Example: lobule dataset export manifest.csv -o nnUNet_raw/Dataset501_Breast
    """
    from lobule.evaluation.nnunet_export import export_nnunet

    with show_progress("Exporting") as on_progress:
        training, others = export_nnunet(source, output, task=task, seed=seed, on_progress=on_progress)
    print_message(
        f"{format_count(training, 'training case')} and {format_count(others, 'other')} written to {output}"
    )
