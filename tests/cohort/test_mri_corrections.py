"""Corrections and the analysis table of an MRI case, and of results that version 0.1 stored."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.cohorts import edit_table, read_cases, read_findings, read_labels
from support.synthetic import save_image
from support.synthetic_results import save_mask, simulate_coarse_study

import lobule
from lobule.cohort.editor import CohortEditor
from lobule.cohort.edits import RemoveLesion
from lobule.datasets.manifest import read_manifest
from lobule.simulation.cohort import write_dicom


@pytest.fixture(scope="module")
def analyzed(tmp_path_factory):
    """A directory with the DICOM study `in` and its results `out`."""
    directory = tmp_path_factory.mktemp("mri")
    write_dicom(simulate_coarse_study().study, directory / "in")
    lobule.analyze_cohort(directory / "in", directory / "out", correct_motion=False)
    return directory


@pytest.fixture
def stored(tmp_path):
    """A copy of the inputs and results of version 0.1."""
    directory = shutil.copytree(Path(__file__).parents[1] / "stored/0.1", tmp_path / "stored")
    sources = directory / "results/sources.csv"
    sources.write_text(sources.read_text().replace("/data", str(directory)))
    return directory


def test_case_table_has_density_totals_index_lesion_and_phases(analyzed):
    cohort = lobule.load_cohort(analyzed / "out")
    (row,), findings = cohort.cases.to_dict("records"), cohort[next(iter(cohort))]
    largest = max(findings.lesions, key=lambda lesion: lesion.volume_ml)
    dce = findings.provenance["dce"]
    for side, density in findings.density.items():
        assert (row[f"{side}_density_percent"], row[f"{side}_bpe_percent"]) == (density.percent, density.bpe)
    assert row["total_lesion_volume_ml"] == pytest.approx(cohort.lesions["volume_ml"].sum())
    assert (row["index_lesion_id"], row["index_lesion_long_axis_mm"]) == (largest.id, largest.long_axis)
    assert (row["early_phase"], row["late_time_s"]) == (
        dce["early"],
        pytest.approx(dce["times_s"][dce["late"]]),
    )
    assert (row["voxel_column_mm"], row["visit_order"]) == (2, 1)
    assert cohort.breasts["side"].tolist() == ["right", "left"]


def test_mri_corrections_accumulate_and_survive_rerun(run, analyzed, output):
    shutil.copytree(analyzed / "out", output)
    (case,) = cohort = lobule.load_cohort(output)
    automatic = cohort[case]
    lesion = automatic.lesions[0]
    right_fgt = lobule.LabelMap(automatic.fgt.array * (automatic.fgt.array == 1), automatic.fgt.grid)
    save_mask(output / case / "fgt.nii.gz", right_fgt)
    removals = [word for item in automatic.lesions for word in ("--remove-lesion", item.id)]
    result = run("analyze", "-o", output, "--case", case, *removals, "--point", *lesion.centroid_mm)
    assert result.status == 0, result.err
    corrected = cohort[case]
    assert (corrected.lesions[-1].id, corrected.lesions[-1].source) == (automatic.next_lesion_id, "prompt")
    assert corrected.provenance["dce"]["motion_mm"] is None  # The case's options still apply.

    lobule.analyze_cohort(analyzed / "in", output, correct_motion=False, min_neighbors=1)
    remeasured = cohort[case]
    assert remeasured.provenance["dce"]["ftv"]["min_neighbors"] == 1
    assert np.array_equal(remeasured.fgt.array, right_fgt.array)
    assert np.array_equal(remeasured.mask.array, corrected.mask.array)
    assert remeasured.lesions[-1].confidence == corrected.lesions[-1].confidence
    assert sorted(read_cases(output)[case]["supplied"].split()) == ["fgt", "lesions"]


def test_version_0_1_results_are_edited_and_keep_supplied_masks(stored, inline_workers):
    results = stored / "results"
    edit_table(results / "lesions.csv", lambda row: {"margin": "clear"})
    with CohortEditor(results) as editor:
        assert editor.list_edits("mri") == []
        editor.apply_edit("c3", RemoveLesion(1))
    before = read_findings(results / "mri")
    lobule.analyze_cohort([stored / "mri", stored / "ultrasound/c3.png"], results, correct_motion=False)
    after = read_findings(results / "mri")
    assert after["provenance"]["supplied"] == before["provenance"]["supplied"]
    assert after["lesions"][0]["volume_ml"] == before["lesions"][0]["volume_ml"]
    assert {case: row["lesions"] for case, row in read_cases(results).items()} == {"c3": "0", "mri": "1"}
    assert lobule.load_cohort(results).lesions["user_margin"].tolist() == ["clear"]
    assert not (results / "mri/corrections/originals").exists()


def test_version_0_1_mask_edited_in_place_is_kept(stored):
    labels = read_labels(stored / "results/c3")
    labels[2:5, 2:5] = 1
    save_image(stored / "results/c3/lesions.png", labels)
    model = stored / "models/ultrasound-lesion"
    lobule.analyze_cohort(stored / "ultrasound/c3.png", stored / "results", model=model)
    assert np.array_equal(read_labels(stored / "results/c3") > 0, labels > 0)


def test_manifest_channels_are_measured_reopened_and_exported(stored, output):
    phases = [f"mri/dce_{index}.nii.gz" for index in range(3)]
    masks = [f"results/mri/{kind}.nii.gz" for kind in ("lesions", "breast", "fgt")]
    header = "case,patient,pre,early,late,mask,breast_mask,fgt_mask"
    (stored / "m.csv").write_text(f"{header}\nx,p1,{','.join([*phases, *masks])}\n")
    cohort = lobule.analyze_cohort(stored / "m.csv", output, use_masks=True, correct_motion=False)
    expected = lobule.load_findings(stored / "results/mri")
    assert cohort.lesions["volume_ml"].tolist() == [expected.lesions[0].volume_ml]
    edit_table(output / "cohort.csv", lambda row: {"review_status": "Accepted"})
    (row,) = read_manifest(lobule.export_reviewed(output, stored / "reviewed").manifest)
    assert (row.patient, set(row.paths)) == ("p1", set(header.split(",")[2:]))
    assert np.array_equal(row.read_mask(expected.fgt.grid, "fgt_mask"), expected.fgt.array > 0)
    assert np.array_equal(row.read_mask(expected.mask.grid), expected.mask.array > 0)
