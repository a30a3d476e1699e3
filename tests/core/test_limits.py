"""Past a limit the refusal comes from the header, before anything of that size is allocated."""

import io
import json
import os
import re
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from support.synthetic import create_ultrasound_dataset, save_image
from support.synthetic_files import (
    IMAGE_PIXELS,
    TABLE,
    as_bytes,
    create_encapsulated_dataset,
    create_segmentation,
    create_workbook,
    write_video,
    write_zip,
)
from support.synthetic_mri import GRID, PHASES, create_datasets, create_dce_datasets, write_datasets
from zlib_ng import gzip_ng, zlib_ng

import lobule
from lobule.core import limits
from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.limits import Limit, find_volume_problem, require_frames
from lobule.datasets.manifest import read_manifest

# Reads each file of a directory with 300 MB to spare, and prints why it was refused.
CAPPED = """
import json, resource, sys
from pathlib import Path
import cv2, nibabel, numpy, openpyxl, psutil, pydicom, SimpleITK, lobule
from lobule.core.errors import LobuleError
from lobule.core.grid import Grid
from lobule.datasets.manifest import read_manifest
from lobule.io.masks.reader import read_mask

def read(path):
    if path.stem.startswith("mask"):
        grid = Grid.from_plane((9, 9)) if path.suffix == ".png" else Grid((9, 9, 9), numpy.eye(4))
        return read_mask(path, grid)
    if path.stem.startswith("table"):
        return read_manifest(path)
    study = lobule.read(path, fill_gaps=True)
    return study.get_anatomical_volume()[1].load() if study.modality == "mri" else study.frame(0)

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300_000_000,) * 2)
causes = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        read(path)
        causes[path.name] = "read"
    except LobuleError as error:
        causes[path.name] = error.cause
print(json.dumps(causes))
"""
REFUSALS = {
    **dict.fromkeys(["a.png", "huge.png", "a.jpg", "a.bmp", "a.tif", "mask.png"], limits.PIXELS.unit),
    **dict.fromkeys(["wide.dcm", "video.dcm", "mask-wide.dcm", "flat.nii"], limits.PIXELS.unit),
    **dict.fromkeys(["jpeg.dcm", "2000.dcm", "ls.dcm"], "but it holds (50000, 50000)"),
    **dict.fromkeys(["endless.dcm", "endless.nii"], limits.FRAMES.unit),
    **dict.fromkeys(["cine.dcm", "phases.nii.gz", "mask-long.dcm"], limits.VALUES.unit),
    **dict.fromkeys(
        ["a.nii.gz", "a.nrrd", "a.mha", "mask.nii.gz", "mask.nrrd", "series"], limits.VOXELS.unit
    ),
    **dict.fromkeys(["coarse.nii", "far-slice", "mask-far.dcm"], limits.EXTENT.unit),
    **dict.fromkeys(["metres.nii", "microns.nii"], "expected a pixel size from"),
    **dict.fromkeys(["doubles.nii.gz", "member.zip", "sparse.png"], limits.FILE_BYTES.unit),
    **dict.fromkeys(["table.xlsx", "table.csv"], limits.TEXT_BYTES.unit),
    "total.zip": limits.ZIP_BYTES.unit,
    "deflated.dcm": limits.DEFLATED_BYTES.unit,
    "table-rows.csv": limits.ROWS.unit,
    "table-cells.csv": limits.CELLS.unit,
    # What these claim, or unpack to, is never needed.
    **dict.fromkeys(["padded.nii.gz", "table-corner.xlsx"], "read"),
}


def encode_picture(kind):
    Image.fromarray(IMAGE_PIXELS).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def overwrite_bytes(content, after, skip, new):
    offset = content.index(after) + skip
    return content[:offset] + new + content[offset + len(new) :]


def create_png(side):
    content = overwrite_bytes(encode_picture("PNG"), b"IHDR", 4, struct.pack(">II", side, side))
    return overwrite_bytes(content, b"IHDR", 17, zlib.crc32(content[12:29]).to_bytes(4))


def create_nifti(shape, mm=0.5, dtype="i2"):
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_sform(np.diag([mm, mm, mm, 1]), "scanner")
    header.set_data_offset(352)
    return header.binaryblock + bytes(2000)


def encode_with_tags(dataset, **tags):
    dataset.update(tags)
    return as_bytes(dataset)


def write_claiming_zip(path, size, count=1):
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(count):
            archive.writestr(f"{index}.png", b"")
            archive.filelist[-1].file_size = size


