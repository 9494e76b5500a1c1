"""Fits the roles and the uncommon fields of turns to what one chat template reads."""

import re

from d3ds.data.chat.conversations import Conversation
from d3ds.data.chat.template import ChatTemplate
from d3ds.data.chat.turns import MESSAGE_KEYS, Message, as_json, tools_in
from d3ds.data.chat.unread import refuse_unread, unread_content
from d3ds.data.fields import TOOL_FIELDS

_BOOKKEEPING = re.compile(
    r"(.*_)?(ids?|index|idx|type|time|timestamp|at|created|duration|ms|tokens|usage|meta(data)?)"
    r"|cache_control|additional_kwargs|tool_name|finish_reason|model|turn|agent|language"
)
_SAYS_NOTHING = (("status", "success"), ("status", "ok"), ("channel", "final"))
_NEVER_PASSED = ("tool_responses",)  # results inside an answer would be trained on with it


def fit_fields(chat: Conversation, template: ChatTemplate, notes: list[str]) -> None:
    """Keep the fields that the template reads. Move, drop or refuse each of the others."""
    for message in chat.messages:
        if message["role"] == "developer" and "developer" not in template.names:
            message["role"] = "system"
        if not message.keys() <= MESSAGE_KEYS:
            _fit_tools(chat, message, template)
            _fit_other_fields(message, template, notes)


def _fit_tools(chat: Conversation, message: Message, template: ChatTemplate) -> None:
    """Leave a turn's tools on it if the template reads them there, and else add them to `chat`."""
    for key in TOOL_FIELDS:
        if not (value := message.pop(key, None)):
            continue
        if isinstance(value, list) and template.writes_tools(message["role"], key, False):
            message[key] = tools_in(value)
        elif template.writes_tools(message["role"], key, True):
            message[key] = value if isinstance(value, str) else as_json(value)
        else:
            chat.add_tools(value)


def _fit_other_fields(message: Message, template: ChatTemplate, notes: list[str]) -> None:
    unread = {}
    for key in [key for key in message if key not in MESSAGE_KEYS and key not in TOOL_FIELDS]:
        if message[key] in ("", [], {}):
            del message[key]
        elif key not in template.names or key in _NEVER_PASSED:
            value = message.pop(key)
            if value is not False and (key, value) not in _SAYS_NOTHING:
                unread[key] = value
    if message["role"] != "tool":
        refuse_unread(unread_content(unread, [message]))
    elif data := {key: value for key, value in unread.items() if not _BOOKKEEPING.fullmatch(key)}:
        message["content"] = as_json({"content": message["content"]} | data)
        notes.append("a tool's result has more fields than its content, so it is written as JSON")
