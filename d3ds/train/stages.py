"""What each stage trains on, given the stages before it."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial

import numpy as np

from d3ds.config.order import MixConfig
from d3ds.config.run import StageConfig
from d3ds.data.corpus import Corpus, Part
from d3ds.data.scores import read_per_sample, scores_for
from d3ds.data.tokenizer import Tokenizer
from d3ds.data.tokens.cache import Cache
from d3ds.errors import D3dsError
from d3ds.order import build
from d3ds.order.base import Order
from d3ds.order.mixture import Mixture
from d3ds.order.shuffle import Shuffle, UnmixedShuffle
from d3ds.plan.schedule import Schedule

OpenParts = Callable[[StageConfig, StageConfig], list[Part]]
"""The first stage's training sources, cut into samples as the second stage cuts its own."""


@dataclass(frozen=True)
class Stage:
    """One phase of a run, with its data opened and its order fixed."""

    config: StageConfig
    schedule: Schedule
    corpus: Corpus
    """The stage's own parts, then those that it replays."""
    drawing: build.Drawing
    """How samples are drawn from the parts."""
    steps: int
    order: Order
    """That, in the order that `order.method` asks for."""
    scores: Callable[[], np.ndarray] | None = None

    @property
    def name(self) -> str:
        return self.config.name

    def sizes(self) -> list[int]:
        """How many samples of each part may be drawn."""
        parts = self.drawing.components if isinstance(self.drawing, Mixture) else None
        return [each.size for each in parts] if parts else list(map(len, self.corpus.parts))

    def draws(self) -> list[float]:
        """How many samples the stage takes from each part; for a shuffle, on average."""
        if isinstance(self.drawing, Mixture):
            return [float(count) for count in self.drawing.counts(self.steps)]
        share = self.steps * self.drawing.batch_size / len(self.corpus)
        return [share * len(part) for part in self.corpus.parts]

    def allowed(self) -> np.ndarray:
        """The ids that `order.subset` leaves."""
        if isinstance(self.drawing, Mixture):
            return self.drawing.allowed()
        return np.arange(len(self.corpus))

    def is_left_out(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.corpus)), self.allowed())


def plan_stage(
    config: StageConfig, earlier: Sequence[Stage], open_parts: OpenParts, tokenizer: Tokenizer
) -> Stage:
    own, train, order = open_parts(config, config), config.train, config.order
    schedule = Schedule(
        config.schedule, f"stage '{config.name}': schedule." if config.name else "schedule."
    )
    per_step = train.batch_size * schedule.oversample
    is_plain = not config.name and own[0].weight is None and config.mix == MixConfig()
    drawing: build.Drawing
    if is_plain and order.subset is None:
        corpus, drawing, size = Corpus(own), _shuffle(config, own, per_step), sum(map(len, own))
    elif config.data.unmixed_batches:
        raise D3dsError("data.unmixed_batches: this does not go with weights, a subset or stages")
    else:
        corpus, drawing = _mix(config, earlier, open_parts, per_step)
        size = sum(each.size for each in drawing.components[: len(own)])
    if size < per_step:
        where = f"stage '{config.name}': " if config.name else ""
        raise D3dsError(
            f"{where}data.train has {size} samples of up to {config.data.seq_len} tokens, "
            f"too few for one batch of {per_step}"
        )
    wanted = math.ceil(Fraction(str(train.epochs or 0)) * size)
    steps = train.steps or -(-wanted // per_step)
    if isinstance(drawing, Mixture) and not train.steps:
        steps = bisect_left(range(2**48), wanted, key=drawing.own_samples)
    if not order.needs_scores:
        return Stage(config, schedule, corpus, drawing, steps, drawing)
    # Scores are read when the order is first needed, and so on rank 0 alone.
    scores = cache(partial(scores_for, corpus.parts, order, tokenizer, Cache(config.data.cache)))
    ordered = build.by_scores(drawing, scores, order, steps)
    return Stage(config, schedule, corpus, drawing, steps, ordered, scores)


def _shuffle(config: StageConfig, parts: list[Part], per_step: int) -> Shuffle | UnmixedShuffle:
    sizes = [len(part) for part in parts]
    if not config.data.unmixed_batches:
        return Shuffle(sum(sizes), per_step, config.train.seed)
    if min(sizes) < per_step:
        name = min(parts, key=len).name
        raise D3dsError(f"data.unmixed_batches: source '{name}' is too small for one batch")
    return UnmixedShuffle(sizes, per_step, config.train.seed)


def _mix(
    config: StageConfig, earlier: Sequence[Stage], open_parts: OpenParts, per_step: int
) -> tuple[Corpus, Mixture]:
    parts = _by_key(open_parts(config, config))
    own = list(parts.values())
    earlier_weights: Counter[str] = Counter()
    for stage in earlier if config.replay or config.blend_steps else ():
        try:
            replayed = _by_key(open_parts(stage.config, config))
        except D3dsError as error:
            raise D3dsError(
                f"stage '{config.name}' cannot replay '{stage.name}': {error}"
            ) from None
        # An earlier stage's parts are replayed in proportion to how much it trained on them.
        for (key, part), draws in zip(replayed.items(), stage.draws(), strict=False):
            parts.setdefault(key, part)
            earlier_weights[key] += int(draws)
    corpus, subset, drawn = Corpus(list(parts.values())), config.order.subset, _drawn_by(earlier)
    sources = [
        build.Source(
            part.name,
            key,
            len(part),
            part.weight,
            part not in own,
            earlier_weights[key],
            drawn[key],
        )
        for key, part in parts.items()
    ]
    kept = None if subset is None else read_per_sample(subset, "selection", corpus.parts)
    blend = (config.replay, config.blend_steps)
    return corpus, build.mixture(sources, config.mix, kept, per_step, config.train.seed, *blend)


def _by_key(parts: list[Part]) -> dict[str, Part]:
    return dict(zip(build.keys_of(part.fingerprint for part in parts), parts, strict=True))


def _drawn_by(stages: Sequence[Stage]) -> Counter[str]:
    drawn: Counter[str] = Counter()
    for stage in stages:
        assert isinstance(stage.drawing, Mixture)
        for each, count in zip(stage.drawing.components, stage.draws(), strict=True):
            drawn[each.key] += int(count)
    return drawn
