"""What each stage trains on, given the stages before it."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np
from msgspec import structs

from d3ds.config.data import DataConfig
from d3ds.config.order import MixConfig
from d3ds.config.run import StageConfig
from d3ds.data.samples.corpus import Corpus, Part
from d3ds.data.samples.exclusions import Exclusions
from d3ds.data.samples.masking import Masks, masked
from d3ds.data.samples.parts import TextPart
from d3ds.data.samples.scores import read_per_sample, scores_for
from d3ds.data.tokens.cache import VERSION as TOKENS_VERSION
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.job.ramp import ramp_of
from d3ds.order import build
from d3ds.order.base import Order
from d3ds.order.continued import Continued, continued
from d3ds.order.mixture import Mixture
from d3ds.order.ramp import Ramp
from d3ds.order.shuffle import Shuffle, UnmixedShuffle
from d3ds.plan.schedule import Schedule
from d3ds.run.terms import Place, Terms, open_sources

OpenTrain = Callable[[DataConfig], list[Part]]
"""The training sources of a `data:` section."""


@dataclass(frozen=True)
class Stage:
    """One phase of a run, with its data opened and its order fixed."""

    config: StageConfig
    schedule: Schedule
    corpus: Corpus
    """The stage's own parts, then those that it replays, then those that amendments added."""
    drawing: build.Drawing
    """How samples are drawn from the parts."""
    steps: int
    order: Order
    """That, in the order that `order.method` asks for."""
    history: list[Terms]
    """Its first terms, and those of each amendment. The other fields follow the last."""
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
            counts = zip(self.history[-1].sources, self.counts(), strict=False)
            return [float(source.used + count) for source, count in counts]
        share = self.drawing.sizes.drawn_before(self.steps) / len(self.corpus)
        return [share * len(part) for part in self.corpus.parts]

    def tokens(self) -> int:
        """In the samples that it trains on."""
        steps = max(self.steps, self.history[-1].drawn_from)
        return round(
            _tokens_drawn(self.drawing, self.history[-1], steps) / self.schedule.oversample
        )

    def counts(self) -> list[int]:
        """Of a mixture: its draws from each component, since any amendment changed them."""
        assert isinstance(self.drawing, Mixture)
        return self.drawing.counts(max(self.steps, self.history[-1].drawn_from))

    def allowed(self) -> np.ndarray:
        """The ids that `order.subset` leaves."""
        if isinstance(self.drawing, Mixture):
            return self.drawing.allowed()
        return np.arange(len(self.corpus))

    def is_left_out(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.corpus)), self.allowed())


def plan_stage(
    config: StageConfig,
    earlier: Sequence[Stage],
    open_train: OpenTrain,
    tokenizer: Tokenizer,
    exclusions: Exclusions,
    recorded: Sequence[Terms] = (),
) -> Stage:
    """`recorded` are the terms of a stage that has been amended. `config` must be the last's."""
    own, train, order = open_train(config.data), config.train, config.order
    schedule = Schedule(
        config.schedule, f"stage '{config.name}': schedule." if config.name else "schedule."
    )
    per_step = train.batch_size * schedule.oversample
    ramp = ramp_of(train, Fraction(sum(map(_tokens_in, own)), sum(map(len, own)) or 1))
    drawn_ramp = [(end, size * schedule.oversample) for end, size in ramp]
    is_plain = not config.name and own[0].weight is None and config.mix == MixConfig()
    is_redrawn = bool(recorded and recorded[-1].drawn_from)
    drawing: build.Drawing
    if is_plain and order.subset is None and not is_redrawn:
        parts, drawing, size = own, _shuffle(config, own, per_step, drawn_ramp), sum(map(len, own))
    elif config.data.unmixed_batches:
        raise D3dsError("data.unmixed_batches: this does not go with weights, a subset or stages")
    else:
        parts, drawing = _mix(config, earlier, open_train, per_step)
        drawing = replace(drawing, ramp=drawn_ramp)
        size = sum(each.size for each in drawing.components[: len(own)])
    if size < per_step:
        where = f"stage '{config.name}': " if config.name else ""
        raise D3dsError(
            f"{where}data.train has {size} samples of up to {config.data.seq_len} tokens, "
            f"too few for one batch of {per_step}"
        )
    masks = Masks(exclusions.spans(parts), config.data.mask_repeats)
    terms = _first_terms(config, earlier, parts, len(own), drawing, masks)
    terms = structs.replace(terms, ramp=ramp)
    if recorded:
        terms = _renamed(recorded[-1], terms)
    if is_redrawn:
        assert isinstance(drawing, Mixture)
        parts = open_sources([terms], None, parts)
        drawing = continued(drawing, terms, _places_after(earlier))
    if train.tokens:
        steps = _steps_for_tokens(train.tokens * schedule.oversample, drawing, terms)
    elif train.epochs:
        steps = _steps_for(math.ceil(Fraction(str(train.epochs)) * size), drawing, terms)
    else:
        steps = train.steps or 0
    corpus = masked(parts, masks, tokenizer.eos_id)
    history = [*recorded[:-1], structs.replace(terms, steps=steps)]
    stage = Stage(config, schedule, corpus, drawing, steps, drawing, history)
    if config.mix.steer:
        if _replayed(config, earlier):
            raise D3dsError(f"stage '{config.name}': mix.steer does not go with replay or blending")
        names = [part.name for part in parts]
        steered = build.steered(drawing, names, config.mix, order, steps, terms.drawn_from)
        return replace(stage, order=steered)
    if not order.needs_scores:
        return stage
    # Scores are read when the order is first needed, and so on rank 0 alone.
    scores = cache(partial(scores_for, corpus.parts, order, tokenizer, Cache(config.data.cache)))
    return replace(stage, order=build.by_scores(drawing, scores, order, steps), scores=scores)


