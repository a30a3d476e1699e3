"""Finding model directories and verifying their files."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from lobule.core.errors import InputError, ModelError, format_suggestion, wrap_read_errors
from lobule.core.formats import require_format
from lobule.core.limits import FILE_BYTES, TEXT_BYTES, Limit
from lobule.core.provenance import ModelIdentity
from lobule.models.card import CARD_FORMAT, Card, format_validation_error

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
CARD_FILE = "card.json"
WEIGHTS_FILE = "weights.safetensors"


def list_bundled_models() -> list[str]:
    """List the names of the models that are installed with Lobule."""
    return sorted(card.parent.name for card in BUNDLED_DIRECTORY.glob(f"*/{CARD_FILE}"))


def compute_checksum(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def _read_contained_file(directory: Path, name: str, limit: Limit) -> bytes:
    path = directory / name
    # Some installers link each file of a package, so bundled models may contain links.
    if directory.parent != BUNDLED_DIRECTORY and not path.resolve().is_relative_to(directory.resolve()):
        raise ModelError(
            f"{name} is a link that leads out of the model; copy the directory with cp -rL", directory
        )
    try:
        limit.require(path.stat().st_size)
    except InputError as error:
        raise ModelError(error.cause, path) from None
    return path.read_bytes()


@dataclass(frozen=True)
class ModelDirectory:
    """A model's location and validated card. Opening one loads no graph."""

    path: Path
    card: Card

    @classmethod
    def open(cls, model: str | Path) -> Self:
        """Open a bundled model by name, or any other by its directory.

        Raises:
            ModelError: If there is no such model, or its card is invalid or has a newer format.
        """
        names = list_bundled_models()
        path = BUNDLED_DIRECTORY / model if model in names else Path(model)
        if not (path / CARD_FILE).is_file():
            suggestion = format_suggestion(path.name, names)
            raise ModelError(f"not a bundled model or a directory with a {CARD_FILE}; {suggestion}", model)
        with wrap_read_errors(path / CARD_FILE, "a model card", ModelError):
            stored = json.loads(_read_contained_file(path, CARD_FILE, TEXT_BYTES))
            require_format(stored, "card", CARD_FORMAT, path, ModelError)
        if stored.get("format") != CARD_FORMAT:
            raise ModelError(f"expected the card format {CARD_FORMAT}, found {stored.get('format')!r}", path)
        try:
            return cls(path, Card.model_validate(stored))
        except ValidationError as error:
            raise ModelError(format_validation_error(error), path / CARD_FILE) from error

    def require_task(self, task_name: str) -> Self:
        """Return this directory, or raise `ModelError` if its model is not for the task `task_name`."""
        if self.card.task != task_name:
            raise ModelError(f"a model for {self.card.task}, where one for {task_name} is needed", self.path)
        return self

    def read_file(self, name: str) -> bytes:
        """Read one of the model's files.

        Raises:
            ModelError: If the file is missing, too large, or does not match its checksum in the card.
        """
        if not (self.path / name).is_file():
            raise ModelError(f"the model lacks {name}", self.path)
        content = _read_contained_file(self.path, name, FILE_BYTES)
        if compute_checksum(content) != self.card.checksums.get(name):
            raise ModelError(
                f"{name} does not match the checksum in its card; copy the model again", self.path
            )
        return content

    def get_identity(self) -> ModelIdentity:
        """Return the name, a summary of the card, and a checksum of everything that affects results.

        DICOM UIDs derive from the checksum, so the serialization of a stored card's stages must not change.
        """
        hashed_fields = self.card.model_dump_json(include={"stages", "min_confidence", "checksums"})
        summary_fields = {"description": True, "scores": True, "training": {"data": True, "summary": True}}
        summary = self.card.model_dump(include=summary_fields)  # type: ignore[arg-type]
        return {"name": self.card.name, "sha256": compute_checksum(hashed_fields.encode()), "card": summary}


def list_models(model: str | Path | None = None) -> dict[str, Card]:
    """Return the cards of the bundled models, or of one model.

    Args:
        model: A bundled model's name, or a model directory. Default: every bundled model.

    Returns:
        The cards, by name or directory.

    Raises:
        ModelError: If `model` does not exist, or its card is invalid.
    """
    names = list_bundled_models() if model is None else [model]
    return {str(name): ModelDirectory.open(name).card for name in names}
