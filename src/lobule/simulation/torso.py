"""The shape of a prone chest and its breasts, as distances in mm that are positive inside.

The origin is behind the sternum, level with the nipples. Sizes range past what real bodies do, so that a
network has to learn how the parts fit together.
"""

from dataclasses import dataclass

import numpy as np

from lobule.core.grid import Array, Grid
from lobule.simulation.fields import (
    Points,
    blend_shapes,
    compute_ellipsoid_distance,
    compute_ramp,
    sample_noise,
)


@dataclass(frozen=True)
class Breast:
    """The shape parameters of one breast, in mm."""

    sign: int  # -1 is the patient's right
    base: tuple[float, float, float]
    radii: tuple[float, float, float]  # the middle one is its length
    lean: tuple[float, float]  # mm across and up, for each mm forward
    power: float
    implant: bool
    removed: bool

    def remove_lean(self, points: Points) -> Points:
        """Return `points` sheared so that the breast's axis runs along y."""
        x, y, z = points
        forward = np.maximum(self.base[1] - y, 0)
        return x - self.lean[0] * forward, y, z - self.lean[1] * forward

    def get_point(self, forward: float, across: float = 0, up: float = 0) -> Array:
        """Return the LPS point at the given fractions of the radii."""
        x, y, z = np.multiply(self.radii, (across, forward, up))
        return np.add(self.base, (x + self.lean[0] * y, -y, z + self.lean[1] * y))


def sample_breasts(rng: np.random.Generator, implant: bool, mastectomy: bool) -> list[Breast]:
    """Return a random right and left breast."""
    uniform = rng.uniform
    size, is_compressed = uniform(0, 1), rng.random() < 0.5
    width = uniform(26, 36) + 18 * size if is_compressed else uniform(42, 56) + 24 * size
    length, height = (
        uniform(38, 70) + size * uniform(20, 110 if is_compressed else 75),
        uniform(48, 66) + (36 if is_compressed else 26) * size,
    )
    separation, power = (
        max(uniform(72, 102), width + uniform(14, 28)),
        uniform(2.4, 3.6) if is_compressed else uniform(1.7, 2.5),
    )
    lean, level = (uniform(-0.12, 0.15), uniform(-0.25, 0.1)), uniform(-12, 12)
    affected_side, is_bilateral = rng.choice([-1, 1]), rng.random() < 0.7
    return [
        Breast(
            sign=sign,
            base=(sign * (separation + uniform(-5, 5)), uniform(-20, -8), level + uniform(-7, 7)),
            radii=(width * uniform(0.9, 1.1), length * uniform(0.88, 1.12), height * uniform(0.92, 1.08)),
            lean=(sign * lean[0] + uniform(-0.06, 0.06), lean[1] + uniform(-0.06, 0.06)),
            power=power,
            implant=implant
            and (is_bilateral or sign != affected_side)
            and not (mastectomy and sign == affected_side),
            removed=mastectomy and sign == affected_side,
        )
        for sign in (-1, 1)
    ]


