import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid
from support.synthetic_files import MASK, as_bytes, create_segmentation, create_sequence
from support.synthetic_mri import GRID, LESION

from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.core.ultrasound import UltrasoundStudy
from lobule.io.masks.reader import read_mask
from lobule.io.masks.supplied import read_supplied_frames
from lobule.io.volumes import encode_nifti

PLANE = Grid.from_plane((60, 70))
GLAND, TUMOR = np.zeros((2, *PLANE.shape), np.uint8)
GLAND[2:57, 2:57] = TUMOR[20:30, 20:30] = 1


def read_with_both_callers(path):
    study = UltrasoundStudy(PLANE, lambda index: GLAND)
    return [read_mask(path, PLANE, "lesion"), read_supplied_frames(path, study)[None] > 0]


@pytest.mark.parametrize("slice_axis", [None, 0, 1, 2])
@pytest.mark.parametrize("has_layers", [False, True])
def test_2d_seg_nrrd_is_read_by_segment_name(tmp_path, has_layers, slice_axis):
    layers = [GLAND, TUMOR] if has_layers else [GLAND + TUMOR]
    images = [
        sitk.GetImageFromArray(layer if slice_axis is None else np.expand_dims(layer, slice_axis))
        for layer in layers
    ]
    image = sitk.Compose(images) if has_layers else images[0]
    for index, name in enumerate(("gland", "tumor")):
        image.SetMetaData(f"Segment{index}_Name", name)
        image.SetMetaData(f"Segment{index}_LabelValue", str(1 if has_layers else index + 1))
        image.SetMetaData(f"Segment{index}_Layer", str(index if has_layers else 0))
    sitk.WriteImage(image, tmp_path / "a.seg.nrrd")
    assert np.array_equal(read_with_both_callers(tmp_path / "a.seg.nrrd"), [TUMOR, TUMOR])


def write_fractional_seg(path, frames):
    seg = create_segmentation()
    seg.set_pixel_data(frames, "MONOCHROME2", 8)
    seg.MaximumFractionalValue = 255
    if frames.ndim == 2:
        seg.PerFrameFunctionalGroupsSequence = create_sequence()
    seg.compress(uid.RLELossless)
    path.write_bytes(as_bytes(seg))
    return path


@pytest.mark.parametrize("value", [1, 100, 255])
def test_two_valued_fractional_seg_is_binary(tmp_path, value):
    path = write_fractional_seg(tmp_path / "3d.dcm", MASK[LESION[0]] * np.uint8(value))
    assert np.array_equal(read_mask(path, GRID, "lesion"), MASK)
    path = write_fractional_seg(tmp_path / "2d.dcm", TUMOR * np.uint8(value))
    assert np.array_equal(read_with_both_callers(path), [TUMOR, TUMOR])


def test_graded_fractional_seg_is_thresholded_but_never_emptied(tmp_path):
    path = write_fractional_seg(tmp_path / "a.dcm", 20 * GLAND + 200 * TUMOR)
    assert np.array_equal(read_mask(path, PLANE), TUMOR)
    with pytest.raises(InputError, match="reach only 60 of 255"):
        read_mask(write_fractional_seg(path, 20 * GLAND + 40 * TUMOR), PLANE)


def test_negative_mask_is_not_read_as_empty(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(-TUMOR.astype(np.int8)), tmp_path / "a.nrrd")
    with pytest.raises(InputError, match="expected a positive foreground"):
        read_mask(tmp_path / "a.nrrd", PLANE)


def test_sparse_reference_is_not_read_as_a_lesion(tmp_path):
    labels = np.zeros(GRID.shape, np.uint8)
    labels[LESION[0].start] = 1 + MASK[LESION[0].start]
    (tmp_path / "a.nii.gz").write_bytes(encode_nifti(Image(labels, GRID)))
    with pytest.raises(InputError, match="only some slices are labeled"):
        read_mask(tmp_path / "a.nii.gz", GRID, "lesion")
