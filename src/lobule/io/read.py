"""Reading an ultrasound study from a file of any supported format."""

from dataclasses import replace
from pathlib import Path

from lobule.core.errors import NotAnImageError
from lobule.core.grid import Grid
from lobule.core.ultrasound import UltrasoundStudy
from lobule.io.raster import open_raster
from lobule.io.sources import UNKNOWN_FORMAT, Source
from lobule.processing.intensity import to_8bit


def read_ultrasound(source: Source | Path) -> UltrasoundStudy:
    """Read an ultrasound image or cine loop.

    Raises:
        NotAnImageError: `source` has no supported format.
        InputError: It is damaged, or is not an ultrasound image.
    """
    source = Source(source) if isinstance(source, Path) else source
    match source.detect_format():
        case "dicom":
            from lobule.io.dicom.ultrasound import read_ultrasound_dicom

            study = read_ultrasound_dicom(source)
        case "nifti" | "itk":
            from lobule.io.volumes import read_planes

            planes, grid = read_planes(source)
            study = UltrasoundStudy(grid, lambda index: to_8bit(planes[index]), len(planes), source.stem)
        case "raster":
            count, read_page = open_raster(source)
            first = to_8bit(read_page(0))
            study = UltrasoundStudy(
                Grid.from_plane(first.shape),
                lambda index: to_8bit(read_page(index)) if index else first,
                count,
                source.stem,
            )
        case None:
            raise NotAnImageError(UNKNOWN_FORMAT, source)
    return replace(study, fingerprint=source.compute_checksum())
