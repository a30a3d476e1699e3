"""The correction history of a case, in CASE/corrections/.

A revision is a snapshot of findings.json and the masks, not an edit to replay: another model would number the
lesions differently. The last revision is the case's current state, from which its other files are derived.
Replacing history.json is the only commit point, so a killed process leaves either the old or the new state.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lobule.analysis.case_files import FINDINGS_FILE, MASK_FILES
from lobule.core.errors import OutputError, wrap_read_errors
from lobule.core.formats import require_format
from lobule.io.output_directory import write_atomically
from lobule.models.store import compute_checksum

CORRECTIONS_DIRECTORY = "corrections"
HISTORY_FILE = "history.json"
HISTORY_FORMAT = 1
REVISIONS_DIRECTORY = "revisions"
ORIGINALS_DIRECTORY = "originals"
SNAPSHOT_FILES = (FINDINGS_FILE, *MASK_FILES)

Snapshot = Mapping[str, bytes]  # the content of `SNAPSHOT_FILES`, by file name


@dataclass(frozen=True)
class Revision:
    """One state of a case.

    Attributes:
        description: The corrections that produced it from the previous revision.
        request: The checksum of their `CorrectionRequest`, if they came from one.
        settings: `RunRecord.settings` of its measurements.
        options: `RunRecord.options` of its measurements.
        checksums: The checksum of each file of its snapshot.
    """

    description: str
    request: str = ""
    settings: str = ""
    options: dict[str, Any] | None = None
    checksums: dict[str, str] = field(default_factory=dict)


class CorrectionHistory:
    """The revisions of the case in `case_directory`, oldest first; empty if it has no corrections.

    Raises:
        OutputError: history.json is corrupt or has a later format.
    """

    def __init__(self, case_directory: Path) -> None:
        self._directory = case_directory / CORRECTIONS_DIRECTORY
        self.revisions: list[Revision] = []
        if (path := self._directory / HISTORY_FILE).is_file():
            with wrap_read_errors(path, "a correction history", OutputError):
                stored = json.loads(path.read_bytes())
                require_format(stored, "correction history", HISTORY_FORMAT, path, OutputError)
                self.revisions = [Revision(**revision) for revision in stored["revisions"]]

    def read_snapshot(self, index: int = -1) -> Snapshot:
        """Return the snapshot of the revision at `index`.

        Raises:
            OutputError: One of its files is missing.
        """
        checksums = self.revisions[index].checksums
        with wrap_read_errors(self._directory, "a correction history", OutputError):
            return {
                name: self._get_path(name, checksums[name]).read_bytes()
                for name in SNAPSHOT_FILES
                if name in checksums
            }

    def commit_revision(self, revision: Revision, snapshot: Snapshot, drop_count: int = 0) -> None:
        """Append `revision` with `snapshot`, in place of the last `drop_count` revisions."""
        checksums = {name: compute_checksum(content) for name, content in snapshot.items()}
        (self._directory / REVISIONS_DIRECTORY).mkdir(parents=True, exist_ok=True)
        for name, content in snapshot.items():
            if not (path := self._get_path(name, checksums[name])).exists():
                write_atomically(path, content)
        revisions = [
            *self.revisions[: len(self.revisions) - drop_count],
            replace(revision, checksums=checksums),
        ]
        stored = {"format": HISTORY_FORMAT, "revisions": [asdict(entry) for entry in revisions]}
        write_atomically(self._directory / HISTORY_FILE, json.dumps(stored, indent=2).encode())
        self.revisions = revisions
        if drop_count:
            self._delete_unreferenced_files()

    def delete_revisions(self) -> None:
        """Delete the history. The copies that `copy_original` made remain."""
        if not self.revisions:
            return
        (self._directory / HISTORY_FILE).unlink()
        self.revisions = []
        shutil.rmtree(self._directory / REVISIONS_DIRECTORY, ignore_errors=True)
        with suppress(OSError):
            self._directory.rmdir()

    def copy_original(self, name: str, content: bytes) -> None:
        """Keep a copy of the user's file `name`, which is about to be replaced."""
        directory = self._directory / ORIGINALS_DIRECTORY
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(directory / f"{compute_checksum(content)[:16]}-{name}", content)

    def _get_path(self, name: str, checksum: str) -> Path:
        return self._directory / REVISIONS_DIRECTORY / f"{int(checksum[:16], 16):016x}-{name}"

    def _delete_unreferenced_files(self) -> None:
        referenced = {
            self._get_path(name, checksum)
            for revision in self.revisions
            for name, checksum in revision.checksums.items()
        }
        for path in (self._directory / REVISIONS_DIRECTORY).iterdir():
            if path not in referenced and path.is_file():
                path.unlink()


def select_snapshot(files: Mapping[str, bytes]) -> Snapshot:
    """Return the entries of `files` that belong to a snapshot."""
    return {name: files[name] for name in SNAPSHOT_FILES if name in files}


@contextmanager
def unpack_snapshot(snapshot: Snapshot) -> Iterator[Path]:
    """Yield a temporary case directory that holds `snapshot`."""
    with TemporaryDirectory(prefix="lobule-") as directory:
        for name, content in snapshot.items():
            Path(directory, name).write_bytes(content)
        yield Path(directory)
