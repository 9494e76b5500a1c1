"""Fallbacks for a chat template that would ignore or refuse a part of a conversation.

Each moves that part to where the template keeps it, mostly into the text of a message.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from d3ds.data.chat import probes
from d3ds.data.chat.conversations import Conversation
from d3ds.data.chat.probes import ANSWER, CALL, MARK, QUESTION, RESULT, SYSTEM, calling, probe
from d3ds.data.chat.template import KEPT_THINK_END, ChatTemplate
from d3ds.data.chat.turns import Message, as_json

_SYSTEM_ROLES = ("system", "developer")


class Fallback(NamedTuple):
    """A rewrite, which a template needs if it does not write the `MARK` in `probe`."""

    rewrite: Callable[[Conversation], None]
    """This changes the conversation in place."""
    probe: Conversation
    warning: str


def attempts_for(template: ChatTemplate) -> list[list[Fallback]]:
    """List the fallbacks of each attempt: none, the needed ones, and all tool use as text too."""
    needed: list[Fallback] = []
    for fallback in _FALLBACKS:
        if not template.writes(rewritten(fallback.probe, needed)[0]):
            needed.append(fallback)
    as_text = (_list_tools, _calls_as_text, _results_as_text)
    return [[], needed, [f for f in _FALLBACKS if f in needed or f.rewrite in as_text]]


def rewritten(chat: Conversation, fallbacks: Iterable[Fallback]) -> tuple[Conversation, list[str]]:
    """Apply the fallbacks to a copy. Also return a warning for each one that changed it."""
    notes = []
    for fallback in fallbacks:
        before, chat = chat, chat.copy()
        fallback.rewrite(chat)
        if chat != before:
            notes.append(f"the chat template cannot write {fallback.warning}")
    return chat, notes


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))


def _pop_matching(items: list[Message], key: str, wanted: str | None) -> Message:
    """Remove and return the call or result that has the id, or else the first one."""
    ids = [item.get(key) for item in items]
    return items.pop(ids.index(wanted) if wanted in ids else 0)


def _list_tools(chat: Conversation) -> None:
    if chat.tools:
        listing = _joined("\n", "Tools:", *map(as_json, chat.tools))
        if chat.messages[0]["role"] not in _SYSTEM_ROLES:
            chat.messages.insert(0, {"role": "system", "content": ""})
        chat.messages[0]["content"] = _joined("\n\n", chat.messages[0]["content"], listing)
        chat.tools = []


def _join_turns(chat: Conversation, *, roles: tuple[str, ...]) -> None:
    given, chat.messages = chat.messages, []
    for message in given:
        if chat.messages and chat.messages[-1]["role"] in roles and message["role"] in roles:
            earlier = chat.messages.pop()
            content = _joined("\n\n", earlier["content"], message["content"])
            message = message | earlier | {"content": content}
        chat.messages.append(message)


def _system_into_question(chat: Conversation) -> None:
    if [message["role"] for message in chat.messages[:2]] == ["system", "user"]:
        system, user = chat.messages[:2]
        content = _joined("\n\n", system["content"], user["content"])
        chat.messages[:2] = [system | user | {"content": content}]


def _calls_as_text(chat: Conversation) -> None:
    for message in chat.messages:
        for call in message.pop("tool_calls", ()):
            block = f"<tool_call>\n{as_json(call['function'])}\n</tool_call>"
            message["content"] = _joined("\n", message["content"], block)


def _separate_calls(chat: Conversation) -> None:
    """Give each call a turn of its own, followed by its result."""
    waiting, chat.messages = chat.messages[::-1], []
    while waiting:
        message = waiting.pop()
        if len(message.get("tool_calls", ())) < 2:
            chat.messages.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        for call in message["tool_calls"]:
            chat.messages.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": "", "weight": message.get("weight", 1)}
            if results:
                chat.messages.append(_pop_matching(results, "tool_call_id", call.get("id")))
        chat.messages += results


def _results_as_text(chat: Conversation) -> None:
    given, chat.messages = chat.messages, []
    for message in given:
        if message["role"] == "tool":
            block = f"<tool_response>\n{message['content']}\n</tool_response>"
            follows_user = bool(chat.messages) and chat.messages[-1]["role"] == "user"
            earlier = chat.messages.pop() if follows_user else {"content": ""}
            content = _joined("\n", earlier["content"], block)
            message = message | earlier | {"role": "user", "content": content}
            message = {k: v for k, v in message.items() if k not in ("name", "tool_call_id")}
        chat.messages.append(message)


def _fill_in_tool_use(chat: Conversation) -> None:
    """Add missing ids, names and descriptions. Results are matched to calls by their order."""
    unanswered: list[Message] = []
    for turn, message in enumerate(chat.messages):
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                call | {"id": call.get("id") or f"{turn:06}{number:03}"}
                for number, call in enumerate(calls)
            ]
            unanswered = list(message["tool_calls"])
        elif message["role"] == "tool" and unanswered:
            call = _pop_matching(unanswered, "id", message.get("tool_call_id"))
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    chat.tools = [t | {"function": t["function"] | blank | t["function"]} for t in chat.tools]


def _reasoning_as_text(chat: Conversation, *, beside_calls: bool) -> None:
    for message in chat.messages:
        if message.get("reasoning_content") and ("tool_calls" in message) == beside_calls:
            thought = message.pop("reasoning_content")
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"


def _text_into_reasoning(chat: Conversation) -> None:
    for message in chat.messages:
        if message["content"] and "tool_calls" in message:
            thought = _joined("\n\n", message.get("reasoning_content", ""), message["content"])
            message.update(reasoning_content=thought, content="")


def _keep_think_blocks(chat: Conversation) -> None:
    for message in chat.messages:
        if message["role"] == "assistant":
            message["content"] = message["content"].replace("</think>", KEPT_THINK_END)


_THINK_TEXT = "reasoning, so it is written as <think> text"
_FALLBACKS = (
    Fallback(
        _list_tools,
        probe(QUESTION, ANSWER, tool=MARK),
        "the tools, so they are listed in the system message",
    ),
    Fallback(
        partial(_join_turns, roles=_SYSTEM_ROLES),
        probe(SYSTEM, SYSTEM | {"content": MARK}, QUESTION, ANSWER),
        "two system or developer turns in a row, so they are joined",
    ),
    Fallback(
        _system_into_question,
        probe(SYSTEM | {"content": MARK}, QUESTION, ANSWER),
        "the system message, so it opens the first user turn",
    ),
    Fallback(
        _calls_as_text,
        probes.ARGUMENT,
        "the tool calls as they are given, so they are written as <tool_call> text",
    ),
    Fallback(
        _separate_calls,
        probe(QUESTION, calling("y", MARK), tool="tool"),
        "several tool calls in one turn, so each gets a turn of its own",
    ),
    Fallback(
        _results_as_text,
        probe(QUESTION, CALL, RESULT | {"content": MARK}, ANSWER, tool="tool"),
        "the tool results as they are given, so they are written as <tool_response> in user turns",
    ),
    Fallback(
        _fill_in_tool_use,
        Conversation(
            [QUESTION, CALL, {"role": "tool", "content": MARK}, ANSWER],
            [{"type": "function", "function": {"name": "tool"}}],
        ),
        "tool use with no ids, names or descriptions, so the missing ones are filled in",
    ),
    Fallback(
        partial(_join_turns, roles=("user",)),
        probe(QUESTION, QUESTION | {"content": MARK}, ANSWER),
        "two user turns in a row, so they are joined",
    ),
    Fallback(partial(_reasoning_as_text, beside_calls=False), probes.REASONING, _THINK_TEXT),
    Fallback(partial(_reasoning_as_text, beside_calls=True), probes.CALL_REASONING, _THINK_TEXT),
    Fallback(
        _text_into_reasoning,
        probe(QUESTION, CALL | {"content": MARK, "reasoning_content": "So."}, tool="tool"),
        "the text beside a tool call, so it is added to the reasoning",
    ),
    Fallback(
        _keep_think_blocks,
        probes.THINK_BLOCK,
        "a <think> block, which it cuts off, so the block is put back",
    ),
)
"""The order matters: the tools go into the system message before that message moves."""
