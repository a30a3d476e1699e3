"""`lobule recipes`."""

from typing import Annotated

import typer

import lobule
from lobule.cli.console import print_table


def recipes(
    recipe: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help="Print this recipe or study.")
    ] = None,
) -> None:
    """List the built-in recipes and studies, or print one to edit."""
    if recipe is not None:
        # Bytes bypass the platform's encoding; TOML must be UTF-8.
        typer.echo(lobule.read_recipe(recipe).encode(), nl=False)
        return
    entries = lobule.list_recipes()
    print_table(
        ["recipe", "presets", "purpose"],
        [
            [entry.name, ", ".join(entry.presets), entry.description]
            for entry in entries
            if entry.kind == "recipe"
        ],
    )
    print()
    print_table(
        ["study", "compares"], [[entry.name, entry.description] for entry in entries if entry.kind == "study"]
    )
