"""Optional dependencies: errors for missing ones, and skipping those of other libraries."""

import shlex
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lobule.core.errors import InputError


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of `feature`, and raise InputError with the install command for `extra` if one fails.

    The command names this interpreter, whose pip finds Lobule however it was installed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        command = f'{shlex.quote(sys.executable)} -m pip install "lobule[{extra}]"'
        raise InputError(
            f"{feature} needs the '{extra}' extra ({error.name} is missing): {command}"
        ) from error


@contextmanager
def hide_modules(*names: str) -> Iterator[None]:
    """Make the first import of each of `names` fail, in this thread only."""
    thread_id = threading.get_ident()

    class HidingFinder:
        def find_spec(self, name: str, path: object, target: object = None) -> None:
            if name in names and threading.get_ident() == thread_id:
                raise ModuleNotFoundError(name, name=name)

    finder = HidingFinder()
    # The list is replaced and not mutated, as other threads may be iterating over it.
    sys.meta_path = [finder, *sys.meta_path]
    try:
        yield
    finally:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]
