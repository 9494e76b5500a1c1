import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from d3ds.data.chat.conversations import conversation_of
from d3ds.data.chat.render import ChatFormat
from d3ds.data.readers.records import BrokenRecord
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError

EOS = "<|endoftext|>"
TOOL = {"name": "weather", "description": "Looks outside"}
CALL = {"name": "weather", "arguments": {"city": "Åre"}}
CALL_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"city": "Åre"}}\n</tool_call>'


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def with_template(template):
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.added_tokens |= {"<end>": 257, "<eof>": 258}
    return ChatFormat(tokenizer)


def answers(record, template=None):
    branches = with_template(template).format(conversation_of(record))
    return branches[-1].text, [text[a:b] for text, spans in branches for a, b in spans]


def chat_template(answer="{{ m.content }}<end>", first="", last="", ask="<assistant>"):
    return (
        first + "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}" + answer
        + "{% else %}{{ m.content }}<end>{% endif %}{{ '\\n' }}{% endfor %}"
        + "{% if add_generation_prompt %}" + ask + "{% else %}" + last + "{% endif %}"
    )  # fmt: skip


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("Q", "7")},
        {"Messages": json.dumps([{"Role": "User", "Content": "Q"}, {"role": "bot", "content": 7}])},
        {"messages": turns([{"type": "text", "text": "Q"}], "7"), "text": "unused"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]},
        {"instruction": "Q", "input": "", "output": "7"},
        {"prompt": "Q", "completion": "7"},
        {"prompt": turns("Q"), "completion": turns("Q", "7")[1:]},
        {"QUESTION": "Q", "Answer": 7},
        {"problem": "Q", "solution": "7", "answer": "unused"},
    ],
)
def test_all_shapes_give_the_default_template(record):
    assert answers(record) == (f"User:\nQ\nAssistant:\n7{EOS}\n", [f"7{EOS}"])


def test_alpaca_keeps_its_system_history_and_input():
    record = {
        "system": "S",
        "history": [["a", "b"]],
        "instruction": "c",
        "input": "d",
        "output": "e",
    }
    expected = [{"role": "system", "content": "S"}, *turns("a", "b", "c\n\nd", "e")]
    assert conversation_of(record).messages == expected


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": []}, "'messages' is empty"),
        ({"messages": "hello"}, "not a list of objects"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role 'narrator'"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": turns([{"type": "image_url"}], "a")}, "such as an image"),
        ({"messages": turns("q", "a"), "tools": [{"description": "d"}]}, "has no name"),
        ({"question": "q", "answer": {"text": "a"}}, "'answer' is an object"),
        ({"question": "q", "answer": None}, "not a whole conversation"),
    ],
)
def test_a_broken_conversation_is_named_by_line(write, parts, record, problem):
    with pytest.raises(D3dsError, match=rf"a\.jsonl, line 2: .*{problem}"):
        parts(write("a.jsonl", [{"prompt": "q", "completion": "a"}, record]))


TEMPLATES = {
    "plain": chat_template(),
    "markers": chat_template("{% generation %}{{ m.content }}<end>{% endgeneration %}"),
    "end outside markers": chat_template("{% generation %}{{ m.content }}{% endgeneration %}<end>"),
    "no generation prompt": chat_template(ask=""),
    "prompt opens a thought": chat_template(ask="<assistant><think>"),
    "trims": chat_template("{{ m.content | trim }}<end>"),
}
CONTENTS = st.lists(st.sampled_from(["a", "é", "a a", "<end>", "<tag>", "\n.", "d3"]), min_size=1)


@pytest.mark.parametrize("name", TEMPLATES)
@given(st.lists(CONTENTS.map(lambda pieces: "".join(pieces).strip()), min_size=2, max_size=6))
def test_exactly_the_answers_and_their_ends_are_trained(name, contents):
    trained = answers({"messages": turns(*contents)}, TEMPLATES[name])[1]
    assert trained == [f"{content}<end>" for content in contents[1::2]]


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (chat_template(last="<eof>"), ["b<end>", "d<end>\n<eof>"]),
        (
            chat_template("{{ m.content }}{{ '<eof>' if loop.last else '<end>' }}"),
            ["b<end>", "d<eof>"],
        ),
        (chat_template("{{ '<t>' if loop.last }}{{ m.content }}<end>"), ["<t>b<end>", "<t>d<end>"]),
        (chat_template(first="{{ messages[-1].role == 'user' }}"), ["b<end>", "d<end>"]),
    ],
)
def test_templates_that_write_the_last_turn_differently(template, trained):
    assert answers({"messages": turns("a", "b", "c", "d")}, template)[1] == trained


