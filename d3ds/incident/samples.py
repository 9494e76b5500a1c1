"""A stage's samples, opened again from what its store records of them.

The record names the token files, and how to spell tokens. So reading a sample needs neither
transformers nor the user's files, which may have been cleaned since.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from d3ds import migrations
from d3ds.config.data import DataConfig
from d3ds.config.loading import load_config
from d3ds.config.urls import scheme_of
from d3ds.console import log, no_warnings
from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.url import located
from d3ds.data.samples.conversations import ChatDataset
from d3ds.data.samples.origins import DocumentSpan, Origin, Origins
from d3ds.data.samples.parts import Concatenation, Extent, SourceDataset, TextDataset
from d3ds.data.samples.sample import Sample
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.flat import FlatIndex
from d3ds.data.tokens.hashing import WHOLE
from d3ds.data.tokens.token_file import Domain, TokenFile, checksums_of
from d3ds.data.tokens.tokenizer import Tokenizer, decoder_of, load_tokenizer
from d3ds.errors import D3dsError
from d3ds.files import check_version, write_atomically, writing_to
from d3ds.incident.first_release import ANY_VOCABULARY, recognised_parts
from d3ds.rows import piece_of, samples_of, spans_of
from d3ds.store.arrays import read_json
from d3ds.store.reader import LOG, SOURCES, Store

FORMAT_VERSION = 2


def record_sources(
    root: Path, parts: Sequence[SourceDataset], data: DataConfig, tokenizer: Tokenizer
) -> None:
    """Record in a stage's store where its samples lie. `parts` are in the order of their ids."""
    check_unedited(root, parts)
    record = _describe(parts, data, tokenizer)
    for number, earlier in enumerate(_recorded_sources(root)):
        if number < len(parts) and not parts[number].extents:  # an amendment has removed it
            record["sources"][number] = earlier | {"is_removed": True}
    with writing_to(root):
        write_atomically(root / LOG / SOURCES, json.dumps(record))


def checksum_share(parts: Sequence[SourceDataset], rank: int, ranks: int) -> None:
    """Put this rank's share of the checksums that `record_sources` needs into the cache."""
    files = {own.file.origin: own.file for p in parts for own in p.extents if not own.shard.files}
    checksums_of(list(files.values())[rank::ranks])


def check_unedited(root: Path, parts: Sequence[SourceDataset]) -> None:
    """Refuse token files that have the digests which the store records, and yet have changed."""
    sealed = defaultdict(list)
    for own in (own for source in _recorded_sources(root) for own in source["segments"]):
        if "seal" in own:  # on disks it is a checksum, which holds wherever the file lies
            sealed[own["domain"]["digest"], scheme_of(own["origin"]) and own["origin"]].append(own)
    if sealed:
        checksum_share(parts, 0, 1)  # side by side
    for file, domain, shard, _ in (extent for part in parts for extent in part.extents):
        origin = str(shard.origin.absolute())
        recorded = [] if shard.files else sealed[domain.digest, scheme_of(origin) and origin]
        if recorded and not any(_has_seal(file, own) for own in recorded):
            raise D3dsError(
                f"{origin} has changed since this run began to read it; bring it back. If it was "
                f"only uploaded again, or the change is meant, delete {root / LOG / SOURCES}"
            )


def _has_seal(file: TokenFile, extent: dict[str, Any]) -> bool:
    return bool(file.checksum(extent.get("seal_blocks", WHOLE)) == extent["seal"])


def _read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    check_version(path, record, FORMAT_VERSION)
    return migrations.sources_record(record)


def _recorded_sources(root: Path) -> list[dict[str, Any]]:
    path = root / LOG / SOURCES
    return _read_record(path)["sources"] if path.exists() else []


def _describe(
    parts: Sequence[SourceDataset], data: DataConfig, tokenizer: Tokenizer
) -> dict[str, Any]:
    def extent(file: TokenFile, domain: Domain, shard: InputFiles, options: ReadOptions) -> Any:
        record: dict[str, Any] = {
            "tokens": str(file.tokens.path.with_suffix("")),
            "domain": domain.model_dump(),
            "origin": str(shard.origin.absolute()),
            "files": [str(path.absolute()) for path in shard.files],
            "options": asdict(options),
        }
        if isinstance(file.index, FlatIndex):
            record["flat"] = {"dtype": shard.dtype, "eos": file.index.eos}
        return record if shard.files else record | {"seal": file.checksum()}

    return {
        "format_version": FORMAT_VERSION,
        "cache": data.cache and str(data.cache.absolute()),
        "sources": [
            {
                "name": part.name,
                "samples": len(part),
                "seq_len": part.seq_len,
                "conversations": isinstance(part, ChatDataset),
                "packed": part.packed,
                "segments": [extent(*each) for each in part.extents],
            }
            for part in parts
        ],
        "tokenizer": tokenizer.name,
        "spelling": tokenizer.decoder_state(),
    }


