"""From a manifest's rows to cached scan areas."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.samples import read_labeled_scan_area
from lobule.processing.preprocess.resize import resize_image
from lobule.tasks.ultrasound_malignancy import MALIGNANCY
from lobule.training.cache import ArrayCache, CachedArray, Sample


def prepare_scan_area(row: ManifestRow, size: int) -> Sample:
    """Resize the scan area to a square of twice `size`, so that box views keep their detail."""
    gray, mask, _ = read_labeled_scan_area(row)
    shape = (2 * size, 2 * size)
    resized_mask = resize_image(mask.astype(np.float32), shape) >= 0.5
    is_malignant = None
    with suppress(InputError):  # The diagnosis is optional here, and may have any other value.
        is_malignant = MALIGNANCY.read_class(row)
    arrays = {"image": resize_image(gray, shape).astype(np.uint8), "mask": resized_mask.view(np.uint8)}
    return Sample(arrays, {"is_malignant": is_malignant})


@dataclass(frozen=True, eq=False)
class ScanAreas:
    """The cached samples by column. `images[index][...]` reads one image."""

    images: Sequence[CachedArray | Array]  # (side, side), uint8.
    masks: Sequence[CachedArray | Array]  # The same, with values 0 and 1.
    sites: Sequence[str]
    validation: Array  # (samples,), bool.
    diagnoses: Mapping[int, bool] = field(default_factory=dict)  # Whether malignant, by index, where known.

    @classmethod
    def from_cache(cls, cache: ArrayCache) -> Self:
        return cls(
            [sample.arrays["image"] for sample in cache.samples],
            [sample.arrays["mask"] for sample in cache.samples],
            [sample.site for sample in cache.samples],
            np.array([sample.is_validation for sample in cache.samples]),
            {
                index: sample.metadata["is_malignant"]
                for index, sample in enumerate(cache.samples)
                if sample.metadata["is_malignant"] is not None
            },
        )

    def compute_fingerprint(self) -> str:
        """Return a digest of the images, masks, sites and split. Checkpoints store it."""
        digest = hashlib.sha256(json.dumps(list(self.sites)).encode())
        for array in (*self.images, *self.masks, self.validation):
            digest.update(array[...].data)
        return digest.hexdigest()
