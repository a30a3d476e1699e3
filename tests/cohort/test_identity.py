"""Every patient in the input has exactly one row."""

import shutil
import zipfile

import numpy as np
import pytest
from support.cohorts import edit_table, read_cases, read_statuses, read_tree
from support.synthetic import create_ultrasound_dataset, read_csv, save_image
from support.synthetic_mri import GRID, PHASES, create_datasets, create_dce_datasets, write_datasets

import lobule
from lobule.io.volumes import encode_nifti

pytestmark = pytest.mark.usefixtures("inline_workers", "skip_reports")
SUBTRACTION = {"ImageType": ["DERIVED", "SECONDARY", "SUBTRACTION"], "SeriesDescription": "SUB"}


@pytest.fixture
def study(tmp_path):
    """A DICOM study with a directory for each series."""
    for index, series in enumerate(create_dce_datasets()):
        write_datasets(tmp_path / f"in/patient/series{index}", series)
    return tmp_path / "in/patient"


def analyze_inputs(inputs, output, **options):
    """Return the `CaseResult`s of a run."""
    results = []
    lobule.analyze_cohort(inputs, output, correct_motion=False, on_result=results.append, **options)
    return results


def write_volumes(directory, arrays_by_stem):
    directory.mkdir(parents=True, exist_ok=True)
    for stem, array in arrays_by_stem.items():
        (directory / f"{stem}.nii.gz").write_bytes(encode_nifti(lobule.Image(array, GRID)))


def test_patient_with_only_subtractions_gets_failed_row(run, scans, output):
    write_datasets(scans / "dicom", create_datasets(PHASES[0], 9, study="maps", **SUBTRACTION))
    write_volumes(scans / "p2", {"subtraction": PHASES[1] - PHASES[0]})
    assert run("analyze", scans, "-o", output).status == 1
    errors = [row["error"] for row in read_cases(output).values() if row["status"] == "failed"]
    assert len(errors) == 2
    assert all("only derived series" in error for error in errors)


def test_sources_path_names_whole_study_and_subset_is_refused(study, output):
    (result,) = analyze_inputs(study.parent, output)
    (source,) = read_csv(output / "sources.csv")
    assert source["path"] == str(study)
    assert analyze_inputs(source["path"], output)[0].is_resumed
    before = read_tree(output)
    (subset_result,) = analyze_inputs(study / "series0", output)
    assert (subset_result.case, subset_result.status) == (result.case, "failed")
    assert "give the whole study" in subset_result.error.cause
    assert {name: content for name, content in read_tree(output).items() if name[0] != "."} == {
        name: content for name, content in before.items() if name[0] != "."
    }


def test_case_is_reopened_from_series_path_of_version_0_1(study, output):
    (result,) = analyze_inputs(study, output)
    (output / ".receipts.jsonl").unlink()
    edit_table(output / "sources.csv", lambda row: {"path": study / "series0", "files": ""})
    (reopened,) = analyze_inputs([], output, case=result.case)
    assert reopened.findings == result.findings


def test_partial_copy_of_dicom_study_is_one_case(study, output, tmp_path):
    copy = shutil.copytree(study, tmp_path / "copy", ignore=shutil.ignore_patterns("series2"))
    (result,) = analyze_inputs([copy, study], output)
    assert result.findings["provenance"]["input_sha256"] == lobule.read(study).compute_fingerprint()
    assert analyze_inputs(copy, output)[0].status == "failed"
    assert read_statuses(output) == {result.case: result.status}


def test_completed_study_replaces_its_partial_results(study, output, tmp_path):
    copy = shutil.copytree(study, tmp_path / "copy", ignore=shutil.ignore_patterns("series2"))
    (partial,) = analyze_inputs(copy, output)
    (complete,) = analyze_inputs(study, output)
    assert complete.findings["provenance"]["input_sha256"] != partial.findings["provenance"]["input_sha256"]
    assert list(read_cases(output)) == [partial.case]


def test_partial_copy_of_nifti_study_is_flagged(tmp_path, output):
    write_volumes(tmp_path / "in/a/p1", {f"dce_{index}": PHASES[index] for index in range(3)})
    write_volumes(tmp_path / "in/b/p1", {f"dce_{index}": PHASES[index] for index in range(2)})
    analyze_inputs(tmp_path / "in", output)
    (first, second) = read_cases(output).values()
    assert (first["duplicate_of"], second["duplicate_of"]) == ("", first["case"])


