"""Opening DICOM files, and reading their attributes as scanners fill them."""

import hashlib
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import IO

import pydicom
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.filereader import read_dataset as read_elements

from lobule.core.errors import InputError
from lobule.core.limits import DEFLATED_BYTES
from lobule.io.guards import RAW_DEFLATE, measure_inflated_size
from lobule.io.sources import Source

_filter_lock = threading.Lock()
_filter_scope = ExitStack()
_filter_user_count = 0


@contextmanager
def suppress_pydicom_warnings() -> Iterator[None]:
    """Hide pydicom's warnings within a block or a decorated function, and then restore the filters.

    pydicom warns of harmless violations of the standard, quoting values that may identify the patient.
    Warning filters are shared by all threads, so concurrent callers share one reference-counted scope.
    """
    global _filter_user_count
    with _filter_lock:
        if _filter_user_count == 0:
            _filter_scope.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"pydicom\.")
        _filter_user_count += 1
    try:
        yield
    finally:
        with _filter_lock:
            _filter_user_count -= 1
            if _filter_user_count == 0:
                _filter_scope.close()


@suppress_pydicom_warnings()
def read_dataset(source: Source) -> Dataset:
    """Read a whole DICOM file, with or without a preamble and file meta information.

    Raises:
        InputError: The file is not DICOM, or exceeds a size limit.
    """
    with source.open() as stream:
        require_bounded(stream)
        dataset = pydicom.dcmread(stream, force=True)
    if "SOPClassUID" not in dataset and "MediaStorageSOPClassUID" not in dataset.file_meta:
        raise InputError("not a DICOM file, or cut off within its header")
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        )
    return dataset


def require_bounded(stream: IO[bytes]) -> None:
    """Check the inflated size of a deflated file, which `dcmread` inflates whole, and rewind `stream`.

    Raises:
        InputError: The file is truncated, or exceeds `DEFLATED_BYTES`.
    """
    start = stream.read(1024)
    if uid.DeflatedExplicitVRLittleEndian.encode() in start:
        stream.seek(132 if start[128:132] == b"DICM" else 0)
        meta = read_elements(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)  # type: ignore[arg-type]
        if get_text(meta, "TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            measure_inflated_size(stream, RAW_DEFLATE, DEFLATED_BYTES)
    stream.seek(0)


@suppress_pydicom_warnings()
def get_sop_class(dataset: Dataset) -> uid.UID:
    """Return the SOP class from `dataset`, or else from its file meta information."""
    return uid.UID(get_text(dataset, "SOPClassUID") or get_text(dataset.file_meta, "MediaStorageSOPClassUID"))


def as_texts(value: object) -> tuple[str, ...]:
    """Return each value of an attribute as text without padding."""
    values = value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]
    return tuple(str(item).strip(" \0") for item in values if item is not None)


@lru_cache(maxsize=8192)
def as_numbers(texts: tuple[str, ...]) -> tuple[float, ...]:
    """Return `texts` as numbers, or an empty tuple unless all are finite numbers."""
    try:
        values = tuple(map(float, texts))
    except ValueError:
        return ()
    return values if all(map(math.isfinite, values)) else ()


@suppress_pydicom_warnings()
def get_texts(dataset: Dataset, keyword: str) -> tuple[str, ...]:
    """Return the values of the attribute `keyword`; empty if it is absent."""
    return as_texts(dataset.get(keyword))


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the values of the attribute `keyword`, joined by backslashes."""
    return "\\".join(get_texts(dataset, keyword))


def get_numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Return the numbers in the attribute `keyword`; empty if it is absent or malformed."""
    return as_numbers(get_texts(dataset, keyword))


def get_number(dataset: Dataset, keyword: str) -> float | None:
    """Return the first number in the attribute `keyword`; None if it is absent or malformed."""
    return next(iter(get_numbers(dataset, keyword)), None)


def create_pseudonym(prefix: str, identifier: str) -> str:
    """Return `prefix` with a short hash of `identifier`, which is the same on every run and machine."""
    return f"{prefix}-{hashlib.sha256(identifier.encode(errors='replace')).hexdigest()[:10]}"
