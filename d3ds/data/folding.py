"""Rewrites of a conversation for a chat template that would ignore or refuse a part of it.

Each one moves that part into the text of a message, which every template keeps.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from d3ds.data.conversations import Conversation, Message

MARK = "d3dsMark"
KEPT_THINK_END = "</\ue000hink>"
"""Stands in for `</think>`, at the same length, while a template that would cut there runs."""


@dataclass(frozen=True)
class Fold:
    apply: Callable[[Conversation], Conversation]
    probe: Conversation
    """A template needs the fold if it does not write out the `MARK` in this."""


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))


def _fold_reasoning(chat: Conversation) -> Conversation:
    messages = [dict(message) for message in chat.messages]
    for message in messages:
        if thought := message.pop("reasoning_content", None):
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
    return replace(chat, messages=messages)


def _fold_calls(chat: Conversation) -> Conversation:
    messages = [dict(message) for message in chat.messages]
    for message in messages:
        for call in message.pop("tool_calls", ()):
            block = f"<tool_call>\n{_json(call['function'])}\n</tool_call>"
            message["content"] = _joined("\n", message["content"], block)
    return replace(chat, messages=messages)


def _fold_results(chat: Conversation) -> Conversation:
    messages: list[Message] = []
    for message in chat.messages:
        if message["role"] == "tool":
            block = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier = messages.pop()["content"] if _ends_with_user(messages) else ""
            message = {"role": "user", "content": _joined("\n", earlier, block)}
        messages.append(message)
    return replace(chat, messages=messages)


def _ends_with_user(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "user"


def _fold_tools(chat: Conversation) -> Conversation:
    if not chat.tools:
        return chat
    listing = _joined("\n", "Tools:", *map(_json, chat.tools))
    has_system = chat.messages[0]["role"] == "system"
    system = _joined("\n\n", chat.messages[0]["content"] if has_system else "", listing)
    return Conversation([{"role": "system", "content": system}, *chat.messages[has_system:]], [])


def _fold_system(chat: Conversation) -> Conversation:
    if [message["role"] for message in chat.messages[:2]] != ["system", "user"]:
        return chat
    system, user, *rest = chat.messages
    content = _joined("\n\n", system["content"], user["content"])
    return replace(chat, messages=[user | {"content": content}, *rest])


def probe(*messages: Message, tool: str | None = None) -> Conversation:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": tool, "description": "A tool.", "parameters": parameters}
    tools = [{"type": "function", "function": function}] if tool else []
    return Conversation(list(messages), tools)


def _calling(argument: str) -> Message:
    function = {"name": "tool", "arguments": {"x": argument}}
    call = {"id": "123456789", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
CALL = _calling(MARK)
RESULT = {"role": "tool", "content": "Fine.", "name": "tool", "tool_call_id": "123456789"}

REASONING = Fold(_fold_reasoning, probe(QUESTION, ANSWER | {"reasoning_content": MARK}))
CALLS = Fold(_fold_calls, probe(QUESTION, _calling(MARK), tool="tool"))
RESULTS = Fold(
    _fold_results, probe(QUESTION, _calling("y"), RESULT | {"content": MARK}, ANSWER, tool="tool")
)
TOOLS = Fold(_fold_tools, probe(QUESTION, ANSWER, tool=MARK))
SYSTEM = Fold(_fold_system, probe({"role": "system", "content": MARK}, QUESTION, ANSWER))
FOLDS = (REASONING, CALLS, RESULTS, TOOLS, SYSTEM)
"""In the order in which they apply: the tools go into the system message before that moves."""
