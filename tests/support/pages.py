"""Extracting and running the commands in the manual."""

import re
import shlex
from pathlib import Path

from lobule.cli.app import main

ROOT = Path(__file__).parents[2]


def read_code_blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def split_command_lines(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


def run_tutorial(name, extra_options=()):
    """Run a tutorial in the current directory. `extra_options` maps a command's prefix to more options."""
    for language, block in read_code_blocks(ROOT / "docs/tutorials" / name):
        if language == "python":
            exec(block, {})
            continue
        for program, *words in split_command_lines(block):
            assert program == "lobule"
            matching_options = [
                options
                for prefix, options in dict(extra_options).items()
                if " ".join(words).startswith(prefix)
            ]
            try:
                main(words + " ".join(matching_options).split())
            except SystemExit as exit:
                assert exit.code == 0, words
