"""SFT records of the usual shapes, as the messages and tools that chat templates take."""

import json
from dataclasses import dataclass
from typing import Any

from d3ds.data.records import BrokenRecord, Record, kind_of, unpacked, with_plain_names

Message = dict[str, Any]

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
OPTIONAL_FIELDS = ("system", "system_prompt", "input", "context", "history", "tools", "functions")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """Each has `role` and `content`. One with `weight: 0` is not trained on."""
    tools: list[dict[str, Any]]


def shape_of(record: Record) -> tuple[str, ...] | None:
    names = with_plain_names(record).keys()
    return next((shape for shape in SHAPES if all(name in names for name in shape)), None)


def conversation_of(record: Record) -> Conversation:
    shape, fields = shape_of(record), with_plain_names(record)
    if shape is None:
        raise BrokenRecord(
            "unlike the records before it, this is not a whole conversation "
            f"(its fields: {', '.join(map(repr, fields)) or 'none'})"
        )
    messages = _turns(fields[shape[0]], shape[0]) if len(shape) == 1 else _pair(fields, *shape)
    if system := fields.get("system") or fields.get("system_prompt"):
        opening = _say("system", system)
        messages = messages if messages[0] == opening else [opening, *messages]
    tools = _objects(fields.get("tools") or fields.get("functions"), "tools")
    return Conversation(messages, [_as_function(tool) for tool in tools])


def _turns(value: Any, name: str) -> list[Message]:
    if not (turns := _objects(value, name)):
        raise BrokenRecord(f"'{name}' is empty")
    return [_message(with_plain_names(turn)) for turn in turns]


def _pair(fields: Record, prompt: str, answer: str) -> list[Message]:
    if isinstance(fields[prompt], list):  # both are turns, and only the second are trained on
        context = [turn | {"weight": 0} for turn in _turns(fields[prompt], prompt)]
        if isinstance(fields[answer], list):
            return context + _turns(fields[answer], answer)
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


def _message(turn: Record) -> Message:
    speaker = str(turn.get("role", turn.get("from", ""))).strip().lower()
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
    if thought := turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking"):
        message["reasoning_content"] = _text(thought, "reasoning_content")
    return message | {key: turn[key] for key in ("name", "tool_call_id", "weight") if key in turn}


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
