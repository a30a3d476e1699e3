"""Downloading a study from a DICOMweb URL."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lobule.core.errors import InputError
from lobule.core.extras import require_extra
from lobule.io.pacs.server import WEB_SCHEMES, PacsError, Server, call_with_retries


def is_url(argument: object) -> bool:
    """Return whether `argument` is a string that starts with a URL scheme."""
    return isinstance(argument, str) and bool(re.match(r"[a-zA-Z]{2,}://", argument))


@contextmanager
def fetch_study(url: str) -> Iterator[Path]:
    """Yield a private temporary directory with the images of the study at `url`.

    Raises:
        InputError: `url` does not name a study, or the download fails or is incomplete.
    """
    match = re.fullmatch(r"(.+)/studies/([\d.]{1,64})", Server.from_url(url, WEB_SCHEMES).url)
    if match is None:
        raise InputError("expected the URL of a study, ending in /studies/ and its Study Instance UID", url)
    with require_extra("pacs", "reading from a PACS"):
        from lobule.io.pacs.web import WebClient

    with tempfile.TemporaryDirectory(prefix="lobule-") as directory:
        with WebClient(Server.from_url(match[1], WEB_SCHEMES)) as client:
            try:
                call_with_retries(lambda: client.retrieve_study(match[2], Path(directory)))
            except PacsError as error:
                error.source = url
                raise
        yield Path(directory)
