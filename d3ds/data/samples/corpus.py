"""From the sources of a config to one map-style dataset of samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from d3ds.config.data import DataConfig, SourceConfig
from d3ds.console import log
from d3ds.data.chat.flags import if_flag
from d3ds.data.digest import digest_of
from d3ds.data.readers.records import EmptyShard, ReadOptions
from d3ds.data.readers.sources import find_shards
from d3ds.data.samples.conversations import ChatDataset
from d3ds.data.samples.copies import HeldOut, without_copies
from d3ds.data.samples.parts import (
    Concatenation,
    Extent,
    SourceDataset,
    Stats,
    TextDataset,
)
from d3ds.data.samples.prefixes import WIDTH
from d3ds.data.samples.sample import Sample, across
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.cache_workers import ShardRequest, open_shards
from d3ds.data.tokens.prepare import mixed_kinds
from d3ds.data.tokens.token_file import TokenFile, warn_of_notes
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.rows import samples_of

__all__ = ["Corpus", "SourceDataset", "Stats", "open_parts"]


class Corpus:
    """The samples of several parts, numbered one part after another. It reads any row's id."""

    def __init__(self, parts: Sequence[SourceDataset]) -> None:
        self.parts = list(parts)
        self.fingerprint = digest_of([part.fingerprint for part in parts])
        self._samples = Concatenation(map(len, parts))
        self.is_remote = any(part.is_remote for part in parts)
        self.has_branches = any(part.has_branches for part in parts)

    def __len__(self) -> int:
        return self._samples.total

    def __getitem__(self, index: int) -> Sample:
        part, place = self.locate(index)
        return part[place]

    def fetch_ahead(self, index: int) -> None:
        part, place = self.locate(index)
        part.fetch_ahead(place)

    @property
    def seq_len(self) -> int:
        """The length that its samples are cut at. Removed sources may have had another."""
        return next(part.seq_len for part in self.parts if part.extents)

    @property
    def sources(self) -> list[tuple[str, int]]:
        """Each source's name and number of samples."""
        return [(part.name, len(part)) for part in self.parts]

    def locate(self, index: int) -> tuple[SourceDataset, int]:
        """Return a row's source, and its index there, which keeps the row's codes."""
        which, place = self._samples.locate(samples_of(index))
        return self.parts[which], place + index - samples_of(index)

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return across([part.lengths for part in self.parts], self._samples.ends, ids)

    def row_counts(self, ids: np.ndarray) -> np.ndarray:
        return across([part.row_counts for part in self.parts], self._samples.ends, ids, 1)

    def signatures(self, ids: np.ndarray) -> np.ndarray:
        return across([part.signatures for part in self.parts], self._samples.ends, ids, WIDTH)

    def part_of(self, index: int) -> int:
        return self._samples.locate(samples_of(index))[0]

    def parts_of(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._samples.ends, samples_of(ids), side="right")

    def by_part(self, per_sample: np.ndarray) -> list[np.ndarray]:
        return np.split(per_sample, np.cumsum([len(part) for part in self.parts])[:-1])


def open_parts(
    sources: list[SourceConfig],
    settings: DataConfig,
    tokenizer: Tokenizer,
    *,
    vocab_size: int,
    held_out: Iterable[SourceDataset] = (),
) -> list[SourceDataset]:
    """Open one part for each name, in the order of first mention. `vocab_size` is the model's."""
    cache = Cache(settings.cache)
    held = [extent for part in held_out for extent in part.extents]
    entries = open_extents(sources, settings, tokenizer, held)
    by_name: dict[str, list[Extent]] = defaultdict(list)
    for name, extent in (item for entry in entries for item in entry):
        extent.file.check_ids(0, extent.domain.highest_id, vocab_size)
        by_name[name].append(extent)
    parts = {name: _part(name, by_name[name], settings, vocab_size, cache) for name in by_name}
    _share_weights(sources, entries, parts, by_name)
    return list(parts.values())


