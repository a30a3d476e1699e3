"""How vendors mark objects that are not phases, split series, and fill times."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from pydicom import uid
from pydicom.dataset import Dataset
from support.synthetic_mri import (
    GRID,
    PHASES,
    create_datasets,
    create_dce_datasets,
    get_roles,
    get_times,
    load_phases,
    matches_phases,
    write_datasets,
)

import lobule
from lobule.core.mri import Protocol
from lobule.core.provenance import Scanner

PHASE_MAP = (40 * np.indices(GRID.shape)[2] % 4096).astype(np.uint16)
SIEMENS_TYPE = ["ORIGINAL", "PRIMARY", "M"]


def set_private(phases, group, creator, offset, vr, value):
    for dataset in (dataset for datasets in phases for dataset in datasets):
        dataset.private_block(group, creator, create=True).add_new(offset, vr, value)


def create_second_set(numbers, pixels, **tags):
    """Return more datasets with the times of `create_dce_datasets`, and other instance numbers."""
    times = ("100000", "100500", "101000")
    return [
        create_datasets(values, number, 3 + index, AcquisitionTime=time, **tags)
        for index, (values, number, time) in enumerate(zip(pixels, numbers, times, strict=True))
    ]


@pytest.mark.parametrize("numbers", [(5, 5, 5), (5, 6, 7)])
def test_read_excludes_philips_raw_data_objects(tmp_path, numbers):
    phases = create_dce_datasets(numbers)
    raw = create_datasets(PHASES[0], numbers[1], 9, SOPClassUID=uid.RawDataStorage)[0]
    for keyword in ("PixelData", "Rows", "Columns", "EchoTime", "ImagePositionPatient", "BitsAllocated"):
        delattr(raw, keyword)
    study = lobule.read(write_datasets(tmp_path, *phases, [raw]))
    assert matches_phases(load_phases(study))
    assert any("without pixel data" in note for series in study.series for note in series.notes)


@pytest.mark.parametrize("per_image", [False, True])
def test_read_joins_series_with_a_uid_for_each_position(tmp_path, per_image):
    phases = create_dce_datasets((5, 5, 5))
    for phase_index, datasets in enumerate(phases):
        for index, dataset in enumerate(datasets):
            dataset.SeriesInstanceUID = f"2.25.{index + 1}.{phase_index + 1 if per_image else 1}"
    study = lobule.read(write_datasets(tmp_path, *phases))
    assert len(study.series) == 1
    assert matches_phases(load_phases(study))


@pytest.mark.parametrize("numbers", [(5, 5, 5), (15, 16, 17)], ids=["same series", "own series"])
@pytest.mark.parametrize(
    ("tags", "private"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]}, None),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "PHASE MAP"]}, None),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "R_FFE"]}, None),
        ({"ComplexImageComponent": "IMAGINARY"}, None),
        ({}, (0x0043, "GEMS_PARM_01", 0x2F, "SS", 1)),
        ({}, (0x2005, "Philips MR Imaging DD 001", 0x11, "CS", "P")),
    ],
    ids=["siemens", "philips phase", "philips real", "standard", "ge", "philips private"],
)
def test_read_uses_only_magnitude_images(tmp_path, numbers, tags, private):
    others = create_second_set(numbers, [PHASE_MAP + index for index in range(3)], **tags)
    if private:
        set_private(others, *private)
    study = lobule.read(write_datasets(tmp_path, *others, *create_dce_datasets((5, 5, 5))))
    assert matches_phases(load_phases(study))


@pytest.mark.parametrize("numbers", [(5, 5, 5), (2, 3, 4)], ids=["same series", "own series"])
def test_read_prefers_corrected_reconstruction(tmp_path, numbers):
    corrected = create_dce_datasets((5, 5, 5), ImageType=[*SIEMENS_TYPE, "NORM", "DIS2D"])
    uncorrected = create_second_set(
        numbers, [values + 9 for values in PHASES], ImageType=[*SIEMENS_TYPE, "ND"]
    )
    study = lobule.read(write_datasets(tmp_path, *corrected, *uncorrected))
    assert matches_phases(load_phases(study))
    assert get_times(study) == [-150, 150, 450]


def test_read_excludes_untimed_nd_series(tmp_path):
    uncorrected = create_dce_datasets(
        (4, 6, 8), [None] * 3, [values + 9 for values in PHASES], SeriesDescription="dyn_ND"
    )
    study = lobule.read(write_datasets(tmp_path, *uncorrected, *create_dce_datasets((5, 7, 9), [None] * 3)))
    assert matches_phases(load_phases(study))
    assert study.series[0].reason == "another reconstruction of series 5"


@pytest.mark.parametrize("numbers", [(5, 5, 5), (15, 16, 17)], ids=["same series", "own series"])
def test_read_excludes_unmarked_reconstruction_by_equal_times(tmp_path, numbers):
    second = create_second_set(numbers, [values + 9 for values in PHASES])
    study = lobule.read(write_datasets(tmp_path, *create_dce_datasets((5, 5, 5)), *second))
    assert matches_phases(load_phases(study))
    assert get_times(study) == [-150, 150, 450]


def test_read_keeps_phases_whose_markers_differ(tmp_path):
    pre, early, late = create_dce_datasets()
    for dataset in pre:
        dataset.ImageType = [*SIEMENS_TYPE, "NORM"]
    assert matches_phases(load_phases(lobule.read(write_datasets(tmp_path, pre, early, late))))


def test_read_takes_ge_phase_times_from_trigger_time(tmp_path):
    phases = create_dce_datasets((5, 5, 5), ["100000"] * 3)
    for index, datasets in enumerate(phases):
        for dataset in datasets:
            dataset.TriggerTime = 90_000 * index
    assert get_times(lobule.read(write_datasets(tmp_path, *phases))) == [-45, 45, 135]


@pytest.mark.parametrize(
    ("keyword", "times", "tags"),
    [
        ("ContentTime", ("210000", "210100", "210200"), {"AcquisitionTime": "080000"}),
        ("ContentTime", ("210200", "210100", "210000"), {"SeriesTime": "080000"}),
        ("ContentTime", ("080000", "080025", "080050"), {}),
        ("AcquisitionTime", ("080000", "080005", "080010"), {}),
    ],
    ids=["hours later", "reversed", "too fast", "too few for ultrafast"],
)
def test_read_discards_export_times(tmp_path, keyword, times, tags):
    phases = create_dce_datasets((5, 5, 5), [None] * 3)
    for time, datasets in zip(times, phases, strict=True):
        for dataset in datasets:
            dataset.update({**tags, keyword: time})
    study = lobule.read(write_datasets(tmp_path, *phases))
    assert matches_phases(load_phases(study))
    assert get_times(study) == [None] * 3


@pytest.mark.parametrize(
    ("description", "role"),
    [
        ("Apparent Diffusion Coefficient (mm2/s)", "adc"),
        ("Exponential Apparent Diffusion Coefficient", "derived"),
        ("dADC", "adc"),
    ],
)
def test_read_recognizes_described_diffusion_maps(tmp_path, description, role):
    tags = {"ImageType": ["DERIVED", "SECONDARY", "PROCESSED"], "DiffusionBValue": 800.0}
    derived = create_datasets(
        PHASES[0], 9, protocol=Protocol(6000, 60), SeriesDescription=description, **tags
    )
    assert get_roles(lobule.read(write_datasets(tmp_path, *create_dce_datasets(), derived)))[9] == role


def test_read_exposes_scanner_and_visit(tmp_path):
    tags = {"ManufacturerModelName": "Signa", "MagneticFieldStrength": 15000, "BodyPartExamined": "BREAST"}
    study = lobule.read(
        write_datasets(tmp_path / "dicom", *create_dce_datasets(StudyTime="093000.5", **tags))
    )
    assert (study.patient_id, study.date, study.time) == ("study", "20000101", "093000")
    lobule.convert(study, tmp_path / "nifti")
    for result in (study, lobule.read(tmp_path / "nifti")):
        assert (result.scanner, result.body_part) == (Scanner("Lobule", "Signa", 1.5), "BREAST")
        assert result.has_timing


def test_read_marks_t1_after_injection_as_post_contrast(tmp_path):
    before, after = (
        create_datasets(PHASES[0], number, protocol=Protocol(repetition_time, 10, 90), AcquisitionTime=time)
        for number, repetition_time, time in ((2, 600, "095000"), (9, 400, "102000"))
    )
    study = lobule.read(write_datasets(tmp_path, before, *create_dce_datasets(), after))
    assert [series.number for series in study.series if series.post_contrast] == [6, 7, 9]


def test_read_hides_pydicom_warnings_only_while_reading(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        write_datasets(tmp_path, *create_dce_datasets(FrameOfReferenceUID="1.02.invalid"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lobule.read(tmp_path)
        assert not caught
        Dataset().FrameOfReferenceUID = "1.02.invalid"
        assert caught


def test_import_leaves_warning_filters_unchanged():
    code = (
        "import warnings, lobule.io.dicom.series;"
        "assert not [item for item in warnings.filters if item[3] and 'pydicom' in str(item[3])]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
