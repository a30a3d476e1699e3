"""An index of the study that each of a cohort's DICOM files belongs to.

An archive can have millions of files, so their headers are not retained. Files are indexed in batches, and
each batch's result is stored under its files' sizes and times, so that a rerun reads no header.
"""

import json
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from lobule.cohort.checksums import hash_value
from lobule.cohort.process_pool import ProcessPool
from lobule.core.errors import InputError
from lobule.core.parallel import get_core_count, map_ordered
from lobule.core.version import __version__
from lobule.io.file_state import get_file_state
from lobule.io.output_directory import write_atomically
from lobule.io.sources import Format, Source

if TYPE_CHECKING:
    from lobule.io.dicom.headers import Header

INDEX_FILE = ".survey.jsonl"
INDEX_FORMAT = 1
BATCH_SIZE = 2000  # files
MAX_CACHED_FILES = 4000  # Headers of this many MRI files are retained, so a single study is parsed only once.
MAX_READER_PROCESSES = 8

HeaderCache = dict[Source, list["Header"]]
OtherEntry = tuple[Source, Format | None] | InputError  # a file that is not DICOM, or an unreadable one


class SeriesInfo(NamedTuple):
    """The de-identified attributes of a series."""

    study_key: str
    study_name: str
    qualified_study_name: str  # used if two patients share a StudyInstanceUID
    series_key: str
    number: int
    modality: str


@dataclass(frozen=True)
class FileList:
    """A compressed list of files in one directory or zip."""

    container: Path
    is_zip: bool
    compressed_names: bytes

    @classmethod
    def from_sources(cls, sources: Sequence[Source]) -> Self:
        names = "\0".join(source.member or source.name for source in sources)
        is_zip = sources[0].member is not None
        container = sources[0].path if is_zip else sources[0].path.parent
        return cls(container, is_zip, zlib.compress(os.fsencode(names)))

    def __iter__(self) -> Iterator[Source]:
        for name in os.fsdecode(zlib.decompress(self.compressed_names)).split("\0"):
            yield Source(self.container, name) if self.is_zip else Source(self.container / name)


@dataclass(frozen=True)
class SeriesFragment:
    """The files of one series within one batch."""

    series: SeriesInfo
    files: FileList
    voxel_count: int  # of one volume
    state_sum: int  # The sum of the files' state checksums, which is independent of the batching.


@dataclass
class BatchIndex:
    """The content of a batch. Each file's label is the index of its series in `series`, or None."""

    labels: list[int | None]
    series: list[SeriesInfo] = field(default_factory=list)
    voxel_counts: list[int] = field(default_factory=list)
    other_entries: list[OtherEntry] = field(default_factory=list)
    headers: HeaderCache = field(default_factory=dict)


class DicomIndex:
    """The index for all inputs of a run.

    Args:
        output_directory: Where an earlier run may have saved its index.
        on_large_input: Called once if more than `MAX_CACHED_FILES` headers must be read.
    """

    def __init__(
        self, output_directory: Path | None = None, on_large_input: Callable[[], None] = lambda: None
    ) -> None:
        self.headers: HeaderCache = {}
        self._lines: dict[str, bytes] = {}
        self._is_changed = False
        self._on_large_input = on_large_input
        self._pool: ProcessPool | None = None
        if output_directory is not None:
            # The file is a cache, so an unusable one is rebuilt.
            path = output_directory / INDEX_FILE
            with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as lines:
                self._lines = {json.loads(line)["batch"]: line for line in lines}

    def index_entries(self, entries: Iterable[Source | InputError]) -> Iterator[SeriesFragment | OtherEntry]:
        """Group the DICOM files among `entries` by series, and yield the other entries with their formats."""
        batches = _split_batches(entries)
        while self._pool is None and (batch := next(batches, None)):
            yield from self._index_batch(batch)
            if len(self.headers) > MAX_CACHED_FILES:
                self._on_large_input()
                process_count = min(MAX_READER_PROCESSES, get_core_count())
                self._pool = ProcessPool([1] * process_count, f"{__name__}:index_payload")
        thread_count = self._pool.count_workers() if self._pool else 1
        for results in map_ordered(self._index_batch, batches, thread_count):
            yield from results

    def _index_batch(self, batch: list[Source] | InputError) -> list[SeriesFragment | OtherEntry]:
        if isinstance(batch, InputError):
            return [batch]
        # The states are read first, so that a file which changes during indexing is indexed again next time.
        states = [int(hash_value(get_file_state(source)), 16) for source in batch]
        key = hash_value((str(batch[0].path.absolute()), batch[0].member))
        stamp = hash_value([__version__, INDEX_FORMAT, states])
        stored = json.loads(self._lines.get(key, b"{}"))
        if stored.get("stamp") == stamp:
            stored_series = [SeriesInfo(*values) for values in stored["series"]]
            index = index_files(batch, BatchIndex(stored["labels"], stored_series, stored["voxels"]))
        elif self._pool is not None:
            index = self._pool.submit_task(pickle.dumps(batch))()
        else:
            index = index_files(batch, BatchIndex([None] * len(batch)))
            self.headers |= index.headers
        if index.series:
            stored = {"format": INDEX_FORMAT, "batch": key, "stamp": stamp}
            stored |= {"series": index.series, "voxels": index.voxel_counts, "labels": index.labels}
            line = json.dumps(stored).encode() + b"\n"
            self._is_changed |= self._lines.get(key) != line
            self._lines[key] = line

        positions_by_label: list[list[int]] = [[] for _ in index.series]
        for position, label in enumerate(index.labels):
            if label is not None:
                positions_by_label[label].append(position)
        fragments = [
            SeriesFragment(
                index.series[label],
                FileList.from_sources([batch[position] for position in positions]),
                index.voxel_counts[label],
                sum(states[position] for position in positions),
            )
            for label, positions in enumerate(positions_by_label)
        ]
        return [*fragments, *index.other_entries]

    def close(self) -> None:
        """Stop the reader processes."""
        if self._pool is not None:
            self._pool.close()

    def save(self, output_directory: Path) -> None:
        """Write the index into `output_directory`, if it changed."""
        if self._is_changed:
            content = b"".join(self._lines[key] for key in sorted(self._lines))
            write_atomically(output_directory / INDEX_FILE, content)


