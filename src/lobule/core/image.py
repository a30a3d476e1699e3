"""Arrays with geometry."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lobule.core.errors import InputError, OutputError
from lobule.core.grid import LPS_TO_RAS, Array, Grid

if TYPE_CHECKING:
    from nibabel.nifti1 import Nifti1Image

NIFTI_SUFFIXES = (".nii", ".nii.gz")
ITK_SUFFIXES = (".nrrd", ".mha")
RASTER_SUFFIXES = (".png", ".tif", ".tiff")


@dataclass(frozen=True, eq=False, repr=False)
class Image:
    """Intensities on a grid. `array` is (rows, columns) or (slices, rows, columns)."""

    array: Array
    grid: Grid

    def __post_init__(self) -> None:
        if self.array.shape != self.grid.shape:
            raise InputError(f"expected an array of shape {self.grid.shape}, found {self.array.shape}")

    def __repr__(self) -> str:
        spacing = "×".join(f"{step:.3g}" for step in self.grid.spacing)
        return f"<{type(self).__name__} {self.array.shape} {self.array.dtype}, {spacing} {self.grid.unit}>"

    def to_sitk(self) -> Any:
        """Return a `SimpleITK.Image` with the same values and geometry."""
        import SimpleITK as sitk

        converted = sitk.GetImageFromArray(self._get_numeric_array(), isVector=False)
        origin, spacing, direction = self.grid.to_itk_geometry()
        converted.SetOrigin(origin)
        converted.SetSpacing(spacing)
        converted.SetDirection(direction)
        return converted

    def to_nibabel(self) -> "Nifti1Image":
        """Return a `nibabel.Nifti1Image`, whose array has the reverse axis order and whose affine is RAS."""
        from nibabel.nifti1 import Nifti1Image

        array = self._get_numeric_array()
        converted = Nifti1Image(array.T.copy(), LPS_TO_RAS @ self.grid.affine, dtype=array.dtype)
        converted.header.set_xyzt_units("mm" if self.grid.calibrated else "unknown")
        return converted

    def save(self, path: str | Path) -> Path:
        """Write the image, replacing any file at `path`, and return `path`.

        Args:
            path: Ends in .nii, .nii.gz, .nrrd or .mha; for a 2D image, also .png, .tif or .tiff.

        Raises:
            LobuleError: The suffix is not supported, or the file cannot be written.
        """
        path = Path(path)
        suffixes = NIFTI_SUFFIXES + ITK_SUFFIXES + (RASTER_SUFFIXES if self.grid.ndim == 2 else ())
        if not path.name.endswith(suffixes):
            raise InputError(f"expected path to end in one of {', '.join(suffixes)}", path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.name.endswith(NIFTI_SUFFIXES):
                self.to_nibabel().to_filename(path)
            else:
                import SimpleITK as sitk

                sitk.WriteImage(self.to_sitk(), str(path), useCompression=True)
        except (OSError, RuntimeError) as error:
            raise OutputError(f"cannot be written ({error})", path) from error
        return path

    def _get_numeric_array(self) -> Array:
        return self.array.view(np.uint8) if self.array.dtype == bool else self.array


class LabelMap(Image):
    """Integer labels on a grid, with 0 as background. Resampling uses the nearest neighbor."""
