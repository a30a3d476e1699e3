"""Timers and public data access for the benchmarks."""

import os
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from select import select
from subprocess import PIPE

import psutil

LOBULE = Path(sys.executable).with_name("lobule")
OUTPUT_DIRECTORY = Path("{out}")
# A child's peak RSS includes its parent's at the fork, so a small launcher process starts it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def get_data_directory() -> Path:
    if "LOBULE_DATA" not in os.environ:
        sys.exit("set LOBULE_DATA to the directory of public data; see docs/figures.md")
    return Path(os.environ["LOBULE_DATA"]).resolve()


def unpack_study(study: str, directory: Path) -> Path:
    """Extract the public MRI study named `study` into `directory`, and return its path."""
    (archive_path,) = get_data_directory().glob(f"mri/*studies/{study}.tar.*")
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="data")
    return directory / study


def time_call(function: Callable[[Path], object], repeats: int = 3) -> float:
    """Return the median seconds of `function`, which receives a new output path on each call."""
    durations = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as directory:
            start = time.perf_counter()
            function(Path(directory, "out"))
            durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def time_command(
    *arguments: object, repeats: int = 3, statuses: Container[int] = (0,)
) -> tuple[float, float]:
    """Return the median seconds of a process, and the peak megabytes of it and its workers.

    `OUTPUT_DIRECTORY` in `arguments` is replaced by an empty temporary directory.
    """
    measurements = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as stderr_file:
            command_line = [directory if word is OUTPUT_DIRECTORY else str(word) for word in arguments]
            total_rss = 0
            with psutil.Popen(
                [sys.executable, "-c", LAUNCHER, *command_line], stdout=PIPE, stderr=stderr_file
            ) as launcher:
                while not select([launcher.stdout], [], [], 0.25)[0]:
                    with suppress(psutil.Error):
                        sizes = [process.memory_info().rss for process in launcher.children(recursive=True)]
                        total_rss = max(total_rss, sum(sizes))
                status, elapsed, max_rss = map(float, launcher.stdout.read().split())
            if status not in statuses:
                stderr_file.seek(0)
                raise RuntimeError(f"exit status {status:g}: {stderr_file.read()[-300:].strip()}")
            measurements.append((elapsed, max(max_rss, total_rss) / 1e6))
    return statistics.median(elapsed for elapsed, _ in measurements), max(peak for _, peak in measurements)
