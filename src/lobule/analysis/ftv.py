"""`lobule ftv`: functional tumour volume within a box, on the phases as acquired."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image, LabelMap
from lobule.core.mri import MriStudy, Volume
from lobule.core.version import __version__
from lobule.core.warnings import WarningMessage
from lobule.io.discovery import read_mri
from lobule.io.output_directory import check_overwrite, lock_directory, stage_output
from lobule.io.volumes import encode_nifti
from lobule.measure.ftv import FtvRule, FtvVoxels, Voi, create_voi_mask, get_voi_corners, select_ftv_voxels
from lobule.measure.kinetics import select_phases
from lobule.processing.resampling import read_window

FTV_FORMAT = 1
RECORD_FILE = "ftv.json"
MASK_FILE = "ftv.nii.gz"
SER_FILE = "ser.nii.gz"
FTV_MARGIN = 5  # Millimetres around each lesion's box.
MAX_MAP_SER = 100  # Viewers cannot scale a map to infinity.
COUNT_FIELDS = ("volume_ml", "voxels", "washout_volume_ml", "washout_voxels")


@dataclass(frozen=True)
class Ftv:
    """`mask` is 1 for FTV, and 2 where that is also washout. Both are on the first post-contrast grid."""

    case: str
    voxels: int
    volume_ml: float
    washout_voxels: int
    washout_volume_ml: float
    settings: dict[str, Any]
    warnings: list[str]
    input_sha256: str
    mask: LabelMap = field(repr=False, compare=False)
    ser: Image = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of ftv.json."""
        values = {name: value for name, value in vars(self).items() if not isinstance(value, Image)}
        return {"format": FTV_FORMAT, **values, "lobule": __version__}

    def to_row(self) -> dict[str, Any]:
        """Return a row of ftv.csv."""
        counts = {name: getattr(self, name) for name in COUNT_FIELDS}
        settings = {
            name: " ".join(map(str, np.ravel(value))) if isinstance(value, list) else value
            for name, value in self.settings.items()
        }
        return {"case": self.case, "status": "ok", **counts, **settings, "warnings": " ".join(self.warnings)}

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write ftv.json, the mask and the SER map to the directory `folder`, and return it.

        Raises:
            OutputError: It holds the result of another study or other settings, and `overwrite` is false.
        """
        directory = Path(folder)
        if not overwrite:
            expected = {"input_sha256": self.input_sha256, "settings": self.settings}
            check_overwrite(directory, RECORD_FILE, expected, (MASK_FILE, SER_FILE))
        with lock_directory(directory), stage_output(directory, last=RECORD_FILE) as stage:
            (stage / MASK_FILE).write_bytes(encode_nifti(self.mask))
            (stage / SER_FILE).write_bytes(encode_nifti(self.ser))
            (stage / RECORD_FILE).write_text(json.dumps(self.to_dict(), indent=2) + "\n")
        return directory


def with_margin(box: Voi, margin: float = FTV_MARGIN) -> list[float]:
    """Return `box` enlarged by `margin` mm on each side; by default, the box for a lesion's FTV."""
    return np.add(box, np.repeat([-margin, margin], 3)).tolist()


def measure_ftv_in_boxes(
    volumes: Sequence[Volume], grid: Grid, vois: Sequence[Voi], rule: FtvRule, omit: Sequence[Voi] = ()
) -> list[tuple[tuple[slice, ...], FtvVoxels]]:
    """Apply `rule` in each of `vois`, outside the boxes `omit`. `volumes` are pre, early and late.

    Returns:
        For each box, a window of `grid` and the result within that window.

    Raises:
        InputError: A box holds no voxel.
    """
    results = []
    for voi in vois:
        window = grid.compute_window(get_voi_corners(voi), margin=1)
        is_outside = any(axis_slice.start >= axis_slice.stop for axis_slice in window)
        if is_outside or not (box := create_voi_mask(grid.crop(window), voi)).any():
            corners = grid.compute_corners().round().astype(int)
            raise InputError(
                f"the box holds no voxel; the image spans {corners.min(axis=0).tolist()} "
                f"to {corners.max(axis=0).tolist()} in LPS millimetres"
            )
        omitted = np.zeros_like(box)
        for omitted_voi in omit:
            omitted |= create_voi_mask(grid.crop(window), omitted_voi)
        pre, early, late = (read_window(volume, grid, window) for volume in volumes)
        results.append((window, select_ftv_voxels(pre, early, late, box, rule, omitted)))
    return results


