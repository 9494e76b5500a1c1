"""The `order:` and `mix:` sections: which samples a step holds, before any policy sees them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from d3ds.config.section import NameOrPath, Section, expand_local

StaticMethod = Literal[
    "shuffle", "sort", "segment", "fold", "zigzag", "str", "saw", "str2_jit", "saw2_jit"
]
CurriculumMethod = Literal["easy_to_hard", "hard_to_easy"]
METHODS = (*get_args(StaticMethod), *get_args(CurriculumMethod))
OTHER_NAMES = {"sorting": "sort", "folding": "fold", "stair": "str"}
"""What microsoft/data-efficacy calls three of them."""
_WITH_TRANSITIONS = ("str", "saw", "str2_jit", "saw2_jit")
_FOLDING = ("fold", "zigzag", *_WITH_TRANSITIONS)
_CURRICULA = ("easy_to_hard", "hard_to_easy")
_SCORED = ("sort", "segment", *_FOLDING, *_CURRICULA)
_METHODS_THAT_READ = {
    "score": _SCORED,
    "score_field": _SCORED,
    "ascending": ("sort", *_FOLDING, *_CURRICULA),
    "layers": _FOLDING,
    "sections": _WITH_TRANSITIONS,
    "ratio": _WITH_TRANSITIONS,
    "jitter": ("sort", "segment", *_FOLDING),
    "gumbel": ("sort",),
    **dict.fromkeys(("front", "back", "front_is_high", "back_is_high"), ("segment",)),
    **dict.fromkeys(("pacing", "start_share", "pacing_share"), _CURRICULA),
}


class OrderConfig(Section):
    """The order of the samples by a score, and the subset of them to train on."""

    method: Literal[StaticMethod, CurriculumMethod] = "shuffle"
    """A static order of each epoch, or a curriculum. All but `shuffle` need a score."""
    score: NameOrPath | None = None
    """`length`, `compression`, a file of `d3ds score`, or a `.npy` of one number a sample."""
    score_field: str | None = None
    """Or the field of the records that holds their scores."""
    ascending: bool = True
    """Whether the sort that an order starts from has the lowest score first."""
    layers: PositiveInt | None = None
    """Folds or zigzags. Default: 5; 3 for `str`; 2 for `saw` and the two presets."""
    sections: PositiveInt | None = None
    """`str`, `saw`: the sorted stretches. Default: 2 and 3."""
    ratio: NonNegativeFloat | None = None
    """`str`, `saw`: the share folded on each side of a split. Default: 0.225 and 0.075."""
    jitter: NonNegativeInt | None = None
    """JIT: shuffle inside blocks of this many samples. Default: off; 1% of all for the presets."""
    gumbel: NonNegativeFloat = 0
    """`sort`: the scale, in places, of Gumbel noise on each sample's place."""
    front: float = Field(default=10, ge=0, le=100)
    """`segment`: the percentage that comes first."""
    back: float = Field(default=10, ge=0, le=100)
    """`segment`: the percentage that comes last."""
    front_is_high: bool = False
    """`segment`: whether the first part has the highest scores."""
    back_is_high: bool = True
    """`segment`: whether the last part has the highest scores."""
    pacing: Literal["linear", "root", "stepwise"] = "linear"
    """Curricula: how the share that may be drawn grows. `stepwise` grows in 4 steps."""
    start_share: float = Field(default=0.1, gt=0, le=1)
    """Curricula: that share at the first step."""
    pacing_share: float = Field(default=0.8, gt=0, le=1)
    """Curricula: the share of the steps after which all samples may be drawn."""
    subset: Path | None = None
    """A file of `d3ds select`: train on those samples only."""

    @model_validator(mode="before")
    @classmethod
    def _own_name(cls, values: Any) -> Any:
        method = values.get("method") if isinstance(values, Mapping) else None
        return (
            {**values, "method": OTHER_NAMES.get(method, method)}
            if isinstance(method, str)
            else values
        )

    @model_validator(mode="after")
    def _has_one_score(self) -> Self:
        if self.method != "shuffle" and (self.score is None) == (self.score_field is None):
            raise ValueError(f"the method '{self.method}' needs either score or score_field")
        if self.front + self.back > 100:
            raise ValueError("front and back add up to more than 100")
        return self

    def uses(self) -> Iterator[tuple[str, Any, str | None]]:
        """Each key that is no default, its value, and why it has no effect; None if it has one."""
        for key, methods in _METHODS_THAT_READ.items():
            if getattr(self, key) != OrderConfig.model_fields[key].default:
                reason = f"order.method is '{self.method}', and it is for {', '.join(methods)}"
                yield key, getattr(self, key), None if self.method in methods else reason

    @property
    def needs_scores(self) -> bool:
        return self.method != "shuffle"

    @property
    def is_curriculum(self) -> bool:
        return self.method in get_args(CurriculumMethod)


Weights = dict[str, NonNegativeFloat] | Path
Share = Annotated[float, Field(ge=0, le=1)]
STEERING_KEYS = ("steer_rate", "floor", "ceiling", "max_epochs")


class MixConfig(Section):
    """Each source's share of the samples, which may change over the steps."""

    weights: Weights | None = None
    """Each source's weight by its name, or a file of `d3ds mix`. Default: as in `data.train`."""
    temperature: PositiveFloat = 1
    """Raises all weights to the power 1 / temperature. A high one makes the sources equal."""
    at: dict[PositiveInt, Annotated[Weights, BeforeValidator(expand_local)]] = {}
    """Weights to reach at these steps. They change linearly in between, and then stay."""
    steer: bool = False
    """Move the weights, while training, toward the sources that help `data.target`."""
    steer_rate: PositiveFloat = 12
    """`steer`: how fast they move."""
    floor: Share | dict[str, Share] | None = None
    """`steer`: the least share, for all sources or by name. Default: 2% of the starting one."""
    ceiling: Share | dict[str, Share] | None = None
    """`steer`: the largest share, for all sources or by name. Default: 1."""
    max_epochs: PositiveFloat | dict[str, PositiveFloat] | None = None
    """`steer`: the most passes over a source. Default: 4, or what the starting weights take."""

    @model_validator(mode="after")
    def _steers_or_not(self) -> Self:
        for key in () if self.steer else STEERING_KEYS:
            if getattr(self, key) != MixConfig.model_fields[key].default:
                raise ValueError(f"{key} is for steering; set steer: true, or leave it out")
        return self
