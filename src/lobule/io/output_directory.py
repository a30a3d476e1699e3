"""Writing results atomically, and refusing to overwrite files that belong to other work."""

import errno
import json
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from lobule.core.errors import OutputError
from lobule.core.formats import require_format

LOCK_FILE = ".lock"
TEMPORARY_PREFIX = ".lobule-"
TEMPORARY_PATTERN = TEMPORARY_PREFIX + "[0-9a-f]" * 12
DEFAULT_ADVICE = "choose another directory"
OVERWRITE_ADVICE = f"{DEFAULT_ADVICE}, or use --overwrite (overwrite=True)"


def remove_temporaries(directory: Path) -> None:
    """Remove the temporary files and staging directories that a killed process left in `directory`."""
    for path in directory.glob(TEMPORARY_PATTERN):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its write lock, which the operating system releases if the process dies.

    Raises:
        OutputError: Another process holds the lock, or the disk becomes full.
    """
    from filelock import FileLock, Timeout

    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / LOCK_FILE, timeout=0):
            remove_temporaries(directory)
            yield
    except Timeout as error:
        cause = "another run is writing here; wait for it, or choose another directory"
        raise OutputError(cause, directory) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = (
            f"cannot be written ({error.strerror}); finished cases are kept, so make room and run this again"
        )
        raise OutputError(cause, directory) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, so that readers see either the old file or the whole new one."""
    temporary_path = _create_temporary_path(path.parent)
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_overwrite(
    directory: Path, record_name: str, expected: Mapping[str, object], other_names: Iterable[str] = ()
) -> None:
    """Check that writing to `directory` replaces only an earlier run of the same work.

    Args:
        directory: The output directory.
        record_name: The JSON file that identifies the work.
        expected: The values that this file has for the same work.
        other_names: The other files that will be written.

    Raises:
        OutputError: One of the files exists, and the record is missing or differs from `expected`.
    """
    detail = ""
    with suppress(OSError, ValueError, AttributeError):
        stored = json.loads((directory / record_name).read_bytes())
        if isinstance(format_number := expected.get("format"), int):
            require_format(stored, record_name, format_number, directory, OutputError)
        differing_keys = [key for key, value in expected.items() if stored.get(key) != value]
        if not differing_keys:
            return
        detail = f", with another '{differing_keys[0]}'"
    require_absent_files(directory, [record_name, *other_names], f"the results of something else{detail}")


def require_absent_files(
    directory: Path, names: Iterable[str], description: str, advice: str = OVERWRITE_ADVICE
) -> None:
    """Check that `directory` has none of the files `names`.

    Args:
        directory: The output directory.
        names: The files that mark earlier work, or that will be written.
        description: What such a file belongs to, for the error message, such as "a model".
        advice: The end of the error message.

    Raises:
        OutputError: One of the files exists.
    """
    for name in names:
        if (directory / name).is_file():
            raise OutputError(f"already holds {description} ({name}); {advice}", directory)


def require_empty_directory(directory: Path, advice: str = DEFAULT_ADVICE) -> None:
    """Raise OutputError, ending in `advice`, unless `directory` is absent or empty."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise OutputError(f"is not empty; {advice}", directory)


@contextmanager
def stage_output(directory: Path, last: str, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty directory whose files move into `directory` once the block has succeeded.

    Args:
        directory: The output directory. Files that are not named or written again are left as they are.
        last: The file that marks a complete result, and so moves last.
        outdated: Files to delete unless they are written again.
    """
    exists = directory.is_dir()
    stage = _create_temporary_path(directory if exists else directory.parent)
    stage.mkdir(parents=True)
    try:
        yield stage
        if not exists:
            stage.rename(directory)
            return
        names = sorted((file.name for file in stage.iterdir()), key=lambda name: name == last)
        for name in set(outdated) - set(names):
            (directory / name).unlink(missing_ok=True)
        for name in names:
            (stage / name).replace(directory / name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _create_temporary_path(directory: Path) -> Path:
    # tempfile is not used: the result would keep its owner-only permissions on servers that groups share.
    return directory / f"{TEMPORARY_PREFIX}{secrets.token_hex(6)}"
