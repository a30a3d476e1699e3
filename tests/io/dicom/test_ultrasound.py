import io

import cv2
import gdcm
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space
from support.synthetic import create_region, create_ultrasound_dataset

import lobule
from lobule.core.box import Box
from lobule.io.dicom.decoding import _convert_ycbcr
from lobule.processing.intensity import to_gray


@pytest.fixture
def dataset(screen):
    return create_ultrasound_dataset(screen.image)


@pytest.fixture
def reread(tmp_path):
    def reread(dataset):
        dataset.save_as(tmp_path / "IM0001")
        return lobule.read(tmp_path / "IM0001")

    return reread


def compute_error(study, expected, frame=0):
    return np.abs(study.frame(frame).astype(int) - expected).mean()


def apply_tint(gray):
    return (gray[..., None] * [0.8, 0.9, 1.0]).astype(np.uint8)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
@pytest.mark.parametrize("color", [False, True])
def test_read_decodes_lossless_syntaxes(dataset, reread, screen, syntax, color):
    pixels = apply_tint(screen.image) if color else screen.image
    dataset.set_pixel_data(pixels, "RGB" if color else "MONOCHROME2", 8)
    dataset.compress(syntax)
    assert compute_error(reread(dataset), pixels) == 0


def test_read_decodes_lossless_jpeg(tmp_path, dataset, screen):
    dataset.save_as(tmp_path / "plain.dcm")
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(tmp_path / "plain.dcm"))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(tmp_path / "jpeg.dcm"))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert compute_error(lobule.read(tmp_path / "jpeg.dcm"), screen.image) == 0


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian]
)
def test_read_decodes_uncompressed_syntaxes(tmp_path, dataset, screen, syntax):
    import pydicom

    dataset.file_meta.TransferSyntaxUID = syntax
    for _ in dataset.iterall():
        pass
    encoding = {"implicit_vr": syntax.is_implicit_VR, "little_endian": syntax.is_little_endian}
    pydicom.dcmwrite(tmp_path / "a.dcm", dataset, force_encoding=True, **encoding)
    study = lobule.read(tmp_path / "a.dcm")
    assert compute_error(study, screen.image) == 0
    assert study.grid.spacing == pytest.approx((0.08, 0.08))


def test_read_accepts_file_without_preamble(tmp_path, dataset, screen):
    dataset.preamble = None
    del dataset.file_meta
    dataset.save_as(tmp_path / "old", implicit_vr=True, little_endian=True)
    assert compute_error(lobule.read(tmp_path / "old"), screen.image) == 0


def test_read_decodes_ybr_jpeg_cine(dataset, reread, screen):
    frames = np.stack([apply_tint(screen.image), apply_tint(screen.image[:, ::-1])])
    dataset.set_pixel_data(frames, "RGB", 8)
    encoded = [io.BytesIO(), io.BytesIO()]
    for frame, buffer in zip(frames, encoded, strict=True):
        Image.fromarray(frame).save(buffer, "JPEG", quality=95, subsampling=1)
    dataset.PixelData = encapsulate([buffer.getvalue() for buffer in encoded], has_bot=False)
    dataset.PhotometricInterpretation = "YBR_FULL_422"
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    study = reread(dataset)
    assert study.frame_count == 2
    assert compute_error(study, frames[1], frame=1) < 2


def test_read_decodes_mpeg_frames_in_any_order(tmp_path, screen, reread):
    frames = np.stack([np.roll(screen.image, 40 * index, axis=1) for index in range(3)])
    writer = cv2.VideoWriter(str(tmp_path / "v.mpg"), cv2.VideoWriter.fourcc(*"mpg2"), 25, (720, 560))
    for frame in frames:
        writer.write(np.dstack([frame] * 3))
    writer.release()
    dataset = create_ultrasound_dataset(frames)
    dataset.PixelData = encapsulate([(tmp_path / "v.mpg").read_bytes()], has_bot=False)
    dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    study = reread(dataset)
    for index in (2, 0, 1):
        assert np.abs(to_gray(study.frame(index)).astype(int) - frames[index]).mean() < 4


def test_read_converts_ybr_full_to_rgb(dataset, reread, screen):
    dataset.set_pixel_data(convert_color_space(apply_tint(screen.image), "RGB", "YBR_FULL"), "YBR_FULL", 8)
    assert compute_error(reread(dataset), apply_tint(screen.image)) < 1


def test_ycbcr_conversion_is_within_one_level_of_pydicom():
    ycbcr = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    assert cv2.absdiff(_convert_ycbcr(ycbcr), convert_color_space(ycbcr, "YBR_FULL", "RGB")).max() <= 1


