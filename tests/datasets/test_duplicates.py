import hashlib

import cv2
import numpy as np
import pytest
from support.synthetic import save_image

from lobule.core.errors import ModelError
from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.datasets.duplicates import find_matches, read_signatures
from lobule.datasets.fingerprints import fingerprints, seen_before
from lobule.datasets.manifest import read_manifest, select_split
from lobule.datasets.splits import split_folds, split_training_rows
from lobule.io.volumes import encode_nifti
from lobule.processing.resampling import resample_image


def create_texture(seed, shape=(200, 240)):
    noise = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    return (110 + 300 * cv2.GaussianBlur(noise, (0, 0), 2)).clip(10, 255).astype(np.uint8)


def write_manifest(directory, images):
    for case, pixels in images.items():
        save_image(directory / f"{case}.jpg", pixels, quality=60)
    (directory / "manifest.csv").write_text("\n".join(["case,image", *(f"{c},{c}.jpg" for c in images)]))
    return read_manifest(directory)


def find_pairs(rows):
    return [
        (rows[m.first].case, rows[m.second].case, m.identical) for m in find_matches(read_signatures(rows))
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda pixels: cv2.resize(pixels, (128, 128), interpolation=cv2.INTER_AREA),
        lambda pixels: pixels[8:, 3:-9],
        lambda pixels: pixels[:, ::-1],
        lambda pixels: pixels // 2,
        lambda pixels: cv2.putText(np.dstack([pixels] * 3), "+ 1.2 cm +", (40, 90), 0, 0.8, (255, 255, 0), 2),
    ],
    ids=["resized", "cropped", "mirrored", "darker", "annotated"],
)
def test_changed_copy_is_found(tmp_path, change):
    rows = write_manifest(
        tmp_path, {"a": create_texture(0), "b": create_texture(1), "copy": change(create_texture(0))}
    )
    assert find_pairs(rows) == [("a", "copy", False)]
    assert seen_before(rows[1:], fingerprints(rows[:1])) == [rows[2]]


def test_many_identical_images_form_one_group(tmp_path):
    rows = write_manifest(tmp_path, {f"c{index}": create_texture(0) for index in range(20)})
    assert find_pairs(rows) == [("c0", row.case, True) for row in rows[1:]]


def test_shared_screen_and_blank_images_do_not_match(tmp_path):
    screens = np.zeros((4, 600, 800), np.uint8)
    for seed, screen in enumerate(screens):
        for line in range(10):
            cv2.putText(screen, "Gain 55 dB", (60, 120 + 40 * line), 0, 0.8, 220, 2)
        screen[150:300, 320:480] = create_texture(seed, (150, 160))
    blank = {"black": screens[0] * 0, "grey": screens[0] * 0 + 90}
    assert find_pairs(write_manifest(tmp_path, dict(enumerate(screens)) | blank)) == []


def test_volume_is_recognized_on_another_grid(tmp_path):
    grid = Grid((30, 64, 64), np.diag([2.0, -2, 3, 1]))
    one, other = (Image(create_texture(seed, (30 * 64, 64)).reshape(grid.shape), grid) for seed in (0, 1))
    for case, image in {
        "a": one,
        "b": other,
        "c": resample_image(one, grid.to_canonical().with_spacing((2, 1.5, 1.5))),
    }.items():
        (tmp_path / f"{case}.nii.gz").write_bytes(encode_nifti(image))
    (tmp_path / "manifest.csv").write_text("case,t1\na,a.nii.gz\nb,b.nii.gz\nc,c.nii.gz\nd,absent.nii.gz")
    rows = read_manifest(tmp_path)
    assert seen_before(rows, fingerprints(rows[:1])) == [rows[0], rows[2]]


def test_stored_fingerprints_stay_valid(tmp_path):
    rows = write_manifest(tmp_path, {"a": create_texture(0), "b": create_texture(1)})
    stored = "1:HpfHdns+XxWgkRHppTOBcTFV1Scn4I0N+rc9BER52SLSnTxORS9090X6QvqnkOAA6Pw="
    assert seen_before(rows, [stored]) == rows[:1]
    assert seen_before(rows, []) == []
    with pytest.raises(ModelError, match="damaged"):
        seen_before(rows, ["1:abc"])


def test_published_originals_are_recognized_from_shrunk_copies(data):
    converted = read_manifest(data / "ultrasound")
    originals = [
        row for name in ("BUSI", "BrEaST", "BUS-UCLM") for row in read_manifest(data / "layouts" / name)
    ]
    names = ("_025", "_054", "_001", "_003", "_038", "_000", "_006")
    stored = fingerprints([row for row in select_split(converted, "train") if row.case.endswith(names)])
    assert seen_before(originals + select_split(converted, "test")[::8], stored) == originals


def test_splits_keep_copies_together(tmp_path):
    rows = write_manifest(
        tmp_path, {f"c{index}": create_texture(index % 5)[index // 5 :] for index in range(10)}
    )
    for _, validation in [*split_folds(rows, 5, 0), split_training_rows(rows, 0.2, None, 1)]:
        first, second = (int(row.case[1:]) for row in validation)
        assert second == first + 5


def test_validation_sample_depends_only_on_names_and_seed(tmp_path):
    rows = write_manifest(tmp_path, {f"c{index}": create_texture(index) for index in range(5)})
    order = sorted(rows, key=lambda row: hashlib.sha256(f"3{row.case}".encode()).digest())
    assert split_training_rows(rows, 0.2, None, 3)[1] == [order[2]]
