"""From the `mix:` and `order:` sections to an order. The trainer and `attach` both come here."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from d3ds.config.order import MixConfig, OrderConfig
from d3ds.errors import D3dsError
from d3ds.order.base import Order
from d3ds.order.mixture import Mixture, MixtureComponent
from d3ds.order.scored import Curriculum, StaticOrder
from d3ds.order.shuffle import Shuffle, UnmixedShuffle
from d3ds.order.steered import Steered
from d3ds.order.weights import weights_by_step

Drawing = Shuffle | UnmixedShuffle | Mixture


@dataclass(frozen=True)
class Source:
    """What mixing needs to know of a source."""

    name: str
    key: str
    size: int
    weight: float | None = None
    """Default: its size."""
    is_replayed: bool = False
    """Whether only earlier stages list it. Such sources come last."""
    earlier_weight: float = 0
    drawn: int = 0
    waiting: Sequence[int] = ()


def keys_of(fingerprints: Iterable[str]) -> list[str]:
    """By content, so that a renamed source keeps its order, and stages share its position."""
    copies: Counter[str] = Counter()
    keys = []
    for fingerprint in fingerprints:
        copies[fingerprint] += 1
        keys.append(f"{fingerprint}/{copies[fingerprint]}")
    return keys


def mixture(
    sources: Sequence[Source],
    mix: MixConfig,
    subset: np.ndarray | None,
    batch_size: int,
    seed: int,
    replay: float = 0,
    blend_steps: int = 0,
) -> Mixture:
    """`subset` says of each sample whether it may be drawn. The sources' ids follow one another."""
    first_ids = np.cumsum([0, *(source.size for source in sources)]).tolist()
    kept: list[np.ndarray | None] = [None] * len(sources)
    if subset is not None:
        kept = [np.flatnonzero(own) for own in np.split(subset, first_ids[1:-1])]
    sizes = [s.size if own is None else len(own) for s, own in zip(sources, kept, strict=True)]
    own = [source for source in sources if not source.is_replayed]
    default = [sizes[n] if source.weight is None else source.weight for n, source in enumerate(own)]
    blocks = []
    for step, given in weights_by_step(mix, [source.name for source in own], default):
        weights = [weight if size else 0 for weight, size in zip(given, sizes, strict=False)]
        if not any(weights):
            raise D3dsError("order.subset keeps no sample of the sources that have weight")
        blocks.append((step, weights + [0] * (len(sources) - len(own))))
    components = [
        MixtureComponent(
            source.key,
            first_id=first_ids[n],
            size=sizes[n],
            weight=blocks[0][1][n],
            earlier_weight=source.earlier_weight if sizes[n] else 0,
            drawn=source.drawn,
            kept=kept[n],
            waiting=[w for w in source.waiting if subset is None or subset[first_ids[n] + w]],
        )
        for n, source in enumerate(sources)
    ]
    return Mixture(components, batch_size, seed, replay, blend_steps, blocks[1:])


def by_scores(
    drawing: Drawing, scores: Callable[[], np.ndarray], settings: OrderConfig, steps: int
) -> Order:
    """A static order or a curriculum that spans `steps`. Scores are read when first needed."""
    if isinstance(drawing, UnmixedShuffle):
        raise D3dsError(f"order.method: '{settings.method}' does not go with unmixed_batches")
    layout = (scores, settings, steps, drawing.batch_size, drawing.seed, drawing.ramp)
    if not settings.is_curriculum:
        return StaticOrder(drawing, *layout)
    if drawing.epoch is None:
        raise D3dsError(f"order.method: '{settings.method}' does not go with weights or replay")
    return Curriculum(drawing.allowed, *layout)


def steered(
    drawing: Drawing,
    names: Sequence[str],
    mix: MixConfig,
    order: OrderConfig,
    steps: int,
    first_step: int = 0,
) -> Steered:
    assert isinstance(drawing, Mixture)
    if order.needs_scores:
        raise D3dsError(f"order.method: '{order.method}' does not go with mix.steer")
    return Steered(drawing, names, mix, steps, first_step)
