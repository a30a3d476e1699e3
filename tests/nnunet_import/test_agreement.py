"""Imported models against nnU-Net's own predictor."""

import json
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

import lobule
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.inference.predictors import nnunet
from lobule.inference.predictors.nnunet import NnunetPredictor
from lobule.inference.session import sigmoid
from lobule.io.volumes import encode_nifti
from lobule.metrics.overlap import compute_overlap
from lobule.nnunet_import.convert import import_nnunet
from lobule.processing.preprocess.slices import as_volume

reference = pytest.importorskip("support.nnunet_reference")

SAGITTAL = np.array([[0, 0, -1], [1, 0, 0], [0, -1, 0]])


def compute_dice(first, second):
    return compute_overlap(first, second).dice


def create_blob(seed, shape, radius):
    """A bright ball in textured tissue with a border of zeros, and its mask."""
    rng = np.random.default_rng(seed)
    center = np.multiply(shape, rng.uniform(0.35, 0.65, len(shape)))
    mask = (((np.moveaxis(np.indices(shape), 0, -1) - center) / radius) ** 2).sum(axis=-1) < 1
    sigma = (0.6, 2) if len(shape) == 2 else 0.7  # A 2D image needs the anisotropic speckle of ultrasound.
    pixels = gaussian_filter(70 + 110.0 * mask + rng.normal(0, 30, shape), sigma).clip(1, 255)
    pixels[..., :3] = pixels[..., -2:, :] = pixels[..., :9, :9] = 0
    return pixels.astype(np.uint8), mask


def create_image(pixels, spacing, axes=None):
    affine = np.eye(4)
    affine[:3, :3] = (np.eye(3) if axes is None else axes) * spacing[::-1]
    return Image(pixels, Grid(pixels.shape, affine))


def save_image(image, path):
    path.write_bytes(encode_nifti(image))
    return path


def read_array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


@pytest.fixture(scope="module")
def trained_2d(tmp_path_factory):
    """A plain 2D model of two folds, and a held-out image."""
    root, cases = tmp_path_factory.mktemp("pictures"), []
    for seed in range(4):
        for name, array in zip(("image", "mask"), create_blob(seed, (70, 90), 13), strict=True):
            PIL.Image.fromarray(array.astype(np.uint8)).save(root / f"{name}{seed}.png")
        cases.append(([root / f"image{seed}.png"], root / f"mask{seed}.png"))
    plans = reference.create_plans((48, 64), (1, 1), [1, 2, 2], [4, 8, 8], reader="NaturalImage2DIO")
    return reference.train(
        root, plans, reference.describe_dataset(["grey"], ".png"), cases[1:], 30, (0, 1)
    ), cases[0]


@pytest.fixture(scope="module")
def trained_3d(tmp_path_factory):
    """A residual 3D model that resamples and transposes, and a held-out volume."""
    root, cases = tmp_path_factory.mktemp("volumes"), []
    for seed in range(4):
        pixels, mask = create_blob(seed, (24, 64, 56), (4, 7, 7))
        image, label = (create_image(array.astype(np.uint8), (2, 1, 1)) for array in (pixels, mask))
        cases.append(
            (
                [save_image(image, root / f"image{seed}.nii.gz")],
                save_image(label, root / f"mask{seed}.nii.gz"),
            )
        )
    plans = reference.create_plans((16, 16, 24), (1.6, 2.2, 1.6), [1, 2, (2, 1, 2)], [4, 8, 8], residual=True)
    plans |= {"transpose_forward": [1, 0, 2], "transpose_backward": [1, 0, 2]}
    return reference.train(root, plans, reference.describe_dataset(["early"]), cases[1:], 60), cases[0]


