import numpy as np
import pytest
from support.cohorts import edit_table, read_cases, read_findings, read_labels, read_tree
from support.synthetic import create_ultrasound_dataset, read_csv, save_image

import lobule
from lobule.cohort.editor import CohortEditor, VersionConflictError
from lobule.cohort.edits import AddLesion, RemoveLesion, ReplaceMask
from lobule.core.errors import InputError, OutputError

pytestmark = pytest.mark.usefixtures("inline_workers")
CORNER_BOX = (10, 10, 60, 50)


@pytest.fixture
def results(scans, output):
    return lobule.analyze_cohort(scans, output, spacing_mm=0.1).directory


def test_undo_across_restarts_restores_every_file(results, scans):
    before = read_tree(results)
    with CohortEditor(results) as editor:
        editor.apply_edit("a", AddLesion(box=CORNER_BOX))
        assert editor.get_row("a")["lesions"] == "2"
    lobule.analyze_cohort([], results, case="a", remove_lesion=1)
    with CohortEditor(results) as editor:
        assert editor.list_edits("a") == ["add lesion at box 10 10 60 50", "remove lesion 1"]
        assert [lesion.id for lesion in editor.undo_edit("a").lesions] == [1, 2]
        editor.undo_edit("a")
        with pytest.raises(InputError, match="no correction to undo"):
            editor.undo_edit("a")
    assert {
        name: content for name, content in read_tree(results).items() if "corrections" not in name
    } == before


def test_edit_is_stored_at_once_and_next_session_derives_outputs(results, monkeypatch):
    report = (results / "a/report.html").read_bytes()
    with monkeypatch.context() as patch, CohortEditor(results) as editor:
        patch.setattr(editor, "flush", list)  # as if killed
        editor.apply_edit("a", RemoveLesion(1))
    assert not read_labels(results / "a").any()
    assert read_findings(results / "a")["lesions"] == []
    with CohortEditor(results):
        pass
    assert read_cases(results)["a"]["lesions"] == "0"
    assert (results / "a/report.html").read_bytes() != report


def test_edited_case_is_finished_for_rerun(results, scans):
    with CohortEditor(results) as editor:
        editor.apply_edit("a", RemoveLesion(1))
    case_results = []
    lobule.analyze_cohort(scans, results, spacing_mm=0.1, on_result=case_results.append)
    assert [result.is_resumed for result in case_results] == [True, True]


def test_stale_version_invalid_case_and_second_writer_are_refused(results, scans):
    with CohortEditor(results) as editor:
        version = editor.get_version("a")
        assert editor.open_case("a") is editor.open_case("a")
        editor.apply_edit("a", RemoveLesion(1), version)
        with pytest.raises(VersionConflictError):
            editor.apply_edit("a", AddLesion(box=CORNER_BOX), version)
        with pytest.raises(InputError, match="no case"):
            editor.open_case("../scans")
        with pytest.raises(OutputError, match="another run"):
            lobule.analyze_cohort(scans, results)
        save_image(scans / "b.png", editor.open_case("a").pixels)
        with pytest.raises(InputError, match="changed after its analysis"):
            editor.open_case("b")


def test_open_case_adopts_in_place_edit_that_undo_reverts(results):
    automatic = read_labels(results / "a")
    save_image(results / "a/lesions.png", automatic * 0)
    with CohortEditor(results) as editor:
        assert editor.open_case("a").lesions == []
        assert editor.list_edits("a") == ["edit lesions.png in place"]
        assert np.array_equal(editor.undo_edit("a").mask.array, automatic)


def test_review_persists_and_acceptance_retains_masks(results, scans, monkeypatch):
    with CohortEditor(results) as editor:
        edit_table(results / "cohort.csv", lambda row: {"reader": "second"})
        editor.set_review("a", status="accepted", note="-looks fine")
        editor.set_review("b", status="excluded")
    automatic = read_labels(results / "a")
    with monkeypatch.context() as patch:
        patch.setattr("lobule.cohort.case.analyze_study", None)  # The model must not run on a.png.
        lobule.analyze_cohort(scans / "a.png", results, spacing_mm=0.2)
    cases = lobule.load_cohort(results).cases
    assert cases["review_status"].tolist() == ["accepted", "excluded"]
    assert (cases["review_note"][0], cases["voxel_row_mm"][0]) == ("-looks fine", 0.2)
    assert cases["reader"].tolist() == ["second", "second"]
    assert np.array_equal(read_labels(results / "a"), automatic)
    lobule.analyze_cohort(scans, results, overwrite=True)
    assert [row["review_status"] for row in read_cases(results).values()] == ["", "excluded"]


def test_export_reviewed_writes_accepted_cases_as_manifest(run, scans, output, phantom, tmp_path):
    dataset = create_ultrasound_dataset([phantom.image, phantom.image[::-1]])
    dataset.PatientID = "12345"
    dataset.save_as(scans / "cine.dcm")
    cine = next(case for case in lobule.analyze_cohort(scans, output) if case.startswith("us-"))
    assert "no case has the review_status" in run("export-reviewed", output, "-o", tmp_path / "data").err
    with CohortEditor(output) as editor:
        editor.apply_edit("a", RemoveLesion(1))
        editor.apply_edit(cine, ReplaceMask("lesions", phantom.mask[::-1], frame=1))
        for case in ("a", cine):
            editor.set_review(case, status="accepted")
    assert run("export-reviewed", output, "-o", tmp_path / "data").status == 0
    first, second = read_csv(tmp_path / "data/manifest.csv")
    assert (first["case"], first["label"], second["label"]) == ("a", "0", "1")
    assert second["patient"] == read_cases(output)[cine]["patient_pseudonym"] != ""
    exported = lobule.analyze_cohort(tmp_path / "data/manifest.csv", tmp_path / "again", use_masks=True)
    assert np.array_equal(exported[cine].mask.array, phantom.mask[::-1])
    assert "is not empty" in run("export-reviewed", output, "-o", tmp_path / "data").err
