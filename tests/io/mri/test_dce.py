"""Assembling the DCE phases from the ways that scanners store them."""

import numpy as np
import pytest
from support.synthetic_mri import (
    GRID,
    PHASES,
    create_datasets,
    create_dce_datasets,
    create_phase,
    get_roles,
    get_times,
    load_phases,
    matches_phases,
    write_datasets,
)

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.mri import Protocol

NO_TIMES = (None,) * 3


@pytest.mark.parametrize("tag", ["AcquisitionTime", "ContentTime"])
def test_read_orders_one_series_with_jittered_times(tmp_path, tag):
    phases = create_dce_datasets((3, 3, 3), NO_TIMES, InstanceNumber=1)
    for index, datasets in enumerate(phases):
        for position, image in enumerate(datasets):
            setattr(image, tag, f"10{5 * index:02d}{position * 7 % 9:02d}")
    study = lobule.read(write_datasets(tmp_path, *phases))
    assert matches_phases(load_phases(study))
    assert get_times(study) == [-150, 150, 450]


def test_read_orders_untimed_series_by_acquisition_number(tmp_path):
    phases = create_dce_datasets((8, 19, 9), NO_TIMES, SeriesDescription="dyn")
    for number, datasets in zip((1, 2, 6), phases, strict=True):
        for image in datasets:
            image.AcquisitionNumber = number
    study = lobule.read(write_datasets(tmp_path, *phases))
    assert matches_phases(load_phases(study))
    assert get_times(study) == [None] * 3
    assert not study.has_timing


def test_read_groups_differently_described_phases(tmp_path):
    phases = create_dce_datasets((4, 9, 7), ("093700", "100000", "100200"))
    for name, datasets in zip(("vor KM", "1st pass", "tardif"), phases, strict=True):
        for image in datasets:
            image.SeriesDescription = name
    study = lobule.read(write_datasets(tmp_path, *phases))
    assert matches_phases(load_phases(study))
    assert get_times(study) == [-1320, 60, 180]


def test_read_orders_phases_across_midnight(tmp_path):
    study = lobule.read(write_datasets(tmp_path, *create_dce_datasets(times=("235300", "235800", "000300"))))
    assert matches_phases(load_phases(study))
    assert get_times(study) == [-150, 150, 450]


@pytest.mark.parametrize(
    "marks",
    [{"ImageType": ["ORIGINAL", "PRIMARY", "M", "SUB"]}, {"SeriesDescription": "dyn_SUB"}, {}],
    ids=["type", "description", "unmarked"],
)
def test_read_excludes_subtractions_and_maps(tmp_path, marks):
    subtraction = create_datasets(PHASES[1] - PHASES[0] + 100, 8, AcquisitionTime="100700", **marks)
    mip = create_datasets(PHASES[1], 9, ImageType=["ORIGINAL", "PRIMARY", "MIP"])[:1]
    washout = create_datasets(PHASES[2], 10, ImageType=["ORIGINAL", "PRIMARY", "WO"])
    study = lobule.read(write_datasets(tmp_path, *create_dce_datasets(), subtraction, mip, washout))
    assert get_roles(study) == {5: "dce", 6: "dce", 7: "dce", 8: "derived", 9: "derived", 10: "derived"}
    assert matches_phases(load_phases(study))


def test_read_ignores_misleading_attributes(tmp_path):
    tags = {"ContrastBolusAgent": "NONE", "MagneticFieldStrength": 15000, "ScanningSequence": " GR "}
    assert matches_phases(
        load_phases(
            lobule.read(
                write_datasets(tmp_path, *create_dce_datasets(SeriesDescription="T2 axial  ", **tags))
            )
        )
    )


@pytest.mark.parametrize("in_one_series", [False, True])
def test_read_selects_dixon_water_images(tmp_path, in_one_series):
    series = []
    for kind, word in enumerate(("WATER", "FAT", "IN_PHASE", "OUT_PHASE")):
        for index, values in enumerate(PHASES):
            tags = {
                "ImageType": ["DERIVED", "PRIMARY", "DIXON", word],
                "AcquisitionTime": f"10{5 * index:02d}00",
            }
            series.append(
                create_datasets(
                    values + 50 * kind, 5 if in_one_series else 5 + kind, 3 * kind + index, **tags
                )
            )
    assert matches_phases(load_phases(lobule.read(write_datasets(tmp_path, *series))))