def create_raster_files():
    tiff = overwrite_bytes(encode_picture("TIFF"), b"\x00\x01\x04\x00", 8, struct.pack("<I", 2_500_000))
    jpeg = overwrite_bytes(encode_picture("JPEG"), b"\xff\xc0", 5, struct.pack(">HH", 12_000, 12_000))
    bitmap = overwrite_bytes(encode_picture("BMP"), b"BM", 18, struct.pack("<II", 12_000, 12_000))
    return {
        "a.png": create_png(9000),
        "huge.png": create_png(10**6),
        "mask.png": create_png(9000),
        "a.jpg": jpeg,
        "a.bmp": bitmap,
        "a.tif": tiff,
    }


def create_dicom_files(scratch):
    def create_compressed(syntax, marker, skip, form):
        (dataset := create_ultrasound_dataset(IMAGE_PIXELS)).compress(syntax)
        return overwrite_bytes(as_bytes(dataset), marker, skip, struct.pack(form, 50_000, 50_000))

    jpeg = overwrite_bytes(encode_picture("JPEG"), b"\xff\xc0", 5, struct.pack(">HH", 50_000, 50_000))
    # An MPEG sequence header has 12 bits for each side; its extension has two more.
    mpeg = write_video(scratch / "a.mpg")
    mpeg = overwrite_bytes(mpeg, b"\x00\x00\x01\xb3", 4, b"\x40\x04\x00")
    mpeg = overwrite_bytes(mpeg, b"\x00\x00\x01\xb5", 5, b"\x8b\x40")
    far = create_segmentation()
    far.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence[0].ImagePositionPatient[2] = 600_000
    (
        deflated := create_ultrasound_dataset(IMAGE_PIXELS)
    ).file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    meta, packer = as_bytes(deflated), zlib_ng.compressobj(wbits=-15)
    zeros = packer.compress(bytes(10**7)) + packer.flush(zlib_ng.Z_FULL_FLUSH)
    return {
        "wide.dcm": encode_with_tags(create_ultrasound_dataset(IMAGE_PIXELS), Rows=60_000, Columns=60_000),
        "endless.dcm": encode_with_tags(
            create_ultrasound_dataset(IMAGE_PIXELS), NumberOfFrames=2_000_000_000
        ),
        "cine.dcm": encode_with_tags(
            create_ultrasound_dataset(IMAGE_PIXELS), Rows=2160, Columns=3840, NumberOfFrames=9000
        ),
        "jpeg.dcm": as_bytes(create_encapsulated_dataset(jpeg, uid.JPEGBaseline8Bit)),
        "2000.dcm": create_compressed(uid.JPEG2000Lossless, b"\xff\x4f\xff\x51", 8, ">II"),
        "ls.dcm": create_compressed(uid.JPEGLSLossless, b"\xff\xf7\x00\x0b", 5, ">HH"),
        "video.dcm": as_bytes(create_encapsulated_dataset(mpeg, uid.MPEG2MPML, 2)),
        "deflated.dcm": meta[: 144 + int.from_bytes(meta[140:144], "little")] + zeros * 1000,
        "mask-wide.dcm": encode_with_tags(create_segmentation(), Rows=60_000, Columns=60_000),
        "mask-long.dcm": encode_with_tags(create_segmentation(), NumberOfFrames=2_000_000_000),
        "mask-far.dcm": as_bytes(far),
    }


def create_volume_files():
    nrrd = b"NRRD0004\ntype: short\ndimension: 3\nsizes: 999 999 999\nendian: little\nencoding: raw\n\n"
    return {
        **dict.fromkeys(["a.nii.gz", "mask.nii.gz"], gzip_ng.compress(create_nifti((1000, 1000, 1000)))),
        **dict.fromkeys(["a.nrrd", "mask.nrrd"], nrrd),
        "a.mha": b"NDims = 3\nDimSize = 999 999 999\nElementType = MET_SHORT\nElementDataFile = LOCAL\n",
        "flat.nii": create_nifti((30_000, 30_000), 0.1),
        "endless.nii": create_nifti((2, 2, 2, 30_000, 30_000)),
        "phases.nii.gz": gzip_ng.compress(create_nifti((512, 512, 200, 500))),
        "doubles.nii.gz": gzip_ng.compress(create_nifti((512, 512, 200, 30), dtype="f8")),
        "coarse.nii": create_nifti((9, 9, 200), 90),
        "metres.nii": create_nifti((9, 9, 9), 0.0007),
        "microns.nii": create_nifti((9, 9, 9), 700),
        "padded.nii.gz": gzip_ng.compress(create_nifti((9, 9, 9))) + gzip_ng.compress(bytes(10**7)) * 1000,
    }


