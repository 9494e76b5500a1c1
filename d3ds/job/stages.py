"""Planning a stage: its sources, its length and the settings of its order."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, partial

import numpy as np
from msgspec import structs

from d3ds.config.run import StageConfig
from d3ds.data.digest import keys_of
from d3ds.data.samples.conversations import ChatDataset
from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.masking import Masks, masked
from d3ds.data.samples.parts import Cut, SourceDataset, TextDataset
from d3ds.data.samples.scores import read_per_sample, scores_for
from d3ds.data.tokens.cache import VERSION as TOKENS_VERSION
from d3ds.data.tokens.cache import Cache
from d3ds.errors import D3dsError
from d3ds.job.opened import OpenedData
from d3ds.order.context import ramp_steps, ramped_pieces
from d3ds.order.mixture import Mixture
from d3ds.order.segments import ENDLESS, ByStep, ramped_sizes, replay_shares
from d3ds.order.source import Source
from d3ds.plan.schedule import Schedule
from d3ds.run.settings import SourceRecord, StageSettings, by_key, open_sources


@dataclass(frozen=True)
class Stage:
    """One phase of a run, with its data opened and its order set up."""

    config: StageConfig
    schedule: Schedule
    corpus: Corpus
    """The stage's own sources, then those that it replays, then those that amendments added."""
    order: Mixture
    history: list[StageSettings]
    """Its first settings, and those of each amendment. The other fields follow the last."""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def where(self) -> str:
        """What messages about the stage begin with."""
        return _where(self.config)

    @property
    def steps(self) -> int:
        return self.history[-1].steps

    def draws(self) -> np.ndarray:
        """Return how many samples the stage draws from each source: so far, and then on average."""
        settings = self.history[-1]
        later = self.order.expected_draws(settings.drawn_from, self.steps)
        return np.asarray([source.used for source in settings.sources] + later)

    def tokens(self) -> int:
        """Count the tokens of the samples that it trains on."""
        return round(
            _tokens_drawn(self.order, self.history[-1], self.steps) / self.order.oversample
        )


@dataclass
class EarlierStages:
    """What a stage needs to know of those before it. Sources go by their cursors' keys."""

    parts: dict[str, tuple[StageConfig, SourceDataset]] = field(default_factory=dict)
    """The sources that those stages list, each with the first stage that does."""
    draws: Counter[str] = field(default_factory=Counter)
    former_keys: dict[str, str] = field(default_factory=dict)

    def add(self, stage: Stage, data: OpenedData) -> None:
        for key, part in _by_content(data.train(stage.config.data)).items():
            self.parts.setdefault(key, (stage.config, part))
        records = stage.history[-1].sources
        cursor_keys = {record.key: record.cursor_key for record in records}
        for record, drawn in zip(records, stage.draws().tolist(), strict=True):
            self.draws[cursor_keys[record.corrected_by or record.key]] += drawn
        self.former_keys |= _former_keys(records)


def plan_stage(
    config: StageConfig,
    earlier: EarlierStages,
    data: OpenedData,
    recorded: Sequence[StageSettings] = (),
) -> Stage:
    """Plan a stage. If it was amended, `recorded` is its history, which `config` must end."""
    schedule = Schedule(config.schedule, f"{_where(config)}schedule.")
    parts, sources = _listed_sources(config, earlier, data, schedule.code() is not None)
    own = [part for part, source in zip(parts, sources, strict=True) if source.is_listed]
    _check_size(config, sources, config.train.batch_size * schedule.oversample)
    mean_tokens = Fraction(sum(part.sample_tokens for part in own), sum(map(len, own)))
    train = config.train
    sizes = ramped_sizes(train.batch_ramp, train.batch_size, mean_tokens, "train.batch_ramp")
    settings = _settings_of_new_run(config, earlier, parts, sources, data, sizes)
    if recorded:
        settings = _renamed(recorded[-1], settings)
        listed = dict(zip(by_key(parts), sources, strict=True))
        parts = open_sources([settings], None, parts)
        sources = in_recorded_order(settings.sources, listed)
    corpus = masked(parts, settings.masks, data.tokenizer.eos_id)
    # Scores are read when the order is first needed, and so on rank 0 alone.
    scores = cache(partial(_scores, config, corpus.parts, data))
    replay = replay_shares(config.replay, config.blend_steps)
    order = Mixture(
        sources=sources,
        batch_sizes=sizes,
        steps=1,
        seed=train.seed,
        oversample=schedule.oversample,
        mix=config.mix,
        order=config.order,
        scores=scores,
        replay=replay,
        unmixed=config.data.unmixed_batches,
    )
    steps = _length(config, order, settings)
    order = replace(order, steps=steps, pieces=_pieces(config, parts, sizes, steps))
    settings = structs.replace(settings, steps=steps, by_size=order.epoch is not None)
    return Stage(config, schedule, corpus, order, [*recorded[:-1], settings])


