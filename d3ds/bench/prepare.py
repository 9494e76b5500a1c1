"""Measures the speed and memory of preparing data, and the time to open a huge corpus."""

import json
import sysconfig
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.bench.figures import Figure, Options, figure, in_turns, peak_bytes
from d3ds.config.data import DataConfig
from d3ds.data.chat.conversations import conversation_of
from d3ds.data.prefix import member
from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import find_shards
from d3ds.data.samples.corpus import Corpus, open_parts
from d3ds.data.tokens.megatron import write_index
from d3ds.data.tokens.prepare import prepare
from d3ds.data.tokens.tokenizer import Tokenizer, load_tokenizer

_DOCUMENT_CHARS = 4000
_TOKENIZER = "openai-community/gpt2"


def run(options: Options) -> list[Figure]:
    """Use Python's standard library as the text."""
    megabytes, rounds, samples = (0.05, 1, 10**4) if options.quick else (4, 7, 10**9)
    ours, texts = load_tokenizer(_TOKENIZER), _library_text(megabytes)
    documents = [{"text": text} for text in texts]
    encode_batch = _hf_tokenizer(ours).backend_tokenizer.encode_batch
    with tempfile.TemporaryDirectory() as scratch:
        small = _written(Path(scratch, "small.jsonl"), documents)
        large = _written(Path(scratch, "large.jsonl"), documents * 10)
        return [
            *_throughput("text", small, ours, rounds, encode_batch=lambda: encode_batch(texts)),
            *_conversations(Path(scratch, "chats.jsonl"), texts, ours, rounds),
            *(_memory(path, ours) for path in (small, large)),
            *_opening(Path(scratch), samples),
        ]


def _hf_tokenizer(ours: Tokenizer) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(ours.name, chat_template=ours.chat_template)


def _conversations(path: Path, texts: list[str], ours: Tokenizer, rounds: int) -> list[Figure]:
    pairs = [{"prompt": text[:300], "completion": text[300:1000]} for text in texts] * 4
    chats, theirs = [conversation_of(pair).messages for pair in pairs], _hf_tokenizer(ours)
    rendered = theirs.apply_chat_template(chats, tokenize=False)
    return _throughput(
        "conversations",
        _written(path, pairs),
        ours,
        rounds,
        apply_chat_template=lambda: theirs.apply_chat_template(chats),
        encode_batch=lambda: theirs.backend_tokenizer.encode_batch(rendered),
    )


def _written(path: Path, records: list[dict[str, str]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def _library_text(megabytes: float) -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text("utf-8", "replace") for path in files)
    starts = cycle(range(0, len(text) - _DOCUMENT_CHARS, _DOCUMENT_CHARS))
    count = max(1, round(megabytes * 1e6 / _DOCUMENT_CHARS))
    return [text[start : start + _DOCUMENT_CHARS] for start in islice(starts, count)]


def _prepare_file(path: Path, tokenizer: Tokenizer) -> None:
    prepare(find_shards(str(path)), path.with_suffix(""), tokenizer, ReadOptions())


def _throughput(
    kind: str, path: Path, ours: Tokenizer, rounds: int, **baselines: Callable[[], object]
) -> list[Figure]:
    """Time `prepare` up to a flushed token file, in turns with baselines on data in memory."""
    seconds = in_turns({"ours": lambda: _prepare_file(path, ours), **baselines}, rounds)
    return [
        figure(f"{kind}: throughput over {name}'s", seconds[name] / seconds["ours"])
        for name in baselines
    ]


def _memory(path: Path, tokenizer: Tokenizer) -> Figure:
    with peak_bytes() as peak:
        _prepare_file(path, tokenizer)
        return figure(f"{path.stat().st_size / 1e6:.0f} MB of text: MB of memory", peak() / 1e6)


def _opening(folder: Path, samples: int, seq_len: int = 2048) -> list[Figure]:
    """Open a token file that the cache has not seen, and read its last sample."""
    figures = []
    for count in (samples // 1000, samples):
        prefix = folder / f"sparse-{count}"
        write_sparse_tokens(prefix, count * seq_len)
        settings = DataConfig.parse({"train": prefix, "seq_len": seq_len, "cache": folder})
        tracemalloc.start()
        start = time.perf_counter()
        parts = open_parts(settings.train, settings, load_tokenizer("bytes"), vocab_size=257)
        Corpus(parts)[count - 1]
        figures.append(figure(f"opening {count:,} samples: seconds", time.perf_counter() - start))
        figures.append(
            figure(
                f"opening {count:,} samples: MB of heap", tracemalloc.get_traced_memory()[1] / 1e6
            )
        )
        tracemalloc.stop()
    return figures


def write_sparse_tokens(prefix: Path, tokens: int, document_tokens: int = 2**22) -> None:
    """Write a Megatron pair of any size, whose tokens are all 0 and take no room on the disk."""
    lengths = np.diff(np.append(np.arange(0, tokens, document_tokens), tokens))
    write_index(member(prefix, ".idx"), np.dtype("<u2"), len(lengths), lambda: [lengths])
    with member(prefix, ".bin").open("wb") as file:
        file.truncate(2 * tokens)
