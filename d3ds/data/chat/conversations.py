"""Parses an SFT record into the messages and tools that chat templates take."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from d3ds.data.chat.flags import rejecting_flag
from d3ds.data.chat.turns import (
    ROLES,
    Message,
    messages_of,
    objects_in,
    speaker_of,
    text_in,
    tools_in,
)
from d3ds.data.chat.unread import is_quoted, refuse_unread, unread_content
from d3ds.data.fields import (
    OPTIONS_FIELD,
    PREFERENCES,
    REASONING_FIELDS,
    SYSTEM_FIELDS,
    TOOL_FIELDS,
    is_material,
    shape_among,
)
from d3ds.data.readers.records import (
    BrokenRecord,
    Record,
    is_missing,
    kind_of,
    unpacked,
    with_plain_names,
)

_RESERVED_OPTIONS = {"messages", "chat_template", "add_generation_prompt", "continue_final_message"}
_RESERVED_OPTIONS |= {"bos_token", "eos_token"}  # they would move the ends of turns
_A_TURN = re.compile(rf"""(["'])(role|from)\1\s*:\s*\1({"|".join(ROLES)})\1""", re.IGNORECASE)
_THEN_PROSE = re.compile(r"""["']\s*\}\s*\]?\s*[^\s\0,{}\]]""")


@dataclass
class Conversation:
    """The input of a chat template."""

    messages: list[Message]
    """Each message has `role` and `content`. One with `weight: 0` is not trained on."""
    tools: list[dict[str, Any]]
    options: dict[str, Any] = field(default_factory=dict)
    """The record's `chat_template_kwargs`, which become variables of the template."""

    def copy(self) -> "Conversation":
        return Conversation(list(map(dict, self.messages)), list(self.tools), self.options)

    def add_tools(self, value: Any) -> None:
        self.tools += [tool for tool in tools_in(value) if tool not in self.tools]


def conversation_of(record: Record, warnings: Counter[str] | None = None) -> Conversation:
    """Parse a record. Raises `BrokenRecord` if a part of it would be lost."""
    fields = with_plain_names(record)
    if (shape := shape_among(fields)) is None:
        names = ", ".join(map(repr, fields)) or "none"
        raise BrokenRecord(f"this is not a whole conversation (its fields with a value: {names})")
    if shape in PREFERENCES:
        raise _preference_error(*shape)
    messages, read = _turns_or_pair(fields, *shape)
    for name in reversed(SYSTEM_FIELDS):
        system = name in fields and text_in(fields[name] or "", name)
        if system and (messages[0]["role"], messages[0]["content"]) != ("system", system):
            messages.insert(0, {"role": "system", "content": system})
    chat = Conversation(messages, [], _options(fields.get(OPTIONS_FIELD)))
    for value in filter(None, (*map(fields.get, TOOL_FIELDS), chat.options.pop("tools", None))):
        chat.add_tools(value)
    _check_nothing_is_lost(fields, read, messages)
    if flag := rejecting_flag(fields, is_chat=True):
        chat.messages = [message | {"weight": 0} for message in messages]
        if warnings is not None:
            is_kto = flag in ("label", "kto_tag")
            cause = ", which marks a bad answer in KTO's preference data" if is_kto else ""
            warnings[f"'{flag}' is false or 0{cause}, so nothing is trained on"] += 1
    return chat


def _turns_or_pair(fields: Record, first: str, answer: str = "") -> tuple[list[Message], set[str]]:
    """Return the messages of a shape, and the names of the fields that were read for them."""
    if not answer:
        return _messages(objects_in(fields[first], first), first), {first}
    read = {first, answer}
    if context := _turns_in(fields[first], first):  # only the answer is trained on
        messages = [message | {"weight": 0} for message in _messages(context, first)]
    else:
        pieces = (text_in(fields.get(name), name) for name in (first, "input", "context"))
        question = {"role": "user", "content": "\n\n".join(filter(None, pieces))}
        messages = [*_history(unpacked(fields.get("history") or [])), question]
        read |= {"input", "context", "history"}
    answer_turns = _turns_in(fields[answer], answer)
    # A prompt may well ask for a conversation in JSON. That answer opens with another's turn.
    is_same_type = context and isinstance(fields[first], str) == isinstance(fields[answer], str)
    if answer_turns and (is_same_type or ROLES.get(speaker_of(answer_turns[0])) == "assistant"):
        return messages + _messages(answer_turns, answer), read
    if not isinstance(content := fields[answer], list):
        content = text_in(content, answer)
    turn = {"role": "assistant", "content": content}
    for name in fields.keys() & REASONING_FIELDS:
        if not is_quoted(fields[name], str(content)):  # the answer may have it in <think> tags
            turn[name] = fields[name]
    return messages + messages_of(turn), {*read, *REASONING_FIELDS}


def _messages(turns: list[Record], name: str) -> list[Message]:
    if not turns:
        raise BrokenRecord(f"'{name}' is empty")
    return [message for turn in turns for message in messages_of(with_plain_names(turn))]


def _turns_in(value: Any, name: str) -> list[Record]:
    """Return the turns that a prompt or an answer holds, also as JSON. Plain text has none."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return []
    items = unpacked(value)
    if isinstance(items, str) and _A_TURN.search(items) and not _THEN_PROSE.search(items):
        raise BrokenRecord(f"'{name}' looks like turns, but is not valid JSON or Python")
    items = items if isinstance(items, list) else [items]
    if not all(isinstance(item, dict) for item in items):
        return []
    turns = list(map(with_plain_names, items))
    # JSON in a text may have a `role` for another reason, as a table of users does.
    for turn in turns:
        is_known = speaker_of(turn) in ROLES and turn.keys() & {"value", "tool_calls"}
        if is_known or turn.keys() >= {"role", "content"}:
            return turns
    return []


def _history(pairs: Any) -> list[Message]:
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise BrokenRecord("'history' is not a list of [prompt, answer] pairs")
    return [
        {"role": role, "content": text_in(content, "history")}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _options(value: Any) -> Record:
    if not isinstance(options := unpacked(value) or {}, dict):
        raise BrokenRecord(f"'{OPTIONS_FIELD}' is {kind_of(options)}, not an object")
    if reserved := options.keys() & _RESERVED_OPTIONS:
        raise BrokenRecord(f"'{OPTIONS_FIELD}' cannot set '{min(reserved)}'. Remove it")
    return {name: item for name, item in options.items() if not is_missing(item)}


def _check_nothing_is_lost(fields: Record, read: set[str], messages: list[Message]) -> None:
    others = {name: fields[name] for name in fields.keys() - read - {*SYSTEM_FIELDS}}
    unread = unread_content(others, messages)
    for chosen, rejected in PREFERENCES:
        if chosen in unread and rejected in fields:
            raise _preference_error(chosen, rejected)
    if len(read) == 1 and messages[-1]["role"] == "assistant":
        # Beside whole turns, another prompt or answer is what the turns were made from.
        unread = list(filter(is_material, unread))
    elif "answer" not in read:  # the bare result of a worked solution is kept for graders
        unread = [name for name in unread if not name.endswith("answer")]
    instruction = fields.get("instruction") if "instruction" in read else None
    if instruction and "prompt" in unread and is_quoted(instruction, str(fields["prompt"])):
        unread.remove("prompt")  # it is the same instruction, in another trainer's template
    refuse_unread(unread)


def _preference_error(chosen: str, rejected: str) -> BrokenRecord:
    return BrokenRecord(
        f"this is preference data ('{chosen}' and '{rejected}'), and d3ds has no preference loss "
        f"such as DPO. To fine-tune on the better answers, remove '{rejected}' and rename "
        f"'{chosen}' to 'completion', or to 'messages' if it holds the whole conversation"
    )
