import numpy as np
import pytest

from lobule.inference.sliding_window import Tiles


@pytest.mark.parametrize(("shape", "patch"), [((9, 21, 14), (4, 8, 6)), ((3, 5, 30), (1, 8, 12))])
@pytest.mark.parametrize("step", [1, 5])
def test_blend_is_weighted_mean_of_given_tiles(shape, patch, step):
    tiles, rng = Tiles(shape, patch), np.random.default_rng(0)
    tile_logits = [(tile, rng.random((2, *patch), np.float32)) for tile in tiles.all[::step]]
    sums, weights = np.zeros((2, *tiles.shape)), np.zeros(tiles.shape)
    for tile, logits in tile_logits:
        sums[:, *tile] += logits * tiles.weight
        weights[tile] += tiles.weight
    expected = np.divide(sums, weights, out=np.full_like(sums, -9), where=weights > 0)

    assert (expected == -9).any() == (step > 1)
    np.testing.assert_allclose(tiles.blend(iter(tile_logits), np.float32(-9)), expected, rtol=1e-5)
