"""Converts a turn in the format of OpenAI, Anthropic, ShareGPT and others into messages."""

import json
import re
from typing import Any, TypeGuard

from d3ds.data.chat.flags import TURN_FLAGS, is_trained
from d3ds.data.fields import REASONING_FIELDS
from d3ds.data.readers.records import (
    BrokenRecord,
    Record,
    is_missing,
    kind_of,
    map_values,
    unpacked,
    with_plain_names,
)

Message = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "developer")},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
}
MESSAGE_KEYS = frozenset(
    ("role", "content", "reasoning_content", "tool_calls", "name", "tool_call_id", "weight")
)
"""The keys of a message that d3ds interprets. A turn's other fields are kept beside them."""

_REASONING_COPIES = ("thinking_blocks", "reasoning_details")  # APIs give these beside the text
_READ_FIELDS = {"role", "from", "content", "value", "tool_calls", "function_call"}
_READ_FIELDS |= {*REASONING_FIELDS, *_REASONING_COPIES, *TURN_FLAGS}
_REASONING_PARTS = ("think", "thought", *REASONING_FIELDS)
_TEXT_KEYS = ("text", "value", "content", "summary", *_REASONING_PARTS)
_TEXT_TYPES = ("text", "input_text", "output_text")
_PART_KINDS = {
    **dict.fromkeys(("reasoning_text", "summary_text", *_REASONING_PARTS), "reasoning"),
    **dict.fromkeys(("reasoning.text", "reasoning.summary"), "reasoning"),
    **dict.fromkeys(_TEXT_TYPES, "text"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    "tool_result": "result",
}
_PART_ORDER = ("result", "reasoning", "text", "call")
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video)(_url)?")
_MODE_OR_SCORE = re.compile(r"on|off|true|false|low|medium|high|[\d.]+", re.IGNORECASE)
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")


def speaker_of(turn: Record) -> str:
    return str(turn.get("role", turn.get("from", ""))).strip().lower()


def messages_of(turn: Record) -> list[Message]:
    """Return the turn as one message, after one for each tool result that it holds (Anthropic)."""
    speaker = speaker_of(turn)
    if not (role := ROLES.get(speaker)):
        raise BrokenRecord(f"a turn has the role '{speaker}', not system, user, assistant or tool")
    content = turn.get("content", turn.get("value"))
    if len(turn) == 2 and isinstance(content, str) and speaker != "function_call":
        return [{"role": role, "content": content}]  # the usual turn, at little cost
    others = {key: value for key, value in turn.items() if key not in _READ_FIELDS}
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    elif not calls and isinstance(others.get("function_calls"), list):
        calls = others.pop("function_calls")
    if content is None and not calls and not others.get("function_calls"):
        raise BrokenRecord(f"a turn of '{speaker}' has no content")

    message: Message = {"role": role, "content": ""}
    parts = _parts_by_kind(content) if role != "tool" and _is_objects(content) else {}
    if role == "tool":
        message["content"] = _result_text(content)
    else:
        message["content"] = text_in(parts.get("text", "") if parts else content, "content")
    calls = [*objects_in(calls, "tool_calls"), *parts.get("call", ())]
    if calls := list(filter(with_plain_names, calls)):  # a table gives a call of nulls for none
        message["tool_calls"] = list(map(_call, calls))
    if thought := _reasoning(turn, parts.get("reasoning")):
        message["reasoning_content"] = thought
    if role == "assistant" and not is_trained(turn):
        message["weight"] = 0
    elif role == "assistant" and not all(is_trained(p) for kind in parts.values() for p in kind):
        raise BrokenRecord("a part of a turn is marked as not trained; only whole turns can be")
    results = [result for part in parts.get("result", ()) for result in _result_messages(part)]
    return results if parts.keys() == {"result"} else [*results, message | others]


def _reasoning(fields: Record, parts: list[Record] | None) -> str:
    """Return the one text of reasoning in a turn's fields or in the parts of its content."""
    given = (parts, *map(fields.get, REASONING_FIELDS))
    found = [value for value in given if value and not _MODE_OR_SCORE.fullmatch(str(value))]
    found = found or list(filter(None, map(fields.get, _REASONING_COPIES)))[:1]
    thoughts = {text_in(value, "reasoning", separator="\n\n") for value in found} - {""}
    if len(thoughts) > 1:
        raise BrokenRecord("an answer has two different texts of reasoning. Keep one")
    return "".join(thoughts)


