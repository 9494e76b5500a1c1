"""Records with the columns of well-known data sets are read with no option."""

import json
from collections import Counter

import pytest

from d3ds.data.chat.render import ChatFormat
from d3ds.data.tokens.tokenizer import load_tokenizer
from tests.support.chats import answer, source, user, with_template

PAIR = {"instruction": "Q?", "response": "A."}
TURNS = [user("Q?"), answer("A.")]
SHAREGPT = [{"from": "human", "value": "Q?", "weight": 0.0}, {"from": "gpt", "value": "A."}]
WILDCHAT_TURN = {
    "language": "English",
    "toxic": True,
    "redacted": False,
    "timestamp": "2023-04-09T00:02:53",
    "header": {"accept-language": "en", "user-agent": "Mozilla"},
    "country": "Norway",
    "state": None,
    "turn_identifier": 7,
}
NULLS = dict.fromkeys(["name", "tool_calls", "tool_call_id", "refusal", "reasoning_content"])
NULL_STRUCTS = {"function_call": {"name": None, "arguments": None}, "audio": {"id": None}}
RECORDS = {
    "WildChat": {
        "conversation": [turn | WILDCHAT_TURN for turn in TURNS],
        "conversation_id": "c1",
        "model": "gpt-4",
        "turn": 1,
        "openai_moderation": [{"flagged": False}],
    },
    "OpenHermes": {"conversations": SHAREGPT, "custom_instruction": False, "system_prompt": None},
    "Infinity-Instruct": {"conversations": SHAREGPT, "label": {"ability_en": ["a"]}, "reward": 2.5},
    "Nemotron": {"messages": [t | {"tool_calls": []} for t in TURNS], "reasoning": "off"},
    "OpenR1-Math": {"messages": TURNS, "problem": "Q?", "solution": "S", "generations": ["G"]},
    "SWE trajectories": {
        "messages": [user("Q?", agent="main"), answer("A.", thought="A.", message_type="action")],
        "problem_statement": "P",
        "hints_text": "H",
    },
    "Magpie": PAIR | {"quality_explanation": "Clear", "input_quality": "good", "intent": "Ask"},
    "WebInstructSub": {"question": "Q?", "answer": "A.", "orig_question": "q", "orig_answer": "a"},
    "Python Alpaca": {"instruction": "Q?", "input": "", "output": "A.", "prompt": "### Q? ### A."},
    "Dolly": PAIR | {"context": "", "category": "open_qa"},
    "rated": PAIR | {"score": 4.5, "reasoning": "4", "thinking": "False", "seed_prompt": "S"},
    "nulls": {"messages": [turn | NULLS for turn in TURNS], "tools": None, "images": []},
    "null structs": {"messages": [t | NULL_STRUCTS for t in TURNS], "image": {"path": None}},
}


@pytest.fixture(scope="module", params=["qwen3", "llama3_1", "gptoss"])
def chat_format(request):
    return ChatFormat(with_template(source(request.param)))


@pytest.mark.parametrize("name", RECORDS)
def test_metadata_changes_nothing(chat_format, name):
    warnings = Counter()
    expected = chat_format.format_record({"messages": TURNS}, warnings)
    assert chat_format.format_record(RECORDS[name], warnings) == expected
    assert not warnings


def test_the_same_records_in_parquet(parts, tmp_path):
    pyarrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    for number, record in enumerate(RECORDS.values()):
        parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / f"{number}.parquet")
        [[sample]] = parts(tmp_path / f"{number}.parquet", seq_len=64)
        text = load_tokenizer("bytes").decode(sample.input_ids)
        assert text == "User:\nQ?\nAssistant:\nA.<|endoftext|>\n", json.dumps(record)


def test_reasoning_that_the_answer_holds_is_not_doubled(chat_format):
    pair = {"prompt": "Q?", "response": "<think>\nGills.\n</think>\n\nA."}
    [(text, _)] = chat_format.format_record(pair | {"reasoning": "Gills."}, Counter())
    assert text.count("Gills.") == 1


def test_parallel_calls_with_no_ids_each_get_their_result():
    calls = json.dumps([{"name": "tide", "arguments": {"place": place}} for place in "XY"])
    turns = [("human", "Q?"), ("function_call", calls), ("observation", "x"), ("observation", "y")]
    record = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    [(text, _)] = ChatFormat(with_template(source("llama3_1"))).format_record(record, Counter())
    assert text.index('"X"') < text.index('"x"') < text.index('"Y"') < text.index('"y"')


@pytest.mark.parametrize("record", [{"text": "Words"}, PAIR])
def test_a_domain_field_called_weight_is_no_weight(write, parts, record):
    path = write("a.jsonl", [record | {"weight": 2}, record | {"weight": 0.5}])
    found = parts({"path": path, "domain_field": "weight"}, seq_len=64 if record is PAIR else 4)
    assert len(found) == 2
