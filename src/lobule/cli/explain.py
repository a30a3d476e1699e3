"""`lobule explain`."""

from typing import Annotated

import typer

import lobule
from lobule.cli.console import print_message
from lobule.cli.options import Dataset, Output, Overwrite
from lobule.core.errors import InputError


def explain(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The directory of a trained method.")],
    dataset: Dataset,
    output: Output,
    case: Annotated[str | None, typer.Option(metavar="NAME", help="The case to draw.")] = None,
    points: Annotated[
        list[str] | None,
        typer.Option("--point", metavar="X,Y", help="Draw attention from here; each from 0 to 1."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw what a published method's networks see and do on one case.

    Needs the `train` extra.

    Example: lobule explain my-model manifest.csv -o figures
    """
    try:
        coordinates = [[float(text) for text in point.split(",")] for point in points or ()]
    except ValueError:
        raise InputError(
            f"--point is {' and '.join(points or ())}, expected a value such as 0.5,0.25"
        ) from None
    print_message(
        f"Open {lobule.explain(model, dataset, output, case=case, points=coordinates, overwrite=overwrite)}"
    )
