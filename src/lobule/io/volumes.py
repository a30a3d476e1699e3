"""NIfTI, NRRD and MHA files."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from zlib_ng import gzip_ng

from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.grid import Array, Grid
from lobule.core.image import Image
from lobule.core.limits import FILE_BYTES, FRAMES, PIXELS, VALUES, find_volume_problem, require_pixel_size
from lobule.core.warnings import WarningMessage
from lobule.io.guards import ItkHeader, check_itk_header, check_itk_voxels
from lobule.io.masks.segments import Segment
from lobule.io.sources import Source

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
SECONDS_PER_UNIT = {"sec": 1.0, "msec": 0.001}
MIN_MRI_PIXEL_MM = 0.2  # A stack with finer pixels is a cine loop.
ORTHOGONALITY_TOLERANCE = 2e-3  # Axes whose cosine is below this were meant to be perpendicular.
GZIP_LEVEL = 2  # Within a few percent of zlib's default size on MRI, and several times faster.


@dataclass(frozen=True)
class Layout:
    """The header of a volume file.

    Attributes:
        count: The number of volumes.
        problem: Why the voxels cannot be placed in patient space.
        segments: The segments that 3D Slicer names in a .seg.nrrd.
        has_spacing: False if the spacing of `grid` is only a library's default.
        has_orientation: False if the axis directions of `grid` are only a library's default.
        interval_s: The stated time between volumes.
    """

    grid: Grid
    count: int
    warnings: tuple[str, ...] = ()
    problem: str | None = None
    segments: tuple[Segment, ...] = ()
    has_spacing: bool = True
    has_orientation: bool = True
    interval_s: float | None = None

    @property
    def is_volume(self) -> bool:
        """Whether the file has three spatial axes, and is too coarse to be a cine loop."""
        return min(self.grid.shape) > 1 and max(self.grid.spacing[1:]) >= MIN_MRI_PIXEL_MM

    @property
    def plane_grid(self) -> Grid:
        """`grid`, with any axis of length 1 moved to the slice position."""
        order = _order_plane_axes(self.grid.shape)
        columns = [2 - axis for axis in reversed(order)]
        return Grid(tuple(self.grid.shape[axis] for axis in order), self.grid.affine[:, [*columns, 3]])


def _order_plane_axes(shape: tuple[int, ...]) -> list[int]:
    first = shape.index(1) if 1 in shape else 0
    return [first, *(axis for axis in range(3) if axis != first)]


def _finalize_layout(layout: Layout, unpacked_bytes: int) -> Layout:
    """Check the size limits, and detect a default geometry. A wrong spacing becomes `problem`."""
    grid = layout.grid
    slices, rows, columns = layout.plane_grid.shape
    if layout.count < 1:
        raise InputError("its header gives it no volumes")
    PIXELS.require(rows * columns)
    FRAMES.require(max(slices, layout.count))
    VALUES.require(slices * rows * columns * layout.count)
    FILE_BYTES.require(unpacked_bytes)
    if layout.is_volume:
        layout = replace(layout, problem=layout.problem or find_volume_problem(grid.shape, grid.spacing))
    # nibabel's identity is RAS and ITK's is LPS, so the signs do not count.
    if np.allclose(np.abs(grid.affine), np.eye(4), atol=1e-6):
        layout = replace(layout, has_spacing=False, has_orientation=False)
    return layout


def read_layout(source: Source) -> Layout:
    """Read the header of a NIfTI, NRRD or MHA file.

    Raises:
        InputError: The header is damaged, or exceeds a limit.
    """
    if source.detect_format() == "nifti":
        with wrap_read_errors(source, "NIfTI"), source.open() as stream:
            return _create_nifti_layout(_read_nifti_header(_open_decompressed(source, stream)))
    return _read_itk(source, read_voxels=False)[1]


def read_volume(source: Source) -> tuple[Array, Layout]:
    """Return the values of a file as (time, slices, rows, columns, channels), and its layout.

    Raises:
        InputError: The file is damaged, or exceeds a limit.
    """
    return _read_nifti(source) if source.detect_format() == "nifti" else _read_itk(source, read_voxels=True)


def as_layers(values: Array) -> Array:
    """Reshape `read_volume`'s array to (volumes, slices, rows, columns). ITK reads NRRD's as channels."""
    return np.moveaxis(values, 4, 0).reshape(-1, *values.shape[1:4])


def read_planes(source: Source) -> tuple[Array, Grid]:
    """Return a 2D image or a cine loop as (frames, rows, columns), with any colour last, and its 2D grid.

    Raises:
        InputError: The file is a 3D volume or is damaged, or its pixel size is impossible.
    """
    layout = read_layout(source)
    grid = layout.plane_grid
    with wrap_read_errors(source, "an image"):
        require_pixel_size(grid.spacing[1:])
    if layout.is_volume or (grid.shape[0] > 1 and len(read_volume(source)[0]) > 1):
        size = "×".join(map(str, layout.grid.shape[::-1]))
        raise InputError(f"a 3D volume of {size} voxels, not an ultrasound image or cine loop", source)
    spatial_axes = [1 + axis for axis in _order_plane_axes(layout.grid.shape)]
    values = read_volume(source)[0].transpose(0, *spatial_axes, 4)
    planes = values.reshape(-1, *values.shape[2:])
    # Converters write 1 mm where they know nothing, and no ultrasound pixel is that coarse.
    is_calibrated = not np.allclose(grid.spacing[1:], 1)
    planes = planes[..., :3] if planes.shape[-1] >= 3 else planes[..., 0]
    return planes, Grid(grid.shape[1:], grid.affine, is_calibrated)


def _open_decompressed(source: Source, stream: IO[bytes]) -> IO[bytes]:
    return gzip_ng.open(stream) if source.suffix == ".nii.gz" else stream


def _read_nifti_header(stream: IO[bytes]) -> Any:
    from nibabel.nifti1 import Nifti1Header
    from nibabel.nifti2 import Nifti2Header

    start = stream.read(Nifti2Header.sizeof_hdr)
    header_class: Any = Nifti2Header if Nifti2Header.may_contain_header(start) else Nifti1Header
    return header_class(start[: header_class.sizeof_hdr])


def _compute_nifti_size(header: Any) -> int:
    return header.get_data_offset() + prod(header.get_data_shape()) * header.get_data_dtype().itemsize


def _create_nifti_layout(header: Any) -> Layout:
    """Use the sform if it is set, and otherwise the qform."""
    shape = (*header.get_data_shape(), 1, 1)
    space_unit, time_unit = header.get_xyzt_units()
    to_lps = np.diag([MM_PER_UNIT.get(space_unit, 1.0)] * 3 + [1.0]) @ RAS_TO_LPS
    grid = Grid(shape[2::-1], _repair_axes(to_lps @ header.get_best_affine()))
    interval_s = float(header["pixdim"][4]) * SECONDS_PER_UNIT.get(time_unit, 0) or None
    layout = Layout(grid, prod(shape[3:]), interval_s=interval_s)
    sform, _ = header.get_sform(coded=True)
    qform, _ = header.get_qform(coded=True)
    if sform is None and qform is None:
        problem = "its header has neither sform nor qform, so left cannot be told from right"
        has_spacing = not np.allclose(grid.spacing, 1)
        layout = replace(layout, problem=problem, has_spacing=has_spacing, has_orientation=False)
    elif sform is not None and qform is not None and not grid.matches(Grid(grid.shape, to_lps @ qform), 0.5):
        text = "A NIfTI file's sform and qform differ; the sform was used."
        layout = replace(layout, warnings=(WarningMessage("sform_qform_mismatch", text),))
    return _finalize_layout(layout, _compute_nifti_size(header))


def _repair_axes(affine: Array) -> Array:
    """Make axes perpendicular where rounding has left them slightly off. A real shear is retained."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if not (np.isfinite(affine).all() and spacing.all()):
        return affine
    axes = affine[:3, :3] / spacing
    if 1e-7 < np.abs(axes.T @ axes - np.eye(3)).max() < ORTHOGONALITY_TOLERANCE:
        left, _, right = np.linalg.svd(axes)
        affine[:3, :3] = left @ right * spacing
    return affine


