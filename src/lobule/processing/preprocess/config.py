"""The preprocessing settings of a model card's stage, one class for each `view`.

They are hashed into a model's identity, so a new field must not be serialized while it has its default.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from lobule.core.strict_model import StrictModel


class Preprocessing(StrictModel):
    """`view` is resized to `size` × `size`. A box is first enlarged by `context`."""

    view: Literal["scan_area", "box"]
    size: int = Field(ge=32, le=2048)
    context: float | None = Field(None, ge=1, le=4)


class ExtendedSettings(StrictModel):
    """Settings whose `added_keys` are not serialized at their defaults.

    A model's identity is a hash of its stages, so a new key must not change that of a stored model.
    """

    added_keys: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _omit_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        return {
            key: value
            for key, value in serialize(self).items()
            if key not in self.added_keys or value != fields[key].default
        }


class Sampling(ExtendedSettings):
    """MRI is resampled to `spacing`, in mm from the slowest axis to the fastest.

    A `volume` has its axes along S, P and L. `slices` stay in their own plane, and at least as thick.
    A `multiplanar` network was also trained on the two other planes. Inputs are padded to a multiple of
    `size_multiple`, so that every level of the network halves exactly.
    """

    added_keys = ("multiplanar", "size_multiple")

    view: Literal["volume", "slices"]
    spacing: list[Annotated[float, Field(ge=0.2, le=20)]] = Field(min_length=3, max_length=3)
    multiplanar: bool = False
    size_multiple: int = Field(16, ge=1, le=256)


class Slicing(ExtendedSettings):
    """How the published methods see each slice. docs/methods/README.md explains every setting."""

    added_keys = ("tile", "sternum_depth")

    view: Literal["plane"] = "plane"
    window: Literal["whole", "box", "side", "breast"] = "whole"
    size: int | None = Field(None, ge=32, le=2048)  # without one, each sequence keeps its own pixels
    shrink: float = Field(1, ge=1, le=16)  # of those pixels
    intensity: Literal["clipped-z", "z", "mean", "equalised"] = "z"
    clip_percent: float = Field(0.1, ge=0, lt=50)
    bilateral_diameter: int = Field(9, ge=1, le=31)
    bilateral_pixels: float = Field(3, gt=0)
    bilateral_range: float = Field(0.1, gt=0)
    breast_margin: float | None = Field(None, ge=0, le=100)  # mm; further from the breast, all is blank
    tile: float | None = Field(None, ge=20, le=500)  # Side in mm of the squares that the window is cut into.
    sternum_depth: float | None = Field(None, gt=0, le=500)  # mm that `side` reaches behind the sternum

    @property
    def uses_breast(self) -> bool:
        return self.window == "breast" or self.breast_margin is not None


class Scaling(StrictModel):
    """How one channel of an nnU-Net is normalised. `fixed` clips to `limits`, then takes `mean` and `std`."""

    scheme: Literal["z", "z-nonzero", "range", "fixed"]
    limits: tuple[float, float] | None = None
    mean: float = 0
    std: PositiveFloat = 1


class Interpolation(StrictModel):
    """Spline orders. The thick axis is resampled apart if `separate`, or else if voxels are long enough."""

    order: int = Field(ge=0, le=5)
    thick_order: int = Field(0, ge=0, le=5)
    separate: bool | None = None


Shortcut = Literal["breast", "air", "screen", "early_stop"]


class Tiling(StrictModel):
    """How an imported nnU-Net sees an image. docs/nnunet.md explains every setting."""

    view: Literal["tiles"] = "tiles"
    planar: bool  # trained on single 2D images
    orientation: str | None = Field(pattern="^[LRAPSI]{3}$")  # without one, as stored
    axes: tuple[int, int, int]  # the order in which the network takes them
    spacing: list[PositiveFloat] | None  # mm; without one, images keep their pixels
    scaling: list[Scaling]
    forth: Interpolation
    back: Interpolation
    patch: list[PositiveInt] = Field(min_length=2, max_length=3)
    mirror_axes: list[int]  # of the patch
    lesion_outputs: PositiveInt  # the first so many of a graph's; the rest are rival labels
    shortcuts: list[Shortcut]

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        if sorted(self.axes) != [0, 1, 2] or not set(self.mirror_axes) <= set(range(len(self.patch))):
            raise ValueError("expected axes to be an order of 0, 1 and 2, and mirror_axes to be the patch's")
        if self.spacing is not None and len(self.spacing) != len(self.patch):
            raise ValueError("expected a spacing for each axis of the patch")
        if self.orientation and len({"LRAPSI".index(letter) // 2 for letter in self.orientation}) < 3:
            raise ValueError("expected an orientation with one letter for each axis, such as RAS")
        return self
