"""Precision and recall of `lobule dataset check`, on copies planted among real ultrasound images.

Usage: python benchmarks/duplicates.py train|test [--scale IMAGES]
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from timing import get_data_directory

from lobule.datasets.check import check_dataset
from lobule.datasets.duplicates import ULTRASOUND_THRESHOLD, read_signatures
from lobule.datasets.manifest import read_manifest, select_split
from lobule.datasets.perceptual_hash import compute_hash, create_texture_map, find_nearest_hashes
from lobule.io.tables.writer import write_table


def resize_image(image, rng):
    scale = rng.uniform(0.35, 1.6)
    method = rng.choice([Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])
    size = (256, 256) if rng.random() < 0.3 else (round(image.width * scale), round(image.height * scale))
    return image.resize(size, int(method))


def recompress_image(image, rng):
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=int(rng.integers(15, 70)))
    return Image.open(stream)


def annotate_image(image, rng):
    """Two measurements with callipers, a box, text, and a filled label of up to 4% of the image."""
    image = image.convert("RGB")
    draw, size = ImageDraw.Draw(image), np.array(image.size)
    color = str(rng.choice(["white", "yellow", "lime"]))
    font = ImageFont.load_default(int(rng.integers(14, 28)))
    for _ in range(2):
        ends = rng.uniform(0.15, 0.85, (2, 2)) * size
        draw.line(ends.ravel().tolist(), color, 1)
        for end in ends:
            draw.text(tuple(end), "+", color, font, "mm", stroke_width=1)
    draw.rectangle((np.sort(rng.uniform(0.1, 0.9, (2, 2)), axis=0) * size).ravel().tolist(), None, color, 2)
    draw.text(tuple(rng.uniform(0, [0.5, 0.9]) * size), "LT BREAST 10:00 3 CM FN", color, font)
    corner = rng.uniform(0, 0.8, 2) * size
    draw.rectangle([*corner, *(corner + rng.uniform(0.1, 0.2, 2) * size)], "black", color)
    draw.text(tuple(corner + 4), "1.27 cm", color, font)
    return image


def crop_image(image, rng):
    left, top, right, bottom = rng.uniform(0, 0.05, 4) * np.tile(image.size, 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def mirror_image(image, rng):
    return ImageOps.mirror(image)


TRANSFORMS = {
    "resized": [resize_image],
    "re-compressed": [recompress_image],
    "annotated": [annotate_image],
    "cropped": [crop_image],
    "mirrored": [mirror_image],
    "annotated, resized, re-compressed": [annotate_image, resize_image, recompress_image],
    "cropped, annotated, resized, re-compressed": [
        crop_image,
        annotate_image,
        resize_image,
        recompress_image,
    ],
}


def write_copies(rows, directory):
    """Write a manifest with a copy of each image as another patient, cycling through `TRANSFORMS`."""
    rng, records, kinds = np.random.default_rng(0), [], {}
    for index, row in enumerate(rows):
        image = Image.open(row.paths["image"])
        kinds[row.case] = list(TRANSFORMS)[index % len(TRANSFORMS)]
        for transform in TRANSFORMS[kinds[row.case]]:
            image = transform(image, rng)
        image.save(directory / f"{row.case}.png", compress_level=1)
        records.append({"case": row.case, "image": row.paths["image"]})
        records.append({"case": f"{row.case} copy", "image": f"{row.case}.png"})
    write_table(directory / "manifest.csv", records)
    return kinds


def report_accuracy(rows):
    with tempfile.TemporaryDirectory() as directory:
        kinds = write_copies(rows, Path(directory))
        problems = check_dataset(directory).problems
    patient = {row.case: row.patient for row in rows}
    pairs = [
        [case.removesuffix(" copy") for case in (problem.case, problem.other_case)] for problem in problems
    ]
    detections = {a: problem.similarity for (a, b), problem in zip(pairs, problems, strict=True) if a == b}
    for kind in TRANSFORMS:
        planted = [case for case in kinds if kinds[case] == kind]
        similarities = [detections[case] for case in planted if case in detections]
        print(f"{kind}: {len(similarities)} of {len(planted)} found, the least alike at {min(similarities)}")
    false_match_count = sum(patient[a] != patient[b] for a, b in pairs)
    repeats = {
        frozenset(pair) for pair in pairs if pair[0] != pair[1] and patient[pair[0]] == patient[pair[1]]
    }
    print(
        f"recall {len(detections) / len(rows):.3f}; {len(pairs)} pairs reported, "
        f"{false_match_count} between two patients"
    )
    print(
        f"precision {1 - false_match_count / len(pairs):.3f}; "
        f"counting only planted pairs {len(detections) / len(pairs):.3f}"
    )
    print(f"{len(repeats)} pairs of one patient's own images are alike")


def report_cross_patient_similarity(name, rows):
    """Print the maximum similarity between images of different patients."""
    textures = [image.texture for image in read_signatures(rows)]
    similarities = find_nearest_hashes(textures, [compute_hash(texture) for texture in textures])
    print(
        f"{name}: two patients are alike by at most",
        max(similarity for a, b, similarity in similarities if rows[a].patient != rows[b].patient),
    )


def time_comparison(count):
    """Time the comparison of `count` random textures. Its cost does not depend on their content."""
    rng = np.random.default_rng(0)
    textures = [create_texture_map(rng.integers(0, 255, (128, 128), np.uint8)) for _ in range(count)]
    start = time.perf_counter(), time.process_time()
    similarities = find_nearest_hashes(textures, [compute_hash(texture) for texture in textures])
    false_match_count = sum(
        a != b and similarity >= ULTRASOUND_THRESHOLD for a, b, similarity in similarities
    )
    wall_seconds, cpu_seconds = time.perf_counter() - start[0], time.process_time() - start[1]
    print(
        f"{count} images compared in {wall_seconds:.0f} s ({cpu_seconds:.0f} s of processor time), "
        f"{false_match_count} false matches"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("split", nargs="?", default="test")
    parser.add_argument("--scale", type=int, metavar="IMAGES")
    arguments = parser.parse_args()
    if arguments.scale:
        time_comparison(arguments.scale)
    else:
        report_accuracy(select_split(read_manifest(get_data_directory() / "ultrasound"), arguments.split))
        for name in ("ultrasound", "mri/dce_crops"):
            report_cross_patient_similarity(
                name, select_split(read_manifest(get_data_directory() / name), arguments.split)
            )
