import json
import logging

import pytest

from d3ds.config.data import DataConfig
from d3ds.console import log
from d3ds.data.samples.corpus import open_parts
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError


def from_hub(name):
    try:
        return load_tokenizer(name)
    except D3dsError as error:
        pytest.skip(f"the hub is out of reach: {error}")


@pytest.fixture(scope="session")
def gpt2():
    return from_hub("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    return from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def write(tmp_path):
    """Write bytes, text, or a list of records as JSON lines."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def parts(tmp_path):
    """Open sources as a config would, with the byte tokenizer unless another is given."""

    def parts(*sources, tokenizer=None, vocab_size=None, **settings):
        tokenizer = tokenizer or load_tokenizer("bytes")
        sources = [s | {"path": str(s["path"])} if isinstance(s, dict) else s for s in sources]
        defaults = {"train": sources, "seq_len": 4, "cache": tmp_path / ".cache"}
        config = DataConfig.parse(defaults | settings)
        vocab_size = vocab_size or tokenizer.vocab_size
        return open_parts(config.train, config, tokenizer, vocab_size=vocab_size)

    return parts


@pytest.fixture
def texts(parts):
    """The documents that the sources give, in the order of their tokens."""

    def texts(*sources, **settings):
        found = []
        for file, domain, *_ in (s for p in parts(*sources, **settings) for s in p.extents):
            ids = file.tokens[domain.first_token : domain.first_token + domain.tokens]
            found += load_tokenizer("bytes").decode(ids).split("<|endoftext|>")[:-1]
        return found

    return texts


@pytest.fixture
def warned(tmp_path):
    """A function that gives the warnings since its last call, without the test's folder."""
    handler, messages, level = logging.Handler(logging.WARNING), [], log.level
    handler.emit = lambda record: messages.append(record.getMessage())

    def warned():
        text = "\n".join(messages).replace(f"{tmp_path}/", "")
        messages.clear()
        return text

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield warned
    log.removeHandler(handler)
    log.setLevel(level)
