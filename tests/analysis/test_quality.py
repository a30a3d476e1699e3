from dataclasses import replace

import numpy as np
import pytest

import lobule
from lobule.analysis.mri_measurements import create_mri_findings
from lobule.analysis.quality import check_breast_anatomy
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.measure.artifacts import find_unsuppressed_fat
from lobule.processing.resampling import resample_image

GRID = Grid((40, 96, 96), np.array([[4, 0, 0, -190], [0, 4, 0, -190], [0, 0, 4, -80], [0, 0, 0, 1]]))


def create_ellipsoid(radii_mm):
    """Return a noisy ellipsoid with a bright rim, like a head with its scalp."""
    radius = np.sqrt(sum((GRID.compute_coordinates(axis) / radii_mm[axis]) ** 2 for axis in range(3)))
    signal = np.select([radius < 0.85, radius < 0.93, radius < 1], [300, 20, 600], 0)
    return Image(np.abs(signal + np.random.default_rng(0).normal(0, 10, GRID.shape)), GRID)


def measure_with_changes(findings, fgt=None, **changes):
    """Measure the masks of `findings` as if the models had made them, with `changes` to the context."""
    context = replace(findings.context, **changes)
    labels = resample_image(findings.mask, context.phases.grid)
    provenance = findings.provenance | {"supplied": []}
    return create_mri_findings(context, fgt or findings.fgt, labels, findings.lesions, provenance, [])


def transform_phases(findings, change):
    """Return the registered phases of `findings`, with `change` applied to the post-contrast arrays."""
    phases = findings.context.phases
    images = {
        index: Image(change(image.array), image.grid) for index, image in phases.images.items() if index
    }
    return replace(phases, images=phases.images | images)


def find_positions(mask):
    return mask.grid.to_patient(np.argwhere(mask.array)[:, ::-1])


def list_flags(findings):
    return [(flag.code, flag.side) for flag in findings.quality]


def test_ordinary_study_has_no_flag(mri_findings):
    findings = measure_with_changes(mri_findings)
    assert (findings.quality, findings.flags, findings.density) == ([], [], mri_findings.density)


@pytest.mark.parametrize("is_in_fgt", [False, True])
def test_failed_fat_suppression_nulls_density_if_fgt_includes_it(mri_findings, is_in_fgt):
    anatomy, breast = mri_findings.anatomy, mri_findings.breast.array
    failed = breast == 2
    failed[int(np.percentile(np.argwhere(failed)[:, 0], 25)) :] = False
    bright = np.where(failed, 2 * np.percentile(anatomy.array[breast > 0], 99), anatomy.array)
    fgt = LabelMap(np.where(failed, 2 * is_in_fgt, mri_findings.fgt.array).astype(np.uint8), anatomy.grid)
    findings = measure_with_changes(mri_findings, fgt, anatomy=Image(bright, anatomy.grid))
    assert list_flags(findings) == [("fat_suppression_failed", "left")]
    assert (findings.density["left"].percent is None) == is_in_fgt
    assert findings.density["right"] == mri_findings.density["right"]


def test_dense_fgt_up_to_skin_is_not_failed_fat_suppression(mri_findings):
    anatomy, breast = mri_findings.anatomy, mri_findings.breast
    is_fgt = (breast.array > 0) & (
        breast.grid.compute_coordinates(1) < np.median(find_positions(breast)[:, 1]) + 10
    )
    dense = np.where(is_fgt, 500, np.where(breast.array > 0, 100, np.minimum(anatomy.array, 100)))
    areas = find_unsuppressed_fat(Image(dense, anatomy.grid), breast).area_cm2
    assert areas == {1: 0, 2: 0}


def test_unequal_coil_gain_is_not_failed_fat_suppression(mri_findings):
    anatomy = mri_findings.anatomy
    gain = np.where(anatomy.grid.compute_coordinates(0) < mri_findings.context.breasts.midline, 3, 1)
    assert measure_with_changes(mri_findings, anatomy=Image(gain * anatomy.array, anatomy.grid)).quality == []


