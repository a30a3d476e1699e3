"""Series: their geometry, their pixel values and their roles."""

import copy
import json
import shutil

import numpy as np
import pytest
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.fileset import FileSet
from support.synthetic import create_ultrasound_dataset
from support.synthetic_mri import (
    GRID,
    LESION,
    PHASES,
    VOI,
    create_datasets,
    create_dce_datasets,
    get_roles,
    load_phases,
    matches_phases,
    write_datasets,
)

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.mri import Protocol
from lobule.io.masks.reader import read_mask

EPI = Protocol(6000, 60, 90, spin_echo=True)


def reorient_grid(order, flips):
    """GRID's voxels, with (column, row, slice) running along the patient's axes `order`."""
    size = np.array(GRID.shape[::-1])
    affine = GRID.affine[:, [*order, 3]] * (*flips, 1)
    corner = np.zeros(3)
    corner[list(order)] = (np.array(flips) < 0) * (size[list(order)] - 1)
    affine[:3, 3] = GRID.to_patient(corner)
    return Grid(tuple(size[list(order)][::-1]), affine)


def create_sequence(**values):
    created = Dataset()
    created.update(values)
    return [created]


@pytest.mark.parametrize(
    ("order", "flips"),
    [((0, 1, 2), (1, 1, -1)), ((0, 1, 2), (-1, -1, 1)), ((1, 2, 0), (1, -1, 1)), ((0, 2, 1), (1, -1, -1))],
    ids=["against the normal", "flipped", "sagittal", "coronal"],
)
def test_read_gives_same_patient_for_any_storage_order(tmp_path, order, flips):
    study = lobule.read(write_datasets(tmp_path, *create_dce_datasets(grid=reorient_grid(order, flips))))
    assert matches_phases(load_phases(study))
    mask = lobule.ftv(study, VOI).mask
    assert mask.grid.to_patient(np.argwhere(mask.array).mean(axis=0)[::-1]) == pytest.approx(
        [75.25, -25, 2.5]
    )


def test_inspect_excludes_irrelevant_files(tmp_path, run, phantom):
    planes = [reorient_grid(order, (1, 1, 1)) for order in ((0, 1, 2), (1, 2, 0), (0, 2, 1))]
    localizer = [create_datasets(PHASES[0], 1, index, grid)[:3] for index, grid in enumerate(planes)]
    listed = create_datasets(PHASES[0], 30, StudyID="1", StudyTime="100000")
    index = FileSet()
    index.add(listed[0])
    index.write(tmp_path / "disc")
    directory = write_datasets(
        tmp_path / "Müller 乳腺",
        *create_dce_datasets(),
        *localizer,
        create_datasets(PHASES[0], 20, Modality="CT"),
    )
    shutil.copy(tmp_path / "disc/DICOMDIR", directory)
    create_ultrasound_dataset(phantom.image).save_as(directory / "us")
    (directory / "notes.txt").write_text("notes")
    inspected = json.loads(run("inspect", directory, "--json").out)
    mri = next(study for study in inspected["studies"] if study["dce_phases"])
    assert [series["role"] for series in mri["series"]] == ["localizer", "dce", "dce", "dce", "other"]
    assert "ultrasound" in [series["role"] for study in inspected["studies"] for series in study["series"]]
    assert sorted(entry["reason"][:10] for entry in inspected["set_aside"]) == ["a DICOMDIR", "not a DICO"]
    assert "3 orientations" in run("inspect", directory).out


def test_read_zip_equals_directory(tmp_path):
    archive = shutil.make_archive(
        tmp_path / "study", "zip", write_datasets(tmp_path / "files", *create_dce_datasets())
    )
    assert matches_phases(load_phases(lobule.read(archive)))


def test_inspect_separates_patients_and_studies(tmp_path, run):
    write_datasets(
        tmp_path,
        *create_dce_datasets(),
        *create_dce_datasets(study="later", PatientID="study"),
        *create_dce_datasets(study="other"),
    )
    inspected = json.loads(run("inspect", tmp_path, "--json").out)["studies"]
    assert sorted((study["patient"], study["dce_phases"]) for study in inspected) == [(1, 3), (2, 3), (2, 3)]
    with pytest.raises(InputError, match="several studies"):
        lobule.read(tmp_path)


