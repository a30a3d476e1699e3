"""Local worker processes. Each runs one task at a time, so a crash is attributable to its task.

This module must not import NumPy, which reads its thread count only at import.
"""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from subprocess import PIPE
from typing import Any, Protocol

from lobule.core.errors import LobuleError, ModelError
from lobule.core.parallel import limit_cores

MAX_PENDING_PER_WORKER = 4  # Keeps workers busy behind a slow task, and bounds the buffered results.


class WorkerDiedError(LobuleError):
    """A worker process exited without returning its task's result."""


class WorkerPool(Protocol):
    """Runs pickled tasks in other processes."""

    def count_workers(self) -> int:
        """Return the number of tasks that can run concurrently."""

    def submit_task(self, payload: bytes) -> Callable[[], Any]:
        """Start a task. The returned function waits for its result, or raises `WorkerDiedError`."""

    def close(self) -> None:
        """Release the workers."""


def run_in_order(pool: WorkerPool, payloads: Iterable[bytes]) -> Iterator[Any]:
    """Yield the result of each of `payloads` in order: a `WorkerDiedError` if it killed its worker twice."""
    pending: deque[tuple[bytes, Callable[[], Any]]] = deque()

    def collect_result() -> Any:
        payload, wait_for_result = pending.popleft()
        with suppress(WorkerDiedError):
            return wait_for_result()
        # A concurrent task, or the tasks' combined memory, may be the cause. Retry once in isolation.
        for _, wait_for_other in pending:
            with suppress(WorkerDiedError):
                wait_for_other()
        try:
            return pool.submit_task(payload)()
        except WorkerDiedError as error:
            return error

    for payload in payloads:
        pending.append((payload, pool.submit_task(payload)))
        while len(pending) > MAX_PENDING_PER_WORKER * pool.count_workers():
            yield collect_result()
    while pending:
        yield collect_result()


class ProcessPool:
    """A `WorkerPool` on this machine. `ProcessPoolExecutor` would fail every task when one process dies.

    Args:
        core_counts: The number of cores of each worker.
        function_name: The function that workers call with each payload, as `module:name`.
    """

    def __init__(
        self, core_counts: Sequence[int], function_name: str = "lobule.cohort.case:analyze_payload"
    ) -> None:
        self._workers = [_Worker(core_count, function_name) for core_count in core_counts]
        self._idle_workers: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)
        self._threads = ThreadPoolExecutor(len(core_counts))

    def count_workers(self) -> int:
        return len(self._workers)

    def submit_task(self, payload: bytes) -> Callable[[], Any]:
        return self._threads.submit(self._run_task, payload).result

    def _run_task(self, payload: bytes) -> Any:
        worker = self._idle_workers.get()
        try:
            return worker.run_task(payload)
        finally:
            self._idle_workers.put(worker)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()


class _Worker:
    """One process, started at the first task and restarted after it dies.

    It is not a `multiprocessing` process: a forked one would inherit the locks of library threads, and a
    spawned one would run the caller's script again.
    """

    def __init__(self, core_count: int, function_name: str) -> None:
        arguments = f"{os.getpid()}, {core_count}, {function_name!r}"
        program = f"from {__name__} import serve_tasks; serve_tasks({arguments})"
        self._command = [sys.executable, "-P", "-c", program]
        self._is_closed = False
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run_task(self, payload: bytes) -> Any:
        with self._lock:
            if self._is_closed:
                raise WorkerDiedError("the worker pool is closed")
            if self._process is None:
                environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
                self._process = subprocess.Popen(self._command, stdin=PIPE, stdout=PIPE, env=environment)
            process = self._process
        assert process.stdin is not None and process.stdout is not None
        try:
            pickle.dump(payload, process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self._stop_process()
            exit_code = process.wait()
            reason = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
            cause = f"its worker died ({reason}): the input may be corrupt or too large"
            raise WorkerDiedError(cause) from None
        if isinstance(result, ModelError):
            raise result
        return result

    def _stop_process(self) -> None:
        with self._lock:
            if self._process is not None:
                with suppress(OSError), self._process as process:
                    process.kill()  # Workers write no results, so they need no clean shutdown.
                self._process = None

    def close(self) -> None:
        self._is_closed = True
        self._stop_process()


def serve_tasks(parent_pid: int, core_count: int, function_name: str) -> None:
    """Run a worker: read pickled payloads from standard input, and write results to standard output."""
    # Ctrl-C signals the whole process group; only the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not enter the results.
    threading.Thread(target=_wait_for_parent_exit, args=[parent_pid], daemon=True).start()
    limit_cores(core_count)
    function = pkgutil.resolve_name(function_name)
    with suppress(EOFError, ConnectionError):
        while True:
            try:
                result = function(pickle.load(sys.stdin.buffer))
            except ModelError as error:
                result = error
            pickle.dump(result, results)
            results.flush()


def _wait_for_parent_exit(parent_pid: int) -> None:
    """Terminate this process when its parent exits."""
    import psutil  # type: ignore[import-untyped, unused-ignore]

    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent_pid).wait()
    os._exit(1)
