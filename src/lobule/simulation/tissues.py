"""From shapes to each tissue's volume fraction in each voxel, and the exact labels."""

from dataclasses import dataclass

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.processing.resampling import resample_image
from lobule.simulation.fields import compute_ellipsoid_distance, compute_ramp, rasterize_tubes, sample_noise
from lobule.simulation.torso import Breast, compute_shape_fields

# In order of precedence: each tissue takes its fraction of what the earlier ones leave.
TISSUES = ("skin", "implant", "lesion", "vessel", "heart", "liver", "lung", "bone", "muscle", "gland", "fat")
COARSE_SPACING_MM = 3.5


@dataclass(frozen=True, eq=False)
class Anatomy:
    """The tissues of one simulated patient."""

    grid: Grid
    fractions: Array  # (tissues, slices, rows, columns)
    depth: Image  # mm behind the front of the chest, on a coarse grid
    masks: dict[str, Array]  # breast and fgt (1 right, 2 left), implant, and lesions

    def get_fraction(self, tissue: str) -> Array:
        """Return the volume fraction of `tissue` in each voxel."""
        return self.fractions[TISSUES.index(tissue)]


def build_anatomy(grid: Grid, breasts: list[Breast], lesion_count: int, rng: np.random.Generator) -> Anatomy:
    """Simulate `breasts` and the chest on a canonical `grid`, with `lesion_count` lesions."""
    uniform = rng.uniform
    coarse = grid.with_spacing((COARSE_SPACING_MM,) * 3)
    fields = compute_shape_fields(coarse, breasts, rng)
    edge = float(np.mean(grid.spacing)) / 2

    def upsample_field(name: str) -> Array:
        return resample_image(Image(fields[name], coarse), grid).array

    def compute_fraction(name: str) -> Array:
        return compute_ramp(upsample_field(name), -edge, edge)

    body, region = upsample_field("body"), upsample_field("breast")
    skin = uniform(1, 2.4) if rng.random() < 0.75 else uniform(2, 6) * compute_ramp(region, -10, 30) + 1
    layers = {name: compute_fraction(name) for name in ("implant", "heart", "liver", "bone", "muscle")}
    # Muscle is marbled with fat, and vessels branch through the lungs.
    marbling = sample_noise(grid, (uniform(4, 12), uniform(3, 6), uniform(4, 12)), rng)
    layers["lung"] = compute_fraction("cavity")
    layers["fat"] = np.ones((), np.float32)
    layers["heart"] = np.maximum(layers["heart"], layers["lung"] * compute_ramp(marbling, uniform(1.2, 3), 4))
    remaining = compute_ramp(body, -edge, edge)
    layers["skin"] = np.maximum(
        1 - compute_ramp(body - skin, -edge, edge) / np.maximum(remaining, 1e-3), compute_fraction("nipple")
    )
    layers["gland"], strands = _simulate_fgt(grid, upsample_field("glands"), rng)
    layers["gland"] *= compute_ramp(region, -edge, edge)
    layers["vessel"] = rasterize_tubes(grid, _sample_vessel_paths(breasts, rng))
    is_breast = (body > 0) & (region > 0) & (layers["implant"] < 0.5) & (layers["muscle"] < 0.5)
    layers["lesion"] = _simulate_lesions(
        grid, is_breast & (body > 6) & (region > 3), layers["gland"], lesion_count, rng
    )
    is_gland = is_breast & (np.maximum(layers["gland"], layers["lesion"]) >= 0.5)
    is_gland &= (layers["skin"] < 0.3) & (layers["vessel"] < 0.5)
    layers["gland"] = np.maximum(layers["gland"], strands)
    layers["muscle"] *= 1 - compute_ramp(marbling, uniform(-1.5, -0.2), -2.5)

    fractions = np.empty((len(TISSUES), *grid.shape), np.float32)
    for fraction, tissue in zip(fractions, TISSUES, strict=True):
        np.multiply(remaining, layers[tissue], out=fraction)
        remaining -= fraction
    sides = (1 + (grid.compute_coordinates(0) > 0)).astype(np.uint8)
    # The breast label covers all tissue between the skin and the chest wall, not only the mound.
    is_excluded = np.maximum.reduce([layers[name] for name in ("skin", "implant", "muscle")]) >= 0.5
    masks = {
        "breast": ((body > 0) & (upsample_field("anterior") > 0) & ~is_excluded) * sides,
        "fgt": is_gland * sides,
        "implant": (layers["implant"] >= 0.5).view(np.uint8),
        "lesions": (layers["lesion"] >= 0.5).view(np.uint8),
    }
    return Anatomy(grid, fractions, Image(fields["depth"], coarse), masks)


