"""A fast path that finds the answers of plain-text conversations with one render, not two.

Most templates write the same text around any contents, given the same roles. So each sequence of
roles is traced once, with placeholders for contents. If filling in the real contents gives exactly
the real text, the spans carry over.
"""

import re
from itertools import accumulate, pairwise

from d3ds.data.chat.conversations import Conversation
from d3ds.data.chat.template import Span

Roles = tuple[tuple[str, bool], ...]
"""Each turn's role, and whether the turn may be trained on."""

_PLACEHOLDER = re.compile(r"d3dsTurn(\d+)x")
_PLAIN_KEYS = {"role", "content", "weight"}
_TRIMMED_ROLES = ((), ("assistant",), ("system", "developer", "user", "assistant", "tool"))


def plain_roles(chat: Conversation) -> Roles | None:
    """Return the roles, or None if tools, options, reasoning or an empty turn need tracing."""
    if chat.tools or chat.options:
        return None
    for message in chat.messages:
        content = message["content"]
        if not message.keys() <= _PLAIN_KEYS or not content.strip() or "think>" in content:
            return None
    return tuple((m["role"], m.get("weight") != 0) for m in chat.messages)


def with_placeholders(roles: Roles) -> Conversation:
    messages = [
        {"role": role, "content": f"d3dsTurn{turn}x", "weight": int(is_trained)}
        for turn, (role, is_trained) in enumerate(roles)
    ]
    return Conversation(messages, [])


class Skeleton:
    """A rendered conversation of placeholders, cut at the edges of its answers."""

    def __init__(self, text: str, spans: list[Span]) -> None:
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        cuts = (text[a:b].replace("{", "{{").replace("}", "}}") for a, b in pairwise(edges))
        self._formats = [_PLACEHOLDER.sub(r"{\1}", cut) for cut in cuts]

    def spans_in(self, text: str, chat: Conversation) -> list[Span] | None:
        """Return the spans, or None if the contents, whole or trimmed, give another text."""
        for trimmed in _TRIMMED_ROLES:
            contents = [
                message["content"].strip() if message["role"] in trimmed else message["content"]
                for message in chat.messages
            ]
            cuts = [form.format(*contents) for form in self._formats]
            if "".join(cuts) == text:
                edges = list(accumulate(map(len, cuts[:-1])))
                return list(zip(edges[::2], edges[1::2], strict=True))
        return None
