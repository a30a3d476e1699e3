"""The tutorials, the documented commands and the generated reference."""

import json
import os
import runpy
import subprocess
import sys

import typer
from support.pages import ROOT, read_code_blocks, run_tutorial, split_command_lines
from support.synthetic import read_csv

from lobule.cli.app import create_app

SMALL_DATASET = {"simulate": "--count 12"}
WITHOUT_PYTORCH_OR_NETWORK = f"""
import sys
sys.modules["torch"] = None
def guard(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(guard)
sys.path.append({os.fspath(ROOT / "tests")!r})
from support.pages import run_tutorial
run_tutorial("analyze.md")
"""


def test_analysis_tutorial_runs_without_pytorch_or_network(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_PYTORCH_OR_NETWORK], cwd=tmp_path, check=True)
    counts = {row["case"]: row["lesions"] for row in read_csv(tmp_path / "demo/cohort.csv")}
    assert counts == {
        "simulated-mass": "1",
        "simulated-screenshot": "1",
        "simulated-normal": "0",
        "simulated-mri": "1",
    }
    rows = read_csv(tmp_path / "out/cohort.csv")
    assert [(row["unit"], row["supplied"]) for row in rows] == [("mm", ""), ("mm", "lesions")]
    assert (tmp_path / "one-study/seg.dcm").exists()


def test_training_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_tutorial("train.md", SMALL_DATASET | {"train": "--minutes 0.02"})
    assert json.loads((tmp_path / "before/summary.json").read_text())["groups"]["all"]["dice"]["mean"] > 0.8
    arms = {row["arm"] for row in read_csv(tmp_path / "comparison/scores.csv")}
    assert arms == {"ultrasound-lesion", "my-model", "trivial baseline"}
    findings = json.loads((tmp_path / "out/sim-0002/findings.json").read_text())
    assert findings["provenance"]["models"]["ultrasound-lesion"]["name"] == "my-model"
    assert len(findings["lesions"]) == 1


def test_reproduction_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny = " ".join(f"--set stages.*.{setting}" for setting in ("network.width=0.06", "optimisation.steps=2"))
    run_tutorial("reproduce.md", SMALL_DATASET | {"compare": tiny})
    arms = {row["arm"] for row in read_csv(tmp_path / "small/scores.csv")}
    assert arms == {"Res-SCAB U-Net", "FCN", "M-Net", "trivial baseline"}
    assert len(list(tmp_path.glob("inside/*.png"))) > 2


def test_reference_pages_are_current():
    for path, content in runpy.run_path(ROOT / "scripts/write_reference.py")["render_pages"]().items():
        assert path.read_text(encoding="utf-8") == content, "run `make docs`"


def test_documented_commands_parse():
    pages, root = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")], typer.main.get_command(create_app())
    shell = [block for page in pages for language, block in read_code_blocks(page) if language == "sh"]
    command_lines = [
        line[1:]
        for block in shell
        for line in split_command_lines(block)
        if line and line[0].endswith("lobule")
    ]
    assert len(command_lines) > 40
    for words in command_lines:
        command = root
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        # Stop at a shell expansion or redirection.
        end = next((i for i, word in enumerate(words) if word.startswith(("$(", "$small", ">"))), None)
        command.make_context("lobule", words[:end])
