"""The workers of a Dask cluster. They read the inputs from shared storage, and return the results."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

from lobule.cohort.process_pool import WorkerDiedError
from lobule.core.errors import InputError, LobuleError
from lobule.core.extras import require_extra
from lobule.core.parallel import limit_cores

MIN_WORKER_COUNT = 8  # An adaptive cluster scales up only if tasks are queued.


class DaskPool:
    """A `WorkerPool` on the Dask scheduler at `address`.

    Raises:
        InputError: The scheduler is unreachable.
    """

    def __init__(self, address: str) -> None:
        with require_extra("cluster", "--scheduler"):
            from distributed import Client
        self._address = address
        try:
            self._client: Any = Client(address, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"no Dask scheduler responds at this address ({error})", address) from error

    def count_threads(self) -> int:
        """Return the number of threads of the connected workers."""
        with self._wrap_connection_errors():
            return sum(self._client.nthreads().values())

    def count_workers(self) -> int:
        return max(MIN_WORKER_COUNT, self.count_threads())

    def submit_task(self, payload: bytes) -> Callable[[], Any]:
        with self._wrap_connection_errors():
            return partial(self._wait_for_result, self._client.submit(analyze_on_worker, payload, pure=False))

    def _wait_for_result(self, future: Any) -> Any:
        from distributed import KilledWorker

        try:
            with self._wrap_connection_errors():
                return future.result()
        except KilledWorker:
            raise WorkerDiedError("its workers died: the input may be corrupt or too large") from None
        except ImportError as error:
            cause = f"a worker cannot import {error.name}; install Lobule on every worker"
            raise LobuleError(cause, self._address) from error

    @contextmanager
    def _wrap_connection_errors(self) -> Iterator[None]:
        from distributed.client import ClosedClientError

        try:
            yield
        except (CancelledError, ClosedClientError, OSError) as error:
            cause = "the connection to the scheduler was lost; run the command again to resume"
            raise LobuleError(cause, self._address) from error

    def close(self) -> None:
        self._client.close()


def analyze_on_worker(payload: bytes) -> Any:
    """Run `analyze_payload` on one core, as Dask runs a task on each core of a worker."""
    limit_cores(1)
    from lobule.cohort.case import analyze_payload

    return analyze_payload(payload)
