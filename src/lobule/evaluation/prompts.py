"""Prompts and lesion masks that are derived from a case's reference."""

import zlib
from dataclasses import dataclass
from typing import Self, cast, get_args

import numpy as np

from lobule.core.errors import InputError, format_suggestion
from lobule.core.grid import Array
from lobule.core.image import LabelMap
from lobule.datasets.manifest import require_labels
from lobule.evaluation.references import read_sparse_reference
from lobule.processing.components import create_label_array
from lobule.processing.filters import label_components_3d
from lobule.processing.prompts import MIN_LESION_PIXELS, find_reference_lesions
from lobule.tasks.cases import Case
from lobule.tasks.model import Model
from lobule.tasks.outputs import Point, PredictOptions, PromptKind

LESION_COLUMN = "mask"


@dataclass(frozen=True)
class Prompting:
    """What a model is given of each reference.

    Attributes:
        kind: A jittered box around each lesion, a random point in each, or None for no prompt.
        seed: The seed of the jitter and the points.
        use_masks: Whether a lesion classifier is given the reference lesions.
    """

    kind: PromptKind | None = None
    seed: int = 0
    use_masks: bool = False

    @classmethod
    def from_options(cls, prompted: bool, prompt: str | None, seed: int, use_masks: bool) -> Self:
        """Combine the options of `predict` and `evaluate`, in which `prompted` alone means boxes.

        Raises:
            InputError: If `prompt` is unknown, or is combined with `use_masks`.
        """
        kinds = get_args(PromptKind)
        if prompt is not None and prompt not in kinds:
            raise InputError(f"there is no prompt '{prompt}'; {format_suggestion(prompt, kinds)}")
        kind = prompt or ("box" if prompted else None)
        if kind and use_masks:
            raise InputError("use_masks supplies the lesions, so it cannot be combined with a prompt")
        return cls(cast(PromptKind | None, kind), seed, use_masks)

    def validate_model(self, model: Model) -> None:
        """Raise `InputError` if `model` does not take these prompts or masks."""
        model.task.validate_inputs(model, [self.kind] if self.kind else [], self.use_masks)

    def create_options(self, case: Case) -> PredictOptions:
        """Return the prediction options for `case`. Without prompts or masks, its reference is not read."""
        if self.kind == "box":
            if case.grid.ndim == 3:
                raise InputError("box prompts are for 2D images; use point prompts", f"case {case.row.case}")
            return PredictOptions(boxes=case.row.create_box_prompts(case.grid, self.seed))
        if self.kind == "point":
            return PredictOptions(points=simulate_points(case, self.seed))
        if self.use_masks:
            return PredictOptions(lesions=_label_reference_lesions(case))
        return PredictOptions()


def simulate_points(case: Case, seed: int) -> list[Point]:
    """Draw one uniformly random point in each reference lesion: (x, y) in pixels, or LPS mm for a volume."""
    # Seeded by the case, so that its points do not depend on which other rows are run.
    rng = np.random.default_rng([seed, zlib.crc32(case.row.case.encode())])

    def draw_index(mask: Array) -> Array:
        return rng.choice(np.argwhere(mask))

    if (sparse := read_sparse_reference(case, LESION_COLUMN)) is not None:
        if not sparse.tumor.any():
            return []
        position, *in_plane = draw_index(sparse.tumor)
        index = np.insert(in_plane, sparse.axis, sparse.indices[position])
        return [sparse.slab_grid.to_patient(index[::-1]).tolist()]
    labels = _label_reference_lesions(case).array
    indices = [draw_index(labels == label)[::-1] for label in range(1, int(labels.max()) + 1)]
    return [(case.grid.to_patient(index) if labels.ndim == 3 else index).tolist() for index in indices]


def _label_reference_lesions(case: Case) -> LabelMap:
    """Number the reference lesions, largest first, without components below `MIN_LESION_PIXELS`."""
    require_labels([case.row])
    mask = case.read_mask(LESION_COLUMN)
    if mask.ndim == 2:
        return LabelMap(create_label_array(find_reference_lesions(mask), mask.shape), case.grid)
    components = label_components_3d(mask)[0]
    sizes = np.bincount(components[mask], minlength=1)
    order = np.argsort(-sizes, kind="stable")
    retained = order[sizes[order] >= max(1, min(MIN_LESION_PIXELS, sizes.max()))]
    new_labels = np.zeros(len(sizes), np.uint16)
    new_labels[retained] = np.arange(1, len(retained) + 1)
    return LabelMap(new_labels[components], case.grid)