def test_2d_ensemble_matches_nnunet_without_pytorch(trained_2d, run, tmp_path):
    results_directory, ([image], mask) = trained_2d
    expected = (
        read_array(
            reference.predict(reference.create_predictor(results_directory), [image], tmp_path / "peer")
        )
        > 0
    )
    assert compute_dice(expected, read_array(mask) > 0) > 0.8
    result = run("import-nnunet", results_directory.parent, "-o", tmp_path / "model", "--exact")
    assert result.status == 0 and "folds: 0, 1" in result.err and "ultrasound-lesion" in result.err
    logits = lobule.load_model(tmp_path / "model").predict_logits({"image": as_volume(read_array(image))})[
        "lesion"
    ]
    assert compute_dice(logits.array[0] > 0, expected) >= 0.999

    (tmp_path / "manifest.csv").write_text(f"case,image\none,{image}\n")
    script = (
        "import sys, lobule; sys.modules['torch'] = sys.modules['onnx'] = None;"
        "lobule.predict('model', 'manifest.csv', 'masks')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert compute_dice(read_array(tmp_path / "masks/one.png") > 0, expected) >= 0.999
    assert len(lobule.analyze(image, model=tmp_path / "model").lesions) == 1


def test_3d_model_matches_nnunet(trained_3d, run, tmp_path):
    results_directory, ([image], mask) = trained_3d
    expected = (
        read_array(
            reference.predict(reference.create_predictor(results_directory), [image], tmp_path / "peer")
        )
        > 0
    )
    assert compute_dice(expected, read_array(mask) > 0) > 0.7
    # The same tissue before contrast: the seed of the held-out case, without its ball.
    pre = sitk.GetImageFromArray(create_blob(0, expected.shape, 1e-3)[0])
    pre.CopyInformation(sitk.ReadImage(image))
    sitk.WriteImage(pre, tmp_path / "pre.nii.gz")
    (tmp_path / "manifest.csv").write_text(f"case,pre,early\none,pre.nii.gz,{image}\n")
    assert run("import-nnunet", results_directory, "-o", tmp_path / "model", "--exact").status == 0
    assert run("predict", tmp_path / "model", tmp_path / "manifest.csv", "-o", tmp_path / "masks").status == 0
    assert compute_dice(read_array(tmp_path / "masks/one.nii.gz") > 0, expected) >= 0.999


@pytest.mark.parametrize("shortcut", ["breast", "air", "screen", "early_stop"])
def test_shortcut_saves_passes_and_preserves_mask(trained_3d, shortcut, tmp_path, monkeypatch):
    results_directory, ([path], mask) = trained_3d
    import_nnunet(results_directory, tmp_path, exact=True)
    pixels = read_array(path)
    if shortcut == "air":
        pixels = np.pad(pixels, [(0, 0), (0, 40), (0, 0)], constant_values=1)
    image = create_image(pixels, (2, 1, 1))
    breast = np.zeros(pixels.shape, np.uint8)
    breast[:, :64] = read_array(mask)
    if shortcut != "air":
        image = create_image(np.concatenate([pixels, pixels.clip(max=90)], axis=1), (2, 1, 1))
    passes, run_pass = [], NnunetPredictor.run_pass
    monkeypatch.setattr(
        NnunetPredictor, "run_pass", lambda *arguments: passes.append(1) or run_pass(*arguments)
    )

    def predict():
        passes.clear()
        breast_mask = LabelMap(breast, create_image(pixels, (2, 1, 1)).grid)
        logits = lobule.load_model(tmp_path, 1).predict_logits({"early": image}, breast_mask)["lesion"]
        return logits.array[:, :44] > 0, len(passes)

    expected, exact_pass_count = predict()
    card = json.loads((tmp_path / "card.json").read_text())
    card["stages"][0]["preprocessing"]["shortcuts"] = [shortcut]
    (tmp_path / "card.json").write_text(json.dumps(card))
    actual, pass_count = predict()
    assert expected.any() and compute_dice(actual, expected) >= 0.99
    assert pass_count < 0.9 * exact_pass_count


def test_finding_behind_breast_is_retained_without_tta(trained_3d, tmp_path, monkeypatch):
    results_directory, ([path], mask) = trained_3d
    import_nnunet(results_directory, tmp_path)
    card = json.loads((tmp_path / "card.json").read_text())
    card["stages"][0]["preprocessing"]["shortcuts"].remove("early_stop")
    (tmp_path / "card.json").write_text(json.dumps(card))
    image, lesion = create_image(read_array(path), (2, 1, 1)), read_array(mask) > 0
    front = np.flatnonzero(lesion.any(axis=(0, 2)))[0]
    passes, run_pass = [], NnunetPredictor.run_pass
    monkeypatch.setattr(
        NnunetPredictor, "run_pass", lambda *arguments: passes.append(arguments[3]) or run_pass(*arguments)
    )
    monkeypatch.setattr(nnunet, "TTA_LOGIT_THRESHOLD", 0)
    for gap, mirrored in ((10, False), (2, True)):
        breast = LabelMap((np.indices(lesion.shape)[1] < front - gap).astype(np.uint8), image.grid)
        logits = lobule.load_model(tmp_path, 1).predict_logits({"early": image}, breast)["lesion"]
        assert (logits.array[lesion] > 0).any() and any(passes) == mirrored


def use_old_format(plans):
    settings = plans["configurations"]["small"]
    options = settings.pop("architecture")["arch_kwargs"]
    settings |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 4,
        "unet_max_num_features": 8,
        "n_conv_per_stage_encoder": options["n_conv_per_stage"],
        "n_conv_per_stage_decoder": options["n_conv_per_stage_decoder"],
        "num_pool_per_axis": [1, 1, 1],
        "pool_op_kernel_sizes": options["strides"],
        "conv_kernel_sizes": [[1, 3, 3], [3, 3, 3]],
    }


def use_inheritance(plans):
    changed = {"inherits_from": "base", "use_mask_for_norm": [True, False]}
    changed["normalization_schemes"] = ["ZScoreNormalization", "CTNormalization"]
    plans["configurations"] = {"base": plans["configurations"]["small"], "small": changed}
    plans |= {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}