def test_read_refuses_only_series_with_gap(tmp_path):
    broken = create_datasets(PHASES[0], 2, protocol=Protocol(600, 10, 90, spin_echo=True))
    for image in broken[8:]:
        image.ImagePositionPatient[2] += 97
    study = lobule.read(write_datasets(tmp_path, *create_dce_datasets(), broken))
    assert "a gap of 100.0 mm" in study.series[0].problem
    assert not study.get_usable_series("t1")
    assert matches_phases(load_phases(study))


def test_read_reports_and_fills_missing_slice(tmp_path):
    pre, early, late = create_dce_datasets()
    write_datasets(tmp_path, pre, early[:2] + early[3:], late)
    with pytest.raises(InputError, match=r"series 6: a gap of 6\.0 mm.*--fill-gaps"):
        lobule.read(tmp_path).require_phases()
    assert matches_phases(load_phases(lobule.read(tmp_path, fill_gaps=True)))


def test_read_refuses_series_with_truncated_file(tmp_path):
    path = next(write_datasets(tmp_path, *create_dce_datasets()).iterdir())
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="1 of its images are truncated"):
        lobule.read(tmp_path).require_phases()


def test_read_tolerates_duplicates_jitter_and_stray_image(tmp_path):
    phases, rng = create_dce_datasets((3, 3, 3)), np.random.default_rng(0)
    for image in (image for datasets in phases for image in datasets):
        image.ImagePositionPatient = [
            f"{value + rng.uniform(-0.01, 0.01):.3f}" for value in image.ImagePositionPatient
        ]
    odd = create_datasets(np.ones((1, 8, 8)), 3, 9, Grid((1, 8, 8), GRID.affine))
    study = lobule.read(write_datasets(tmp_path, *phases, phases[1][4:9], odd))
    assert matches_phases(load_phases(study))
    assert len(study.series[0].notes) == 2


def test_read_applies_philips_scaling(tmp_path):
    created = []
    for index, (values, scale, slope) in enumerate(zip(PHASES, (4, 1, 2), (1.5, 3.0, 0.5), strict=True)):
        tags = {"RescaleSlope": slope, "RescaleIntercept": -10 * slope, "Manufacturer": "Philips"}
        created.append(create_datasets(values * scale + 10, 5 + index, **tags))
        for image in created[-1]:
            image.private_block(0x2005, "Philips MR Imaging DD 001", create=True).add_new(0x0E, "FL", scale)
    assert matches_phases(load_phases(lobule.read(write_datasets(tmp_path, *created))))


def test_read_applies_per_frame_slopes(tmp_path):
    frames = [
        (index, image) for index, datasets in enumerate(create_dce_datasets((3, 3, 3))) for image in datasets
    ][::-1]
    file = copy.deepcopy(frames[0][1])
    gains = [1 + number % 4 for number in range(len(frames))]
    pixels = np.stack([image.pixel_array * gain for (_, image), gain in zip(frames, gains, strict=True)])
    file.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 16)
    file.SOPClassUID = uid.EnhancedMRImageStorage
    file.SharedFunctionalGroupsSequence = create_sequence(
        PlaneOrientationSequence=create_sequence(ImageOrientationPatient=file.ImageOrientationPatient),
        PixelMeasuresSequence=create_sequence(PixelSpacing=file.PixelSpacing),
        MRTimingAndRelatedParametersSequence=create_sequence(RepetitionTime=5),
    )
    file.PerFrameFunctionalGroupsSequence = [
        create_sequence(
            PlanePositionSequence=create_sequence(ImagePositionPatient=image.ImagePositionPatient),
            PixelValueTransformationSequence=create_sequence(
                RescaleSlope=f"{1 / gain:.8f}", RescaleIntercept=0
            ),
            FrameContentSequence=create_sequence(FrameAcquisitionDateTime=f"2000010110{5 * index:02d}00"),
        )[0]
        for (index, image), gain in zip(frames, gains, strict=True)
    ]
    del file.ImagePositionPatient, file.ImageOrientationPatient, file.PixelSpacing, file.AcquisitionTime
    study = lobule.read(write_datasets(tmp_path, [file]))
    assert matches_phases(load_phases(study))
    assert study.phases[1].time == 150


