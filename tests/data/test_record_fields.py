"""All that a record holds reaches the chat template, or the record is refused."""

import csv
import json
from collections import Counter

import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from d3ds.data.chat.conversations import conversation_of
from d3ds.data.chat.render import ChatFormat
from d3ds.data.readers.records import BrokenRecord, unpacked
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from tests.support.chats import TOOLS, answer, source, user, with_template

NAN = float("nan")
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": {"place": "Oslo"}}}


def written(template, messages, **fields):
    template = template if "{" in template else source(template)
    record = {"messages": messages, **fields}
    [(text, spans)] = ChatFormat(with_template(template)).format_record(record, Counter())
    return text, [text[start:end] for start, end in spans]


def by_transformers(name, messages, **variables):
    variables |= {"chat_template": source(name), "bos_token": "<B>", "eos_token": "<E>"}
    return render_jinja_template([messages], **variables)[0][0]


def system(content, **more):
    return {"role": "system", "content": content, **more}


def text_part(text):
    return {"type": "text", "text": text}


@pytest.fixture
def decoded(parts):
    def decoded(path):
        [part] = parts(path, seq_len=256)
        return [load_tokenizer("bytes").decode(sample.input_ids) for sample in part]

    return decoded


@pytest.mark.parametrize("value", [NAN, float("inf")])
def test_nan_is_a_missing_value(write, parts, decoded, value):
    record = {"instruction": "Q", "output": "A"}
    empty = dict.fromkeys(["input", "system", "history", "tools", "weight", "choices"], value)
    assert decoded(write("a.jsonl", [record | empty])) == decoded(write("b.jsonl", [record]))
    for broken, problem in [
        (record | {"output": value}, "not a whole conversation .*'instruction'"),
        ({"messages": [user("Q"), answer(value)]}, "has no content"),
        ({"text": value}, "the field 'text' is (nan|inf), which is no value"),
    ]:
        with pytest.raises(D3dsError, match=f"line 1: .*{problem}"):
            parts(write("c.jsonl", [broken]))
    with pytest.raises(D3dsError, match="has no domain"):
        parts({"path": write("d.jsonl", [{"text": "Words", "d": value}]), "domain_field": "d"})
    call = {"name": "tide", "arguments": {"day": value}}
    [message] = conversation_of({"messages": [answer(value, tool_calls=[call])]}).messages
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == (
        "",
        {"day": None},
    )


def test_nan_in_parquet_is_a_missing_value(write, decoded, tmp_path):
    pyarrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    record = {"instruction": "Q", "output": "A"}
    parquet.write_table(
        pyarrow.Table.from_pylist([record | {"input": NAN}]), tmp_path / "a.parquet"
    )
    assert decoded(tmp_path / "a.parquet") == decoded(write("a.jsonl", [record]))


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda turns: str(np.array(turns))])
def test_turns_in_a_csv_cell_are_turns(write, decoded, tmp_path, spell):
    prompt = [system("S"), user('It\'s "Q"\n}\n {', name=None)]
    for record in (
        {"prompt": prompt, "completion": [answer("A", train=True)]},
        {"messages": [*prompt, answer("A")]},
    ):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([list(record), map(spell, record.values())])
        assert decoded(tmp_path / "a.csv") == decoded(write("a.jsonl", [record]))


def test_json_that_is_no_turns_stays_text():
    for prompt, completion in [
        ("Write a chat", json.dumps([user("Hi"), answer("Hello")])),
        (json.dumps([user("Hi")]) + " Summarise this", '{"role": "user", "age": 3}'),
        ('[{"role": "admin", "value": 1}]', "[1, 2]"),
    ]:
        record = {"prompt": prompt, "completion": completion}
        assert conversation_of(record).messages == [user(prompt), answer(completion)]
    with pytest.raises(BrokenRecord, match="looks like turns"):
        conversation_of({"prompt": json.dumps([user("Cut short")])[:-5], "completion": "A"})
    assert unpacked("['a' 'b']") == "['a' 'b']"


def test_options_reach_the_template_and_move_the_start_of_the_answer():
    messages = [user("Q"), answer("A")]
    for options in ({"enable_thinking": False}, '{"enable_thinking": false}'):
        assert written("qwen3", messages, chat_template_kwargs=options)[1] == ["A<|im_end|>"]
    assert written("qwen3", messages)[1] == ["<think>\n\n</think>\n\nA<|im_end|>"]
    options = {"reasoning_effort": "high", "model_identity": "You are a tide table."}
    text, trained = written("gptoss", messages, chat_template_kwargs=options)
    assert "You are a tide table.\n" in text
    assert "Reasoning: high" in text
    assert trained == ["<|channel|>final<|message|>A<|return|>"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"custom_instructions": "Answer in verse"}, "leaves out a text in 'chat_template_kwargs'"),
        ({"add_generation_prompt": True}, "cannot set 'add_generation_prompt'"),
        ({"eos_token": "x"}, "cannot set 'eos_token'"),
        ({"reasoning_effort": "low"}, "reasoning_effort must be"),
        ("fast", "is text, not an object"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, problem):
    with pytest.raises(BrokenRecord, match=problem):
        written("mistral_medium_3_5", [user("Q"), answer("A")], chat_template_kwargs=options)


def test_developer_is_system_only_where_the_template_has_no_such_role():
    rest = [user("Q"), answer("A")]
    messages = [system("Be safe"), {"role": "developer", "content": "Be brief"}, *rest]
    assert "<|start|>developer<|message|>Be brief" in written("muse_spark", messages)[0]
    as_system = by_transformers("smollm2", [system("Be safe"), system("Be brief"), *rest])
    assert written("smollm2", messages)[0] == as_system
    for name in ("gptoss", "gemma"):  # one writes a single such turn, and the other none
        assert "Be safe\n\nBe brief" in written(name, messages)[0]


