import pytest
from support.methods import CONVERGED_BREAST, TINY_METHOD, list_figures

import lobule
from lobule.core.errors import InputError


def test_explain_draws_both_stages_of_tr_imunet(volumes, tmp_path):
    model = lobule.train(
        "tr-imunet", volumes, tmp_path / "model", overrides=[*TINY_METHOD, *CONVERGED_BREAST]
    )
    lobule.explain(model, volumes, tmp_path / "figures", case="simulated-2011")
    expected = {
        f"lesion-{name}" for name in ("features", "multi-scale", "activations", "attention", "outline")
    }
    assert expected | {"breast-outline", "breast-surfaces"} <= list_figures(tmp_path / "figures")


def test_explain_draws_slice_probabilities(volumes, tmp_path):
    model = lobule.train("fms-pcnn", volumes, tmp_path / "model", overrides=TINY_METHOD)
    lobule.explain(model, volumes, tmp_path / "figures")
    assert {"classify-inputs", "classify-slices"} <= list_figures(tmp_path / "figures")


def test_explain_draws_preprocessing_of_box(manifest, tmp_path):
    overrides = [*TINY_METHOD, "stages.lesion.view.window=box", "stages.lesion.network.name=unet"]
    model = lobule.train("res-scab-unet", manifest, tmp_path / "model", overrides=overrides)
    lobule.explain(model, manifest, tmp_path / "figures")
    assert "lesion-preprocessing" in list_figures(tmp_path / "figures")


def test_explain_rejects_bundled_model(manifest, tmp_path):
    with pytest.raises(InputError, match="published method"):
        lobule.explain("ultrasound-lesion", manifest, tmp_path)
