import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from support.cohorts import raise_signal, read_statuses, read_tree, run_prepared_jobs
from support.synthetic import read_csv

from lobule.cohort.discovery import find_jobs
from lobule.cohort.process_pool import WorkerDiedError, run_in_order
from lobule.core.mri import MriReadOptions
from lobule.io.output_directory import lock_directory


def wait_for_exit(process, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def test_rerun_after_sigkill_equals_uninterrupted_run(run, cohort, uninterrupted, output, inline_workers):
    with subprocess.Popen([sys.executable, "-m", "lobule", "analyze", cohort, "-o", output]) as process:
        while not (output / "scan-4").exists() and process.poll() is None:
            time.sleep(0.002)
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert workers
    assert all(map(wait_for_exit, workers))
    # The remains of a kill during a write.
    (output / ".lobule-0123456789ab").mkdir()
    (output / ".lobule-0123456789ab/report.html").write_text("half")
    with (output / ".receipts.jsonl").open("ab") as run_log:
        run_log.write(b'\n{"key": "12')
    result = run("analyze", cohort, "-o", output)
    assert result.status == 1
    assert "by an earlier run" in result.err
    assert read_tree(output) == read_tree(uninterrupted)


def test_full_disk_is_one_error_and_corrupts_nothing(
    run, cohort, uninterrupted, output, monkeypatch, inline_workers
):
    write_bytes, written_paths = Path.write_bytes, []

    def write_until_full(path, content):
        written_paths.append(path)
        if len(written_paths) <= 10:
            return write_bytes(path, content)
        write_bytes(path, content[:9])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        result = run("analyze", cohort, "-o", output)
    assert result.status == 2
    assert result.err.splitlines()[-1].startswith(f"error: {output}: cannot be written (No space left")
    files = {name: content for name, content in read_tree(output).items() if name != ".receipts.jsonl"}
    assert files.items() <= read_tree(uninterrupted).items()
    assert {path.name for path in output.iterdir() if path.is_dir()} == {"scan", "scan-2"}
    run("analyze", cohort, "-o", output)
    assert read_tree(output) == read_tree(uninterrupted)


def test_concurrent_run_is_refused(run, cohort, uninterrupted, output):
    shutil.copytree(uninterrupted, output)
    with lock_directory(output):
        result = run("analyze", cohort, "-o", output, "--export", "radiomics")
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert "another run is writing" in result.err
    assert read_tree(output) == read_tree(uninterrupted)


def test_case_that_kills_its_worker_fails_alone(cohort, output):
    jobs = find_jobs([cohort / "p0", cohort / "p3", cohort / "p4"], output, MriReadOptions())
    jobs[1] = replace(jobs[1], read=partial(raise_signal, signal.SIGKILL))
    results = []
    run_prepared_jobs(jobs, output, on_result=results.append)
    rows = read_csv(output / "cohort.csv")
    assert [row["status"] for row in rows] == ["ok", "failed", "ok"]
    assert rows[1]["error"].startswith("its worker died (Killed")
    assert str(results[1].error).startswith(str(cohort / "p3/scan.png"))


def test_script_without_main_guard_runs_once(scans, output, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import lobule\nprint('started')\nlobule.analyze_cohort({str(scans)!r}, {str(output)!r})"
    )
    assert subprocess.check_output([sys.executable, script], text=True).split() == ["started"]
    assert read_statuses(output) == {"a": "ok", "b": "ok"}


def test_run_in_order_bounds_prefetch_and_retries_one_death():
    submitted = []

    class Pool:
        def count_workers(self):
            return 2

        def submit_task(self, payload):
            submitted.append(payload)
            return partial(get_result, payload, is_first_attempt=submitted.count(payload) == 1)

    def get_result(payload, is_first_attempt):
        if payload == 1 and is_first_attempt:
            raise WorkerDiedError("died")
        return payload

    with closing(run_in_order(Pool(), range(10_000))) as results:
        assert [next(results) for _ in range(3)] == [0, 1, 2]
    assert len(submitted) < 20