def _read_nifti(source: Source) -> tuple[Array, Layout]:
    with wrap_read_errors(source, "NIfTI"), source.open() as stored:
        stream = _open_decompressed(source, stored)
        header = _read_nifti_header(stream)
        layout = _create_nifti_layout(header)
        values = np.asarray(header.data_from_fileobj(io.BytesIO(_read_nifti_content(stream, header))))
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        values = values.reshape(values.shape + (1,) * (5 - values.ndim))
        if values.dtype.names:
            values = np.concatenate([values[name] for name in values.dtype.names], axis=4)
        return values.transpose(3, 2, 1, 0, 4), layout


def _read_nifti_content(stream: IO[bytes], header: Any) -> bytes:
    """Read no more than `header` accounts for, whatever the file decompresses to."""
    stream.seek(0)
    size = _compute_nifti_size(header)
    content = stream.read(size)
    if len(content) < size:
        raise InputError("holds fewer voxels than its header says; it is probably truncated")
    stream.read(1 << 20)  # gzip tests its checksum on reaching the end.
    return content


def _read_itk(source: Source, read_voxels: bool) -> tuple[Array, Layout]:
    import SimpleITK as sitk

    with wrap_read_errors(source, "NRRD or MHA"), source.as_local_path() as path:
        header = check_itk_header(source)
        reader = sitk.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if source.suffix == ".nrrd" else "MetaImageIO")
        reader.SetFileName(str(path))
        try:
            reader.ReadImageInformation()
            value_bytes = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
            unpacked_bytes = prod(reader.GetSize()) * reader.GetNumberOfComponents() * value_bytes
            layout = _finalize_layout(_create_itk_layout(reader, header), unpacked_bytes)
            if not read_voxels:
                return np.empty(0), layout
            if header.compressed_offset:
                check_itk_voxels(source, header.compressed_offset, unpacked_bytes)
            values = sitk.GetArrayFromImage(reader.Execute())
        except RuntimeError:
            raise InputError("cannot be read as NRRD or MHA; it may be truncated or damaged") from None
        return values.reshape(*(*reader.GetSize(), 1, 1)[3::-1], -1), layout


