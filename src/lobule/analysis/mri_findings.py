"""The findings of an MRI study, and their files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import call
from typing import TYPE_CHECKING, Any, NamedTuple

from lobule.analysis.case_files import REPORT_FILE, THUMBNAIL_FILE
from lobule.analysis.findings import Findings, require_study_data
from lobule.core.findings import MriData
from lobule.core.image import Image, LabelMap
from lobule.core.parallel import map_ordered

if TYPE_CHECKING:
    from lobule.analysis.mri_context import MriContext
    from lobule.report.scene import Scene


class MriImages(NamedTuple):
    """The images that an MRI report shows."""

    anatomy: Image
    phases: Sequence[Image]


@dataclass(frozen=True, kw_only=True)
class MriFindings(MriData, Findings):
    """The results of an MRI study."""

    breast: LabelMap = field(repr=False, compare=False)
    fgt: LabelMap = field(repr=False, compare=False)
    images: MriImages | None = field(repr=False, compare=False)  # None if loaded without the study
    context: "MriContext | None" = field(default=None, repr=False, compare=False)  # required for edits

    def __getstate__(self) -> dict[str, Any]:
        """Omit `context`: a study reads its files through closures, which cannot be pickled."""
        return vars(self) | {"context": None}

    @property
    def has_images(self) -> bool:
        return self.images is not None

    @property
    def anatomy(self) -> Image:
        """The volume on which density was measured."""
        return require_study_data(self.images).anatomy

    @property
    def phases(self) -> Sequence[Image]:
        """The pre-contrast, early and any late phase, registered and cropped to the breasts."""
        return require_study_data(self.images).phases

    def render_masks(self) -> dict[str, bytes]:
        from lobule.io.volumes import encode_nifti

        return {f"{kind}.nii.gz": encode_nifti(mask) for kind, mask in self.masks.items()}

    def render_thumbnail(self) -> bytes:
        from lobule.report.thumbnails import render_mri_thumbnail

        return render_mri_thumbnail(self, self._create_scene(), self.fgt)

    def render_files(self) -> dict[str, bytes]:
        from lobule.report.mri import render_mri
        from lobule.report.thumbnails import render_mri_thumbnail

        arguments = self, self._create_scene(), self.fgt
        renderers: list[Callable[[], dict[str, bytes]]] = [
            lambda: {REPORT_FILE: render_mri(*arguments).encode(errors="replace")},
            self.render_masks,
            # A SEG has one grid: the lesion mask's, in case the table moved after the anatomical series.
            lambda: self._render_dicom(self.mask or self.breast),
            lambda: {THUMBNAIL_FILE: render_mri_thumbnail(*arguments)},
        ]
        return {name: content for files in map_ordered(call, renderers) for name, content in files.items()}

    def _create_scene(self) -> "Scene":
        from lobule.report.scene import Scene

        return Scene(self.anatomy, self.breast, self.mask, self.phases)

    def _get_export_pair(self) -> tuple[Image, Image]:
        from lobule.processing.resampling import resample_image

        return self.phases[1], resample_image(self.masks["lesions"], self.phases[1].grid)
