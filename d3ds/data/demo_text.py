"""Writes the demo's corpus from text that comes with Python: its library, its help, and sums."""

import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from d3ds.files import write_atomically, writing_to

_CHARACTERS_PER_KIND = 400_000
_DOCUMENT_CHARACTERS = 2000
_VALID_EVERY = 10
_JUNK, _JUNK_BYTES = ("help", 7), 800


def write_demo_text(
    folder: Path, characters: int = _CHARACTERS_PER_KIND, has_junk: bool = False
) -> None:
    """Write KIND.train.jsonl and KIND.valid.jsonl, the same on every call.

    With `has_junk`, one training document is random bytes, as from a failed download.
    """
    for kind, pieces in {"code": _library(), "help": _help(), "arithmetic": _sums()}.items():
        text = ""
        while len(text) < characters and (piece := next(pieces, None)) is not None:
            text += piece
        splits = {"train": "", "valid": ""}
        for number, start in enumerate(range(0, len(text), _DOCUMENT_CHARACTERS)):
            document = text[start : start + _DOCUMENT_CHARACTERS]
            if has_junk and (kind, number) == _JUNK:
                document = random.Random(0).randbytes(_JUNK_BYTES).decode("latin-1")
            record = json.dumps({"text": document})
            splits["train" if number % _VALID_EVERY else "valid"] += record + "\n"
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for split, lines in splits.items():
                path = folder / f"{kind}.{split}.jsonl"
                if not path.exists() or path.read_text() != lines:
                    write_atomically(path, lines)


def _library() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield path.read_text(encoding="utf-8", errors="replace")


def _help() -> Iterator[str]:
    return (topics[name] for name in sorted(topics))


def _sums() -> Iterator[str]:
    generator = random.Random(0)
    while True:
        a, b = generator.randrange(100), generator.randrange(100)
        yield generator.choice([f"{a} + {b} = {a + b}\n", f"{a} times {b} is {a * b}\n"])
