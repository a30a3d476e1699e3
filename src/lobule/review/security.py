"""Access control for the review server."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HOST = "127.0.0.1"
# A response may set its own value for any of these.
DEFAULT_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessGuard:
    """ASGI middleware that refuses a request with the wrong Host, Origin or token.

    The token is the first segment of every path. A cookie would also be sent to other servers on 127.0.0.1.
    """

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app = app
        self._token = token
        self._hosts = {f"{HOST}:{port}", f"localhost:{port}"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        refusal = self._check_request(scope)
        app = self._app if refusal is None else PlainTextResponse(refusal, 403)
        await app(scope, receive, send_with_headers)

    def _check_request(self, scope: Scope) -> str | None:
        """Return the reason to refuse the request, or None."""
        headers = Headers(scope=scope)
        host = headers.get("host")
        if host not in self._hosts:
            return f"The Host header must be {' or '.join(sorted(self._hosts))}."
        # Browsers omit Origin only from GET and HEAD requests.
        requires_origin = "origin" in headers or scope["method"] not in ("GET", "HEAD")
        if requires_origin and headers.get("origin") != f"http://{host}":
            return f"The Origin header must be http://{host}."
        token = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return "The token is missing or wrong. Open the URL that `lobule review` printed."
        return None