def index_files(batch: Sequence[Source], index: BatchIndex) -> BatchIndex:
    """Update and return `index`, reading each file of `batch` that has no label."""
    labels_by_series = {series: label for label, series in enumerate(index.series)}
    slice_sizes: dict[int, dict[str, int]] = {}
    for position, source in enumerate(batch):
        if index.labels[position] is not None:
            continue
        try:
            if (file_format := source.detect_format()) != "dicom":
                index.other_entries.append((source, file_format))
                continue
            from lobule.io.dicom.headers import read_headers

            headers = read_headers(source)
        except InputError as error:
            index.other_entries.append(type(error)(error.cause, error.source))  # Drop the traceback.
            continue
        series = _describe_series(headers[0])
        label = index.labels[position] = labels_by_series.setdefault(series, len(labels_by_series))
        if series.modality == "MR":
            index.headers[source] = headers
            sizes = {header.get_text("ImagePositionPatient"): prod(header.shape) for header in headers}
            slice_sizes.setdefault(label, {}).update(sizes)
    index.series = list(labels_by_series)
    for label in range(len(index.voxel_counts), len(index.series)):
        index.voxel_counts.append(sum(slice_sizes.get(label, {}).values()))
    return index


def index_payload(payload: bytes) -> BatchIndex:
    """Index a pickled batch in a worker process."""
    batch = pickle.loads(payload)
    return replace(index_files(batch, BatchIndex([None] * len(batch))), headers={})


def compute_study_key(header: "Header") -> str:
    """Return a checksum that is equal for the images of one study."""
    return hash_value((header.get_text("PatientID"), header.get_text("StudyInstanceUID")))


def _describe_series(header: "Header") -> SeriesInfo:
    from lobule.io.dicom.series import create_study_name

    patient_id, study_uid = header.get_text("PatientID"), header.get_text("StudyInstanceUID")
    return SeriesInfo(
        compute_study_key(header),
        create_study_name(study_uid, ""),
        create_study_name(study_uid, patient_id),
        hash_value(header.get_text("SeriesInstanceUID")),
        int(header.get_number("SeriesNumber") or 0),
        header.get_text("Modality").upper(),
    )


def _split_batches(entries: Iterable[Source | InputError]) -> Iterator[list[Source] | InputError]:
    """Yield batches that each lie in one directory, so that a change invalidates only that directory's."""

    def get_directory(entry: Source | InputError) -> str | None:
        return None if isinstance(entry, InputError) else str(entry).removesuffix(entry.name)

    for _, group in groupby(entries, get_directory):
        while batch := list(islice(group, BATCH_SIZE)):
            yield from (entry for entry in batch if isinstance(entry, InputError))
            if sources := [entry for entry in batch if isinstance(entry, Source)]:
                yield sources