@pytest.mark.parametrize(("has_bot", "fragments_per_frame"), [(False, 1), (True, 1), (False, 2), (True, 2)])
def test_read_locates_frames_in_any_encapsulation(reread, screen, has_bot, fragments_per_frame):
    frames = [np.roll(screen.image, 40 * index, axis=1) for index in range(3)]
    dataset = create_ultrasound_dataset(np.stack(frames))
    streams = [cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames]
    dataset.PixelData = encapsulate(streams, fragments_per_frame, has_bot)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    study = reread(dataset)
    assert max(compute_error(study, frames[index], index) for index in (2, 0, 1)) < 2


def test_read_decodes_planar_rgb(dataset, reread, screen):
    dataset.set_pixel_data(apply_tint(screen.image), "RGB", 8)
    dataset.PixelData, dataset.PlanarConfiguration = apply_tint(screen.image).transpose(2, 0, 1).tobytes(), 1
    assert compute_error(reread(dataset), apply_tint(screen.image)) == 0


@pytest.mark.parametrize(("bits", "scale"), [(8, 1), (16, 257), (16, 16)])
@pytest.mark.parametrize("inverted", [False, True])
def test_read_scales_and_inverts_monochrome(dataset, reread, screen, bits, scale, inverted):
    pixels = screen.image.astype(f"uint{bits}") * scale
    stored = 12 if scale == 16 else bits
    dataset.set_pixel_data(
        2**stored - 1 - pixels if inverted else pixels, f"MONOCHROME{2 - inverted}", stored
    )
    assert compute_error(reread(dataset), screen.image) == 0


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_read_applies_palette(dataset, reread, screen, scale):
    dataset.set_pixel_data(255 - screen.image, "PALETTE COLOR", 8)
    for color in ("Red", "Green", "Blue"):
        dataset.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(
            f"{color}PaletteColorLookupTableData",
            "OW",
            (np.arange(255, -1, -1) * scale).astype("<u2").tobytes(),
        )
    assert compute_error(reread(dataset), screen.image[..., None]) == 0


def test_calibration_is_in_centimeters_and_by_axis(dataset, reread):
    dataset.SequenceOfUltrasoundRegions = [create_region(0, 0, 719, 559, (0.01, 0.02))]
    assert reread(dataset).grid.spacing == pytest.approx((0.2, 0.1))


def test_calibration_survives_overshoot_on_one_axis(dataset, reread):
    dataset.SequenceOfUltrasoundRegions = [create_region(300, 20, 900, 400, 0.01)]
    study = reread(dataset)
    assert study.grid.spacing == pytest.approx((0.1, 0.1))
    assert study.regions[0].box == (0, 0, 720, 560)


def test_each_region_has_its_own_calibration(dataset, reread):
    dataset.SequenceOfUltrasoundRegions = [
        create_region(0, 0, 359, 559, 0.01),
        create_region(360, 0, 719, 559, 0.005),
    ]
    study = reread(dataset).with_spacing(9)
    assert not study.grid.calibrated
    assert study.grid_at(Box(10, 10, 50, 50)).spacing == pytest.approx((0.1, 0.1))
    assert study.grid_at(Box(400, 10, 450, 50)).spacing == pytest.approx((0.05, 0.05))


def test_spectral_trace_is_flagged_and_never_calibrates(dataset, reread):
    dataset.SequenceOfUltrasoundRegions.insert(
        0, create_region(0, 500, 719, 559, 0.5, data_type=3, spatial_format=3)
    )
    study = reread(dataset)
    assert study.flags == {"doppler"}
    assert study.grid.spacing == pytest.approx((0.08, 0.08))


@pytest.mark.parametrize(
    ("stated", "expected"), [([0.1, 0.2], (0.1, 0.2)), ([1, 1], None), ([0, 0], None), (None, None)]
)
def test_calibration_falls_back_on_pixel_spacing(dataset, reread, stated, expected):
    del dataset.SequenceOfUltrasoundRegions
    dataset.PixelSpacing = stated
    grid = reread(dataset).grid
    assert (grid.spacing if grid.calibrated else None) == expected


def test_conflicting_calibrations_give_pixels(dataset, reread):
    dataset.PixelSpacing = [0.2, 0.2]
    study = reread(dataset)
    assert "disagrees" in study.warnings[0]
    assert not study.grid_at(Box(10, 10, 50, 50)).calibrated


def test_downscaled_image_with_old_regions_is_uncalibrated(dataset, reread):
    dataset.SequenceOfUltrasoundRegions = [create_region(80, 30, 1300, 1000, 0.004)]
    study = reread(dataset)
    assert not study.grid_at(Box(100, 100, 150, 150)).calibrated
    assert [warning.code for warning in study.warnings] == ["inconsistent_calibration"]
    assert study.with_spacing(0.08).grid_at(Box(100, 100, 150, 150)).spacing == pytest.approx((0.08, 0.08))
    dataset.PixelSpacing = [0.04, 0.04]
    assert not reread(dataset).grid.calibrated
    dataset.PixelSpacing = [0.08, 0.08]  # updated by the program that resized the image
    assert reread(dataset).grid.spacing == pytest.approx((0.08, 0.08))


