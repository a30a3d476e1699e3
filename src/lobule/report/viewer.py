"""The data of the MRI viewer, encoded as text for the page. assets/volumes.js decodes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lobule.core.grid import Array
from lobule.core.image import LabelMap
from lobule.io.volumes import encode_nifti
from lobule.processing.filters import find_label_windows
from lobule.report.html import ASSET_DIRECTORY
from lobule.report.overlays import encode_jpeg, to_base64
from lobule.report.scene import Scene
from lobule.report.slices import FGT_COLORS, SER_COLORS, classify_ser, get_acquisition_axis

NIIVUE_DIRECTORY = ASSET_DIRECTORY / "niivue"
# One byte holds all labels of a voxel: its SER class in the low three bits, and these flags.
LABEL_BITS = {"lesion": 8, "fgt": 16, "right": 32, "left": 64}
MAX_STRIP_HEIGHT = 4096  # Mobile browsers cannot decode a much taller canvas.
# A volume is encoded with the first quality that fits `MAX_VOLUME_BYTES`. Only noise needs the last.
JPEG_QUALITIES = (88, 75, 50, 20)
MAX_VOLUME_BYTES = 2_000_000


def encode_viewer_data(scene: Scene, fgt: Array, lesion_points: Mapping[int, Array]) -> dict[str, Any]:
    """Encode the library, volumes and settings of the viewer.

    Args:
        scene: The volumes to display.
        fgt: The boolean FGT mask on `scene.grid`.
        lesion_points: An LPS position inside each lesion, by id.

    Returns:
        The `viewer` variable of mri.html.
    """
    lesion_boxes = {
        lesion_id: _to_lps_corners(scene, window)
        for lesion_id, window in find_label_windows(scene.lesion_labels).items()
    }
    return {
        "niivue": to_base64((NIIVUE_DIRECTORY / "niivue.umd.js.gz").read_bytes()),
        "licenses": "\n".join((NIIVUE_DIRECTORY / name).read_text("utf-8") for name in ("LICENSE", "NOTICE")),
        # The images use this NIfTI header too, so the geometry has the same writer as the saved masks.
        "labels": to_base64(encode_nifti(_pack_labels(scene, fgt))),
        "images": {name: _encode_strips(volume) for name, volume in scene.volumes_by_name.items()},
        "settings": {
            "bits": LABEL_BITS,
            "serColors": SER_COLORS[1:].tolist(),
            "fgtColor": FGT_COLORS[1].tolist(),
            "plane": get_acquisition_axis(scene.source_grid),
            "lesionPoints": {
                lesion_id: point.round(2).tolist() for lesion_id, point in lesion_points.items()
            },
            "lesionBoxes": lesion_boxes,
        },
    }


def _to_lps_corners(scene: Scene, window: tuple[slice, ...]) -> list[list[float]]:
    """Return the LPS positions of the first and the last voxel of `window`."""
    return scene.grid.crop(window).compute_corners()[[0, -1]].round(2).tolist()


def _pack_labels(scene: Scene, fgt: Array) -> LabelMap:
    labels = scene.breast_labels.astype(np.uint8) * np.uint8(LABEL_BITS["right"])
    labels |= fgt * np.uint8(LABEL_BITS["fgt"])
    is_lesion = scene.lesion_labels > 0
    labels[is_lesion] |= LABEL_BITS["lesion"]
    if len(scene.phases) > 2:
        labels[is_lesion] |= classify_ser([volume[is_lesion] for volume in scene.intensities])
    return LabelMap(labels, scene.grid)


def _encode_strips(volume: Array) -> list[str]:
    """Stack the slices vertically and encode them as JPEG, which is smaller and faster than deflate."""
    rows = volume.reshape(-1, volume.shape[2])
    for quality in JPEG_QUALITIES:
        strips = [
            encode_jpeg(rows[start : start + MAX_STRIP_HEIGHT], quality)
            for start in range(0, len(rows), MAX_STRIP_HEIGHT)
        ]
        if sum(map(len, strips)) <= MAX_VOLUME_BYTES:
            break
    return [to_base64(strip) for strip in strips]
