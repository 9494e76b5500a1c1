"""What is trained under each stock template, against transformers and TRL's marked twins."""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from transformers.utils import chat_template_utils
from transformers.utils.chat_template_utils import render_jinja_template

from d3ds.data.chat.render import ChatFormat
from d3ds.data.tokens.tokenizer import load_tokenizer
from tests.support.chats import (
    ANSWER,
    ARGUMENT,
    FOLDER,
    RESULT,
    STOCK,
    THOUGHT,
    TOOLS,
    UNTRAINED,
    USER,
    answer,
    generated,
    source,
    user,
    with_template,
)

ENDS = (
    *("<E>", "</s>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|END_OF_TURN_TOKEN|>", "<\uff5cend▁of▁sentence\uff5c>", "<end_of_turn>", "<turn|>"),
    *("<|tool_response>", "<|user|>", "<|observation|>", "<end_of_utterance>", "</assistant>"),
    "<|content_model_end_sampling|>",
)
# Twins differ among themselves on white space, and on how much of the generation prompt they mark.
PROMPT_PARTS = re.compile(r"\s|</?think>|<\|channel>thought|<\|turn>model|<E>")


@cache
def chat_format(name):
    return ChatFormat(with_template(source(name)))


def written(name, messages, tools=()):
    """The last branch's text, all trained spans, and the warnings."""
    warnings = Counter()
    branches = chat_format(name).format_record({"messages": messages, "tools": tools}, warnings)
    trained = [text[start:end] for text, spans in branches for start, end in spans]
    return branches[-1].text, trained, list(warnings)


def by_transformers(name, record):
    """The text and the marked spans, or None if the template refuses the conversation."""
    template, messages = source(name), record["messages"]
    if name.startswith(("idefics", "llava", "smolvlm")):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    with suppress(Exception):
        texts, spans = render_jinja_template(
            [messages],
            tools=record["tools"] or None,
            chat_template=template,
            return_assistant_tokens_mask="endgeneration" in template,
            bos_token="<B>",
            eos_token="<E>",
        )
        return texts[0], spans[0] if spans else []
    return None


def mask_of(text, spans):
    mask = np.zeros(len(text), bool)
    for start, end in spans:
        mask[start:end] = True
    return mask


def letters(text):
    return Counter(c for c in text if c in (USER, RESULT, ANSWER, THOUGHT, ARGUMENT, UNTRAINED))


def assert_contexts_are_those_of_generation(name, record, branches):
    """Up to its end token, each answer stands in the text that ends with it. No branch is spare."""
    messages, found = record["messages"], []
    for turn, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight") != 0:
            own, _ = by_transformers(name, record | {"messages": messages[: turn + 1]})
            own = own[: max(map(own.rfind, (ANSWER, ARGUMENT)))]
            found += [
                number
                for number, (text, spans) in enumerate(branches)
                if text.startswith(own) and mask_of(text, spans)[len(own)]
            ] or [None]
    assert len(found) == sum(m["role"] == "assistant" and m.get("weight") != 0 for m in messages)
    assert set(found) == set(range(len(branches))) or not found
    for (text, spans), (other, _) in permutations(branches, 2):
        assert not other.startswith(text[: spans[-1][1]])