def _steps_for(samples: int, drawing: build.Drawing, terms: Terms) -> int:
    """How many steps draw this many of the stage's own samples."""
    if not isinstance(drawing, Mixture):
        return drawing.sizes.step_of(samples - 1) + 1
    if terms.is_closed:
        return terms.drawn_from
    rest = samples - terms.progress
    return bisect_left(range(2**48), rest, lo=terms.drawn_from, key=drawing.own_samples)


def _steps_for_tokens(tokens: int, drawing: build.Drawing, terms: Terms) -> int:
    """How many steps draw this many tokens, with those of replayed samples."""
    if terms.is_closed:
        return terms.drawn_from
    drawn = partial(_tokens_drawn, drawing, terms)
    return bisect_left(range(2**60), Fraction(tokens), lo=terms.drawn_from, key=drawn)


def _tokens_drawn(drawing: build.Drawing, terms: Terms, steps: int) -> Fraction:
    """By the first `steps` steps. A conversation counts as the mean length of its source's."""
    sources = terms.sources
    if not isinstance(drawing, Mixture):
        mean = Fraction(sum(s.tokens for s in sources), sum(s.samples for s in sources))
        return drawing.sizes.drawn_before(steps) * mean
    counts = zip(sources, drawing.counts(steps), strict=True)
    return sum(
        (Fraction((s.used + count) * s.tokens, s.samples or 1) for s, count in counts), Fraction(0)
    )


def _tokens_in(part: Part) -> int:
    """Text has a rest that fills no sample."""
    return len(part) * part.seq_len if isinstance(part, TextPart) else part.stats.tokens


def _first_terms(
    config: StageConfig,
    earlier: Sequence[Stage],
    parts: list[Part],
    own: int,
    drawing: build.Drawing,
    masks: Masks,
) -> Terms:
    """Those that a new run would have. The first `own` of `parts` are the stage's own."""
    sources = []
    for number, (key, part) in enumerate(by_key(parts).items()):
        size, waiting = len(part), list[int]()
        if isinstance(drawing, Mixture):
            component = drawing.components[number]
            size, waiting = component.size, list(component.waiting)
        sources.append(structs.replace(place_of(key, part, size, number < own), waiting=waiting))
    sections = [config.data, *(_cut_as(s.config, config) for s in _replayed(config, earlier))]
    return Terms(
        first_step=0,
        steps=0,
        batch_size=config.train.batch_size,
        sources=sources,
        data=list(map(data_section, sections)),
        masks=masks,
        skip_steps=config.train.skip_steps,
        by_size=drawing.epoch is not None and not config.mix.steer,
        is_shuffle=isinstance(drawing, Shuffle),
        tokens_version=TOKENS_VERSION,
    )


def place_of(key: str, part: Part, drawable: int, is_own: bool) -> Place:
    """Of a source that has not been read yet."""
    files = [segment.domain.digest for segment in part.segments]
    place = Place(part.name, key, len(part), files, drawable, is_own)
    return structs.replace(place, left=drawable, tokens=_tokens_in(part))