def _simulate_fgt(grid: Grid, envelope: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the fractions of FGT, from sparse to dense, and of ligaments, which are too thin to be FGT."""
    uniform = rng.uniform
    # The hanging breast draws its tissue out towards the nipple.
    size, elongation = uniform(1.8, 4.5), uniform(1, 3.5)
    pattern = sample_noise(grid, (1.3 * size, size * elongation, size), rng)
    sheets = np.abs(sample_noise(grid, (3.5 * size, 3 * size * elongation, 3 * size), rng))
    strands = (
        compute_ramp(sheets, uniform(0.08, 0.2), 0)
        * compute_ramp(pattern, -1, 1.5)
        * np.float32(uniform(0.1, 0.55))
    )
    pattern *= np.float32(uniform(0.4, 1))
    pattern += np.float32(uniform(0.15, 0.9)) * sample_noise(grid, uniform(9, 24), rng) - np.float32(
        uniform(0, 3)
    ) * (np.minimum(sheets, 1) - 0.6)
    pattern += np.minimum(envelope / np.float32(uniform(2, 7)), np.float32(uniform(0.5, 3))) + np.float32(
        uniform(-2.6, 0.4)
    )
    softness = uniform(0.3, 0.9)
    return compute_ramp(pattern, -softness, softness), strands


def _sample_vessel_paths(breasts: list[Breast], rng: np.random.Generator) -> list[tuple[Array, float]]:
    """Return the paths and radii of each breast's veins and of the internal thoracic vessels."""
    uniform = rng.uniform
    paths = []
    steps = np.linspace(0, 1, 200)[:, None]
    for breast in breasts:
        for _ in range(0 if breast.removed else rng.integers(3, 12)):
            angle, eccentricity = uniform(0, 2 * np.pi), uniform(0.3, 1)
            stops = [
                breast.get_point(
                    forward,
                    radial_scale * eccentricity * np.cos(turn),
                    radial_scale * eccentricity * np.sin(turn),
                )
                for forward, radial_scale, turn in (
                    (0, 1.1, angle),
                    (0.65, 1, angle + uniform(-1, 1)),
                    (0.92, 0.25, angle),
                )
            ]
            path = (1 - steps) ** 2 * stops[0] + 2 * steps * (1 - steps) * stops[1] + steps**2 * stops[2]
            path += sum(
                uniform(0, 5 / k, 3) * np.sin(steps * k * uniform(4, 9) + uniform(0, 7, 3)) for k in (1, 2, 4)
            )
            paths.append((path, uniform(0.5, 1.1) if rng.random() < 0.7 else uniform(1.1, 2.2)))
        paths.append(
            (
                np.array([breast.sign * uniform(18, 28), uniform(-3, 2), -90]) + steps * (0, 12, 180),
                uniform(1.2, 2.2),
            )
        )
    return paths


def _simulate_lesions(
    grid: Grid, allowed: Array, gland: Array, count: int, rng: np.random.Generator
) -> Array:
    uniform = rng.uniform
    fraction = np.zeros(grid.shape, np.float32)
    candidates = np.flatnonzero(allowed & (gland > 0.5))
    candidates = candidates if len(candidates) > 50 else np.flatnonzero(allowed)
    for _ in range(count if len(candidates) else 0):
        center = grid.to_patient(np.array(np.unravel_index(rng.choice(candidates), grid.shape))[::-1])
        is_mass = rng.random() < 0.7
        radii = (np.exp(uniform(np.log(4.5), np.log(30))) if is_mass else uniform(10, 26)) * uniform(
            0.7, 1.3, 3
        )
        window = grid.compute_window(center + np.outer([-1.6, 1.6], radii))
        window_grid = grid.crop(window)
        shape = compute_ellipsoid_distance(
            [window_grid.compute_coordinates(axis) for axis in range(3)], center.tolist(), radii.tolist()
        )
        shape += radii.min() * (
            uniform(0, 0.2) * sample_noise(window_grid, radii.min(), rng)
            + uniform(0, 0.1) * sample_noise(window_grid, 3, rng)
        )
        if not is_mass:
            shape = np.minimum(shape, 2 * sample_noise(window_grid, uniform(4, 8), rng) + uniform(0, 1.5))
        fraction[window] = np.maximum(fraction[window], compute_ramp(shape, -0.8, 0.8) * allowed[window])
    return fraction