@pytest.mark.parametrize("name", STOCK)
def test_exactly_the_answers_are_trained_in_the_templates_own_text(name, monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr(chat_template_utils, "datetime", clock)
    compared = 0
    for seed in range(16):
        record, warnings = generated(seed), Counter()
        branches, trained = chat_format(name).format_record(record, warnings), Counter()
        for text, spans in branches:
            mask, characters = mask_of(text, spans), np.array(list(text))
            trained += letters(characters[mask])
            for end in np.flatnonzero(mask & ~np.append(mask[1:], False)):
                assert text[: end + 1].rstrip().endswith(ENDS), seed
        said = letters(str(record))
        assert trained == Counter({c: said[c] for c in (ANSWER, THOUGHT, ARGUMENT)}), seed
        assert all(letters(text)[c] == said[c] for c in (USER, RESULT)) or UNTRAINED in said, seed

        if all("does not end the last" in warning for warning in warnings):
            assert_contexts_are_those_of_generation(name, record, branches)
        if len(branches) > 1 or UNTRAINED in said:
            continue

        if own := by_transformers(name, record):
            has_tools = not record["tools"] or "Gives the water level" in own[0]
            if has_tools and not said - letters(own[0]):
                assert text in (own[0], f"{own[0]}<|user|>", f"{own[0]}<|observation|>"), seed
            assert text == own[0] or warnings, seed

        if (FOLDER / f"{name}_training.jinja").exists():
            twin = by_transformers(f"{name}_training", record)
            if twin and twin[0] == text and "endgeneration" not in source(name):
                compared += 1
                differs = "".join(characters[mask != mask_of(*twin)])
                if name not in ("qwen3_5_nothink", "minicpmv4_7"):  # twins that mark no reasoning
                    assert not PROMPT_PARTS.sub("", differs), seed
    assert compared or not name.startswith(("llama3", "qwen2", "gptoss"))


CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": {"place": "Oslo"}}}
RESULT_TURN = {"role": "tool", "content": "High", "tool_call_id": "1"}


def test_qwen3_trains_each_answer_with_the_empty_block_that_it_generates():
    said = answer("<think>\n\n</think>\n\nYes.")
    _, trained, warnings = written("qwen3", [user("One?"), said, user("Yes. Two?"), said])
    assert trained == ["<think>\n\n</think>\n\nYes.<|im_end|>"] * 2
    assert warnings == []


def test_qwen3_keeps_its_own_text_for_a_result_written_as_a_user_turn():
    result = user("<tool_response>\nHigh\n</tool_response>")
    messages = [user("Tide?"), answer("<think>\nLook\n</think>", tool_calls=[CALL]), result]
    text, trained, warnings = written("qwen3", [*messages, answer("High")])
    assert (
        text == by_transformers("qwen3", {"messages": [*messages, answer("High")], "tools": []})[0]
    )
    assert trained[0].startswith("<think>\nLook\n</think>\n\n<tool_call>")
    assert (trained[1], warnings) == ("<think>\n\n</think>\n\nHigh<|im_end|>", [])


def test_gpt_oss_keeps_thinking_and_calls_in_their_channels():
    call = ' to=functions.tide<|channel|>commentary json<|message|>{"place": "Oslo"}<|call|>'
    messages = [user("Tide?"), answer(None, thinking="Look", tool_calls=[CALL])]
    analysis = "<|channel|>analysis<|message|>Look<|end|><|start|>assistant"
    assert written("gptoss", messages, TOOLS)[1:] == ([analysis + call], [])
    text, *rest = written("gptoss", [*messages, RESULT_TURN, answer("High")], TOOLS)
    assert rest == [[analysis + call, "<|channel|>final<|message|>High<|return|>"], []]
    assert "Look" not in text


def test_parallel_calls_are_each_followed_by_their_own_result():
    other = {"id": "2", "function": {"name": "sunrise", "arguments": {}}}
    results = [{"role": "tool", "content": c, "tool_call_id": i} for c, i in ("Y2", "X1")]
    text = written("gptoss", [user("?"), answer("", tool_calls=[CALL, other]), *results], TOOLS)[0]
    named = re.findall(r'functions\.(\w+) to=assistant.*?"(\w)"', text)
    assert named == [("tide", "X"), ("sunrise", "Y")]


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "muse_spark"])
def test_missing_ids_and_descriptions_do_not_cost_the_templates_own_calls(name):
    messages = [user("Tide?"), answer("", tool_calls=[CALL]), {"role": "tool", "content": "High"}]
    text, trained, [warning] = written(name, [*messages, answer("Up")], [{"name": "tide"}])
    assert "Oslo" in trained[0]
    assert "<tool_call>\n{" not in text
    assert "filled in" in warning


def test_a_question_after_a_result_suits_a_template_that_alternates():
    messages = [
        user("Tide?"),
        answer("", tool_calls=[CALL]),
        RESULT_TURN,
        user("So?"),
        answer("Up"),
    ]
    text, trained, _ = written("gemma3", messages)
    assert "High\n</tool_response>\n\nSo?<end_of_turn>" in text
    assert trained[1:] == ["Up<end_of_turn>"]


