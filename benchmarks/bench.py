"""Time every command beside its peers. docs/figures.md gives the method."""

import argparse
import compileall
import os
import platform
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path

import lobule
from lobule.core.parallel import THREAD_VARIABLES, get_core_count

# Clear inherited thread limits before the numerical libraries load: they would slow the peers most.
for variable in THREAD_VARIABLES:
    os.environ.pop(variable, None)

import ceilings  # noqa: E402
import commands  # noqa: E402
import kernels  # noqa: E402
import table  # noqa: E402
import targets  # noqa: E402
from inputs import BenchmarkInputs  # noqa: E402

GROUPS = {
    "headline": targets.create_headline_rows,
    "density": targets.create_density_rows,
    "change": targets.create_change_rows,
    "ultrasound": commands.create_ultrasound_rows,
    "mri": commands.create_mri_rows,
    "lesion-study": commands.create_lesion_study_rows,
    "import": commands.create_import_rows,
    "surfaces": kernels.create_surface_rows,
    "tiling": kernels.create_tiling_rows,
    "ceilings": ceilings.create_ceiling_rows,
    "data": commands.create_data_rows,
    "training": commands.create_training_rows,
    "other": commands.create_other_rows,
    "cohort": targets.create_cohort_rows,
    "imported-nnunet": targets.create_imported_nnunet_rows,
}
DEFAULT_GROUPS = [name for name in GROUPS if name not in ("cohort", "imported-nnunet")]  # Those are long.


def get_processor_name() -> str:
    with suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    return platform.machine()


def run_rows(rows: list[table.BenchmarkRow], directory: Path, caption: str, minutes: float) -> None:
    start = time.monotonic()
    print(caption, "", table.HEADER, sep="\n")
    for index, row in enumerate(rows):
        if time.monotonic() - start > 60 * minutes:
            row.problem = "not run: out of time"
        else:
            try:
                with redirect_stdout(sys.stderr):
                    row.measure(row)
            except Exception as error:
                traceback.print_exc()
                row.problem = f"failed: {type(error).__name__}"
        if row.tenfold:
            row.compute_growth(rows[index - 1])
        print(table.format_line(row.format_cells()), flush=True)
        table.save_table(rows[: index + 1], directory, caption)
    table.plot_table(rows, directory / "table.png")
    print(f"\n{(time.monotonic() - start) / 60:.1f} minutes. The table and its chart are in {directory}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=DEFAULT_GROUPS, help="groups of rows")
    parser.add_argument("--quick", action="store_true", help="run each kind of row once, on small inputs")
    parser.add_argument("--minutes", type=float, default=21, help="start no row after this long")
    parser.add_argument("--inputs", type=Path, help="cache directory for the generated inputs")
    parser.add_argument("--baseline", type=Path, help="src/ of another version, as the peer of the cine")
    parser.add_argument("--output", "-o", type=Path, default=Path("bench-results"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # As pip does on installing. Otherwise a checkout may be compiled again by every cold command.
    compileall.compile_dir(Path(lobule.__file__).parent, quiet=1)
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        inputs = BenchmarkInputs(options.inputs or Path(temporary), options.quick, options.baseline)
        rows = [row for group in options.only for row in GROUPS[group](inputs)]
        rows = [row for row in rows if not (options.quick and row.tenfold)]
        caption = f"On {get_core_count()} cores of {get_processor_name()}."
        if options.quick:
            caption += " A quick run, with reduced peers: do not quote it."
        run_rows(rows, options.output, caption, options.minutes)
    sys.exit(any(row.problem for row in rows))


if __name__ == "__main__":
    main()