def text_in(value: Any, name: str, separator: str = "") -> str:
    """Return the text of a string, a number or a list of parts. `name` is for errors."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if type(value) in (int, float):
        return str(value)
    if not _is_objects(value):
        raise BrokenRecord(f"'{name}' is {kind_of(value)}, not text")
    texts = []
    for part in map(with_plain_names, value):
        if _part_kind(part) not in ("text", "reasoning" if name == "reasoning" else "text"):
            raise BrokenRecord(f"'{name}' holds a part of type '{part.get('type')}', not text")
        filled = [part[key] for key in _TEXT_KEYS if part.get(key, "") not in ("", [])]
        filled = [text for text in filled if not isinstance(text, bool)]  # Gemini's `thought`
        is_data = "type" not in part and part.keys() - {*_TEXT_KEYS, *TURN_FLAGS}
        if len(filled) > 1 or is_data or part.keys().isdisjoint(_TEXT_KEYS):
            keys = ", ".join(map(repr, part))
            raise BrokenRecord(f"a part of '{name}' is not one text (its fields: {keys})")
        texts += [text_in(text, name) for text in filled]
    return separator.join(texts)


def objects_in(value: Any, name: str) -> list[Record]:
    value = unpacked(value) or []
    items = [unpacked(item) for item in (value if isinstance(value, list) else [value])]
    if not _is_objects(items):
        raise BrokenRecord(f"'{name}' is not a list of objects")
    return items


def tools_in(value: Any) -> list[Record]:
    """Return tool definitions in OpenAI's form, where `input_schema` is called `parameters`."""
    tools = []
    for tool in map(_as_function, objects_in(value, "tools")):
        function = dict(tool["function"])
        if "input_schema" in function and "parameters" not in function:
            function["parameters"] = function.pop("input_schema")
        tools.append(tool | {"function": function})
    return tools


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_objects(value: Any) -> TypeGuard[list[Record]]:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _part_kind(part: Record) -> str:
    name = str(part.get("type", "text"))
    if name not in _PART_KINDS:
        raise BrokenRecord(f"a turn holds something other than text, such as an image ('{name}')")
    is_thought = _PART_KINDS[name] == "text" and any(map(part.get, _REASONING_PARTS))
    return "reasoning" if is_thought else _PART_KINDS[name]


def _parts_by_kind(content: list[Record]) -> dict[str, list[Record]]:
    parts: dict[str, list[Record]] = {}
    for part in map(with_plain_names, content):
        kind = _part_kind(part)
        # A message has one place for each kind, so another order cannot be kept.
        if later := parts.keys() & _PART_ORDER[_PART_ORDER.index(kind) + 1 :]:
            raise BrokenRecord(f"a turn has a {kind} part after a {min(later)} part. Split it")
        if part.get("closed") is False:
            raise BrokenRecord("a turn's reasoning is cut off ('closed' is false)")
        if kind != "text" or text_in([part], "content"):
            parts.setdefault(kind, []).append(part)
    return parts


def _result_messages(part: Record) -> list[Message]:
    turn = {"content": ""} | part | {"role": "tool"}
    if "tool_use_id" in turn:
        turn["tool_call_id"] = turn.pop("tool_use_id")
    return messages_of(turn)


def _result_text(content: Any) -> str:
    """Return a tool result's text. Any other value is data, and is written whole as JSON."""
    if content and _is_objects(content):
        types = [str(item.get("type")) for item in content]
        keys = {key for item in content for key in with_plain_names(item)}
        is_text = keys <= {"type", "text", "value", "annotations", "cache_control"}
        if any(map(_MEDIA_TYPE.fullmatch, types)) or (is_text and set(types) <= {*_TEXT_TYPES}):
            return text_in(content, "content")
    return content if isinstance(content, str) else as_json(_with_nulls(content))


def _with_nulls(value: Any) -> Any:
    return map_values(value, lambda item: None if is_missing(item) else item)


def _as_function(item: Record) -> Record:
    """Wrap a bare tool or call as OpenAI does, which is the form that templates take."""
    wrapped = item if item.get("function") else {"type": "function", "function": item}
    if not isinstance(wrapped["function"], dict) or not wrapped["function"].get("name"):
        raise BrokenRecord("a tool, or a call of one, has no name")
    return wrapped


def _call(item: Record) -> Record:
    if "value" in item and "name" not in item:  # LLaMA-Factory's parts hold the call as JSON
        item = next(iter(objects_in(item["value"], "value")), {})
    call = _as_function(item)
    function = with_plain_names(call["function"])
    key = next((key for key in _ARGUMENT_KEYS if key in function), None)
    if key is None and (others := function.keys() - {"name", "id", "type", "index"}):
        raise BrokenRecord(f"a tool call has {min(others)!r}, but no 'arguments'")
    arguments = _with_nulls(unpacked(function[key])) if key else {}
    reference = {"id": item["id"]} if item.get("id") else {}
    return call | reference | {"function": {"name": function["name"], "arguments": arguments}}
