"""What each stage trains on, given the stages before it."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from d3ds.config.run import StageConfig
from d3ds.data.corpus import Corpus, Part
from d3ds.data.order import Mixture, Shuffle, Stream, UnmixedShuffle
from d3ds.errors import D3dsError

OpenParts = Callable[[StageConfig, StageConfig], list[Part]]
"""The first stage's training sources, cut into samples as the second stage cuts its own."""


@dataclass(frozen=True)
class Stage:
    config: StageConfig
    corpus: Corpus
    """The stage's own parts, then those that it replays."""
    source: Shuffle | UnmixedShuffle | Mixture
    steps: int

    @property
    def name(self) -> str:
        return self.config.name

    def draws(self) -> list[float]:
        """How many samples the stage takes from each part; for a shuffle, on average."""
        if isinstance(self.source, Mixture):
            return [float(count) for count in self.source.counts(self.steps)]
        share = self.steps * self.source.batch_size / len(self.corpus)
        return [share * len(part) for part in self.corpus.parts]


def plan_stage(config: StageConfig, earlier: Sequence[Stage], open_parts: OpenParts) -> Stage:
    own, train = open_parts(config, config), config.train
    size = sum(map(len, own))
    if size < train.batch_size:
        where = f"stage '{config.name}': " if config.name else ""
        raise D3dsError(
            f"{where}data.train has {size} samples of up to {config.data.seq_len} tokens, "
            f"too few for one batch of {train.batch_size}"
        )
    wanted = math.ceil(Fraction(str(train.epochs or 0)) * size)
    if not config.name and own[0].weight is None:
        steps = train.steps or -(-wanted // train.batch_size)
        return Stage(config, Corpus(own), _shuffle(config, own), steps)
    if config.data.unmixed_batches:
        raise D3dsError("data.unmixed_batches: this does not go with weights or stages")
    corpus, mixture = _mix(config, earlier, open_parts)
    steps = train.steps or bisect_left(range(2**48), wanted, key=mixture.own_samples)
    return Stage(config, corpus, mixture, steps)


def _shuffle(config: StageConfig, parts: list[Part]) -> Shuffle | UnmixedShuffle:
    sizes, train = [len(part) for part in parts], config.train
    if not config.data.unmixed_batches:
        return Shuffle(sum(sizes), train.batch_size, train.seed)
    if min(sizes) < train.batch_size:
        name = min(parts, key=len).name
        raise D3dsError(f"data.unmixed_batches: source '{name}' is too small for one batch")
    return UnmixedShuffle(sizes, train.batch_size, train.seed)


def _mix(
    config: StageConfig, earlier: Sequence[Stage], open_parts: OpenParts
) -> tuple[Corpus, Mixture]:
    parts = _by_key(open_parts(config, config))
    weights = {key: _weight(part) for key, part in parts.items()}
    earlier_weights: dict[str, float] = {}
    for stage in earlier if config.replay or config.blend_steps else ():
        # An earlier stage is replayed in proportion to how much it trained.
        try:
            replayed = _by_key(open_parts(stage.config, config))
        except D3dsError as error:
            raise D3dsError(
                f"stage '{config.name}' cannot replay '{stage.name}': {error}"
            ) from None
        scale = stage.steps * stage.config.train.batch_size / sum(map(_weight, replayed.values()))
        for key, part in replayed.items():
            parts.setdefault(key, part)
            earlier_weights[key] = earlier_weights.get(key, 0) + scale * _weight(part)
    streams, first_id = [], 0
    drawn = _drawn_by(earlier)
    for key, part in parts.items():
        own_weight, earlier_weight = weights.get(key, 0), earlier_weights.get(key, 0)
        streams.append(Stream(key, first_id, len(part), own_weight, earlier_weight, drawn[key]))
        first_id += len(part)
    train = config.train
    mixture = Mixture(streams, train.batch_size, train.seed, config.replay, config.blend_steps)
    return Corpus(list(parts.values())), mixture


def _weight(part: Part) -> float:
    return len(part) if part.weight is None else part.weight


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
        assert isinstance(stage.source, Mixture)
        for stream, count in zip(stage.source.streams, stage.draws(), strict=True):
            drawn[stream.key] += int(count)
    return drawn
