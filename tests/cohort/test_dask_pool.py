import signal
import threading
import zipfile
from dataclasses import replace
from functools import partial

import psutil
import pytest
from support.cohorts import raise_signal, read_tree, run_prepared_jobs
from support.synthetic import read_csv

import lobule
from lobule.cohort.discovery import find_jobs
from lobule.core.mri import MriReadOptions

dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two worker processes on loopback. Dask retries nothing, so Lobule must."""
    local_directory = tmp_path_factory.mktemp("dask")
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, local_directory=local_directory, **LOOPBACK
        ) as cluster,
    ):
        yield cluster


def test_cluster_output_equals_local_output_despite_killed_worker(
    cluster, cohort, uninterrupted, output, monkeypatch
):
    monkeypatch.chdir(cohort.parent)  # The workers have another working directory.
    workers = [psutil.Process(next(iter(cluster.workers.values())).pid)]

    def kill_worker(result):
        while workers:
            workers.pop().kill()

    lobule.analyze_cohort(cohort.name, output, scheduler=cluster.scheduler_address, on_result=kill_worker)
    assert not workers
    assert read_tree(output) == read_tree(uninterrupted)


def test_case_that_kills_every_worker_fails_alone(cluster, cohort, tmp_path, output):
    with zipfile.ZipFile(tmp_path / "scans.zip", "w") as archive:
        for name in ("p0", "p3"):
            archive.write(cohort / name / "scan.png", f"{name}.png")
    first, second = find_jobs(tmp_path / "scans.zip", None, MriReadOptions())
    jobs = [replace(first, read=partial(raise_signal, signal.SIGKILL)), second]
    run_prepared_jobs(jobs, output, cluster.scheduler_address)
    rows = read_csv(output / "cohort.csv")
    assert [(row["status"], row["error"][:16]) for row in rows] == [
        ("failed", "its workers died"),
        ("ok", ""),
    ]


def test_invalid_scheduler_address_is_one_error(run, cohort, output):
    result = run("analyze", cohort / "p0", "-o", output, "--scheduler", "nonsense://")
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert "no Dask scheduler" in result.err


def test_run_waits_for_workers_and_reports_lost_scheduler(cohort, output):
    with distributed.LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        timer = threading.Timer(0.2, cluster.close)
        with pytest.raises(lobule.LobuleError, match="the scheduler was lost"):
            lobule.analyze_cohort(
                cohort / "p0", output, scheduler=cluster.scheduler_address, on_message=lambda _: timer.start()
            )
        timer.join()
