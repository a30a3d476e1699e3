"""Simulated B-mode images: layered tissue and a mass, seen through speckle and attenuation."""

import io
from dataclasses import dataclass

import cv2
import numpy as np

from lobule.core.grid import Array

SHAPE = (400, 480)
SPACING_MM = 0.08
SCREEN, SCAN_CORNER = (560, 720), (90, 120)  # (rows, columns)


@dataclass(frozen=True, eq=False)
class Phantom:
    """An 8-bit image with its exact lesion mask."""

    image: Array
    mask: Array


def simulate_ultrasound(seed: int, lesion: bool = True) -> Phantom:
    """Simulate a B-mode scan area, with one hypoechoic mass if `lesion`."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(SHAPE, np.float32)
    depth = rows / SHAPE[0] + 0.03 * _sample_noise(rng, 60, 50) * np.minimum(1, rows / 120)
    # Decibels by depth: skin, fat, gland, fat again, muscle, and the dark beyond the pleura.
    layers = (
        [0, 0.045, 0.06, 0.2, 0.24, 0.62, 0.66, 0.72, 0.74, 0.92, 0.94, 1],
        [6, 4, -7, -7, 2, 1, -7, -7, -3, -6, 2, -14],
    )
    echo = np.interp(depth, *layers) + 2.5 * _sample_noise(rng, 2.5, 14) + 1.5 * _sample_noise(rng, 8, 16)
    echo += 8 * np.exp(-((_sample_noise(rng, 14, 70) / 0.1) ** 2))  # ligaments and fascia
    mask = np.zeros(SHAPE, bool)
    if lesion:
        x, y = rng.uniform(0.3, 0.7) * SHAPE[1], rng.uniform(0.32, 0.48) * SHAPE[0]
        width = rng.uniform(45, 85)
        u, v = (columns - x) / width, (rows - y) / (width * rng.uniform(0.55, 0.85))
        angle = np.arctan2(v, u)
        lobes = sum(rng.uniform(0, 0.14 / k) * np.cos(k * angle + rng.uniform(0, 6.28)) for k in range(2, 8))
        mask = np.hypot(u, v) < 1 + lobes
        inside = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1.5)
        behind = cv2.GaussianBlur(np.cumsum(inside, axis=0, dtype=np.float64) / width, (0, 0), 5)
        echo = (1 - inside) * (echo + rng.uniform(-2, 4) * behind) + inside * rng.uniform(-24, -17)
    amplitude = 10 ** ((echo - 7 * rows / SHAPE[0]) / 20)
    speckle = np.hypot(_sample_noise(rng, 0.8, 2), _sample_noise(rng, 0.8, 2))
    decibels = cv2.GaussianBlur(20 * np.log10(amplitude * speckle + 1e-3), (0, 0), 1.1)
    return Phantom(((decibels + 32) * (255 / 56)).clip(0, 255).astype(np.uint8), mask)


def _sample_noise(rng: np.random.Generator, row_sigma: float, column_sigma: float) -> Array:
    """Smooth noise of unit variance."""
    field = cv2.GaussianBlur(
        rng.standard_normal(SHAPE, np.float32), (0, 0), sigmaX=column_sigma, sigmaY=row_sigma
    )
    return field / field.std()


def on_screen(phantom: Phantom) -> Phantom:
    """Return `phantom` on a scanner's screen, with a banner, settings, a grey bar and a depth scale."""
    screen, mask = np.zeros(SCREEN, np.uint8), np.zeros(SCREEN, bool)
    top, left = SCAN_CORNER
    scan = np.s_[top : top + SHAPE[0], left : left + SHAPE[1]]
    screen[:40], screen[scan], mask[scan] = 52, phantom.image, phantom.mask
    screen[top : top + 160, 670:686] = np.linspace(255, 0, 160)[:, None]
    screen[top : top + SHAPE[0] : round(5 / SPACING_MM), 612:622] = 220
    captions = {
        (12, 26): "SIMULATED - NOT A PATIENT",
        (12, 110): "L12",
        (12, 132): "Gn 52",
        (300, 530): "LT 2:00",
    }
    for corner, caption in captions.items():
        cv2.putText(screen, caption, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.55, (230,), 1, cv2.LINE_AA)
    return Phantom(screen, mask)


def as_dicom(frames: Array, seed: int) -> bytes:
    """Encode `on_screen` images, (frames, rows, columns), as a calibrated DICOM file of a left breast."""
    from pydicom import uid
    from pydicom.dataset import Dataset

    dataset, region = Dataset(), Dataset()
    dataset.SOPClassUID = (
        uid.UltrasoundMultiFrameImageStorage if len(frames) > 1 else uid.UltrasoundImageStorage
    )
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        setattr(dataset, keyword, uid.generate_uid(entropy_srcs=["lobule", keyword, str(seed)]))
    dataset.Modality, dataset.ImageLaterality, dataset.PatientID = "US", "L", f"SIMULATED{seed}"
    dataset.set_pixel_data(
        frames if len(frames) > 1 else frames[0], "MONOCHROME2", 8, generate_instance_uid=False
    )
    region.RegionSpatialFormat = region.RegionDataType = 1
    region.RegionLocationMinY0, region.RegionLocationMinX0 = SCAN_CORNER
    region.RegionLocationMaxY1, region.RegionLocationMaxX1 = (np.add(SCAN_CORNER, SHAPE) - 1).tolist()
    region.PhysicalUnitsXDirection = region.PhysicalUnitsYDirection = 3
    region.PhysicalDeltaX = region.PhysicalDeltaY = SPACING_MM / 10
    dataset.SequenceOfUltrasoundRegions = [region]
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
