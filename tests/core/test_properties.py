"""Property tests of geometry and metrics."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support.synthetic_mri import create_datasets, write_datasets

import lobule
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.io.volumes import encode_nifti, write_nrrd
from lobule.measure.solids import measure_solid
from lobule.metrics.classification import compute_roc_curve
from lobule.metrics.detection import match_lesions
from lobule.metrics.overlap import compute_overlap
from lobule.metrics.surface import compute_boundary_distances
from lobule.processing.preprocess.volume import compute_network_grid
from lobule.processing.resampling import resample_image


def create_triples(values):
    return st.tuples(values, values, values)


seeds = st.integers(0, 2**16).map(np.random.default_rng)
orders = st.tuples(st.permutations(range(3)), create_triples(st.booleans()))
spacings = create_triples(st.sampled_from([0.5, 0.703125, 1, 2]) | st.floats(0.3, 5))


def reorder_storage(image, order):
    """Return `image` with its array axes permuted and flipped, and each voxel at the same position."""
    axes, flips = order
    array, affine = image.array.transpose(axes), image.grid.affine.copy()
    affine[:, :3] = image.grid.affine[:, [2 - axis for axis in axes[::-1]]]
    for axis in np.flatnonzero(flips).tolist():
        array = np.flip(array, axis)
        affine[:, 3] += affine[:, 2 - axis] * (array.shape[axis] - 1)
        affine[:, 2 - axis] *= -1
    return type(image)(np.ascontiguousarray(array), Grid(array.shape, affine))


@st.composite
def draw_volume(draw, kind=Image):
    """Draw a volume tilted by up to 20° about item axis, in any of the 48 storage orders."""
    affine = np.eye(4)
    tilt = Rotation.from_euler("xyz", draw(create_triples(st.just(0) | st.floats(-20, 20))), degrees=True)
    affine[:3, :3], affine[:3, 3] = (
        tilt.as_matrix() * draw(spacings),
        draw(create_triples(st.floats(-300, 300))),
    )
    array = draw(seeds).integers(
        0, 2 if kind is LabelMap else 999, draw(create_triples(st.integers(2, 9))), np.uint16
    )
    array[0, 0, 0] = 1
    return reorder_storage(kind(array, Grid(array.shape, affine)), draw(orders))


@st.composite
def draw_mask_pair(draw):
    rng, shape = draw(seeds), draw(st.lists(st.integers(1, 12), min_size=2, max_size=3))
    return [rng.random(shape) < draw(st.sampled_from([0, 0.05, 0.5, 1])) for _ in range(2)]


@given(draw_volume(), create_triples(st.floats(-50, 50)))
def test_to_index_inverts_to_patient(image, index):
    assert image.grid.to_index(image.grid.to_patient(np.array(index))) == pytest.approx(index, abs=1e-6)


@given(draw_volume(), orders)
def test_resampling_ignores_storage_order(image, order):
    other = reorder_storage(image, order)
    assert other.grid.to_canonical().matches(image.grid.to_canonical(), 1e-6)
    assert np.array_equal(resample_image(other, image.grid).array, image.array)
    for view in ("volume", "slices"):
        grid = compute_network_grid(image.grid, view, (2, 1, 1))
        assert compute_network_grid(other.grid, view, (2, 1, 1)).matches(grid, 1e-6)
        assert np.allclose(resample_image(other, grid).array, resample_image(image, grid).array, atol=0.05)


@given(draw_volume(LabelMap), orders, spacings)
def test_label_resampling_ignores_storage_order(mask, order, spacing):
    grid = mask.grid.to_canonical().with_spacing(spacing)
    assert np.array_equal(
        resample_image(reorder_storage(mask, order), grid).array, resample_image(mask, grid).array
    )


@given(draw_volume(LabelMap), st.integers(2, 3))
def test_mask_round_trips_through_finer_grid(mask, factor):
    finer = resample_image(mask, mask.grid.with_spacing(tuple(np.divide(mask.grid.spacing, factor))))
    assert finer.array.sum() * finer.grid.voxel_ml == pytest.approx(mask.array.sum() * mask.grid.voxel_ml)
    assert np.array_equal(resample_image(finer, mask.grid).array, mask.array)


@settings(max_examples=25)
@given(draw_volume(), orders, st.sampled_from(["nii.gz", "nrrd", "mha", "dicom"]))
def test_volume_round_trips_through_file(image, order, kind):
    stored = reorder_storage(image, order)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"t1.{kind}")
        if kind == "dicom":
            write_datasets(path, create_datasets(stored.array, 1, grid=stored.grid))
        elif kind == "nii.gz":
            path.write_bytes(encode_nifti(stored))
        else:
            write_nrrd(stored, path)
        actual = lobule.read(path, roles={1: "t1"}).series[0].volumes[0].load()
        assert actual.grid.to_canonical().matches(image.grid.to_canonical(), 0.01)
        assert np.array_equal(resample_image(actual, image.grid).array, image.array)


@settings(max_examples=25)
@given(draw_volume(LabelMap), orders)
def test_measure_solid_ignores_storage_order(mask, order):
    first, second = (
        measure_solid(item.array > 0, item.grid) for item in (mask, reorder_storage(mask, order))
    )
    # Each is rounded, and may fall on either side of a tie.
    assert np.hstack(first) == pytest.approx(np.hstack(second), abs=0.101)
    assert first.short_axis <= first.long_axis + 0.101


@given(draw_mask_pair())
def test_overlap_satisfies_identities(masks):
    a, b = masks
    forward, backward = compute_overlap(a, b), compute_overlap(b, a)
    assert (forward.dice, forward.iou, forward.accuracy) == (backward.dice, backward.iou, backward.accuracy)
    assert forward.dice == pytest.approx(2 * forward.iou / (1 + forward.iou))
    assert (forward.dice == 1) == np.array_equal(a, b)
    assert forward.specificity == compute_overlap(~a, ~b).sensitivity
    assert not a.any() or forward.ppv == backward.sensitivity


@given(draw_mask_pair(), spacings, seeds)
def test_boundary_distances_satisfy_identities(masks, spacing, rng):
    a, b = masks
    spacing, axes = np.array(spacing[: a.ndim]), rng.permutation(a.ndim)
    actual = compute_boundary_distances(a, b, tuple(spacing))
    assert compute_boundary_distances(a, a, tuple(spacing)) == (0, 0, 0)
    assert max(actual.hd95, actual.mean_distance) <= actual.hausdorff + 1e-6
    assert compute_boundary_distances(b, a, tuple(spacing)) == pytest.approx(actual)
    assert compute_boundary_distances(a, b, tuple(2 * spacing)) == pytest.approx(
        2 * np.array(actual), rel=1e-5
    )
    reordered = compute_boundary_distances(
        *(mask.transpose(axes)[::-1].copy() for mask in masks), tuple(spacing[axes])
    )
    assert reordered.hausdorff == pytest.approx(actual.hausdorff, rel=1e-5)


@given(draw_mask_pair())
def test_match_lesions_satisfies_identities(masks):
    a, b = masks
    lesions, actual, _ = match_lesions(a, b)
    assert actual <= lesions
    assert match_lesions(b, b)[:2] == (lesions, lesions)
    assert match_lesions(np.zeros_like(b), b) == (lesions, 0, 0)


@given(st.lists(st.integers(0, 5), min_size=2), seeds)
def test_roc_area_equals_concordant_pair_fraction(scores, rng):
    scores = np.array(scores)
    labels = rng.permutation(len(scores)) < rng.integers(1, len(scores))
    in_order = (np.sign(scores[labels][:, None] - scores[~labels]) + 1).mean() / 2
    assert np.trapezoid(*compute_roc_curve(scores, labels)[::-1]) == pytest.approx(in_order)
