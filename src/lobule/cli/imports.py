"""Importing a command's implementation."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Wrap large imports, which allocate many long-lived objects and almost no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
