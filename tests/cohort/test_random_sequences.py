"""Seeded sequences of analyses, corrections, in-place edits and kills lose no correction."""

import random
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from support.cohorts import edit_table, read_cases, read_findings, read_labels
from support.synthetic import read_csv, save_image

import lobule
from lobule.cohort.editor import CohortEditor
from lobule.cohort.edits import ReplaceMask
from lobule.cohort.run_log import RunLog

STEP_COUNT = 10
SQUARE_SIZE = 8


class SimulatedKill(BaseException):
    pass


@contextmanager
def kill_after(write_count):
    """Let `write_count` changes of the output directory succeed, and none after them, not even a cleanup."""
    remaining = [write_count]

    def wrap_write(function):
        def write_or_raise(*arguments, **options):
            remaining[0] -= 1
            if remaining[0] < 0:
                raise SimulatedKill
            return function(*arguments, **options)

        return write_or_raise

    with pytest.MonkeyPatch.context() as patch, suppress(SimulatedKill):
        for owner, name in ((Path, "replace"), (Path, "rename"), (RunLog, "append_record")):
            patch.setattr(owner, name, wrap_write(getattr(owner, name)))
        yield


class Session:
    """A user's steps, with the foreground that each case must have after them."""

    def __init__(self, seed, scans, output):
        self.rng = random.Random(seed)
        self.scans = scans
        self.output = output
        self.manifest = scans / "manifest.csv"
        self.manifest.write_text("case,image,arm\nx,a.png,1\ny,b.png,2\n")
        self.paths = {"x": scans / "a.png", "y": scans / "b.png"}
        self.square_count = 0
        lobule.analyze_cohort(self.manifest, output)
        self.expected = {case: read_labels(output / case) > 0 for case in self.paths}
        edit_table(output / "cohort.csv", lambda row: {"note": f"about {row['case']}"})

    def add_square(self, labels):
        """Return `labels` with a new lesion in the top rows, where the model finds none."""
        self.square_count += 1
        left = (SQUARE_SIZE + 2) * self.square_count
        labels = labels.astype(np.uint8)
        labels[4 : 4 + SQUARE_SIZE, left : left + SQUARE_SIZE] = labels.max() + 1
        return labels

    def rerun_cohort(self):
        inputs = self.rng.choice([self.manifest, self.scans, self.paths["x"]])
        options = self.rng.choice([{}, {"spacing_mm": 0.1}, {"spacing_mm": 0.2}, {"export": "radiomics"}])
        lobule.analyze_cohort(inputs, self.output, **options)

    def prepare_correction(self, case, can_remove):
        """Return a function that corrects `case`, and the foreground after it."""
        labels = read_labels(self.output / case)
        kind = self.rng.choice(
            ["file", "editor", "remove"] if can_remove and labels.any() else ["file", "editor"]
        )
        if kind == "remove":
            lesion_id = self.rng.choice(np.unique(labels[labels > 0]).tolist())
            foreground = (labels > 0) & (labels != lesion_id)
            return lambda: lobule.analyze_cohort(
                [], self.output, case=case, remove_lesion=lesion_id
            ), foreground
        labels = self.add_square(labels)
        if kind == "file":
            path = save_image(self.output.with_name("mask.png"), labels)
            return lambda: lobule.analyze_cohort(self.paths[case], self.output, lesions=path), labels > 0

        def apply_edit():
            with CohortEditor(self.output) as editor:
                editor.apply_edit(case, ReplaceMask("lesions", labels))

        return apply_edit, labels > 0

    def run_step(self):
        case = self.rng.choice(list(self.paths))
        action = self.rng.choice(
            ["correct", "correct", "edit in place", "edit in place, then correct", "rerun"]
        )
        write_count = self.rng.randrange(14) if self.rng.random() < 0.6 else 10**6
        if action.startswith("edit in place"):
            labels = self.add_square(read_labels(self.output / case))
            save_image(self.output / case / "lesions.png", labels)
            self.expected[case] = labels > 0
        if not action.endswith("correct"):
            with kill_after(write_count):
                self.rerun_cohort()
            self.check_after_rerun()
            return
        correct_case, foreground = self.prepare_correction(case, can_remove=action == "correct")
        is_complete = False
        with kill_after(write_count):
            correct_case()
            is_complete = True
        # A killed correction is applied entirely or not at all.
        self.check_after_rerun({case: [foreground] if is_complete else [foreground, self.expected[case]]})

    def check_after_rerun(self, alternatives=None):
        with kill_after(self.rng.randrange(20)):
            self.rerun_cohort()
        lobule.analyze_cohort(self.manifest, self.output)
        rows = read_cases(self.output)
        assert [(case, row["status"], row["arm"], row["note"]) for case, row in rows.items()] == [
            ("x", "ok", "1", "about x"),
            ("y", "ok", "2", "about y"),
        ]
        lesion_rows = read_csv(self.output / "lesions.csv")
        for case in self.paths:
            labels = read_labels(self.output / case)
            candidates = (alternatives or {}).get(case, [self.expected[case]])
            assert any(np.array_equal(labels > 0, candidate) for candidate in candidates)
            self.expected[case] = labels > 0
            findings = read_findings(self.output / case)
            pixel_area = np.prod(findings["provenance"]["spacing_mm"] or 1)
            areas = {lesion["id"]: round(lesion["area"] / pixel_area) for lesion in findings["lesions"]}
            assert areas == dict(zip(*np.unique(labels[labels > 0], return_counts=True), strict=True))
            assert [int(row["id"]) for row in lesion_rows if row["case"] == case] == list(areas)


@pytest.mark.parametrize("seed", range(2))
def test_random_sequence_keeps_every_correction_and_one_row_per_patient(
    seed, scans, output, inline_workers, skip_reports
):
    session = Session(seed, scans, output)
    for _ in range(STEP_COUNT):
        session.run_step()
