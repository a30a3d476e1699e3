"""Listing the files of an input, without Lobule's own results."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath

from lobule.analysis.case_files import FINDINGS_FILE, OUTPUT_FILES
from lobule.cohort.corrections import (
    CORRECTIONS_DIRECTORY,
    HISTORY_FILE,
    ORIGINALS_DIRECTORY,
    REVISIONS_DIRECTORY,
)
from lobule.cohort.run_log import RUN_LOG_FILE
from lobule.cohort.tables import COHORT_FILES, FEATURES_FILE
from lobule.core.errors import InputError
from lobule.io.sources import Source, walk_sources

REGION_FILE = "region.nii.gz"  # written by `lobule change`
CASE_FILES = {*OUTPUT_FILES, FEATURES_FILE, REGION_FILE}


def parse_source(path: Path) -> Source:
    """Invert `str(source)`: a path that continues past a zip file names a member of it."""
    for parent in path.parents:
        if parent.suffix.lower() == ".zip" and parent.is_file():
            return Source(parent, path.relative_to(parent).as_posix())
    return Source(path)


def list_input_files(path: Path, output_directory: Path | None) -> Iterator[Source | InputError]:
    """Yield each file at or under `path` that Lobule did not write, and an error for each unreadable one.

    Args:
        path: A file, directory or zip, or a path within a zip.
        output_directory: If it lies under `path`, its case directories are skipped entirely.

    Raises:
        InputError: `path` does not exist.
    """
    root = parse_source(path)
    is_findings_file = lru_cache(maxsize=64)(_is_findings_file)
    results_directory = output_directory.resolve() if output_directory else None
    if results_directory == path.resolve():
        results_directory = None  # A case directory may then be an input directory too.

    def is_case_directory(directory: Path) -> bool:
        findings_path = directory / FINDINGS_FILE
        return (
            findings_path.exists()
            and directory.parent.resolve() == results_directory
            and is_findings_file(Source(findings_path))
        )

    has_entries = False
    for entry in walk_sources(root.path, is_case_directory):
        name = entry.source or "" if isinstance(entry, InputError) else str(entry)
        if root.member is not None and not f"{name}/".startswith(f"{root}/") and name != str(root.path):
            continue
        has_entries = True
        if isinstance(entry, InputError) or entry == root:
            yield entry
        elif entry.name in COHORT_FILES and (entry.parent / RUN_LOG_FILE).exists():
            continue
        elif (depth := _get_depth_in_case(entry)) is None or not is_findings_file(
            _locate_findings(entry, depth)
        ):
            yield entry
    if root.member is not None and not has_entries:
        raise InputError("no such file or directory in the zip", path)


def _get_depth_in_case(source: Source) -> int | None:
    """Return the depth of `source` below its case directory, if it has the name of a result."""
    if source.name in CASE_FILES:
        return 0
    if CORRECTIONS_DIRECTORY not in str(source):
        return None
    parts = Path(str(source)).parts
    if parts[-2:] == (CORRECTIONS_DIRECTORY, HISTORY_FILE):
        return 1
    stores = [(CORRECTIONS_DIRECTORY, name) for name in (REVISIONS_DIRECTORY, ORIGINALS_DIRECTORY)]
    return 2 if parts[-3:-1] in stores else None


def _locate_findings(source: Source, depth: int) -> Source:
    if source.member is None:
        return Source(source.path.parents[depth] / FINDINGS_FILE)
    return Source(source.path, str(PurePosixPath(source.member).parents[depth] / FINDINGS_FILE))


def _is_findings_file(source: Source) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError, InputError):
        return "input_sha256" in json.loads(source.read_bytes())["provenance"]
    return False