def test_copied_dicom_image_is_skipped_and_copied_png_is_flagged(scans, output, phantom):
    create_ultrasound_dataset(phantom.image).save_as(scans / "x.dcm")
    shutil.copy(scans / "x.dcm", scans / "y.dcm")
    shutil.copy(scans / "a.png", scans / "c.png")
    for _ in range(2):
        assert [result.status for result in analyze_inputs(scans, output)] == ["ok"] * 4 + ["skipped"]
        assert [row["duplicate_of"] for row in read_cases(output).values()] == ["", "", "a", ""]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_only_lobule_files_are_skipped_beside_findings_json(scans, output, phantom, tmp_path, is_zipped):
    save_image(scans / "foreign/c.png", phantom.image[1:])
    (scans / "foreign/findings.json").write_text('{"radiologist": "none"}')
    save_image(scans / "saved/d.png", phantom.image[2:])
    lobule.analyze(scans / "saved/d.png").save(scans / "saved", export="radiomics")
    save_image(scans / "saved/deeper/e.png", phantom.image[3:])
    path = shutil.make_archive(tmp_path / "scans", "zip", scans) if is_zipped else scans
    assert zipfile.is_zipfile(path) == is_zipped
    analyze_inputs(path, output)
    assert read_statuses(output) == dict.fromkeys("abcde", "ok")


def test_output_directory_that_holds_inputs_is_searched(scans, phantom):
    save_image(scans / "p1/c.png", phantom.image[1:])
    for _ in range(2):
        analyze_inputs(scans, scans / "p1")
    assert read_statuses(scans / "p1") == dict.fromkeys("abc", "ok")


@pytest.mark.parametrize("name", ["a.png", "x.dcm"])
def test_unreadable_image_has_one_row_with_present_status(scans, output, phantom, name):
    create_ultrasound_dataset(phantom.image).save_as(scans / "x.dcm")
    analyze_inputs(scans, output)
    edit_table(output / "cohort.csv", lambda row: {"note": row["case"]})
    before, content = read_cases(output), (scans / name).read_bytes()
    (scans / name).write_bytes(content[:300])
    analyze_inputs(scans, output)
    assert list(read_cases(output)) == list(before)
    assert sorted(read_statuses(output).values()) == ["failed", "ok", "ok"]
    assert len(read_csv(output / "lesions.csv")) == 2
    (scans / name).write_bytes(content)
    analyze_inputs(scans, output)
    assert read_cases(output) == before


def test_unreadable_study_has_one_row_with_present_status(study, output):
    (result,) = analyze_inputs(study.parent, output)
    contents = {path: path.read_bytes() for path in study.rglob("*") if path.is_file()}
    for path, content in contents.items():
        path.write_bytes(content[:140])
    analyze_inputs(study.parent, output)
    assert read_statuses(output) == {result.case: "failed"}
    for path, content in contents.items():
        path.write_bytes(content)
    analyze_inputs(study.parent, output)
    assert read_statuses(output) == {result.case: result.status}


def test_failed_row_of_deleted_file_is_removed(scans, output):
    (scans / "m.csv").write_text("case,image\nmissing,absent.png\n")
    analyze_inputs(scans / "m.csv", output)
    (scans / "c.png").write_text("corrupt")
    analyze_inputs(scans, output)
    (scans / "c.png").unlink()
    analyze_inputs(scans, output)
    assert read_statuses(output) == {"missing": "failed", "a": "ok", "b": "ok"}


def test_dicom_cases_get_pseudonym_and_visit_order_without_identity(tmp_path, output, phantom):
    visits = [("4711", "20240301"), ("4711", "20240115"), ("0815", "20240201"), ("", "20240201")]
    for seed, (patient_id, study_date) in enumerate(visits):
        dataset = create_ultrasound_dataset(np.roll(phantom.image, seed, axis=1), seed)
        dataset.PatientID, dataset.StudyDate = patient_id and f"MRN{patient_id}", study_date
        dataset.save_as(tmp_path / f"{seed}.dcm")
        analyze_inputs(tmp_path / f"{seed}.dcm", output)
    rows = list(read_cases(output).values())
    pseudonyms = [row["patient_pseudonym"] for row in rows]
    assert pseudonyms[0] == pseudonyms[1] != pseudonyms[2] != pseudonyms[3] == ""
    assert [(row["visit_order"], row["days_since_first_visit"]) for row in rows] == [
        ("2", "46"),
        ("1", "0"),
        ("1", "0"),
        ("", ""),
    ]
    assert not any(b"MRN4711" in content or b"20240115" in content for content in read_tree(output).values())
    analyze_inputs(tmp_path / "0.dcm", tmp_path / "other")
    assert read_csv(tmp_path / "other/cohort.csv")[0]["patient_pseudonym"] == pseudonyms[0]


def test_volume_study_is_named_after_its_directory(tmp_path, output):
    write_volumes(tmp_path / "Smith_John", {"pre": PHASES[0], "post1": PHASES[1], "post2": PHASES[2]})
    assert analyze_inputs(tmp_path / "Smith_John", output)[0].case == "Smith_John"
    (tmp_path / "m.csv").write_text("case,image\np1,Smith_John\n")
    analyze_inputs(tmp_path / "m.csv", tmp_path / "shared")
    assert [name for name, content in read_tree(tmp_path / "shared").items() if b"Smith" in content] == [
        "sources.csv"
    ]
