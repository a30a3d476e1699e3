"""A truncated or altered file is read, or ends in our own error: never in a crash or a traceback."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.synthetic import save_image
from support.synthetic_files import (
    IMAGE_PIXELS,
    MASK,
    TABLE,
    as_bytes,
    create_segmentation,
    create_workbook,
    write_ultrasound,
    write_volumes,
)
from support.synthetic_mri import GRID, PHASES, create_datasets

import lobule
from lobule.core.errors import InputError, LobuleError
from lobule.core.grid import Grid
from lobule.datasets.manifest import read_manifest
from lobule.io.masks.reader import read_mask
from lobule.training.recipe import load_recipe

STORED = Path(__file__).parents[1] / "stored/0.1"
VOLUMES = (".nii", ".nii.gz", ".nrrd", "-packed.nrrd", ".mha", "-packed.mha")


def read_frames(path):
    study = lobule.read(path)
    return [study.frame(index) for index in range(study.frame_count)]


def read_volumes(path):
    study = lobule.read(path)
    return [study.get_anatomical_volume()[1].load().array] if study.modality == "mri" else read_frames(path)


def run_model(path):
    return lobule.analyze(STORED / "ultrasound/c3.png", model=path.parent).mask.array


READERS = {
    **dict.fromkeys(["us.png", "us.jpg", "us.bmp", "us.tif", "us-lzw.tif", "us.zip", "us.dcm"], read_frames),
    **{
        f"us-{name}.dcm": read_frames
        for name in ("rle", "ls", "2000", "deflated", "jpeg", "lossless", "video")
    },
    **{f"t1{ending}": read_volumes for ending in VOLUMES},
    **{f"mask{ending}": lambda path: read_mask(path, GRID) for ending in (*VOLUMES, ".dcm")},
    "mask.png": lambda path: read_mask(path, Grid.from_plane(IMAGE_PIXELS.shape)),
    "series/1.dcm": lambda path: read_volumes(path.parent),
    "mri/study.json": lambda path: read_volumes(path.parent),
    "table.csv": lambda path: [row.case for row in read_manifest(path)],
    "table.xlsx": lambda path: [row.case for row in read_manifest(path)],
    "recipe.toml": load_recipe,
    "model/card.json": run_model,
    "model/model.onnx": run_model,
}
# These may lose their end and be none the less valid.
OPEN_ENDED = ("table.csv", "recipe.toml")


def write_samples(directory):
    write_ultrasound(directory)
    write_volumes(directory, "t1", PHASES[0])
    write_volumes(directory, "mask", MASK)
    (directory / "mask.dcm").write_bytes(as_bytes(create_segmentation()))
    save_image(directory / "mask.png", IMAGE_PIXELS > 100)
    (directory / "series").mkdir()
    for index, image in enumerate(create_datasets(PHASES[0], 1)[:5]):
        (directory / f"series/{index}.dcm").write_bytes(as_bytes(image))
    (directory / "table.csv").write_text("\n".join(",".join(map(str, row)) for row in TABLE))
    create_workbook(TABLE).save(directory / "table.xlsx")
    shutil.copy(STORED / "ultrasound/recipe.toml", directory)
    shutil.copytree(STORED / "mri", directory / "mri")
    shutil.copytree(STORED / "models/ultrasound-lesion", directory / "model")
    return directory


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


def read_as(path, content, read):
    """None if it is refused."""
    whole = path.read_bytes()
    path.write_bytes(content)
    try:
        with suppress(LobuleError):
            return read(path)
        return None
    finally:
        path.write_bytes(whole)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
def test_truncated_file_is_rejected_or_unchanged(samples, name):
    path, read = samples / name, READERS[name]
    content, expected = path.read_bytes(), read(path)
    for length in {0, *np.geomspace(1, len(content) - 1, 6).astype(int), len(content) * 3 // 4}:
        actual = read_as(path, content[:length], read)
        assert actual is None or name in OPEN_ENDED or np.array_equal(actual, expected), length


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
@settings(max_examples=12)
@given(
    changes=st.lists(
        st.tuples(st.integers(0, 1500) | st.integers(0), st.binary(min_size=1, max_size=4)), min_size=1
    )
)
def test_altered_file_is_read_or_refused(samples, name, changes):
    path = samples / name
    content = bytearray(whole := path.read_bytes())
    for offset, value in changes:
        content[(start := offset % len(content)) : start + len(value)] = value
    actual = read_as(path, content, READERS[name])
    if name == "model/model.onnx":
        assert (actual is None) == (content != whole)


@pytest.mark.parametrize("name", ["t1.nii.gz", "t1-packed.nrrd", "t1-packed.mha"])
def test_altered_compressed_voxels_are_never_used(samples, name):
    whole = (samples / name).read_bytes()
    for offset in range(len(whole) - 400, len(whole) - 20, 40):
        actual = read_as(
            samples / name, whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :], read_volumes
        )
        assert actual is None or np.array_equal(actual, PHASES[:1])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("t1-packed.mha", b"NDims = 3", b"NDims = 93", "damaged"),
        ("t1-packed.mha", b"48 40 16", b"48 40 46", "176,640 bytes of voxels, but it holds 61,440"),
        ("us-lossless.dcm", b"\xff\xc4", b"\x31\xc4", "JPEG data are damaged"),
        ("us-lossless.dcm", b"\xff\xc4", b"\xff\x00", "JPEG data are damaged"),
        ("us-lossless.dcm", b"\xff\xc3\x00\x0b\x08", b"\xff\xc3\x00\x0b\x11", "JPEG data are damaged"),
        ("us-lossless.dcm", b"\x00\x01US\x02\x00\x08", b"\x00\x01US\x02\x00\x20", "cannot hold 8 bits in 32"),
    ],
)
def test_headers_that_crash_libraries_are_rejected(samples, tmp_path, name, old, new, message):
    (tmp_path / name).write_bytes((samples / name).read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        READERS[name](tmp_path / name)