def use_flat_kernels(plans):
    options = plans["configurations"]["small"]["architecture"]["arch_kwargs"]
    options["kernel_sizes"][0], options["strides"][1] = [1, 3, 3], [1, 2, 2]


def use_batch_norm(plans):
    settings = plans["configurations"]["small"]
    settings["normalization_schemes"] = ["RescaleTo01Normalization", "RGBTo01Normalization"]
    settings["architecture"]["arch_kwargs"] |= {"norm_op": "torch.nn.BatchNorm2d", "nonlin": "torch.nn.ReLU"}


CUBE = {"patch": (8, 24, 24), "spacing": (3.3, 1.4, 1.3)}
FLAT = {"patch": (32, 48), "spacing": (1.3, 0.9)}
WIDE = {"strides": [1, 2, 2], "features": [16, 16, 16]}  # enough for Winograd's convolutions
OBLIQUE = Rotation.from_euler("xz", (0.2, 0.1)).as_matrix()
VARIANTS = {
    "old plans, thick slices": (CUBE, use_old_format, (4, 0.8, 0.8), None),
    "inherited, masked, transposed": (CUBE | {"patch": (12, 16, 24)}, use_inheritance, (1.5, 1, 1.1), None),
    "oblique, on the edge of thick": (CUBE | {"residual": True}, None, (3, 1, 1), OBLIQUE),
    "turned by nibabel": (CUBE | {"reader": "NibabelIOWithReorient"}, None, (2, 1, 0.9), SAGITTAL),
    "turned by ITK": (CUBE | {"reader": "SimpleITKIOWithReorient"}, None, (3.5, 1, 0.9), SAGITTAL),
    "wide": (CUBE | WIDE, None, (2, 1, 1), None),
    "wide, flat kernels": (CUBE | WIDE | {"patch": (4, 32, 24)}, use_flat_kernels, (4, 1, 1), None),
    "wide slices": (FLAT | WIDE, None, (2, 1, 1), None),
    "slices, residual": (FLAT | {"residual": True}, None, (2, 1, 1), None),
    "slices, batch norm": (FLAT, use_batch_norm, (5, 1, 1), None),
}


def center_heads(weights):
    """Zero the mean of each head, or one label of a wide network would be largest everywhere."""
    for name, values in weights.items():
        if "seg_layers" in name and weights["decoder.seg_layers.0.weight"].shape[1] >= 16:
            values -= values.mean(1, keepdim=True) if values.ndim > 1 else values


def predict_with_both(tmp_path, plans, dataset, heads, spacing, axes, labels=()):
    """Return Lobule's logits, and nnU-Net's mask and probabilities, with random weights."""
    results_directory = reference.write_untrained_model(
        tmp_path / "results", plans, dataset, heads, center_heads
    )
    images = {
        name: create_image(create_blob(seed, (11, 37, 30), 5)[0], spacing, axes)
        for seed, name in enumerate(["pre", "early"])
    }
    files = [save_image(image, tmp_path / f"{name}.nii.gz") for name, image in images.items()]
    mask = read_array(
        reference.predict(
            reference.create_predictor(results_directory, False), files, tmp_path / "peer", probabilities=True
        )
    )
    import_nnunet(results_directory, tmp_path / "model", labels=labels, exact=True, mirroring=False)
    logits = lobule.load_model(tmp_path / "model", 1).predict_logits(images)["lesion"].array
    return logits, mask, np.load(tmp_path / "peer.npz")["probabilities"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_plan_variant_matches_nnunet(variant, tmp_path):
    options, change, spacing, axes = VARIANTS[variant]
    plans = reference.create_plans(**{"strides": [1, 2], "features": [4, 8]} | options, channels=2)
    if change:
        change(plans)
    logits, mask, probabilities = predict_with_both(
        tmp_path, plans, reference.describe_dataset(["pre", "early"]), 2, spacing, axes
    )
    assert 0.01 < mask.mean() < 0.99
    # nnU-Net sums in float16, where the weights at a volume's corners underflow.
    assert np.mean((logits > 0) != mask) < 0.005
    if axes is not SAGITTAL:
        assert np.percentile(np.abs(sigmoid(logits) - probabilities[1]), 95) < 0.002


@pytest.mark.parametrize("regions", [False, True])
def test_selected_labels_or_region_match_nnunet(regions, tmp_path):
    plans = reference.create_plans(**CUBE, strides=[1, 2], features=[4, 8], channels=2)
    dataset = reference.describe_dataset(["pre", "early"], cyst=1, mass=2, duct=3, ignore=4)
    if regions:
        dataset = reference.describe_dataset(["pre", "early"], breast=[1, 2], mass=2) | {
            "regions_class_order": [1, 2]
        }
    labels = ["mass"] if regions else ["duct", "mass"]
    logits, mask, _ = predict_with_both(
        tmp_path, plans, dataset, 2 if regions else 4, (2, 1, 1), None, labels
    )
    assert 0.01 < np.mean(mask >= 2) < 0.99
    assert np.mean((logits > 0) != (mask >= 2)) < 0.005