def compute_shape_fields(grid: Grid, breasts: list[Breast], rng: np.random.Generator) -> dict[str, Array]:
    """Return a signed distance field for each structure. They are smooth, so `grid` may be coarse."""
    uniform = rng.uniform
    bend, ripple = uniform(1.5, 4), uniform(0.2, 1.3)
    x, y, z = (
        (
            grid.compute_coordinates(axis)
            + bend * sample_noise(grid, 70, rng)
            + ripple * sample_noise(grid, 22, rng)
        ).astype(np.float32)
        for axis in range(3)
    )
    points, side = (x, y, z), np.abs(x)
    rough = sample_noise(grid, 25, rng)

    # The rib cage narrows and falls back towards the neck.
    wide, deep, above = uniform(108, 142), uniform(72, 102), np.maximum(z + 20, 0) / 100
    front = (
        y - uniform(8, 26) * above**2 - uniform(-0.05, 0.2) * z - uniform(-3, 9) * np.exp(-((x / 35) ** 2))
    )
    cavity = compute_ellipsoid_distance(
        (x * (1 + uniform(0.08, 0.25) * above**2), front), (0, deep), (wide, deep), uniform(2.1, 2.9)
    )
    wall = uniform(6, 12) + uniform(0, 14) * compute_ramp(front, 35, 110)

    # Pectoralis major thickens upwards, and there leaves the ribs for the arm, with fat behind it.
    lowest, bulk = uniform(-65, -15), uniform(6, 24)
    edge = uniform(85, 115) + uniform(0.3, 0.8) * np.maximum(z, -40)
    thickness = bulk * compute_ramp(z - lowest - 0.15 * side, 0, uniform(60, 120)) * compute_ramp(side, 0, 28)
    thickness *= np.sqrt(compute_ramp(edge - side, 0, 35)) * compute_ramp(front, 90, 60)
    lift = (
        uniform(0.2, 0.9) * np.maximum(side - 65, 0) * compute_ramp(z, -10, 70) * compute_ramp(front, 90, 50)
    )
    height = -cavity - wall
    pectoral = np.minimum(thickness + lift - height, height - lift - uniform(-1.5, 1.5))
    pectoral = np.minimum(pectoral, thickness - 1)
    behind = (thickness + lift) * compute_ramp(edge + 25 - side, 0, 25) - height

    fat = (
        uniform(3, 9)
        + uniform(0, 22) * compute_ramp(side, 15, 110)
        + uniform(0, 20) * compute_ramp(z, -70, -130)
        + uniform(0, 8) * compute_ramp(z, 40, 110)
    )
    body = behind + fat + uniform(0, 4) * sample_noise(grid, 45, rng) * compute_ramp(front, 15, 60)
    muscle = np.maximum(-height, pectoral)
    if rng.random() < 0.4:
        # The belly hangs forward too, and can touch the breasts.
        top = min(breast.base[2] - breast.radii[2] for breast in breasts) + uniform(-10, 8)
        body = blend_shapes(
            body,
            compute_ellipsoid_distance(
                points, (0, 40, top - 70), (uniform(130, 170), uniform(70, 115), 70), 3
            ),
            6,
        )
    for sign in (-1, 1):
        back = compute_ellipsoid_distance(
            points,
            (sign * (wide + uniform(12, 26)), deep + uniform(0, 30), 30),
            (uniform(8, 18), uniform(25, 50), 130),
        )
        muscle, body = np.maximum(muscle, back), blend_shapes(body, back + fat, 15)
        if rng.random() < 0.4:
            arm = compute_ellipsoid_distance(
                points,
                (sign * (wide + uniform(55, 85)), uniform(20, 120), uniform(0, 140)),
                (42, 45, uniform(70, 300)),
            )
            muscle, body = np.maximum(muscle, arm - uniform(6, 16)), blend_shapes(body, arm, 6)

    empty = np.full(grid.shape, -50, np.float32)
    region = anterior = fgt = implant = nipple = empty
    for breast in breasts:
        if breast.removed:
            continue
        local_points, (width, length, tall) = breast.remove_lean(points), breast.radii
        clamped_points = (local_points[0], np.minimum(local_points[1], breast.base[1]), local_points[2])
        mound = np.minimum(
            compute_ellipsoid_distance(clamped_points, breast.base, breast.radii, breast.power), 45 - y
        )
        # Above, the breast fades into the chest; below, it ends in a fold.
        rounding = uniform(12, 36) * (0.25 + 0.75 * compute_ramp(z - breast.base[2], -tall, 0)) + uniform(
            0, 22
        ) * compute_ramp(side - abs(breast.base[0]), 0, 40)
        tip = compute_ellipsoid_distance(
            points, breast.get_point(1).tolist(), (uniform(4, 7), uniform(3, 9), uniform(4, 7))
        )
        body = np.maximum(blend_shapes(body, mound, rounding), tip)
        nipple = np.maximum(nipple, tip + 2)
        center = (breast.base[0] + 5 * breast.sign, breast.base[2] + 4)
        footprint = compute_ellipsoid_distance(
            (local_points[0], local_points[2]), center, (width + 24, tall + 10), 3
        )
        region = np.maximum(region, np.minimum(np.minimum(footprint, 30 - front), breast.sign * x - 4))
        half = np.minimum(np.minimum(breast.sign * x, wide + 50 - side), z - breast.base[2] + tall + 40)
        anterior = np.maximum(anterior, np.minimum(half, 30 - front))
        middle = breast.get_point(
            uniform(0.45, 0.65), breast.sign * uniform(-0.1, 0.2), uniform(-0.15, 0.15)
        ).tolist()
        spread = np.multiply(breast.radii, (uniform(0.55, 1), uniform(0.38, 0.6), uniform(0.5, 0.9))).tolist()
        fgt = np.maximum(fgt, compute_ellipsoid_distance(points, middle, spread))
        if breast.implant:
            radii = (
                width * uniform(0.7, 0.9),
                min(length * uniform(0.25, 0.4), 38),
                tall * uniform(0.6, 0.8),
            )
            shell = compute_ellipsoid_distance(
                points,
                breast.get_point((radii[1] + uniform(4, 14)) / length).tolist(),
                radii,
                uniform(2, 2.6),
            )
            implant = np.maximum(implant, np.minimum(np.minimum(shell, -behind - 1), body - 4))

    heart = (
        compute_ellipsoid_distance(
            points,
            (uniform(5, 35), uniform(42, 58), uniform(-35, 15)),
            (uniform(48, 68), uniform(44, 56), uniform(42, 62)),
        )
        + 2 * rough
    )
    for across, rear in (
        (uniform(-25, 0), uniform(45, 65)),
        (uniform(10, 30), uniform(35, 55)),
        (uniform(10, 30), 1.5 * deep),
    ):
        heart = np.maximum(
            heart,
            compute_ellipsoid_distance(
                points, (across, rear, 30), (uniform(11, 17), uniform(11, 17), uniform(50, 110))
            ),
        )
    dome = (
        uniform(-85, -20)
        - 0.12 * x
        - ((side - 55) / 60) ** 2 * 14
        - ((y - deep) / deep) ** 2 * uniform(10, 40)
    )
    slope = z + uniform(0.1, 0.5) * np.minimum(side, 70) - uniform(0.2, 0.6) * np.maximum(front, 0)
    ribs = np.minimum(
        (np.cos(slope * (2 * np.pi / uniform(24, 34))) - 0.3) * 6, np.minimum(-cavity, -height) - 1
    )
    sternum = np.minimum(
        np.minimum(uniform(11, 18) - side, z + uniform(50, 90)), np.minimum(-cavity - 1, 1 - height)
    )
    fields = {
        "body": body,
        "muscle": muscle,
        "bone": np.maximum(ribs, sternum),
        "cavity": cavity,
        "heart": np.minimum(heart, cavity),
        "liver": np.minimum(dome - z + 2 * rough, cavity),
        "breast": np.minimum(region, -behind),
        "anterior": np.minimum(np.maximum(anterior, region), -behind),
        "glands": np.minimum(fgt, np.minimum(body - uniform(2, 7), -behind - uniform(-1, 8))),
        "implant": implant,
        "nipple": nipple,
        "depth": front,
    }
    return {name: field.astype(np.float32) for name, field in fields.items()}