@pytest.mark.parametrize("template", [TEMPLATES["plain"], TEMPLATES["markers"]])
def test_unweighted_and_empty_answers_are_not_trained(template):
    messages = turns("a", "b", "c", " ", "e", "f")
    messages[1]["weight"] = 0
    assert answers({"messages": messages}, template)[1] == ["f<end>"]


WITH_TOOLS = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": CALL}]},
        {"role": "tool", "content": "-20 °C"},
        {"role": "assistant", "content": "Yes", "reasoning_content": "Below zero"},
    ],
}
ONLY_USER_AND_ASSISTANT = (
    "{% for m in messages if m.role not in ['user', 'assistant'] %}"
    "{{ raise_exception('unknown role') }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (None, EOS),
        (TEMPLATES["plain"], "<end>"),
        (TEMPLATES["markers"], "<end>"),
        (chat_template(first=ONLY_USER_AND_ASSISTANT), "<end>"),
    ],
)
def test_what_a_template_ignores_goes_into_the_text(template, end):
    text, trained = answers(WITH_TOOLS, template)
    assert trained == [CALL_TEXT + end, f"<think>\nBelow zero\n</think>\n\nYes{end}"]
    assert all(piece in text for piece in ("Be brief", "Looks outside", "Cold?", "-20 °C"))


def test_a_template_writes_calls_its_own_way_while_it_loses_nothing():
    one_call = "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}<end>"
    call = {"name": "weather", "arguments": json.dumps(CALL["arguments"])}
    for content, expected in [
        ("", json.dumps(CALL, ensure_ascii=False)),
        ("Let me look", f"Let me look\n{CALL_TEXT}"),
    ]:
        messages = turns("Cold?", content)
        messages[1]["tool_calls"] = [{"function": call}]
        assert answers({"messages": messages}, chat_template(one_call))[1] == [f"{expected}<end>"]


def test_what_no_rewrite_can_keep_is_refused():
    template = chat_template("{{ m.content.split('|')[-1] }}<end>")
    with pytest.raises(BrokenRecord, match="leaves out a part of turn 2"):
        answers({"messages": turns("b|c", "b|c")}, template)
    with pytest.raises(D3dsError, match="chat template fails"):
        with_template("{% for %}")


def test_the_date_in_a_template_is_fixed():
    template = chat_template(first='{{ strftime_now("%d %b %Y") }}')
    assert answers({"prompt": "a", "completion": "b"}, template)[0].startswith("01 Jan 2025")


def test_default_template_masks_match_transformers(write, parts, gpt2, tmp_path):
    gpt2.save(tmp_path / "saved")
    messages = turns("2 + 2?", " Four, naïvely.\n", "Sure?", "Yes 😀")
    expected = AutoTokenizer.from_pretrained(tmp_path / "saved").apply_chat_template(
        messages, return_assistant_tokens_mask=True
    )
    [[sample]] = parts(write("a.jsonl", [{"messages": messages}]), tokenizer=gpt2, seq_len=99)
    assert sample.input_ids.tolist() == expected["input_ids"]
    assert (sample.labels != -100).tolist() == list(map(bool, expected["assistant_masks"]))


def test_smollm_masks_match_its_template_with_markers_added(shared_data, parts, smollm):
    theirs = AutoTokenizer.from_pretrained(smollm.name)
    marked, count = re.subn(
        r"\{\{'<\|im_start\|>' \+ message.*?\}\}",
        "{{ '<|im_start|>' + message.role + '\\n' }}{% if message.role == 'assistant' %}"
        "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\\n' }}",
        theirs.chat_template,
        flags=re.DOTALL,
    )
    assert count == 1
    path = shared_data / "sft" / "sharegpt_fastchat_dummy.json"
    [part] = parts(path, tokenizer=smollm, seq_len=512)
    for sample, record in zip(part, json.loads(path.read_text()), strict=True):
        messages = turns(*(turn["value"] for turn in record["conversations"]))
        assert sample.input_ids.tolist() == theirs.apply_chat_template(messages)["input_ids"]
        masks = theirs.apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True
        )["assistant_masks"]
        assert (sample.labels != -100).tolist() == list(map(bool, masks))


def test_every_real_sft_file_loads_with_its_tool_calls(shared_data, parts, smollm):
    found = {p.name: p for p in parts(shared_data / "sft", tokenizer=smollm, seq_len=2**15)}
    for path in (shared_data / "sft").iterdir():
        raw, part = path.read_text(), found[path.stem]
        records = len(json.loads(raw)) if path.suffix == ".json" else raw.count("\n")
        assert (len(part), part.stats.truncated) == (records - raw.count('"output": ""'), 0)
        trained = "".join(smollm.decode(s.labels[s.labels != -100]) for s in part)
        calls = raw.count('"from": "function_call"') + raw.count('"arguments": "')
        assert trained.count("<tool_call>") == calls
        assert "<|im_start|>" not in trained
