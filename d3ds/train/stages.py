"""What each stage trains on, given the stages before it."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial

import numpy as np

from d3ds.config.order import MixConfig
from d3ds.config.run import StageConfig
from d3ds.data.cache import Cache
from d3ds.data.corpus import Corpus, Part
from d3ds.data.order import Mixture, Shuffle, Source, Stream, UnmixedShuffle
from d3ds.data.scored import Curriculum, StaticOrder
from d3ds.data.scores import read_per_sample, scores_for
from d3ds.data.tokenizer import Tokenizer
from d3ds.data.weights import weights_by_step
from d3ds.errors import D3dsError

OpenParts = Callable[[StageConfig, StageConfig], list[Part]]
"""The first stage's training sources, cut into samples as the second stage cuts its own."""


@dataclass(frozen=True)
class Stage:
    config: StageConfig
    corpus: Corpus
    """The stage's own parts, then those that it replays."""
    drawing: Shuffle | UnmixedShuffle | Mixture
    """How samples are drawn from the parts."""
    steps: int
    source: Source
    """That, in the order that `order.method` asks for."""
    scores: Callable[[], np.ndarray] | None = None

    @property
    def name(self) -> str:
        return self.config.name

    def sizes(self) -> list[int]:
        """How many samples of each part may be drawn."""
        parts = self.drawing.streams if isinstance(self.drawing, Mixture) else None
        return [stream.size for stream in parts] if parts else list(map(len, self.corpus.parts))

    def draws(self) -> list[float]:
        """How many samples the stage takes from each part; for a shuffle, on average."""
        if isinstance(self.drawing, Mixture):
            return [float(count) for count in self.drawing.counts(self.steps)]
        share = self.steps * self.drawing.batch_size / len(self.corpus)
        return [share * len(part) for part in self.corpus.parts]

    def allowed(self) -> np.ndarray:
        """The ids that `order.subset` leaves."""
        if not isinstance(self.drawing, Mixture):
            return np.arange(len(self.corpus))
        return np.concatenate([s.ids(np.arange(s.size)) for s in self.drawing.streams])

    def is_left_out(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.corpus)), self.allowed())


def plan_stage(
    config: StageConfig, earlier: Sequence[Stage], open_parts: OpenParts, tokenizer: Tokenizer
) -> Stage:
    own, train, order = open_parts(config, config), config.train, config.order
    per_step = train.batch_size * config.schedule.drawn_per_kept
    is_plain = not config.name and own[0].weight is None and config.mix == MixConfig()
    drawing: Shuffle | UnmixedShuffle | Mixture
    if is_plain and order.subset is None:
        corpus, drawing, size = Corpus(own), _shuffle(config, own, per_step), sum(map(len, own))
    elif config.data.unmixed_batches:
        raise D3dsError("data.unmixed_batches: this does not go with weights, a subset or stages")
    else:
        corpus, drawing = _mix(config, earlier, open_parts, per_step)
        size = sum(stream.size for stream in drawing.streams[: len(own)])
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
    stage = Stage(config, corpus, drawing, steps, drawing)
    return stage if order.method == "shuffle" else _by_scores(stage, tokenizer)


def _by_scores(stage: Stage, tokenizer: Tokenizer) -> Stage:
    """Scores are read when the order is first needed, and so on rank 0 alone."""
    config, order = stage.config, stage.config.order
    scores = cache(
        partial(scores_for, stage.corpus.parts, order, tokenizer, Cache(config.data.cache))
    )
    layout = (scores, order, stage.steps, stage.drawing.batch_size, config.train.seed)
    if config.data.unmixed_batches or (order.is_curriculum and stage.drawing.epoch is None):
        clash = "unmixed_batches" if config.data.unmixed_batches else "weights or replay"
        raise D3dsError(f"order.method: '{order.method}' does not go with {clash}")
    if order.is_curriculum:
        return replace(stage, source=Curriculum(stage.allowed, *layout), scores=scores)
    return replace(stage, source=StaticOrder(stage.drawing, *layout), scores=scores)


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
        for (key, part), drawn in zip(replayed.items(), stage.draws(), strict=False):
            parts.setdefault(key, part)
            earlier_weights[key] += int(drawn)
    corpus, subset = Corpus(list(parts.values())), config.order.subset
    kept: list[np.ndarray | None] = [None] * len(parts)
    if subset is not None:
        kept = [
            *map(np.flatnonzero, corpus.by_part(read_per_sample(subset, "selection", corpus.parts)))
        ]
    sizes = [
        len(part if places is None else places)
        for part, places in zip(corpus.parts, kept, strict=True)
    ]
    default = [
        size if part.weight is None else part.weight for part, size in zip(own, sizes, strict=False)
    ]
    blocks = [
        (
            step,
            [
                *(w * (size > 0) for w, size in zip(weights, sizes, strict=False)),
                *[0] * (len(parts) - len(own)),
            ],
        )
        for step, weights in weights_by_step(config.mix, [part.name for part in own], default)
    ]
    if not all(any(weights) for _, weights in blocks):
        raise D3dsError(f"order.subset: {subset} keeps no sample of the sources that have weight")
    before, first_ids = _drawn_by(earlier), np.cumsum([0, *map(len, corpus.parts)]).tolist()
    streams = [
        Stream(
            key,
            first_ids[n],
            sizes[n],
            blocks[0][1][n],
            earlier_weights[key] * (sizes[n] > 0),
            before[key],
            kept[n],
        )
        for n, key in enumerate(parts)
    ]
    return corpus, Mixture(
        streams, per_step, config.train.seed, config.replay, config.blend_steps, blocks[1:]
    )


def _by_key(parts: list[Part]) -> dict[str, Part]:
    """By content, so that a renamed file keeps its order, and stages share a source's cursor."""
    copies: Counter[str] = Counter()
    keyed = {}
    for part in parts:
        copies[part.fingerprint] += 1
        keyed[f"{part.fingerprint}/{copies[part.fingerprint]}"] = part
    return keyed


def _drawn_by(stages: Sequence[Stage]) -> Counter[str]:
    drawn: Counter[str] = Counter()
    for stage in stages:
        assert isinstance(stage.drawing, Mixture)
        for stream, count in zip(stage.drawing.streams, stage.draws(), strict=True):
            drawn[stream.key] += int(count)
    return drawn
