"""Helpers for tests of output directories."""

import csv
import json
import signal
from functools import partial

import numpy as np
from PIL import Image

from lobule.analysis.models import Models
from lobule.cohort.case import analyze_payload
from lobule.cohort.directory import CohortDirectory
from lobule.cohort.runner import RunCallbacks, RunConfig, run_jobs
from support.synthetic import read_csv


class InlinePool:
    """A worker pool that runs pickled tasks in this process, which saves the start-up of workers."""

    def __init__(self, core_counts):
        pass

    def count_workers(self):
        return 1

    def submit_task(self, payload):
        return partial(analyze_payload, payload)

    def close(self):
        pass


def read_tree(directory):
    """Return the content of every file under `directory`, including hidden ones, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != ".lock"]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_cases(output_directory):
    """Return the rows of cohort.csv by case, and assert that no case has two."""
    rows = read_csv(output_directory / "cohort.csv")
    rows_by_case = {row["case"]: row for row in rows}
    assert len(rows_by_case) == len(rows)
    return rows_by_case


def read_statuses(output_directory):
    return {case: row["status"] for case, row in read_cases(output_directory).items()}


def read_findings(case_directory):
    return json.loads((case_directory / "findings.json").read_bytes())


def read_labels(case_directory):
    return np.array(Image.open(case_directory / "lesions.png"))


def edit_table(path, edit_row, **dialect):
    """Save the table at `path` as a spreadsheet would, with the cells that `edit_row(row)` returns."""
    rows = [row | edit_row(row) for row in read_csv(path)]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def run_prepared_jobs(jobs, output_directory, scheduler=None, **callbacks):
    output_directory.mkdir(exist_ok=True)
    directory = CohortDirectory(output_directory)
    run_jobs(jobs, directory, RunConfig(scheduler=scheduler), Models(), RunCallbacks(**callbacks))


def raise_signal(signal_number, options):
    """A `Job.read` that terminates its worker."""
    signal.raise_signal(signal_number)
