import cv2
import numpy as np
import pytest

import lobule
from lobule.core.grid import Grid
from lobule.core.image import LabelMap
from lobule.datasets.manifest import read_manifest
from lobule.datasets.samples import read_channels, read_label
from lobule.tasks.breast_density import Breasts, _find_implants, find_fgt


@pytest.mark.parametrize(
    ("volume_ml", "logit", "is_implant"), [(60, 5, False), (150, 5, True), (280, 2.2, True), (600, 1, False)]
)
def test_find_implants_requires_size_and_confidence(volume_ml, logit, is_implant):
    grid = Grid((12, 12, 12), np.diag([10.0, 10, 10, 1]))
    logits = np.full(grid.shape, -5.0)
    logits.flat[:volume_ml] = logit
    assert _find_implants(logits, grid).sum() == (volume_ml if is_implant else 0)


@pytest.mark.parametrize("case", ["ISPY2-435313_z040", "ISPY2-745633_z050", "ISPY2-638126_z051"])
def test_find_fgt_includes_tumor_in_real_slice(data, case):
    (row,) = (row for row in read_manifest(data / "mri/slices") if row.case == case)
    image = read_channels(row, ["pre"])["pre"]
    pixels = image.array[0].astype(np.float32)
    is_tissue = cv2.GaussianBlur(pixels, (0, 0), 2) > 0.1 * np.percentile(pixels, 99)
    body_mask = cv2.morphologyEx(is_tissue.view(np.uint8), cv2.MORPH_CLOSE, np.ones((15, 15)))
    body = LabelMap(body_mask[None], image.grid)
    fgt = find_fgt(lobule.load_model("mri-breast"), image, Breasts(body, body, {"right": []}, 0), True)
    assert fgt.array[read_label(row, "mask", image.grid).array > 0].mean() > 0.75
