"""The speed and the memory of `d3ds find`, on a corpus that repeats some text many times."""

import json
import sysconfig
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from d3ds.bench.figures import Figure, Options, figure, peak_bytes
from d3ds.config.data import DataConfig
from d3ds.config.loading import apply_override, read_values
from d3ds.data.prefix import member
from d3ds.data.samples.corpus import open_parts
from d3ds.data.samples.origins import Origins
from d3ds.data.samples.parts import SourceDataset
from d3ds.data.tokens.megatron import write_index
from d3ds.data.tokens.tokenizer import Tokenizer, load_tokenizer
from d3ds.find.benchmark import QueryText, Texts
from d3ds.find.duplicates import Duplicates
from d3ds.find.matches import find_matches
from d3ds.find.query import benchmark_query, passage_query
from d3ds.find.sources import Sources

_TOKENIZER = "openai-community/gpt2"
_MOST_TOKENS = 5 * 10**6  # of the user's data
_DOCUMENT_TOKENS, _SHORT_DOCUMENT_TOKENS = 1000, 8
_COPIED_RECORDS = 10


def run(options: Options) -> Iterator[Figure]:
    """The text is the start of the config's `data.train`, or Python's manual and library."""
    size, records, rounds = (10**5, 100, 1) if options.quick else (10**8, 10**4, 5)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch).absolute()
        tokenizer, tokens = _text(options, folder)
        small, large = (
            _corpus(folder / str(n), np.resize(tokens, n), _DOCUMENT_TOKENS, tokenizer)
            for n in (size // 4, size)
        )
        text = large.vocabulary.text(tokens)
        benchmark = _records(text.split(), records)
        started = time.process_time()
        query = benchmark_query(benchmark, large.vocabulary)
        yield figure(f"{records:,} records: seconds to prepare", time.process_time() - started)
        passage = passage_query(benchmark[0][0].text, large.vocabulary)
        searches: dict[str, Callable[[Sources], int]] = {
            f"{records:,} records": lambda corpus: _count(find_matches(corpus, query)),
            "a passage": lambda corpus: _count(find_matches(corpus, passage)),
            "duplicates": lambda corpus: _count(Duplicates(corpus).copies()),
        }
        for name, search in searches.items():
            search(small)  # which compiles
            yield from _speed(name, partial(search, large), size, rounds)
        yield from _against_decoding(partial(find_matches, large, query), size, tokenizer, tokens)
        for corpus, count in ((small, size // 4), (large, size)):
            peak = _allocated(partial(searches[f"{records:,} records"], corpus))
            yield figure(f"{records:,} records in {count:,} tokens: MB of memory", peak / 1e6)
        yield _memory_of_duplicates(folder, size // 25, tokenizer, searches["duplicates"])


def _text(options: Options, folder: Path) -> tuple[Tokenizer, np.ndarray]:
    values = read_values(Path(options.config), ()) if options.config else {}
    for override in options.overrides:
        apply_override(values, override)
    data = values.get("data", {})
    if "train" not in data:
        library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:30]
        texts = [*topics.values(), *(path.read_text("utf-8", "replace") for path in library)]
        lines = (
            json.dumps({"text": text}) + "\n" for text in texts[: 5 if options.quick else None]
        )
        (path := folder / "python.jsonl").write_text("".join(lines))
        data |= {"train": path, "cache": folder}
    name = data.get("tokenizer") or values.get("model", {}).get("name") or _TOKENIZER
    tokenizer = load_tokenizer(name)
    extents = [extent for part in _parts(data, tokenizer) for extent in part.extents]
    share = _MOST_TOKENS // len(extents)
    stretches = (
        file.tokens.read(own.first_token, own.first_token + min(own.tokens, share))
        for file, own, *_ in extents
    )
    return tokenizer, np.concatenate(list(stretches))


def _parts(data: dict[str, object], tokenizer: Tokenizer) -> list[SourceDataset]:
    settings = DataConfig.parse(data)
    return open_parts(settings.train, settings, tokenizer, vocab_size=tokenizer.vocab_size)


def _corpus(prefix: Path, tokens: np.ndarray, length: int, tokenizer: Tokenizer) -> Sources:
    """Write a Megatron pair with documents of that `length`, and open it."""
    dtype, count = (
        np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<i4"),
        len(tokens) // length,
    )
    tokens[: count * length].astype(dtype, copy=False).tofile(str(member(prefix, ".bin")))
    write_index(member(prefix, ".idx"), dtype, count, lambda: [np.full(count, length)])
    [part] = _parts({"train": prefix, "cache": prefix.parent}, tokenizer)
    sources = Sources.of(tokenizer)
    sources.add(part, Origins(part))
    return sources


def _records(words: list[str], count: int) -> list[Texts]:
    """Make questions of 5 to 60 of the text's words, and answers of 60. A few copy the text."""
    generator, records = np.random.default_rng(0), list[Texts]()
    for number, length in enumerate(generator.integers(5, 61, count).tolist()):
        places = generator.integers(len(words) - length - 60, size=length + 60)
        places = places[0] + np.arange(len(places)) if number < _COPIED_RECORDS else places
        own = [words[place] for place in places.tolist()]
        answer, question = " ".join(own[:60]), " ".join(own[60:])
        records.append((QueryText(answer, False), QueryText(question, True)))
    return records


def _count(found: Iterator[object]) -> int:
    return sum(1 for _ in found)


def _seconds(work: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds of all cores together, and those on the clock."""
    busy, started = time.process_time(), time.perf_counter()
    work()
    return time.process_time() - busy, time.perf_counter() - started


def _speed(name: str, work: Callable[[], object], tokens: int, rounds: int) -> Iterator[Figure]:
    busy, waited = np.transpose([_seconds(work) for _ in range(rounds)])
    yield figure(f"{name}: million tokens a second on a core", tokens / busy / 1e6)
    yield figure(f"{name}: speed of all cores over one", busy / waited)


def _against_decoding(
    work: Callable[[], object], size: int, tokenizer: Tokenizer, tokens: np.ndarray
) -> Iterator[Figure]:
    """A script of one's own would begin by decoding the tokens."""
    documents = np.array_split(tokens[: size // 100], 1 + size // 100 // _DOCUMENT_TOKENS)
    decoding = _seconds(lambda: list(map(tokenizer.decode, documents)))[0] / sum(
        map(len, documents)
    )
    yield figure("speed over the tokenizer's decode alone", decoding / (_seconds(work)[0] / size))


def _allocated(work: Callable[[], object]) -> int:
    """Trace the peak of allocations. Resident memory would hide the blocks that threads reuse."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _peak(work: Callable[[], object]) -> int:
    with peak_bytes() as peak:
        work()
        return peak()


def _memory_of_duplicates(
    folder: Path, documents: int, tokenizer: Tokenizer, search: Callable[[Sources], int]
) -> Figure:
    """Take the difference between two corpora of short documents, which has no fixed part."""
    generator, peaks = np.random.default_rng(0), []
    for count in (documents, 3 * documents):
        shape = count * _SHORT_DOCUMENT_TOKENS
        tokens = generator.integers(min(tokenizer.vocab_size, 2**16), size=shape, dtype=np.uint16)
        corpus = _corpus(folder / f"short-{count}", tokens, _SHORT_DOCUMENT_TOKENS, tokenizer)
        peaks.append(_peak(partial(search, corpus)))
    return figure("duplicates: bytes for each document", (peaks[1] - peaks[0]) / (2 * documents))