def _create_itk_layout(reader: Any, header: ItkHeader) -> Layout:
    size = (*reader.GetSize(), 1, 1)
    spatial = min(reader.GetDimension(), 3)
    axes = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[:spatial, :spatial] = axes[:spatial, :spatial]
    affine[:spatial, 3] = reader.GetOrigin()[:spatial]
    metadata = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    return Layout(
        grid=Grid(size[2::-1], _repair_axes(affine)),
        count=prod(size[3:]) * reader.GetNumberOfComponents(),
        segments=tuple(_iter_segments(metadata)),
        has_spacing=header.has_spacing,
        has_orientation=header.has_orientation,
    )


def _iter_segments(metadata: dict[str, str]) -> Iterator[Segment]:
    for key, name in metadata.items():
        if match := re.fullmatch(r"(Segment(\d+))_Name", key):
            # Before Slicer 4.11, each segment had a layer to itself and the header gave neither field.
            value, layer = (metadata.get(f"{match[1]}_{field}") for field in ("LabelValue", "Layer"))
            yield Segment(name, int(value) if value else None, int(layer or (0 if value else match[2])))


def encode_nifti(image: Image) -> bytes:
    """Return the content of a .nii.gz file that holds `image`."""
    from nibabel.nifti1 import Nifti1Header

    array = image.array.view(np.uint8) if image.array.dtype == bool else image.array
    affine = RAS_TO_LPS @ image.grid.affine
    header = Nifti1Header()
    header.set_data_shape(array.shape[::-1])
    header.set_data_dtype(array.dtype)
    header.set_qform(affine, code="scanner")
    header.set_sform(affine, code="scanner")
    if not np.allclose(header.get_qform(), affine, atol=1e-3):
        header["qform_code"] = 0  # A qform cannot represent a shear.
    header.set_xyzt_units("mm" if image.grid.calibrated else "unknown")
    header.set_data_offset(352)
    return gzip_ng.compress(
        b"".join([header.binaryblock, bytes(4), np.ascontiguousarray(array).data]), GZIP_LEVEL, mtime=0
    )


def write_nrrd(image: Image, path: Path) -> None:
    """Write `image` to `path` as compressed NRRD.

    Raises:
        OSError: The file cannot be written.
    """
    import SimpleITK as sitk

    try:
        sitk.WriteImage(image.to_sitk(), str(path), useCompression=True)
    except RuntimeError as error:
        raise OSError(f"{path.name} could not be written") from error