def with_later_cuts(stages: list[Stage]) -> list[Stage]:
    """Tell each stage's sources how many samples later stages will draw at coarser cuts.

    A source is not shifted before a stage that could not go on with a shifted epoch.
    """
    needs: dict[str, dict[Cut, tuple[int, int]]] = {}
    tied: set[str] = set()
    told = []
    for stage in reversed(stages):
        sources = []
        for source, drawn in zip(stage.order.sources, stage.draws().tolist(), strict=True):
            by_cut = needs.setdefault(source.key, {})
            later = {cut: need for cut, need in by_cut.items() if cut > source.cut}
            shifts = source.shifts and source.key not in tied and by_cut.keys() <= {source.cut}
            is_same = not later and shifts == source.shifts
            sources.append(source if is_same else replace(source, later_cuts=later, shifts=shifts))
            if source.is_drawn:
                _, needed = by_cut.get(source.cut, (0, 0))
                by_cut[source.cut] = source.size, needed + math.ceil(drawn - 1e-6)
                if source.is_tied_to_cut:
                    tied.add(source.key)
        is_same = sources == list(stage.order.sources)
        told.append(
            stage if is_same else replace(stage, order=replace(stage.order, sources=sources))
        )
    return told[::-1]


def with_ramp_length(stage: Stage) -> StageConfig:
    """Write out a context ramp's default length, so that it stays when the run is extended."""
    config, (steps, _) = stage.config, stage.order.segments.pieces[-1]
    ramp = config.train.context_ramp
    if ramp is None or ramp.steps or ramp.tokens or not steps:
        return config
    ramp = ramp.model_copy(update={"steps": steps, "start": ramp.shortest(config.data.seq_len)})
    return config.model_copy(
        update={"train": config.train.model_copy(update={"context_ramp": ramp})}
    )


def _where(config: StageConfig) -> str:
    return f"stage '{config.name}': " if config.name else ""


def _by_content(parts: list[SourceDataset]) -> dict[str, SourceDataset]:
    return dict(zip(keys_of(part.content for part in parts), parts, strict=True))


def _listed_sources(
    config: StageConfig, earlier: EarlierStages, data: OpenedData, has_own_policy: bool
) -> tuple[list[SourceDataset], list[Source]]:
    """List the stage's own sources and then those that it replays, with their datasets."""
    own = _by_content(data.train(config.data))
    parts, replays = own.copy(), bool(config.replay or config.blend_steps)
    for key, (owner, part) in earlier.parts.items() if replays else ():
        if key not in parts:
            parts[key] = data.recut(part, config.data)
            if not len(parts[key]):
                raise D3dsError(
                    f"stage '{config.name}' cannot replay '{owner.name}': its source '{part.name}' "
                    f"gives no sample of data.seq_len = {config.data.seq_len} tokens"
                )
    listed = list(parts.values())
    subsets: Sequence[np.ndarray | None] = [None] * len(listed)
    if config.order.subset is not None:
        subsets = Corpus(listed).by_part(read_per_sample(config.order.subset, "selection", listed))
    is_tied = config.order.needs_scores or config.order.subset is not None or has_own_policy
    return listed, [
        Source(
            name=part.name,
            key=key,
            size=len(part),
            weight=part.weight if key in own else None,
            is_listed=key in own,
            replay_weight=earlier.draws[key] if replays and key in earlier.parts else 0,
            drawn_before=earlier.draws[key],
            subset=subset,
            excluded=data.exclusions.blank_samples(part),
            cut=part.cut,
            shifts=config.data.shift_cuts and isinstance(part, TextDataset) and not is_tied,
            is_tied_to_cut=is_tied,
            overlaps=partial(_overlaps, part),
            former_key=earlier.former_keys.get(key, record_key),
        )
        for (key, part), record_key, subset in zip(
            parts.items(), by_key(listed), subsets, strict=True
        )
    ]


def _overlaps(
    part: SourceDataset, samples: np.ndarray, own: Cut, other: Cut
) -> tuple[np.ndarray, np.ndarray]:
    return (part if own == part.cut else part.recut(own)).overlaps(samples, other)


def in_recorded_order(records: list[SourceRecord], listed: dict[str, Source]) -> list[Source]:
    """Order the listed sources by their ids, with one that is never drawn for each removed one."""
    former_keys, sources = _former_keys(records), []
    for record in records:
        source = listed.get(record.key) or Source(
            record.name, record.key, record.samples, None, False
        )
        sources.append(replace(source, former_key=former_keys.get(source.key, source.former_key)))
    return sources


