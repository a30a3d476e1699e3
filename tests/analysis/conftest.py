import numpy as np
import pytest

import lobule
from lobule.core.image import LabelMap
from lobule.simulation.mri import simulate_mri


@pytest.fixture(scope="session")
def simulated_mri():
    """A coarse bilateral DCE study with one lesion, and its reference masks."""
    anatomy = {"sagittal": False, "implant": False, "mastectomy": False, "fat_suppressed": True}
    return simulate_mri(1005, sequences=["dce", "dwi"], pixel_mm=2, lesions=1, **anatomy)


@pytest.fixture(scope="session")
def two_lesion_mask(simulated_mri):
    """The simulated lesion as label 1, and a cube in the other breast as label 2."""
    lesions, breast = simulated_mri.masks["lesions"], simulated_mri.masks["breast"]
    other_side = 3 - breast.array[lesions.array > 0].max()
    center = np.argwhere(breast.array == other_side).mean(axis=0).astype(int)
    labels = (lesions.array > 0).astype(np.uint8)
    labels[tuple(slice(index - 2, index + 2) for index in center)] = 2
    return LabelMap(labels, lesions.grid)


@pytest.fixture(scope="session")
def mri_findings(simulated_mri, two_lesion_mask):
    """Findings from supplied masks, so that they do not depend on the bundled models' accuracy."""
    masks = simulated_mri.masks
    return lobule.analyze(
        simulated_mri.study, lesions=two_lesion_mask, breast=masks["breast"], fgt=masks["fgt"]
    )
