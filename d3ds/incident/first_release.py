"""The sources of a stage of the first release, which recorded only one digest of them all."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from d3ds import migrations
from d3ds.config.run import RunConfig, StageConfig
from d3ds.console import no_warnings
from d3ds.data.digest import digest_of, keys_of
from d3ds.data.samples.corpus import Corpus, open_parts
from d3ds.data.samples.parts import SourceDataset
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.run.settings import AbsentPart
from d3ds.run.timeline import read_timeline
from d3ds.store.reader import open_stages

ANY_VOCABULARY = 2**31  # training has checked the ids
UNKNOWN = "unknown-"
"""Begins the fingerprint of a source whose tokens are not known."""


def recognised_parts(
    run: Path,
    config: RunConfig,
    stage: str,
    tokenizer: Tokenizer,
    at_hand: Sequence[SourceDataset] = (),
) -> list[SourceDataset]:
    """Open a stage's sources in the order of their ids, by the run's `config` or `at_hand`.

    If the digest of all no longer holds, a source counts as unchanged where it has its name and
    size, and its tokens are token files or are vouched for: by that release's cache, or by another
    stage's digest. Any other source is absent.
    """
    stores, phases = open_stages(run), {phase.name: phase for phase in config.phases}
    begun = [phases[name] for name in stores if name in phases]
    opened = {phase.name: _open(begun[: n + 1], tokenizer) for n, phase in enumerate(begun)}

    def holds(name: str, parts: Sequence[SourceDataset]) -> bool:
        return bool(Corpus(parts).fingerprint == stores[name].identity["data"])

    for parts in (at_hand, opened[stage]):
        if holds(stage, parts):
            return list(parts)
    data = phases[stage].data
    known = migrations.first_token_digests(Cache(data.cache).root)
    for parts in (parts for name, parts in opened.items() if holds(name, parts)):
        known |= {own.domain.digest for part in parts for own in part.extents}
    unchanged = {
        (part.name, len(part)): part
        for part in [*at_hand, *opened[stage]]
        if all(not own.shard.files or own.domain.digest in known for own in part.extents)
    }
    listed = list(map(tuple, read_timeline(run).stages.get(stage, {}).get("sources", [])))
    if not listed:
        raise D3dsError(f"{run}: data.train has changed since it was trained on; bring it back")
    if unchanged.keys() >= set(listed):  # one of them has changed, and nothing tells which
        unchanged.clear()
    return [
        unchanged.get((name, size))
        or AbsentPart(name, UNKNOWN + digest_of(name, size, data.seq_len), size, data.seq_len)
        for name, size in listed
    ]


def _open(stages: list[StageConfig], tokenizer: Tokenizer) -> list[SourceDataset]:
    """Open the last stage's own sources and those that it replays, where their files still open."""
    *earlier, stage = stages
    cut, parts = stage.data.model_dump(include={"seq_len", "packing"}), dict[str, SourceDataset]()
    for owner in [stage, *earlier] if stage.replay or stage.blend_steps else [stage]:
        data = owner.data.model_copy(update=cut)
        with suppress(D3dsError), no_warnings():  # training has given them
            own = open_parts(data.train, data, tokenizer, vocab_size=ANY_VOCABULARY)
            for part in own:
                part.fingerprint = migrations.sampled_fingerprint(part)
            for key, part in zip(keys_of(part.fingerprint for part in own), own, strict=True):
                parts.setdefault(key, part)
    return list(parts.values())
