import numpy as np
import pytest
import torch
from support.synthetic import compute_dice

from lobule.datasets.manifest import read_manifest
from lobule.models.card import Preprocessing
from lobule.processing.preprocess.resize import create_network_input
from lobule.training.cache import ArrayCache, write_cache
from lobule.training.data_loader import StepDataset, create_data_loader
from lobule.training.distributed import DistributedContext
from lobule.training.recipe import load_recipe
from lobule.training.strategies.ultrasound.augment import add_point_prompts, create_batch, stack_examples
from lobule.training.strategies.ultrasound.batches import Example, ExampleSampler
from lobule.training.strategies.ultrasound.prepare import ScanAreas, prepare_scan_area
from lobule.training.strategies.ultrasound.recipe import UltrasoundAugmentation
from lobule.training.strategies.ultrasound.strategy import UltrasoundStrategy

CPU = torch.device("cpu")
RECIPE = load_recipe("ultrasound-lesion")
WHOLE = Preprocessing(view="scan_area", size=RECIPE.data.size)
BOX = Preprocessing(view="box", size=RECIPE.data.box_size, context=RECIPE.data.box_context)


@pytest.fixture(scope="module")
def array_cache(manifest, tmp_path_factory):
    rows, directory = read_manifest(manifest), tmp_path_factory.mktemp("cache")
    write_cache(directory, rows[:12], rows[12:], lambda row: [prepare_scan_area(row, WHOLE.size)])
    return ArrayCache(directory)


@pytest.fixture(scope="module")
def cache(array_cache):
    """The scan areas in memory."""
    areas = ScanAreas.from_cache(array_cache)
    images, masks = (np.stack([array[...] for array in column]) for column in (areas.images, areas.masks))
    return ScanAreas(images, masks, areas.sites, areas.validation)


def test_create_batch_matches_inference_preprocessing(cache):
    sampler = ExampleSampler(cache, RECIPE)
    whole = Example(cache.images[0], cache.masks[0], sampler.bounds)
    boxed = sampler.create_box_view(0, sampler.lesions[0][0], np.random.default_rng(0))
    for example, view in ((whole, WHOLE), (boxed, BOX)):
        inputs, _ = create_batch(stack_examples([example]), view, None, CPU)
        assert (
            np.abs(
                inputs.numpy() - create_network_input(example.image, example.window, view.size, view.context)
            ).mean()
            < 0.004
        )


def test_create_batch_transforms_masks_with_their_images(cache):
    disabled = [f"augmentation.{name}=0" for name in ("intensity", "marks", "fade", "shadows")]
    recipe = load_recipe("ultrasound-lesion", [*disabled, "augmentation.splice=1"])
    sampler = ExampleSampler(
        ScanAreas(200 - 150 * cache.masks, cache.masks, cache.sites, cache.validation), recipe
    )
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    inputs, target = create_batch(
        stack_examples([sampler.sample_whole_view(rng) for _ in range(40)]), WHOLE, recipe.augmentation, CPU
    )
    assert compute_dice(inputs[:, :1] < 0.5, target > 0.5) > 0.99


def test_create_batch_never_flips_vertically(cache):
    ramp = np.broadcast_to(np.linspace(250, 20, 448).astype(np.uint8)[:, None], (448, 448))
    torch.manual_seed(0)
    examples = [Example(ramp, cache.masks[0], ExampleSampler(cache, RECIPE).bounds)] * 32
    gray = create_batch(stack_examples(examples), WHOLE, RECIPE.augmentation, CPU)[0][:, 0]
    assert (gray[:, :50].mean(dim=(1, 2)) > gray[:, 110:160].mean(dim=(1, 2))).all()


def test_sampler_excludes_validation_images(cache):
    images = np.where(cache.validation[:, None, None], 255, np.zeros_like(cache.images))
    recipe = load_recipe("ultrasound-lesion", ["augmentation.marks=0", "augmentation.splice=1"])
    sampler, rng = (
        ExampleSampler(ScanAreas(images, cache.masks, cache.sites, cache.validation), recipe),
        np.random.default_rng(0),
    )
    assert not any(
        sample_view(rng).image.any()
        for _ in range(100)
        for sample_view in (sampler.sample_whole_view, sampler.sample_box_view)
    )


def test_sample_batch_is_independent_of_the_worker_count(array_cache):
    strategy = UltrasoundStrategy(RECIPE, "", DistributedContext(CPU))
    strategy.attach_cache(array_cache)
    dataset = StepDataset(strategy.sample_batch, seed=3)
    alone, shared = (list(create_data_loader(dataset, range(5, 8), worker_count)) for worker_count in (0, 2))
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)
    assert len({seed for seed, _ in alone}) == 3


def test_fade_brightens_only_lesions_and_shadows_avoid_them(cache):
    flat = np.where(cache.masks[0], 40, 160).astype(np.uint8)
    examples = stack_examples([Example(flat, cache.masks[0], ExampleSampler(cache, RECIPE).bounds)] * 32)
    still = UltrasoundAugmentation(rotation=0, zoom=0, warp=0, intensity=0)

    def compute_levels(**probabilities):
        torch.manual_seed(0)
        inputs, target = create_batch(examples, WHOLE, still.model_copy(update=probabilities), CPU)
        return [
            (inputs[:, :1] * region).sum((1, 2, 3)) / region.sum((1, 2, 3)) for region in (target, 1 - target)
        ]

    (lesion, tissue), faded, shadowed = compute_levels(), compute_levels(fade=1), compute_levels(shadows=1)
    assert ((lesion < faded[0]) & (faded[0] < tissue)).all()
    torch.testing.assert_close(faded[1], tissue, rtol=0.02, atol=0)
    assert (shadowed[0] > 0.9 * lesion).all()
    assert (shadowed[1] < 0.97 * tissue).any()


def test_site_balance_favors_the_site_of_the_normal_images(cache):
    masks = np.stack([cache.masks[0]] * 4 + [0 * cache.masks[0]])
    imbalanced = ScanAreas(masks, masks, ["a", "a", "a", "b", "b"], np.zeros(5, bool))
    sampler = ExampleSampler(imbalanced, load_recipe("ultrasound-lesion", ["data.site_balance=0.4"]))
    assert sampler.positive_weights == pytest.approx([0.15, 0.15, 0.15, 0.55])


def test_sampler_weights_malignant_lesions_and_withholds_excluded_diagnoses(cache):
    masks = np.stack([cache.masks[0]] * 3)
    areas = ScanAreas(masks, masks, ["a", "a", "b"], np.zeros(3, bool), {0: False, 1: True, 2: True})
    overrides = ["data.malignant_weight=2", 'data.diagnosis_excluded_sites=["b"]']
    sampler = ExampleSampler(areas, load_recipe("ultrasound-lesion", overrides))
    assert sampler.positive_weights == pytest.approx([0.2, 0.4, 0.4])
    views = [sampler.create_box_view(index, sampler.lesions[index][0], None) for index in range(3)]
    assert [view.is_malignant for view in views] == [False, True, None]


def test_add_point_prompts_keeps_only_the_lesion_at_the_point():
    torch.manual_seed(0)
    inputs, target = torch.zeros(9, 2, 64, 64), torch.zeros(9, 1, 64, 64)
    target[1:, :, 10:20, 5:15] = target[1:, :, 30:40, 45:55] = 1
    add_point_prompts(inputs, target, 1)
    assert not inputs[0].any()
    assert target[1:].sum((1, 2, 3)).tolist() == [100] * 8
    assert target[1:].flatten(1).gather(1, inputs[1:, 1].flatten(1).argmin(1, keepdim=True)).all()
