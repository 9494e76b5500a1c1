"""Keeps the text of a control token, such as `<|im_end|>`, from becoming that token.

A tokenizer cannot tell the tokens that a template wrote from the same text in a message. So before
the template runs, `ESCAPE` is put inside each such text. The tokenizer then
finds no token there, and removes `ESCAPE` before it splits the text into words.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from d3ds.data.chat.probes import ANSWER, QUESTION, RESULT, SYSTEM, calling, probe
from d3ds.data.chat.template import ChatTemplate
from d3ds.data.readers.records import BrokenRecord, map_values

ESCAPE = "~d3ds^"
"""The escape is plain ASCII, so that a template's `tojson` leaves it as it is."""

_BOUNDARY = re.compile(
    r"(begin|start|end).?of.?(text|sentence|turn)|im_(start|end)|\beo[mst](\b|_)|</?s>", re.I
)
_BARRED = re.compile(r"^<([|\uff5c].+[|\uff5c])>$")
_WRITTEN_BY_DATA = re.compile(r"[<\[]/?(\w+:)?(think|tools|tool_call|tool_response)[>\]]", re.I)


class ControlTokens:
    """Escapes the tokens that open or end a turn or a document."""

    def __init__(self, tokens: Iterable[str], eos: str) -> None:
        self.tokens = tuple(sorted({token for token in tokens if len(token) > 1}))
        self._separator = f"\n{eos}\n"
        # `|im_end|` is escaped with or without brackets, since templates put those around keys.
        # ESCAPE is escaped too, so a text that holds it loses nothing.
        texts = {ESCAPE, *(_BARRED.sub(r"\1", token) for token in self.tokens)}
        branches = []  # one for each start, which keeps the search fast
        for start, group in groupby(sorted(texts), lambda text: text[:2]):
            ends = "|".join(re.escape(token[2:]) for token in group)
            branches.append(f"{re.escape(start[0])}(?={re.escape(start[1])}(?:{ends}))")
        self._first_character = re.compile("|".join(branches))
        self._shown_by_repr = all(repr(token) == f"'{token}'" for token in self.tokens)

    def escape(self, text: str) -> str:
        return self._first_character.sub(lambda first: first[0] + ESCAPE, text)

    def escape_all(self, value: Any) -> Any:
        """Escape every string in nested lists and objects. One search rules out most values."""
        if self._shown_by_repr and not self._first_character.search(repr(value)):
            return value
        return map_values(value, lambda v: self.escape(v) if isinstance(v, str) else v, keys=True)

    def escape_document(self, text: str) -> str:
        """Escape plain text, except for the one token that separates its parts.

        If the text ends with a control token, that one is kept, since some templates write no
        other. Otherwise an EOS on a line of its own is kept, as between the texts of a file.
        """
        kept, stripped = self._separator, text.rstrip()
        if stripped.endswith(self.tokens):
            kept = max(filter(stripped.endswith, self.tokens), key=len)
        return kept.join(map(self.escape, text.split(kept)))


def find_control_tokens(
    added: Iterable[str], special: set[str], template: ChatTemplate | None
) -> Iterator[str]:
    """Yield the added tokens that end a text, or that the template writes around turns.

    The `special` flag alone does not tell: DeepSeek's turn tokens lack it, and some tokenizers give
    it to `<think>` and to other tags that data sets write on purpose.
    """
    source, around_turns = (template.source, _around_turns(template)) if template else ("", "")
    for token in added:
        if token in special:
            is_control = token in source or token in around_turns or bool(_BOUNDARY.search(token))
        else:
            is_control = token.startswith(("<", "[")) and token in around_turns
        if is_control and not _WRITTEN_BY_DATA.fullmatch(token):
            yield token


def _around_turns(template: ChatTemplate) -> str:
    call = calling("y")
    call["tool_calls"][0]["function"]["arguments"] = {}
    texts = []
    for chat in (
        probe(QUESTION, ANSWER, QUESTION, ANSWER),
        probe(SYSTEM, QUESTION, ANSWER),
        probe(QUESTION, call, RESULT, ANSWER),
    ):
        with suppress(BrokenRecord):
            texts.append(template.render(chat))
    return "\n".join(texts)
