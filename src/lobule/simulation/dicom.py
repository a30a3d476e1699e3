"""A simulated MRI study as a scanner would export it: one DICOM file per slice."""

from collections.abc import Iterator

from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from lobule.core.grid import Array, Grid
from lobule.core.mri import MriStudy, Protocol


def create_mr_datasets(
    pixels: Array, grid: Grid, protocol: Protocol, study: str, series: int, volume: int = 0
) -> Iterator[Dataset]:
    """Yield a dataset for each slice of 16-bit `pixels`. UIDs derive from `study`, `series` and `volume`."""

    def create_uid(*keys: object) -> uid.UID:
        return uid.generate_uid(entropy_srcs=["lobule", study, *(f"/{key}" for key in keys)])

    def format_decimals(values: Array) -> list[str]:
        return [f"{value:.6f}" for value in values]

    axes = grid.affine[:3, :3] / grid.spacing[::-1]
    for index, plane in enumerate(pixels):
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        image.set_pixel_data(plane, "MONOCHROME2", 16, generate_instance_uid=False)
        image.SOPClassUID, image.SOPInstanceUID = uid.MRImageStorage, create_uid(series, volume, index)
        image.StudyInstanceUID, image.SeriesInstanceUID = create_uid(), create_uid(series)
        image.FrameOfReferenceUID = create_uid("frame")
        image.PatientName, image.PatientID, image.StudyDate = "Simulated", study, "20000101"
        image.Modality, image.Manufacturer, image.ImageType = "MR", "Lobule", ["ORIGINAL", "PRIMARY", "M"]
        image.SeriesNumber, image.InstanceNumber = series, volume * len(pixels) + index + 1
        image.PatientPosition, image.ScanningSequence = "FFP", "SE" if protocol.spin_echo else "GR"
        image.RepetitionTime, image.EchoTime = protocol.repetition_time, protocol.echo_time
        image.FlipAngle, image.ScanOptions = protocol.flip_angle, "FS" if protocol.fat_suppressed else ""
        image.ImagePositionPatient = format_decimals(grid.affine[:3, 3] + index * grid.affine[:3, 2])
        image.ImageOrientationPatient = format_decimals(axes[:, :2].T.ravel())
        image.PixelSpacing = [f"{spacing:.6f}" for spacing in grid.spacing[1:]]
        image.SliceThickness = f"{grid.spacing[0]:.6f}"
        yield image


def create_study_datasets(study: MriStudy) -> Iterator[Dataset]:
    """Yield a dataset for each slice of each series in `study`."""
    times = {phase.volume: phase.time for phase in study.phases}
    for series in study.series:
        for index, volume in enumerate(series.volumes):
            for image in create_mr_datasets(
                volume.load().array, volume.grid, series.protocol, study.name, series.number, index
            ):
                image.SeriesDescription = series.description
                minutes, seconds = divmod(round(600 + (times.get(volume) or 0)), 60)
                image.AcquisitionTime = f"10{minutes:02d}{seconds:02d}"
                if volume.b_value is not None:
                    image.DiffusionBValue = float(volume.b_value)
                yield image
