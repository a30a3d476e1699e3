"""Reading nnU-Net's checkpoints without running the code that a pickle may hold."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lobule.core.errors import ModelError, wrap_read_errors
from lobule.core.grid import Array

# The training log holds NumPy scalars. NumPy 2 moved the function that rebuilds them.
_SCALAR = np.float64(0).__reduce__()[0]
ALLOWED_GLOBALS: list[Any] = [
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *{type(np.dtype(code)) for code in "?efd" + np.typecodes["AllInteger"]},
]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    weights: dict[str, Array]
    configuration: str
    trainer: str
    mirror_axes: list[int]
    epochs: int


def find_checkpoints(directory: Path, folds: Sequence[str], name: str) -> dict[str, Path]:
    """Return the checkpoints by fold. By default, the fold `all` is used only if there is no other."""
    paths = {
        path.name.removeprefix("fold_"): path / name
        for path in sorted(directory.glob("fold_*"))
        if (path / name).is_file()
    }
    if not paths:
        other_names = sorted({path.name for path in directory.glob("fold_*/*.pth")})
        advice = f"; choose from {', '.join(other_names)} with --checkpoint" if other_names else ""
        raise ModelError(f"there is no fold_*/{name}{advice}", directory)
    if missing_folds := [fold for fold in folds if fold not in paths]:
        raise ModelError(
            f"there is no fold_{missing_folds[0]}/{name}; --folds takes {', '.join(paths)}", directory
        )
    return {fold: paths[fold] for fold in folds or [fold for fold in paths if fold != "all"] or paths}


def read_checkpoint(path: Path) -> Checkpoint:
    with (
        wrap_read_errors(path, "an nnU-Net v2 checkpoint"),
        torch.serialization.safe_globals(ALLOWED_GLOBALS),
    ):
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # PyTorch's own message advises switching the protection off.
            names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            description = ", ".join(names) or "objects"
            raise ModelError(
                f"holds more than weights ({description}), and loading that could run code"
            ) from error
        return Checkpoint(
            {name: value.float().numpy() for name, value in stored["network_weights"].items()},
            str(stored["init_args"]["configuration"]),
            str(stored["trainer_name"]),
            [int(axis) for axis in stored.get("inference_allowed_mirroring_axes") or ()],
            int(stored.get("current_epoch", 0)),
        )