def _former_keys(records: list[SourceRecord]) -> dict[str, str]:
    """Map each corrected source to the equally large one whose cursor it takes over."""
    by_record = {record.key: record for record in records}
    pairs = ((old, by_record[old.corrected_by]) for old in records if old.corrected_by)
    return {new.cursor_key: old.cursor_key for old, new in pairs if old.samples == new.samples}


def _check_size(config: StageConfig, sources: list[Source], per_step: int) -> None:
    own = [source for source in sources if source.is_listed]
    if (size := sum(source.drawable for source in own)) < per_step:
        raise D3dsError(
            f"{_where(config)}data.train has {size} samples of up to {config.data.seq_len} "
            f"tokens, too few for one batch of {per_step}"
        )
    for source in own if config.data.unmixed_batches else ():
        if 0 < source.drawable < per_step:
            raise D3dsError(
                f"data.unmixed_batches: source '{source.name}' is too small for one batch"
            )


def _settings_of_new_run(
    config: StageConfig,
    earlier: EarlierStages,
    parts: list[SourceDataset],
    sources: list[Source],
    data: OpenedData,
    batch_sizes: list[tuple[int, int]],
) -> StageSettings:
    records = [
        SourceRecord.of(key, part, source.drawable, source.is_listed, source.key)
        for (key, part), source in zip(by_key(parts).items(), sources, strict=True)
    ]
    owners = (earlier.parts[source.key][0] for source in sources if not source.is_listed)
    cut = {"seq_len": config.data.seq_len, "packing": config.data.packing}
    replayed = [data.section(owner.data) | cut for owner in {o.name: o for o in owners}.values()]
    return StageSettings(
        first_step=0,
        steps=0,
        batch_sizes=batch_sizes,
        sources=records,
        data=[data.section(config.data), *replayed],
        masks=Masks(data.exclusions.spans(parts), config.data.mask_repeats),
        skip_steps=config.train.skip_steps,
        by_size=False,
        tokens_version=TOKENS_VERSION,
    )


def _renamed(recorded: StageSettings, listed: StageSettings) -> StageSettings:
    """Give recorded settings today's names and paths, which may change without an amendment."""
    now = {source.key: source for source in listed.sources}
    sources = [
        structs.replace(old, name=new.name, content=new.content)
        if (new := now.get(old.key))
        else old
        for old in recorded.sources
    ]
    return structs.replace(
        recorded, sources=sources, data=listed.data, tokens_version=TOKENS_VERSION
    )


def _scores(config: StageConfig, parts: list[SourceDataset], data: OpenedData) -> np.ndarray:
    """Read the score of each sample id. Those of a removed source are NaN."""
    listed = data.train(config.data)
    listed += [part for part in parts if part.extents and part not in listed]
    scores = scores_for(listed, config.order, data.tokenizer, Cache(config.data.cache))
    by_part = dict(zip(listed, Corpus(listed).by_part(scores), strict=True))
    return np.concatenate([by_part.get(part, np.full(len(part), np.nan)) for part in parts])


def _length(config: StageConfig, order: Mixture, settings: StageSettings) -> int:
    """Return the stage's steps, from whichever key gives its length."""
    train, start = config.train, settings.drawn_from
    if train.steps:
        return train.steps
    if settings.is_closed:
        return start
    if train.epochs:
        rest = math.ceil(Fraction(str(train.epochs)) * order.size) - settings.progress
        return order.segments.step_after(start, Fraction(rest, order.oversample), own_only=True)
    wanted = (train.tokens or 0) * order.oversample * (1 - 1e-14)  # less the sum's rounding
    return bisect_left(
        range(ENDLESS), wanted, lo=start, key=partial(_tokens_drawn, order, settings)
    )


def _pieces(
    config: StageConfig, parts: list[SourceDataset], batch_sizes: ByStep[int], steps: int
) -> ByStep[int]:
    """Return the pieces to a sample by step. A stage with conversations is never cut."""
    ramp, seq_len = config.train.context_ramp, config.data.seq_len
    if ramp is None or any(isinstance(part, ChatDataset) for part in parts):
        return [(0, 1)]
    return ramped_pieces(
        ramp.shortest(seq_len), seq_len, ramp_steps(ramp, batch_sizes, seq_len, steps)
    )


def _tokens_drawn(order: Mixture, settings: StageSettings, steps: int) -> float:
    """Count the tokens that the first `steps` draw. A conversation has its source's mean length."""
    used, mean = np.array([(s.used, s.tokens / (s.samples or 1)) for s in settings.sources]).T
    return float((used + order.expected_draws(settings.drawn_from, steps)) @ mean)
