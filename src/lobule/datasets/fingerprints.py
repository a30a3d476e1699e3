"""Perceptual hashes by which a model card recognizes its training images without storing them."""

import base64
import re
from collections.abc import Sequence

import numpy as np

from lobule.core.errors import ModelError
from lobule.core.grid import Array
from lobule.core.parallel import map_ordered
from lobule.datasets.duplicates import match_hashes, read_signature, read_signatures
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.perceptual_hash import BIT_COUNT, compute_hash

VERSION = "1:"


def fingerprints(rows: Sequence[ManifestRow]) -> list[str]:
    """Return a 70-character fingerprint for each row. Raise InputError for an unreadable row."""
    hashes = (
        np.packbits(compute_hash(signature.texture)).tobytes()
        for signature in map_ordered(read_signature, rows)
    )
    return [VERSION + base64.b64encode(packed).decode() for packed in hashes]


def seen_before(rows: Sequence[ManifestRow], stored: Sequence[str]) -> list[ManifestRow]:
    """Return the readable rows whose image, or a near-copy, has one of the fingerprints `stored`."""
    if not (hashes := [_decode_fingerprint(fingerprint) for fingerprint in dict.fromkeys(stored)]):
        return []
    readable = [
        (row, signature) for row, signature in zip(rows, read_signatures(rows), strict=True) if signature
    ]
    seen_indices = {index for index, _, _ in match_hashes([signature for _, signature in readable], hashes)}
    return [readable[index][0] for index in sorted(seen_indices)]


def _decode_fingerprint(fingerprint: str) -> Array:
    if not re.fullmatch(VERSION + "[A-Za-z0-9+/]{67}=", fingerprint):
        raise ModelError(f"the fingerprint '{fingerprint[:12]}…' is damaged, or from a newer Lobule")
    packed = np.frombuffer(base64.b64decode(fingerprint.removeprefix(VERSION)), np.uint8)
    return np.unpackbits(packed, count=BIT_COUNT).view(bool)
