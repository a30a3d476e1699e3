"""Motion correction: the residual of a known deformation, and the volume change of a lesion."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage
from timing import unpack_study

import lobule
from lobule.core.image import Image
from lobule.processing.preprocess.volume import compute_bounding_slices
from lobule.processing.registration import estimate_motion, warp_image
from lobule.processing.resampling import resample_image
from lobule.simulation.mri import simulate_mri


def deform_image(image):
    positions, spacing = (
        np.indices(image.grid.shape, np.float32),
        np.reshape(image.grid.spacing, (3, 1, 1, 1)),
    )
    wave = np.sin(positions[1] * spacing[1] / 45) * np.cos(positions[2] * spacing[2] / 60)
    shifts = np.array([1 + wave, 2.5 * wave, 1 - 2 * wave])
    moved = ndimage.map_coordinates(image.array, positions + shifts / spacing, order=1, mode="nearest")
    return Image(moved, image.grid), -shifts


def compute_errors(fixed, moving, mask):
    """Return the mean displacement error in mm within `mask`, before and after registration."""
    moved, expected_field = deform_image(moving)
    field = np.array(
        [resample_image(component, fixed.grid).array for component in estimate_motion(fixed, moved)]
    )
    return [np.linalg.norm(error, axis=0)[mask].mean() for error in (expected_field, field - expected_field)]


results = []
for seed in range(10, 18):
    options = {"sagittal": True, "lesions": 1, "implant": False, "fat_suppressed": True, "artefacts": 0.3}
    simulated = simulate_mri(seed, sequences=["dce"], **options)
    pre, early, _ = (phase.volume.load() for phase in simulated.study.phases)
    lesion = Image(simulated.masks["lesions"].array.astype(np.float32), pre.grid)
    volume_ratio = (
        warp_image(deform_image(lesion)[0], estimate_motion(pre, deform_image(early)[0])).array.sum()
        / lesion.array.sum()
    )
    results.append([*compute_errors(early, pre, simulated.masks["fgt"].array > 0), volume_ratio])
before, after, volume_ratio = np.transpose(results)
print(f"simulated: {before.mean():.2f} to {after.mean():.2f} mm (worst {after.max():.2f})")
print(f"lesion volume kept: {volume_ratio.mean():.1%} ({volume_ratio.min():.1%} to {volume_ratio.max():.1%})")

with tempfile.TemporaryDirectory() as name:
    study = lobule.read(unpack_study("siemens_axial", Path(name)))
    breast = lobule.analyze(study).breast
    grid = breast.grid.crop(compute_bounding_slices(breast, breast.grid, 12))
    pre, early = (resample_image(phase.volume.load(), grid) for phase in study.phases[:2])
inside, registered = resample_image(breast, grid).array > 0, warp_image(pre, estimate_motion(early, pre))
print("siemens_axial, bent: {:.2f} to {:.2f} mm".format(*compute_errors(early, registered, inside)))
losses = [
    np.minimum(early.array - image.array.astype(np.float32), 0)[inside].mean() for image in (pre, registered)
]
print("siemens_axial, mean negative subtraction: {:.2f} to {:.2f}".format(*losses))
