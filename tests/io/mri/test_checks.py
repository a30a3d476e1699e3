"""Physical checks of DCE phases, whatever their names say."""

import numpy as np
import pytest
from support.synthetic_mri import GRID, PHASES, load_phases, matches_phases, write_phase_files

import lobule
from lobule.core.mri import MriReadOptions
from lobule.io.discovery import complete_study, read_mri
from lobule.io.mri.files import create_study_from_channels

STEMS = ("pre", "post1", "post2")
PRE, EARLY, LATE = PHASES
NORMALIZATIONS = {
    "unit range": lambda values: (values / values.max()).astype(np.float32),
    "8 bits": lambda values: (values / values.max() * 255).round().astype(np.uint8),
    "z-score": lambda values: ((values - values.mean()) / values.std()).astype(np.float32),
    "peak of 700": lambda values: (values / values.max() * 700).astype(np.float32),
}


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_read_refuses_or_restores_normalized_phases(tmp_path, name):
    write_phase_files(tmp_path, STEMS, map(NORMALIZATIONS[name], PHASES))
    problem = lobule.read(tmp_path).dce_problem
    assert "intensity scale" in problem and "--phase-scale restore" in problem
    study = read_mri(tmp_path, MriReadOptions(phase_scale="restore"))
    pre, early, _ = load_phases(study)
    assert early[8, 18, 24] / pre[8, 18, 24] == pytest.approx(2.2, rel=0.03)
    assert [warning.code for warning in study.warnings] == ["phase_scale_restored"]


def test_read_keeps_scale_on_request(tmp_path):
    pixels = [PRE, 2 * EARLY, 2 * LATE]
    study = read_mri(write_phase_files(tmp_path, STEMS, pixels), MriReadOptions(phase_scale="keep"))
    assert matches_phases(load_phases(study), pixels)


def test_read_accepts_common_scale_with_clipping(tmp_path):
    pixels = [np.minimum(values * 0.4, 255).astype(np.uint8) for values in PHASES]
    for values in pixels:
        values[8, 30, 24] = 255
    assert matches_phases(load_phases(lobule.read(write_phase_files(tmp_path, STEMS, pixels))), pixels)


@pytest.mark.parametrize(
    ("stems", "pixels", "cause"),
    [
        (STEMS, (EARLY, PRE, LATE), "out of order"),
        (("dce_0", "dce_1", "dce_2"), (EARLY, PRE, LATE), "out of order"),
        (("dce_0", "dce_1", "dce_2"), (LATE, EARLY, PRE), "out of order"),
        (("dce_0", "dce_1", "dce_2", "dce_3"), (PRE, EARLY, PRE + 1, LATE), "out of order"),
        (STEMS, (PRE, PRE, LATE), "is a copy"),
        (STEMS, (PRE, PRE + 1, PRE + 2), "no contrast arrives"),
        (STEMS, (PRE, np.random.default_rng(0).integers(150, 900, GRID.shape, np.uint16), LATE), "anatomy"),
    ],
)
def test_read_reports_impossible_series(tmp_path, stems, pixels, cause):
    study = lobule.read(write_phase_files(tmp_path, stems, pixels))
    assert cause in study.dce_problem


def test_get_anatomical_volume_avoids_misplaced_post_contrast_phase(tmp_path):
    study = lobule.read(write_phase_files(tmp_path, ("dce_0", "dce_1", "dce_2"), (EARLY, PRE, LATE)))
    assert np.array_equal(study.get_anatomical_volume()[1].load().array, PRE)


def test_manifest_row_with_early_repeated_as_late_has_two_phases(tmp_path):
    write_phase_files(tmp_path, STEMS, (PRE, EARLY, EARLY))
    paths = {
        channel: tmp_path / f"{stem}.nii"
        for channel, stem in zip(("pre", "early", "late"), STEMS, strict=True)
    }
    study = complete_study(create_study_from_channels("case", paths))
    assert matches_phases(load_phases(study), (PRE, EARLY))
