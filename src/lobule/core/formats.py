"""The `format` number of stored files."""

from collections.abc import Mapping

from lobule.core.errors import LobuleError


def require_format(
    stored: Mapping[str, object], name: str, max_format: int, source: object, error_type: type[LobuleError]
) -> None:
    """Raise `error_type` if the format of `stored` exceeds `max_format`; its fields may have changed."""
    version = stored.get("format")
    if isinstance(version, int) and version > max_format:
        raise error_type(
            f"{name} format {version}, but this Lobule reads format {max_format}; upgrade Lobule", source
        )
