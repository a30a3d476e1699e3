import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from lobule.core.image import Image
from lobule.processing.registration import _run_demons, correct_motion, estimate_motion, warp_image
from lobule.processing.resampling import resample_image
from lobule.simulation.mri import simulate_mri


@pytest.fixture(scope="module")
def static_study():
    options = {"sagittal": True, "lesions": 1, "implant": False, "fat_suppressed": True, "artefacts": 0.3}
    simulated = simulate_mri(4, sequences=["dce"], **options)
    return [phase.volume.load() for phase in simulated.study.phases], simulated.masks


def apply_deformation(image):
    """Return `image` deformed by up to 4 mm, and the first-order inverse field in mm."""
    indices = np.indices(image.grid.shape, np.float32)
    wave = np.sin(indices[1] * image.grid.spacing[1] / 45) * np.cos(indices[2] * image.grid.spacing[2] / 60)
    shifts = np.array([1 + wave, 2.5 * wave, 1 - 2 * wave])
    deformed = ndimage.map_coordinates(
        image.array, indices + shifts / np.reshape(image.grid.spacing, (3, 1, 1, 1)), order=1, mode="nearest"
    )
    return Image(deformed, image.grid), -shifts


def test_estimate_motion_recovers_known_deformation(static_study):
    (pre, early, _), masks = static_study
    deformed, expected = apply_deformation(pre)
    field = np.array(
        [resample_image(component, pre.grid).array for component in estimate_motion(early, deformed)]
    )
    for name in ("fgt", "lesions"):
        before, after = (
            np.linalg.norm(error, axis=0)[masks[name].array > 0].mean()
            for error in (expected, field - expected)
        )
        assert after < 0.5 * before


@pytest.mark.parametrize("moving", [0, 2])
def test_warp_preserves_enhancing_lesion_volume(static_study, moving):
    phases, masks = static_study
    lesion = Image(masks["lesions"].array.astype(np.float32), phases[0].grid)
    # The lesion is in the moving image, and may be absent from the fixed one.
    field = estimate_motion(phases[moving], apply_deformation(phases[1])[0])
    assert warp_image(apply_deformation(lesion)[0], field).array.sum() == pytest.approx(
        lesion.array.sum(), rel=0.05
    )


def test_demons_agree_with_itk():
    fixed = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(40, 30, 36)), 2).astype(np.float32)
    moving = ndimage.shift(fixed, (0.8, -0.5, 0.3), mode="nearest")
    demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    demons.SetNumberOfIterations(10)
    demons.SetMaximumRMSError(0)
    demons.SetStandardDeviations(1.5)
    expected = sitk.GetArrayFromImage(demons.Execute(*map(sitk.GetImageFromArray, (fixed, moving))))
    actual = np.stack(_run_demons(fixed, moving, 10)[::-1], axis=-1)
    assert np.linalg.norm(actual - expected, axis=-1)[6:-6, 6:-6, 6:-6].mean() < 0.05


def test_correct_motion_returns_aligned_phase_unchanged(static_study):
    pre = static_study[0][0]
    assert correct_motion(pre, pre)[0].array is pre.array
