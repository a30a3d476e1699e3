"""`lobule review`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from lobule.cli.console import print_message
from lobule.cli.options import Device, ModelChoices


def review(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory of `analyze`.")],
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port on 127.0.0.1; 0 is any free one.")
    ] = 0,
    model: ModelChoices = None,
    device: Device = "cpu",
) -> None:
    """Review and correct a cohort in the browser.

    Requires the `review` extra. Prints the page's URL, which contains a token, and runs until Ctrl+C.
    Each edit is saved immediately.

    Example: lobule review out
    """
    from lobule.review.server import serve_review

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    serve_review(directory, port=port, model=model or (), device=device)
    print_message(f"The reports and tables in {directory} are up to date.")
