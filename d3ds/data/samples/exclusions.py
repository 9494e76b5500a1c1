"""`data.exclude`: from a list of documents to the tokens that they fill in each source."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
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
from d3ds.data.samples.parts import Part, Segment
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.documents import PLACE
from d3ds.data.tokens.token_file import PLACES, TokenFile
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
        self._spans: dict[Part, set[tuple[int, int, int]]] = {}
        self._found: set[Origin] = set()
        self._read: set[str] = set()
        self._digests: dict[str, set[str]] = defaultdict(set)
        self._opened = cache(self._open)

    def spans(self, parts: Sequence[Part]) -> dict[str, list[tuple[int, int, int]]]:
        """As `Masks.excluded` holds them."""
        found: dict[str, set[tuple[int, int, int]]] = {}
        for part in parts if self._where else ():
            if part not in self._spans:
                self._spans[part] = set(self._look_up(part))
            found.setdefault(part.fingerprint, set()).update(self._spans[part])
        return {fingerprint: sorted(spans) for fingerprint, spans in found.items() if spans}

    def check(self, recorded: Set[str] = frozenset()) -> None:
        """Once all sources were shown: refuse an entry that names no document.

        `recorded` are the digests of the files that the run has had. Entries for one that an
        amendment has removed may stay in the list.
        """
        for origin, where in self._where.items():
            is_removed = origin.file not in self._read and self._digests[origin.file] & recorded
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

    def _look_up(self, part: Part) -> Iterator[tuple[int, int, int]]:
        origins, holders = Origins(part), defaultdict(list)
        for segment in part.segments:
            for number, key in enumerate(_keys(segment.shard, segment.file)):
                holders[key].append((segment, number))
        all_options = {segment.options for segment in part.segments}
        for file, listed in self._by_file.items():
            same = [(origin, origin) for origin in listed] if origins.reads(file) else []
            for options in all_options:
                key, own = self._opened(file, options)
                self._digests[file].update(domain.digest for domain in (own.domains if own else ()))
                for segment, number in holders.get(key, ()):
                    if own and real_name(segment.shard.contents[number]) != real_name(file):
                        same += _in_copy(listed, own, segment, number)
            if same:
                self._read.add(file)
            for origin, there in same:
                if (pieces := origins.of_document(there)) is not None:
                    self._found.add(origin)
                    yield from ((int(p.sample), int(p.start), int(p.stop)) for p in pieces)

    def _open(self, file: str, options: ReadOptions) -> tuple[str, TokenFile | None]:
        """The file's key and tokens. If these options cannot read it, they read no copy."""
        with suppress(D3dsError), no_warnings():
            if (shard := find_shards(file)[0]).is_named:
                tokens = self._cache.tokens(shard, self._tokenizer, options)
                return _keys(shard, tokens)[0], tokens
        return "", None


def _keys(shard: InputFiles, tokens: TokenFile) -> list[str]:
    """One for each file, which its copies share. A token file numbers its documents by domain."""
    if shard.files:
        return input_digests(tokens)
    return [digest_of([domain.digest for domain in tokens.domains])]


def _in_copy(
    listed: list[Origin], own: TokenFile, copy: Segment, number: int
) -> Iterator[tuple[Origin, Origin]]:
    """Each origin, and that of the same document in the segment's file of that number."""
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
    """Line and item, as one number, of each document of that file, in the file's order."""
    places = np.fromfile(str(tokens.tokens.path.with_suffix(PLACES)), PLACE)
    own = places[places["file"] == number]
    return np.sort(own["line"] << 32 | own["item"])


def _entries(path: Path) -> Iterator[tuple[Origin, str]]:
    with reading(path), path.open("rb") as raw, naming_faults(path), open_text(raw) as text:
        entries = list(read_json_values(text))
    for number, entry in entries:
        where, fields = f"{path}, line {number}", entry if isinstance(entry, dict) else {}
        file = fields.get("file")
        line, item = _from_1(fields.get("line")), _from_1(fields.get("item") or 1)
        if not (isinstance(file, str) and file and "\0" not in file and line and item):
            raise D3dsError(
                f'{where}: write one document to a line, as {{"file": "web.jsonl", "line": 7}}. '
                "Lines count from 1."
            )
        refuse_secrets(file, f"{where}: ")
        yield Origin(expand_home(file), line, item), where


def _from_1(value: Any) -> int | None:
    """A whole number, also as a table's export writes it: `"7"` or `7.0`."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 19 else None
