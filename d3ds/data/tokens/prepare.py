"""Tokenises shards into one token file.

One thread reads and writes while others wait on the tokenizer, which runs on all cores outside the
GIL. Only a few batches exist at a time, so memory does not grow with the input.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from d3ds.console import log
from d3ds.data.lookahead import lookahead
from d3ds.data.readers.ignored_files import some_of
from d3ds.data.readers.records import EmptyShard, ReadOptions
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.url import DataPath
from d3ds.data.tokens.documents import Document, DocumentReader
from d3ds.data.tokens.flat import LONGEST_DOCUMENT, FlatIndex, open_flat
from d3ds.data.tokens.forks import folded, forks_by_document
from d3ds.data.tokens.progress import showing_progress
from d3ds.data.tokens.token_file import TokenFile, open_token_file
from d3ds.data.tokens.token_writer import Encoded, writing_tokens
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.data.tokens.unique import UniqueReader
from d3ds.devices import usable_cores
from d3ds.errors import D3dsError

ORIGIN = "<input>"
"""This replaces the first shard's path in the warnings that a token file stores."""

_MOST_THREADS = 8
_BATCH_CHARS = 2**19
_BATCH_DOCUMENTS = 2**11


def prepare(
    shards: list[InputFiles],
    prefix: Path,
    tokenizer: Tokenizer,
    options: ReadOptions,
    *,
    locations: bool = False,
) -> None:
    """Write the shards' documents to `prefix`, in order within each domain, and without copies.

    `locations` also stores where each document was read, and needs a single shard of files.
    """
    more = f" and {len(shards) - 1} more" if shards[1:] else ""
    label = f"tokenising {shards[0].origin}{more}"
    with (
        writing_tokens(prefix, tokenizer) as writer,
        showing_progress(label, sum(shard.size() for shard in shards)) as advance,
    ):
        reader = UniqueReader(tokenizer, options, advance)
        origins: dict[bool, DataPath] = {}
        empty: list[EmptyShard] = []
        for shard in shards:
            try:
                for batch in _batches_of(shard, reader, tokenizer):
                    origins.setdefault(batch.masks is not None, shard.origin)
                    if len(origins) > 1:
                        raise mixed_kinds(text=origins[False], conversations=origins[True])
                    writer.add(batch if locations else replace(batch, locations=None))
            except EmptyShard as error:
                empty.append(error)
        if not origins:
            raise empty[0]
        for problem in empty:
            log.warning("%s, and is left out", problem)
        if reader.copies:
            log.info("leaving out copies of files that are read: %s", some_of(reader.copies))
        portable = [_without_origin(warning, shards[0]) for warning in reader.warnings]
        writer.finish(
            dropped=reader.dropped,
            skipped=reader.skipped,
            warnings=portable,
            notes=reader.notes,
            inputs=reader.digests,
        )


def _batches_of(shard: InputFiles, reader: UniqueReader, tokenizer: Tokenizer) -> Iterable[Encoded]:
    if shard.files:
        return _encoded(reader, shard, tokenizer)
    if shard.is_flat:
        file = open_flat(shard.origin, shard.dtype, tokenizer.eos_id)
    else:
        file = open_token_file(shard.origin)
    if not reader.admits(shard.origin, file):
        return ()
    return (_cut_into_documents if shard.is_flat else _copied)(file, tokenizer)


def _without_origin(warning: str, shard: InputFiles) -> str:
    """Take the path out of a warning, since other paths with that content share the entry."""
    text = warning.replace(str(shard.origin), ORIGIN) if shard.origin.name else warning
    return text.encode(errors="backslashreplace").decode()


def mixed_kinds(*, text: object, conversations: object) -> D3dsError:
    return D3dsError(
        f"{text} has plain text and {conversations} has conversations, which cannot be one "
        "source. Keep them apart, under different names"
    )


def _encoded(reader: DocumentReader, shard: InputFiles, tokenizer: Tokenizer) -> Iterator[Encoded]:
    threads = min(usable_cores(), _MOST_THREADS)  # the tokenizer spreads each batch over all cores
    with ThreadPoolExecutor(threads) as pool:
        jobs = (pool.submit(_encode, batch, tokenizer) for batch in _batches(reader.read(shard)))
        yield from (job.result() for job in lookahead(jobs, threads))


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    size = 0
    for document in documents:
        is_full = size >= _BATCH_CHARS or len(batch) >= _BATCH_DOCUMENTS
        if batch and (is_full or (document.spans is None) != (batch[0].spans is None)):
            yield batch
            batch, size = [], 0
        batch.append(document)
        size += len(document.text) + sum(len(branch.text) for branch in document.earlier)
    if batch:
        yield batch


def _encode(batch: list[Document], tokenizer: Tokenizer) -> Encoded:
    domains, texts, spans, locations, _, earlier = map(list, zip(*batch, strict=True))
    if spans[0] is None:
        return Encoded(domains, tokenizer.encode(texts), None, locations)
    (ids, masks), forks = tokenizer.encode_marked(texts, spans), {}
    if branches := [branch for own in earlier for branch in own]:
        encoded = zip(
            *tokenizer.encode_marked(*map(list, zip(*branches, strict=True))), strict=True
        )
        for row, own in enumerate(earlier):
            if own:
                whole = [*islice(encoded, len(own)), (ids[row], masks[row])]
                ids[row], masks[row], forks[row] = folded(whole)
    return Encoded(domains, ids, masks, locations, forks)


def _copied(file: TokenFile, tokenizer: Tokenizer) -> Iterator[Encoded]:
    """Yield the documents of an indexed token file, each with its sequences joined."""
    file.check_made_by(tokenizer)
    file.check_masks(tokenizer.eos_id)
    for domain in file.domains:
        end = domain.first_document + domain.documents
        for first in range(domain.first_document, end, _BATCH_DOCUMENTS):
            sequences = file.index.documents[first : min(first + _BATCH_DOCUMENTS, end) + 1]
            start, *cuts, stop = map(file.index.first_token, sequences.tolist())
            inner = np.array(cuts, np.int64) - start
            ids = file.tokens[start:stop]
            file.check_ids(ids.min(initial=0), ids.max(initial=0), tokenizer.vocab_size)
            masks = None if file.mask is None else np.split(file.mask[start:stop], inner)
            names = [domain.name] * (len(cuts) + 1)
            forks = forks_by_document(file.index, first, len(names))
            yield Encoded(names, np.split(ids, inner), masks, forks=forks)


def _cut_into_documents(file: TokenFile, tokenizer: Tokenizer) -> Iterator[Encoded]:
    """Yield the documents of a flat token file."""
    assert isinstance(file.index, FlatIndex)
    for start in range(0, len(file.tokens), LONGEST_DOCUMENT):
        ids = file.tokens[start : start + LONGEST_DOCUMENT]
        file.check_ids(ids.min(), ids.max(), tokenizer.vocab_size)
        documents = np.split(ids, 1 + np.flatnonzero(ids[:-1] == file.index.eos))
        yield Encoded([None] * len(documents), documents, None)