def test_residual_motion_nulls_voxelwise_values(mri_findings):
    phases = transform_phases(mri_findings, lambda array: np.roll(array, 3, axis=1))
    findings = measure_with_changes(mri_findings, phases=phases)
    assert list_flags(findings) == [("residual_motion", "right"), ("residual_motion", "left")]
    lesion, density = findings.lesions[0], findings.density["left"]
    assert [findings.ftv_ml, lesion.ftv_ml, lesion.kinetics.ser, density.bpe] == [None] * 4
    assert (density.percent, density.flags) == (mri_findings.density["left"].percent, ["residual_motion"])
    assert findings.to_dict()["warning_codes"].count("residual_motion") == 2


def test_asymmetry_nulls_density_until_fgt_is_edited(mri_findings):
    breast = mri_findings.breast
    fgt = np.where(breast.array == 1, breast.array, mri_findings.fgt.array)
    findings = measure_with_changes(mri_findings, LabelMap(fgt, breast.grid))
    assert list_flags(findings) == [("asymmetry", None)]
    assert [density.percent for density in findings.density.values()] == [None, None]
    confirmed = findings.replace_mask("fgt", fgt)
    assert (confirmed.quality, confirmed.density["right"].percent) == ([], 100)


def test_negative_bpe_is_null(mri_findings):
    pre = mri_findings.phases[0].array
    findings = measure_with_changes(mri_findings, phases=transform_phases(mri_findings, lambda _: 0.97 * pre))
    assert list_flags(findings) == [("negative_bpe", "right"), ("negative_bpe", "left")]
    assert [density.bpe for density in findings.density.values()] == [None, None]


def test_post_contrast_or_undetermined_series_has_no_density(mri_findings):
    series = mri_findings.context.series
    for code, changed in (
        ("post_contrast_density", replace(series, post_contrast=True)),
        ("unknown_fat_suppression", replace(series, protocol=replace(series.protocol, fat_suppressed=None))),
    ):
        density = measure_with_changes(mri_findings, series=changed).density["left"]
        assert (density.flags, density.percent, density.fgt_ml) == ([code], None, None)
        assert density.breast_ml == mri_findings.density["left"].breast_ml


def test_unknown_timing_keeps_values(mri_findings):
    study = mri_findings.context.study
    findings = measure_with_changes(
        mri_findings, study=replace(study, phases=[replace(p, time=None) for p in study.phases])
    )
    assert list_flags(findings) == [("unknown_timing", None)]
    assert (findings.lesions, findings.density) == (mri_findings.lesions, mri_findings.density)


def test_head_is_rejected_and_can_be_saved(tmp_path):
    findings = lobule.analyze(lobule.create_mri_study([], t1=create_ellipsoid((75, 95, 80))))
    assert (findings.status, findings.rejection.code) == ("rejected", "not_breast_mri")
    assert (findings.lesions, findings.density) == ([], {})
    assert "not a breast MRI" in (findings.save(tmp_path) / "report.html").read_text("utf-8")
    assert lobule.load_findings(tmp_path) == findings
    with pytest.raises(InputError, match="rejected"):
        findings.replace_mask("fgt", findings.fgt)


def test_anatomy_check_uses_shape_and_body_part(simulated_mri, mri_findings):
    study, anatomy = simulated_mri.study, mri_findings.anatomy
    assert "no breast protrudes" in check_breast_anatomy(study, create_ellipsoid((165, 115, 900))).message
    assert "KNEE" in check_breast_anatomy(replace(study, body_part="KNEE"), anatomy).message
    assert check_breast_anatomy(replace(study, body_part="CHEST"), anatomy) is None
    one_side = np.s_[:, :, : anatomy.grid.shape[2] // 2]
    assert check_breast_anatomy(study, Image(anatomy.array[one_side], anatomy.grid.crop(one_side))) is None