def test_read_excludes_ultrafast_series(tmp_path):
    fast = [
        create_datasets(
            create_phase(1 + index / 4),
            6,
            index,
            protocol=Protocol(3, 1, 20),
            AcquisitionTime=f"1004{5 * index:02d}",
        )
        for index in range(6)
    ]
    study = lobule.read(write_datasets(tmp_path, *create_dce_datasets((5, 7, 8)), *fast))
    assert get_roles(study) == {5: "dce", 6: "other", 7: "dce", 8: "dce"}
    assert matches_phases(load_phases(study))


def test_read_separates_earlier_baselines(tmp_path):
    pixels = [PHASES[0] + 2, PHASES[0] + 1, *PHASES]
    write_datasets(
        tmp_path, *create_dce_datasets([3] * 5, [f"100{2 * index}00" for index in range(5)], pixels)
    )
    study = lobule.read(tmp_path)
    assert matches_phases(load_phases(study))
    assert (len(study.baselines), get_times(study)) == (2, [-60, 60, 180])
    assert len(lobule.read(tmp_path, pre_frames=1).phases) == 5


def test_read_reports_missing_pre_contrast_phase(tmp_path):
    write_datasets(tmp_path, *create_dce_datasets()[1:])
    with pytest.raises(InputError, match=r"pre-contrast phase may be missing.*--pre-frames"):
        lobule.read(tmp_path).require_phases()
    write_datasets(
        tmp_path, create_datasets(PHASES[0], 2, protocol=Protocol(9, 4, 25), AcquisitionTime="095000")
    )
    assert matches_phases(load_phases(lobule.read(tmp_path, roles={2: "dce", 6: "dce"})))


def test_read_reports_two_candidate_sets(tmp_path):
    write_datasets(
        tmp_path,
        *create_dce_datasets(),
        *create_dce_datasets(
            (15, 15, 15), pixels=[2 * values for values in PHASES], protocol=Protocol(8, 4, 20)
        ),
    )
    with pytest.raises(InputError, match=r"2 sets.*series 5, 6, 7; series 15.*--role 5=dce"):
        lobule.read(tmp_path).require_phases()
    assert matches_phases(load_phases(lobule.read(tmp_path, roles={5: "dce"})))
    assert matches_phases(load_phases(lobule.read(tmp_path, roles={15: "other"})))


def test_read_excludes_series_exported_twice(tmp_path):
    study = lobule.read(
        write_datasets(
            tmp_path, *create_dce_datasets(), create_datasets(PHASES[1], 106, AcquisitionTime="100500")
        )
    )
    assert matches_phases(load_phases(study))
    assert study.series[-1].reason == "a copy of series 6"


def test_read_reports_phase_with_fewer_slices(tmp_path):
    pre, early, late = create_dce_datasets()
    with pytest.raises(InputError, match="series 6 has fewer slices"):
        lobule.read(write_datasets(tmp_path, pre, early[:-3], late)).require_phases()


def test_read_reports_gain_change(tmp_path):
    study = lobule.read(
        write_datasets(tmp_path, *create_dce_datasets(pixels=[PHASES[0], 2 * PHASES[1], 2 * PHASES[2]]))
    )
    assert "do not share one intensity scale" in study.dce_problem


def test_read_aligns_phases_after_table_shift(tmp_path):
    affine = GRID.affine.copy()
    affine[0, 3] += 1.5
    pre = create_datasets(PHASES[0], 5, grid=Grid(GRID.shape, affine), AcquisitionTime="100000")
    actual = load_phases(lobule.read(write_datasets(tmp_path, pre, *create_dce_datasets()[1:])))
    assert np.array_equal(actual[0][..., 1:], PHASES[0][..., 1:])
