"""Arguments and options that several commands share."""

import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from lobule.core.errors import InputError

if TYPE_CHECKING:
    from lobule.core.mri import MriReadOptions


# Options that take a variable count of numbers, with the accepted counts: for MRI, then for ultrasound.
COORDINATE_COUNTS = {"--point": (3, 2), "--box": (6, 4)}


class Command(TyperCommand):
    """A command whose usage line shows its arguments' metavars verbatim."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        # The metavars already mark repeated and optional arguments, which Typer would mark again.
        arguments = [parameter for parameter in self.params if parameter.param_type_name == "argument"]
        return ["[OPTIONS]", *(argument.metavar or "" for argument in arguments)]


class CoordinateCommand(Command):
    """A command with the options in `COORDINATE_COUNTS`. Click supports only a fixed count of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        remaining = list(args)
        while remaining:
            joined.append(argument := remaining.pop(0))
            if argument in COORDINATE_COUNTS:
                numbers = list(takewhile(_is_number, remaining))
                counts = [count for count in COORDINATE_COUNTS[argument] if count <= len(numbers)]
                count = max(counts, default=len(numbers))
                joined.append(" ".join(numbers[:count]))
                del remaining[:count]
        return super().parse_args(ctx, joined)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text) is not None


def parse_coordinates(option: str, texts: list[str] | None) -> list[tuple[float, ...]]:
    """Parse the values of a `CoordinateCommand`'s `option`, one text for each occurrence.

    Raises:
        InputError: A text is not an accepted count of numbers.
    """
    mri_count, ultrasound_count = COORDINATE_COUNTS[option]
    coordinates = []
    for text in texts or ():
        words = text.split()
        if len(words) not in (mri_count, ultrasound_count) or not all(map(_is_number, words)):
            raise InputError(
                f"{option} is '{text}'; expected {ultrasound_count} numbers for ultrasound "
                f"or {mri_count} for MRI"
            )
        coordinates.append(tuple(map(float, words)))
    return coordinates


Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Output directory.")]
Dataset = Annotated[
    Path,
    typer.Argument(metavar="DATASET", help="A manifest, its directory, or a public data set's directory."),
]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Use only this split, or 'all'.")]
Prompted = Annotated[
    bool, typer.Option("--prompted", help="Prompt with a jittered box around each reference lesion.")
]
Seed = Annotated[int, typer.Option(metavar="N", min=0, help="Seed of the prompts.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace results that came from other inputs.")]
ModelChoices = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="[TASK=]DIR", help="Use this model for its task; may repeat."),
]
Device = Annotated[
    str, typer.Option(metavar="cpu|cuda", help="Where the models run; cuda needs onnxruntime-gpu.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Roles = Annotated[
    list[str] | None,
    typer.Option("--role", metavar="N=ROLE", help="MRI: give series N this role, as in 8,9=dce; may repeat."),
]
BValues = Annotated[
    list[str] | None,
    typer.Option("--b-values", metavar="N=B,B", help="MRI: the b-values of series N, in order."),
]
PreFrames = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="MRI: how many DCE volumes are before contrast.")
]
FillGaps = Annotated[bool, typer.Option("--fill-gaps", help="MRI: use series that lack slices.")]
VoxelSize = Annotated[
    tuple[float, float, float] | None,
    typer.Option("--voxel-size-mm", metavar="X Y Z", help="MRI: spacing of a volume whose header has none."),
]
Orientation = Annotated[
    str | None,
    typer.Option(
        metavar="CODE", help="MRI: axis directions, such as RAS, of a volume whose header has none."
    ),
]
FatSuppressed = Annotated[
    bool | None,
    typer.Option(
        "--fat-suppressed/--no-fat-suppressed",
        help="MRI: state whether fat is suppressed; else the header or the pixels decide.",
        show_default=False,
    ),
]
PhaseScale = Annotated[
    str,
    typer.Option(
        metavar="check|restore|keep", help="MRI: refuse, rescale or accept phases that differ in scale."
    ),
]
Early = Annotated[
    int | None,
    typer.Option(
        metavar="PHASE",
        help="MRI: the early phase, 1 being the first after contrast; else that nearest 150 s.",
    ),
]
MinNeighbors = Annotated[
    int,
    typer.Option(metavar="N", min=0, max=26, help="FTV: how many of a voxel's 26 neighbours must enhance."),
]
Late = Annotated[
    int | None, typer.Option(metavar="PHASE", help="MRI: the late phase; else that nearest 450 s.")
]


def parse_read_options(arguments: Mapping[str, Any]) -> "MriReadOptions":
    """Parse the options that say how to read an MRI study, from the `locals()` of a command.

    Raises:
        InputError: A value is malformed.
    """
    from lobule.core.mri import MriReadOptions

    role_texts = _parse_series_values("--role", arguments["role"], r"\w+", "8=dce")
    b_value_texts = _parse_series_values(
        "--b-values", arguments["b_values"], r"\d+(\.\d+)?(,\d+(\.\d+)?)*", "6=0,800"
    )
    roles = {number: role.lower() for number, role in role_texts.items()}
    b_values = {number: list(map(float, text.split(","))) for number, text in b_value_texts.items()}
    return MriReadOptions.from_arguments({**arguments, "roles": roles, "b_values": b_values})


def _parse_series_values(option: str, texts: list[str] | None, pattern: str, example: str) -> dict[int, str]:
    """Parse texts of the form `N[,N...]=VALUE` into the value for each series number."""
    values = {}
    for text in texts or ():
        match = re.fullmatch(rf"(\d+(?:,\d+)*)=({pattern})", text.replace(" ", ""))
        if match is None:
            raise InputError(f"{option} is '{text}'; expected a value such as {option} {example}")
        for number in match[1].split(","):
            values[int(number)] = match[2]
    return values
