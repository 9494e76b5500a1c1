"""Finds the fields that look like a part of a prompt or an answer, and that d3ds does not read.

d3ds cannot know how to word a multiple-choice question, or where a passage belongs, so it refuses
such records. It judges by a field's name, and ignores ids, scores and other bookkeeping.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from d3ds.data.chat.turns import ROLES, Message
from d3ds.data.readers.records import BrokenRecord, Record, is_missing, unpacked

_MATERIAL = "choice|option|ending|history|passage|document|context|ctx|table|image|video|audio"
_SAID = """
    prompt instruction question problem query input message conversation dialogue
    distractor hint paragraph article story evidence support fact background premise
    answer response completion output solution target chosen rejected refusal candidate
    reasoning thinking thought cot rationale explanation analysis
"""
# These say where a record came from or how it was rated, as in `seed_prompt`.
_ABOUT = "orig|original|raw|old|seed|source|generation|reference|expected|quality|difficulty|judge"
_CONTENT_FIELD = re.compile(
    rf"(?!({_ABOUT})[_ -])(?P<prefix>.*[_ -])?((?P<material>{_MATERIAL})|{'|'.join(_SAID.split())})"
    r"s?([_ -]?\d+|[_ -]([a-h]|text|list|content))?"
    r"|(?P<letter>[a-d])|channel|train_detail|function_calls|response_format|tool_plan"
)
_NUMBER = re.compile(r"[-\d.,e]+|true|false", re.IGNORECASE)


@lru_cache(maxsize=1024)
def names_content(name: str) -> re.Match[str] | None:
    """Matches `choices`, `gold_answer` and `option_b`, but not `prompt_id` or `source`."""
    return _CONTENT_FIELD.fullmatch(name)


def is_material(name: str) -> bool:
    """Whether the field holds something that a prompt refers to, such as a passage."""
    match = names_content(name)
    return bool(match and (match["material"] or match["letter"]))


def unread_content(fields: Record, messages: list[Message]) -> list[str]:
    """The names of those fields that hold content which the messages do not repeat."""
    if not (names := [name for name, value in fields.items() if _holds_content(name, value)]):
        return []
    said = (m.get(key, "") for m in messages for key in ("content", "reasoning_content"))
    text = "\n".join((*ROLES, *said))
    return [name for name in names if not is_quoted(unpacked(fields[name]), text)]


def _holds_content(name: str, value: Any) -> bool:
    """A number counts as an `answer` or an `option_a`, but not as a `score_chosen`."""
    if not (match := names_content(name)) or isinstance(value, bool):
        return False
    return not (match["prefix"] and _NUMBER.fullmatch(str(value)))


def is_quoted(value: Any, text: str) -> bool:
    """Whether all that a field holds is in `text` already."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return all(is_quoted(item, text) for item in items)
    return is_missing(value) or str(value).strip() in text


def refuse_unread(names: Collection[str]) -> None:
    if names:
        raise BrokenRecord(
            f"these fields would be lost: {', '.join(map(repr, sorted(names)))}. Write each into "
            "the text of the prompt or the answer, or remove it"
        )
