"""A perceptual hash that matches copies of an image after resizing, cropping, mirroring or annotation.

Model cards store hashes, so any change to the result of `compute_hash` needs a new fingerprint version.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import cv2
import numpy as np

from lobule.core.grid import Array

TEXTURE_SIZE = 64  # of a texture map
FREQUENCIES = np.arange(3, 23)  # half-cycles across the window; lower ones are alike in all scans
BIT_COUNT = len(FREQUENCIES) ** 2
MARGIN = 0.12  # excluded on each side, where text, scales and crops are
SHIFTS = np.linspace(-0.045, 0.045, 7)  # of each edge of the window, to find a cropped copy
CANDIDATE_COUNT = 16
BLOCK_SIZE = 256  # texture maps that are compared with all hashes at a time


def _create_cosine_basis(start: float, stop: float) -> Array:
    """Return cosines over the fractions `start` to `stop` of a side, integrated over each pixel."""
    edges = np.clip((np.arange(TEXTURE_SIZE + 1) / TEXTURE_SIZE - start) / (stop - start), 0, 1)
    return (np.diff(np.sin(np.pi * FREQUENCIES[:, None] * edges)) / FREQUENCIES[:, None]).astype(np.float32)


WINDOW = _create_cosine_basis(MARGIN, 1 - MARGIN)
WINDOWS = np.concatenate(
    [_create_cosine_basis(MARGIN + a, 1 - MARGIN + b) for a, b in product(SHIFTS, SHIFTS)]
)
# Mirroring left to right changes the sign of the odd horizontal frequencies.
MIRROR = np.tile((-1) ** FREQUENCIES, len(FREQUENCIES)).astype(np.float32)
# The lower a frequency, the less a crop changes its coefficient.
FREQUENCY_WEIGHTS = np.exp(-np.add.outer(FREQUENCIES**2, FREQUENCIES**2) / 300).ravel().astype(np.float32)


def create_texture_map(image: Array) -> Array:
    """Return a small, contrast-normalized band-pass version of a gray image, which no one mark dominates."""
    small = cv2.resize(
        image.astype(np.float32), (2 * TEXTURE_SIZE, 2 * TEXTURE_SIZE), interpolation=cv2.INTER_AREA
    )
    # Callipers and letters are thin, so a median removes most of them.
    small = cv2.resize(cv2.medianBlur(small, 5), (TEXTURE_SIZE, TEXTURE_SIZE), interpolation=cv2.INTER_AREA)
    if not (spread := float(small.std())) > 1e-4 * np.abs(small).max():
        return np.zeros(small.shape, np.int8)
    detail = (cv2.GaussianBlur(small, (0, 0), 0.6) - cv2.GaussianBlur(small, (0, 0), 1.8)) / spread
    contrast = np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), 2)) + 0.02
    return (np.clip(detail / contrast, -2, 2) * 63).round().astype(np.int8)


def compute_hash(texture: Array) -> Array:
    """Return `BIT_COUNT` booleans: the signs of the cosine transform of `texture`."""
    return _compute_spectrum(texture) > 0


def find_nearest_hashes(
    textures: Sequence[Array], hashes: Sequence[Array]
) -> Iterator[tuple[int, int, float]]:
    """Yield the index of a texture map, that of each closest hash, and the fraction of equal bits."""
    if not (count := min(CANDIDATE_COUNT, len(hashes))):
        return
    signs = np.where(hashes, np.float32(1), np.float32(-1))
    for start in range(0, len(textures), BLOCK_SIZE):
        block = textures[start : start + BLOCK_SIZE]
        # One matrix product selects a few candidates, and only those are compared at every crop.
        spectra = np.array([_compute_spectrum(texture) for texture in block]) * FREQUENCY_WEIGHTS
        coarse_scores = np.maximum(spectra @ signs.T, (spectra * MIRROR) @ signs.T)
        for index, (texture, scores) in enumerate(zip(block, coarse_scores, strict=True), start):
            candidates = np.argpartition(scores, -count)[-count:]
            for hash_index, similarity in zip(
                candidates, _compute_similarities(texture, signs[candidates]), strict=True
            ):
                yield index, int(hash_index), float(similarity)


def _compute_spectrum(texture: Array) -> Array:
    return (WINDOW @ texture @ WINDOW.T).ravel()


def _compute_similarities(texture: Array, signs: Array) -> Array:
    """Return the fraction of equal bits with each hash, at its best crop and mirroring."""
    vertical_spectra = WINDOWS @ texture
    mirrored_signs = np.concatenate([signs, signs * MIRROR]).T
    # One horizontal window at a time: that stays in the processor's cache, and is twice as fast.
    sums = [
        np.sign(vertical_spectra @ horizontal_basis.T).reshape(-1, BIT_COUNT) @ mirrored_signs
        for horizontal_basis in np.split(WINDOWS, len(SHIFTS) ** 2)
    ]
    return (1 + np.reshape(sums, (-1, len(signs))).max(axis=0).astype(float) / BIT_COUNT) / 2
