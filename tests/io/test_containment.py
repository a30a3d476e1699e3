"""No archive, header or model leads Lobule to a file outside itself."""

import json
import shutil
import stat
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from pydicom import uid
from support.synthetic import read_csv, save_image
from support.synthetic_files import (
    IMAGE_PIXELS,
    as_bytes,
    create_encapsulated_dataset,
    write_video,
    write_zip,
)

import lobule
from lobule.core.errors import InputError, ModelError
from lobule.io.sources import walk_sources
from lobule.models.store import compute_checksum

STORED = Path(__file__).parents[1] / "stored/0.1"
IMAGE = STORED / "ultrasound/c3.png"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(STORED / "models/ultrasound-lesion", tmp_path / "model")


def update_card(model, change):
    card = json.loads((model / "card.json").read_bytes())
    change(card)
    (model / "card.json").write_text(json.dumps(card))


def update_graph_checksum(model):
    update_card(
        model,
        lambda card: card["checksums"].update(
            {"model.onnx": compute_checksum((model / "model.onnx").read_bytes())}
        ),
    )


def test_zip_member_names_cannot_escape_the_output(tmp_path, run, model):
    names = ["../up.png", f"{tmp_path}/absolute.png", "a\\..\\..\\..\\windows.png", "a/../../../deep.png"]
    packed = write_zip(tmp_path / "in.zip", dict.fromkeys(names, IMAGE.read_bytes()))
    assert all(source.parent.resolve().is_relative_to(packed) for source in walk_sources(packed))
    before, output = set(tmp_path.rglob("*")), tmp_path / "out"
    assert run("analyze", packed, "--model", model, "-o", output).status == 0
    assert {path for path in tmp_path.rglob("*") if not path.is_relative_to(output)} == before
    cases = {row["case"] for row in read_csv(output / "cohort.csv")}
    assert len(cases) == 4 and cases == {path.name for path in output.iterdir() if path.is_dir()}


def test_link_in_a_zip_is_not_followed(tmp_path):
    link = zipfile.ZipInfo("link.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr(link, str(save_image(tmp_path / "outside.png", IMAGE_PIXELS)))
    with pytest.raises(InputError, match="not a PNG"):
        lobule.read(tmp_path / "in.zip")


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.nrrd", "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\nData File: {}\n\n"),
        ("a.nrrd", "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\ndatafile: {}\n"),
        ("a.mha", "NDims = 3\nDimSize = 2 2 2\nElementType = MET_UCHAR\nElementDataFile = {}\n"),
    ],
)
def test_header_cannot_name_another_file(tmp_path, name, header):
    (tmp_path / "outside").write_bytes(bytes(8))
    with pytest.raises(InputError, match="names another file"):
        lobule.read(write_zip(tmp_path / "in.zip", {name: header.format(tmp_path / "outside")}))


def test_video_decoder_rejects_playlist(tmp_path):
    write_video(tmp_path / "outside.mpg")
    playlist = f"ffconcat version 1.0\nfile {tmp_path}/outside.mpg\n".encode()
    (tmp_path / "a.dcm").write_bytes(as_bytes(create_encapsulated_dataset(playlist, uid.MPEG2MPML, 2)))
    with pytest.raises(InputError, match="its video is not"):
        lobule.read(tmp_path / "a.dcm")


@pytest.mark.parametrize("name", ["model.onnx", "card.json"])
def test_link_out_of_a_model_is_refused(tmp_path, model, name):
    (model / name).symlink_to((model / name).rename(tmp_path / name))
    with pytest.raises(ModelError, match="leads out of the model"):
        lobule.load_model(model)


def test_load_model_accepts_symlinked_directory(tmp_path, model):
    (tmp_path / "latest").symlink_to(model)
    assert lobule.analyze(IMAGE, model=tmp_path / "latest").lesions


@pytest.mark.parametrize("name", ["../model.onnx", "{}/model.onnx", "a\\..\\..\\model.onnx"])
def test_card_names_only_its_own_files(tmp_path, model, name):
    shutil.copy(model / "model.onnx", tmp_path)
    update_card(model, lambda card: card["stages"][0].update(graphs=[name.format(tmp_path)]))
    with pytest.raises(ModelError, match=r"graphs\.0"):
        lobule.load_model(model)


def test_external_weights_are_refused(tmp_path, model, monkeypatch):
    # ONNX Runtime would look for them in the working directory.
    onnx.save(
        onnx.load(model / "model.onnx"),
        tmp_path / "model.onnx",
        save_as_external_data=True,
        size_threshold=256,
    )
    shutil.copy(tmp_path / "model.onnx", model)
    update_graph_checksum(model)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="cannot be read as an ONNX model"):
        lobule.analyze(IMAGE, model=model)


def test_invalid_onnx_graph_raises_model_error(model):
    (model / "model.onnx").write_bytes(np.arange(99).tobytes())
    update_graph_checksum(model)
    with pytest.raises(ModelError, match="cannot be read as an ONNX model"):
        lobule.analyze(IMAGE, model=model)


@pytest.mark.parametrize("case", ["..", "../x", "..\\x", "{}/x", "C:x", "x" * 300])
def test_case_name_cannot_escape_the_output_directory(tmp_path, run, case):
    (tmp_path / "m.csv").write_text(f"case,image\n{case.format(tmp_path)},{IMAGE}\n")
    result = run("analyze", tmp_path / "m.csv", "-o", tmp_path / "out")
    assert result.status == 2 and "cannot be a file name" in result.err
    assert {path.name for path in tmp_path.iterdir()} <= {"m.csv", "out"}


@pytest.mark.parametrize("case", ["cohort.csv", "index.html"])
def test_case_name_cannot_replace_a_table(tmp_path, run, model, case):
    (tmp_path / "m.csv").write_text(f"case,image\n{case},{IMAGE}\n")
    result = run("analyze", tmp_path / "m.csv", "--model", model, "-o", tmp_path / "out")
    assert result.status == 2 and not (tmp_path / "out" / case).is_dir(), result.err
