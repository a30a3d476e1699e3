import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from support.synthetic import save_image

import lobule
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.io.masks.reader import read_mask
from lobule.processing.intensity import to_gray


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "L"),
        ("a.png", "RGB"),
        ("a.png", "RGBA"),
        ("a.png", "P"),
        ("a.png", "LA"),
        ("a.BMP", "L"),
        ("é 乳.tif", "RGB"),
        ("a.tiff", "CMYK"),
    ],
)
def test_lossless_formats_give_the_same_pixels(tmp_path, phantom, name, mode):
    Image.fromarray(phantom.image).convert(mode).save(tmp_path / name)
    study = lobule.read(tmp_path / name)
    assert np.array_equal(to_gray(study.frame(0)), phantom.image)
    assert not study.grid.calibrated


def test_read_scales_16_bit_png(tmp_path, screen):
    study = lobule.read(save_image(tmp_path / "a.png", screen.image.astype(np.uint16) * 257))
    assert np.array_equal(study.frame(0), screen.image)


def test_read_applies_exif_orientation(tmp_path, phantom):
    exif = Image.Exif()
    exif[0x0112] = 6
    study = lobule.read(save_image(tmp_path / "a.jpg", np.rot90(phantom.image).copy(), exif=exif, quality=95))
    assert np.abs(study.frame(0).astype(int) - phantom.image).mean() < 2


def test_print_resolution_is_not_a_calibration(tmp_path, phantom):
    assert not lobule.read(save_image(tmp_path / "a.tif", phantom.image, dpi=(300, 300))).grid.calibrated


def test_tiff_pages_are_frames_but_a_thumbnail_is_not(tmp_path, phantom):
    others = [Image.fromarray(phantom.image[::8, ::8].copy()), Image.fromarray(255 - phantom.image)]
    study = lobule.read(save_image(tmp_path / "a.tif", phantom.image, save_all=True, append_images=others))
    assert study.frame_count == 2
    assert np.array_equal(study.frame(1), 255 - phantom.image)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
@pytest.mark.parametrize("color", [False, True])
def test_volume_formats_keep_rows_columns_and_spacing(tmp_path, phantom, name, color):
    image = sitk.GetImageFromArray(np.dstack([phantom.image] * 3) if color else phantom.image, isVector=color)
    image.SetSpacing((0.25, 0.125))
    sitk.WriteImage(image, tmp_path / name)
    study = lobule.read(tmp_path / name)
    assert np.array_equal(to_gray(study.frame(0)), phantom.image)
    assert study.grid.calibrated
    assert study.grid.spacing == (0.125, 0.25)


def test_nifti_with_the_default_spacing_is_uncalibrated(tmp_path, phantom):
    nibabel.save(nibabel.Nifti1Image(phantom.image.T[..., None], np.eye(4)), tmp_path / "a.nii.gz")
    assert not lobule.read(tmp_path / "a.nii.gz").grid.calibrated


def test_read_takes_nifti_time_axis_as_frames(tmp_path, phantom):
    frames = np.stack([phantom.image.T, 255 - phantom.image.T], axis=-1)[:, :, None]
    nibabel.save(nibabel.Nifti1Image(frames, np.diag([0.1, 0.1, 1, 1])), tmp_path / "a.nii")
    assert np.array_equal(lobule.read(tmp_path / "a.nii").frame(1), 255 - phantom.image)


def mask_forms(mask):
    one, zero = mask.astype(np.uint8), np.zeros(mask.shape, np.uint8)
    smooth = Image.fromarray(one * 255).resize((1440, 1200), Image.BICUBIC).resize((480, 400), Image.LANCZOS)
    return {
        "bits.png": mask,
        "ones.png": one,
        "red.png": np.dstack([one * 255, zero, zero]),
        "opaque.png": np.dstack([one * 255] * 3 + [zero + 255]),
        "cut-out.png": np.dstack([zero + 255] * 3 + [one * 255]),
        "lossy.jpg": one * 255,
        "smooth.png": np.array(smooth),
        "labels.png": (one * np.where(np.indices(mask.shape)[1] % 2, 1, 255)).astype(np.uint8),
    }


def test_read_mask_accepts_raster_encodings(tmp_path, phantom):
    for name, pixels in mask_forms(phantom.mask).items():
        mask = read_mask(save_image(tmp_path / name, pixels), Grid.from_plane(phantom.mask.shape))
        assert (mask != phantom.mask).sum() <= 5, name


def test_mask_of_another_size_is_refused(tmp_path, phantom):
    with pytest.raises(InputError, match="480×400 pixels but its image is 480×399"):
        read_mask(save_image(tmp_path / "m.png", phantom.mask), Grid.from_plane((399, 480)))
