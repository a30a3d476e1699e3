from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from lobule.training.cache import ArrayCache, Sample, write_cache

ROWS = [SimpleNamespace(patient=f"p{index}", site="a", size=index + 1) for index in range(3)]


def prepare_samples(row):
    for offset in range(row.size - 1):
        image = np.arange(6 * row.size, dtype=np.float16).reshape(row.size, 2, 3) + offset
        yield Sample({"flag": np.ones(1, np.uint8), "image": image[:, ::-1]}, {"offset": offset})


def test_samples_round_trip_with_their_rows(tmp_path):
    write_cache(tmp_path, ROWS[:2], ROWS[2:], prepare_samples)
    cache = ArrayCache(tmp_path)
    assert [sample.patient for sample in cache.select_samples(validation=False)] == ["p1"]
    last = cache.select_samples(validation=True)[-1]
    expected = list(prepare_samples(ROWS[2]))[-1].arrays["image"]
    assert (last.row_index, last.sample_index, last.metadata) == (2, 1, {"offset": 1})
    np.testing.assert_array_equal(last.arrays["image"][...], expected, strict=True)
    np.testing.assert_array_equal(last.arrays["image"][1, :, 1:], expected[1, :, 1:])


def test_fingerprint_depends_on_arrays_and_split(tmp_path):
    def compute_fingerprint(name, training_count, value):
        samples = [Sample({"image": np.full(2, value)})]
        write_cache(tmp_path / name, ROWS[:training_count], ROWS[training_count:], lambda row: samples)
        return ArrayCache(tmp_path / name).compute_fingerprint()

    first, same, *others = map(compute_fingerprint, "abcd", (2, 2, 1, 2), (0, 0, 0, 1))
    assert first == same
    assert first not in others


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="cannot list memory maps")
def test_close_unmaps_the_file_while_results_are_alive(tmp_path):
    def is_mapped():
        return any(str(tmp_path) in region.path for region in psutil.Process().memory_maps())

    write_cache(tmp_path, ROWS, [], prepare_samples)
    cache = ArrayCache(tmp_path)
    image = cache.samples[0].arrays["image"][0]
    assert is_mapped()
    cache.close()
    assert not is_mapped()
    assert image.sum() == 15
