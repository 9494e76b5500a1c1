"""Where a run stands in its sources. Checkpoints keep it, and each stage hands it to the next."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from d3ds.order.cursor import Cursor


@dataclass(frozen=True)
class JointEpoch:
    """An epoch that sources without weights go through together, as one shuffle of all."""

    epochs: dict[str, int]
    """By a source's key, its own number for this epoch. Default: its first with a due sample."""
    quotas: list[int] | None = None
    """The samples that each source had left when the shuffle began. None: count them again."""
    first_step: int = 0
    """The step in which the shuffle began."""
    drawn: int = 0
    """How many of the quotas' samples have been drawn."""


@dataclass(frozen=True)
class Tilts:
    """What `mix.steer` has learnt."""

    by_source: dict[str, float]
    """By a source's key, the log of the factor on its weight."""
    first_step: int
    """The step at which steering began."""
    last_move: int


@dataclass(frozen=True)
class OrderState:
    """All that decides the next draw, besides the settings."""

    cursors: dict[str, Cursor] = field(default_factory=dict)
    """By a source's key. A source that a stage does not draw from keeps its cursor."""
    joint: JointEpoch | None = None
    is_out_of_step: bool = False
    """Whether the stage's sources began at different points of their epochs, and so have none in
    common. Sources without weights are then weighted by their sizes."""
    phases: list[int] = field(default_factory=list)
    """The rounding errors of the weights; see `shares`."""
    tilts: Tilts | None = None
    unfinished: list[int] = field(default_factory=list)
    """The ids of the pieces that were left when an amendment ended a window. They come first."""

    def with_cursors(self, cursors: dict[str, Cursor]) -> Self:
        return replace(self, cursors=self.cursors | cursors)

    def with_rest_put_back(self) -> Self:
        """Forget that the rest of a window was drawn, so that its samples are drawn again."""
        cursors = {key: replace(cursor, scan=0) for key, cursor in self.cursors.items()}
        return replace(self, cursors=cursors, joint=self.joint and JointEpoch(self.joint.epochs))

    def without_epochs(self) -> Self:
        """Forget the joint epoch's progress, after samples that were not drawn from it."""
        return replace(self, joint=self.joint and JointEpoch({}))

    def for_another_run(self) -> "OrderState":
        """Keep what was trained, for a run that starts from this one's weights."""
        cursors = {key: replace(cursor, trained=0) for key, cursor in self.cursors.items()}
        return OrderState(cursors, self.joint)

    def to_json(self) -> dict[str, Any]:
        cursors = {key: cursor.to_json() for key, cursor in self.cursors.items()}
        return asdict(replace(self, cursors={})) | {"cursors": cursors}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {
            "cursors": {key: Cursor.from_json(each) for key, each in values["cursors"].items()},
            "joint": values["joint"] and JointEpoch(**values["joint"]),
            "tilts": values["tilts"] and Tilts(**values["tilts"]),
        }
        return cls(**values | parsed)