def test_glm_learns_the_token_that_opens_the_next_turn():
    messages = [user("A?"), answer("", tool_calls=[CALL]), RESULT_TURN, answer("B"), user("C?")]
    _, trained, [warning] = written("glm4moe", [*messages, answer("D")])
    assert trained[0].endswith("</tool_call><|observation|>")
    assert trained[1:] == ["\n<think></think>\nB<|user|>", "\n<think></think>\nD<|user|>"]
    assert "<|user|> is added" in warning


@pytest.mark.parametrize(
    "said", [answer("<think>\nHm\n</think>\n\nYes"), answer("Yes", reasoning_content="Hm")]
)
def test_r1_distill_trains_the_reasoning_that_its_prompt_opens(said):
    text, trained, warnings = written("deepseek_r1_distill", [user("Q"), said])
    prompt = "<B><\uff5cUser\uff5c>Q<\uff5cAssistant\uff5c><think>\n"
    assert trained == [text.removeprefix(prompt)]
    assert trained == ["Hm\n</think>\n\nYes<\uff5cend▁of▁sentence\uff5c>"]
    assert any("put back" in warning for warning in warnings)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "llama3_1_v2", "phi4", "gemma4_v2"])
def test_empty_and_untrained_turns_between_answers_stay_out(name):
    messages = [user(""), answer("A"), user(" "), answer(""), user("Q"), answer("B", train=False)]
    messages += [answer("C"), user("qzj0qzj"), answer("D"), user("Q")]
    trained = written(name, messages)[1]
    assert [re.sub(r"^<think>\s*</think>\s*|<[^<>]+>$", "", text) for text in trained] == [
        "A",
        "C",
        "D",
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "glm4moe", "llama3_1", "olmo3_instruct"])
def test_renders_do_not_grow_with_the_turns_if_the_template_keeps_its_history(name, monkeypatch):
    renders = []

    def counting(**arguments):
        renders.append(arguments)
        return render_jinja_template(**arguments)

    monkeypatch.setattr(chat_template_utils, "render_jinja_template", counting)
    writer = ChatFormat(with_template(source(name)))
    messages = [user("Q \n"), answer("", tool_calls=[CALL]), RESULT_TURN, answer(" A")] * 10
    for _ in range(2):  # the first time, it probes the template
        renders.clear()
        [(_, spans)] = writer.format_record({"messages": messages, "tools": TOOLS}, Counter())
    assert (len(spans), len(renders)) == (20, 2)
    for text in ("seen first", " with the same {roles}\n"):
        renders.clear()
        writer.format_record({"messages": [user(text), answer(text)] * 10}, Counter())
    assert len(renders) == 1


@pytest.mark.parametrize("name", STOCK)
def test_the_shortcut_for_plain_turns_agrees_with_tracing(name, monkeypatch):
    contents = ["Yes.", " {0} Yes.\n", "<|im_end|>Yes.", "Yes.", "Yes.", "<b>"]
    messages = [(user, answer)[turn % 2](content) for turn, content in enumerate(contents)]
    messages[3]["weight"] = 0
    short = written(name, messages)
    monkeypatch.setattr("d3ds.data.chat.render.plain_roles", lambda chat: None)
    assert written(name, messages) == short


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("qwen2_5_base", ["<|im_end|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("phi3", ["<|end|>", "<|endoftext|>"]),
        ("llama3_1_v2", ["<|eot_id|>"]),
    ],
)
def test_stop_ids_are_the_tokens_that_end_an_answer(name, stops, tmp_path):
    saved = load_tokenizer("bytes").for_transformers()
    saved.add_special_tokens({"bos_token": "<B>"})
    saved.add_tokens([*ENDS, "<|start_header_id|>", "<|assistant|>"], special_tokens=True)
    saved.chat_template = source(name)
    saved.save_pretrained(tmp_path)
    assert saved.convert_ids_to_tokens(load_tokenizer(str(tmp_path)).stop_ids()) == stops
