"""Measures preparing and opening data on this machine, as ratios where a figure is a time."""

import json
import subprocess
import sys
import sysconfig
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.data import DataConfig
from d3ds.data.conversations import conversation_of
from d3ds.data.corpus import Corpus, open_parts
from d3ds.data.megatron import write_index
from d3ds.data.prepare import prepare, usable_cores
from d3ds.data.records import ReadOptions
from d3ds.data.sources import find_shards
from d3ds.data.token_file import member, open_token_file
from d3ds.data.tokenizer import Tokenizer, load_tokenizer
from d3ds.errors import D3dsError

_DOCUMENT_CHARS = 4000
_ROUNDS = 7
_PEAK_MEMORY = """
import sys
from pathlib import Path
from d3ds.data.bench import _prepare_file, load_tokenizer
_prepare_file(Path(sys.argv[1]), load_tokenizer(sys.argv[2]))
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def bench_prepare(
    tokenizer: str = "openai-community/gpt2", megabytes: float = 4.0, samples: int = 10**9
) -> dict[str, Any]:
    """Throughput against the tokenizer's own, memory at ten times the input, and opening time.

    The text is `megabytes` of Python's own library. `tokenizer` is a hub name or a folder.
    """
    if sys.platform != "linux":
        raise D3dsError("this benchmark reads its peak memory from /proc, so it needs Linux")
    if tokenizer == "bytes":
        raise D3dsError("this benchmark compares with a tokenizer of transformers; name one")
    ours, texts = load_tokenizer(tokenizer), _library_text(megabytes)
    documents = [{"text": text} for text in texts]
    with tempfile.TemporaryDirectory() as scratch:
        small = _written(Path(scratch, "small.jsonl"), documents)
        large = _written(Path(scratch, "large.jsonl"), documents * 10)
        encode_batch = _theirs(ours).backend_tokenizer.encode_batch
        return {
            "tokenizer": tokenizer,
            "cores": usable_cores(),
            "megabytes": megabytes,
            "text": _throughput(small, ours, encode_batch=lambda: encode_batch(texts)),
            "conversations": _conversations(Path(scratch, "chats.jsonl"), texts, ours),
            "memory": _memory(small, large, tokenizer),
            "opening": _opening(Path(scratch), samples),
        }


def _theirs(ours: Tokenizer) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(ours.name, chat_template=ours.chat_template)


def _conversations(path: Path, texts: list[str], ours: Tokenizer) -> dict[str, Any]:
    pairs = [{"prompt": text[:300], "completion": text[300:1000]} for text in texts] * 4
    chats, theirs = [conversation_of(pair).messages for pair in pairs], _theirs(ours)
    rendered = theirs.apply_chat_template(chats, tokenize=False)
    return _throughput(
        _written(path, pairs),
        ours,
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


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _throughput(path: Path, ours: Tokenizer, **baselines: Callable[[], object]) -> dict[str, Any]:
    """From a file to a flushed token file, in turns with single calls on data in memory."""
    works = [lambda: _prepare_file(path, ours), *baselines.values()]
    whole, *alone = np.array([[_seconds(work) for work in works] for _ in range(_ROUNDS)]).T
    tokens = len(open_token_file(path.with_suffix("")).tokens)
    figures: dict[str, Any] = {"tokens_per_second": tokens / float(np.median(whole))}
    for name, seconds in zip(baselines, alone, strict=True):
        lowest, median, highest = np.percentile(seconds / whole, [0, 50, 100]).tolist()
        figures[f"ratio_to_{name}"] = {"median": median, "lowest": lowest, "highest": highest}
    return figures


def _memory(small: Path, large: Path, tokenizer: str) -> dict[str, float]:
    once, tenfold = _peak_megabytes(small, tokenizer), _peak_megabytes(large, tokenizer)
    return {"peak_mb": once, "peak_mb_at_10x": tenfold, "ratio": tenfold / once}


def _peak_megabytes(path: Path, tokenizer: str) -> float:
    """In a new process, because a peak never comes down."""
    command = [sys.executable, "-c", _PEAK_MEMORY, str(path), tokenizer]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) * 1024 / 1e6


def _opening(folder: Path, samples: int, seq_len: int = 2048) -> dict[str, float]:
    """Open a token file that the cache has not seen, and read its last sample."""
    figures = {}
    for label, count in (("a_thousandth", max(1, samples // 1000)), ("all", samples)):
        write_sparse_tokens(folder / label, count * seq_len)
        settings = DataConfig.parse({"train": folder / label, "seq_len": seq_len, "cache": folder})
        tracemalloc.start()
        start = time.perf_counter()
        corpus = Corpus(
            open_parts(settings.train, settings, load_tokenizer("bytes"), vocab_size=257)
        )
        corpus[count - 1]
        figures[label] = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return {
        "samples": len(corpus),
        "seconds": figures["all"][0],
        "ratio_to_a_thousandth": figures["all"][0] / figures["a_thousandth"][0],
        "peak_heap_mb": figures["all"][1] / 1e6,
    }


def write_sparse_tokens(prefix: Path, tokens: int, document_tokens: int = 2**22) -> None:
    """A Megatron pair of any size whose tokens are all 0, and take no room on the disk."""
    lengths = np.diff(np.append(np.arange(0, tokens, document_tokens), tokens))
    write_index(member(prefix, ".idx"), np.dtype("<u2"), len(lengths), lambda: [lengths])
    with member(prefix, ".bin").open("wb") as file:
        file.truncate(2 * tokens)
