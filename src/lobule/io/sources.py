"""Input files, on disk or in a zip."""

import hashlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Literal

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.limits import FILE_BYTES, FILES, ZIP_BYTES, Limit
from lobule.io.archives import open_archive, open_member

Format = Literal["raster", "nifti", "itk", "dicom"]

SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"), "raster"),
    **dict.fromkeys((".nii.gz", ".nii"), "nifti"),
    **dict.fromkeys((".nrrd", ".mha"), "itk"),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "dicom"),
}
UNKNOWN_FORMAT = "not a DICOM, PNG, JPEG, BMP, TIFF, NIfTI, NRRD or MHA file"


@dataclass(frozen=True)
class Source:
    """A file on disk, or `member` of the zip at `path`. Archives are read in place, never unpacked."""

    path: Path
    member: str | None = None

    @property
    def archive(self) -> zipfile.ZipFile:
        """The zip at `path`."""
        return open_archive(self.path)

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}/{self.member}"

    @property
    def name(self) -> str:
        """The file name without its directory."""
        return self.path.name if self.member is None else PurePosixPath(self.member).name

    @property
    def parent(self) -> Path:
        """Its directory. A member's stays within the zip, even if its name is absolute or has '..'."""
        parts = PurePosixPath((self.member or "").lstrip("/")).parts
        return self.path.joinpath(*("__" if part == ".." else part for part in parts)).parent

    @property
    def suffix(self) -> str:
        """The extension in lower case if it is in `SUFFIXES`, or else empty."""
        name = self.name.lower()
        return next((suffix for suffix in SUFFIXES if name.endswith(suffix)), "")

    @property
    def stem(self) -> str:
        """`name` without `suffix`."""
        return self.name[: len(self.name) - len(self.suffix)]

    def open(self) -> IO[bytes]:
        """Open the file for reading. Raises `InputError` if it exceeds a size limit."""
        FILE_BYTES.require(self.get_size(), self)
        if self.member is None:
            return self.path.open("rb")
        return open_member(self.archive, self.member)

    def get_size(self) -> int:
        """Return the size in bytes; for a member, the unpacked size that its zip states."""
        if self.member is None:
            return self.path.stat().st_size
        return self.archive.getinfo(self.member).file_size

    def find_sibling(self, name: str) -> "Source | None":
        """Return the file called `name` in the same directory, if it exists."""
        if self.member is None:
            return Source(self.parent / name) if (self.parent / name).is_file() else None
        member = self.member.removesuffix(self.name) + name
        try:
            self.archive.getinfo(member)
        except KeyError:
            return None
        return Source(self.path, member)

    def read_bytes(self, limit: Limit = FILE_BYTES) -> bytes:
        """Return the content. Raises `InputError` if its size exceeds `limit`."""
        size = self.get_size()
        limit.require(size, self)
        with self.open() as stream:
            return stream.read(size)  # A zip member may unpack to more than it states.

    def compute_checksum(self) -> str:
        """Return the SHA-256 of the content."""
        with wrap_read_errors(self, "a file"), self.open() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]

    def detect_format(self) -> Format | None:
        """Return the format, or None. The content decides first, because DICOM files have any name."""
        with wrap_read_errors(self, "a file"), self.open() as stream:
            start = stream.read(132)
        if start[128:] == b"DICM":
            return "dicom"
        if self.suffix:
            return SUFFIXES[self.suffix]
        # Old exports have no preamble and begin at once with an early element of group 0002 or 0008.
        return "dicom" if start[:2] in (b"\x02\x00", b"\x08\x00") and start[3:4] == b"\x00" else None

    @contextmanager
    def as_local_path(self) -> Iterator[Path]:
        """Yield a path on disk, for libraries that take no stream. A zip member is copied."""
        if self.member is None:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as directory:
            copy = Path(directory) / f"member{self.suffix}"
            with self.open() as stream, copy.open("wb") as target:
                shutil.copyfileobj(stream, target)
            yield copy


def walk_sources(
    path: Path, skip: Callable[[Path], bool] = lambda directory: False
) -> Iterator[Source | InputError]:
    """Yield every file at or under `path` in a stable order, and an error for each that cannot be listed.

    Hidden files are omitted, and so are directories for which `skip` is true.

    Raises:
        InputError: `path` does not exist, or holds too many files.
    """
    if not path.exists():
        raise InputError("no such file or folder", path)
    if not path.is_dir():
        yield from _expand_file(path)
        return
    errors: list[OSError] = []
    visited = set()
    file_count = 0
    for name, subdirectories, files in os.walk(path, onerror=errors.append, followlinks=True):
        directory = Path(name)
        resolved = directory.resolve()
        if resolved in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(
            child for child in subdirectories if not _is_hidden(child) and not skip(directory / child)
        )
        file_count += len(files)
        FILES.require(file_count, path)
        for file in sorted(files):
            if not _is_hidden(file):
                yield from _expand_file(directory / file)
    for error in errors:
        yield InputError(f"the directory cannot be listed ({error.strerror})", error.filename)


def _is_hidden(name: str) -> bool:
    return name == "__MACOSX" or (name.startswith(".") and name not in (".", ".."))


def _expand_file(path: Path) -> Iterator[Source | InputError]:
    """Yield the file `path`, or its members if it is a zip."""
    if not path.is_file():
        yield InputError("not a regular file; it may be a broken link", path)
    elif not path.name.lower().endswith(".zip"):
        yield Source(path)
    else:
        try:
            with wrap_read_errors(path, "a zip"):
                archive = Source(path).archive
                FILES.require(len(archive.infolist()))
                ZIP_BYTES.require(sum(member.file_size for member in archive.infolist()))
        except InputError as error:
            yield error
            return
        for member in sorted(set(archive.namelist())):
            if member.lower().endswith(".zip"):
                yield InputError("a zip inside a zip is not opened; unpack the outer one", f"{path}/{member}")
            elif not member.endswith("/") and not any(map(_is_hidden, member.split("/"))):
                yield Source(path, member)
