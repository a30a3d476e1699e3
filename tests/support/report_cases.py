"""MRI findings with known geometry, created without a model."""

import numpy as np

from lobule.core.findings import Density, Kinetics, MriData, MriLesion
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.measure.solids import measure_solid
from lobule.report.scene import Scene

# In LPS, so the lesion is in the left breast, anterior and superior.
LESION_CENTER, LESION_RADII = np.array([70.0, -25, 15]), np.array([15.0, 10, 12])
AXIAL = Grid((34, 60, 120), [[2, 0, 0, -119], [0, 2, 0, -59], [0, 0, 3, -50], [0, 0, 0, 1]])
REVERSED = AXIAL.crop((slice(None, None, -1),) * 3)
SAGITTAL = Grid((80, 50, 60), [[0, 0, -3, 119.5], [2, 0, 0, -59], [0, -2, 0, 49], [0, 0, 0, 1]])
_COS, _SIN = np.cos(0.14), np.sin(0.14)
OBLIQUE = Grid(
    REVERSED.shape, [[_COS, -_SIN, 0, 0], [_SIN, _COS, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]] @ REVERSED.affine
)


def create_ellipsoid(grid, center, radii):
    return sum(((grid.compute_coordinates(axis) - center[axis]) / radii[axis]) ** 2 for axis in range(3)) < 1


def create_mri_case(grid=AXIAL, phases=3, centers=(LESION_CENTER,), radii=LESION_RADII):
    """Return the arguments of `render_mri`. Lesions wash out, with an SER of 1.5."""
    right, left = (create_ellipsoid(grid, (x, 0, 0), (48, 52, 44)) for x in (-60, 60))
    breast = (right + 2 * left).astype(np.uint8)
    fgt = breast * create_ellipsoid(grid, (-60, 0, 0), (20, 30, 30))
    mask, lesions = np.zeros(grid.shape, np.uint8), []
    kinetics = Kinetics([0, 150], 150, "fast")
    if phases == 3:
        shares = {"persistent": 0, "plateau": 0, "washout": 1}
        kinetics = Kinetics([0, 150, 100], 150, "fast", 1.5, "washout", shares, "fast washout")
    for number, center in enumerate(centers if phases else (), 1):
        lesion_mask = create_ellipsoid(grid, center, radii)
        mask[lesion_mask] = number
        lesions.append(
            MriLesion(
                id=number,
                side="left" if center[0] > 0 else "right",
                confidence=0.9,
                **measure_solid(lesion_mask, grid)._asdict(),
                kinetics=kinetics,
                ftv_ml=None,
                ftv_washout_ml=None,
                adc=None,
            )
        )
    images = [Image((breast > 0) * 200.0 + (mask > 0) * rise, grid) for rise in (0, 300, 200)]
    dce = {
        "series": [5, 6, 7][:phases],
        "times_s": [-100, 150, 450][:phases],
        "early": 1,
        "late": 2 if phases == 3 else None,
        "motion_mm": None,
    }
    findings = MriData(
        case="phantom",
        modality="mri",
        lesions=lesions,
        density={"right": Density(460, 75, 16.3, 0, []), "left": Density(460, 0, 0, None, [])},
        flags=[],
        warnings=[],
        not_run={} if phases else {"lesions": "the study has no DCE series"},
        provenance={
            "lobule": "1.0",
            "models": {},
            "density": {"series": 5, "fat_suppressed": True},
            "dce": dce if phases else None,
        },
    )
    scene = Scene(
        images[0], LabelMap(breast, grid), LabelMap(mask, grid) if phases else None, images[:phases]
    )
    return findings, scene, LabelMap(fgt, grid)
