"""A small file of every kind that Lobule reads."""

import io
import zipfile

import cv2
import gdcm
import numpy as np
import openpyxl
import PIL.Image
import SimpleITK as sitk
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import encapsulate
from zlib_ng import gzip_ng

from lobule.core.image import Image
from lobule.io.volumes import encode_nifti
from support.synthetic import create_ultrasound_dataset, save_image
from support.synthetic_mri import GRID, LESION, PHASES, create_datasets

IMAGE_PIXELS = (
    np.indices((48, 64)).sum(axis=0) * 2 + np.random.default_rng(0).integers(0, 9, (48, 64))
).astype("u1")
MASK = np.zeros(GRID.shape, np.uint8)
MASK[LESION] = 1
TABLE = [["case", "patient", "spacing_mm", "image"], ["a", "p1", 0.25, "a.png"], ["b", "p2", 0.1, "b.png"]]


def create_sequence(**tags):
    item = Dataset()
    item.update(tags)
    return [item]


def create_segmentation():
    """Create a fractional SEG of MASK."""
    slices = range(LESION[0].start, LESION[0].stop)
    seg = create_datasets(PHASES[0], 40, Modality="SEG", SegmentationType="FRACTIONAL")[0]
    seg.set_pixel_data(MASK[LESION[0]] * np.uint8(255), "MONOCHROME2", 8, generate_instance_uid=False)
    seg.SharedFunctionalGroupsSequence = create_sequence(
        PlaneOrientationSequence=create_sequence(ImageOrientationPatient=seg.ImageOrientationPatient),
        PixelMeasuresSequence=create_sequence(PixelSpacing=seg.PixelSpacing),
    )
    corners = (GRID.to_patient(np.array([0, 0, index])).tolist() for index in slices)
    seg.PerFrameFunctionalGroupsSequence = [
        create_sequence(PlanePositionSequence=create_sequence(ImagePositionPatient=corner))[0]
        for corner in corners
    ]
    return seg


def create_encapsulated_dataset(content, syntax, frames=1):
    dataset = create_ultrasound_dataset([IMAGE_PIXELS] * frames)
    dataset.PixelData = encapsulate([content], has_bot=False)
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def write_video(path):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mpg2"), 25, IMAGE_PIXELS.shape[::-1])
    for _ in range(2):
        writer.write(np.dstack([IMAGE_PIXELS] * 3))
    writer.release()
    return path.read_bytes()


def write_lossless_jpeg(plain, path):
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(plain))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    return path


def create_workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return path


def write_ultrasound(directory):
    for suffix in ("png", "jpg", "bmp"):
        save_image(directory / f"us.{suffix}", IMAGE_PIXELS)
    save_image(
        directory / "us.tif", IMAGE_PIXELS, save_all=True, append_images=[PIL.Image.fromarray(IMAGE_PIXELS)]
    )
    save_image(directory / "us-lzw.tif", IMAGE_PIXELS, compression="tiff_lzw")
    create_ultrasound_dataset([IMAGE_PIXELS] * 2).save_as(directory / "us.dcm")
    for name, syntax in {
        "rle": uid.RLELossless,
        "ls": uid.JPEGLSLossless,
        "2000": uid.JPEG2000Lossless,
    }.items():
        dataset = create_ultrasound_dataset(IMAGE_PIXELS)
        dataset.compress(syntax, generate_instance_uid=False)
        dataset.save_as(directory / f"us-{name}.dcm")
    dataset = create_ultrasound_dataset(IMAGE_PIXELS)
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(directory / "us-deflated.dcm")
    write_lossless_jpeg(directory / "us.dcm", directory / "us-lossless.dcm")
    create_encapsulated_dataset((directory / "us.jpg").read_bytes(), uid.JPEGBaseline8Bit).save_as(
        directory / "us-jpeg.dcm"
    )
    create_encapsulated_dataset(write_video(directory / "video.mpg"), uid.MPEG2MPML, 2).save_as(
        directory / "us-video.dcm"
    )
    write_zip(directory / "us.zip", {"a.png": (directory / "us.png").read_bytes()})


def write_volumes(directory, stem, array):
    packed = encode_nifti(image := Image(array, GRID))
    (directory / f"{stem}.nii.gz").write_bytes(packed)
    (directory / f"{stem}.nii").write_bytes(gzip_ng.decompress(packed))
    for suffix in ("nrrd", "mha"):
        sitk.WriteImage(image.to_sitk(), directory / f"{stem}.{suffix}")
        sitk.WriteImage(image.to_sitk(), directory / f"{stem}-packed.{suffix}", useCompression=True)


def as_bytes(dataset):
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()
