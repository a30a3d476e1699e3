"""The review page in Chromium, against a real server."""

import json
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pydicom
import pytest
from support.browser import MARKUP
from support.synthetic import compute_dice, read_csv

import lobule
from lobule.io.tables.writer import write_table
from lobule.review.server import start_server

TO_SCREEN_SCRIPT = """([x, y]) => {
    const point = new DOMPoint(x, y).matrixTransform(document.querySelector("#stage g").getScreenCTM());
    return [point.x, point.y];
}"""


class ReviewPage:
    """A browser tab. Each method waits until the page is idle. Positions are pixels of the slice."""

    def __init__(self, context, url, case=""):
        self.errors = []
        self.page = context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.goto(f"{url}#{case}")
        self.wait_until_idle()

    @property
    def lesion_ids(self):
        return [int(text) for text in self.page.locator("#lesions b").all_inner_texts()]

    def get_text(self, element_id):
        return self.page.inner_text(f"#{element_id}")

    def wait_until_idle(self):
        self.page.wait_for_selector("body[aria-busy=false]")
        assert not self.errors

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def drag_pointer(self, *positions):
        screen_positions = [self.page.evaluate(TO_SCREEN_SCRIPT, list(map(float, xy))) for xy in positions]
        self.page.mouse.move(*screen_positions[0])
        self.page.mouse.down()
        for position in screen_positions[1:]:
            self.page.mouse.move(*position)
        self.page.mouse.up()
        self.wait_until_idle()

    def apply_tool(self, key, *positions):
        self.press_keys(key)
        self.drag_pointer(*positions)
        assert self.get_text("message") == "Saved."

    def remove_all_lesions(self):
        for _ in self.lesion_ids:
            self.press_keys("l", "Delete")
        assert self.lesion_ids == []


@contextmanager
def open_review(context, cohort, case=""):
    """Start a server and open a tab. Each use is a restart."""
    with start_server(cohort) as url:
        tab = ReviewPage(context, url, case)
        yield tab
        tab.page.close()


def get_rows(cohort, table, case):
    return [row for row in read_csv(cohort / table) if row["case"] == case]


