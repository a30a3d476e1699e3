"""Short checksums of values and of files' metadata."""

import hashlib

from lobule.io.file_state import get_file_state
from lobule.io.sources import Source, walk_sources


def hash_value(value: object) -> str:
    """Return a checksum of the `repr` of `value`."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def hash_file_states(sources: list[Source]) -> str:
    """Return a checksum of the metadata of `sources`, including every file under a directory."""
    states: list[object] = []
    for source in sources:
        if source.member is None and source.path.is_dir():
            states.append(
                hash_file_states([entry for entry in walk_sources(source.path) if isinstance(entry, Source)])
            )
        elif state := get_file_state(source):
            states.append(state)
    return hash_value(states)
