"""Flags that keep answers out of the loss, fields that are not read, and doubled tokens."""

import json

import pytest

from d3ds.data.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from tests.support.chats import with_bos

EOS = "<|endoftext|>"
GOOD = {"prompt": "Q", "completion": "good"}


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr("d3ds.console.log.propagate", True)
    return lambda: [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]


@pytest.fixture
def trained(parts):
    def trained(path, **settings):
        [part] = parts(path, seq_len=256, **settings)
        return [load_tokenizer("bytes").decode(s.labels[s.labels != -100]) for s in part]

    return trained


def two_answers(**flags):
    contents = [("user", "Q"), ("assistant", "A"), ("user", "Q"), ("assistant", "B")]
    messages = [{"role": role, "content": content} for role, content in contents]
    messages[1] |= flags
    return {"messages": messages}


def test_flags_on_a_turn(write, trained):
    off = [{"train": False}, {"Train": "False"}, {"training": 0}, {"loss": False}, {"mask": True}]
    off += [{"weight": "0"}, {"weight": 0.0}, {"loss_mask": 0}, {"masked": True}, {"label": False}]
    off += [{"weight": 2, "train": False}]
    on = [
        {"train": True},
        {"train": None},
        {"mask": False},
        {"loss_mask": 1},
        {"label": "greeting"},
    ]
    path = write("a.jsonl", [two_answers(**flags) for flags in off + on])
    assert trained(path) == [f"B{EOS}"] * len(off) + [f"A{EOS}B{EOS}"] * len(on)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"mask": 1}, "may mean to train on it or not to"),
        ({"train": "maybe"}, "'train' is 'maybe', not true or false"),
        ({"content": [{"text": "A", "train": False}, {"text": "B"}]}, "only whole turns"),
    ],
)
def test_an_unclear_flag_is_refused(write, trained, flags, problem):
    with pytest.raises(D3dsError, match=f"line 1: .*{problem}"):
        trained(write("a.jsonl", [two_answers(**flags)]))


def write_as(kind, write, tmp_path, records):
    if kind == "jsonl":
        return write("a.jsonl", records)
    if kind == "csv":
        rows = [records[0], *(map(str, record.values()) for record in records)]
        return write("a.csv", "".join(",".join(row) + "\n" for row in rows))
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("yes", "no"), [(True, False), (1, 0)])
def test_a_kto_label_of_false_is_not_trained(write, tmp_path, trained, warnings, kind, yes, no):
    records = [GOOD | {"label": yes}, GOOD | {"completion": "bad", "label": no}]
    assert trained(write_as(kind, write, tmp_path, records)) == [f"good{EOS}"]
    [warning] = warnings()
    assert "in 1 conversation, 'label' is false or 0" in warning


def test_the_number_of_a_class_is_no_kto_label(write, trained):
    assert trained(write("a.jsonl", [{"question": "Q", "answer": "A", "label": 0}])) == [f"A{EOS}"]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_unread_fields_are_named_and_counted(write, tmp_path, trained, warnings, kind):
    record = {
        "question": "Q",
        "answer": "A",
        "choices": "x y",
        "Passage": "P",
        "gold_rationale": "R",
    }
    trained(write_as(kind, write, tmp_path, [record] * 3))
    [warning] = warnings()
    assert "in 3 conversations, " in warning
    assert "not read: 'choices', 'gold_rationale', 'passage'" in warning


def test_preference_fields_are_named(write, trained, warnings):
    answers = {"chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}}
    trained(write("a.jsonl", [two_answers() | answers]))
    assert "'chosen', 'rejected'" in warnings()[0]
    with pytest.raises(D3dsError, match=r"line 1: .*no answer.*'chosen', 'rejected'"):
        trained(write("b.jsonl", [{"conversations": [{"from": "human", "value": "Q"}], **answers}]))


def test_bookkeeping_and_repeated_fields_draw_no_warning(write, trained, warnings):
    extra = {"id": "1", "prompt_id": "x", "source": "web", "score_chosen": 3, "choices": []}
    records = [two_answers() | extra | {"prompt": "Q", "system_prompt": "S"}]
    records += [{"problem": "Q", "solution": "So 7.", "answer": 7, "input": "I"}]
    assert len(trained(write("a.jsonl", records))) == 2
    assert warnings() == []


def test_a_fallback_is_warned_of_again_from_the_cache(write, trained, warnings):
    path = write("a.jsonl", [two_answers(reasoning="Hm"), GOOD, two_answers(thinking="Hm")])
    assert trained(path) == trained(path)
    expected = f"{path}: in 2 conversations, the chat template cannot write reasoning"
    assert [warning[: len(expected)] for warning in warnings()] == [expected] * 2


@pytest.mark.parametrize("wrapping", ["<s> $A", f"<s> $A {EOS}", "<s> <sop> $A"])
def test_rendered_text_gets_one_bos_and_one_eos(write, parts, tmp_path, wrapping):
    tokenizer = with_bos(tmp_path / "tokenizer", wrapping)
    start = wrapping.partition("$")[0].replace(" ", "")
    whole = f"{start}ab{EOS}"
    texts = ["ab", f"{start}ab", f"ab{EOS}", whole, f"\n{whole}\n"]
    path = write("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    [part] = parts(path, tokenizer=tokenizer, seq_len=3 + start.count("<"))
    assert [tokenizer.decode(sample.input_ids) for sample in part] == [whole] * len(texts)


def test_an_answer_that_holds_its_end_token_gets_no_second(write, trained, warnings):
    assert trained(write("a.jsonl", [GOOD | {"completion": f"good{EOS}\n"}])) == [f"good{EOS}"]
    assert "an end token after an answer is cut" in warnings()[0]