def open_extents(
    sources: list[SourceConfig],
    settings: DataConfig,
    tokenizer: Tokenizer,
    held_out: Iterable[Extent] = (),
) -> list[list[tuple[str, Extent]]]:
    """Open each entry's files, with their sources' names, and tokenise what is not cached yet.

    Copies, and the files of `held_out`, are left out. Any number of processes may call this at
    once, and share the work.
    """
    cache, held = Cache(settings.cache), HeldOut(held_out)
    scores = if_flag(settings.score_field)  # no other name changes the tokens
    requests = []
    for source in sources:  # all are found first, so that a typo fails before hours of work
        options = ReadOptions(source.text_field, source.domain_field, settings.skip_broken, scores)
        shards = find_shards(source, "train" if sources is settings.train else None)
        requests.append(held.removed_from([(shard, options) for shard in shards]))
    files: dict[ShardRequest, TokenFile | EmptyShard] = {}

    def open_new() -> None:
        """A folder of text that has lost a file is a new shard."""
        new = [request for own in requests for request in own if request not in files]
        files.update(open_shards(new, tokenizer, cache))

    open_new()
    requests = [held.removed_from(own, files) for own in requests]
    open_new()
    requests = without_copies(requests, files)
    open_new()
    for request, file in files.items():
        if isinstance(file, TokenFile) and (settings.separate_documents or file.mask is not None):
            files[request] = cache.with_index_on_disk(file)
    entries = [
        list(_named_extents(source, own, files))
        for source, own in zip(sources, requests, strict=True)
    ]
    for source, own, entry in zip(sources, requests, entries, strict=True):
        opened = [files[request] for request in own]
        warn_of_notes(source.path, (file for file in opened if isinstance(file, TokenFile)))
        for empty in (file for file in opened if isinstance(file, EmptyShard)):
            if not any(entries) or (source.weight is not None and not entry):
                raise empty
            log.warning("%s, and is left out", empty)
    return entries


def _named_extents(
    source: SourceConfig,
    requests: list[ShardRequest],
    files: dict[ShardRequest, TokenFile | EmptyShard],
) -> Iterator[tuple[str, Extent]]:
    for shard, options in requests:
        file = files[shard, options]
        if isinstance(file, EmptyShard):
            continue
        for domain in file.domains:
            if source.domain_field and domain.name is None:
                raise D3dsError(
                    f"{file.origin}: this token file has no domains for `domain_field` to pick. "
                    "Write it with `d3ds prepare --domain-field`"
                )
            name = source.name or domain.name or shard.name
            if source.name and source.domain_field:
                name = f"{source.name}/{domain.name}"
            yield name, Extent(file, domain, shard, options)


def _part(
    name: str, extents: list[Extent], settings: DataConfig, vocab_size: int, cache: Cache
) -> SourceDataset:
    origins = {extent.file.mask is not None: extent.file.origin for extent in extents}
    if len(origins) > 1:
        raise mixed_kinds(text=origins[False], conversations=origins[True])
    part: SourceDataset
    if True in origins:
        part = ChatDataset(name, extents, settings.seq_len, settings.packing, cache)
        problem = f"none of its {part.stats.dropped:,} conversations has an answer within"
    else:
        part = TextDataset(name, extents, settings.seq_len, vocab_size, settings.separate_documents)
        problem = f"its {part.stats.tokens:,} tokens are too few for one sample of"
    if len(part) == 0:
        raise D3dsError(
            f"{extents[0].file.origin} (source '{name}'): {problem} "
            f"data.seq_len = {settings.seq_len} tokens"
        )
    return part


def _share_weights(
    sources: list[SourceConfig],
    entries: list[list[tuple[str, Extent]]],
    parts: dict[str, SourceDataset],
    by_name: dict[str, list[Extent]],
) -> None:
    """Divide each entry's weight by samples. Where entries share a part, tokens apportion it."""
    samples_per_token = {
        name: len(part) / sum(extent.domain.tokens for extent in by_name[name])
        for name, part in parts.items()
    }
    for source, entry in zip(sources, entries, strict=True):
        if source.weight is None:
            continue
        samples = [(name, samples_per_token[name] * s.domain.tokens) for name, s in entry]
        total = sum(count for _, count in samples)
        for name, count in samples:
            parts[name].weight = (parts[name].weight or 0.0) + source.weight * (count / total)
