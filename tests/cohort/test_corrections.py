"""Corrections of ultrasound cases from the command line, and the user's files."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from support.cohorts import edit_table, read_cases, read_findings, read_labels, read_statuses
from support.synthetic import read_csv, save_image

import lobule
from lobule.cohort.in_place import match_lesion_ids

pytestmark = pytest.mark.usefixtures("inline_workers", "skip_reports")
CORNER = np.s_[20:40, 20:50]  # outside the phantom's lesion
CORNER_BOX = (10, 10, 60, 50)


@pytest.fixture
def analyze(run, output):
    def analyze(*arguments, status=0):
        result = run("analyze", *arguments, "-o", output)
        assert result.status == status, result.err
        return result

    return analyze


@pytest.fixture
def lesion_box(phantom):
    return lobule.Box.from_mask(phantom.mask).scale(1.5)


def paint_corner(case_directory, value=1):
    labels = read_labels(case_directory)
    labels[CORNER] = value
    return save_image(case_directory / "lesions.png", labels)


def test_box_persists_through_reruns_until_overwrite(analyze, scans, output):
    analyze(scans)
    automatic = read_labels(output / "a")
    analyze(scans / "a.png", "--box", *CORNER_BOX)
    corrected = read_labels(output / "a")
    assert corrected.any() and not (corrected & automatic).any()
    analyze(scans)
    analyze(scans, "--spacing-mm", 0.1)
    assert np.array_equal(read_labels(output / "a"), corrected)
    assert read_cases(output)["a"]["unit"] == "mm"
    analyze(scans, "--overwrite")
    assert np.array_equal(read_labels(output / "a"), automatic)


def test_repeated_boxes_are_all_used(analyze, scans, output, lesion_box):
    analyze("--box", *lesion_box, "--box", *CORNER_BOX, scans / "a.png")
    assert len(read_findings(output / "a")["lesions"]) == 2


def test_edits_accumulate_and_keep_ids_confidences_and_options(analyze, scans, output, phantom):
    analyze(scans, "--spacing-mm", 0.1)
    (automatic,) = read_findings(output / "a")["lesions"]
    analyze("--case", "a", "--box", *CORNER_BOX)
    first, second = read_findings(output / "a")["lesions"]
    assert first == automatic
    for _ in range(2):  # Repeating the command changes nothing.
        analyze(scans, "--case", "a", "--remove-lesion", 1)
    assert read_findings(output / "a")["lesions"] == [second]
    y, x = np.argwhere(phantom.mask).mean(axis=0)
    analyze(scans / "a.png", "--point", x, y)
    analyze(scans, "--spacing-mm", 0.1, "--export", "radiomics")
    rows = [row for row in read_csv(output / "lesions.csv") if row["case"] == "a"]
    assert [(row["id"], row["unit"]) for row in rows] == [("2", "mm"), ("3", "mm")]
    assert float(rows[0]["confidence"]) == second["confidence"]
    assert {case: row["supplied"] for case, row in read_cases(output).items()} == {"a": "lesions", "b": ""}


def test_mask_edited_in_place_becomes_correction(analyze, scans, output):
    analyze(scans)
    (automatic,) = read_findings(output / "a")["lesions"]
    edited = paint_corner(output / "a").read_bytes()
    analyze(scans, "--export", "radiomics")
    first, second = read_findings(output / "a")["lesions"]
    assert (first, second["area"], second["confidence"]) == (automatic, 600, None)
    assert read_cases(output)["a"]["supplied"] == "lesions"
    assert [path.read_bytes() for path in (output / "a/corrections/originals").iterdir()] == [edited]
    assert "2 by an earlier run" in analyze(scans, "--export", "radiomics").err


def test_invalid_in_place_edit_fails_case_and_is_kept(analyze, scans, output):
    analyze(scans)
    content = save_image(output / "a/lesions.png", np.zeros((9, 9), np.uint8)).read_bytes()
    assert "lesions.png was edited in place" in analyze(scans, status=1).err
    assert (output / "a/lesions.png").read_bytes() == content
    assert read_statuses(output) == {"a": "failed", "b": "ok"}


def test_in_place_edit_is_detected_without_checksums(analyze, scans, output):
    analyze(scans)
    (output / ".receipts.jsonl").unlink()
    paint_corner(output / "a")
    analyze(scans)
    assert {case: row["supplied"] for case, row in read_cases(output).items()} == {"a": "lesions", "b": ""}
    assert read_labels(output / "a")[CORNER].all()


def test_findings_saved_from_python_persist(analyze, scans, output):
    analyze(scans)
    lobule.load_findings(output / "a", scans / "a.png").remove_lesion(1).save(output / "a")
    analyze(scans)
    assert read_cases(output)["a"]["lesions"] == "0"


@pytest.mark.parametrize("is_edited", [False, True])
def test_supplied_mask_in_case_directory_is_not_deleted(analyze, scans, output, is_edited):
    analyze(scans / "a.png", "--export", "radiomics")
    path = output / "a/mask.nrrd"
    if is_edited:
        mask = sitk.ReadImage(path)
        mask[20:50, 20:40] = 2
        sitk.WriteImage(mask, path)
    content = path.read_bytes()
    analyze(scans / "a.png", "--lesions", path)
    assert path.read_bytes() == content
    analyze(scans, "--spacing-mm", 0.1)
    assert path.read_bytes() == content
    assert read_cases(output)["a"]["lesions"] == str(1 + is_edited)


def test_manifest_case_is_corrected_by_its_path(analyze, scans, output):
    (scans / "m.csv").write_text("case,image,spacing_mm,arm\nx,a.png,0.1,placebo\ny,b.png,0.2,drug\n")
    analyze(scans / "m.csv")
    analyze(scans / "a.png", "--box", *CORNER_BOX)
    corrected = read_labels(output / "x")
    for arguments in ([], [scans / "m.csv"], [scans]):
        if arguments:
            analyze(*arguments)
        rows = read_cases(output)
        assert [(case, row["arm"], row["unit"]) for case, row in rows.items()] == [
            ("x", "placebo", "mm"),
            ("y", "drug", "mm"),
        ]
        assert [row["arm"] for row in read_csv(output / "lesions.csv")] == ["placebo", "drug"]
        assert np.array_equal(read_labels(output / "x"), corrected)


def test_correction_follows_moved_input(analyze, scans, output, tmp_path):
    analyze(scans)
    analyze("--case", "a", "--remove-lesion", 1)
    moved = Path(shutil.move(scans, tmp_path / "moved"))
    assert "is missing" in analyze("--case", "a", "--point", 30, 30, status=2).err
    (moved / "a.png").rename(moved / "renamed.png")
    analyze(moved, "--spacing-mm", 0.1)
    assert {case: row["lesions"] for case, row in read_cases(output).items()} == {"a": "0", "b": "1"}
    assert read_csv(output / "sources.csv")[0]["path"] == str(moved / "renamed.png")


def test_changed_input_does_not_replace_correction(analyze, scans, output, phantom):
    analyze(scans)
    analyze("--case", "a", "--remove-lesion", 1)
    save_image(scans / "a.png", phantom.image[3:])
    assert "changed after it was corrected" in analyze(scans, status=1).err
    assert read_statuses(output) == {"a": "failed", "b": "ok"}
    save_image(scans / "a.png", phantom.image)
    analyze(scans)
    assert read_cases(output)["a"]["lesions"] == "0"


def test_manifest_masks_and_boxes_are_used_or_reported(analyze, scans, output, phantom):
    mask = np.zeros_like(phantom.mask)
    mask[CORNER] = True
    save_image(scans / "mask.png", mask)
    save_image(scans / "c.png", phantom.image[1:])
    rows = ["m,a.png,mask.png,,,,,", f"box,b.png,,{','.join(map(str, CORNER_BOX))},", "normal,c.png,,,,,,0"]
    (scans / "m.csv").write_text("\n".join(["case,image,mask,x0,y0,x1,y1,label", *rows]))
    assert "3 rows are not used; --use-masks" in analyze(scans / "m.csv").err
    analyze(scans / "m.csv", "--use-masks")
    assert np.array_equal(read_labels(output / "m"), mask)
    assert read_findings(output / "box")["provenance"]["box"] == list(CORNER_BOX)
    assert read_cases(output)["normal"]["lesions"] == "0"
    analyze("--case", "m", "--remove-lesion", 1)
    assert "3 by an earlier run" in analyze(scans / "m.csv", "--use-masks").err
    assert read_cases(output)["m"]["lesions"] == "0"


def test_user_columns_survive_reruns_and_removals(analyze, scans, output):
    (scans / "b.png").rename(scans / "007.png")
    analyze(scans)
    note = "=odd; 'see' \"report\"\nline 2"
    edit_table(
        output / "cohort.csv", lambda row: {"case": row["case"].lstrip("0"), "My note": note}, delimiter=";"
    )
    edit_table(output / "lesions.csv", lambda row: {"biopsy": f"of {row['case']}"})
    analyze(scans, "--spacing-mm", 0.1)
    analyze("--case", "a", "--remove-lesion", 1)
    cohort = lobule.load_cohort(output)
    assert cohort.cases.set_index("case")["My note"].to_dict() == {"007": note, "a": note}
    assert cohort.lesions["biopsy"].tolist() == ["of 007"]
    assert read_csv(output / "removed_rows.csv") == [
        {"case": "a", "table": "lesions.csv", "row": "1", "biopsy": "of a"}
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--case", "z"), "no case 'z'"),
        (("--case", "a", "--remove-lesion", 9), "no lesion with id 9"),
        (("--case", "a", "--remove-lesion", 1, "--overwrite"), "edits the existing lesions"),
        (("--case", "a", "--point", 1), "expected 2 numbers"),
        (("--case", "a", "--point", -1, -2.5, 3), "2 finite numbers"),
        (("--point", 30, 30), "is for one case"),
        (("--box", *CORNER_BOX), "is for one case"),
        (("--use-masks",), "no input is a manifest"),
    ],
)
def test_invalid_correction_is_one_error_and_changes_nothing(analyze, scans, output, arguments, cause):
    analyze(scans)
    before = read_cases(output)
    (line,) = analyze(scans, *arguments, status=2).err.splitlines()
    assert cause in line
    assert read_cases(output) == before


def test_error_after_dicom_read_exits_without_traceback(cohort, output):
    command = [
        sys.executable,
        "-m",
        "lobule",
        "analyze",
        cohort / "p5/z.dcm",
        "-o",
        output,
        "--box",
        *"123456",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr


def test_match_lesion_ids_gives_each_id_to_largest_overlap():
    previous = np.array([5, 5, 5, 0, 2, 0, 0])
    assert match_lesion_ids(np.array([1, 2, 2, 0, 3, 0, 4]), previous, 8).tolist() == [8, 5, 5, 0, 2, 0, 9]
