"""`lobule export-reviewed`."""

from pathlib import Path
from typing import Annotated

import typer

from lobule.cli.console import compute_exit_status, print_message, show_progress
from lobule.cli.options import Output
from lobule.core.progress import format_count


def export_reviewed(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="An output directory of analyze.")],
    output: Output,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Write into a non-empty directory.")] = False,
) -> None:
    """Write a cohort's accepted cases as a data set for fine-tuning.

    Example: lobule export-reviewed results -o reviewed
    """
    from lobule.cohort.training_manifest import export_reviewed as export_cases

    with show_progress("Exporting") as on_progress:
        dataset = export_cases(directory, output, overwrite=overwrite, on_progress=on_progress)
    for case, error in dataset.errors.items():
        print_message(f"failed: {case}: {error}")
    print_message(f"{format_count(len(dataset.cases), 'case')} in {dataset.manifest}")
    raise typer.Exit(compute_exit_status(len(dataset.cases), len(dataset.errors)))
