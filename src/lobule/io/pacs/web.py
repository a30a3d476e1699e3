"""DICOMweb: QIDO-RS and WADO-RS to fetch, and STOW-RS to store."""

import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from email.utils import parsedate_to_datetime
from functools import partial
from http import HTTPStatus
from http.client import responses
from pathlib import Path
from typing import Any

import requests
from dicomweb_client.web import DICOMwebClient
from pydicom.dataset import Dataset

from lobule.io.dicom.files import get_number, get_text, suppress_pydicom_warnings
from lobule.io.pacs.server import (
    DUPLICATE_INSTANCE,
    PacsError,
    Server,
    TransientError,
    is_loopback,
    require_stored_status,
)

TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
COUNT_KEYWORD = "NumberOfStudyRelatedInstances"
ORIGINAL_ENCODING = (("application/dicom", "*"),)  # Transcoding may be lossy, or refused.
STORE_RESPONSE_TYPES = (
    "application/dicom+json",
    "application/json",
    "application/dicom+xml",
    "application/xml",
)
# FailureReason values for an instance that the server already has. The second is Azure's.
DUPLICATE_REASONS = (DUPLICATE_INSTANCE, 45070)


class WebClient(AbstractContextManager["WebClient"]):
    """A DICOMweb client. Its methods raise only PacsError."""

    def __init__(self, server: Server) -> None:
        self._timeout = server.timeout
        self._session = session = requests.Session()
        session.trust_env = not is_loopback(server.host)  # for proxies
        session.headers["Accept"] = "application/dicom+json"
        session.hooks["response"].append(_check_response)
        if server.token:
            session.auth = partial(_add_bearer_token, server.token)
        elif server.user:
            session.auth = requests.auth.HTTPBasicAuth(server.user.encode(), server.password.encode())
        else:
            # Otherwise requests would send what ~/.netrc holds, even without TLS.
            session.auth = lambda request: request
        # A redirect would take patient data to a server that the user did not name.
        session.max_redirects = 0
        if server.ca_file:
            # Set on the session, it would yield to REQUESTS_CA_BUNDLE.
            session.request = partial(session.request, verify=server.ca_file)  # type: ignore[method-assign]
        with self._wrap_errors():
            self._client = DICOMwebClient(server.url, session, permissive_uid=True, timeout=server.timeout)
        # The library's retries would send an empty body once a chunked one has been consumed.
        self._client.set_http_retry_params(retry=False)

    def __exit__(self, *error: object) -> None:
        self._session.close()

    def store_instance(self, dataset: Dataset) -> None:
        """Store `dataset`, and require the server's confirmation."""
        with self._wrap_errors():
            store_response = self._client.store_instances([dataset])
            _require_stored(store_response, dataset.SOPInstanceUID)

    @suppress_pydicom_warnings()
    def retrieve_study(self, study_uid: str, directory: Path) -> None:
        """Write a study's images into `directory`, and fail unless all of them arrive."""
        with self._wrap_errors():
            studies = self._client.search_for_studies(
                search_filters={"StudyInstanceUID": study_uid}, fields=[COUNT_KEYWORD]
            )
            if not studies:
                raise PacsError("the server has no such study")
            expected = int(get_number(Dataset.from_json(studies[0]), COUNT_KEYWORD) or 1)
            received = set()
            is_count_in_files = False
            for dataset in self._client.iter_study(study_uid, ORIGINAL_ENCODING):
                if get_text(dataset, "StudyInstanceUID") != study_uid:
                    raise PacsError("the server sent an object of another study")
                name = re.sub(r"[^\d.]", "_", get_text(dataset, "SOPInstanceUID"))[:64]
                received.add(name)
                is_count_in_files = is_count_in_files or get_number(dataset, COUNT_KEYWORD) == expected
                if "PixelData" in dataset and get_text(dataset, "Modality") != "SEG":
                    dataset.save_as(directory / f"_{name}.dcm")
            # Files exported from another PACS may store its count, which Orthanc then reports.
            is_count_unreliable = is_count_in_files and len(received) < expected
            if is_count_unreliable and not self._client.search_for_instances(
                study_uid, offset=len(received), limit=1
            ):
                return
        if len(received) < expected:
            raise TransientError(f"only {len(received)} of the study's {expected} objects came")

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        """Convert exceptions to PacsError. The libraries' messages may quote headers with credentials."""
        try:
            yield
        except PacsError:
            raise
        except requests.HTTPError as error:
            raise _create_http_error(error.response) from None
        except requests.TooManyRedirects:
            raise PacsError("the server redirects elsewhere; give its final URL", unusable=True) from None
        except requests.exceptions.SSLError as error:
            if "EOF" in str(error):
                raise TransientError("the connection was lost", unusable=True) from None
            cause = (
                "TLS failed, or the server's certificate is not trusted; LOBULE_PACS_CA names an authority"
            )
            raise PacsError(cause, unusable=True) from None
        except requests.Timeout:
            raise TransientError(f"no answer within {self._timeout:g} s", unusable=True) from None
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
            raise TransientError("the connection was refused or lost", unusable=True) from None
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise PacsError(f"the copy cannot be written ({error.strerror})", unusable=True) from None
            raise PacsError(f"the server's answer is not DICOMweb ({type(error).__name__})") from None


