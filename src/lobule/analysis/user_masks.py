"""Masks that the user supplies in place of a model's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self, get_args

from lobule.core.errors import InputError
from lobule.core.image import LabelMap
from lobule.core.provenance import MaskKind
from lobule.io.arrays import MaskLike, convert_mask


@dataclass(frozen=True)
class UserMasks:
    """A file or label map for each kind of mask. A model produces each mask that is None."""

    lesions: Path | LabelMap | None = None
    breast: Path | LabelMap | None = None
    fgt: Path | LabelMap | None = None

    def __post_init__(self) -> None:
        for kind, path in self.files.items():
            if not path.is_file():
                raise InputError(f"no such file, given for --{kind}", path)

    @classmethod
    def from_paths(
        cls,
        lesions: str | Path | MaskLike | None,
        breast: str | Path | MaskLike | None,
        fgt: str | Path | MaskLike | None,
    ) -> Self:
        """Create an instance from paths or in-memory masks."""
        return cls(_convert_argument(lesions), _convert_argument(breast), _convert_argument(fgt))

    @property
    def kinds(self) -> list[MaskKind]:
        """The kinds that are supplied."""
        return [kind for kind in get_args(MaskKind) if getattr(self, kind) is not None]

    @property
    def files(self) -> dict[MaskKind, Path]:
        """The masks that are files, by kind."""
        return {kind: path for kind in self.kinds if isinstance(path := getattr(self, kind), Path)}

    @contextmanager
    def as_files(self) -> Iterator[Self]:
        """Yield a copy with each label map in a temporary file, so that one reader validates all masks."""
        in_memory = [kind for kind in self.kinds if kind not in self.files]
        if not in_memory:
            yield self
            return
        with TemporaryDirectory(prefix="lobule-") as directory:
            paths: dict[str, Path] = {
                kind: getattr(self, kind).save(Path(directory, f"{kind}.nii")) for kind in in_memory
            }
            yield replace(self, **paths)


def _convert_argument(mask: str | Path | MaskLike | None) -> Path | LabelMap | None:
    if mask is None:
        return None
    return Path(mask) if isinstance(mask, str | Path) else convert_mask(mask)


NO_USER_MASKS = UserMasks()
