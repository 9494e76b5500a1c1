"""Finds each answer's span: all that the model generates for it, through its end token."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from d3ds.data.chat.conversations import Conversation
from d3ds.data.chat.marks import MarkedConversation, TurnSpan
from d3ds.data.chat.probes import ANSWER, CALL, MARK, QUESTION, RESULT, probe
from d3ds.data.chat.template import ChatTemplate, Span, shared_length
from d3ds.data.readers.records import BrokenRecord


class AnswerPrefix(NamedTuple):
    """The text between a turn's last word and the next answer, without leading white space."""

    prompt: str
    """The text up to the end of the generation prompt."""
    header: str
    """The part of `prompt` that a finished answer has too. The rest is, say, an open <think>."""

    def length_in(self, gap: str) -> int:
        """Count the characters of `gap` that are not trained: the prompt, or else the header."""
        return len(self.prompt) if gap.startswith(self.prompt) else shared_length(self.header, gap)


class AnswerFinder:
    """Widens the marked text of an answer back to its generation prompt and on to its end token.

    Both searches cover only text that the template wrote, so no message can mislead them.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._end_token = re.compile("|".join(map(re.escape, template.end_tokens)) or "(?!)")
        self._prefixes: dict[str, AnswerPrefix] = {}
        for *earlier, last in [(QUESTION,), (QUESTION, ANSWER), (QUESTION, CALL, RESULT)]:
            with suppress(BrokenRecord):
                chat = probe(*earlier, last | {"content": MARK})
                self._prefixes[last["role"]] = self._prefix_after(chat, MARK)

    def spans(
        self, text: str, marked: MarkedConversation, turns: list[TurnSpan]
    ) -> dict[int, Span]:
        """Return the span of each trained answer, keyed by its index in `turns`."""
        spans = {}
        for index, turn_span in enumerate(turns):
            if turn_span.is_answer and marked.chat.messages[turn_span.turn].get("weight") != 0:
                before = turns[index - 1] if index else None
                after = turns[index + 1] if index + 1 < len(turns) else None
                start = self._start(text, marked, before, turn_span)
                spans[index] = (start, self._end(text, marked, turn_span, after))
        return spans

    def _start(
        self, text: str, marked: MarkedConversation, before: TurnSpan | None, answer: TurnSpan
    ) -> int:
        if before is None and answer.turn == 0:
            return answer.start
        position, last_turn = (before.end, before.turn) if before else (0, -1)
        gap, messages = text[position : answer.start].lstrip(), marked.chat.messages
        position = answer.start - len(gap)  # the turn before may end in white space of its own
        is_adjacent = last_turn >= max(answer.turn - 1, 0)
        prefix = self._prefixes.get(messages[last_turn]["role"]) if is_adjacent else None
        if prefix and gap.startswith(prefix.header):
            return position + prefix.length_in(gap)
        # The gap holds more than usual, such as the id of a call or an empty turn.
        so_far = replace(marked.chat, messages=messages[: max(last_turn + 1, answer.turn)])
        if not so_far.messages:
            return answer.start
        prefix = self._prefix_after(so_far, before.last_mark if before else "")
        return position + AnswerPrefix(*map(marked.without_marks, prefix)).length_in(gap)

    def _end(
        self, text: str, marked: MarkedConversation, answer: TurnSpan, after: TurnSpan | None
    ) -> int:
        limit = after.start if after else len(text)
        if token := self._end_token.search(text, answer.end, limit):
            return token.end()
        if after and after.is_answer:  # the model goes on without a stop
            return self._start(text, marked, answer, after)
        if answer.turn == len(marked.chat.messages) - 1:
            return limit
        separator = self._template.next_turn
        position = text.find(separator, answer.end, limit)
        return answer.end if position < 0 else position + len(separator) - len(separator.lstrip())

    def _prefix_after(self, chat: Conversation, mark: str) -> AnswerPrefix:
        """Render `chat` with and without a next answer, and compare what follows `mark`."""

        def after_mark(text: str) -> str:
            if mark not in text:
                raise BrokenRecord(f"the start of turn {len(chat.messages) + 1} cannot be found")
            return text[text.index(mark) + len(mark) :].lstrip()

        render = self._template.render
        answered = replace(chat, messages=[*chat.messages, ANSWER, QUESTION])
        finished = after_mark(render(answered)).rpartition(ANSWER["content"])[0]
        prompt = after_mark(render(chat, prompt=True))
        if prompt == after_mark(render(chat)) and finished.strip() != prompt.strip():
            prompt = finished  # the template has no generation prompt, but answers have a header
        return AnswerPrefix(prompt, prompt[: shared_length(prompt, finished)])


def within_markers(
    spans: dict[int, Span], markers: list[Span], turns: list[TurnSpan]
) -> list[Span]:
    """Narrow the answers' `spans` to what the template's `{% generation %}` blocks cover.

    An end token just after a block is added. If a block would train another party's turn, all
    blocks are ignored.
    """
    chosen = []
    for start, end in markers:
        inside = [i for i, other in enumerate(turns) if start < other.end and other.start < end]
        trained = [index for index in inside if index in spans]
        if trained != inside and (trained or not all(turns[i].is_answer for i in inside)):
            return list(spans.values())
        if trained and end >= turns[trained[-1]].end:
            chosen.append((start, max(end, spans[trained[-1]][1])))
        elif trained or any(first < end and start < last for first, last in spans.values()):
            chosen.append((start, end))
    return chosen
