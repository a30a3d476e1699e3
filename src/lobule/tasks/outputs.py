"""The data that tasks exchange: output specifications, prediction options and predictions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from lobule.core.box import Box
from lobule.core.errors import InputError
from lobule.core.grid import Array, Grid
from lobule.core.image import LabelMap
from lobule.core.mri import MriOptions, MriStudy
from lobule.core.ultrasound import UltrasoundStudy

if TYPE_CHECKING:
    from lobule.datasets.manifest import ManifestRow

Study = UltrasoundStudy | MriStudy
Modality = Literal["ultrasound", "mri"]
OutputKind = Literal["mask", "slice_class", "lesion_class"]
PromptKind = Literal["box", "point"]
Point = Sequence[float]


@dataclass(frozen=True)
class OutputSpec:
    """One output of a task.

    Attributes:
        name: The key of the output in a `Prediction`, such as `fgt`.
        kind: `mask`, a probability for each slice (`slice_class`), or one for each lesion (`lesion_class`).
        manifest_column: The column that holds the reference, such as `fgt_mask`.
        file_suffix: What follows the case name in the files of `lobule predict`, such as `_fgt`.
        is_required: Whether every scored row needs a reference for this output.
        is_instance_mask: Whether the mask's values number separate lesions. Its files are binary.
        class_names: For `lesion_class`, the negative and the positive value of `manifest_column`.
    """

    name: str
    kind: OutputKind
    manifest_column: str
    file_suffix: str = ""
    is_required: bool = True
    is_instance_mask: bool = False
    class_names: tuple[str, str] = ("0", "1")

    def read_class(self, row: "ManifestRow") -> bool | None:
        """Return whether `row` has the positive class, or None if it is normal or its cell is empty.

        Raises:
            InputError: If the cell holds a value other than `class_names`, 0, 1 and `normal`.
        """
        cells = {name.strip().casefold(): cell for name, cell in row.columns.items()}
        cell = cells.get(self.manifest_column.casefold(), "").strip()
        if row.normal or cell.casefold() in ("", "normal"):
            return None
        for index, class_name in enumerate(self.class_names):
            if cell.casefold() in (class_name.casefold(), f"{index}", f"{index}.0", f"{index},0"):
                return bool(index)
        raise InputError(
            f"{self.manifest_column} is '{cell}', expected {' or '.join(map(repr, self.class_names))}",
            f"case {row.case}",
        )


@dataclass(frozen=True, eq=False)
class PredictOptions:
    """The options of one prediction. With `boxes` or `points`, only the prompted lesions are segmented.

    Attributes:
        boxes: One box around each lesion, in pixels.
        points: One point in each lesion: (x, y) in pixels for a 2D image, (x, y, z) in LPS mm for a volume.
        lesions: Lesions to classify in place of those that a model finds. Value i is lesion i.
        frame_index: The frame of a cine.
        mri: The phase selection and motion correction of an MRI study.
    """

    boxes: Sequence[Box] | None = None
    points: Sequence[Point] | None = None
    lesions: LabelMap | None = None
    frame_index: int | None = None
    mri: MriOptions = field(default_factory=MriOptions)

    @property
    def prompt_kinds(self) -> list[PromptKind]:
        """The kinds of prompt that are given."""
        prompts: dict[PromptKind, object] = {"box": self.boxes, "point": self.points}
        return [kind for kind, value in prompts.items() if value is not None]


@dataclass(frozen=True, eq=False)
class Prediction(Mapping[str, LabelMap | Array]):
    """A model's outputs for one study. `prediction[name]` is the mask or the probabilities of that name.

    Attributes:
        masks: Masks on the study's grid, by output name.
        probabilities: By output name. Element i belongs to slice i of `slice_grid`, or to lesion i + 1.
        confidences: From 0 to 1, by value in the first mask, if that numbers lesions.
        slice_grid: The grid whose slices a `slice_class` output describes.
    """

    masks: Mapping[str, LabelMap] = field(default_factory=dict)
    probabilities: Mapping[str, Array] = field(default_factory=dict)
    confidences: Mapping[int, float] = field(default_factory=dict)
    slice_grid: Grid | None = None

    @property
    def mask(self) -> LabelMap:
        """The first mask: the lesions, or the breasts of a density model."""
        if not self.masks:
            raise AttributeError(f"the prediction has no mask, only {', '.join(self.probabilities)}")
        return next(iter(self.masks.values()))

    def __getitem__(self, name: str) -> LabelMap | Array:
        return self.masks[name] if name in self.masks else self.probabilities[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.masks, *self.probabilities])

    def __len__(self) -> int:
        return len(self.masks) + len(self.probabilities)

    def __repr__(self) -> str:
        return f"<Prediction of {', '.join(self)}>"
