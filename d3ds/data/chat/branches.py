"""Splits a conversation into branches, so that each answer is trained as the model would write it.

Some templates write an answer otherwise once later turns follow: they drop its reasoning, or end it
with a token that stops no generation. The model writes an answer as the last turn. So an answer is
trained in the conversation cut after it, or in a longer cut whose text begins with that one's.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from d3ds.data.chat.conversations import Conversation
from d3ds.data.chat.probes import ANSWER, CALL, QUESTION, RESULT, SYSTEM, probe
from d3ds.data.chat.template import ChatTemplate, Span
from d3ds.data.chat.turns import Message


class Branch(NamedTuple):
    """The text of a conversation up to some turn, and the spans of the answers trained in it."""

    text: str
    spans: list[Span]


class Features(NamedTuple):
    """What decides whether a template rewrites the history of a usual conversation."""

    uses_tools: bool
    reasons: bool

    def probe(self) -> Conversation:
        """Make a conversation that has each kind of answer before a later question."""
        answers = [ANSWER, CALL, CALL | {"content": "Let me see."}][: 3 if self.uses_tools else 1]
        if self.reasons:
            answers += [
                *(answer | {"reasoning_content": "So."} for answer in answers[:2]),
                ANSWER | {"content": "<think>\nSo.\n</think>\n\nBecause."},
            ]
        turns = [SYSTEM, QUESTION]
        for answer in answers:
            turns += [answer, RESULT, ANSWER] if "tool_calls" in answer else [answer]
            turns.append(QUESTION)
        return probe(*turns, ANSWER, tool="tool" if self.uses_tools else None)


def features_of(chat: Conversation) -> Features | None:
    """Return None for a conversation that no probe stands for."""
    uses_tools, reasons = bool(chat.tools), False
    for before, message in pairwise(chat.messages):
        role = message["role"]
        if role in ("system", "developer") or role == before["role"] == "assistant":
            return None
        if role == "assistant":
            uses_tools |= "tool_calls" in message
            reasons |= "reasoning_content" in message or "think>" in message["content"]
    return None if chat.options else Features(uses_tools, reasons)


def is_trained_answer(message: Message) -> bool:
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})


def split(template: ChatTemplate, chat: Conversation) -> list[Conversation]:
    """Return the fewest cuts that train each answer once, shortest first.

    In each cut, the answers that another one trains have `weight: 0`.
    """
    size = len(chat.messages)
    texts = {size: template.render(chat) + template.missing_end(chat)}
    cut_of = {}
    for turn in reversed(range(size)):
        if is_trained_answer(chat.messages[turn]):
            so_far = replace(chat, messages=chat.messages[: turn + 1])
            text = texts.get(turn + 1) or template.render(so_far) + template.missing_end(so_far)
            written = template.as_generated(text)
            holders = (cut for cut in reversed(texts) if texts[cut].startswith(written))
            cut_of[turn] = next(holders, turn + 1)
            texts.setdefault(cut_of[turn], text)
    cuts = []
    for cut in sorted(set(cut_of.values())) or [size]:
        messages = [
            message if cut_of.get(turn, cut) == cut else message | {"weight": 0}
            for turn, message in enumerate(chat.messages[:cut])
        ]
        cuts.append(replace(chat, messages=messages))
    return cuts