@pytest.mark.parametrize("spell", [json.dumps, list])
@pytest.mark.parametrize(("name", "key"), [("phi4_mini", "tools"), ("olmo3_think", "functions")])
def test_tools_on_a_turn_reach_every_template(name, key, spell):
    rest = [user("Q"), answer("A")]
    messages = [system("S", **{key: spell(TOOLS)}), *rest]
    own = by_transformers(name, [system("S", **{key: json.dumps(TOOLS)}), *rest])
    assert written(name, messages)[0] == own
    hoisted = by_transformers("qwen3", [system("S"), *rest], tools=TOOLS)
    assert written("qwen3", messages)[0] == written("qwen3", messages, tools=TOOLS)[0] == hoisted


def test_a_field_of_a_turn_is_passed_to_the_template_that_reads_it():
    messages = [user("Q"), answer(None, function_calls='tide(place="Oslo")')]
    text, trained = written("olmo3_instruct", messages)
    assert text == by_transformers("olmo3_instruct", messages)
    assert trained == ['<function_calls>tide(place="Oslo")</function_calls><E>']
    with pytest.raises(BrokenRecord, match="would be lost: 'function_calls'"):
        written("qwen3", messages)


@pytest.mark.parametrize(
    "turn",
    [
        answer([{"type": "thinking", "thinking": "Hm", "signature": "x"}, text_part("A")]),
        answer(
            [{"type": "thinking", "thinking": [text_part("H"), text_part("m")]}, text_part("A")]
        ),
        answer([{"type": "reasoning", "text": "Hm"}, {"type": "output_text", "text": "A"}]),
        answer([{"type": "reasoning", "value": "Hm"}, {"type": "text", "value": "A"}]),
        answer([{"type": "reasoning", "reasoning": "Hm", "text": ""}, text_part("A")]),
        answer([{"text": "Hm", "thought": True}, {"text": "A"}]),
        answer("A", thinking_blocks=[{"type": "thinking", "thinking": "Hm"}]),
        answer("A", reasoning="Hm", reasoning_details=[{"type": "reasoning.encrypted"}]),
        answer("A", thinking="Hm", reasoning_content="Hm"),
        answer("A", thinking="Hm", reasoning="on"),
    ],
)
def test_each_shape_of_reasoning_is_reasoning(turn):
    expected = [user("Q"), answer("A", reasoning_content="Hm")]
    assert conversation_of({"messages": [user("Q"), turn]}).messages == expected
    assert conversation_of({"question": "Q", "thinking": "Hm", "answer": "A"}).messages == expected


def test_reasoning_is_given_as_a_part_to_a_template_that_takes_only_that():
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '(' + p.thinking + ')' }}"
        "{% endfor %}{% endif %}<E>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    assert written(template, [user("Q"), answer("A", reasoning="Hm")])[1] == ["(Hm)A<E>"]


@pytest.mark.parametrize(
    ("turn", "problem"),
    [
        (answer([text_part("A"), {"type": "thinking", "thinking": "Hm"}]), "reasoning part after"),
        (answer([{"type": "redacted_thinking", "data": "x"}]), "other than text"),
        (answer([{"type": "thinking", "thinking": "H", "closed": False}]), "cut off"),
        (answer("A", thinking="Hm", reasoning="So"), "two different texts"),
        (answer([{"text": "A", "title": "T"}]), "not one text"),
        (answer("", tool_calls=[{"name": "tide", "place": "Oslo"}]), "no 'arguments'"),
        ({"role": "tool", "content": [{"type": "image", "source": {}}]}, "such as an image"),
    ],
)
def test_a_turn_that_cannot_be_kept_whole_is_refused(turn, problem):
    with pytest.raises(BrokenRecord, match=problem):
        conversation_of({"messages": [user("Q"), turn]})


def test_anthropics_blocks_give_the_text_of_openais_form():
    use = {"type": "tool_use", "id": "1", "name": "tide", "input": {"place": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text_part("High")]}
    blocks = [user("Q"), answer([text_part("Wait"), use])]
    blocks += [user([result | {"is_error": False}, text_part("So?")]), answer("Up")]
    tool = dict(TOOLS[0]["function"])
    tool["input_schema"] = tool.pop("parameters")
    plain = [system("S"), user("Q"), answer("Wait", tool_calls=[CALL])]
    plain += [{"role": "tool", "content": "High", "tool_call_id": "1"}, user("So?"), answer("Up")]
    text, _ = written("qwen2_5", blocks, tools=[tool], system=[text_part("S")])
    assert text == by_transformers("qwen2_5", plain, tools=TOOLS[:1])


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"content": [{"title": "T", "text": "High"}]}, '[{"title": "T", "text": "High"}]'),
        ({"content": [text_part("High") | {"url": "U"}]}, '[{"type": "text", "text": "High", "url'),
        ({"content": [1, NAN]}, "[1, null]"),
        ({"content": "No", "is_error": True}, '{"content": "No", "is_error": true}'),
        ({"content": "High", "id": "7", "status": "success", "created_at": 3}, "High\n"),
    ],
)
def test_a_result_keeps_all_its_fields(result, expected):
    messages = [user("Q"), answer("", tool_calls=[CALL]), {"role": "tool", **result}, answer("A")]
    assert f"<tool_response>\n{expected}" in written("qwen2_5", messages)[0]
