"""Reading text and TOML files that people write by hand."""

import re
import tomllib
from pathlib import Path
from typing import Any

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.limits import TEXT_BYTES


def read_text(path: Path) -> str:
    """Read UTF-8, with or without a byte-order mark. Raise InputError for any other encoding."""
    TEXT_BYTES.require(path.stat().st_size, path)
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"line {line} is not UTF-8, and may be UTF-16 or a Windows code page; save the file as UTF-8 "
            "(in Excel, as 'CSV UTF-8' or xlsx)",
            path,
        ) from None


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file. Raise InputError, quoting the line, for a syntax error."""
    with wrap_read_errors(path, "TOML"):
        text = read_text(path)
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            if not (match := re.search(r"at line (\d+)", str(error))):
                raise
            line = text.split("\n")[int(match[1]) - 1].strip()
            raise InputError(f"not valid TOML: {error}, in {line[:80]!r}{_suggest_fix(line)}") from None


def _suggest_fix(line: str) -> str:
    if "\\" in line:
        return "; write a Windows path with / or within single quotes"
    return "; write decimals with a point" if re.search(r"=\s*-?\d+,\d", line) else ""
