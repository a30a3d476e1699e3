"""Zip members that `zipfile` would decompress without a bound."""

import struct
import tracemalloc
import zipfile

import pytest

from lobule.core.errors import InputError
from lobule.io.sources import Source

pytestmark = pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA], ids=["bzip2", "lzma"])


def write_archive(path, content, method, stated_size=None):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("member", content)
    if stated_size is not None:
        data = bytearray(path.read_bytes())
        struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, stated_size)
        path.write_bytes(data)
    return Source(path, "member")


def test_open_reads_valid_member(tmp_path, method):
    content = bytes(range(256)) * 100
    assert write_archive(tmp_path / "valid.zip", content, method).read_bytes() == content


@pytest.mark.parametrize(("stated_size", "cause"), [(1000, "does not unpack"), (2_000_000_000, "limit")])
def test_open_refuses_bomb_within_bounded_memory(tmp_path, method, stated_size, cause):
    size = 24_000_000
    source = write_archive(tmp_path / "bomb.zip", bytes(size), method, stated_size)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            source.detect_format()
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()
