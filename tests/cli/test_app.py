import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from lobule.cli.app import create_app


def test_typer_lower_bound_supports_current_click():
    """Typer before 0.16 raises TypeError for --help with Click 8.2 and later."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (requirement,) = [text for text in project["dependencies"] if text.startswith("typer>=")]
    assert tuple(map(int, requirement.removeprefix("typer>=").split("."))) >= (0, 16)


@pytest.mark.parametrize("name", typer.main.get_command(create_app()).commands)
def test_every_command_prints_help(run, name):
    result = run(name, "--help")
    assert result.status == 0
    assert result.out.startswith(f"Usage: lobule {name}")


def test_process_flushes_output_runs_exit_handlers_and_keeps_status():
    program = (
        "import atexit, sys; from lobule.cli import app;"
        "app.main = lambda: (atexit.register(print, 'handler', end=''), sys.exit(3)); app.run_process()"
    )
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout) == (3, "handler")
