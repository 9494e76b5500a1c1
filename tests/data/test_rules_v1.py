"""Under version 1 of the rules, files give the tokens and masks that commit 4f1e81b gave.

`rules_v1.json` is what this file prints when it is run as a program with that commit's code.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import pytest

from d3ds.data.records import ReadOptions
from d3ds.data.sources import find_shards
from d3ds.data.tokenizer import load_tokenizer
from d3ds.data.tokens.prepare import prepare
from d3ds.errors import D3dsError
from tests.support.chats import STOCK, generated, source, with_bos, with_template

EOS = "<|endoftext|>"
QUESTION = {"role": "user", "content": "Q"}
FLAGS = ({"train": False}, {"weight": "0"}, {"weight": False}, {"mask": 1}, {"weight": 0.5})
CONVERSATIONS = [
    *map(generated, range(12)),
    *({"messages": [QUESTION, {"role": "assistant", "content": "A", **flag}]} for flag in FLAGS),
    {"prompt": "<B>Q", "completion": f"A{EOS}", "label": False},
    {"conversations": [QUESTION], "chosen": "A", "rejected": "B"},
    {"messages": [{"role": "assistant", "content": "A"}, QUESTION]},
]
TEXTS = [{"text": text} for text in ("a", "<s>a", f" <s>a{EOS}", f"a{EOS}\n", f"a{EOS}{EOS}")]


def cases(folder):
    """Stock templates are named with their hash, since another release of TRL may change one."""
    yield "default template", load_tokenizer("bytes"), CONVERSATIONS
    yield "text", load_tokenizer("bytes"), TEXTS
    yield "text with BOS and EOS", with_bos(folder / "tokenizer", f"<s> $A {EOS}"), TEXTS
    for name in STOCK:
        yield f"{name} {digest(source(name).encode())}", with_template(source(name)), CONVERSATIONS


def digest(content):
    return hashlib.sha256(content).hexdigest()[:12]


def digests(folder, options):
    found = {}
    for name, tokenizer, records in cases(folder):
        path = folder / "data.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        try:
            prepare(find_shards(str(path)), folder / "out", tokenizer, options)
        except D3dsError:
            found[name] = "refused"
            continue
        files = (folder / f"out{suffix}" for suffix in (".bin", ".idx", ".mask"))
        found[name] = digest(b"".join(file.read_bytes() for file in files if file.exists()))
    return found


def test_the_first_rules_give_the_released_tokens_and_masks(tmp_path):
    recorded = json.loads(Path(__file__).with_name("rules_v1.json").read_text())
    found = digests(tmp_path, ReadOptions(skip_broken=True, rules=1))
    names = recorded.keys() & found.keys()
    assert {name: found[name] for name in names} == {name: recorded[name] for name in names}
    if len(names) < len(recorded) / 2:
        pytest.fail("TRL has changed most of its templates; record the digests again")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(digests(Path(scratch), ReadOptions(skip_broken=True)), indent=0))
