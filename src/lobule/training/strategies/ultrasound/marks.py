"""Augmentation with synthetic calipers, text and boxes.

Sonographers annotate lesions, so in real data an annotation predicts the label. Drawing annotations on both
lesions and normal tissue removes that correlation.
"""

import string
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lobule.core.box import Box
from lobule.core.grid import Array

LETTERS = list(string.ascii_uppercase + string.digits + " .:")


def paint_marks(image: Array, lesion: Box | None, rng: np.random.Generator) -> Array:
    """Return a copy of the square `image` with random annotations. Some calipers measure `lesion`."""
    side = len(image)
    canvas = Image.fromarray(image).copy()
    draw = ImageDraw.Draw(canvas)
    gray_level, width = int(rng.integers(170, 256)), int(rng.integers(1, 3))
    if rng.random() < 0.7:
        center, radii = rng.uniform((0.15, 0.1), (0.85, 0.7)) * side, rng.uniform(0.03, 0.2, 2) * side
        if lesion is not None and rng.random() < 0.5:
            radii = np.array([lesion.width, lesion.height]) / 2
            center = np.array(lesion[:2]) + radii
        rotation = rng.normal(0, 0.3)
        for angle in (rotation, rotation + np.pi / 2)[: rng.integers(1, 3)]:
            arm = radii * (np.cos(angle), np.sin(angle))
            _draw_caliper(
                draw, center - arm, center + arm, rng.uniform(0.007, 0.018) * side, gray_level, width, rng
            )
    if rng.random() < 0.5:
        text = "".join(rng.choice(LETTERS, rng.integers(2, 14)))
        font = _load_font(max(6, int(side * rng.uniform(0.025, 0.05))))
        draw.text(tuple(rng.uniform(0, 0.9, 2) * side), text, fill=gray_level, font=font)
    if rng.random() < 0.15:
        corners = np.concatenate([rng.uniform(0.02, 0.35, 2), rng.uniform(0.55, 0.98, 2)]) * side
        draw.rectangle(corners.tolist(), outline=gray_level, width=width)
    if rng.random() < 0.15:
        # A body pictogram, which only some scanners display.
        x, y = rng.choice([0, 0.88]) * side, rng.uniform(0.78, 0.88) * side
        draw.rectangle([x, y, x + 0.12 * side, y + 0.14 * side], fill=gray_level // 2, outline=gray_level)
    return np.array(canvas)


def _draw_caliper(
    draw: ImageDraw.ImageDraw,
    start: Array,
    end: Array,
    arm: float,
    gray_level: int,
    width: int,
    rng: np.random.Generator,
) -> None:
    strokes = ((1, 0), (0, 1)) if rng.random() < 0.7 else ((1, 1), (1, -1))
    for x, y in (start, end):
        for dx, dy in strokes:
            draw.line([x - dx * arm, y - dy * arm, x + dx * arm, y + dy * arm], fill=gray_level, width=width)
    if rng.random() < 0.6:
        dot_count = max(2, int(np.hypot(*(end - start)) / rng.uniform(3, 9)))
        for x, y in np.linspace(start, end, dot_count, dtype=int).tolist():
            draw.rectangle([x, y, x + width - 1, y + width - 1], fill=gray_level)


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
