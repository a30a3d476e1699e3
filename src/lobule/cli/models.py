"""`lobule models`."""

from typing import Annotated

import typer

from lobule.cli.console import print_table


def models(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="Print this model's card.")] = None,
) -> None:
    """List the bundled models, or print a model's card."""
    from lobule.models.store import list_models

    cards = list_models(model)
    if model is not None:
        print(cards[model].model_dump_json(indent=2, exclude={"training": {"fingerprints"}}))
        return
    print_table(
        ["model", "purpose"],
        [[name, f"{card.description} {card.training.summary}"] for name, card in cards.items()],
    )