def ftv(
    study: str | Path | MriStudy,
    voi: Voi,
    *,
    omit: Sequence[Voi] = (),
    early: int | None = None,
    late: int | None = None,
    background: float = FtvRule.background,
    min_pe: float = FtvRule.min_pe,
    min_neighbors: int = FtvRule.min_neighbors,
    min_ser: float = FtvRule.min_ser,
    washout_ser: float = FtvRule.washout_ser,
) -> Ftv:
    """Measure functional tumour volume within a box, by the I-SPY rule.

    Args:
        study: A study, or a path that holds one.
        voi: The box, as (x0, y0, z0, x1, y1, z1) in LPS mm.
        omit: Boxes to leave out.
        early: The index of the early phase; by default, the one nearest 150 s.
        late: The index of the late phase; by default, the one nearest 450 s.
        background: The minimum pre-contrast signal, in percent of its 95th percentile within the box.
        min_pe: The minimum early percent enhancement.
        min_neighbors: How many of a voxel's 26 neighbors must pass both thresholds.
        min_ser: The minimum signal enhancement ratio.
        washout_ser: The signal enhancement ratio above which a voxel counts as washout.

    Raises:
        InputError: The study has no usable early and late phase, or the box holds no voxel.
    """
    rule = FtvRule(background, min_pe, min_neighbors, min_ser, washout_ser)
    study = study if isinstance(study, MriStudy) else read_mri(Path(study))
    phases = study.require_phases()
    selection = select_phases([phase.time for phase in phases], early, late)
    if selection.late is None:
        raise InputError("FTV needs a late phase after the early one, and there is none", study.location)
    grid = phases[1].volume.grid
    volumes = [phases[index].volume for index in selection.indices]
    ((window, result),) = measure_ftv_in_boxes(volumes, grid, [voi], rule, omit)
    mask = np.zeros(grid.shape, np.uint8)
    mask[window] = result.mask.astype(np.uint8) + result.washout
    ser = np.zeros(grid.shape, np.float32)
    ser[window] = np.minimum(result.ser, MAX_MAP_SER)
    voxel_count = int(result.mask.sum())
    washout_count = int(result.washout.sum())
    settings = {
        "voi": list(map(float, voi)),
        "omit": [list(map(float, box)) for box in omit],
        **asdict(rule),
        "background_level": round(result.background_level, 3),
        "early": selection.early,
        "late": selection.late,
        "early_s": selection.early_s,
        "late_s": selection.late_s,
        "series": [volume.series for volume in volumes],
    }
    return Ftv(
        case=study.name,
        voxels=voxel_count,
        volume_ml=round(voxel_count * grid.voxel_ml, 4),
        washout_voxels=washout_count,
        washout_volume_ml=round(washout_count * grid.voxel_ml, 4),
        settings=settings,
        warnings=[*study.warnings, *selection.warnings, *_list_warnings(study, volumes, voi)],
        input_sha256=study.compute_fingerprint(),
        mask=LabelMap(mask, grid),
        ser=Image(ser, grid),
    )


def _list_warnings(study: MriStudy, volumes: Sequence[Volume], voi: Voi) -> list[str]:
    grid = study.phases[1].volume.grid
    warnings: list[str] = []
    if not study.has_timing:
        text = "The DCE timing is unknown; the first and last post-contrast phases are the default."
        warnings.append(WarningMessage("unknown_timing", text))
    distances = np.abs(grid.to_index(get_voi_corners(voi)) - grid.to_index(grid.center))
    if (distances > np.add(grid.shape[::-1], 2) / 2).any():
        warnings.append(WarningMessage("box_outside_image", "The box reaches past the edge of the image."))
    if not all(volume.grid.matches(grid) for volume in volumes):
        text = "The phases lie on different grids, and were aligned in patient space."
        warnings.append(WarningMessage("phase_grid_mismatch", text))
    return warnings
