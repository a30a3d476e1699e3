"""`lobule send`: storing results in a PACS, with one request and one status for each object."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydicom import uid
from pydicom.dataset import Dataset

from lobule.analysis.case_files import FINDINGS_FILE, SEG_FILE, SR_FILE
from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.extras import require_extra
from lobule.io.dicom.files import get_sop_class, read_dataset, suppress_pydicom_warnings
from lobule.io.output_directory import TEMPORARY_PREFIX
from lobule.io.pacs.server import WEB_SCHEMES, PacsError, Server, call_with_retries
from lobule.io.sources import Source

if TYPE_CHECKING:
    from lobule.io.pacs.dimse import DimseClient
    from lobule.io.pacs.web import WebClient

# The SEG goes first, since the SR refers to it.
SOP_CLASSES = {SEG_FILE: uid.SegmentationStorage, SR_FILE: uid.ComprehensiveSRStorage}


@dataclass(frozen=True)
class Delivery:
    """The result of sending one file. `error` is None if the server confirmed that it is stored."""

    path: Path
    error: str | None


def find_objects(directory: Path) -> list[Path]:
    """List the SEG and SR of every case in or below `directory`. No other DICOM file is ever sent."""
    if not directory.is_dir():
        raise InputError(
            "is a file; give its case's directory" if directory.exists() else "no such directory", directory
        )
    cases = sorted(
        path.parent
        for path in directory.rglob(FINDINGS_FILE)
        if not path.parent.name.startswith(TEMPORARY_PREFIX)
    )
    if not (paths := [case / name for case in cases for name in SOP_CLASSES if (case / name).is_file()]):
        raise InputError(
            f"holds no {SEG_FILE} or {SR_FILE}; `lobule analyze` writes them for DICOM input", directory
        )
    return paths


def send(folder: str | Path, to: str) -> list[Delivery]:
    """Store the DICOM SEG and SR of each case in a PACS.

    Args:
        folder: The results of `analyze`: a case or a cohort.
        to: https://HOST/dicom-web, or dicom://AE_TITLE@HOST:PORT.

    Returns:
        The result for each file. A failure to store one raises no exception.

    Raises:
        InputError: `folder` holds no such files, or `to` is invalid.
    """
    return list(send_objects(find_objects(Path(folder)), Server.from_url(to)))


def send_objects(paths: list[Path], server: Server) -> Iterator[Delivery]:
    """Send `paths` in order, and yield the result for each."""
    is_server_unusable = False
    failed_cases = set()
    with _create_client(server) as client:
        for path in paths:
            if is_server_unusable:
                yield Delivery(path, "not sent, after the failure before it")
            elif path.parent in failed_cases:
                yield Delivery(path, f"not sent, as it refers to {SEG_FILE}")
            else:
                try:
                    _store_dataset(client, _read_result(path))
                except InputError as error:
                    failed_cases.add(path.parent)
                    is_server_unusable = isinstance(error, PacsError) and error.unusable
                    yield Delivery(path, error.cause)
                else:
                    yield Delivery(path, None)


def _create_client(server: Server) -> "WebClient | DimseClient":
    with require_extra("pacs", "send"):
        if server.scheme in WEB_SCHEMES:
            from lobule.io.pacs.web import WebClient

            return WebClient(server)
        from lobule.io.pacs.dimse import DimseClient

        return DimseClient(server)


@suppress_pydicom_warnings()
def _store_dataset(client: "WebClient | DimseClient", dataset: Dataset) -> None:
    call_with_retries(lambda: client.store_instance(dataset))


@suppress_pydicom_warnings()
def _read_result(path: Path) -> Dataset:
    with wrap_read_errors(path, "DICOM"):
        dataset = read_dataset(Source(path))
        if get_sop_class(dataset) != SOP_CLASSES[path.name]:
            raise InputError(f"is not of the class {SOP_CLASSES[path.name].name}")
        # pydicom reads a truncated file without complaint, and a PACS may keep the first copy permanently.
        last = dataset.get_item("PixelData" if path.name == SEG_FILE else "ContentSequence")
        if last is None or (last.is_raw and len(last.value or b"") < getattr(last, "length", 0)):
            raise InputError("is truncated; analyze the case again")
        return dataset
