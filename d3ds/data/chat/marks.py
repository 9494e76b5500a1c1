"""Traces where a chat template puts each string of a conversation.

Searching the text for a string finds the wrong position when an answer is repeated or quoted, and
none when the template escapes it. So a copy of the conversation gets a numbered mark at both ends
of each string, and is rendered too. If that text without its marks equals the real one, the marks
give the exact positions, and a missing mark shows what the template left out.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from d3ds.data.chat.conversations import Conversation
from d3ds.data.chat.template import KEPT_THINK_END, ChatTemplate
from d3ds.data.chat.turns import MESSAGE_KEYS, Message
from d3ds.data.fields import TOOL_FIELDS, names_content
from d3ds.data.readers.records import BrokenRecord, map_values

Kind = Literal["content", "reasoning", "think block", "call", "field", "tool", "option"]

_THINK_TAG = re.compile(r"(</?think>)")
_WORD = re.compile(r"<[^<>\s]+>|/\w+|(\w+)")


def is_switch(value: Any) -> bool:
    """Whether the value is a truth value, a number or one word, as in `reasoning_effort: high`."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"[\w./-]*", value, re.ASCII))
    return not isinstance(value, list | dict)


class MarkedString(NamedTuple):
    """The origin of one marked string. Tools and the template's options count as turn -1."""

    turn: int
    kind: Kind


@dataclass
class TurnSpan:
    """A span of the real text from the first to the last of consecutive marks of one turn."""

    turn: int
    is_answer: bool
    start: int
    end: int
    last_mark: str


class MarkedConversation:
    """A copy of a conversation with marks. They are alphanumeric, so no template escapes them.

    Some templates act on how a string begins or ends, as with `<tool_response>` or `/no_think`. For
    those, `inside` puts the marks around the first and the last plain word.
    """

    def __init__(self, chat: Conversation, *, inside: bool = False) -> None:
        self._inside = inside
        self._key = "vxk" if inside else "qzj"  # two keys, in case the text holds one of them
        self._pattern = re.compile(f"{self._key}([0-9]{{1,9}}){self._key}")
        self._strings: list[MarkedString] = []
        self.chat = Conversation(
            [self._message(turn, message) for turn, message in enumerate(chat.messages)],
            [self._tool(tool) for tool in chat.tools],
            self._prose(chat.options, -1, "option"),
        )

    def without_marks(self, text: str) -> str:
        return self._pattern.sub("", text)

    def trace(self, text: str) -> tuple[list[TurnSpan], list[MarkedString]]:
        """Return where the turns lie in `text` without its marks, and the strings that it lacks."""
        turns: list[TurnSpan] = []
        seen, removed = set(), 0
        for mark in self._pattern.finditer(text):
            number, position = int(mark[1]), mark.start() - removed
            removed += len(mark[0])
            if number // 2 >= len(self._strings):
                continue
            turn = self._strings[number // 2].turn
            is_answer = turn >= 0 and self.chat.messages[turn]["role"] == "assistant"
            if is_answer and number in seen:  # the name of a call, repeated above its result
                continue
            seen.add(number)
            if turns and turns[-1].turn == turn:
                turns[-1].end, turns[-1].last_mark = position, mark[0]
            else:
                turns.append(TurnSpan(turn, is_answer, position, position, mark[0]))
        lost = [
            p for n, p in enumerate(self._strings) if 2 * n not in seen or 2 * n + 1 not in seen
        ]
        return turns, lost

    def _message(self, turn: int, message: Message) -> Message:
        marked, content = dict(message), message["content"]
        tag = KEPT_THINK_END if KEPT_THINK_END in content else "</think>"
        if message["role"] == "assistant" and tag in content:
            # Templates cut an answer at these tags, and write or drop each side separately.
            thought, _, content = content.rpartition(tag)
            parts = _THINK_TAG.split(thought)
            parts[::2] = [self._text(part, turn, "think block") for part in parts[::2]]
            marked["content"] = "".join(parts) + tag + self._text(content, turn, "content")
        else:
            marked["content"] = self._text(content, turn, "content")
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._text(
                message["reasoning_content"], turn, "reasoning"
            )
        if "tool_calls" in message:
            marked["tool_calls"] = [
                call | {"function": self._values(call["function"], turn, "call")}
                for call in message["tool_calls"]
            ]
        for key in message.keys() - MESSAGE_KEYS:
            if key in TOOL_FIELDS or names_content(key):
                mark = self._text if isinstance(message[key], str) else self._prose
                marked[key] = mark(message[key], turn, "field")
        return marked

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"]
        # Templates compare and sort names, so a name is marked only for lack of a description.
        key = "description" if isinstance(function.get("description"), str) else "name"
        key = key if str(function[key]).strip() else "name"
        return tool | {"function": function | {key: self._text(str(function[key]), -1, "tool")}}

    def _values(self, value: Any, turn: int, kind: Kind) -> Any:
        return map_values(value, lambda v: self._text(v, turn, kind) if isinstance(v, str) else v)

    def _prose(self, value: Any, turn: int, kind: Kind) -> Any:
        """Mark all strings but single words, which templates compare rather than write."""
        return map_values(value, lambda v: v if is_switch(v) else self._text(v, turn, kind))

    def _text(self, text: str, turn: int, kind: Kind) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())  # templates may trim
        if not end:
            return text
        if self._inside and (words := [word for word in _WORD.finditer(text) if word[1]]):
            start, end = words[0].start(), words[-1].end()
        key, number = self._key, 2 * len(self._strings)
        self._strings.append(MarkedString(turn, kind))
        inner = f"{key}{number}{key}{text[start:end]}{key}{number + 1}{key}"
        return text[:start] + inner + text[end:]


def traced(
    template: ChatTemplate, chat: Conversation, text: str
) -> tuple[MarkedConversation, list[TurnSpan], list[MarkedString]]:
    """Return the marked conversation, its turns' spans in the real `text`, and its lost strings."""
    for inside in (False, True):
        marked = MarkedConversation(chat, inside=inside)
        marked_text = template.render(marked.chat)
        if marked.without_marks(marked_text) == text:
            return marked, *marked.trace(marked_text)
    raise BrokenRecord("the chat template rewrites the turns, so the answers cannot be found")
