"""Sampling of each step's examples. A batch depends only on the seed and the step, so runs resume exactly."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.processing.components import Patch
from lobule.processing.prompts import BOX_FILL_FRACTION, find_reference_lesions, simulate_box_prompt
from lobule.training.strategies.ultrasound.marks import paint_marks
from lobule.training.strategies.ultrasound.prepare import ScanAreas
from lobule.training.strategies.ultrasound.recipe import UltrasoundRecipe


@dataclass(frozen=True, eq=False)
class Example:
    """A cached scan area, its target mask, and the window to view before spatial augmentation."""

    image: Array
    mask: Array
    window: Box
    is_malignant: bool | None = None  # None if the diagnosis is unknown or excluded.


class ExampleSampler:
    """Samples whole views and box views from the training part of `cache`."""

    def __init__(self, cache: ScanAreas, recipe: UltrasoundRecipe) -> None:
        self.cache, self.recipe = cache, recipe
        self.bounds = Box.from_shape(cache.images[0].shape)
        self.lesions = [find_reference_lesions(mask[...]) for mask in cache.masks]
        self.lesion_boxes = [
            Box.from_mask(mask) if mask.any() else None for mask in (stored[...] for stored in cache.masks)
        ]
        excluded_sites = recipe.data.diagnosis_excluded_sites
        self.diagnoses = {
            index: is_malignant
            for index, is_malignant in cache.diagnoses.items()
            if cache.sites[index] not in excluded_sites
        }
        self.training = np.flatnonzero(~cache.validation).tolist()
        self.positive = [index for index in self.training if self.lesions[index]]
        self.normal = [index for index in self.training if not self.lesions[index]]
        if not self.positive:
            raise InputError("no training case has a lesion: all of their masks are empty")
        # Normal images come mostly from a few scanners. Lower weights for those reduce the bias by scanner.
        counts = Counter(cache.sites[index] for index in self.normal)
        weights = np.array([counts[cache.sites[index]] ** -0.5 for index in self.normal])
        self.normal_weights = weights / weights.sum()
        self.positive_weights = self._compute_positive_weights()
        self.by_site = {
            site: [index for index in self.training if cache.sites[index] == site]
            for site in set(cache.sites)
        }

    def sample_whole_view(self, rng: np.random.Generator) -> Example:
        """Sample a scan area with or without a lesion."""
        normal = bool(self.normal) and rng.random() < self.recipe.data.normal_share
        index = int(
            rng.choice(
                self.normal if normal else self.positive,
                p=self.normal_weights if normal else self.positive_weights,
            )
        )
        image, mask = np.array(self.cache.images[index][...]), np.array(self.cache.masks[index][...])
        lesion_box = self.lesion_boxes[index]
        if rng.random() < self.recipe.augmentation.splice:
            self._splice_strip(index, image, mask, rng)
            lesion_box = Box.from_mask(mask) if mask.any() else None
        return Example(self._add_marks(image, lesion_box, rng), mask, self.bounds)

    def sample_box_view(self, rng: np.random.Generator) -> Example:
        """Sample a jittered box around one lesion."""
        index = int(rng.choice(self.positive))
        lesion = self.lesions[index][rng.integers(len(self.lesions[index]))]
        # Users also draw tighter boxes than the published protocol's.
        fill = BOX_FILL_FRACTION if rng.random() < 0.7 else rng.uniform(0.2, 0.8)
        example = self.create_box_view(index, lesion, rng, fill)
        return replace(example, image=self._add_marks(example.image, lesion.box, rng))

    def create_box_view(
        self, index: int, lesion: Patch, rng: np.random.Generator, fill: float = BOX_FILL_FRACTION
    ) -> Example:
        """Return the box view of `lesion` in sample `index`. `fill` is as for `simulate_box_prompt`."""
        window = simulate_box_prompt(lesion, self.bounds, rng, fill).scale(self.recipe.data.box_context)
        mask = lesion.crop_to_box(self.bounds).view(np.uint8)
        return Example(self.cache.images[index][...], mask, window, self.diagnoses.get(index))

    def _compute_positive_weights(self) -> Array:
        """Apply `data.site_balance` and `data.malignant_weight` to the samples with a lesion."""
        sites = np.asarray(self.cache.sites)
        normal, positive = sites[self.normal], sites[self.positive]
        site_weights = np.zeros(len(positive))
        for site in set(positive):
            site_weights[positive == site] = (
                self.normal_weights[normal == site].sum() / (positive == site).sum()
            )
        balance = self.recipe.data.site_balance
        weights = balance * site_weights + (1 - balance * site_weights.sum()) / len(positive)
        is_malignant = [self.cache.diagnoses.get(index, False) for index in self.positive]
        weights[is_malignant] *= self.recipe.data.malignant_weight
        return weights / weights.sum()

    def _add_marks(self, image: Array, lesion: Box | None, rng: np.random.Generator) -> Array:
        return paint_marks(image, lesion, rng) if rng.random() < self.recipe.augmentation.marks else image

    def _splice_strip(self, index: int, image: Array, mask: Array, rng: np.random.Generator) -> None:
        """Insert a full-depth strip of another image, which keeps the layers and a lesion's shadow.

        Normal images gain lesions and others lose theirs, so every scanner shows both. Seams appear with
        and without a lesion, so they do not predict the label.
        """
        side, lesion_box = self.bounds.width, self.lesion_boxes[index]
        feather = side // 14
        if lesion_box is None or rng.random() < 0.3:
            donor = int(rng.choice(self.positive))
            start, stop = self._get_lesion_columns(self.lesion_boxes[donor], 2 * feather)
            width, target = stop - start, int(rng.integers(side - (stop - start) + 1))
            if lesion_box is not None and target < lesion_box.x1 and lesion_box.x0 < target + width:
                return
        else:
            target, stop = self._get_lesion_columns(lesion_box, feather + feather // 2)
            width = stop - target
            strips = [
                (int(other), int(rng.integers(low, high - width + 1)))
                for other in rng.choice(self.by_site[self.cache.sites[index]], 12)
                for low, high in self._list_normal_columns(other, feather // 2)
                if high - low >= width
            ]
            if not strips:
                return
            donor, start = strips[0]
        source, destination = np.s_[:, start : start + width], np.s_[:, target : target + width]
        columns = np.arange(target, target + width)
        # There is no blending at the image edge, where the replaced lesion would remain visible.
        from_left = columns - target if target else side
        from_right = target + width - 1 - columns if target + width < side else side
        alpha = np.clip(np.minimum(from_left, from_right) / feather, 0, 1).astype(np.float32)
        gain = np.float32((image.mean() + 1) / (self.cache.images[donor][...].mean() + 1))
        image[destination] = (
            alpha * gain * self.cache.images[donor][source] + (1 - alpha) * image[destination]
        ).clip(0, 255)
        mask[destination] = self.cache.masks[donor][source]

    def _get_lesion_columns(self, lesion_box: Box | None, margin: int) -> tuple[int, int]:
        assert lesion_box is not None
        return max(0, lesion_box.x0 - margin), min(self.bounds.width, lesion_box.x1 + margin)

    def _list_normal_columns(self, index: int, margin: int) -> list[tuple[int, int]]:
        if self.lesion_boxes[index] is None:
            return [(0, self.bounds.width)]
        start, stop = self._get_lesion_columns(self.lesion_boxes[index], margin)
        return [(0, start), (stop, self.bounds.width)]
