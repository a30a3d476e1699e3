"""The options of a cohort run, and the subset that is stored with each case."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from lobule.analysis.models import Models
from lobule.cohort.checksums import hash_value
from lobule.core.mri import MriOptions, MriReadOptions
from lobule.core.version import __version__
from lobule.models.store import ModelDirectory, list_bundled_models

MRI_TASKS = ("mri-breast", "dce-lesion")
ULTRASOUND_TASKS = ("ultrasound-lesion", "ultrasound-malignancy")


@dataclass(frozen=True)
class RadiomicsOptions:
    """A request for radiomics features. It holds the parameter file's text, so workers need no path."""

    parameter_text: str | None = None
    parameter_suffix: str = ""

    @contextmanager
    def open_parameters(self) -> Iterator[Path | None]:
        """Yield a temporary copy of the parameter file, or None for the defaults."""
        if self.parameter_text is None:
            yield None
            return
        with TemporaryDirectory(prefix="lobule-") as directory:
            path = Path(directory, f"parameters{self.parameter_suffix}")
            path.write_text(self.parameter_text, "utf-8")
            yield path


@dataclass(frozen=True)
class CaseOptions:
    """The options that one case is read, measured and exported with."""

    read: MriReadOptions = field(default_factory=MriReadOptions)
    mri: MriOptions = field(default_factory=MriOptions)
    spacing_mm: float | None = None
    export: tuple[str, ...] = ()
    radiomics: RadiomicsOptions | None = None

    def select_modality(self, is_mri: bool) -> Self:
        """Reset the options that have no effect on the modality."""
        return (
            replace(self, spacing_mm=None)
            if is_mri
            else replace(self, read=MriReadOptions(), mri=MriOptions())
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the values that differ from their defaults, as JSON data."""
        values = {
            "read": _get_changed_fields(self.read),
            "mri": _get_changed_fields(self.mri),
            "spacing_mm": self.spacing_mm,
            "export": sorted(set(self.export)),
            "radiomics": self.radiomics and asdict(self.radiomics),
        }
        return json.loads(json.dumps({name: value for name, value in values.items() if value}))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        read_values = dict(values.get("read", {}))
        for name in read_values.keys() & {"roles", "b_values"}:
            read_values[name] = {int(number): value for number, value in read_values[name].items()}
        return cls(
            MriReadOptions(**read_values),
            MriOptions(**values.get("mri", {})),
            values.get("spacing_mm"),
            tuple(values.get("export", ())),
            RadiomicsOptions(**values["radiomics"]) if "radiomics" in values else None,
        )

    def merge_overrides(self, overrides: "CaseOptions") -> Self:
        """Return these options, with every value of `overrides` that differs from its default."""
        values, new_values = self.to_dict(), overrides.to_dict()
        for name in new_values.keys() & {"read", "mri"}:
            new_values[name] = values.get(name, {}) | new_values[name]
        return self.from_dict(values | new_values)

    def has_same_measurements(self, other: "CaseOptions") -> bool:
        """Return whether `other` differs at most in the files that it exports."""
        return self.to_dict() == replace(other, export=self.export, radiomics=self.radiomics).to_dict()


def _get_changed_fields(options: MriReadOptions | MriOptions) -> dict[str, Any]:
    defaults, changed = type(options)(), {}
    for name in (option.name for option in fields(options)):
        value = getattr(options, name)
        if value == getattr(defaults, name):
            continue
        changed[name] = dict(sorted(value.items())) if isinstance(value, Mapping) else value
    return changed


@dataclass(frozen=True)
class ModelConfig:
    """The models of a run, in a form that another process can load. `arguments` are `--model` values."""

    arguments: tuple[str, ...] = ()
    device: str = "cpu"

    def list_directories(self, models: Models, is_mri: bool) -> list[ModelDirectory]:
        """Return the directory of each model that analyzes the modality."""
        bundled_names = list_bundled_models()
        task_names = [name for name in (MRI_TASKS if is_mri else ULTRASOUND_TASKS) if name in bundled_names]
        if not self.arguments:
            # Reading a card is faster than loading its model.
            return [ModelDirectory.open(name) for name in task_names]
        selected = [models.get(name) for name in task_names]
        classifiers = [model.classifier for model in selected if model.classifier is not None]
        return [model.directory for model in (*selected, *classifiers)]

    def compute_checksum(self, models: Models, is_mri: bool) -> str:
        """Return a checksum of Lobule's version, the device, and the models of the modality."""
        identities = [directory.get_identity() for directory in self.list_directories(models, is_mri)]
        return hash_value([__version__, identities, self.device])
