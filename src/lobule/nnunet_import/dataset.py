"""Which of a study's images an nnU-Net takes, and which of its labels are lesions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lobule.core.errors import InputError, format_suggestion
from lobule.core.grid import Array
from lobule.datasets import manifest
from lobule.nnunet_import.plans import Settings

CHANNELS = (*manifest.CHANNELS[:2], "first", *manifest.CHANNELS[2:])
# Not "T1" or "post": data sets give those names to any phase.
CHANNEL_ALIASES = {
    **{name: name for name in ("pre", "early", "late", "t2", "dwi")},
    "precontrast": "pre",
    "firstpostcontrast": "first",
    "t2w": "t2",
    "ultrasound": "image",
    "us": "image",
}
MRI_NAME_PATTERN = re.compile("mr|t1|dce|post|sub|adc|contrast|phase")


@dataclass(frozen=True, eq=False)
class Outputs:
    """`mix` takes the network's heads to the graph's outputs, of which those of the `names` come first."""

    names: list[str]
    mix: Array


def list_channel_names(dataset: Settings) -> list[str]:
    names = dataset.get("channel_names") or dataset["modality"]
    return [str(names[key]) for key in sorted(names, key=int)]


def select_channels(names: Sequence[str], planar: bool, requested: Sequence[str]) -> list[str]:
    normalized = [re.sub("[^a-z0-9]", "", name.lower()) for name in names]
    selected = list(requested) or [CHANNEL_ALIASES.get(name, "") for name in normalized]
    if selected == [""] and not requested and planar and not MRI_NAME_PATTERN.search(normalized[0]):
        return ["image"]
    if not requested and "" in selected:
        raise InputError(
            f"cannot tell which image the channel '{names[selected.index('')]}' is; give --channels, "
            f"with one of {', '.join(CHANNELS)} for each of: {', '.join(names)} "
            "(MAMA-MIA's model takes first)"
        )
    if unknown := [name for name in selected if name not in CHANNELS]:
        raise InputError(f"--channels has no '{unknown[0]}'; {format_suggestion(unknown[0], CHANNELS)}")
    if len(selected) != len(names):
        raise InputError(
            f"expected --channels to name {len(names)} ({', '.join(names)}), found {len(selected)}"
        )
    if "image" in selected and (set(selected) != {"image"} or not planar):
        raise InputError("'image' is ultrasound, for models of 2D images only; name MRI with --channels")
    return selected


def select_outputs(dataset: Settings, requested: Sequence[str]) -> Outputs:
    values = {name: np.ravel(value).astype(int).tolist() for name, value in dataset["labels"].items()}
    labels = {name: value for name, value in values.items() if name != "ignore" and any(value)}
    if not requested and len(labels) != 1:
        raise InputError(f"cannot tell which label is the lesion; give --labels, from: {', '.join(labels)}")
    names = list(dict.fromkeys(requested or labels))
    if unknown := [name for name in names if name not in labels]:
        raise InputError(f"--labels has no '{unknown[0]}'; {format_suggestion(unknown[0], labels)}")
    if any(len(value) > 1 for value in labels.values()):
        # Regions may overlap, so each has an independent sigmoid.
        return Outputs(names, np.eye(len(labels))[[list(labels).index(name) for name in names]])
    heads = list(dict.fromkeys(labels[name][0] for name in (*names, *labels)))
    identity = np.eye(max(heads) + 1)
    return Outputs(names, identity[heads] - identity[0])
