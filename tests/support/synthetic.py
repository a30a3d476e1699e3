"""Synthetic ultrasound inputs, and small helpers."""

import csv
import io

import numpy as np
import pydicom
from PIL import Image
from pydicom.dataset import Dataset

from lobule.simulation.ultrasound import as_dicom, simulate_ultrasound


def compute_dice(a, b):
    a, b = np.asarray(a) > 0, np.asarray(b) > 0
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def save_image(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def create_ultrasound_dataset(frames, seed=0):
    frames = np.asarray(frames)
    return pydicom.dcmread(io.BytesIO(as_dicom(frames.reshape(-1, *frames.shape[-2:]), seed)))


def create_region(x0, y0, x1, y1, cm, data_type=1, spatial_format=1):
    item = Dataset()
    item.RegionSpatialFormat, item.RegionDataType = spatial_format, data_type
    item.RegionLocationMinX0, item.RegionLocationMinY0 = x0, y0
    item.RegionLocationMaxX1, item.RegionLocationMaxY1 = x1, y1
    item.PhysicalUnitsXDirection = item.PhysicalUnitsYDirection = 3
    item.PhysicalDeltaX, item.PhysicalDeltaY = cm if isinstance(cm, tuple) else (cm, cm)
    return item


def write_dataset(directory):
    """Eight patients with two images each. Every fourth image is normal, and two patients are `test`."""
    lines = ["case,patient,site,split,spacing_mm,image,mask,diagnosis"]
    for index in range(16):
        lesion = index % 4 != 3
        phantom = simulate_ultrasound(100 + index, lesion)
        save_image(directory / f"images/c{index}.png", phantom.image)
        save_image(directory / f"masks/c{index}.png", phantom.mask)
        site, split = "ab"[index // 2 % 2], "test" if index >= 12 else "train"
        lines.append(
            f"c{index},p{index // 2},{site},{split},{'0.08' if site == 'a' else ''},"
            f"images/c{index}.png,masks/c{index}.png,{'mass' if lesion else 'normal'}"
        )
    (directory / "manifest.csv").write_text("\n".join(lines) + "\n")
    return directory / "manifest.csv"
