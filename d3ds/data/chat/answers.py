"""Widens the traced pieces of each answer to all that the model would generate for it."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from d3ds.data.chat.conversations import Conversation
from d3ds.data.chat.marks import Marked, Stretch
from d3ds.data.chat.probes import ANSWER, CALL, MARK, QUESTION, RESULT, probe
from d3ds.data.chat.template import ChatTemplate, Span, shared_length
from d3ds.data.readers.records import BrokenRecord


class LeadIn(NamedTuple):
    """What a template writes between the last word of a turn and the answer, less leading space."""

    prompt: str
    """Up to the end of the generation prompt."""
    header: str
    """The start of `prompt` that a finished answer has too. A prompt may go on, as with <think>."""

    def length_in(self, gap: str) -> int:
        """How much of `gap` is not trained: the whole prompt if it is there, else the header."""
        return len(self.prompt) if gap.startswith(self.prompt) else shared_length(self.header, gap)


class AnswerFinder:
    """An answer runs from the end of its generation prompt through its end token.

    Both ends are found from the marks outward, in text that only the template has written.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._end_token = re.compile("|".join(map(re.escape, template.end_tokens)) or "(?!)")
        self._lead_ins: dict[str, LeadIn] = {}
        for *earlier, last in [(QUESTION,), (QUESTION, ANSWER), (QUESTION, CALL, RESULT)]:
            with suppress(BrokenRecord):
                chat = probe(*earlier, last | {"content": MARK})
                self._lead_ins[last["role"]] = self._lead_in(chat, MARK)

    def spans(self, text: str, marked: Marked, stretches: list[Stretch]) -> dict[int, Span]:
        """The span of each stretch that is trained on, by its index."""
        spans = {}
        for index, stretch in enumerate(stretches):
            if stretch.is_answer and marked.chat.messages[stretch.turn].get("weight") != 0:
                before = stretches[index - 1] if index else None
                after = stretches[index + 1] if index + 1 < len(stretches) else None
                start = self._start(text, marked, before, stretch)
                spans[index] = (start, self._end(text, marked, stretch, after))
        return spans

    def _start(self, text: str, marked: Marked, before: Stretch | None, answer: Stretch) -> int:
        if before is None and answer.turn == 0:
            return answer.start
        place, last_turn = (before.end, before.turn) if before else (0, -1)
        gap, messages = text[place : answer.start].lstrip(), marked.chat.messages
        place = answer.start - len(gap)  # the turn before may end in white space of its own
        is_adjacent = last_turn >= max(answer.turn - 1, 0)
        lead_in = self._lead_ins.get(messages[last_turn]["role"]) if is_adjacent else None
        if lead_in and gap.startswith(lead_in.header):
            return place + lead_in.length_in(gap)
        # The gap holds more than usual, such as the id of a call or an empty turn.
        so_far = replace(marked.chat, messages=messages[: max(last_turn + 1, answer.turn)])
        if not so_far.messages:
            return answer.start
        lead_in = self._lead_in(so_far, before.last_mark if before else "")
        return place + LeadIn(*map(marked.without_marks, lead_in)).length_in(gap)

    def _end(self, text: str, marked: Marked, answer: Stretch, after: Stretch | None) -> int:
        limit = after.start if after else len(text)
        if token := self._end_token.search(text, answer.end, limit):
            return token.end()
        if after and after.is_answer:  # the model goes on without a stop
            return self._start(text, marked, answer, after)
        if answer.turn == len(marked.chat.messages) - 1:
            return limit
        separator = self._template.next_turn
        place = text.find(separator, answer.end, limit)
        return answer.end if place < 0 else place + len(separator) - len(separator.lstrip())

    def _lead_in(self, chat: Conversation, mark: str) -> LeadIn:
        """What follows `mark`, or the start of the text, if `chat` is answered next."""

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
        return LeadIn(prompt, prompt[: shared_length(prompt, finished)])


def within_markers(
    spans: dict[int, Span], markers: list[Span], stretches: list[Stretch]
) -> list[Span]:
    """What a template's `{% generation %}` markers choose of the answers in `spans`.

    An end token just outside them is added. Markers that would train another turn are not used.
    """
    chosen = []
    for start, end in markers:
        inside = [i for i, other in enumerate(stretches) if start < other.end and other.start < end]
        trained = [index for index in inside if index in spans]
        if trained != inside and (trained or not all(stretches[i].is_answer for i in inside)):
            return list(spans.values())
        if trained and end >= stretches[trained[-1]].end:
            chosen.append((start, max(end, spans[trained[-1]][1])))
        elif trained or any(first < end and start < last for first, last in spans.values()):
            chosen.append((start, end))
    return chosen
