"""Runs a chat template, and learns from probes what input it takes and how it ends answers."""

import json
import re
from collections.abc import Container
from contextlib import suppress
from datetime import datetime
from functools import cache
from os.path import commonprefix
from typing import Any

from d3ds.data.chat.conversations import Conversation
from d3ds.data.chat.probes import ANSWER, ARGUMENT, MARK, QUESTION, REASONING, RESULT, probe
from d3ds.data.chat.turns import Message, as_json
from d3ds.data.readers.records import BrokenRecord

Span = tuple[int, int]
"""The start and the end of a run of characters."""

KEPT_THINK_END = "<\ue000think>"
"""This text of the same length replaces `</think>` while a template that would cut there runs."""
_TAG = re.compile(r"<[^<>\s]+>")
_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_NAME = re.compile(r"""(?<=[\w\]]\.)\w+|(?<=["'])\w+(?=["'])""")
_FIXED_DAY = datetime(2025, 1, 1)


class ChatTemplate:
    """A Jinja chat template, rendered as transformers renders it.

    `variables` are the special tokens and any options. `tokens` are the tokenizer's added tokens.
    Raises `BrokenRecord` if the template cannot write a question and its answer.
    """

    def __init__(
        self, source: str | dict[str, str], variables: dict[str, Any], tokens: Container[str]
    ) -> None:
        named = {"default": source} if isinstance(source, str) else source
        self._sources = {name: _with_fixed_date(text) for name, text in named.items()}
        self.source = "\n".join(named.values())
        self.names = set(_NAME.findall(self.source))
        """The words that the source uses as keys, attributes or strings, such as roles."""
        self._variables, self._eos = variables, variables["eos_token"]
        self.writes_tools = cache(self._writes_tools)
        self._content_as_parts = self._arguments_as_json = self._reasoning_as_part = False
        self.adds_eos = False
        """Whether the EOS is added to each answer, because the template ends none with a token."""
        self._choose_input_form()
        self._learn_answer_end()
        if not any(token in tokens for token in self._stop_tokens()):
            self.adds_eos = True
            self._learn_answer_end()
        with suppress(BrokenRecord):  # not every template writes calls
            self._learn_call_end()
        self.stop_tokens = self._stop_tokens()

    def render(self, chat: Conversation, *, prompt: bool = False) -> str:
        return self._run(chat, prompt=prompt, markers=False)[0]

    def render_with_markers(self, chat: Conversation) -> tuple[str, list[Span]]:
        """Return the text, and the spans of any `{% generation %}` blocks."""
        return self._run(chat, prompt=False, markers=True)

    def writes(self, chat: Conversation) -> bool:
        """Whether the `MARK` in a probe reaches the text."""
        try:
            return MARK in self.render(chat)
        except BrokenRecord:
            return False

    def _stop_tokens(self) -> list[str]:
        """Return the tokens at which generation should stop, less any that also ends reasoning."""
        inside = ""
        with suppress(BrokenRecord):
            inside = self._after_mark(REASONING).partition(ANSWER["content"])[0]
        tokens = [*self.end_tokens, self.trailer.strip()]
        return [token for token in dict.fromkeys(tokens) if token not in inside]

    def missing_end(self, chat: Conversation) -> str:
        """Return the token to add to a last answer, if only the next turn would end it (GLM)."""
        last = chat.messages[-1]
        if last["role"] != "assistant" or last.get("weight") == 0:
            return ""
        if last.get("tool_calls"):
            return self._missing_call_end
        return self._missing_end if last["content"].strip() or "reasoning_content" in last else ""

    def as_generated(self, text: str) -> tuple[str, ...]:
        """Return `text` through its last end token, and the same with each other stop token."""
        start, token = max(((text.rfind(end), end) for end in self.end_tokens), default=(-1, ""))
        if start < 0:
            return (text,)
        return tuple(text[:start] + end for end in {token, *self.stop_tokens})

    def _run(self, chat: Conversation, *, prompt: bool, markers: bool) -> tuple[str, list[Span]]:
        # apply_chat_template, which calls this, does not return the spans of generation markers.
        from transformers.utils.chat_template_utils import render_jinja_template

        messages = list(map(self._as_input, chat.messages))
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        markers = markers and bool(_GENERATION_MARKER.search(self._sources[name]))
        try:
            texts, spans = render_jinja_template(
                conversations=[messages],
                tools=chat.tools or None,
                chat_template=self._sources[name],
                return_assistant_tokens_mask=markers,
                add_generation_prompt=prompt,
                **self._variables | chat.options,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BrokenRecord(f"the chat template fails on the conversation: {error}") from None
        return texts[0].replace(KEPT_THINK_END, "</think>"), spans[0] if markers else []

    def _as_input(self, message: Message) -> Message:
        if self.adds_eos and message["role"] == "assistant":
            if "tool_calls" in message:  # then they are written as text, before the EOS
                raise BrokenRecord("the chat template has no token that ends a tool call")
            message = message | {"content": message["content"] + self._eos}
        if self._reasoning_as_part and "reasoning_content" in message:
            message = dict(message)
            thought = {"type": "thinking", "thinking": message.pop("reasoning_content")}
            message["content"] = [thought, {"type": "text", "text": message["content"]}]
        elif self._content_as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._arguments_as_json and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_json_arguments, message["tool_calls"]))}
        return message

    def _writes_tools(self, role: str, key: str, as_text: bool) -> bool:
        """Whether the template writes the tools that a turn holds under `key`."""
        tools = probe(tool=MARK).tools
        turn = {"role": role, "content": "Use it.", key: as_json(tools) if as_text else tools}
        return self.writes(probe(turn, *[QUESTION] * (role != "user"), ANSWER))

    def _choose_input_form(self) -> None:
        """Find out whether content or reasoning must be a list of parts, and arguments JSON."""
        self._content_as_parts = not self.writes(probe(QUESTION, ANSWER | {"content": MARK}))
        self._arguments_as_json = not self.writes(ARGUMENT)
        if "thinking" in self.names and not self.writes(REASONING):
            self._reasoning_as_part = True
            # A template that takes no parts may print the list as Python does.
            if not self.writes(REASONING) or f"'{MARK}'" in self.render(REASONING):
                self._reasoning_as_part = False

    def _after_mark(self, chat: Conversation) -> str:
        _, found, after = self.render(chat).partition(MARK)
        if not found:
            raise BrokenRecord("its chat template leaves out the assistant's answers")
        return after

    def _learn_answer_end(self) -> None:
        """Find the end token, by comparing what follows a last answer and an earlier one."""
        said = ANSWER | {"content": MARK}
        at_the_end = self._after_mark(probe(QUESTION, said))
        before_question = self._after_mark(probe(QUESTION, said, QUESTION))
        self.next_turn = before_question.partition(QUESTION["content"])[0]
        """The text between an answer and the next question."""
        self.trailer = ""
        """An end-of-text token that follows the end token of a last answer (Phi-3)."""
        self._missing_end = self._missing_call_end = ""
        closing = at_the_end[: shared_length(at_the_end, self.next_turn)].rstrip()
        rest, tags = at_the_end[len(closing) :].strip(), _TAG.findall(closing)
        if self._eos in closing:
            self.end_tokens = [self._eos]
            """An answer ends at the first of these tokens after its last word."""
        elif len(tags) > 1 and rest and rest != self._eos:
            self.end_tokens = [tags[-2]]  # the last tag opens a generation prompt that is always on
        elif closing:
            self.end_tokens = [tags[-1] if tags else closing.strip()]
            prompted = self.render(probe(QUESTION), prompt=True)
            if rest == self._eos or (_TAG.fullmatch(rest) and rest not in prompted):
                self.trailer = at_the_end[len(closing) :].rstrip()
        else:
            self.end_tokens = _opening_tags(at_the_end, self.next_turn)
            if rest == self._eos and rest not in self.end_tokens:
                self.end_tokens.append(rest)
            if self.end_tokens and not rest:
                self._missing_end = self._missing_call_end = self.end_tokens[0]

    def _learn_call_end(self) -> None:
        at_the_end = self._after_mark(ARGUMENT)
        if any(token in at_the_end for token in self.end_tokens):
            return
        if self._missing_end:
            answered = self._after_mark(probe(*ARGUMENT.messages, RESULT, tool="tool"))
            for tag in _opening_tags(answered.removeprefix(at_the_end)):
                self._missing_call_end = tag
                self.end_tokens.append(tag)
        elif self.end_tokens:
            self.end_tokens += _TAG.findall(at_the_end)[-1:]


def shared_length(one: str, other: str) -> int:
    """Return the length of the texts' common prefix, which never ends inside a <tag>."""
    length = len(commonprefix([one, other]))  # noqa: RUF071, these are not paths
    tag = _TAG.match(one, max(one.rfind("<", 0, length), 0))
    return tag.start() if tag and tag.start() < length < tag.end() else length


def _opening_tags(*texts: str) -> list[str]:
    return [tag[0] for text in texts if (tag := _TAG.match(text.lstrip()))]


def _json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = as_json(arguments)
    return {"type": "function"} | call | {"function": call["function"] | {"arguments": arguments}}


def _with_fixed_date(source: str) -> str:
    """Fix the template's date, or tokens that are made again tomorrow would be other data."""
    return _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), source)
