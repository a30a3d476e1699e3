from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from support.synthetic import compute_dice

import lobule
from lobule.analysis.case_files import UserMasksError
from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.tasks import dce_lesion


@pytest.fixture
def without_inference(mri_findings, monkeypatch):
    """Fail the test if a model or motion correction runs."""
    for owner, name in ((dce_lesion, "correct_motion"), (onnxruntime.InferenceSession, "run")):
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} was called"))


@pytest.fixture(scope="module")
def ultrasound_findings(phantom):
    return lobule.analyze(phantom.image, spacing_mm=0.1)


def get_center(mask):
    return np.argwhere(mask).mean(axis=0)[::-1].tolist()


def test_remove_mri_lesion_keeps_other_lesion(mri_findings, without_inference):
    edited = mri_findings.remove_lesion(1)
    assert edited.lesions == mri_findings.lesions[1:]
    assert np.array_equal(edited.mask.array, 2 * (mri_findings.mask.array == 2))
    assert edited.ftv_ml == edited.lesions[0].ftv_ml < mri_findings.ftv_ml
    assert edited.provenance["edited"] == ["lesions"]
    assert (len(mri_findings.lesions), mri_findings.mask.array.max()) == (2, 2)


def test_removed_id_is_not_reused(mri_findings):
    assert mri_findings.remove_lesion(2).remove_lesion(1).next_lesion_id == 3


def test_replace_mri_lesions_matches_new_analysis(simulated_mri, mri_findings):
    labels = mri_findings.mask.array.copy()
    labels[: int(np.argwhere(labels == 1)[:, 0].mean())] &= 2
    scored = replace(mri_findings, lesions=[replace(item, confidence=0.7) for item in mri_findings.lesions])
    edited = scored.replace_mask("lesions", labels)
    expected = lobule.analyze(simulated_mri.study, lesions=edited.mask, breast=edited.breast, fgt=edited.fgt)
    assert edited.lesions[0].volume_ml < 0.7 * mri_findings.lesions[0].volume_ml
    assert edited.lesions == [
        replace(expected.lesions[0], confidence=0.7, source="edited"),
        replace(expected.lesions[1], confidence=0.7),
    ]
    assert (edited.density, edited.ftv_ml) == (expected.density, expected.ftv_ml)


def test_replace_mri_lesions_accepts_voxels_outside_breast_window(mri_findings):
    labels = mri_findings.mask.array.copy()
    posterior = np.unravel_index(mri_findings.mask.grid.compute_coordinates(1).argmax(), labels.shape)
    labels[posterior] = 7
    edited = mri_findings.replace_mask("lesions", labels)
    assert [lesion.id for lesion in edited.lesions] == [1, 2, 7]
    assert np.array_equal(edited.mask.array, labels)


def test_replace_fgt_updates_density(mri_findings, without_inference):
    edited = mri_findings.replace_mask("fgt", (mri_findings.breast.array == 1) | (mri_findings.fgt.array > 0))
    assert edited.density["right"].percent == 100
    assert edited.density["left"] == mri_findings.density["left"]
    assert edited.lesions == mri_findings.lesions


def test_replace_breast_clips_fgt_and_assigns_sides_by_position(mri_findings, without_inference):
    breast = mri_findings.breast.array.copy()
    breast[: int(np.argwhere(breast)[:, 0].mean())] &= 1
    swapped = np.choose(breast, [0, 2, 1])
    edited = mri_findings.replace_mask("breast", swapped)
    assert np.array_equal(edited.breast.array, breast)
    assert np.array_equal(edited.fgt.array, mri_findings.fgt.array * (breast > 0))
    assert edited.density["left"].breast_ml < 0.7 * mri_findings.density["left"].breast_ml
    assert edited.density["right"] == mri_findings.density["right"]


@pytest.mark.parametrize("prompt", ["point", "box"])
def test_add_mri_lesion_segments_prompt(mri_findings, prompt):
    lesion = mri_findings.lesions[0]
    coordinates = lesion.centroid_mm if prompt == "point" else lesion.box_mm
    edited = mri_findings.remove_lesion(1).add_lesion(**{prompt: coordinates})
    assert [(item.id, item.source) for item in edited.lesions] == [(2, "supplied"), (3, "prompt")]
    assert compute_dice(edited.mask.array == 3, mri_findings.mask.array == 1) > 0.6
    assert edited.lesions[1].side == lesion.side


@pytest.mark.parametrize("prompt", ["point", "box"])
def test_add_ultrasound_lesion_segments_prompt(ultrasound_findings, phantom, prompt):
    coordinates = get_center(phantom.mask) if prompt == "point" else Box.from_mask(phantom.mask).scale(1.5)
    edited = ultrasound_findings.remove_lesion(1).add_lesion(**{prompt: coordinates})
    assert [(lesion.id, lesion.source, lesion.unit) for lesion in edited.lesions] == [(2, "prompt", "mm")]
    assert compute_dice(edited.mask.array == 2, phantom.mask) > 0.8


def test_point_in_existing_lesion_keeps_its_id(phantom):
    findings = lobule.analyze(phantom.image, point=get_center(phantom.mask))
    assert [(lesion.id, lesion.source) for lesion in findings.lesions] == [(1, "prompt")]


def test_replace_ultrasound_lesions_keeps_confidences(ultrasound_findings):
    labels = ultrasound_findings.mask.array.copy()
    labels[-40:-20, 20:50] = 4
    edited = ultrasound_findings.replace_mask("lesions", labels)
    assert edited.lesions[0] == ultrasound_findings.lesions[0]
    added = edited.lesions[1]
    assert (added.id, added.confidence, added.area) == (4, None, pytest.approx(6))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda findings: findings.remove_lesion(5), r"no lesion with id 5; the ids are \[1, 2\]"),
        (lambda findings: findings.add_lesion((1, 2)), "3 finite numbers in LPS"),
        (lambda findings: findings.add_lesion((900, 0, 0)), "outside the image"),
        (lambda findings: findings.add_lesion(), "exactly one of point and box"),
        (lambda findings: findings.replace_mask("fgt", np.zeros((4, 4, 4))), "expected mask of shape"),
        (lambda findings: findings.replace_mask("breast", 0 * findings.breast.array), "is empty"),
        (lambda findings: findings.replace_mask("lesions", 0.4 * findings.mask.array), "whole numbers"),
        (lambda findings: findings.replace_mask("lesion", findings.mask), "did you mean 'lesions'"),
    ],
)
def test_invalid_edit_raises(mri_findings, edit, message):
    with pytest.raises(InputError, match=message):
        edit(mri_findings)


def test_save_refuses_to_replace_edited_mask(ultrasound_findings, tmp_path):
    ultrasound_findings.remove_lesion(1).save(tmp_path)
    with pytest.raises(UserMasksError):
        ultrasound_findings.save(tmp_path)
    assert lobule.load_findings(tmp_path).lesions == []
