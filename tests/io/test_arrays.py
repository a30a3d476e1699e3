import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.io.arrays import convert_mask, create_ultrasound_study

GRAY = np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8)
AFFINE = np.array([[0, 0, -3, 40], [2, 0, 0, -50], [0, -1.5, 0, 10], [0, 0, 0, 1]])
GRID = Grid((6, 32, 24), AFFINE)


def create_phases():
    pre = np.full(GRID.shape, 100, np.int16)
    pre[:, :6] = 5
    phases = [pre.copy() for _ in range(4)]
    for phase, signal in zip(phases[1:], (260, 250, 220), strict=True):
        phase[2:4, 12:20, 8:16] = signal
    return [Image(phase, GRID) for phase in phases]


@pytest.mark.parametrize("pixels", [GRAY, GRAY / 255, GRAY.astype(np.int64), GRAY[..., None]])
def test_ultrasound_array_types_give_same_pixels(pixels):
    study = create_ultrasound_study(pixels, 0.2)
    assert np.array_equal(study.frame(0), GRAY)
    assert study.grid.spacing == (0.2, 0.2)


def test_ultrasound_image_keeps_its_spacing():
    image = Image(GRAY, Grid.from_plane(GRAY.shape, (0.1, 0.3)))
    for converted in (image.to_sitk(), image.to_nibabel()):
        study = create_ultrasound_study(converted)
        assert np.array_equal(study.frame(0), GRAY)
        assert study.grid.spacing == pytest.approx((0.1, 0.3))
    assert create_ultrasound_study(sitk.GetImageFromArray(GRAY)).grid.unit == "px"


def test_volume_array_is_not_ultrasound():
    with pytest.raises(InputError, match="create_mri_study"):
        lobule.analyze(np.zeros((20, 30, 40)))


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: [image.to_sitk() for image in images],
        lambda images: [image.to_nibabel() for image in images],
        lambda images: sitk.JoinSeries([image.to_sitk() for image in images]),
        lambda images: nibabel.concat_images([image.to_nibabel() for image in images]),
    ],
)
def test_create_mri_study_keeps_values_geometry_and_times(convert):
    images = create_phases()
    study = lobule.create_mri_study(convert(images), times_s=[0, 60, 140, 400])
    assert [phase.time for phase in study.phases] == [0, 60, 140, 400]
    assert (study.dce_problem, list(study.warnings)) == (None, [])
    for phase, image in zip(study.phases, images, strict=True):
        assert phase.volume.grid.matches(GRID)
        assert np.array_equal(phase.volume.load().array, image.array)


def test_create_mri_study_keeps_t1_out_of_phases():
    images = create_phases()
    study = lobule.create_mri_study(images, t1=images[0])
    assert (len(study.phases), len(study.get_usable_series("t1"))) == (4, 1)


def test_create_mri_study_refuses_default_geometry_and_wrong_times():
    images = create_phases()
    with pytest.raises(InputError, match="default geometry"):
        lobule.create_mri_study([sitk.GetImageFromArray(image.array) for image in images])
    with pytest.raises(InputError, match="4 increasing times"):
        lobule.create_mri_study(images, times_s=[0, 200, 100, 300])


@pytest.mark.parametrize("name", ["mask.nii.gz", "mask.nrrd", "mask.mha"])
def test_label_map_save_matches_independent_readers(name, tmp_path):
    mask = LabelMap(np.zeros(GRID.shape, bool), GRID)
    mask.array[1, 2, 3] = True
    saved = sitk.ReadImage(mask.save(tmp_path / name))
    assert saved[3, 2, 1] == 1
    assert saved.TransformIndexToPhysicalPoint((3, 2, 1)) == pytest.approx((37, -44, 7))
    assert convert_mask(saved).grid.matches(GRID)
