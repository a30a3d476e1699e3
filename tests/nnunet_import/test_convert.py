"""What `import-nnunet` reads, and what it rejects."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import SimpleITK as sitk
import torch
from support.synthetic_mri import LESION, create_dce_datasets, create_phase, write_datasets

import lobule
from lobule.cohort import resources
from lobule.cohort.jobs import Job
from lobule.datasets.samples import load_mri_channels
from lobule.inference import device
from lobule.io.sources import Source
from lobule.io.volumes import encode_nifti
from lobule.models.store import ModelDirectory
from lobule.nnunet_import.convert import import_nnunet
from lobule.simulation.mri import simulate_mri
from lobule.tasks import model as model_module

reference = pytest.importorskip("support.nnunet_reference")

SETTINGS = "plans.json/configurations/small"
OPTIONS = f"{SETTINGS}/architecture/arch_kwargs"


@pytest.fixture
def results_directory(tmp_path):
    plans = reference.create_plans((16, 16, 16), (8, 8, 8), [1, 2], [2, 4])
    return reference.write_untrained_model(tmp_path / "results", plans, reference.describe_dataset(["early"]))


@pytest.fixture
def get_import_error(results_directory, run, tmp_path):
    def get_import_error(*options, source=results_directory):
        result = run("import-nnunet", source, "-o", tmp_path / "model", *options)
        assert result.status == 2 and result.err.count("\n") == 1
        assert not (tmp_path / "model").exists()
        return result.err

    return get_import_error


def update_checkpoint(results_directory, **entries):
    path = results_directory / "fold_0/checkpoint_final.pth"
    torch.save(torch.load(path) | entries, path)
    return path


@pytest.mark.parametrize(
    ("key_path", "value", "words"),
    [
        (f"{SETTINGS}/previous_stage", "3d_lowres", "cascades are not supported"),
        (f"{SETTINGS}/inherits_from", "small", "inherits from itself"),
        (f"{SETTINGS}/architecture/network_class_name", "lab.Primus", "network 'lab.Primus'"),
        (f"{SETTINGS}/preprocessor_name", "Ours", "preprocessor 'Ours'"),
        (f"{SETTINGS}/normalization_schemes", ["Nyul"], "normalization 'Nyul'"),
        (f"{SETTINGS}/resampling_fn_data", "resample_torch_fornnunet", "'resample_torch_fornnunet'"),
        (f"{SETTINGS}/patch_size", [15, 16, 16], "do not fit"),
        (f"{OPTIONS}/nonlin", "torch.nn.GELU", "activation 'torch.nn.GELU'"),
        (f"{OPTIONS}/nonlin_first", True, "option 'nonlin_first'"),
        (f"{OPTIONS}/strides", [1, 2, 2], "lacks the layer"),
        ("plans.json/image_reader_writer", "Tiff3DIO", "reader 'Tiff3DIO'"),
        ("plans.json/configurations", None, "cannot be read as nnU-Net v2 plans"),
        ("dataset.json/channel_names", {"0": "T1"}, "channel 'T1' is; give --channels"),
        ("dataset.json/labels", {"background": 0, "cyst": 1, "mass": 2}, "--labels, from: cyst, mass"),
        ("dataset.json/labels", {"background": 0, "mass": 2}, "expected 3 outputs"),
    ],
)
def test_import_names_unsupported_or_ambiguous_setting(
    results_directory, get_import_error, key_path, value, words
):
    name, *keys, last = key_path.split("/")
    table = document = json.loads((results_directory / name).read_text())
    for key in keys:
        table = table[key]
    table[last] = value
    (results_directory / name).write_text(json.dumps(document))
    assert words in get_import_error()


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--channels", "erly", "did you mean 'early'"),
        ("--channels", "pre,early", "to name 1"),
        ("--channels", "image", "2D images"),
        ("--labels", "tumor", "did you mean 'tumour'"),
        ("--folds", "3", "no fold_3"),
        ("--checkpoint", "checkpoint_best.pth", "choose from checkpoint_final.pth"),
        ("--orientation", "RLS", "one letter for each axis"),
    ],
)
def test_import_rejects_invalid_option(get_import_error, option, value, words):
    assert words in get_import_error(option, value)


def test_import_rejects_invalid_directory(results_directory, get_import_error, tmp_path):
    assert "has no plans.json" in get_import_error(source=results_directory / "fold_0")
    shutil.copytree(results_directory, tmp_path / "second")
    assert "holds 2 models" in get_import_error(source=tmp_path)
    weights = torch.load(update_checkpoint(results_directory))["network_weights"]
    path = update_checkpoint(results_directory, network_weights=weights | {"attention.weight": torch.ones(1)})
    assert "'attention.weight' is not part" in get_import_error()
    path.write_bytes(path.read_bytes()[:500])
    assert "cannot be read as an nnU-Net v2 checkpoint" in get_import_error()


def test_import_does_not_run_pickled_code(results_directory, get_import_error, tmp_path):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    update_checkpoint(results_directory, logging=Touching())
    assert "could run code" in get_import_error()
    assert not (tmp_path / "touched").exists()


def test_import_reads_numpy_1_scalars(results_directory, tmp_path):
    path = update_checkpoint(
        results_directory, logging=[np.float32(1), np.float64(2), np.int64(3)], current_epoch=4
    )
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert any(b"numpy._core" in content for content in files.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content.replace(b"numpy._core", b"numpy.core"))
    assert import_nnunet(results_directory, tmp_path / "model").training.steps == 1000


def test_import_selects_folds_and_protects_output(results_directory, run, tmp_path):
    for fold in ("3", "all"):
        shutil.copytree(results_directory / "fold_0", results_directory / f"fold_{fold}")
    command = "import-nnunet", results_directory, "-o", tmp_path / "model"
    assert "folds: 0, 3)" in run(*command).err
    assert "--overwrite" in run(*command, "--folds", "all").err
    assert "folds: all)" in run(*command, "--folds", "all", "--overwrite").err
    assert [path.name for path in (tmp_path / "model").glob("*.onnx")] == ["fold-0.onnx"]


def test_first_channel_is_first_phase_whatever_its_time(results_directory, tmp_path):
    pixels = [create_phase(gain) for gain in (1, 1.5, 2.2, 2)]
    write_datasets(
        tmp_path / "study",
        *create_dce_datasets((5, 6, 7, 8), ("100000", "100500", "100700", "101200"), pixels),
    )
    study = lobule.read(tmp_path / "study")
    channels = load_mri_channels(study, ["first", "early"])
    assert [image.array[LESION].mean() for image in channels.values()] == [450, 660]

    (tmp_path / "manifest.csv").write_text("case,image\none,study\n")
    import_nnunet(results_directory, tmp_path / "model", channels=["first"], exact=True, mirroring=False)
    (path,) = lobule.predict(tmp_path / "model", tmp_path / "manifest.csv", tmp_path / "masks").written
    expected = (
        lobule.load_model(tmp_path / "model").predict_logits({"first": channels["first"]})["lesion"].array > 0
    )
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), expected)


@pytest.mark.parametrize(("command", "imported"), [("predict", True), ("predict", False), ("analyze", True)])
def test_device_applies_to_every_model(results_directory, run, tmp_path, monkeypatch, command, imported):
    requested, create_session = [], onnxruntime.InferenceSession
    monkeypatch.setitem(device.PROVIDERS, "card", ["card"])

    def record_providers(graph, options, providers, enable_fallback):
        requested.extend(providers)
        return create_session(graph, options, providers=device.PROVIDERS["cpu"])

    monkeypatch.setattr(onnxruntime, "InferenceSession", record_providers)
    monkeypatch.setattr(model_module, "_load_bundled_model", model_module.Model)
    study = simulate_mri(1, sequences=["dce"], pixel_mm=3, sagittal=True).study
    for name, study_phase in zip(("pre", "early"), study.phases, strict=False):
        (tmp_path / f"{name}.nii.gz").write_bytes(encode_nifti(study_phase.volume.load()))
    (manifest := tmp_path / "manifest.csv").write_text("case,pre,early\none,pre.nii.gz,early.nii.gz\n")
    model = "dce-lesion"
    if imported:
        import_nnunet(results_directory, model := tmp_path / "model", mirroring=False)
    requested.clear()  # The import validates its graphs on the CPU.
    words = (model, manifest) if command == "predict" else (manifest, "--model", model, "--no-correct-motion")
    assert run(command, *words, "-o", tmp_path / "out", "--device", "card").status == 0
    assert len(requested) > 1 and set(requested) == {"card"}


def test_imported_model_counts_against_memory_budget(results_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "get_core_count", lambda: 8)
    import_nnunet(results_directory, tmp_path / "model")
    assert resources.estimate_model_memory([ModelDirectory.open("dce-lesion")]) == 0
    assert resources.estimate_model_memory([ModelDirectory.open(tmp_path / "model")]) > 16**3 * 32 * 4
    study = Job(Source(results_directory), print, is_mri=True, voxel_count=0)
    assert [len(resources.allocate_cores([study] * 9, 4, "cpu", extra)) for extra in (0, 10**9)] == [6, 2]


def test_analyze_records_imported_model(results_directory, tmp_path):
    import_nnunet(results_directory, tmp_path / "model", mirroring=False)
    study = simulate_mri(1, sequences=["dce"], pixel_mm=3, sagittal=True).study
    lobule.analyze(study, model=tmp_path / "model", correct_motion=False).save(tmp_path / "case")
    identity = json.loads((tmp_path / "case/findings.json").read_text())["provenance"]["models"]["dce-lesion"]
    assert identity["sha256"] == ModelDirectory.open(tmp_path / "model").get_identity()["sha256"]