@pytest.fixture(scope="module")
def causes(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces RLIMIT_AS")
    directory = tmp_path_factory.mktemp("oversized")
    tables = {"table-rows.csv": b"case" + b"\n" * 2_000_000, "table-cells.csv": b"case" + b"," * 10_000_001}
    for name, content in (
        create_raster_files()
        | create_dicom_files(tmp_path_factory.mktemp("video"))
        | create_volume_files()
        | tables
    ).items():
        (directory / name).write_bytes(content)
    for name, size in (("sparse.png", 9 * 10**9), ("table.csv", 10**9)):
        (directory / name).touch()
        os.truncate(directory / name, size)
    write_datasets(
        directory / "series", create_datasets(PHASES[0], 1, Rows=8000, Columns=8000, PixelSpacing=[0.1, 0.1])
    )
    (stray := create_datasets(PHASES[0], 1))[0].ImagePositionPatient[2] = -600_000
    write_datasets(directory / "far-slice", stray)
    write_claiming_zip(directory / "member.zip", 9 * 10**9)
    write_claiming_zip(directory / "total.zip", 7 * 10**9, 600)
    write_claiming_zip(directory / "table.xlsx", 10**9)
    (book := create_workbook(TABLE)).active["XFD50000"].number_format = "0"
    book.save(directory / "table-corner.xlsx")
    process = subprocess.run([sys.executable, "-c", CAPPED, directory], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_read_refuses_oversized_files_under_memory_cap(causes):
    assert causes.keys() == REFUSALS.keys()
    assert {name: cause for name, cause in causes.items() if REFUSALS[name] not in cause} == {}


def test_limits_exceed_realistic_inputs():
    assert find_volume_problem((400, 1024, 1024), (0.5, 0.35, 0.35)) is None
    require_frames(5 * 7 * 200, 512, 512)
    require_frames(5 * 300, 1080, 1920)
    require_frames(300, 2160, 3840)
    require_frames(1, 2 * 2160, 2 * 3840)
    study_bytes = 2 * 512 * 512 * 200 * 7
    assert limits.FILE_BYTES.maximum > 5 * study_bytes
    assert limits.ZIP_BYTES.maximum > 3 * 1500 * study_bytes
    assert limits.FILES.maximum > 3 * 1500 * 200 * 7


def test_read_refuses_too_many_files_or_pages(tmp_path, monkeypatch):
    for name in ("sources.FILES", "raster.FRAMES"):
        monkeypatch.setattr(f"lobule.io.{name}", Limit(2, name))
    pages = save_image(
        tmp_path / "a.tif", IMAGE_PIXELS, save_all=True, append_images=[Image.fromarray(IMAGE_PIXELS)] * 2
    )
    packed = write_zip(tmp_path / "a.zip", dict.fromkeys("abc", b""))
    for path in (pages, packed, write_datasets(tmp_path / "study", *create_dce_datasets())):
        with pytest.raises(InputError, match="past the limit of 2"):
            lobule.read(path)


def test_with_spacing_refuses_oversized_grid():
    with pytest.raises(InputError, match=r"resampled to 0\.01×0\.01×0\.01 mm it is past the limit"):
        GRID.with_spacing((0.01,) * 3)
    with pytest.raises(InputError, match="another unit"):
        Grid.from_plane((9, 9), (0.00008, 0.00008))


def test_read_manifest_accepts_long_table(tmp_path):
    (tmp_path / "m.csv").write_text("case,image\n" + "".join(f"c{n},{n}.png\n" for n in range(10_000)))
    assert len(read_manifest(tmp_path / "m.csv")) == 10_000


def test_limits_page_states_each_limit():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text("utf-8")
    stated = {
        (int(maximum.replace(",", "")), unit)
        for maximum, unit in re.findall(r"\n\| ([\d,]+) \| (.+?) \|", page)
    }
    assert stated == {
        (limit.maximum, limit.unit) for limit in vars(limits).values() if isinstance(limit, Limit)
    }
    assert f"{limits.MIN_PIXEL_MM} to {limits.MAX_PIXEL_MM} mm" in page
