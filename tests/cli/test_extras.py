"""An installation without the optional dependencies."""

import subprocess
import sys

PROGRAM = """
import pydoc, sys
for name in ("torch", "requests"):
    sys.modules[name] = None
import lobule
from lobule import *
from lobule.cli.app import main

assert "analyze" in pydoc.render_doc(lobule)
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as exit:
        print(exit.code)
"""


def test_each_command_names_the_extra_that_it_needs(tmp_path):
    for name in ("findings.json", "sr.dcm"):
        (tmp_path / name).touch()
    commands = {
        "train a b -o c": "train",
        "explain a b -o c": "train",
        "import-nnunet a -o c": "train",
        "send . --to http://127.0.0.1:1": "pacs",
    }
    program = [sys.executable, "-c", PROGRAM, *commands]
    result = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["2"] * len(commands)
    for line, extra in zip(result.stderr.splitlines(), commands.values(), strict=True):
        assert line.endswith(f'-m pip install "lobule[{extra}]"')