def data_section(data: DataConfig) -> dict[str, Any]:
    """What it takes to open the training sources again."""
    unread = {"valid", "target", "exclude", "mask_repeats"}
    section = data.model_dump(mode="json", exclude=unread, exclude_defaults=True)
    return section | {"seq_len": data.seq_len}


def _renamed(recorded: Terms, listed: Terms) -> Terms:
    """With today's names and paths, which may change without an amendment."""
    names = {source.key: source.name for source in listed.sources}
    sources = [structs.replace(s, name=names.get(s.key, s.name)) for s in recorded.sources]
    return structs.replace(
        recorded, sources=sources, data=listed.data, tokens_version=TOKENS_VERSION
    )


def _shuffle(
    config: StageConfig, parts: list[Part], per_step: int, ramp: Ramp
) -> Shuffle | UnmixedShuffle:
    sizes = [len(part) for part in parts]
    if not config.data.unmixed_batches:
        return Shuffle(sum(sizes), per_step, config.train.seed, ramp)
    if ramp:
        raise D3dsError("data.unmixed_batches: this does not go with train.batch_ramp")
    if min(sizes) < per_step:
        name = min(parts, key=len).name
        raise D3dsError(f"data.unmixed_batches: source '{name}' is too small for one batch")
    return UnmixedShuffle(sizes, per_step, config.train.seed)


def _mix(
    config: StageConfig, earlier: Sequence[Stage], open_train: OpenTrain, per_step: int
) -> tuple[list[Part], Mixture]:
    parts = by_key(open_train(config.data))
    own = list(parts.values())
    earlier_weights: Counter[str] = Counter()
    for stage in _replayed(config, earlier):
        try:
            replayed = by_key(open_train(_cut_as(stage.config, config)))
        except D3dsError as error:
            raise D3dsError(
                f"stage '{config.name}' cannot replay '{stage.name}': {error}"
            ) from None
        # An earlier stage's parts are replayed in proportion to how much it trained on them.
        draws = Counter[str]()
        for source, drawn in zip(stage.history[-1].sources, stage.draws(), strict=False):
            draws[source.corrected_by or source.key] += int(drawn)
        assert isinstance(stage.drawing, Mixture)
        mixture = stage.drawing.listed if isinstance(stage.drawing, Continued) else stage.drawing
        for (key, part), component in zip(replayed.items(), mixture.components, strict=False):
            parts.setdefault(key, part)
            earlier_weights[key] += draws[component.key]
    for stage in (s for s in earlier if parts.keys() & by_key(s.corpus.parts).keys()):
        if max(stage.schedule.pool, Schedule(config.schedule).pool) > 1:
            raise D3dsError(
                f"stage '{config.name}' cannot draw from the sources of '{stage.name}' while "
                "either has a schedule.pool: samples would repeat. "
                "Give it other sources, and no replay"
            )
        if stage.config.mix.steer:
            raise D3dsError(
                f"stage '{config.name}' cannot draw from the sources of '{stage.name}', since "
                "mix.steer decides how far they are read. Give it other sources, and no replay"
            )
    places, subset, listed = _places_after(earlier), config.order.subset, list(parts.values())
    sources = [
        build.Source(
            part.name,
            key,
            len(part),
            part.weight,
            part not in own,
            earlier_weights[key],
            *places.get(key, (0, ())),
        )
        for key, part in parts.items()
    ]
    kept = None if subset is None else read_per_sample(subset, "selection", listed)
    blend = (config.replay, config.blend_steps)
    return listed, build.mixture(sources, config.mix, kept, per_step, config.train.seed, *blend)


def _replayed(config: StageConfig, earlier: Sequence[Stage]) -> Sequence[Stage]:
    return earlier if config.replay or config.blend_steps else ()


def _cut_as(owner: StageConfig, other: StageConfig) -> DataConfig:
    """The first stage's data, cut into samples as the second stage cuts its own."""
    return owner.data.model_copy(update=other.data.model_dump(include={"seq_len", "packing"}))


def by_key(parts: list[Part]) -> dict[str, Part]:
    return dict(zip(build.keys_of(part.fingerprint for part in parts), parts, strict=True))


def _places_after(stages: Sequence[Stage]) -> dict[str, tuple[int, Sequence[int]]]:
    """By a source's key: how far these stages have read it, and the samples that still wait."""
    places = {}
    for stage in stages:
        assert isinstance(stage.drawing, Mixture)
        for each, count in zip(stage.drawing.components, stage.counts(), strict=True):
            places[each.key] = (each.drawn + count, each.waiting[count:])
    return places
