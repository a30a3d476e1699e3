"""Thread pools and core limits. Threads suffice: ONNX Runtime, OpenCV and the codecs release the GIL."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# ITK, OpenCV and BLAS read these environment variables on import.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", "OPENCV_FOR_THREADS_NUM")
BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_max_cores = sys.maxsize
_lock = threading.RLock()  # Reentrant: the garbage collector can close a pool's generator at any point.
_blas_limits: list[Any] = []  # one entry for each open `disable_blas_threads` context


def get_core_count() -> int:
    """Return the number of cores that this process may use, given its CPU affinity and `limit_cores`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _max_cores)


def limit_cores(count: int) -> None:
    """Limit this process to `count` cores. Call it before the numerical libraries are imported."""
    global _max_cores
    _max_cores = count
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(get_core_count())))
    # BLAS rounds differently for each number of threads, and results must not depend on `count`.
    os.environ.update(dict.fromkeys(BLAS_VARIABLES, "1"))


@cache
def _get_blas_controller() -> Any:
    import numpy  # noqa: F401  Loads the BLAS library that the controller searches for.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def disable_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Its idle threads busy-wait, which takes cores from other work."""
    with _lock:
        _blas_limits.append(_blas_limits[0] if _blas_limits else _get_blas_controller().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            limit = _blas_limits.pop()
            if not _blas_limits:
                limit.restore_original_limits()


def prefetch(load: Callable[[], object]) -> None:
    """Call `load` in a thread if there is a second core, so that its result is cached before it is needed.

    Its errors are discarded: the call that needs the result repeats the work, and raises them.
    """

    def load_quietly() -> None:
        with suppress(Exception):
            load()

    if get_core_count() > 1:
        threading.Thread(target=load_quietly).start()


def map_ordered(function: Callable[[T], R], items: Iterable[T], workers: int | None = None) -> Iterator[R]:
    """Like `map`, in threads, with at most 2 × `workers` results pending so that memory use is bounded."""
    workers = workers or min(get_core_count(), 8)
    if workers == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with disable_blas_threads():
        pool = ThreadPoolExecutor(workers)
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def run_concurrently(first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """Return the results of `first` and `second`. If there is a second core, `first` runs in a thread.

    `second` runs in the calling thread, so that an interrupt stops it. It should be the longer one.
    """
    if get_core_count() == 1:
        return first(), second()
    with disable_blas_threads(), ThreadPoolExecutor(1) as pool:
        future = pool.submit(first)
        second_result = second()
        return future.result(), second_result
