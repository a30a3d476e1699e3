"""Progress reporting for long jobs. The library prints nothing itself."""

from collections.abc import Callable

# Called with the completed fraction, from 0 to 1, and a short status text.
ProgressCallback = Callable[[float, str], None]


def ignore_progress(fraction: float, status: str) -> None:
    """The default callback."""


def scale_progress(on_progress: ProgressCallback, index: int, count: int, name: str) -> ProgressCallback:
    """Return the callback for step `index` of `count` equal steps. It prefixes the status with `name`."""
    return lambda fraction, status: on_progress((index + fraction) / count, f"{name}, {status}")


def format_count(number: int, noun: str) -> str:
    """Return `number` with the singular or regular plural of `noun`."""
    return f"{number} {noun}" + ("" if number == 1 else "s")
