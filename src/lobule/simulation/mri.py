"""Simulated breast MRI studies, with exact labels."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.core.mri import MriStudy, Phase, Protocol, Role, Series, Volume
from lobule.processing.filters import blur_volume
from lobule.processing.registration import warp_image
from lobule.processing.resampling import resample_image
from lobule.simulation.fields import compute_ramp, sample_noise
from lobule.simulation.tissues import TISSUES, Anatomy, build_anatomy
from lobule.simulation.torso import Breast, sample_breasts

SEQUENCES = ("dce", "t1", "t2", "dwi")
PHASE_SECONDS = 300  # which puts the phases' middles at 150 s and 450 s
B_VALUE = 800
Ranges = dict[str, tuple[float, float]]

# Signal relative to that of FGT.
T1_SIGNALS: Ranges = {"skin": (0.7, 2.1), "implant": (0.05, 0.7), "lesion": (0.8, 1.1), "vessel": (0.6, 1.3)}
T1_SIGNALS |= {
    "heart": (0.6, 1.2),
    "liver": (0.9, 1.7),
    "lung": (0, 0.12),
    "bone": (0.25, 1.7),
    "muscle": (0.65, 1.2),
}
T2_SIGNALS: Ranges = {
    "skin": (0.6, 1.2),
    "implant": (1, 3),
    "lesion": (0.9, 1.8),
    "vessel": (1, 2.5),
    "fat": (0.1, 0.4),
}
T2_SIGNALS |= {
    "heart": (0.1, 0.5),
    "liver": (0.2, 0.5),
    "lung": (0, 0.05),
    "bone": (0.1, 0.4),
    "muscle": (0.2, 0.5),
}
ADC_VALUES: Ranges = {
    "lesion": (0.7, 1.3),
    "gland": (1.5, 2.1),
    "muscle": (1.2, 1.6),
    "fat": (0.2, 0.6),
}  # 10⁻³ mm²/s
# The early rise as a fraction of the signal, and the late rise as a fraction of the early one.
EARLY_RISES: Ranges = {
    "skin": (0.05, 0.7),
    "lesion": (1, 2.4),
    "vessel": (1, 3),
    "heart": (1.5, 4),
    "liver": (0.4, 1.3),
}
EARLY_RISES |= {
    "lung": (0.3, 1.5),
    "bone": (0, 0.4),
    "muscle": (0.05, 0.35),
    "gland": (0.03, 0.6),
    "fat": (0, 0.12),
}
LATE_FACTORS: Ranges = {
    "lesion": (0.65, 1.25),
    "vessel": (0.6, 1),
    "heart": (0.55, 0.85),
    "liver": (0.7, 1.1),
}


@dataclass(frozen=True, eq=False)
class SimulatedStudy:
    """A study with its exact masks."""

    study: MriStudy
    masks: dict[str, LabelMap]  # breast and fgt (1 right, 2 left), implant, and lesions


def simulate_mri(
    seed: int,
    *,
    sequences: Collection[str] = SEQUENCES,
    pixel_mm: float = 1.0,
    sagittal: bool | None = None,
    lesions: int | None = None,
    implant: bool | None = None,
    mastectomy: bool | None = None,
    fat_suppressed: bool | None = None,
    artefacts: float = 1.0,
) -> SimulatedStudy:
    """Simulate one study with its exact masks. An argument that is None is sampled from `seed`.

    Args:
        seed: Determines every array.
        sequences: Which of `SEQUENCES` to image.
        pixel_mm: The in-plane spacing.
        sagittal: Image one breast sagittally, instead of both axially.
        lesions: The number of lesions.
        implant: Add an implant to one or both breasts.
        mastectomy: Remove one breast.
        fat_suppressed: Suppress fat in the DCE series.
        artefacts: A factor on shading, noise, motion and failed fat suppression.
    """
    rng = np.random.default_rng([seed, 1])

    def sample_flag(argument: bool | None, chance: float) -> bool:
        sampled = rng.random() < chance
        return sampled if argument is None else argument

    sagittal, fat_suppressed = sample_flag(sagittal, 0.35), sample_flag(fat_suppressed, 0.88)
    breasts = sample_breasts(rng, sample_flag(implant, 0.12), sample_flag(mastectomy, 0.1) and not sagittal)
    count = int(rng.choice([0, 1, 1, 2]))
    grid = _sample_field_of_view(breasts, sagittal, pixel_mm, rng)
    scanner = SimulatedScanner(
        build_anatomy(grid, breasts, count if lesions is None else lesions, rng), artefacts, rng
    )
    # Scanners store a sagittal slice with the head at the top.
    stored = _to_sagittal(grid) if sagittal else grid
    series: list[Series] = []

    def add_series(role: Role, protocol: Protocol, images: list[Array]) -> Series:
        number = len(series) + 1
        arrays = [np.ascontiguousarray(resample_image(Image(image, grid), stored).array) for image in images]
        volumes = [Volume(stored, partial(array.take, axis=0), number) for array in arrays]
        if role == "dwi":
            volumes = [replace(volume, b_value=b) for volume, b in zip(volumes, (0, B_VALUE), strict=True)]
        series.append(Series(number, f"simulated {role}", role, "simulated", 0, volumes, protocol))
        return series[-1]

    phases = []
    if "dce" in sequences:
        dce = add_series(
            "dce", Protocol(5, 2, 12, fat_suppressed=fat_suppressed), scanner.acquire_dce(fat_suppressed)
        )
        phases = [Phase(volume, PHASE_SECONDS * (index - 0.5)) for index, volume in enumerate(dce.volumes)]
    if "t1" in sequences:
        add_series("t1", Protocol(600, 10, 90, spin_echo=True, fat_suppressed=False), [scanner.acquire_t1()])
    if "t2" in sequences:
        add_series("t2", Protocol(4000, 80, 90, spin_echo=True, fat_suppressed=True), [scanner.acquire_t2()])
    if "dwi" in sequences:
        add_series("dwi", Protocol(6000, 60, 90, spin_echo=True, fat_suppressed=True), scanner.acquire_dwi())
    masks = {
        name: LabelMap(resample_image(LabelMap(mask, grid), stored).array, stored)
        for name, mask in scanner.anatomy.masks.items()
    }
    return SimulatedStudy(MriStudy(f"simulated-{seed:04d}", series, phases=phases), masks)


def _sample_field_of_view(
    breasts: list[Breast], sagittal: bool, pixel: float, rng: np.random.Generator
) -> Grid:
    uniform = rng.uniform
    thickness = pixel * rng.uniform(1.8, 3.2)
    front = -max(breast.radii[1] for breast in breasts) - uniform(15, 45)
    if sagittal:
        breast, side = breasts[rng.integers(2)], uniform(180, 220)
        half = breast.radii[0] + uniform(5, 25)
        low, extent = (
            (breast.base[0] - half, front, uniform(-15, 15) - side / 2),
            (2 * half, max(side, 35 - front), side),
        )
    else:
        wide, tall = uniform(300, 360), uniform(150, 210)
        low, extent = (
            (uniform(-12, 12) - wide / 2, front, uniform(-15, 15) - tall / 2),
            (wide, uniform(90, 200) - front, tall),
        )
    steps = (thickness, pixel, pixel) if sagittal else (pixel, pixel, thickness)
    affine = np.diag([*steps, 1.0])
    affine[:3, 3] = low
    return Grid(tuple(np.ceil(np.divide(extent, steps)).astype(int)[::-1]), affine)


def _to_sagittal(grid: Grid) -> Grid:
    affine = grid.affine[:, [1, 2, 0, 3]] * (1, -1, -1, 1)
    slices, rows, columns = grid.shape
    affine[:3, 3] = grid.to_patient(np.array([columns - 1, 0, slices - 1]))
    return Grid((columns, slices, rows), affine)


class SimulatedScanner:
    """Acquires images of one anatomy with one coil. The order of calls determines the random values."""

    def __init__(self, anatomy: Anatomy, artefacts: float, rng: np.random.Generator) -> None:
        self.anatomy = anatomy
        self.artefacts = artefacts
        self.rng = rng
        uniform = rng.uniform
        depth = anatomy.depth
        floor = uniform(0.1, 0.6)
        falling = floor + (1 - floor) * np.exp(
            -np.maximum(depth.array + uniform(0, 40), 0) / uniform(30, 140)
        )
        shading = np.exp(artefacts * uniform(0.05, 0.3) * sample_noise(depth.grid, uniform(70, 160), rng))
        self.coil = self._upsample_field(falling * shading)
        self.texture = sample_noise(anatomy.grid, uniform(3, 9), rng)

    def acquire_dce(self, fat_suppressed: bool) -> list[Array]:
        """Return the pre-contrast, early and late phase."""
        rng = self.rng
        uniform = rng.uniform
        anatomy = self.anatomy
        signal = self._sample_tissue_values(T1_SIGNALS, 1) * self._create_tissue_factors("fat", 0)
        fat = anatomy.get_fraction("fat") * self._sample_fat_signal(fat_suppressed)
        rise, later = (
            self._sample_tissue_values(EARLY_RISES, 0),
            self._sample_tissue_values(LATE_FACTORS, uniform(1.2, 1.9)),
        )
        # Glands enhance in patches and foci, and a tumour's core may not at all.
        patchy = np.exp(uniform(0.1, 0.45) * self.texture)
        core = 1 - anatomy.get_fraction("lesion") * compute_ramp(
            sample_noise(anatomy.grid, 12, rng), 0.6, 1.4
        ) * np.float32(uniform(0, 0.8))
        uneven = (
            1
            + (patchy - 1) * (1 - 0.6 * anatomy.get_fraction("lesion") - 0.8 * anatomy.get_fraction("heart"))
        ) * core
        water = self._mix_tissues(signal)
        opposed = rng.random() < 0.25
        level = self._sample_noise_level()
        images = []
        for phase, gain in enumerate((0 * rise, rise, rise * later)):
            enhanced = water + self._mix_tissues(signal * gain) * uneven if phase else water
            # At some echo times water and fat cancel where they share a voxel.
            image = np.abs(enhanced - fat) if opposed else enhanced + fat
            images.append(self._acquire_magnitude(image if phase == 1 else self._apply_motion(image), level))
        return images

    def acquire_t1(self) -> Array:
        """Return a T1-weighted image without fat suppression."""
        # Beside bright fat, skin may not show at all.
        signal = self._sample_tissue_values(
            T1_SIGNALS | {"skin": (-0.5, 1.2), "heart": (0.2, 1.1), "bone": (0.3, 2.5)}, 1
        ).clip(min=0)
        signal[TISSUES.index("fat")] = bright = self.rng.uniform(1.8, 4.5)
        return self._acquire_magnitude(
            self._mix_tissues(signal / bright * 1.5), 0.6 * self._sample_noise_level()
        )

    def acquire_t2(self) -> Array:
        """Return a fat-suppressed T2-weighted image."""
        return self._acquire_magnitude(
            self._mix_tissues(self._sample_tissue_values(T2_SIGNALS, 1)), self._sample_noise_level()
        )

    def acquire_dwi(self) -> list[Array]:
        """Return diffusion-weighted images at b = 0 and `B_VALUE`."""
        signal, adc = (
            self._sample_tissue_values(T2_SIGNALS | {"fat": (0.02, 0.1)}, 1),
            self._sample_tissue_values(ADC_VALUES, 2.5),
        )
        level = 0.2 * self._sample_noise_level()
        return [
            self._acquire_magnitude(self._mix_tissues(signal * np.exp(-b * adc / 1000)), level)
            for b in (0, B_VALUE)
        ]

    def _sample_tissue_values(self, ranges: Ranges, default: float) -> Array:
        return np.array([self.rng.uniform(*ranges.get(name, (default,) * 2)) for name in TISSUES], np.float32)

    @staticmethod
    def _create_tissue_factors(tissue: str, factor: float) -> Array:
        return np.array([factor if name == tissue else 1 for name in TISSUES], np.float32)

    def _mix_tissues(self, values: Array) -> Array:
        return np.tensordot(values.astype(np.float32), self.anatomy.fractions, 1)

    def _upsample_field(self, coarse: Array) -> Array:
        return resample_image(Image(coarse, self.anatomy.depth.grid), self.anatomy.grid).array

    def _sample_fat_signal(self, suppressed: bool) -> Array:
        uniform = self.rng.uniform
        coarse = self.anatomy.depth.grid
        if not suppressed:
            return np.asarray(uniform(1.6, 3.5), np.float32)
        # Suppression fails where the field is off, which it is most where tissue meets air.
        air = 1 - resample_image(Image(self.anatomy.fractions.sum(axis=0), self.anatomy.grid), coarse).array
        off = sample_noise(coarse, uniform(50, 130), self.rng) + uniform(0, 3) * blur_volume(
            air, 10 / coarse.spacing[0]
        )
        failed = compute_ramp(off, start := uniform(0.7, 1.6), start + uniform(0.4, 1.5)) * (
            self.rng.random() < 0.6
        )
        uneven = np.exp(uniform(0, 0.2) * sample_noise(coarse, 50, self.rng))
        return self._upsample_field(
            uniform(0.12, 0.62) * uneven + self.artefacts * uniform(0.4, 1.6) * failed
        )

    def _sample_noise_level(self) -> float:
        return self.artefacts * float(np.exp(self.rng.uniform(np.log(0.015), np.log(0.13))))

    def _apply_motion(self, image: Array) -> Array:
        coarse = self.anatomy.depth.grid
        amplitude = self.artefacts * self.rng.uniform(0, 0.8) ** 2
        field = [Image(amplitude * sample_noise(coarse, 90, self.rng), coarse) for _ in range(3)]
        return warp_image(Image(image, self.anatomy.grid), field).array

    def _acquire_magnitude(self, signal: Array, level: float) -> Array:
        """Return `signal` with coil shading and Rician noise of standard deviation `level`."""
        real = signal * self.coil * (1 + np.float32(self.rng.uniform(0, 0.07)) * self.texture)
        real += np.float32(level) * self.rng.standard_normal(real.shape, np.float32)
        # The other channel's noise adds to the power. Its mean would do in tissue, but not in air.
        power = real * real + np.float32(level**2) * self.rng.standard_exponential(real.shape, np.float32)
        return (300 * np.sqrt(power) + 0.5).astype(np.uint16)
