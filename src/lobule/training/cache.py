"""The array cache: each manifest row's preprocessed samples, in one memory-mapped file.

Reads return copies, so no array refers to the mapping and `close` always releases it. Windows cannot delete
a mapped file, and the cache holds patients' images.
"""

import hashlib
import json
import math
import mmap
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lobule.core.errors import OutputError
from lobule.core.grid import Array
from lobule.core.parallel import get_core_count, map_ordered
from lobule.datasets.manifest import ManifestRow
from lobule.io.output_directory import stage_output

CACHE_DIRECTORY = ".lobule-cache"
INDEX_FILE = "index.json"
ARRAYS_FILE = "arrays.bin"
ALIGNMENT_BYTES = 64
MAX_WRITER_THREADS = 4  # Each thread holds a whole study in memory.


@dataclass(frozen=True, eq=False)
class Sample:
    """Arrays to cache, by name, with JSON-serializable metadata."""

    arrays: Mapping[str, Array]
    metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class CachedArray:
    """An array on disk. Indexing it copies the selection into memory; `array[...]` copies all of it."""

    mapping: mmap.mmap
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Array:
        count = math.prod(self.shape)
        # One expression, so that no traceback can keep a view of the mapping alive.
        return np.array(
            np.frombuffer(self.mapping, self.dtype, count, self.offset).reshape(self.shape)[index]
        )


@dataclass(frozen=True, eq=False)
class CachedSample:
    """A cached `Sample`, and the row that it came from."""

    arrays: Mapping[str, CachedArray]
    metadata: Mapping[str, Any]
    row_index: int
    sample_index: int  # Within its row.
    patient: str
    site: str
    is_validation: bool
    sha256: str  # Of the arrays' bytes.


class ArrayCache:
    """An open cache directory. `samples` lists training samples first, in manifest order."""

    def __init__(self, directory: Path) -> None:
        self._index_bytes = (directory / INDEX_FILE).read_bytes()
        with (directory / ARRAYS_FILE).open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.samples: list[CachedSample] = []
        for record in json.loads(self._index_bytes):
            arrays = {
                name: CachedArray(self._mapping, offset, dtype, tuple(shape))
                for name, (offset, dtype, shape) in record.pop("arrays").items()
            }
            self.samples.append(CachedSample(arrays, **record))

    def select_samples(self, validation: bool) -> list[CachedSample]:
        """Return the validation samples if `validation` is true, else the training samples."""
        return [sample for sample in self.samples if sample.is_validation == validation]

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 digest of the arrays, the metadata and the split."""
        return hashlib.sha256(self._index_bytes).hexdigest()

    def close(self) -> None:
        """Unmap the file. Later reads raise ValueError."""
        self._mapping.close()


def write_cache(
    directory: Path,
    training_rows: Sequence[ManifestRow],
    validation_rows: Sequence[ManifestRow],
    prepare_samples: Callable[[ManifestRow], Iterable[Sample]],
) -> None:
    """Prepare every row and write the cache, unless `directory` already holds a complete one.

    Args:
        directory: The cache's directory. Its name must identify the rows and their preprocessing.
        training_rows: The rows to train on.
        validation_rows: The rows to validate on.
        prepare_samples: Returns a row's samples. It is called from several threads.
    """
    if (directory / INDEX_FILE).exists():
        return
    rows = [*training_rows, *validation_rows]
    thread_count = min(get_core_count(), MAX_WRITER_THREADS)
    records = []
    with stage_output(directory, last=INDEX_FILE) as staging_directory:
        with (staging_directory / ARRAYS_FILE).open("wb") as file:
            samples_by_row = map_ordered(lambda row: list(prepare_samples(row)), rows, thread_count)
            for row_index, (row, samples) in enumerate(zip(rows, samples_by_row, strict=True)):
                for sample_index, sample in enumerate(samples):
                    digest, locations = hashlib.sha256(), {}
                    for name, array in sample.arrays.items():
                        file.write(bytes(-file.tell() % ALIGNMENT_BYTES))
                        locations[name] = (file.tell(), array.dtype.str, array.shape)
                        content = np.ascontiguousarray(array).data
                        file.write(content)
                        digest.update(content)
                    records.append(
                        {
                            "arrays": locations,
                            "metadata": sample.metadata,
                            "row_index": row_index,
                            "sample_index": sample_index,
                            "patient": row.patient,
                            "site": row.site,
                            "is_validation": row_index >= len(training_rows),
                            "sha256": digest.hexdigest(),
                        }
                    )
            file.write(b"\0")  # An empty file cannot be mapped.
        (staging_directory / INDEX_FILE).write_text(json.dumps(records), "utf-8")


def remove_cache(directory: Path) -> None:
    """Delete a cache directory, if it exists. Every `ArrayCache` in it must be closed.

    Raises:
        OutputError: The directory could not be deleted, so patients' images remain in it.
    """
    if not directory.exists():
        return
    try:
        shutil.rmtree(directory)
    except OSError as error:
        raise OutputError(
            f"cannot delete the training cache ({error.strerror}); it contains patients' images, "
            "so delete it before sharing the model",
            directory,
        ) from error
