import numpy as np
import pytest

import lobule
from lobule.analysis.radiomics import check_radiomics, compute_radiomics
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.measure.radiomics import extract_features
from lobule.processing.resampling import resample_image

# The digital phantom (CC BY 4.0) and its reference values are from the Image Biomarker Standardisation
# Initiative: Zwanenburg et al., arXiv:1612.07003v11. Each word is a row, and each string a slice.
PHANTOM = (
    "14411 14611 41641 44641",
    "14411 11611 11311 44611",
    "14411 11111 11911 11611",
    "14411 11111 11111 11611",
)
PHANTOM_MASK = (
    "11111 11111 11111 11111",
    "11111 11111 01111 11111",
    "11100 11111 11011 11111",
    "11100 11111 11111 11111",
)
REFERENCE = {
    "morph_volume": 556,
    "morph_area_mesh": 388,
    "morph_sphericity": 0.843,
    "morph_com": 0.672,
    "morph_diam": 13.1,
    "morph_pca_maj_axis": 11.4,
    "morph_pca_flatness": 0.749,
    "morph_moran_i": 0.0397,
    "loc_peak_loc": 2.6,
    "loc_peak_glob": 3.1,
    "stat_mean": 2.15,
    "stat_var": 3.05,
    "stat_skew": 1.08,
    "stat_kurt": -0.355,
    "stat_energy": 567,
    "ih_entropy": 1.27,
    "ih_uniformity": 0.512,
    "ih_max_grad": 8,
    "ivh_v10": 0.324,
    "ivh_v90": 0.0946,
    "cm_joint_entr_3D_avg": 2.4,
    "cm_contrast_3D_avg": 5.32,
    "cm_corr_3D_avg": 0.157,
    "rlm_sre_3D_avg": 0.705,
    "rlm_rlnu_3D_avg": 26.9,
    "szm_lze_3D": 550,
    "szm_zs_entr_3D": 2.32,
    "dzm_hgze_3D": 15.6,
    "dzm_zd_entr_3D": 1.92,
    "ngt_coarseness_3D": 0.0296,
    "ngt_busyness_3D": 6.54,
    "ngl_hde_3D": 109,
    "ngl_dc_entr_3D": 4.4,
}
PHANTOM_PARAMETERS = """
[mri]
spacing_mm = 0
bin_width = 1
intensity_range = [0.5, 6.5]
families = [
    "morphology", "local_intensity", "intensity_statistics", "intensity_histogram", "ivh",
    "glcm", "glrlm", "glszm", "gldzm", "ngtdm", "ngldm",
]
"""


def parse_volume(slices):
    return np.array([[list(map(int, row)) for row in rows.split()] for rows in slices])


def load_parameters(directory, text):
    (directory / "parameters.toml").write_text(text)
    return check_radiomics(directory / "parameters.toml")


def test_features_match_ibsi_digital_phantom(tmp_path):
    grid = Grid((4, 4, 5), np.diag([2, 2, 2, 1]))
    image, mask = Image(parse_volume(PHANTOM), grid), LabelMap(parse_volume(PHANTOM_MASK), grid)
    features = extract_features(image, mask, load_parameters(tmp_path, PHANTOM_PARAMETERS).mri)
    assert {name: features[name] for name in REFERENCE} == pytest.approx(REFERENCE, rel=0.005)


def test_features_do_not_depend_on_storage_order():
    random = np.random.default_rng(0)
    grid = Grid((10, 24, 30), np.diag([0.7, 0.9, 2.2, 1]))
    mask = np.zeros(grid.shape, bool)
    mask[3:8, 4:15, 12:26] = random.random((5, 11, 14)) < 0.9
    image, mask = Image(random.gamma(4, 50, grid.shape), grid), LabelMap(mask, grid)
    flipped = grid.crop(np.s_[::-1, :, ::-1])
    reordered = Grid(flipped.shape[::-1], flipped.affine[:, [2, 1, 0, 3]].astype(np.float32))
    settings = check_radiomics().mri
    expected = extract_features(image, mask, settings)
    actual = extract_features(resample_image(image, reordered), resample_image(mask, reordered), settings)
    assert len(expected) > 150
    assert actual == pytest.approx(expected, rel=1e-9)


def test_mri_rows_cover_each_lesion_and_image(mri_findings, tmp_path):
    load_parameters(tmp_path, '[mri]\nspacing_mm = 0\nfamilies = ["intensity_statistics"]')
    rows = compute_radiomics(mri_findings, tmp_path / "parameters.toml")
    first = {row["image"]: row for row in rows if row["lesion"] == 1}
    assert list(first) == ["pre", "early", "late", "subtraction", "adc"]
    assert {row["lesion"] for row in rows} == {1, 2}
    lesion = mri_findings.lesions[0]
    enhancement = 100 * first["subtraction"]["stat_mean"] / first["pre"]["stat_mean"]
    assert enhancement == pytest.approx(lesion.kinetics.pe, abs=0.1)
    assert first["adc"]["stat_median"] == pytest.approx(1000 * lesion.adc, rel=0.1)


def test_ultrasound_features_are_planar(phantom):
    findings = lobule.analyze(phantom.image, lesions=phantom.mask)
    (row,) = findings.compute_radiomics().to_dict("records")
    assert (row["image"], row["stat_mean"]) == ("b_mode", pytest.approx(phantom.image[phantom.mask].mean()))
    assert row["cm_contrast_2D_avg"] > 0


@pytest.mark.parametrize("window", [np.s_[4, 4, 4], np.s_[2:7, 2:7, 2:7]])
def test_tiny_or_uniform_lesion_does_not_raise(window):
    grid = Grid((9, 9, 9), np.eye(4))
    mask = np.zeros(grid.shape, bool)
    mask[window] = True
    features = extract_features(Image(np.ones(grid.shape), grid), LabelMap(mask, grid), check_radiomics().mri)
    assert features.get("cm_corr_3D_avg") in (None, 1)
    assert features.get("stat_mean") == (1 if mask.sum() > 1 else None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mri]\nbins = 3", "bins"),
        ("[mri]\nbin_width = 3", "requires an intensity_range"),
        ('[ultrasound]\nfamilies = ["morphology"]', "only in 3D"),
        ("binWidth: 25", "cannot be read as a TOML"),
    ],
)
def test_invalid_parameter_file_names_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_parameters(tmp_path, text)
