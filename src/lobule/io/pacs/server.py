"""A PACS server's address and credentials, the retry policy, and storage statuses."""

import ipaddress
import os
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import unquote, urlsplit

from lobule.core.errors import InputError

T = TypeVar("T")

WEB_SCHEMES, DIMSE_SCHEMES = ("https", "http"), ("dicom", "dicoms")
DEFAULT_TIMEOUT = 30.0  # seconds without a response
RETRY_DELAYS = (1.0, 3.0)  # seconds before each retry
MAX_RETRY_DELAY = 60.0  # seconds; the bound on a server's Retry-After
DUPLICATE_INSTANCE = 0x0111
# Statuses of a complete instance: success; Azure's validation warning; attributes coerced to the server's
# records; "data set does not match SOP class", which is a warning; and an instance that is already stored.
STORED_STATUSES = (0x0000, 0x0001, 0xB000, 0xB007, DUPLICATE_INSTANCE)


class PacsError(InputError):
    """A request failed. If the server is `unusable`, other requests would fail too."""

    def __init__(self, cause: str, source: object = None, *, unusable: bool = False) -> None:
        super().__init__(cause, source)
        self.unusable = unusable


class TransientError(PacsError):
    """A failure worth retrying, such as a timeout. `retry_after` is the requested delay in seconds."""

    def __init__(
        self, cause: str, source: object = None, *, unusable: bool = False, retry_after: float = 0
    ) -> None:
        super().__init__(cause, source, unusable=unusable)
        self.retry_after = retry_after


@dataclass(frozen=True)
class Server:
    """The address of a PACS, with the settings from the LOBULE_PACS_* environment variables."""

    url: str  # never holds credentials, so it may be shown
    scheme: str
    host: str
    port: int | None
    title: str  # the called AE title, for C-STORE
    timeout: float
    ca_file: str | None
    user: str = field(repr=False)
    password: str = field(repr=False)
    token: str = field(repr=False)

    @classmethod
    def from_url(cls, url: str, schemes: Collection[str] = WEB_SCHEMES + DIMSE_SCHEMES) -> Self:
        """Parse `url`, or raise InputError. No message quotes the URL, because it may contain a secret."""
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
        except ValueError:
            raise InputError("the server's URL has an unusable host or port") from None
        if parts.scheme not in schemes or not host:
            alternative = " or dicom://AE_TITLE@HOST:PORT" if "dicom" in schemes else ""
            raise InputError(f"expected a server such as https://HOST/dicom-web{alternative}")
        has_user = parts.password is not None or (parts.scheme in WEB_SCHEMES and parts.username is not None)
        if has_user or parts.query or parts.fragment:
            raise InputError(
                "the server's URL may hold neither credentials nor a query; "
                "set LOBULE_PACS_USER and LOBULE_PACS_PASSWORD, or LOBULE_PACS_TOKEN"
            )
        server = cls(
            url.rstrip("/"),
            parts.scheme,
            host,
            port,
            unquote(parts.username or ""),
            _read_timeout(),
            get_setting("CA") or None,
            *map(get_setting, ("USER", "PASSWORD", "TOKEN")),
        )
        server._validate_settings()
        return server

    def _validate_settings(self) -> None:
        if self.ca_file and not Path(self.ca_file).is_file():
            raise InputError("no such file, given in LOBULE_PACS_CA", self.ca_file)
        if not (self.token.isascii() and self.token.isprintable()):
            raise InputError("LOBULE_PACS_TOKEN holds a line break or another character that no token has")
        is_unencrypted = self.scheme in ("http", "dicom") and not is_loopback(self.host)
        if is_unencrypted and (self.user or self.token) and get_setting("ALLOW_PLAIN") != "1":
            raise InputError(
                "credentials would cross the network unencrypted; use TLS, or set LOBULE_PACS_ALLOW_PLAIN=1",
                self.url,
            )


def get_setting(name: str) -> str:
    """Return the environment variable LOBULE_PACS_`name`, or an empty string."""
    return os.environ.get(f"LOBULE_PACS_{name}", "")


def _read_timeout() -> float:
    try:
        if 0 < (seconds := float(get_setting("TIMEOUT") or DEFAULT_TIMEOUT)) <= 86400:
            return seconds
    except ValueError:
        pass
    raise InputError(f"expected LOBULE_PACS_TIMEOUT in seconds above 0, found '{get_setting('TIMEOUT')}'")


def is_loopback(host: str) -> bool:
    """Return whether `host` is this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def call_with_retries(request: Callable[[], T]) -> T:
    """Call `request` until it does not raise TransientError. Storing an object twice is safe."""
    for delay in RETRY_DELAYS:
        try:
            return request()
        except TransientError as error:
            time.sleep(min(max(delay, error.retry_after), MAX_RETRY_DELAY))
    try:
        return request()
    except TransientError as error:
        raise PacsError(
            f"{error.cause} (tried {len(RETRY_DELAYS) + 1} times)", unusable=error.unusable
        ) from None


def require_stored_status(status: int) -> None:
    """Raise PacsError unless the C-STORE or STOW-RS `status` means that the whole instance is stored."""
    if status in STORED_STATUSES:
        return
    if status >> 12 == 0xB:
        raise PacsError(f"the server stored it only in part, with status {status:04X}")
    raise PacsError(f"the server refused it, with status {status:04X}")
