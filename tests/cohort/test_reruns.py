import json
import os
import shutil

import pytest
from support.cohorts import read_cases, read_findings, read_tree
from support.synthetic import read_csv, save_image

import lobule
from lobule.analysis.case_files import CHECKSUMS_FILE
from lobule.models.store import BUNDLED_DIRECTORY


@pytest.fixture
def scan(tmp_path, phantom):
    return save_image(tmp_path / "scan.png", phantom.image)


@pytest.fixture
def is_recomputed(run, output):
    """Analyze, and return whether no case was skipped as finished."""

    def is_recomputed(*arguments):
        result = run("analyze", *arguments, "-o", output)
        assert result.status == 0, result.err
        return "by an earlier run" not in result.err

    return is_recomputed


def test_finished_cohort_starts_no_worker_and_changes_no_file(
    run, cohort, uninterrupted, output, monkeypatch
):
    shutil.copytree(uninterrupted, output)
    monkeypatch.setattr("lobule.cohort.process_pool.ProcessPool", None)
    result = run("analyze", cohort / "p1", cohort / "p5", "-o", output, "--json")
    assert "3 cases analyzed (3 by an earlier run), 1 other file skipped" in result.err
    for case in json.loads(result.out)["cases"]:
        assert case == read_findings(output / case["case"])
    assert read_tree(output) == read_tree(uninterrupted)


def test_worker_output_equals_findings_save(cohort, uninterrupted, tmp_path):
    findings = lobule.analyze(cohort / "p5/z.dcm")
    saved_files = read_tree(findings.save(tmp_path))
    del saved_files[CHECKSUMS_FILE]  # A cohort has the checksums in its run log.
    assert saved_files == read_tree(uninterrupted / findings.case)


def test_changed_image_is_recomputed_and_touched_image_is_not(is_recomputed, scan, phantom, output):
    assert is_recomputed(scan)
    os.utime(scan, (0, 0))
    assert not is_recomputed(scan)
    (before,) = read_csv(output / "sources.csv")
    os.utime(save_image(scan, phantom.image[:, ::-1]), (0, 0))
    assert is_recomputed(scan)
    (after,) = read_csv(output / "sources.csv")
    assert after["case"] == "scan"
    assert after["sha256"] != before["sha256"]


def test_changed_options_and_missing_files_are_recomputed(is_recomputed, scan, output):
    assert [is_recomputed(scan, "--spacing-mm", size) for size in (0.1, 0.1, 0.2)] == [True, False, True]
    assert not is_recomputed(scan, "--spacing-mm", 0.2, "--min-neighbors", 1)  # an MRI option
    (output / "scan/report.html").unlink()
    assert is_recomputed(scan, "--spacing-mm", 0.2)
    assert is_recomputed(scan, "--spacing-mm", 0.2, "--export", "radiomics")
    assert is_recomputed(scan, "--spacing-mm", 0.2)
    assert not (output / "scan/mask.nrrd").exists()
    assert not (output / "scan/corrections").exists()


def test_changed_model_is_recomputed(is_recomputed, scan, tmp_path):
    model = shutil.copytree(BUNDLED_DIRECTORY / "ultrasound-lesion", tmp_path / "model")
    assert [is_recomputed(scan), is_recomputed(scan, "--model", model)] == [True, False]
    card = json.loads((model / "card.json").read_text())
    (model / "card.json").write_text(json.dumps(card | {"min_confidence": 0.123}))
    assert is_recomputed(scan, "--model", model)


def test_changed_manifest_cell_updates_tables_without_analysis(is_recomputed, scan, tmp_path, output):
    for note, expected in (("old", True), ("new", False)):
        (tmp_path / "m.csv").write_text(f"case,image,note\nx,scan.png,{note}\n")
        assert is_recomputed(tmp_path / "m.csv") == expected
        assert read_cases(output)["x"]["note"] == read_csv(output / "lesions.csv")[0]["note"] == note
