"""`lobule send`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from lobule.cli.console import compute_exit_status, print_message, show_progress
from lobule.cli.options import Json
from lobule.core.progress import format_count


def send(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="Results of `analyze`: a case or a cohort.")
    ],
    to: Annotated[
        str, typer.Option(metavar="URL", help="https://HOST/dicom-web, or dicom://AE_TITLE@HOST:PORT.")
    ],
    as_json: Json = False,
) -> None:
    """Store each case's DICOM SEG and SR in a PACS.

    Needs the `pacs` extra. Credentials come from LOBULE_PACS_USER and LOBULE_PACS_PASSWORD, or
    LOBULE_PACS_TOKEN.

    Example: lobule send out --to https://pacs.example/dicom-web
    """
    from lobule.analysis.send import find_objects, send_objects
    from lobule.io.pacs.server import Server

    server = Server.from_url(to)
    paths = find_objects(directory)
    records = []
    with show_progress("Sending") as on_progress:
        for delivery in send_objects(paths, server):
            if delivery.error:
                print_message(f"failed: {delivery.path}: {delivery.error}")
            status = "failed" if delivery.error else "stored"
            records.append({"file": str(delivery.path), "status": status, "error": delivery.error})
            on_progress(len(records) / len(paths), f"{len(records)} of {len(paths)}")
    if as_json:
        print(json.dumps({"objects": records}, indent=2))
    stored_count = sum(record["status"] == "stored" for record in records)
    advice = "" if stored_count == len(paths) else ". Sending again makes no duplicates."
    print_message(f"{stored_count} of {format_count(len(paths), 'object')} stored at {server.url}{advice}")
    raise typer.Exit(compute_exit_status(stored_count, len(paths) - stored_count))