def are_tokens_gone(store: Store) -> bool:
    """Whether reading the stage's samples would mean tokenising their files again."""
    sources = _recorded_sources(store.root)
    return not all(_has_tokens(own) for source in sources for own in source["segments"])


def _has_tokens(extent: dict[str, Any]) -> bool:
    if scheme_of(extent["tokens"]):  # reading it will tell
        return True
    return Path(extent["origin"] if "flat" in extent else extent["tokens"] + ".idx").exists()


class Samples:
    """The text and the documents of a stage's samples or pieces, by id. Files open when read."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._record = record
        self.longest = max(int(source["seq_len"]) for source in record["sources"])
        """The most tokens in a sample of any source."""
        self.spelling: dict[str, Any] | None = record["spelling"]
        """The tokenizer's `decoder_state`."""
        self._ids = Concatenation(source["samples"] for source in record["sources"])
        self.tokenizer = cache(partial(load_tokenizer, record["tokenizer"]))
        self._opened: dict[int, tuple[SourceDataset, Origins]] = {}
        self._lost: set[int] = set()

    @classmethod
    def of_stage(cls, run: Path, stage: str, store: Store) -> "Samples | None":
        """Return None for the store of a user's loop, whose dataset d3ds cannot open."""
        if (path := store.root / LOG / SOURCES).exists():
            return cls(_read_record(path))
        if (run / "run.json").is_file() and (run / "config.yaml").is_file():
            config = load_config(run / "config.yaml")
            tokenizer = load_tokenizer(config.tokenizer_name)
            parts = recognised_parts(run, config, stage, tokenizer)
            [data] = (phase.data for phase in config.phases if phase.name == stage)
            return cls(_describe(parts, data, tokenizer))
        return None

    def source(self, sample: int) -> str:
        return str(self._record["sources"][self._locate(sample)[0]]["name"])

    def seq_len(self, sample: int) -> int:
        whole = int(self._record["sources"][self._locate(sample)[0]]["seq_len"])
        return whole // piece_of(sample)[1]

    def is_lost(self, sample: int) -> bool:
        """Whether an amendment has removed its source, and that can no longer be read."""
        which = self._locate(sample)[0]
        if which not in self._lost and self._record["sources"][which].get("is_removed"):
            try:
                self.tokens(sample)
            except D3dsError as error:
                log.warning("the samples of a removed source go without their text: %s", error)
                self._lost.add(which)
        return which in self._lost

    def tokens(self, sample: int) -> np.ndarray:
        return self._read(sample).input_ids

    def positions(self, sample: int) -> np.ndarray:
        """Return each token's place in the row in which it was trained. A branch has its own."""
        if not self._open(self._locate(sample)[0])[0].has_branches:  # no need to fetch it
            return np.arange(self.seq_len(sample))
        return np.concatenate([np.arange(len(row.input_ids)) for row in self._read(sample).rows()])

    @cached_property
    def is_remote(self) -> bool:
        sources = self._record["sources"]
        return any(scheme_of(own["tokens"]) for source in sources for own in source["segments"])

    def fetch_ahead(self, sample: int) -> None:
        which, place = self._locate(sample)
        self._open(which)[0].fetch_ahead(place + sample - samples_of(sample))

    def pieces(
        self, sample: int, excluded_in: Callable[[int], list[slice]] = lambda _: []
    ) -> list[DocumentSpan]:
        """Return where each document lies in the tokens that `tokens` gives, less excluded ones."""
        which, place = self._locate(sample)
        (part, origins), first = self._open(which), 0
        found: list[DocumentSpan] = []
        length = part.seq_len
        if isinstance(part, ChatDataset):  # its branches may be longer in all
            length = sum(tokens for *_, tokens in part.conversations_in(place))
        for holder, held in spans_of(sample, place, len(part), length):
            excluded = excluded_in(samples_of(sample) - place + holder)
            for piece in origins.in_sample(holder):
                start, stop = max(piece.start, held.start), min(piece.stop, held.stop)
                if start >= stop or any(span.start <= start < span.stop for span in excluded):
                    continue
                start, stop = start + first - held.start, stop + first - held.start
                if found and (found[-1].origin, found[-1].stop) == (piece.origin, start):
                    start = found.pop().start  # it goes on from the sample before
                found.append(piece._replace(start=start, stop=stop))
            first += held.stop - held.start
        return found

    def holding(self, sample: int, origin: Origin) -> tuple[np.ndarray, np.ndarray]:
        """Return all samples that hold a document of `sample`, and its tokens in each."""
        which, place = self._locate(sample)
        pieces = self._open(which)[1].of_document(origin) or []
        ids = np.array([piece.sample for piece in pieces], np.int64) + samples_of(sample) - place
        return ids, np.array([piece.stop - piece.start for piece in pieces])

    def sources(self) -> Iterator[tuple[int, SourceDataset, Origins, bool]]:
        """Open all sources that are not lost, each with its first id and whether it is removed."""
        for which, source in enumerate(self._record["sources"]):
            if not self.is_lost(first := self._ids.ends[which] - source["samples"]):
                yield first, *self._open(which), bool(source.get("is_removed"))

    @cached_property
    def decode(self) -> Callable[[np.ndarray], str]:
        return decoder_of(self.spelling)

    def _locate(self, sample: int) -> tuple[int, int]:
        return self._ids.locate(samples_of(sample))

    def _read(self, sample: int) -> Sample:
        which, place = self._locate(sample)
        return self._open(which)[0][place + sample - samples_of(sample)]

    def _open(self, which: int) -> tuple[SourceDataset, Origins]:
        if which not in self._opened:
            source, folder = self._record["sources"][which], self._record["cache"]
            if not source["segments"]:
                raise D3dsError(
                    f"the source '{source['name']}' is gone or has changed since it was trained "
                    "on, or an earlier d3ds gave it other tokens. Its samples cannot be read"
                )
            cache = Cache(folder and Path(folder))
            extents = [_LazyFile(own, cache, self.tokenizer).extent for own in source["segments"]]
            part: SourceDataset
            if source["conversations"]:
                part = ChatDataset(
                    source["name"], extents, source["seq_len"], source["packed"], cache
                )
            else:
                part = TextDataset(source["name"], extents, source["seq_len"], ANY_VOCABULARY)
            if len(part) != source["samples"]:
                raise D3dsError(f"an earlier d3ds cut the source '{part.name}' into other samples")
            self._opened[which] = part, Origins(part)
        return self._opened[which]


