import threading

import pytest
from threadpoolctl import threadpool_limits

from lobule.core.parallel import _get_blas_controller, map_ordered, prefetch


def get_blas_threads(_=None):
    return {library["num_threads"] for library in _get_blas_controller().info()}


def test_map_ordered_restores_blas_threads_after_last_pool():
    get_blas_threads()
    with threadpool_limits(2, "blas"):
        first, second = (map_ordered(get_blas_threads, range(9), 2) for _ in range(2))
        assert next(first) == next(second) == {1}
        first.close()
        assert list(second) == [{1}] * 8
        assert get_blas_threads() == {2}


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("core_count", "expected_call_count"), [(1, 0), (2, 1)])
def test_prefetch_needs_a_second_core_and_discards_errors(monkeypatch, core_count, expected_call_count):
    monkeypatch.setattr("lobule.core.parallel.get_core_count", lambda: core_count)
    calling_threads, earlier_threads = [], set(threading.enumerate())

    def raise_error():
        calling_threads.append(threading.current_thread())
        raise OSError

    prefetch(raise_error)
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join()
    assert len(calling_threads) == expected_call_count
    assert threading.current_thread() not in calling_threads
