"""Selecting the segments of a mask file by their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.core.provenance import MaskKind

Structure = Literal["lesion", "fgt", "implant", "vessel", "breast", "ignore"]

# In order of precedence: a "breast lesion" is a lesion.
STRUCTURE_PATTERNS: dict[Structure, str] = {
    "lesion": "lesion|tumou?r|mass|cancer|carcinoma|cyst|nodule|benign|malignant",
    "fgt": "dense|fgt|gland",
    "implant": "implant",
    "vessel": "vessel",
    "breast": "breast",
    "ignore": "^(ignore|background)$",  # nnU-Net's name for unlabeled voxels
}
# "No" negates the rest of a name, and "non" one word. Non-mass enhancement is a type of lesion.
NEGATION = re.compile(r"\b(no|not|without|excluding) .*|\b(non(?! ?mass)|peri) ?[a-z]+|[a-z]+ free\b")
MASK_COLUMNS: dict[str, Structure] = {
    "mask": "lesion",
    "breast_mask": "breast",
    "fgt_mask": "fgt",
    "implant_mask": "implant",
}
STRUCTURES_BY_KIND: dict[MaskKind, Structure] = {"lesions": "lesion", "breast": "breast", "fgt": "fgt"}


@dataclass(frozen=True)
class Segment:
    """A named label in a mask file. `value` is None if the segment is all of its layer."""

    name: str
    value: int | None
    layer: int = 0

    @property
    def structure(self) -> Structure | None:
        """What the name denotes, or None for a name such as "Segment_3"."""
        words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name))).lower()
        if structure := _match_structure(NEGATION.sub("", words)):
            return structure
        negated_structure = _match_structure(words)
        if negated_structure == "fgt":
            return "breast"  # Non-dense tissue is the breast's fat.
        return "ignore" if negated_structure else None

    def extract_mask(self, layers: Array) -> Array:
        """Return the segment's pixels, from an array whose first axis is the layer."""
        if not 0 <= self.layer < len(layers):
            raise InputError(f"the segment '{self.name}' is on a layer that the file lacks")
        return layers[self.layer] > 0 if self.value is None else layers[self.layer] == self.value


@dataclass(frozen=True)
class SegmentSelector:
    """The part of a mask file to read.

    Attributes:
        structure: None selects every segment that is not background.
        is_correction: The file replaces one of Lobule's masks, rather than being a data set's reference.
    """

    structure: Structure | None = None
    is_correction: bool = False

    def select_segments(self, segments: Sequence[Segment]) -> list[Segment]:
        """Return the segments that make up the structure.

        Raises:
            InputError: No segment matches.
        """
        present = {segment.structure for segment in segments}
        if self.structure is None and "lesion" in present and present & {"breast", "fgt"}:
            raise InputError("holds both lesions and anatomy; give a mask of just one of them")
        structures = self._select_structures(present)
        selected = [segment for segment in segments if segment.structure in structures]
        # Lobule's SEG has only breast and FGT once the user has deleted the last lesion.
        if not selected and not (self.is_correction and present >= {"breast", "fgt"}):
            names = ", ".join(f"'{segment.name}'" for segment in segments)
            raise InputError(f"expected a segment named like '{self.structure or 'lesion'}', found {names}")
        return selected

    def extract_labels(self, layers: Array, segments: Sequence[Segment]) -> Array:
        """Number the selected segments from 1. Without `segments`, return the maximum over `layers`.

        Raises:
            InputError: No segment matches, or `layers` holds none of the segments' values.
        """
        if not segments:
            return layers.max(axis=0)
        selected = self.select_segments(segments)
        if len(segments) == 1:
            return layers.max(axis=0)  # Often stored as 255, whatever its declared value.
        labels = np.zeros(layers.shape[1:], np.min_scalar_type(len(selected)))
        for number, segment in enumerate(selected, 1):
            labels[segment.extract_mask(layers)] = number
        is_unexplained = not labels.any() and layers.any()
        if is_unexplained and not any(segment.extract_mask(layers).any() for segment in segments):
            raise InputError(f"holds the value {layers.max()}, but none of the values that its labels name")
        return labels

    def _select_structures(self, present: set[Structure | None]) -> set[Structure | None]:
        if self.structure is None:
            return present - {"ignore"}
        if self.is_correction and self.structure == "lesion":
            return {"lesion", None}  # An unnamed segment is a lesion that the user added.
        if self.structure not in present:
            # Unnamed segments are the requested structure, unless a data set names its other labels.
            return {None} if self.is_correction or present <= {None, "ignore"} else set()
        if self.structure == "breast":
            # Where segments cannot overlap, the one named "breast" is only its fat.
            return {"breast", "fgt"} if self.is_correction else {"breast", "fgt", "lesion", "implant"}
        return {self.structure}


def _match_structure(words: str) -> Structure | None:
    return next((name for name, pattern in STRUCTURE_PATTERNS.items() if re.search(pattern, words)), None)
