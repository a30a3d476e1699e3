"""Finding rows that show the same image."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.parallel import map_ordered
from lobule.datasets.manifest import ManifestRow
from lobule.datasets.perceptual_hash import compute_hash, create_texture_map, find_nearest_hashes
from lobule.datasets.samples import (
    create_crop_grid,
    get_primary_path,
    is_crop,
    is_mri_row,
    read_crop_plane,
    read_study,
)
from lobule.processing.intensity import to_gray
from lobule.processing.resampling import resample_image
from lobule.processing.scan_area import find_scan_areas

# The minimum fraction of equal hash bits in a copy; see benchmarks/duplicates.py. That of MRI is higher:
# body contours are more alike than speckle, and volumes have no annotations.
ULTRASOUND_THRESHOLD = 0.73
MRI_THRESHOLD = 0.82
MIN_SCAN_FRACTION = 0.35  # of the screen; below this, the scanner's frame and text would decide a match
SLAB_FRACTION = 0.1  # of a volume's height; the central slab represents the volume


@dataclass(frozen=True, eq=False)
class ImageSignature:
    """A 4 kB summary of a row's image."""

    grid: Grid
    digest: bytes  # of its pixels, in any file format
    texture: Array
    threshold: float


@dataclass(frozen=True)
class Match:
    """The indices of two images that are copies, and the fraction of equal hash bits."""

    first: int
    second: int
    similarity: float
    identical: bool


def read_signature(row: ManifestRow) -> ImageSignature:
    """Read the image of `row`, or raise InputError."""
    if not (is_mri := is_mri_row(row)):
        study = row.read()
        pixels = to_gray(study.frame(study.frame_count // 2))
        plane = _crop_small_scan(pixels)
        grid = study.grid
    elif is_crop(row):
        pixels = plane = read_crop_plane(get_primary_path(row))
        grid = create_crop_grid(pixels.shape, row.spacing_mm or 1)
    else:
        volume = read_study(row).get_anatomical_volume()[1].load()
        grid = volume.grid
        # Canonical axes and a slab average make the result independent of axis order and slice thickness.
        pixels = resample_image(volume, grid.to_canonical()).array.astype(np.float32)
        distance = np.abs(np.arange(len(pixels)) - (len(pixels) - 1) / 2)
        weights = np.clip(SLAB_FRACTION * len(pixels) / 2 + 0.5 - distance, 0, 1).astype(np.float32)
        plane = np.tensordot(weights, pixels, 1)
    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
    return ImageSignature(
        grid, digest, create_texture_map(plane), MRI_THRESHOLD if is_mri else ULTRASOUND_THRESHOLD
    )


def _crop_small_scan(gray: Array) -> Array:
    """Crop to the scan area only if it is small: recompression moves the detected edges of a dark scan."""
    if not (boxes := [area.box for area in find_scan_areas(gray)]):
        return gray
    scan = gray[
        min(box.y0 for box in boxes) : max(box.y1 for box in boxes),
        min(box.x0 for box in boxes) : max(box.x1 for box in boxes),
    ]
    return scan if scan.size < MIN_SCAN_FRACTION * gray.size else gray


def read_signatures(rows: Sequence[ManifestRow]) -> list[ImageSignature | None]:
    """Read each row's signature. It is None for an unreadable row, which fails where it is used."""

    def try_read_signature(row: ManifestRow) -> ImageSignature | None:
        try:
            return read_signature(row)
        except InputError:
            return None

    return list(map_ordered(try_read_signature, rows))


def match_hashes(
    signatures: Sequence[ImageSignature], hashes: Sequence[Array]
) -> Iterator[tuple[int, int, float]]:
    """Yield the index of a signature, that of a hash that it is a copy of, and their similarity."""
    for index, hash_index, similarity in find_nearest_hashes(
        [signature.texture for signature in signatures], hashes
    ):
        if similarity >= signatures[index].threshold:
            yield index, hash_index, similarity


def find_matches(signatures: Sequence[ImageSignature | None]) -> list[Match]:
    """Find the pairs of copies. The first of several identical images represents them in other pairs."""
    first_indices: dict[bytes, int] = {}
    distinct = []
    matches = {}
    for index, signature in enumerate(signatures):
        if signature is None:
            continue
        if (first := first_indices.setdefault(signature.digest, index)) == index:
            distinct.append(signature)
        else:
            matches[first, index] = 1.0
    identical_pairs = set(matches)
    indices = list(first_indices.values())
    for signature_index, hash_index, similarity in match_hashes(
        distinct, [compute_hash(signature.texture) for signature in distinct]
    ):
        if signature_index != hash_index:
            pair = indices[min(signature_index, hash_index)], indices[max(signature_index, hash_index)]
            matches[pair] = max(similarity, matches.get(pair, 0))
    return [Match(*pair, similarity, pair in identical_pairs) for pair, similarity in sorted(matches.items())]
