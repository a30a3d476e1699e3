"""Benchmark inputs, generated on first use and cached on disk."""

import io
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, wraps
from itertools import cycle, product
from pathlib import Path

import cv2
import numpy as np
import pydicom
from PIL import Image as PillowImage
from pydicom.encaps import encapsulate
from timing import get_data_directory, unpack_study

import lobule
from lobule.analysis.ftv import with_margin
from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.core.mri import Protocol
from lobule.datasets.manifest import read_manifest, select_split
from lobule.io.raster import encode_png
from lobule.io.tables.writer import write_table
from lobule.io.volumes import encode_nifti
from lobule.measure.solids import measure_solid
from lobule.processing.resampling import resample_image
from lobule.simulation.dicom import create_mr_datasets
from lobule.simulation.mri import SimulatedStudy, simulate_mri
from lobule.tasks.breast_density import find_breasts

LARGE_SHAPE, SMALL_SHAPE = (200, 512, 512), (93, 238, 238)  # the second has a tenth of the voxels
PHASE_COUNT = 7
STAND_IN_STUDIES, STAND_IN_STEPS = ("zhang_1", "zhang_2", "zhang_3"), 1500  # `train` studies with a mass
MASS_RADIUS_MM = 12
MASS_CONTRAST = 2.5  # relative to the brightest pre-contrast tissue of the breast
# A published method, reduced so that it trains in seconds.
SMALL_METHOD_OVERRIDES = [
    f"stages.lesion.{override}"
    for override in ("view.size=64", "network.width=0.1", "optimisation.steps=2", "optimisation.batch=2")
]


def cache_directory(write: Callable[..., None]) -> Callable[..., Path]:
    """Turn `write`, which fills a directory, into a method that fills it once and returns its path."""

    @wraps(write)
    def get_directory(self: "BenchmarkInputs", *arguments: object) -> Path:
        path = self.root / "-".join(map(str, (write.__name__, *arguments)))
        if not path.exists():
            partial_path = path.with_name(f"{path.name}.part")
            shutil.rmtree(partial_path, ignore_errors=True)
            partial_path.mkdir(parents=True)
            write(self, partial_path, *arguments)
            partial_path.rename(path)
        return path

    return get_directory