def count_seg_pixels(case_directory):
    """Return the pixel count of each segment of seg.dcm, by lower-case label."""
    dataset = pydicom.dcmread(case_directory / "seg.dcm")
    frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    labels = {segment.SegmentNumber: segment.SegmentLabel.lower() for segment in dataset.SegmentSequence}
    counts = dict.fromkeys(labels.values(), 0)
    for frame, group in zip(frames, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        counts[labels[group.SegmentIdentificationSequence[0].ReferencedSegmentNumber]] += int(frame.sum())
    return counts


def load_verified_findings(cohort, case):
    """Load a case, and assert that its mask, lesions.csv and the SEG have the same lesions."""
    findings = lobule.load_findings(cohort / case)
    mask_counts = {
        f"lesion {lesion.id}": (findings.mask.array == lesion.id).sum() for lesion in findings.lesions
    }
    assert sum(mask_counts.values()) == np.count_nonzero(findings.mask.array)
    seg_counts = count_seg_pixels(cohort / case)
    assert {label: count for label, count in seg_counts.items() if "lesion" in label} == mask_counts
    assert [(int(row["id"]), float(row["long_axis"])) for row in get_rows(cohort, "lesions.csv", case)] == [
        (lesion.id, lesion.long_axis) for lesion in findings.lesions
    ]
    return findings


def test_ultrasound_edits_survive_restart(context, cohort, screen):
    (original,) = lobule.load_findings(cohort / "still").lesions
    positions = np.argwhere(screen.mask)[:, ::-1]
    center = positions.mean(axis=0)
    with open_review(context, cohort, "still") as tab:
        tab.apply_tool("d", (200, 400), (260, 400))
        tab.apply_tool("e", (260, 380), (260, 420))
    findings = load_verified_findings(cohort, "still")
    assert findings.lesions[0] == original
    assert findings.mask.array[400, [180, 205, 235, 260]].tolist() == [0, 2, 2, 0]
    assert "Edited by the user" in (cohort / "still/report.html").read_text("utf-8")

    with open_review(context, cohort, "still") as tab:
        assert tab.lesion_ids == [1, 2]
        tab.press_keys("z", "v")
        tab.drag_pointer(center)
        tab.press_keys("Delete")
        assert tab.lesion_ids == [2]
        tab.apply_tool("c", center)
    findings = load_verified_findings(cohort, "still")
    assert findings.mask.array[400, 260] == 2
    assert compute_dice(findings.mask.array == 3, screen.mask) > 0.8

    with open_review(context, cohort, "still") as tab:
        tab.remove_all_lesions()
        tab.apply_tool("b", positions.max(axis=0) + 5, positions.min(axis=0) - 5)
        tab.press_keys("a")
    findings = load_verified_findings(cohort, "still")
    assert compute_dice(findings.mask.array == 4, screen.mask) > 0.8
    assert get_rows(cohort, "cohort.csv", "still")[0]["review_status"] == "accepted"


def test_mri_edits_survive_restart(context, mri_cohort):
    cohort, reference = mri_cohort
    (case,) = [row["case"] for row in read_csv(cohort / "cohort.csv")]
    original = lobule.load_findings(cohort / case)
    assert original.mask.grid.matches(original.mask.grid.to_canonical())
    indices = np.argwhere(reference.array)
    z, y, x = indices.mean(axis=0).round().astype(int)
    other_side = 3 - original.breast.array[z, y, x]
    other_y, other_x = np.argwhere(original.breast.array[z] == other_side).mean(axis=0).round().astype(int)
    flipped_z = reference.grid.shape[0] - 1 - z

    def select_slice(tab, plane_key, index):
        tab.press_keys(plane_key)
        tab.page.fill("#slice", str(index))
        tab.wait_until_idle()

    with open_review(context, cohort) as tab:
        tab.remove_all_lesions()
        select_slice(tab, "1", z)
        tab.apply_tool("b", indices.min(axis=0)[:0:-1] - 1, indices.max(axis=0)[:0:-1] + 1)
        tab.remove_all_lesions()
        select_slice(tab, "3", x)
        tab.apply_tool("c", (y, flipped_z))
        select_slice(tab, "2", other_y)
        tab.apply_tool("d", (other_x, flipped_z))
        prompted_id, painted_id = tab.lesion_ids
    findings = load_verified_findings(cohort, case)
    assert compute_dice(findings.mask.array == prompted_id, reference.array) > 0.6
    painted_indices = np.argwhere(findings.mask.array == painted_id)
    assert painted_indices.mean(axis=0) == pytest.approx([z, other_y, other_x], abs=0.1)
    seg_counts = count_seg_pixels(cohort / case)

    with open_review(context, cohort) as tab:
        tab.press_keys("z", "z", "z")
        assert tab.lesion_ids == [prompted_id - 1]
        select_slice(tab, "1", z)
        tab.press_keys("m", "s")
        tab.apply_tool("e", (other_x + 8, other_y))
        tab.press_keys("m")
        tab.apply_tool("d", (other_x - 12, other_y), (other_x - 4, other_y + 10))
    findings = load_verified_findings(cohort, case)
    assert compute_dice(findings.mask.array, reference.array) > 0.6
    assert original.breast.array[z - 1 : z + 2, other_y, other_x + 8].all()
    assert not findings.breast.array[z - 1 : z + 2, other_y, other_x + 8].any()
    assert (findings.fgt.array > original.fgt.array).any()
    count_changes = [
        count - seg_counts.get(label, count) for label, count in count_seg_pixels(cohort / case).items()
    ]
    for kind in ("breast", "fgt"):
        before, after = (np.count_nonzero(result.masks[kind].array) for result in (original, findings))
        assert after - before in set(count_changes) - {0}
    side = "right" if other_side == 1 else "left"
    (row,) = [row for row in get_rows(cohort, "breasts.csv", case) if row["side"] == side]
    assert float(row["breast_ml"]) == findings.density[side].breast_ml < original.density[side].breast_ml
    assert float(row["fgt_ml"]) == findings.density[side].fgt_ml != original.density[side].fgt_ml


def test_cine_edit_changes_only_displayed_frame(context, cohort):
    original = lobule.load_findings(cohort / "cine")
    with open_review(context, cohort, "cine") as tab:
        tab.press_keys("ArrowUp", "ArrowUp")
        assert tab.get_text("slice-number") == "3 of 3"
        tab.apply_tool("d", (200, 400), (260, 400))
    findings = load_verified_findings(cohort, "cine")
    assert (findings.frame, findings.mask.array[400, 230]) == (2, findings.lesions[-1].id)
    assert findings.frames[0].lesions[0].box == original.frames[0].lesions[0].box
    with open_review(context, cohort, "cine") as tab:
        assert tab.lesion_ids == [lesion.id for lesion in findings.lesions]


def test_failed_case_comes_first_and_can_be_excluded(context, cohort):
    note = f"=1+1 ax {MARKUP}"
    with open_review(context, cohort) as tab:
        assert tab.get_text("name") == "broken"
        assert tab.page.is_disabled("#accept") and tab.page.is_visible("#unavailable")
        tab.press_keys("n")
        tab.page.keyboard.type(note)
        tab.press_keys("Escape", "x")
        assert tab.get_text("name") != "broken"
        assert tab.get_text("progress") == "1 of 3 reviewed"
    (row,) = get_rows(cohort, "cohort.csv", "broken")
    assert (row["review_status"], row["review_note"]) == ("excluded", f"'{note}")
    with open_review(context, cohort, "broken") as tab:
        assert (tab.get_text("review"), tab.page.input_value("#note")) == ("excluded", note)


def test_stale_tab_cannot_edit_accept_or_overwrite_note(context, cohort):
    with open_review(context, cohort, "still") as first:
        second = ReviewPage(context, first.page.url.partition("#")[0], "still")
        first.apply_tool("d", (200, 400))
        second.press_keys("d")
        second.drag_pointer((300, 400))
        assert "another tab" in second.get_text("message")
        assert second.lesion_ids == [1, 2]
        second.apply_tool("d", (300, 400))
        first.press_keys("a")
        assert (first.get_text("review"), first.lesion_ids) == ("unreviewed", [1, 2, 3])
        for tab, note in ((first, "first"), (second, "second")):
            tab.page.fill("#note", note)
            tab.press_keys("Escape")
        second.press_keys("a")
    assert len(load_verified_findings(cohort, "still").lesions) == 3
    assert get_rows(cohort, "cohort.csv", "still")[0]["review_note"].split() == ["first", "second"]


def test_cohort_of_1000_is_listed_searched_and_edited(context, cohort):
    # Rows without directories: a case's files are read only when it is opened.
    rows = read_csv(cohort / "cohort.csv")
    (still_row,) = get_rows(cohort, "cohort.csv", "still")
    write_table(cohort / "cohort.csv", [*(still_row | {"case": f"c{index}"} for index in range(997)), *rows])
    with open_review(context, cohort) as tab:
        assert (tab.get_text("progress"), tab.get_text("name")) == ("0 of 1000 reviewed", "broken")
        tab.page.fill("#search", "still")
        tab.press_keys("Escape", "ArrowRight")
        tab.apply_tool("d", (200, 400))
        tab.press_keys("a")
        assert tab.get_text("progress") == "1 of 1000 reviewed"
    assert len(load_verified_findings(cohort, "still").lesions) == 2
    assert len(read_csv(cohort / "cohort.csv")) == 1000


def test_kill_loses_no_saved_edit(context, cohort):
    with subprocess.Popen(
        [sys.executable, "-m", "lobule", "review", cohort], stdout=subprocess.PIPE
    ) as process:
        try:
            tab = ReviewPage(context, process.stdout.readline().decode().strip(), "still")
            tab.apply_tool("d", (200, 400))
            tab.press_keys("a")
        finally:
            process.kill()
    tab.press_keys("x")
    assert tab.get_text("message").startswith("Not saved")
    assert len(json.loads((cohort / "still/findings.json").read_bytes())["lesions"]) == 2
    with start_server(cohort):
        pass
    assert len(load_verified_findings(cohort, "still").lesions) == 2
    assert get_rows(cohort, "cohort.csv", "still")[0]["review_status"] == "accepted"
