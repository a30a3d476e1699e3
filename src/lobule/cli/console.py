"""Console output. Messages and progress go to standard error; standard output is reserved for results."""

import io
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from lobule.core.progress import ProgressCallback

LOG_INTERVAL_S = 30


def configure_streams() -> None:
    """Write UTF-8 to standard output and error. Redirected streams on Windows default to a code page."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def sanitize_text(text: str) -> str:
    """Replace control characters and surrogates, which file names and DICOM tags may contain, with `?`."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def print_message(message: str) -> None:
    """Print `message` to standard error as one sanitized line."""
    print(sanitize_text(message), file=sys.stderr)


@contextmanager
def show_progress(title: str) -> Iterator[ProgressCallback]:
    """Display progress as a bar on a terminal, and otherwise as a line every `LOG_INTERVAL_S` seconds.

    Args:
        title: Label of the operation.

    Yields:
        A callback that takes the completed fraction and a state description.
    """
    if sys.stderr.isatty():
        with ExitStack() as stack:
            update_bar: ProgressCallback | None = None

            def draw_progress(fraction: float, state: str) -> None:
                nonlocal update_bar
                # An operation that ends with its first update does not pay for importing Rich.
                if update_bar is None and fraction < 1:
                    update_bar = stack.enter_context(_open_bar(title))
                if update_bar is not None:
                    update_bar(fraction, state)

            yield draw_progress
        return
    last_log_time = time.monotonic()
    # The rate is measured from the first update, which excludes start-up and resumed work.
    first_update: tuple[float, float] | None = None

    def log_progress(fraction: float, state: str) -> None:
        nonlocal first_update, last_log_time
        now = time.monotonic()
        if first_update is None:
            first_update = (now, fraction)
        if now - last_log_time <= LOG_INTERVAL_S or fraction >= 1:
            return
        last_log_time = now
        start_time, start_fraction = first_update
        message = f"{title}: {fraction:.0%}, {state}"
        if fraction > start_fraction:
            remaining_s = (now - start_time) * (1 - fraction) / (fraction - start_fraction)
            message += f", {timedelta(seconds=round(remaining_s))} left"
        print_message(message)

    yield log_progress


@contextmanager
def _open_bar(title: str) -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[state]}", markup=False))
    # One MRI study can take longer than Rich's default speed_estimate_period of 30 s.
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task(title, total=1, state="")
        yield lambda fraction, state: bar.update(task, completed=fraction, state=state)


def compute_exit_status(success_count: int, failure_count: int) -> int:
    """Return 0 if nothing failed, 1 if some items failed, and 2 if all failed."""
    if not failure_count:
        return 0
    return 1 if success_count else 2


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Print `rows` under `header` to standard output, in aligned columns."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(sanitize_text(name), overflow="fold") for name in header]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(sanitize_text, row))
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    with console.capture() as captured:
        console.print(table)
    print(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE), end="")
