"""Recognition of B-mode ultrasound by its texture, with no network.

The beam travels downwards and resolves depth better than width, and breast tissue lies in layers parallel
to the skin. Gray levels therefore vary faster down the image than across it, at every scale, and fade with
depth. Photographs, MRI, mammograms and plots are nearly isotropic.
"""

import cv2
import numpy as np

from lobule.core.grid import Array
from lobule.processing.components import Patch
from lobule.processing.preprocess.resize import resize_image

WORKING_SIZE = 256  # Pixels along the longer side, at the finest scale.
MIN_WORKING_SIZE = 32
SCALE_COUNT = 3
CURVATURE_FLOOR = 0.25  # Gray levels. Flat regions count as isotropic.
ATTENUATION_WEIGHT = 0.12  # From a logistic regression of training ultrasound against MRI slices.
MIN_B_MODE_SCORE = 0.23  # The lowest of 2,130 training images scores 0.33.


def compute_b_mode_score(gray: Array, area: Patch) -> float:
    """Return how much a scan area resembles B-mode: about 0 if isotropic, and 0.9 for a typical scan.

    The score is the mean log ratio of vertical to horizontal second derivatives over `SCALE_COUNT` octaves,
    plus `ATTENUATION_WEIGHT` times the brightness lost from the upper to the lower half, in standard
    deviations.

    Args:
        gray: The 8-bit frame.
        area: The scan area in `gray`.
    """
    scale = WORKING_SIZE / max(area.mask.shape)
    height, width = (max(MIN_WORKING_SIZE, round(length * scale)) for length in area.mask.shape)
    image = resize_image(gray[area.box.slices], (height, width)).astype(np.float32)
    mask = cv2.resize(area.mask.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST)
    upper_mean, lower_mean = (
        cv2.mean(image[rows], mask[rows])[0] for rows in (slice(height // 2), slice(height // 2, None))
    )
    attenuation = (upper_mean - lower_mean) / (float(cv2.meanStdDev(image, mask=mask)[1][0, 0]) + 1)
    anisotropies = []
    for _ in range(SCALE_COUNT):
        vertical, horizontal = (
            np.abs(cv2.Sobel(image, cv2.CV_32F, dx=dx, dy=dy, ksize=1)) + CURVATURE_FLOOR
            for dx, dy in ((0, 2), (2, 0))
        )
        interior = cv2.erode(mask, np.ones((3, 3), np.uint8))
        anisotropies.append(cv2.mean(np.log(vertical / horizontal), interior)[0])
        image = np.asarray(cv2.pyrDown(image), np.float32)
        mask = np.ascontiguousarray(mask[::2, ::2])
    return float(np.mean(anisotropies)) + ATTENUATION_WEIGHT * attenuation
