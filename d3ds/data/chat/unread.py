"""Finds the fields that look like a part of a prompt or an answer, and that d3ds does not read.

d3ds cannot know how to word a multiple-choice question, or where a passage belongs, so it refuses
such records. It judges by a field's name, and ignores ids, scores and other bookkeeping.
"""

import re
from collections.abc import Collection
from typing import Any

from d3ds.data.chat.turns import ROLES, Message
from d3ds.data.fields import names_content
from d3ds.data.readers.records import BrokenRecord, Record, is_missing, unpacked

_NUMBER = re.compile(r"[-\d.,e]+|true|false", re.IGNORECASE)


def unread_content(fields: Record, messages: list[Message]) -> list[str]:
    """Name the fields that hold content which the messages do not repeat."""
    if not (names := [name for name, value in fields.items() if _holds_content(name, value)]):
        return []
    said = (m.get(key, "") for m in messages for key in ("content", "reasoning_content"))
    text = "\n".join((*ROLES, *said))
    return [name for name in names if not is_quoted(unpacked(fields[name]), text)]


def _holds_content(name: str, value: Any) -> bool:
    """Whether a field is content. A number is as `answer` or `option_a`, not as `score_chosen`."""
    if not (match := names_content(name)) or isinstance(value, bool):
        return False
    return not (match["prefix"] and _NUMBER.fullmatch(str(value)))


def is_quoted(value: Any, text: str) -> bool:
    """Whether `text` contains everything that the value holds."""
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
