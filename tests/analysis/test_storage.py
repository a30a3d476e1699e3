import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lobule
from lobule.analysis.case_files import write_case
from lobule.analysis.models import Models
from lobule.analysis.storage import reanalyze_study
from lobule.core.errors import InputError
from lobule.core.mri import MriOptions
from lobule.io.arrays import create_ultrasound_study

STORED = Path(__file__).parents[1] / "stored/0.1"


def save_masks(findings, directory):
    """Write a case without its report, which is slow to render."""
    write_case(directory, findings.to_dict(), findings.render_masks())
    return directory


def assert_contains(actual, expected):
    """Assert that `actual` has every key and value of `expected`, recursively."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


@pytest.mark.parametrize("case", ["c3", "mri"])
def test_load_findings_reads_version_0_1(case):
    directory = STORED / "results" / case
    findings = lobule.load_findings(directory)
    assert_contains(findings.to_dict(), json.loads((directory / "findings.json").read_text()))
    assert (findings.status, findings.mask.array.max()) == ("ok", 1)
    assert findings.lesions[0].source == {"c3": "model", "mri": "supplied"}[case]


def test_version_0_1_mri_findings_can_be_edited():
    findings = lobule.load_findings(STORED / "results/mri", STORED / "mri")
    edited = findings.replace_mask("lesions", findings.mask)
    assert (edited.lesions, edited.density) == (findings.lesions, findings.density)


def test_load_findings_derives_partial_status_of_version_0_1(tmp_path):
    findings = lobule.load_findings(STORED / "results/mri")
    content = json.loads((STORED / "results/mri/findings.json").read_text())
    write_case(
        tmp_path, content | {"not_run": {"lesions": "2 sets could be the DCE"}}, findings.render_masks()
    )
    assert lobule.load_findings(tmp_path).status == "partial"


def test_mri_round_trip(simulated_mri, mri_findings, tmp_path):
    loaded = lobule.load_findings(save_masks(mri_findings, tmp_path))
    assert (loaded, loaded.warning_codes) == (mri_findings, mri_findings.warning_codes)
    for kind, mask in mri_findings.masks.items():
        assert np.array_equal(loaded.masks[kind].array, mask.array)
        assert loaded.masks[kind].grid.matches(mask.grid)
    with pytest.raises(InputError, match="study="):
        loaded.remove_lesion(1)

    restored = lobule.load_findings(tmp_path, simulated_mri.study)
    edited = restored.remove_lesion(1).replace_mask("breast", restored.breast)
    assert edited.lesions == mri_findings.remove_lesion(1).lesions
    assert np.array_equal(edited.breast.array, mri_findings.breast.array)


def test_cine_round_trip_keeps_every_frame(phantom, tmp_path):
    frames = [phantom.image, np.ascontiguousarray(phantom.image[:, ::-1])]
    study = replace(create_ultrasound_study(phantom.image), frame=frames.__getitem__, frame_count=2)
    findings = lobule.analyze(study)
    loaded = lobule.load_findings(save_masks(findings, tmp_path), study)
    assert loaded == findings
    for (_, actual), (_, expected) in zip(loaded.cine, findings.cine, strict=True):
        assert expected.any() and np.array_equal(actual, expected)
    other_frame = 1 - findings.frame
    edited = loaded.remove_lesion(1, frame=other_frame)
    assert (edited.frame, edited.lesions) == (other_frame, [])
    assert [lesion.area for lesion in edited.frames[findings.frame].lesions] == [findings.lesions[0].area]


def test_load_findings_refuses_other_study(phantom):
    with pytest.raises(InputError, match="checksum differs"):
        lobule.load_findings(STORED / "results/c3", create_ultrasound_study(phantom.image))


def test_reanalyze_mri_keeps_edited_lesions(simulated_mri, mri_findings, tmp_path):
    save_masks(mri_findings.remove_lesion(1), tmp_path)
    options = MriOptions(early=2, correct_motion=False)
    findings = reanalyze_study(simulated_mri.study, tmp_path, ["lesions", "breast"], Models(), options, None)
    assert [lesion.id for lesion in findings.lesions] == [2]
    assert findings.lesions[0].kinetics.pe == findings.lesions[0].kinetics.curve[2]
    assert (findings.provenance["supplied"], findings.provenance["edited"]) == (
        ["lesions", "breast"],
        ["lesions"],
    )
    assert np.array_equal(findings.breast.array, mri_findings.breast.array)
    assert not np.array_equal(findings.fgt.array, mri_findings.fgt.array)


def test_reanalyze_ultrasound_applies_new_spacing(phantom, tmp_path):
    study = create_ultrasound_study(phantom.image)
    previous = lobule.analyze(study, spacing_mm=0.1)
    findings = reanalyze_study(
        study, save_masks(previous, tmp_path), ["lesions"], Models(), MriOptions(), 0.2
    )
    assert findings.lesions[0].long_axis == pytest.approx(2 * previous.lesions[0].long_axis, abs=0.02)
    assert findings.identities == previous.identities
    findings = reanalyze_study(study, tmp_path, ["lesions"], Models(), MriOptions(), None)
    assert (findings.lesions[0].unit, findings.voxel_size_mm) == ("px", None)


def test_findings_can_be_pickled(phantom, mri_findings):
    for findings in (lobule.analyze(phantom.image), mri_findings):
        copy = pickle.loads(pickle.dumps(findings))
        assert (copy, copy.warning_codes) == (findings, findings.warning_codes)
        assert copy.render_thumbnail() == findings.render_thumbnail()


def test_save_keeps_input_mask_in_case_directory(phantom, tmp_path):
    lobule.analyze(phantom.image).save(tmp_path, export="radiomics")
    lobule.analyze(phantom.image, lesions=tmp_path / "mask.nrrd").save(tmp_path)
    assert [path.name for path in tmp_path.glob("*.nrrd")] == ["mask.nrrd"]