@pytest.mark.parametrize(("name", "is_calibrated"), [("ybr_color", False), ("palette_color", True)])
def test_pydicom_examples_are_calibrated_only_if_cropped(name, is_calibrated):
    from pydicom import examples

    assert lobule.read(examples.get_path(name)).grid.calibrated == is_calibrated


def test_read_fills_body_part_and_scanner(dataset, reread):
    dataset.BodyPartExamined = ""
    dataset.Manufacturer = "Acme"
    dataset.AnatomicRegionSequence = [Dataset()]
    dataset.AnatomicRegionSequence[0].CodeMeaning = "Thyroid"
    assert (reread(dataset).body_part, reread(dataset).scanner.manufacturer) == ("THYROID", "Acme")
    dataset.BodyPartExamined = "BREAST"
    assert reread(dataset).body_part == "BREAST"


def create_color_screen(gray):
    pixels = apply_tint(gray)
    pixels[200:300, 250:450] = (200, 30, 30)
    return pixels


@pytest.mark.parametrize("planar_configuration", [0, 1])
@pytest.mark.parametrize("declared", ["RGB", "YBR_FULL_422", "MONOCHROME2"])
@pytest.mark.parametrize("encoding", ["jfif", "ycbcr", "adobe_rgb", "gray"])
def test_jpeg_codestream_overrides_header(dataset, reread, screen, encoding, declared, planar_configuration):
    expected = screen.image if encoding == "gray" else create_color_screen(screen.image)
    buffer = io.BytesIO()
    Image.fromarray(expected).save(buffer, "JPEG", quality=95, keep_rgb=encoding == "adobe_rgb")
    stream = buffer.getvalue()
    if encoding == "ycbcr":  # Remove the JFIF segment.
        stream = stream[:2] + stream[4 + int.from_bytes(stream[4:6]) :]
    dataset.PixelData = encapsulate([stream])
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.PhotometricInterpretation = declared
    dataset.SamplesPerPixel = 1 if declared == "MONOCHROME2" else 3
    dataset.PlanarConfiguration = planar_configuration
    assert compute_error(reread(dataset), expected) < 2


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_lossless_codestream_overrides_planar_configuration(dataset, reread, screen, syntax):
    dataset.set_pixel_data(apply_tint(screen.image), "RGB", 8)
    dataset.compress(syntax)
    dataset.PlanarConfiguration = 1
    assert compute_error(reread(dataset), apply_tint(screen.image)) == 0


@pytest.mark.parametrize("declared", ["RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "PALETTE COLOR"])
@pytest.mark.parametrize("actual", ["RGB", "YBR_FULL"])
def test_uncompressed_pixels_override_color_model(dataset, reread, screen, actual, declared):
    expected = create_color_screen(screen.image)
    dataset.set_pixel_data(convert_color_space(expected, "RGB", actual), actual, 8)
    dataset.PhotometricInterpretation = declared
    assert compute_error(reread(dataset), expected) < 1


def test_read_takes_side_from_laterality(dataset, reread):
    assert reread(dataset).side == "left"
    dataset.ImageLaterality, dataset.Laterality = "", "R"
    assert reread(dataset).side == "right"
    dataset.Laterality = ""
    assert reread(dataset).side is None


@pytest.mark.parametrize(
    ("name", "frames", "spacing", "flags"),
    [
        ("toshiba_breast_1.dcm", 1, 0.13158, []),
        ("toshiba_breast_2.dcm", 1, 0.10526, []),
        ("toshiba_breast_3.dcm", 1, 0.07895, []),
        # Its second frame is the first with the palette reversed, which colors that frame only.
        ("other_anatomy/OBXXXX1A_rle_2frame.dcm", 2, 0.26229, ["doppler"]),
        ("other_anatomy/US1_J2KI.dcm", 1, None, ["doppler", "split_screen"]),
        ("other_anatomy/color-pl.dcm", 1, None, ["doppler"]),
        ("other_anatomy/gdcm-US-ALOKA-16.dcm", 1, 0.38265, ["split_screen"]),
    ],
)
def test_real_files_have_expected_spacing_and_flags(data, name, frames, spacing, flags):
    study = lobule.read(data / "ultrasound_dicom" / name)
    assert study.frame_count == frames
    assert (round(study.grid.spacing[0], 5) if study.grid.calibrated else None) == spacing
    findings = lobule.analyze(study)
    assert findings.flags == (flags if findings.frame == frames - 1 else [])
