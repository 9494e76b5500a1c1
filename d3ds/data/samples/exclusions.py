"""`data.exclude`: from a list of documents to the tokens that they fill in each source."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.section import expand_home
from d3ds.config.urls import refuse_secrets, scheme_of
from d3ds.console import no_warnings
from d3ds.data.digest import digest_of
from d3ds.data.readers.json_files import read_json_values
from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import InputFiles, find_shards
from d3ds.data.readers.streams import naming_faults, open_text
from d3ds.data.remote.url import real_name
from d3ds.data.samples.origins import Origin, Origins
from d3ds.data.samples.parts import Extent, SourceDataset
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.documents import LOCATION
from d3ds.data.tokens.token_file import LOCATIONS, TokenFile
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.data.tokens.unique import input_digests
from d3ds.errors import D3dsError
from d3ds.files import reading


class Exclusions:
    """The documents that some JSONL files list, looked up in each source that it is shown.

    An entry also applies to each copy of its file: one with the same documents in the same order.
    """

    def __init__(
        self, files: Iterable[Path], tokenizer: Tokenizer, cache_folder: Path | None = None
    ) -> None:
        self._tokenizer, self._cache = tokenizer, Cache(cache_folder)
        self._where = {origin: where for file in files for origin, where in _entries(file)}
        self._by_file: dict[str, list[Origin]] = defaultdict(list)
        for origin in self._where:
            self._by_file[origin.file].append(origin)
        self._spans: dict[SourceDataset, set[tuple[int, int, int]]] = {}
        self._found: set[Origin] = set()
        self._found_in: dict[SourceDataset, set[Origin]] = defaultdict(set)
        self._read: set[str] = set()
        self._digests: dict[str, set[str]] = defaultdict(set)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for file in self._by_file:
            self._by_name[real_name(file)].append(file)
        self._copies = cache(self._open_all)
        self.blank_samples = cache(self._blank_samples)

    def spans(self, parts: Sequence[SourceDataset]) -> dict[str, list[tuple[int, int, int]]]:
        """Return the excluded tokens of these sources, as `Masks.excluded` holds them."""
        found: dict[str, set[tuple[int, int, int]]] = {}
        for part in parts if self._where else ():
            if part not in self._spans:
                self._spans[part] = set(self._look_up(part))
            found.setdefault(part.fingerprint, set()).update(self._spans[part])
        return {fingerprint: sorted(spans) for fingerprint, spans in found.items() if spans}

    def check(self, recorded: Callable[[], Set[str]] = frozenset) -> None:
        """Refuse an entry that names no document, once all sources have been shown.

        `recorded` gives the digests of the files that the run has had. Entries for one that an
        amendment has removed may stay in the list.
        """
        files = recorded() if self._where else frozenset()
        for origin, where in self._where.items():
            is_removed = origin.file not in self._read and self._digests[origin.file] & files
            if origin in self._found or is_removed:
                continue
            if origin.file in self._read:
                raise D3dsError(
                    f"{where}: no document that is trained on begins at line {origin.line} of "
                    f"{origin.file}. Lines count from 1; `d3ds show` prints those of a step."
                )
            if not scheme_of(origin.file) and not Path(origin.file).exists():
                raise D3dsError(f"{where}: there is no file {origin.file}; mend or drop the entry")
            raise D3dsError(
                f"{where}: data.train reads neither {origin.file} nor a copy of it, so this "
                "excludes nothing; mend or drop the entry"
            )

    def documents(self, part: SourceDataset) -> int:
        """Count the listed documents that the source holds."""
        return len(self._found_in.get(part, ()))

    def origins_in(self, part: SourceDataset) -> set[Origin]:
        """Return the listed documents that the source holds, by the source's own files."""
        self.spans([part])
        return self._found_in[part]

    def _blank_samples(self, part: SourceDataset) -> np.ndarray:
        """Return the samples of a source that have no token left to train on."""
        spans = np.array(self.spans([part]).get(part.fingerprint, []), np.int64).reshape(-1, 3)
        samples, rows = np.unique(spans[:, 0], return_inverse=True)
        # A sample's first token is no target.
        covered = np.bincount(rows, spans[:, 2] - np.maximum(spans[:, 1], 1))
        return samples[covered >= part.lengths(samples)[:, 0] - 1] if len(samples) else samples

    def _look_up(self, part: SourceDataset) -> Iterator[tuple[int, int, int]]:
        origins = Origins(part)
        same: list[tuple[Origin, Origin]] = []  # each listed document, and where the source has it
        for file in (file for name in origins.files for file in self._by_name.get(name, ())):
            same += [(origin, origin) for origin in self._by_file[file]]
            self._read.add(file)
        for extent in part.extents:
            copies = self._copies(extent.options)
            for number, key in enumerate(file_keys(extent.shard, extent.file)):
                for file, tokens in copies.get(key, ()):
                    if real_name(extent.shard.contents[number]) != real_name(file):
                        same += _in_copy(self._by_file[file], tokens, extent, number)
        for origin, there in same:
            self._read.add(origin.file)
            if (pieces := origins.of_document(there)) is not None:
                self._found_in[part].add(there)
                self._found.add(origin)
                yield from ((int(p.sample), int(p.start), int(p.stop)) for p in pieces)

    def _open_all(self, options: ReadOptions) -> dict[str, list[tuple[str, TokenFile]]]:
        """Return the listed files with their tokens, under the key that their copies share."""
        by_key = defaultdict(list)
        with no_warnings():
            opened = {file: self._open(file, options) for file in self._by_file}
        for file, (key, tokens) in opened.items():
            if tokens is not None:
                by_key[key].append((file, tokens))
                self._digests[file].update(domain.digest for domain in tokens.domains)
        return by_key

    def _open(self, file: str, options: ReadOptions) -> tuple[str, TokenFile | None]:
        """Return a file's key and tokens. If these options cannot read it, they read no copy."""
        with suppress(D3dsError):
            if (shard := find_shards(file)[0]).is_named:
                tokens = self._cache.tokens(shard, self._tokenizer, options)
                return file_keys(shard, tokens)[0], tokens
        return "", None


