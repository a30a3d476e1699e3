"""The findings of an ultrasound image or cine loop, and their files."""

from dataclasses import dataclass, field
from functools import cached_property

from lobule.analysis.case_files import CINE_MASK_FILE, REPORT_FILE, THUMBNAIL_FILE, ULTRASOUND_MASK_FILE
from lobule.analysis.findings import Findings, require_study_data
from lobule.analysis.ultrasound_context import Cine, UltrasoundContext, encode_frame_masks
from lobule.core.findings import UltrasoundData
from lobule.core.grid import Array
from lobule.core.image import Image, LabelMap
from lobule.io.raster import encode_png
from lobule.processing.intensity import to_gray


@dataclass(frozen=True, kw_only=True)
class UltrasoundFindings(UltrasoundData, Findings):
    """The results of an ultrasound image or cine loop."""

    mask: LabelMap = field(repr=False, compare=False)
    context: UltrasoundContext | None = field(repr=False, compare=False)  # None if loaded without the study

    @property
    def has_images(self) -> bool:
        return self.context is not None

    @cached_property
    def pixels(self) -> Array:
        """The reported frame, gray or RGB, with 0 outside the scan areas."""
        context = require_study_data(self.context)
        return context.blank_pixels(context.frame_pixels, self.mask.array)

    @property
    def cine(self) -> Cine | None:
        """The pixels and labels of each frame of a cine loop, or None for a still image."""
        return Cine(require_study_data(self.context)) if self.frames else None

    def render_masks(self) -> dict[str, bytes]:
        files = {ULTRASOUND_MASK_FILE: encode_png(self.mask.array)}
        if self.frames:
            files[CINE_MASK_FILE] = encode_frame_masks(require_study_data(self.context).frame_masks)
        return files

    def render_thumbnail(self) -> bytes:
        from lobule.report.thumbnails import render_ultrasound_thumbnail

        return render_ultrasound_thumbnail(self, self.pixels, self.mask)

    def render_files(self) -> dict[str, bytes]:
        from lobule.report.ultrasound import render_ultrasound

        return {
            **self.render_masks(),
            REPORT_FILE: render_ultrasound(self, self.pixels, self.mask, self.cine).encode(errors="replace"),
            THUMBNAIL_FILE: self.render_thumbnail(),
            **self._render_dicom(self.mask, self.frame),
        }

    def _get_export_pair(self) -> tuple[Image, Image]:
        return Image(to_gray(self.pixels), self.mask.grid), self.mask
