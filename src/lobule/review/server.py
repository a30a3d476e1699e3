"""The review server's lifecycle."""

import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from lobule.core.errors import InputError
from lobule.core.extras import require_extra


def serve_review(
    directory: str | Path, *, port: int = 0, model: Sequence[str] = (), device: str = "cpu"
) -> None:
    """Print the URL of a cohort's review page, and serve it on 127.0.0.1 until interrupted.

    Args:
        directory: The output directory of `analyze`.
        port: The TCP port, or 0 for any free one.
        model: Models to use for clicks and boxes in place of the bundled ones, as `[TASK=]DIRECTORY`.
        device: "cpu" or "cuda".

    Raises:
        InputError: `directory` is not a cohort, `port` is unavailable, or the `review` extra is missing.
        OutputError: Another process has locked `directory`, or an output could not be updated.
    """
    with start_server(directory, port=port, model=model, device=device) as url, suppress(KeyboardInterrupt):
        print(url, flush=True)
        while True:
            time.sleep(3600)


@contextmanager
def start_server(
    directory: str | Path, *, port: int = 0, model: Sequence[str] = (), device: str = "cpu"
) -> Iterator[str]:
    """Serve the review page from a thread, and yield its URL. See `serve_review` for the parameters.

    On exit, requests in progress finish, outdated outputs are rendered, and the cohort's lock is released.
    """
    with require_extra("review", "review"):
        import uvicorn

        from lobule.cohort.editor import CohortEditor
        from lobule.review.app import create_app
        from lobule.review.security import HOST
        from lobule.review.session import ReviewSession

    with (
        CohortEditor(Path(directory), model=model, device=device) as editor,
        closing(ReviewSession(editor)) as session,
        _open_listener(HOST, port) as listener,
    ):
        token = secrets.token_urlsafe(24)
        port = listener.getsockname()[1]
        # Logging is not configured, so that neither the token nor a case's name is logged.
        config = uvicorn.Config(
            create_app(session, token, port),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            access_log=False,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            session.preload_models()
            session.schedule_flush()  # Complete the outputs of a server that was killed.
            yield f"http://{HOST}:{port}/{token}/"
        finally:
            server.should_exit = True
            thread.join()


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on port {port} ({error}); choose another port, or 0 for any"
        ) from error
    # Inherited by connections. Without it, each response waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
