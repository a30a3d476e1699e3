"""The requests of the review page. Positions are (x, y) pixels of a displayed slice, as in `Point`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from lobule.core.provenance import MaskKind

MAX_NOTE_LENGTH = 10_000
MAX_STROKE_POINT_COUNT = 20_000

Coordinate = Annotated[float, Field(ge=-100_000, le=100_000)]
Position = tuple[Coordinate, Coordinate]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class SliceAddress(Message):
    """An MRI slice along a canonical array axis, or an ultrasound frame, whose `axis` is 0."""

    axis: int = Field(0, ge=0, le=2)
    index: int = Field(0, ge=0)


class PointAction(SliceAddress):
    """Add the lesion at `position`."""

    type: Literal["point"]
    position: Position


class BoxAction(SliceAddress):
    """Add the lesion in the rectangle with the opposite `corners`."""

    type: Literal["box"]
    corners: tuple[Position, Position]


class RemoveAction(SliceAddress):
    """Remove a lesion."""

    type: Literal["remove"]
    lesion_id: int


class StrokeAction(SliceAddress):
    """Paint or erase a mask along `positions`. `radius` is in the unit of the image grid."""

    type: Literal["stroke"]
    kind: MaskKind
    positions: list[Position] = Field(min_length=1, max_length=MAX_STROKE_POINT_COUNT)
    radius: float = Field(gt=0, le=10_000)
    erase: bool = False
    spherical: bool = False


Action = PointAction | BoxAction | RemoveAction | StrokeAction


class CaseRequest(Message):
    case: str


class SliceRequest(CaseRequest, SliceAddress):
    image: str = ""


class ProjectionRequest(CaseRequest):
    """A pixel of the axial MIP."""

    x: Coordinate
    y: Coordinate


class VersionedRequest(CaseRequest):
    """A change to a case. It is refused unless `version` identifies the case's current masks."""

    version: str


class EditRequest(VersionedRequest):
    action: Action = Field(discriminator="type")


class StatusRequest(VersionedRequest):
    status: Literal["accepted", "excluded", ""]


class NoteRequest(CaseRequest):
    """A change to a note. It is refused unless `previous_note` is the stored note."""

    note: str = Field(max_length=MAX_NOTE_LENGTH)
    previous_note: str
