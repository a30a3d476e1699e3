"""Helpers for the readers of all layouts."""

import os
import re
from pathlib import Path

from lobule.datasets.parser import Cells
from lobule.io.tables.reader import read_table

# The split of cases without a usable published mask. They are predicted, but never trained on or scored.
UNLABELED_SPLIT = "unlabelled"


class DirectoryListing:
    """A directory's entries, looked up in any letter case, which varies within one download."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with os.scandir(path) as entries:
                is_directory = {entry.name: entry.is_dir() for entry in entries}
        except OSError:
            is_directory = {}
        names = sorted(name for name in is_directory if not name.startswith((".", "__MACOSX", "~$")))
        self.names = {name.lower(): name for name in names}
        self.subdirectories = [path / name for name in names if is_directory[name]]

    def __contains__(self, name: str) -> bool:
        return name.lower() in self.names

    def __truediv__(self, name: str) -> Path:
        """Return the path as it is spelled on disk or, for an absent entry, as given."""
        return self.path / self.names.get(name.lower(), name)

    def match_names(self, pattern: str) -> list[re.Match[str]]:
        """Return the full, case-insensitive matches of `pattern` among the entries."""
        return [match for name in self.names.values() if (match := re.fullmatch(pattern, name, re.I))]


def read_keyed_table(path: Path, key: str) -> dict[str, Cells]:
    """Read a publisher's table, indexed by its column `key`. Column names and keys are in lower case."""
    rows = ({name.lower(): cell for name, cell in row.items()} for _, row in read_table(path, key))
    return {row[key].lower(): row for row in rows}
