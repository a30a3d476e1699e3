from dataclasses import replace

import pytest

from lobule.core.errors import InputError
from lobule.datasets.manifest import read_manifest
from lobule.training.recipe import load_recipe
from lobule.training.strategies.slices.prepare import is_stage_row, validate_method_rows

MANIFEST = """case,pre,early,mask,breast_mask
study,pre.nii,early.nii,mask.nii,breast.nii
volume,pre.nii,,,breast.nii
slice,pre.png,early.png,mask.png,
"""


@pytest.fixture
def rows(tmp_path):
    for name in ("pre.nii", "early.nii", "mask.nii", "breast.nii", "pre.png", "early.png", "mask.png"):
        (tmp_path / name).touch()
    (tmp_path / "manifest.csv").write_text(MANIFEST)
    return read_manifest(tmp_path)


def test_each_stage_takes_the_rows_that_have_its_mask(rows):
    recipe = load_recipe("tr-imunet", ['stages.breast.inputs=["pre"]', "stages.lesion.view.tile=80"])
    validate_method_rows(recipe, rows)
    cases = {name: [row.case for row in rows if is_stage_row(recipe, name, row)] for name in recipe.stages}
    assert cases == {"breast": ["study", "volume"], "lesion": ["study", "slice"]}


def test_slice_without_breast_mask_requires_tiles(rows):
    with pytest.raises(InputError, match="no 'breast_mask'"):
        validate_method_rows(load_recipe("tr-imunet", ['stages.breast.inputs=["pre"]']), rows)


def test_stage_without_rows_is_rejected(rows):
    recipe = load_recipe("tr-imunet", ["stages.lesion.view.tile=80"])
    with pytest.raises(InputError, match="no 'breast_mask'"):
        validate_method_rows(recipe, rows[2:])


@pytest.mark.parametrize("cell", ["0", "-1", "often"])
def test_invalid_sampling_weight_is_rejected(rows, cell):
    row = replace(rows[0], columns={"sampling_weight": cell})
    with pytest.raises(InputError, match="sampling_weight"):
        validate_method_rows(load_recipe("tr-imunet"), [row])
