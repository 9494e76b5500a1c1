"""SFT records of the usual shapes, as the messages and tools that chat templates take."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from d3ds.data.chat.flags import RECORD_FLAGS, rejecting_flag, turn_weight
from d3ds.data.chat.unread import content_fields
from d3ds.data.records import BrokenRecord, Record, kind_of, unpacked, with_plain_names

Message = dict[str, Any]
Weigh = Callable[[Record], Any]
"""Gives the `weight` of a turn, or None."""

_TURN_FIELDS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("problem", "solution"),
    ("question", "answer"),
    ("question", "response"),
)
SHAPES = (*((name,) for name in _TURN_FIELDS), *_PAIRS)
"""The fields that make a record a conversation. The first match counts."""
_SHAPE_FIELDS = {name for shape in SHAPES for name in shape}
_PAIR_FIELDS = ("input", "context", "history")
_SETTING_FIELDS = ("system", "system_prompt", "tools", "functions")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
OPTIONAL_FIELDS = (*_PAIR_FIELDS, *_SETTING_FIELDS, *RECORD_FLAGS)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


@dataclass(frozen=True)
class Conversation:
    """What a chat template is given."""

    messages: list[Message]
    """Each has `role` and `content`. One with `weight: 0` is not trained on."""
    tools: list[dict[str, Any]]


def shape_of(record: Record) -> tuple[str, ...] | None:
    names = set(with_plain_names(record))
    return next(filter(names.issuperset, SHAPES), None)


def conversation_of(record: Record, warnings: Counter[str] | None = None) -> Conversation:
    """The conversation in a record. What the record holds beyond that counts in `warnings`."""
    fields, unread, notes = with_plain_names(record), set[str](), []

    def weigh(turn: Record) -> float | None:
        unread.update(content_fields(turn).difference(_REASONING_FIELDS))
        is_answer = _ROLES[_speaker(turn)] == "assistant"
        return turn_weight(turn) if is_answer else None

    chat = parse_conversation(record, weigh)
    answers = [message for message in chat.messages if message["role"] == "assistant"]
    if unread := unread | _unread_fields(fields, chat):
        problem = f"these fields are not read: {', '.join(map(repr, sorted(unread)))}"
        advice = "To train on one, move it into the prompt or the answer"
        if not answers:
            raise BrokenRecord(f"the conversation has no answer, and {problem}. {advice}")
        notes.append(f"{problem}. {advice}")
    if flag := rejecting_flag(fields):
        notes.append(f"'{flag}' is false or 0, so nothing is trained on")
        for answer in answers:
            answer["weight"] = 0
    if any(answer.get("weight", 0) != 0 for answer in answers):
        notes.append("an answer's weight is neither 0 nor 1, and counts as 1")
    if warnings is not None:
        warnings.update(notes)
    return chat


def _unread_fields(fields: Record, chat: Conversation) -> set[str]:
    shape = shape_of(fields) or ()
    unread = content_fields(fields).difference(shape, _SETTING_FIELDS)
    if len(shape) == 2 and not isinstance(fields[shape[0]], list):
        unread.difference_update(_PAIR_FIELDS)
    # Data sets often repeat the prompt, or the final result of the answer, in a field of its own.
    repeated = {
        name
        for name in unread & _SHAPE_FIELDS
        if any(str(fields[name]).strip() in message["content"] for message in chat.messages)
    }
    return unread - repeated


def parse_conversation(record: Record, weigh: Weigh) -> Conversation:
    shape, fields = shape_of(record), with_plain_names(record)
    if shape is None:
        raise BrokenRecord(
            "unlike the records before it, this is not a whole conversation "
            f"(its fields: {', '.join(map(repr, fields)) or 'none'})"
        )
    if len(shape) == 1:
        messages = _turns(fields[shape[0]], shape[0], weigh)
    else:
        messages = _pair(fields, shape[0], shape[1], weigh)
    if system := fields.get("system") or fields.get("system_prompt"):
        opening = _say("system", system)
        messages = messages if messages[0] == opening else [opening, *messages]
    tools = _objects(fields.get("tools") or fields.get("functions"), "tools")
    return Conversation(messages, [_as_function(tool) for tool in tools])


def _turns(value: Any, name: str, weigh: Weigh) -> list[Message]:
    if not (turns := _objects(value, name)):
        raise BrokenRecord(f"'{name}' is empty")
    return [_message(with_plain_names(turn), weigh) for turn in turns]


def _pair(fields: Record, prompt: str, answer: str, weigh: Weigh) -> list[Message]:
    if isinstance(fields[prompt], list):  # both are turns, and only the second are trained on
        context = [turn | {"weight": 0} for turn in _turns(fields[prompt], prompt, weigh)]
        if isinstance(fields[answer], list):
            return context + _turns(fields[answer], answer, weigh)
        return [*context, _say("assistant", fields[answer], answer)]
    pieces = (_text(fields.get(name), name) for name in (prompt, "input", "context"))
    return [
        *_history(unpacked(fields.get("history") or [])),
        _say("user", "\n\n".join(filter(None, pieces))),
        _say("assistant", fields[answer], answer),
    ]


def _history(pairs: Any) -> list[Message]:
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise BrokenRecord("'history' is not a list of [prompt, answer] pairs")
    return [
        turn for asked, said in pairs for turn in (_say("user", asked), _say("assistant", said))
    ]


def _speaker(turn: Record) -> str:
    return str(turn.get("role", turn.get("from", ""))).strip().lower()


def _message(turn: Record, weigh: Weigh) -> Message:
    speaker = _speaker(turn)
    if speaker not in _ROLES:
        raise BrokenRecord(f"a turn has the role '{speaker}', not system, user, assistant or tool")
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    if content is None and not calls:
        raise BrokenRecord(f"a turn of '{speaker}' has no content")
    if speaker in ("tool", "function", "observation") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message = _say(_ROLES[speaker], content)
    if calls:
        message["tool_calls"] = [_call(call) for call in _objects(calls, "tool_calls")]
    if thought := next(filter(None, map(turn.get, _REASONING_FIELDS)), None):
        message["reasoning_content"] = _text(thought, "reasoning_content")
    message |= {key: turn[key] for key in ("name", "tool_call_id") if key in turn}
    if (weight := weigh(turn)) is not None:
        message["weight"] = weight
    return message


def _say(role: str, content: Any, name: str = "content") -> Message:
    return {"role": role, "content": _text(content, name)}


def _text(value: Any, name: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, list) and all(isinstance(block, dict) for block in value):
        texts = [with_plain_names(block).get("text") for block in value]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
        raise BrokenRecord(f"'{name}' holds something other than text, such as an image")
    raise BrokenRecord(f"'{name}' is {kind_of(value)}, not text")


def _objects(value: Any, name: str) -> list[Record]:
    value = unpacked(value) or []
    items = [unpacked(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BrokenRecord(f"'{name}' is not a list of objects")
    return items


def _as_function(item: Record) -> Record:
    """Tools and calls come bare, or wrapped as OpenAI wraps them. Templates take the second."""
    wrapped = item if item.get("function") else {"type": "function", "function": item}
    if not isinstance(wrapped["function"], dict) or not wrapped["function"].get("name"):
        raise BrokenRecord("a tool, or a call of one, has no name")
    return wrapped


def _call(item: Record) -> Record:
    call = _as_function(item)
    function = call["function"]
    arguments = unpacked(function.get("arguments", function.get("parameters", {})))
    return call | {"function": {"name": function["name"], "arguments": arguments}}
