"""Flags that keep answers out of the loss, fields that are not read, and doubled tokens."""

import json

import pytest

from d3ds.data.tokens.tokenizer import load_tokenizer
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
        ({"weight": -1}, "'weight' is -1, but d3ds cannot scale"),
        ({"loss_scale": "0,5"}, "'loss_scale' is 0.5, but"),
        ({"weight": 2, "train": True}, "'weight' is 2, but"),
        ({"label": -1}, "'label' is -1, but"),
        ({"loss_mask": [0, 1]}, "'loss_mask' is .0, 1., not true or false"),
        ({"content": [{"text": "A", "loss_weight": 0.5}]}, "'loss_weight' is 0.5, but"),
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
    assert "in 1 conversation, 'label' is false or 0, which marks a bad answer in KTO" in warning


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("record", [GOOD, {"text": "good"}])
@pytest.mark.parametrize("weight", [-1, 0.5, 2])
def test_a_weight_that_would_scale_a_record_is_refused(
    write, tmp_path, parts, kind, record, weight
):
    path = write_as(kind, write, tmp_path, [record | {"weight": 1.0}, record | {"weight": weight}])
    with pytest.raises(D3dsError, match=f"'weight' is {weight}, but d3ds cannot scale"):
        parts(path)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("flag", "yes", "no"), [("train", True, False), ("weight", 1, 0)])
def test_flagged_text_is_left_out(write, tmp_path, parts, texts, kind, flag, yes, no):
    records = [{"body": "good", flag: yes, "label": 0}, {"body": "bad", flag: no, "label": 0}]
    source = {"path": write_as(kind, write, tmp_path, records), "text_field": "body"}
    assert texts(source) == ["good"]
    assert parts(source)[0].stats.dropped == 1


def test_the_number_of_a_class_is_no_kto_label(write, trained):
    assert trained(write("a.jsonl", [{"question": "Q", "answer": "A", "label": 0}])) == [f"A{EOS}"]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_fields_that_would_be_lost_are_refused(write, tmp_path, trained, kind):
    record = {
        "question": "Q",
        "answer": "A",
        "choices": "x y",
        "Passage": "P",
        "gold_rationale": "R",
    }
    with pytest.raises(D3dsError, match=r"lost: 'choices', 'gold_rationale', 'passage'\. Write"):
        trained(write_as(kind, write, tmp_path, [record] * 3))


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"question": "Q", "answer": "A", "option_a": 7}, "option_a"),
        ({"question": "Q", "solution": "So 7", "answer": 7}, "solution"),
        ({"question": "x?", "answer": "A", "choices": ["x", "Z"]}, "choices"),
        ({"prompt": two_answers()["messages"][:1], "completion": "A", "input": "I"}, "input"),
        (two_answers() | {"documents": [{"text": "D"}]}, "documents"),
        ({"messages": two_answers()["messages"][:3], "response": "R"}, "response"),
        (two_answers(train_detail=[{"begin_offset": 0, "train": False}]), "train_detail"),
        (two_answers(channel="analysis"), "channel"),
    ],
)
def test_each_kind_of_lost_part_is_refused(write, trained, record, name):
    with pytest.raises(D3dsError, match=f"line 1: these fields would be lost: '{name}'"):
        trained(write("a.jsonl", [record]))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("prompt", [{}, {"prompt": "Q"}, {"instruction": "Q", "output": "O"}])
def test_a_preference_file_is_named_as_one(write, tmp_path, trained, kind, prompt):
    with pytest.raises(D3dsError, match=r"preference data \('chosen' and 'rejected'\)"):
        trained(write_as(kind, write, tmp_path, [prompt | {"chosen": "X", "rejected": "Y"}]))


def test_turns_beside_preferences_are_trained_only_if_they_hold_the_chosen(write, trained):
    answers = {"chosen": {"from": "gpt", "value": "B"}, "rejected": {"from": "gpt", "value": "Y"}}
    assert trained(write("a.jsonl", [two_answers() | answers])) == [f"A{EOS}B{EOS}"]
    with pytest.raises(D3dsError, match="line 1: this is preference data"):
        trained(write("b.jsonl", [{"conversations": [{"from": "human", "value": "Q"}], **answers}]))


def test_bookkeeping_and_repeated_fields_draw_no_warning(write, trained, warnings):
    extra = {"id": "1", "prompt_id": "x", "source": "web", "score_chosen": 3, "choices": []}
    records = [two_answers() | extra | {"prompt": "Q", "system_prompt": "S"}]
    records += [{"problem": "Q", "solution": "So 7.", "answer": 7, "input": "I"}]
    records += [{"problem": "Q", "solution": "So half.", "expected_answer": "1/2"}]
    records += [{"question": "X or Z?", "answer": "X", "choices": ["X", "Z"], "has_image": False}]
    records += [two_answers(id=1, language="en", refusal=None) | {"solution": "By a person"}]
    assert len(trained(write("a.jsonl", records))) == 5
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
