"""Tokenises shards into one token file.

One thread reads and writes while others wait on the tokenizer, which runs on all cores outside the
GIL. Only a few batches exist at a time, so memory does not grow with the input.
"""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from d3ds.data.documents import Document, DocumentReader
from d3ds.data.progress import showing_progress
from d3ds.data.records import ReadOptions
from d3ds.data.sources import Shard
from d3ds.data.token_file import TokenFile, open_token_file
from d3ds.data.token_writer import Encoded, writing_tokens
from d3ds.data.tokenizer import Tokenizer
from d3ds.errors import D3dsError

_BATCH_CHARS = 2**19
_BATCH_DOCUMENTS = 2**11


def prepare(shards: list[Shard], prefix: Path, tokenizer: Tokenizer, options: ReadOptions) -> None:
    """Write the shards' documents to `prefix`, in order within each domain."""
    size = sum(path.stat().st_size for shard in shards for path in shard.files)
    label = f"tokenising {shards[0].origin}" + (
        f" and {len(shards) - 1} more" if shards[1:] else ""
    )
    with writing_tokens(prefix, tokenizer) as writer, showing_progress(label, size) as advance:
        reader = DocumentReader(tokenizer, options, advance)
        origins: dict[bool, Path] = {}
        for shard in shards:
            batches = (
                _encoded(reader.read(shard), tokenizer)
                if shard.files
                else _copied(open_token_file(shard.origin), tokenizer)
            )
            for batch in batches:
                origins.setdefault(batch.masks is not None, shard.origin)
                if len(origins) > 1:
                    raise mixed_kinds(text=origins[False], conversations=origins[True])
                writer.add(batch)
        writer.finish(dropped=reader.dropped, skipped=reader.skipped)


def mixed_kinds(*, text: object, conversations: object) -> D3dsError:
    return D3dsError(
        f"{text} has plain text and {conversations} has conversations, which cannot be one "
        "source. Keep them apart, under different names"
    )


def usable_cores() -> int:
    """Under Slurm or in a container, fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _encoded(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Encoded]:
    threads = usable_cores()
    pending: deque[Future[Encoded]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in _batches(documents):
            pending.append(pool.submit(_encode, batch, tokenizer))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    size = 0
    for document in documents:
        is_full = size >= _BATCH_CHARS or len(batch) >= _BATCH_DOCUMENTS
        if batch and (is_full or (document.spans is None) != (batch[0].spans is None)):
            yield batch
            batch, size = [], 0
        batch.append(document)
        size += len(document.text)
    if batch:
        yield batch


def _encode(batch: list[Document], tokenizer: Tokenizer) -> Encoded:
    domains, texts = [d.domain for d in batch], [d.text for d in batch]
    if batch[0].spans is None:
        return Encoded(domains, tokenizer.encode(texts), None)
    return Encoded(domains, *tokenizer.encode_marked(texts, [d.spans or [] for d in batch]))


def _copied(file: TokenFile, tokenizer: Tokenizer) -> Iterator[Encoded]:
    """The documents of a token file. The sequences of each one are joined."""
    file.check_made_by(tokenizer)
    for domain in file.domains:
        end = domain.first_document + domain.documents
        for first in range(domain.first_document, end, _BATCH_DOCUMENTS):
            sequences = file.index.documents[first : min(first + _BATCH_DOCUMENTS, end) + 1]
            start, *cuts, stop = map(file.index.first_token, sequences.tolist())
            inner = np.array(cuts, np.int64) - start
            ids = file.tokens[start:stop]
            file.check_ids(ids.min(initial=0), ids.max(initial=0), tokenizer.vocab_size)
            masks = None if file.mask is None else np.split(file.mask[start:stop], inner)
            yield Encoded([domain.name] * (len(cuts) + 1), np.split(ids, inner), masks)