def _check_response(response: requests.Response, **_: Any) -> None:
    """Handle the responses that dicomweb-client misreads."""
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if response.request.method == "POST" and media_type in STORE_RESPONSE_TYPES:
        # The library parses the body only if its type has no parameters, and the status is a success.
        response.headers["Content-Type"] = media_type
        if response.status_code == HTTPStatus.CONFLICT and response.content:
            response.status_code = HTTPStatus.ACCEPTED
    elif response.status_code == HTTPStatus.PARTIAL_CONTENT and media_type not in STORE_RESPONSE_TYPES:
        response.close()
        raise PacsError("the server sent only part of the study (206 Partial Content)")


def _parse_retry_after(value: str) -> float:
    """Return the seconds that a Retry-After header requests, or 0 if it is invalid (RFC 9110 10.2.3)."""
    try:
        return float(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0


def _add_bearer_token(token: str, request: requests.PreparedRequest) -> requests.PreparedRequest:
    request.headers["Authorization"] = f"Bearer {token}"
    return request


def _create_http_error(response: requests.Response | None) -> PacsError:
    status = 0 if response is None else response.status_code
    cause = f"the server answered {status} {responses.get(status, '')}"
    if status in (401, 403):
        advice = "check LOBULE_PACS_USER and LOBULE_PACS_PASSWORD, or LOBULE_PACS_TOKEN"
        return PacsError(f"{cause}; {advice}", unusable=status == 401)
    if status in TRANSIENT_STATUSES:
        assert response is not None
        retry_after = _parse_retry_after(response.headers.get("Retry-After", "").strip())
        # A 500 may concern only this object.
        return TransientError(cause, unusable=status != 500, retry_after=retry_after)
    if status in (404, 405):
        return PacsError(f"{cause}; check the URL's path, which is often /dicom-web", unusable=True)
    return PacsError(cause)


def _require_stored(store_response: Dataset, instance_uid: str) -> None:
    """Check a store response. Its status is not enough: 202 means "in part", and a login page has 200."""
    for item in store_response.get("FailedSOPSequence") or []:
        reason = int(get_number(item, "FailureReason") or 0)
        if reason in DUPLICATE_REASONS:
            return  # The UID is derived from the content, so the server's copy is this object.
        raise PacsError(f"the server refused it, with reason {reason:04X}")
    stored = {
        get_text(item, "ReferencedSOPInstanceUID"): item
        for item in store_response.get("ReferencedSOPSequence") or []
    }
    if instance_uid not in stored:
        raise PacsError("the server did not confirm that it was stored")
    if warning := int(get_number(stored[instance_uid], "WarningReason") or 0):
        require_stored_status(warning)
