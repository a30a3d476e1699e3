import numpy as np
import pytest

from lobule.core.box import Box
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.measure.clustering import cluster_fgt
from lobule.models.card import Slicing
from lobule.processing.preprocess.slices import (
    as_volume,
    compute_equalization_steps,
    compute_slice_logits,
    merge_window_logits,
    prepare_slice_stacks,
)
from lobule.processing.resampling import resample_image

GRID = Grid((6, 90, 120), np.diag([2.0, 2, 5, 1]))


def create_spot():
    pixels = np.zeros(GRID.shape, np.float32)
    pixels[2:4, 30:44, 80:96] = 100
    return Image(pixels, GRID)


@pytest.mark.parametrize("window", ["whole", "side", "breast"])
def test_logits_return_to_source_grid_in_any_storage_order(window):
    stored = Grid((6, 120, 90), GRID.affine @ [[0, -1, 0, 119], [1, 0, 0, 0], [0, 0, -1, 5], [0, 0, 0, 1]])
    image, breast = resample_image(create_spot(), stored), LabelMap(create_spot().array > 0, GRID)
    stacks = prepare_slice_stacks(Slicing(window=window, size=96), {"early": image}, breast)
    assert len(stacks) == (2 if window == "side" else 1)
    logits = [
        compute_slice_logits(stack, lambda x: np.where(x > 0.5 * x.max(), 5, -5), is_classifier=False)
        for stack in stacks
    ]
    assert ((merge_window_logits(logits, stored).array > 0) != (image.array > 0)).sum() <= 10


@pytest.mark.parametrize(("sternum_row", "expected_mm"), [(25, 120), (70, 194)])
def test_side_window_is_square_unless_breasts_are_longer(sternum_row, expected_mm):
    grid = Grid((6, 140, 120), GRID.affine)
    pixels = np.zeros(grid.shape, np.float32)
    pixels[:, 10:, 15:50] = pixels[:, 10:, 70:105] = pixels[:, sternum_row:] = 100
    for stack in prepare_slice_stacks(
        Slicing(window="side", size=64, sternum_depth=65), {"pre": Image(pixels, grid)}, None
    ):
        assert np.multiply(stack.grid.spacing[1:], 64) == pytest.approx([expected_mm, 120])


def test_breast_margin_masks_inputs_and_logits():
    noise = Image(np.random.default_rng(0).random(GRID.shape), GRID)
    (stack,) = prepare_slice_stacks(
        Slicing(breast_margin=6), {"early": noise}, LabelMap(create_spot().array > 0, GRID)
    )
    expected = np.zeros(GRID.shape, bool)
    expected[1:5, 27:47, 77:99] = True
    assert ((stack.inputs[0] != 0) == expected).all()
    assert (
        (compute_slice_logits(stack, lambda x: x * 0 + 1, is_classifier=False).array > 0) == expected
    ).all()


def test_classifier_channels_keep_pixel_size_and_align():
    coarse = resample_image(
        create_spot(), Grid((8, 45, 60), [[4, 0, 0, 1], [0, 4, 0, 1], [0, 0, -5, 25], [0, 0, 0, 1]])
    )
    (stack,) = prepare_slice_stacks(
        Slicing(), {"dwi": coarse, "early": create_spot()}, None, is_classifier=True
    )
    assert [channel.shape for channel in stack.inputs] == [(6, 45, 60), (6, 90, 120)]
    assert [np.flatnonzero(channel.max(axis=(1, 2)) > 1).tolist() for channel in stack.inputs] == [[2, 3]] * 2


def test_equalization_uses_histogram_of_box():
    gray = np.random.default_rng(0).integers(40, 90, (80, 80)).astype(np.uint8)
    view = Slicing(window="box", intensity="equalised")
    _, smooth, equalized = compute_equalization_steps(gray[10:50, 20:60], view)
    assert equalized == pytest.approx(255 * (smooth.ravel() <= smooth[..., None]).mean(axis=-1), abs=0.51)
    (stack,) = prepare_slice_stacks(view, {"image": as_volume(gray)}, None, Box(20, 10, 60, 50))
    assert stack.inputs[0][0] * 255 == pytest.approx(equalized, abs=0.01)


@pytest.mark.parametrize("suppressed", [True, False])
def test_cluster_fgt_tolerates_bias_field(suppressed):
    fgt = np.kron(np.random.default_rng(0).random((6, 15, 20)) < 0.3, np.ones((1, 6, 6))) > 0
    shading = np.exp(np.linspace(-0.4, 0.4, 120))
    image = Image((np.where(fgt == suppressed, 200, 100) * shading).astype(np.float32), GRID)
    assert (cluster_fgt(image, np.ones(GRID.shape, bool), suppressed) == fgt).mean() > 0.98


def test_tiles_cover_the_window_at_one_pixel_size():
    stacks = prepare_slice_stacks(Slicing(tile=80, size=32), {"early": create_spot()}, None)
    assert len(stacks) == 3 * 4
    assert all(stack.grid.spacing == pytest.approx((5, 2.5, 2.5)) for stack in stacks)
    logits = [compute_slice_logits(stack, np.ones_like, is_classifier=False) for stack in stacks]
    assert (merge_window_logits(logits, GRID).array > 0).all()


def test_image_within_one_tile_is_padded_and_ignores_the_breast_mask():
    crop = as_volume(np.ones((40, 30), np.float32), (2, 2))
    empty_breast = LabelMap(np.zeros(crop.grid.shape, bool), crop.grid)
    (stack,) = prepare_slice_stacks(Slicing(tile=80, size=32, breast_margin=5), {"early": crop}, empty_breast)
    assert stack.grid.spacing[1:] == pytest.approx((2.5, 2.5)) and stack.allowed.all()


def test_unset_tile_is_not_serialized():
    assert "tile" not in Slicing().model_dump()
    assert Slicing(tile=80).model_dump()["tile"] == 80
