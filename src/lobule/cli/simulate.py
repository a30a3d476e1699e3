"""`lobule simulate`."""

from typing import Annotated

import typer

from lobule.cli.console import print_message, show_progress
from lobule.cli.options import Output

SEQUENCES = "dce,t1,t2,dwi"


def simulate(
    output: Output,
    count: Annotated[int, typer.Option(metavar="N", min=1, help="How many studies or images.")] = 10,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="Seed of the first; each later one takes the next.")
    ] = 0,
    ultrasound: Annotated[
        bool, typer.Option("--ultrasound", help="Write B-mode images: a quarter normal, a third `test`.")
    ] = False,
    sequences: Annotated[str, typer.Option(metavar="NAME,...", help="MRI: which to image.")] = SEQUENCES,
    pixel_mm: Annotated[
        float | None, typer.Option(metavar="MM", help="MRI: pixel size; varied by default.")
    ] = None,
    dicom: Annotated[bool, typer.Option("--dicom", help="MRI: write each study as DICOM too.")] = False,
) -> None:
    """Write simulated MRI studies or ultrasound images with exact labels, and their manifest."""
    from lobule.simulation import api

    with show_progress("Simulating") as on_progress:
        manifest = api.simulate(
            output,
            count,
            seed=seed,
            ultrasound=ultrasound,
            sequences=sequences.lower().replace(" ", "").split(","),
            pixel_mm=pixel_mm,
            dicom=dicom,
            on_progress=on_progress,
        )
    print_message(f"The manifest is {manifest}")