@pytest.mark.parametrize(
    "syntax",
    [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.ImplicitVRLittleEndian, "MONOCHROME1"],
)
def test_read_decodes_other_encodings(tmp_path, syntax):
    phases = create_dce_datasets()
    for image in (image for datasets in phases for image in datasets):
        if syntax == "MONOCHROME1":
            image.set_pixel_data(4095 - image.pixel_array, "MONOCHROME1", 12)
        elif syntax.is_compressed:
            image.compress(syntax)
        else:
            image.file_meta.TransferSyntaxUID = syntax
    assert matches_phases(load_phases(lobule.read(write_datasets(tmp_path, *phases))))


def create_diffusion_datasets(b_values, **tags):
    return [
        create_datasets((PHASES[0] * 20 * np.exp(-b / 1000)).round(), 9, index, protocol=EPI, **tags)
        for index, b in enumerate(b_values)
    ]


def test_read_takes_b_values_from_sequence_name(tmp_path):
    volumes = create_diffusion_datasets((800, 50), ImageType=["DERIVED", "PRIMARY", "DIFFUSION", "TRACEW"])
    for name, datasets in zip(("*ep_b800t", "*ep_b50t"), volumes, strict=True):
        for image in datasets:
            image.SequenceName = name
    study = lobule.read(write_datasets(tmp_path, *create_dce_datasets(), *volumes))
    low, high = study.get_usable_series("dwi")[0].volumes
    assert (low.b_value, high.b_value) == (50, 800)
    assert low.load().array.sum() > high.load().array.sum()


def test_read_discards_constant_b_value(tmp_path):
    write_datasets(tmp_path, *create_diffusion_datasets((0, 600), DiffusionBValue=600.0))
    (series,) = lobule.read(tmp_path).series
    assert (series.role, [volume.b_value for volume in series.volumes]) == ("dwi", [None, None])
    assert "unknown" in series.notes[0]
    (series,) = lobule.read(tmp_path, b_values={9: [0, 600]}).series
    assert [volume.b_value for volume in series.volumes] == [0, 600]


@pytest.mark.parametrize("slices", [range(16), (6, 9)], ids=["all slices", "a few"])
def test_read_mask_places_offset_fractional_seg(tmp_path, slices):
    expected = np.zeros(GRID.shape, bool)
    expected[LESION] = True
    expected[[index for index in range(16) if index not in slices]] = False
    seg = create_datasets(
        PHASES[0], 40, Modality="SEG", SegmentationType="FRACTIONAL", MaximumFractionalValue=255
    )[0]
    seg.set_pixel_data(np.where(expected[list(slices)], 255, 20).astype(np.uint8), "MONOCHROME2", 8)
    seg.SharedFunctionalGroupsSequence = create_sequence(
        PlaneOrientationSequence=create_sequence(ImageOrientationPatient=seg.ImageOrientationPatient),
        PixelMeasuresSequence=create_sequence(PixelSpacing=seg.PixelSpacing),
    )
    seg.PerFrameFunctionalGroupsSequence = [
        create_sequence(
            PlanePositionSequence=create_sequence(
                ImagePositionPatient=GRID.to_patient(np.array([0.5, -0.5, index])).tolist()
            )
        )[0]
        for index in slices
    ]
    write_datasets(tmp_path, [seg])
    assert np.array_equal(read_mask(next(tmp_path.iterdir()), GRID), expected)


def test_read_applies_user_roles(tmp_path, run):
    write_datasets(tmp_path, *create_dce_datasets())
    assert get_roles(lobule.read(tmp_path, roles={7: "t1"})) == {5: "dce", 6: "dce", 7: "t1"}
    assert "did you mean 'dwi'" in run("inspect", tmp_path, "--role", "7=dw").err
    assert "no series 70" in run("inspect", tmp_path, "--role", "70=t1").err
    assert run("inspect", tmp_path, "--role", "seven").status == 2


def test_read_loads_pixels_lazily(tmp_path):
    t2 = create_datasets(PHASES[0], 2, protocol=Protocol(4000, 80, 90, fat_suppressed=True))
    study = lobule.read(write_datasets(tmp_path, t2))
    shutil.rmtree(tmp_path)
    with pytest.raises(InputError, match="cannot be read"):
        study.series[0].volumes[0].load()
