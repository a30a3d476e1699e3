"""The base class of findings with masks: the methods that both modalities share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from lobule.analysis.case_files import (
    CHECKSUMS_FILE,
    FINDINGS_FILE,
    OTHER_INPUT,
    RADIOMICS_IMAGE,
    RADIOMICS_MASK,
    SEG_FILE,
    SR_FILE,
    check_exports,
    check_masks_unedited,
    check_user_masks_retained,
    contains_other_results,
    encode_checksums,
    encode_findings,
    write_case,
)
from lobule.analysis.models import ModelLike, select_models
from lobule.core.errors import InputError, OutputError, wrap_read_errors
from lobule.core.findings import FindingsData
from lobule.core.image import Image, LabelMap
from lobule.core.provenance import MaskKind
from lobule.core.warnings import WarningMessage
from lobule.io.arrays import MaskLike, convert_mask

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from lobule.analysis.display import Plane
    from lobule.io.dicom.origin import Origin

T = TypeVar("T")

NO_UIDS = WarningMessage(
    "missing_uids", "There is no DICOM SEG or SR, as the images lack the UIDs to refer to them by."
)


@dataclass(frozen=True, kw_only=True)
class Findings(FindingsData):
    """The results of one study, with its masks.

    In `mask`, value i is the lesion with id i; it is None for MRI without DCE. In `breast` and `fgt`, 1 is
    the patient's right and 2 the left; they are None for ultrasound.
    """

    origin: "Origin | None" = field(default=None, repr=False, compare=False)  # None unless from DICOM
    mask: LabelMap | None = field(default=None, repr=False, compare=False)
    breast: LabelMap | None = field(default=None, repr=False, compare=False)
    fgt: LabelMap | None = field(default=None, repr=False, compare=False)
    directory: Path | None = field(default=None, repr=False, compare=False)  # set by `load_findings`
    input_paths: Sequence[Path] = field(default=(), repr=False, compare=False)  # `save` never deletes these

    @property
    def has_images(self) -> bool:
        """False if these findings were loaded without their study."""
        raise NotImplementedError

    @property
    def masks(self) -> dict[MaskKind, LabelMap]:
        """The masks that this case has, by kind."""
        masks: dict[MaskKind, LabelMap | None] = {
            "lesions": self.mask,
            "breast": self.breast,
            "fgt": self.fgt,
        }
        return {kind: mask for kind, mask in masks.items() if mask is not None}

    def add_lesion(
        self,
        point: Sequence[float] | None = None,
        *,
        box: Sequence[float] | None = None,
        frame: int | None = None,
        model: ModelLike | Sequence[ModelLike] = (),
    ) -> Self:
        """Return new findings with the lesion at `point` or in `box` added.

        If its mask mostly coincides with an existing lesion, it replaces that lesion's mask and takes its id.

        Args:
            point: (x, y) in pixels for ultrasound; (x, y, z) in LPS mm for MRI.
            box: Two opposite corners, in the same coordinates.
            frame: The index of a cine frame, which becomes the reported one. Default: the reported frame.
            model: Models that replace the bundled ones.

        Raises:
            LobuleError: The prompt is malformed or outside the image, or no new lesion is found there.
        """
        from lobule.analysis.editing import add_lesion

        return add_lesion(self, point=point, box=box, frame=frame, models=select_models(model))

    def remove_lesion(
        self, lesion_id: int, *, frame: int | None = None, model: ModelLike | Sequence[ModelLike] = ()
    ) -> Self:
        """Return new findings without the lesion `lesion_id`. The other lesions keep their ids.

        Raises:
            LobuleError: No lesion has that id.
        """
        from lobule.analysis.editing import remove_lesion

        return remove_lesion(self, lesion_id, frame=frame, models=select_models(model))

    def replace_mask(
        self,
        kind: MaskKind,
        mask: MaskLike,
        *,
        frame: int | None = None,
        model: ModelLike | Sequence[ModelLike] = (),
    ) -> Self:
        """Return new findings with one mask replaced.

        Args:
            kind: "lesions", or for MRI "breast" or "fgt".
            mask: An array with the shape of the current mask, or an image, which is resampled. For lesions,
                value i is the lesion with id i, and an existing lesion keeps its confidence. For the other
                kinds, any value above 0 is foreground, and position decides the side.

        Raises:
            LobuleError: This case has no such mask, or `mask` has the wrong shape or values.
        """
        from lobule.analysis.editing import replace_mask

        labels = mask if isinstance(mask, np.ndarray) else convert_mask(mask)
        return replace_mask(self, kind, labels, frame=frame, models=select_models(model))

    def to_dataframe(self) -> "DataFrame":
        """Return a pandas DataFrame with a row for each lesion, and the columns of lesions.csv."""
        import pandas

        from lobule.analysis.rows import LESION_COLUMNS, create_lesion_rows

        table = pandas.DataFrame(create_lesion_rows(self.to_dict()), columns=list(LESION_COLUMNS))
        table.insert(0, "case", self.case)
        return table

    def compute_radiomics(self, parameters: str | Path | None = None) -> "DataFrame":
        """Return a pandas DataFrame of IBSI features, with a row for each lesion and image.

        Args:
            parameters: A TOML file that overrides the default settings.

        Raises:
            LobuleError: The `radiomics` extra is missing, or `parameters` is invalid.
        """
        import pandas

        from lobule.analysis.radiomics import compute_radiomics

        return pandas.DataFrame(compute_radiomics(self, parameters))

    def plot(
        self, ax: "Axes | None" = None, *, lesion_id: int | None = None, plane: "Plane" = "axial"
    ) -> "Axes":
        """Draw the lesions on the image with Matplotlib, and return the axes.

        MRI shows the early subtraction, or without lesions the anatomical volume and its FGT. Findings that
        were loaded without their study show the stored thumbnail.

        Args:
            ax: The axes to draw on. Default: those of a new figure.
            lesion_id: For MRI, the lesion whose largest section is shown. Default: the first.
            plane: For MRI, "axial", "coronal" or "sagittal".
        """
        from lobule.analysis.display import plot_findings

        return plot_findings(self, ax, lesion_id, plane)

    def _repr_html_(self) -> str:
        from lobule.analysis.display import render_summary

        return render_summary(self)

    def save(self, folder: str | Path, *, export: Collection[str] = (), overwrite: bool = False) -> Path:
        """Write findings.json, the masks, the report and any DICOM objects.

        Args:
            folder: The case directory. It is created if necessary.
            export: Additional outputs: "radiomics" adds image.nrrd and mask.nrrd.
            overwrite: Replace another input's results, or masks that were supplied or edited.

        Returns:
            The case directory.

        Raises:
            LobuleError: Writing would lose results, and `overwrite` is false.
        """
        directory = Path(folder)
        export = [export] if isinstance(export, str) else export
        check_exports(export)
        if not overwrite:
            if contains_other_results(directory, self.provenance["input_sha256"]):
                raise OutputError(OTHER_INPUT, directory)
            check_user_masks_retained(
                directory, [*self.provenance["supplied"], *self.provenance.get("edited", ())]
            )
            check_masks_unedited(directory, self.input_paths)
        content = self.to_dict()
        files = self.render_files() | self.render_exports(export)
        files[CHECKSUMS_FILE] = encode_checksums(files | {FINDINGS_FILE: encode_findings(content)})
        write_case(directory, content, files, self.input_paths)
        return directory

    def render_files(self) -> dict[str, bytes]:
        """Return the masks, the report, the thumbnail and any DICOM objects, by file name."""
        raise NotImplementedError

    def render_masks(self) -> dict[str, bytes]:
        """Return the mask files, by file name."""
        raise NotImplementedError

    def render_thumbnail(self) -> bytes:
        """Return the content of thumbnail.jpg."""
        raise NotImplementedError

    def render_exports(self, export: Collection[str]) -> dict[str, bytes]:
        """Return the files of the exports named in `export`, by file name."""
        if "radiomics" not in export or self.mask is None:
            return {}
        from lobule.io.volumes import write_nrrd

        with TemporaryDirectory(prefix="lobule-") as directory:
            paths = [Path(directory, name) for name in (RADIOMICS_IMAGE, RADIOMICS_MASK)]
            for image, path in zip(self._get_export_pair(), paths, strict=True):
                write_nrrd(image, path)
            return {path.name: path.read_bytes() for path in paths}

    def _get_export_pair(self) -> tuple[Image, Image]:
        """Return an image and the lesion mask on its grid."""
        raise NotImplementedError

    def _render_dicom(self, grid_source: LabelMap, frame_index: int = 0) -> dict[str, bytes]:
        """Return the SEG and SR, with all masks on the grid of `grid_source`."""
        if self.origin is None or not self.origin.complete or self.status == "rejected":
            return {}
        from lobule.analysis.dicom_export import encode_dicom_objects
        from lobule.processing.resampling import resample_image

        masks = {kind: resample_image(mask, grid_source.grid) for kind, mask in self.masks.items()}
        with wrap_read_errors(self.case, "the source of a DICOM SEG and SR"):
            seg, report = encode_dicom_objects(self, self.origin, masks, frame_index)
        return {SR_FILE: report} if seg is None else {SEG_FILE: seg, SR_FILE: report}


def require_study_data(value: T | None) -> T:
    """Return `value`, an attribute that findings have only together with their study.

    Raises:
        InputError: `value` is None.
    """
    if value is None:
        raise InputError("these findings have no images; load them with load_findings(directory, study=...)")
    return value


@cache
def preload_dicom_writers() -> None:
    """Import the DICOM writers in a thread, so that the import overlaps with inference."""
    Thread(target=import_module, args=["lobule.analysis.dicom_export"]).start()
