"""Detecting changes to a file from its metadata."""

from contextlib import suppress
from zipfile import BadZipFile

from lobule.io.sources import Source


def get_file_state(source: Source) -> object:
    """Return metadata that changes whenever the file does, or None if the file is missing."""
    with suppress(OSError, KeyError, BadZipFile):
        if source.member is not None:
            member = source.archive.getinfo(source.member)
            return source.member, member.file_size, member.CRC
        # `cp -p` and tar preserve st_mtime, but not st_ctime.
        status = source.path.stat()
        return source.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
