"""Opening zip members in place, within a memory bound."""

import bz2
import copy
import io
import lzma
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import IO

from lobule.core.errors import InputError
from lobule.core.limits import BUFFERED_MEMBER_BYTES


def open_archive(path: Path) -> zipfile.ZipFile:
    """Return the zip at `path`, opened once for as long as it is unchanged."""
    return _open_cached_archive(path, path.stat().st_ctime_ns)


@lru_cache(maxsize=4)
def _open_cached_archive(path: Path, change_time_ns: int) -> zipfile.ZipFile:
    """Cached, or each member would cost a read of the index. The cache is small, as cohorts have many."""
    return zipfile.ZipFile(path)


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open the member `name` for reading.

    `zipfile` bounds the output of deflate, but decompresses bzip2 and LZMA input whole, whatever size the
    member states. Those are decompressed here, up to the stated size.

    Raises:
        InputError: A bzip2 or LZMA member exceeds `BUFFERED_MEMBER_BYTES`, or differs from its header.
    """
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        return archive.open(member)
    BUFFERED_MEMBER_BYTES.require(max(member.file_size, member.compress_size))
    # Described as stored and without a checksum, the member reads as its compressed bytes.
    stored = copy.copy(member)
    stored.compress_type = zipfile.ZIP_STORED
    stored.file_size = member.compress_size
    del stored.CRC
    data = archive.read(stored)
    if member.compress_type == zipfile.ZIP_BZIP2:
        content = bz2.BZ2Decompressor().decompress(data, member.file_size + 1)
    else:
        # Four bytes of version and length precede the five of properties. The .lzma format adds a size.
        unknown_size = b"\xff" * 8
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=BUFFERED_MEMBER_BYTES.maximum)
        content = decompressor.decompress(data[4:9] + unknown_size + data[9:], member.file_size)
    if len(content) != member.file_size or zlib.crc32(content) != member.CRC:
        raise InputError(
            f"does not unpack to the {member.file_size:,} bytes and checksum that its zip states"
        )
    return io.BytesIO(content)
