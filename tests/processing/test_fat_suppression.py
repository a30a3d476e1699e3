"""Detecting fat suppression from pixels."""

import numpy as np
import pytest
from support.synthetic_mri import GRID, PHASES, write_phase_files

from lobule.core.mri import MriReadOptions, Volume
from lobule.io.discovery import read_mri
from lobule.processing.fat_suppression import is_fat_suppressed
from lobule.simulation.mri import simulate_mri


@pytest.mark.parametrize(("seed", "is_suppressed"), [(16, True), (17, True), (12, False)])
def test_is_fat_suppressed_uses_enhancement_at_coarse_pixels(seed, is_suppressed):
    phases = simulate_mri(seed, sequences=["dce"], pixel_mm=2, fat_suppressed=is_suppressed).study.phases
    assert is_fat_suppressed(phases[0].volume, phases[-1].volume) is is_suppressed


def test_is_fat_suppressed_returns_none_without_evidence():
    assert is_fat_suppressed(Volume(GRID, lambda indices: np.ones(GRID.shape)[indices], 1)) is None


@pytest.mark.parametrize("is_suppressed", [True, False])
def test_read_applies_stated_fat_suppression(tmp_path, is_suppressed):
    write_phase_files(tmp_path, ("pre", "post1", "post2"), PHASES)
    study = read_mri(tmp_path, MriReadOptions(fat_suppressed=is_suppressed))
    assert {series.protocol.fat_suppressed for series in study.series} == {is_suppressed}
