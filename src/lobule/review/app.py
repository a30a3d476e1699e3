"""The HTTP routes of the review page."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from lobule.cohort.editor import VersionConflictError
from lobule.core.errors import LobuleError
from lobule.review import messages
from lobule.review.security import AccessGuard
from lobule.review.session import ReviewSession
from lobule.review.view import JsonObject

MessageT = TypeVar("MessageT", bound=messages.Message)

ASSET_DIRECTORY = Path(__file__).parent / "assets"
# Explicit, because Python's `mimetypes` takes wrong types from some Windows registries.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".jpg": "image/jpeg"}
# The sandbox gives a file of the cohort an opaque origin, so that its scripts cannot call the API.
FILE_HEADERS = {
    "Content-Security-Policy": (
        "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
        "img-src 'self' data:; frame-ancestors 'none'"
    )
}


def create_app(session: ReviewSession, token: str, port: int) -> ASGIApp:
    """Return the application that serves `session` at `http://127.0.0.1:<port>/<token>/`."""

    def serve_file(request: Request) -> Response:
        path = session.find_file(request.path_params["path"])
        if path is None:
            return Response(status_code=404)
        return FileResponse(path, headers=FILE_HEADERS, media_type=MEDIA_TYPES[path.suffix])

    routes = [
        _create_asset_route("/", ASSET_DIRECTORY / "review.html"),
        *(_create_asset_route(f"/{path.name}", path) for path in ASSET_DIRECTORY.glob("*.*s")),
        _create_api_route("GET", "cases", messages.Message, lambda _: session.list_cases()),
        _create_api_route("GET", "case", messages.CaseRequest, session.describe_case),
        _create_api_route("GET", "slice", messages.SliceRequest, session.render_slice),
        _create_api_route("GET", "locate", messages.ProjectionRequest, session.locate_projection_pixel),
        _create_api_route("POST", "edit", messages.EditRequest, session.apply_edit),
        _create_api_route("POST", "undo", messages.VersionedRequest, session.undo_edit),
        _create_api_route("POST", "status", messages.StatusRequest, session.set_status),
        _create_api_route("POST", "note", messages.NoteRequest, session.set_note),
        Route("/files/{path:path}", serve_file),
    ]
    return AccessGuard(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token, port)


def _create_asset_route(url_path: str, path: Path) -> Route:
    return Route(url_path, lambda _: FileResponse(path, media_type=MEDIA_TYPES[path.suffix]))


def _create_api_route(
    method: str, name: str, message_type: type[MessageT], handler: Callable[[MessageT], JsonObject]
) -> Route:
    """Return a route that parses the query or JSON body as `message_type`, and runs `handler` in a thread."""

    async def handle_request(request: Request) -> Response:
        try:
            if method == "GET":
                message = message_type.model_validate(dict(request.query_params))
            else:
                message = message_type.model_validate_json(await request.body())
        except ValidationError as error:
            detail = error.errors()[0]
            return JSONResponse({"error": f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"}, 400)
        try:
            return JSONResponse(await run_in_threadpool(handler, message))
        except (LobuleError, OSError) as error:
            return JSONResponse(
                {"error": str(error)}, 409 if isinstance(error, VersionConflictError) else 400
            )

    return Route(f"/api/{name}", handle_request, methods=[method])
