"""`analyze` on a cohort and on one ten times as large: time, memory, and an empty rerun."""

import argparse
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil
from inputs import write_studies
from timing import LOBULE, get_data_directory

from lobule.datasets.manifest import read_manifest


def write_images(directory: Path, size: int) -> Path:
    """Write `size` copies of the public images. Trailing bytes give each file a distinct checksum."""
    directory.mkdir()
    paths = [row.paths["image"] for row in read_manifest(get_data_directory() / "ultrasound")]
    for index, path in zip(range(size), cycle(paths)):
        (directory / f"{index:06}{path.suffix}").write_bytes(path.read_bytes() + str(index).encode())
    return directory


def time_analyze(cohort: Path, output: Path) -> tuple[float, float]:
    """Return the seconds of `lobule analyze`, and the peak megabytes of it and its workers."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([LOBULE, "analyze", cohort, "-o", output], stderr=subprocess.DEVNULL)
    while True:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children())))
        with suppress(psutil.TimeoutExpired):
            status = process.wait(0.25)
            break
    if status:
        raise SystemExit(f"lobule analyze ended with status {status}")
    return time.perf_counter() - start, peak / 1e6


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--mri", action="store_true", help="DICOM MRI studies, in place of ultrasound images")
parser.add_argument("--size", type=int, help="of the smaller cohort: 1,000 images or 10 studies")
options = parser.parse_args()
write_cohort, default_size, case_noun = (
    (write_studies, 10, "studies") if options.mri else (write_images, 1000, "images")
)
smaller_size = options.size or default_size
runs = []
for size in (smaller_size, 10 * smaller_size):
    with tempfile.TemporaryDirectory() as temporary:
        cohort, output = write_cohort(Path(temporary, "in"), size), Path(temporary, "out")
        (first_seconds, memory), (rerun_seconds, _) = (
            time_analyze(cohort, output),
            time_analyze(cohort, output),
        )
    runs.append((first_seconds, memory))
    print(
        f"{size} {case_noun}: {first_seconds:.1f} s, {memory:.0f} MB; "
        f"rerun {rerun_seconds:.2f} s ({rerun_seconds / first_seconds:.1%})"
    )
print(
    f"10× the {case_noun}: {runs[1][0] / runs[0][0]:.1f}× the time, {runs[1][1] / runs[0][1]:.2f}× the memory"
)
