import numpy as np

from lobule.core.box import Box
from lobule.processing.components import create_patch, remove_appendages


def create_disk(x, radius):
    rows, columns = np.ogrid[:120, :240]
    return (rows - 60) ** 2 + (columns - x) ** 2 <= radius**2


def test_remove_appendages_cuts_small_part_on_thin_neck():
    mask = create_disk(60, 50) | create_disk(135, 10)
    mask[57:63, 100:135] = True
    patch = remove_appendages(create_patch(mask))
    assert patch.box.x1 < 122
    assert patch.crop_to_box(Box.from_shape(mask.shape))[create_disk(60, 50)].all()


def test_remove_appendages_retains_lobes_and_flat_lesions():
    flat = np.zeros((120, 240), bool)
    flat[50:70, 10:230] = True
    dumbbell = create_disk(50, 40) | create_disk(170, 40)
    dumbbell[58:62, 50:170] = True
    for mask in (create_disk(60, 50) | create_disk(138, 30), flat, dumbbell):
        assert remove_appendages(create_patch(mask)).area == mask.sum()
