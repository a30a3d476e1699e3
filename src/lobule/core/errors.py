"""Errors that users can act on. The command line prints them as one line."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LobuleError(Exception):
    """The base class of errors in the user's input, models or output.

    Attributes:
        cause: What is wrong.
        source: The path or URL concerned, if any. It is separate because paths often contain patients' names,
            and shared tables get only the cause.
    """

    def __init__(self, cause: str, source: object = None) -> None:
        super().__init__(cause, source)
        self.cause = " ".join(cause.split())
        self.source = None if source is None else str(source)

    def __str__(self) -> str:
        return self.cause if self.source is None else f"{self.source}: {self.cause}"


class InputError(LobuleError):
    """An image, manifest, recipe or argument cannot be used."""


class NotAnImageError(InputError):
    """A valid file that holds nothing to analyze. Within a directory it is skipped, and is not a failure."""


class ModelError(LobuleError):
    """A model directory or checkpoint cannot be used."""


class OutputError(LobuleError):
    """Results cannot be written without losing existing data."""


@contextmanager
def wrap_read_errors(
    source: object, description: str, error_type: type[LobuleError] = InputError
) -> Iterator[None]:
    """Convert any exception to `error_type`, because format libraries raise many types on damaged files.

    Args:
        source: The path to name in the error.
        description: What was expected, such as "a mask".
        error_type: The class to raise.
    """
    try:
        yield
    except LobuleError as error:
        error.source = error.source or str(source)
        raise
    except MemoryError as error:
        raise error_type(f"there is not enough memory to read it as {description}", source) from error
    except Exception as error:
        detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
        detail = detail.replace(str(source), "the file")
        raise error_type(f"cannot be read as {description} ({detail[:200]})", source) from error


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return the end of an error message about the unknown `name`: the closest choice, or all of them."""
    names = sorted(choices)
    matches = difflib.get_close_matches(name, names, n=1)
    return f"did you mean '{matches[0]}'?" if matches else f"choose from: {', '.join(names)}"