def file_keys(shard: InputFiles, tokens: TokenFile) -> list[str]:
    """Return a key for each file, which its copies share."""
    if shard.files:
        return input_digests(tokens)
    return [digest_of([domain.digest for domain in tokens.domains])]


def _in_copy(
    listed: list[Origin], own: TokenFile, copy: Extent, number: int
) -> Iterator[tuple[Origin, Origin]]:
    """Pair each origin with that of the same document in the copy's file of that number."""
    path = str(copy.shard.contents[number])
    if not copy.shard.files:
        yield from ((origin, origin._replace(file=path)) for origin in listed)
        return
    here, there = _places(own, 0), _places(copy.file, number)  # CSV has other lines than JSON
    for origin in listed:
        place = origin.line << 32 | origin.item
        at = bisect_left(here, place)
        if at < len(there) and here[at] == place:
            yield origin, Origin(path, *divmod(int(there[at]), 2**32))


def _places(tokens: TokenFile, number: int) -> np.ndarray:
    """Return the line and item of each document of that file as one number, in order."""
    places = np.fromfile(str(tokens.tokens.path.with_suffix(LOCATIONS)), LOCATION)
    own = places[places["file"] == number]
    return np.sort(own["line"] << 32 | own["item"])


def listed_samples(path: Path) -> list[tuple[str | None, int, str]]:
    """Read what `d3ds spikes` wrote of a user's loop: each entry's source, index and line."""
    samples = []
    for fields, where in _lines(path):
        index = _whole(fields.get("index"))
        if index is None:
            raise D3dsError(
                f'{where}: write one sample to a line, as {{"source": "web", "index": 7}}. '
                "Indices count from 0, and a single dataset needs no source."
            )
        source = fields.get("source")
        samples.append((None if source in (None, "") else str(source), index, where))
    return samples


def _lines(path: Path) -> list[tuple[dict[str, Any], str]]:
    with reading(path), path.open("rb") as raw, naming_faults(path), open_text(raw) as text:
        entries = list(read_json_values(text))
    return [(e if isinstance(e, dict) else {}, f"{path}, line {number}") for number, e in entries]


def _entries(path: Path) -> Iterator[tuple[Origin, str]]:
    for fields, where in _lines(path):
        file = fields.get("file")
        line, item = _whole(fields.get("line")), _whole(fields.get("item") or 1)
        if not (isinstance(file, str) and file and "\0" not in file and line and item):
            raise D3dsError(
                f'{where}: write one document to a line, as {{"file": "web.jsonl", "line": 7}}. '
                "Lines count from 1."
            )
        refuse_secrets(file, f"{where}: ")
        yield Origin(expand_home(file), line, item), where


def _whole(value: Any) -> int | None:
    """Read a whole number, also as a table's export writes it: `"7"` or `7.0`."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 19 else None