class BenchmarkInputs:
    def __init__(self, root: Path, quick: bool = False, baseline: Path | None = None) -> None:
        self.baseline = baseline  # the src directory of another version of Lobule
        self.root, self.quick = root.resolve(), quick
        self.ultrasound = get_data_directory() / "ultrasound"
        self.scan = get_data_directory() / "ultrasound_dicom/toshiba_breast_2.dcm"  # which shows a lesion

    @cache_directory
    def prepare_study(self, directory: Path, name: str = "siemens_axial") -> None:
        unpack_study(name, directory)

    @cache_directory
    def prepare_study_copies(self, directory: Path, count: int) -> None:
        """Copies of the series of `siemens_axial` that `convert` writes, each as a study of its own."""
        study = lobule.read(self.prepare_study())
        roles = ("dce", "t1", "t2", "dwi", "adc")
        series_numbers = {series.number for role in roles for series in study.get_usable_series(role)}
        for index, source in enumerate(study.sources):
            image = pydicom.dcmread(source.path)
            for copy in range(count if image.get("SeriesNumber") in series_numbers else 0):
                image.StudyInstanceUID = f"1.2.3.{copy + 1}"
                (directory / str(copy)).mkdir(exist_ok=True)
                image.save_as(directory / str(copy) / f"{index}.dcm")

    @cache_directory
    def prepare_visit(self, directory: Path, index: int) -> None:
        """`siemens_axial` with an enhancing mass drawn into its right breast.

        At each later visit `index`, the mass is smaller and the patient lies 6 mm further left.
        """
        study = lobule.read(self.prepare_study())
        anatomy = study.phases[0].volume.load()
        breast = resample_image(find_breasts(lobule.load_model("mri-breast"), anatomy).coarse, anatomy.grid)
        center = breast.grid.to_patient(np.argwhere(breast.array == 1).mean(axis=0)[::-1])
        gain = MASS_CONTRAST * np.percentile(anatomy.array[breast.array == 1], 99)
        slices = {
            header.source.path: (phase_index, phase.volume.grid, slice_index)
            for phase_index, phase in enumerate(study.phases)
            for slice_index, header in phase.volume.headers.items()
        }
        for number, source in enumerate(study.sources):
            image = pydicom.dcmread(source.path)
            if source.path in slices:
                phase_index, grid, slice_index = slices[source.path]
                offsets = (np.indices(grid.shape[1:]).T - grid.to_index(center)[1::-1]).T
                distance = np.hypot(
                    np.hypot(offsets[0] * grid.spacing[1], offsets[1] * grid.spacing[2]),
                    (slice_index - grid.to_index(center)[2]) * grid.spacing[0],
                )
                mass = gain * np.clip(MASS_RADIUS_MM / (1 + index / 2) - distance, 0, 1)
                pixels = image.pixel_array + mass * (0.3, 1, 0.85)[min(phase_index, 2)]
                image.PixelData = pixels.astype(image.pixel_array.dtype).tobytes()
            if "ImagePositionPatient" in image:
                image.ImagePositionPatient[0] = round(image.ImagePositionPatient[0] + 6 * index, 4)
            image.StudyInstanceUID = f"1.2.3.{index + 1}"
            image.save_as(directory / f"{number}.dcm")

    def prepare_analyzed_visits(self) -> Path:
        """What `analyze` writes for two of `prepare_visit`. It repeats cases that other models analyzed."""
        directory = self.root / "analyzed-visits"
        lobule.analyze_cohort([self.prepare_visit(0), self.prepare_visit(1)], directory)
        return directory

    @cache_directory
    def prepare_channels(self, directory: Path, name: str) -> None:
        """The first two phases of a public study as NIfTI, with a manifest of both and one of `t1` alone."""
        phases = lobule.read(self.prepare_study(name) / name).phases
        for channel, phase in zip(("pre", "early"), phases, strict=False):
            (directory / f"{channel}.nii.gz").write_bytes(encode_nifti(phase.volume.load()))
        write_table(directory / "dce.csv", [{"case": name, "pre": "pre.nii.gz", "early": "early.nii.gz"}])
        write_table(directory / "t1.csv", [{"case": name, "t1": "pre.nii.gz"}])

    @cache_directory
    def prepare_mri_cohort(self, directory: Path, count: int) -> None:
        write_studies(directory, count)

    @cache_directory
    def prepare_imported_nnunet(self, directory: Path) -> None:
        """A stand-in for nnU-Net's default 3D network in full/, and its import in model/."""
        from nnunet_import import PATCH
        from nnunet_stand_in import CHANNELS, create_stand_in

        studies = []
        for name in STAND_IN_STUDIES:
            study = lobule.read(self.prepare_study(name) / name)
            mask = lobule.analyze(study).mask  # Model-labelled; lesion 1 is the tumour.
            channels = dict(zip(CHANNELS, (phase.volume.load() for phase in study.phases), strict=False))
            studies.append(channels | {"lesions": LabelMap((mask.array == 1).astype(np.uint8), mask.grid)})
        results, _ = create_stand_in(directory, [PATCH[3]] * 3, 1.0, STAND_IN_STEPS, studies)
        lobule.import_nnunet(results, directory / "model")

    @cache_directory
    def prepare_seven_phases(self, directory: Path, *shape: int) -> None:
        """A simulated study with one lesion, enlarged to `shape` with fresh noise."""
        study, rng = get_simulated_study().study, np.random.default_rng(0)
        grid = enlarge_grid(study.phases[0].volume.grid, shape)
        pre, early, late = (resample_image(phase.volume.load(), grid).array for phase in study.phases)
        noise = 0.01 * float(pre.max())
        for index in range(PHASE_COUNT):
            # Phases of 100 s, so that the second after contrast is the early one and the fifth the late.
            first, second = (pre, early) if index < 2 else (early, late)
            fraction = index / 2 if index < 2 else (index - 2) / 3
            values = first + fraction * (second - first) + noise * rng.standard_normal(shape, np.float32)
            protocol = Protocol(5, 2, 12, fat_suppressed=True)
            for image in create_mr_datasets(
                np.abs(values).astype(np.uint16), grid, protocol, "large", 1, index
            ):
                image.AcquisitionTime = "10{:02}{:02}".format(*divmod(100 * index, 60))
                image.save_as(directory / f"{image.InstanceNumber}.dcm", enforce_file_format=True)

    @cache_directory
    def prepare_lesion_mask(self, directory: Path, count: int) -> None:
        """mask.nii.gz, with numbered lesions of 4 mm in the breasts of the smaller `prepare_seven_phases`."""
        breast = get_simulated_study().masks["breast"]
        grid = enlarge_grid(breast.grid, SMALL_SHAPE)
        labels = create_scattered_labels(grid, count, 2, resample_image(breast, grid).array > 0)
        (directory / "mask.nii.gz").write_bytes(encode_nifti(LabelMap(labels, grid)))

    @cache_directory
    def prepare_scored_lesions(self, directory: Path, count: int) -> None:
        """A manifest of one 512×512×200 case, and its prediction in predictions/."""
        grid = Grid(LARGE_SHAPE, np.diag([0.7, 0.7, 1, 1]))
        reference = create_scattered_labels(grid, count, 4)
        (directory / "predictions").mkdir()
        prediction = np.roll(reference, (1, 2, 1), (0, 1, 2))
        for name, labels in (("mask", reference), ("predictions/case", prediction)):
            (directory / f"{name}.nii.gz").write_bytes(encode_nifti(LabelMap(labels, grid)))
        for name, gain in (("pre", 1), ("early", 150), ("late", 120)):
            phase = Image((100 + gain * (reference > 0)).astype(np.uint16), grid)
            (directory / f"{name}.nii.gz").write_bytes(encode_nifti(phase))
        files = {name: f"{name}.nii.gz" for name in ("pre", "early", "late", "mask")}
        write_table(directory / "manifest.csv", [{"case": "case", **files}])

    @cache_directory
    def prepare_cine(self, directory: Path, frames: int) -> None:
        """A real scan with a lateral oscillation, stored as scanners store cines: in color JPEG."""
        dataset, pixels = pydicom.dcmread(self.scan), self._read_screen()
        region = lobule.read(self.scan).regions[0].box.slices

        def encode_frame(index: int) -> bytes:
            screen, buffer = pixels.copy(), io.BytesIO()
            screen[region] = np.roll(pixels[region], round(30 * np.sin(index / 5)), axis=1)
            PillowImage.fromarray(screen).save(buffer, "JPEG", quality=90, subsampling="4:2:2")
            return buffer.getvalue()

        dataset.set_pixel_data(pixels, "RGB", 8, generate_instance_uid=False)
        dataset.SOPClassUID = pydicom.uid.UltrasoundMultiFrameImageStorage
        dataset.NumberOfFrames, dataset.PhotometricInterpretation = frames, "YBR_FULL_422"
        dataset.PixelData = encapsulate([encode_frame(index) for index in range(frames)], has_bot=False)
        dataset["PixelData"].is_undefined_length = True
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        dataset.save_as(directory / "cine.dcm", enforce_file_format=True)

    @cache_directory
    def prepare_screenshot(self, directory: Path, width: int) -> None:
        """A real scanner's screen, filling the height of a 16:9 monitor."""
        pixels, screen = self._read_screen(), np.zeros((width * 9 // 16, width, 3), np.uint8)
        scale = len(screen) / len(pixels)
        resized = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        screen[:, (width - resized.shape[1]) // 2 :][:, : resized.shape[1]] = resized
        (directory / "screenshot.png").write_bytes(encode_png(screen))

    @cache_directory
    def prepare_images(self, directory: Path, count: int) -> None:
        """A manifest of the `test` ultrasound, repeated up to `count` rows. No two files are identical."""
        rows = select_split(read_manifest(self.ultrasound), "test")
        table = []
        for index, row in zip(range(count), cycle(rows[:: max(1, len(rows) // count)])):
            names = {name: f"{index}-{name}{path.suffix}" for name, path in row.paths.items()}
            for name, path in row.paths.items():
                (directory / names[name]).write_bytes(path.read_bytes() + str(index).encode())
            table.append({"case": f"case{index}", "patient": f"{row.patient}-{index // len(rows)}"} | names)
            table[-1]["label"] = int("mask" in names)
        columns = dict.fromkeys(name for record in table for name in record)
        write_table(directory / "manifest.csv", [columns | record for record in table])

    @cache_directory
    def prepare_predictions(self, directory: Path, count: int) -> None:
        """Masks for `prepare_images` in left/ and right/: the references with two different shifts."""
        for row in read_manifest(self.prepare_images(count)):
            mask = row.read_mask(row.read_still().grid).astype(np.uint8) * 255
            for name, shift in (("left", -3), ("right", 5)):
                (directory / name).mkdir(exist_ok=True)
                (directory / name / f"{row.case}.png").write_bytes(encode_png(np.roll(mask, shift, axis=1)))

    @cache_directory
    def prepare_method_model(self, directory: Path) -> None:
        lobule.train(
            "res-scab-unet", self.prepare_images(24), directory / "model", overrides=SMALL_METHOD_OVERRIDES
        )

    @cache_directory
    def prepare_results(self, directory: Path, count: int) -> None:
        """Copies of what `analyze` writes for one DICOM file."""
        findings = lobule.analyze(self.scan)
        for index in range(count):
            findings.save(directory / str(index))

    @cache_directory
    def prepare_nnunet_results(self, directory: Path, width: int) -> None:
        """An untrained 3D nnU-Net's results directory: 64³ tiles, `width` first-level channels."""
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        from support import nnunet_reference

        plans = nnunet_reference.create_plans(
            (64,) * 3, (1,) * 3, (1, 2, 2, 2), [width << level for level in range(4)]
        )
        nnunet_reference.write_untrained_model(directory, plans, nnunet_reference.describe_dataset(["early"]))

    def _read_screen(self) -> Array:
        frame = lobule.read(self.scan).frame(0)
        return frame if frame.ndim == 3 else cv2.cvtColor(frame, cv2.COLOR_GRAY2RGB)


def write_studies(directory: Path, size: int) -> Path:
    """Write `size` copies of one public DICOM study, each with a distinct StudyInstanceUID."""
    with tempfile.TemporaryDirectory() as temporary:
        study = unpack_study("UCSF-BR-06", Path(temporary))
        files = sorted(path for path in study.rglob("*") if path.is_file())
        uid = pydicom.dcmread(files[0]).StudyInstanceUID.encode()
        for index, path in product(range(size), files):
            copy = directory / f"{index:04}" / path.relative_to(study)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes().replace(uid, uid[:-4] + b"%04d" % index))
    return directory


@cache
def get_simulated_study() -> SimulatedStudy:
    options = {"sagittal": False, "implant": False, "mastectomy": False, "fat_suppressed": True}
    return simulate_mri(5001, sequences=["dce"], pixel_mm=1.2, lesions=1, **options)


def compute_lesion_box() -> list[float]:
    """Return the box around the lesion of `prepare_seven_phases`, in LPS millimetres."""
    mask = get_simulated_study().masks["lesions"]
    return with_margin(measure_solid(mask.array > 0, mask.grid).box_mm)


def enlarge_grid(grid: Grid, shape: tuple[int, ...]) -> Grid:
    """Return a grid of `shape` with square pixels that covers at least the extent of `grid`."""
    height, *plane = np.multiply(grid.shape, grid.spacing) / shape
    return grid.with_spacing((height, max(plane), max(plane)), shape)


def create_scattered_labels(grid: Grid, count: int, radius: float, roi_mask: Array | None = None) -> Array:
    """Return `count` disjoint labeled balls or discs. `radius` is in the units of `grid`."""
    radii = np.ceil(radius / np.array(grid.spacing)).astype(int)
    offsets = np.moveaxis(np.indices(2 * radii + 1), 0, -1) - radii
    ball = np.linalg.norm(offsets * grid.spacing, axis=-1) <= radius
    labels = np.zeros(grid.shape, np.uint16)
    for label, center in zip(range(1, count + 1), _sample_centers(grid.shape, radii, roi_mask), strict=False):
        labels[tuple(map(slice, center - radii, center + radii + 1))][ball] = label
    assert labels.max() == count, f"the grid fits {labels.max()} labels, expected {count}"
    return labels


def _sample_centers(shape: tuple[int, ...], radii: Array, roi_mask: Array | None) -> Iterator[Array]:
    step = 2 * radii + 3
    centers = np.argwhere(np.ones((np.array(shape) - 2 * radii - 4) // step, bool)) * step + radii + 2
    shuffled = np.random.default_rng(0).permutation(centers)
    return (center for center in shuffled if roi_mask is None or roi_mask[tuple(center)])
