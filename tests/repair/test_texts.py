"""`d3ds show` and `spikes` give the text of a user's samples, which never enters the store."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import d3ds
from d3ds.incident import texts
from tests.support.runs import cli

WORDS = [f"word{n}" for n in range(20)]
ROWS = [[n // 20, n % 20, 7] for n in range(48)]
TEXTS = [" ".join(WORDS[token] for token in row) for row in ROWS]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def tokenizer():
    import tokenizers

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    return tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))


class Counted:
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor(ROWS[index])


class Stream:
    def __iter__(self):
        return iter(TEXTS)


def train(store, dataset, steps=6, state=None, loss_of=lambda sample: 1.0, name=None, **keywords):
    model = torch.nn.Linear(1, 1)
    model.name_or_path = name
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    keywords = {"batch_size": 4, "policy": "shuffle", "collate_fn": list} | keywords
    scheduler = d3ds.attach(
        model, dataset, optimizer=optimizer, store=store, steps=steps, **keywords
    )
    if state:
        scheduler.load_state_dict(state, amend=True)
    for _ in scheduler:
        scheduler.record_loss(torch.tensor(list(map(loss_of, scheduler.micro_batches[0].ids))))
        optimizer.step()
        scheduler.record_step(1.0)
    return scheduler.state_dict()


def lines(*arguments):
    return [json.loads(line) for line in cli(*arguments).splitlines()]


def assert_texts(store, step, expected=TEXTS):
    shown = lines("show", store, "--step", step)
    assert [entry["text"] for entry in shown] == [expected[entry["index"]] for entry in shown]
    assert len(shown) == 4


def cases():
    padded = [{"input_ids": [*row, 0], "attention_mask": [1, 1, 1, 0]} for row in ROWS]
    slow = SimpleNamespace(decode=lambda ids: " ".join(WORDS[token] for token in ids))
    return {
        "text": ([{"text": text, "input_ids": [1]} for text in TEXTS], {}),
        "padded": (padded, {"tokenizer": tokenizer()}),
        "workers": (Counted(), {"tokenizer": tokenizer(), "num_workers": 1}),
        "any decode": (ROWS, {"tokenizer": slow}),
        "tokens_fn": (range(48), {"tokenizer": tokenizer(), "tokens_fn": ROWS.__getitem__}),
        "stream": (Stream(), {}),
    }


@pytest.mark.parametrize("case", ["text", "padded", "workers", "any decode", "tokens_fn", "stream"])
def test_show_gives_the_text_and_the_store_holds_none(tmp_path, case):
    dataset, keywords = cases()[case]
    train(tmp_path / "run", dataset, **keywords)
    assert_texts(tmp_path / "run", 5)
    stored = b"".join(p.read_bytes() for p in (tmp_path / "run").rglob("*") if p.is_file())
    assert b"word" not in stored
    assert str(tmp_path).encode() not in stored


@pytest.mark.slow
def test_the_models_own_tokenizer_is_the_default(tmp_path):
    from transformers import PreTrainedTokenizerFast

    own = PreTrainedTokenizerFast(tokenizer_object=tokenizer(), eos_token=WORDS[0])
    own.save_pretrained(tmp_path / "base")
    train(tmp_path / "run", ROWS, name=tmp_path / "base")
    assert_texts(tmp_path / "run", 1)


def test_keeping_the_text_reads_no_sample_again(tmp_path):
    kept, plain = Counted(), Counted()
    train(tmp_path / "run", kept, tokenizer=tokenizer())
    train(tmp_path / "plain", plain)
    assert kept.reads == plain.reads == 32 + 6 * 4  # the fingerprint, and the steps


def test_abandoned_steps_never_get_the_text_of_other_data(tmp_path):
    store, first = tmp_path / "sketches.zarr", {"a": TEXTS}
    state = train(store, first, steps=2)
    train(store, first | {"b": ["old"] * 48}, steps=24, state=state)
    train(store, first | {"c": ["new"] * 48}, steps=12, state=state)
    shown = [e for n in range(3, 25) for e in lines("show", tmp_path / "rewound/1", "--step", n)]
    assert {entry["text"] for entry in shown if entry["source"] == "b"} == {"old", None}
    assert all(e["text"] == TEXTS[e["index"]] for e in shown if e["source"] == "a")


def test_an_odd_sample_outlasts_the_bounded_table(tmp_path, monkeypatch):
    monkeypatch.setitem(texts.SLOTS, "latest", 50)
    dataset = [f"text {n}" for n in range(400)]
    train(tmp_path / "first", dataset, steps=100)
    ledger = d3ds.open_run(tmp_path / "first").ledger
    bad = int(ledger[49, 0])
    train(tmp_path / "run", dataset, steps=100, loss_of=lambda n: 1 + n % 7 / 99 + 9.0 * (n == bad))
    assert [entry["text"] for entry in lines("spikes", tmp_path / "run")] == [dataset[bad]]
    early = lines("show", tmp_path / "run", "--step", 20)
    assert {entry["text"] for entry in early} == {None}
    assert all(p.stat().st_size <= 50 * 2**14 for p in texts.texts_folder().glob("*/latest"))


def test_a_long_text_is_cut_and_says_so(tmp_path):
    train(tmp_path / "run", ["é" * 20_000] * 8, steps=1)
    assert lines("show", tmp_path / "run", "--step", 1)[0]["text"] == "é" * 8188 + " [...]"


def test_the_oldest_runs_texts_make_room(tmp_path, monkeypatch):
    train(tmp_path / "old", TEXTS)
    monkeypatch.setattr("d3ds.integrations.texts._MOST_BYTES", 1000)
    train(tmp_path / "new", TEXTS)
    assert_texts(tmp_path / "new", 1)
    assert_texts(tmp_path / "old", 1, [None] * 48)


def test_training_needs_no_cache(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    train(tmp_path / "run", TEXTS)
    assert_texts(tmp_path / "run", 6, [None] * 48)
    (tmp_path / "cache").unlink()
    shutil.rmtree(tmp_path / "run")
    train(tmp_path / "run", TEXTS)
    assert_texts(tmp_path / "run", 6)