class _LazyFile:
    """Stands for a `TokenFile` until it is read. A source may have thousands; a step needs few."""

    def __init__(
        self, recorded: dict[str, Any], cache: Cache, tokenizer: Callable[[], Tokenizer]
    ) -> None:
        self._prefix, self._cache, self._tokenizer = Path(recorded["tokens"]), cache, tokenizer
        flat, files = recorded.get("flat", {}), tuple(map(located, recorded["files"]))
        shard = InputFiles("", located(recorded["origin"]), files, bool(flat), flat.get("dtype"))
        self._eos, self._recorded = flat.get("eos", 0), recorded
        domain, options = Domain(**recorded["domain"]), ReadOptions(**recorded["options"])
        self.extent = Extent(cast(TokenFile, self), domain, shard, options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    @cached_property
    def _file(self) -> TokenFile:
        _, domain, shard, options = self.extent
        file: TokenFile | None
        if not shard.files:
            file = self._cache.with_index_on_disk(self._cache.in_place(shard, self._eos))
        else:
            file = self._cache.reopen(self._prefix)
        advice = "The run's samples cannot be read without it; bring it back"
        if file is None:
            if missing := [path for path in shard.files if not path.exists()]:
                raise D3dsError(f"{missing[0]} is gone, and so are its cached tokens. {advice}")
            with no_warnings():
                file = self._cache.tokens(shard, self._tokenizer(), options)
        if "seal" in self._recorded:
            is_same = _has_seal(file, self._recorded)
        else:
            is_same = _content_of(domain) in map(_content_of, file.domains)
        if not is_same:
            raise D3dsError(
                f"{shard.origin} has changed since the run trained on it, or an earlier d3ds gave "
                f"it other tokens, which the cache has lost. {advice}"
            )
        return replace(file, origin=str(shard.origin))


def _content_of(domain: Domain) -> tuple[str, int, int]:
    return domain.digest, domain.first_document, domain.first_token
