"""Conversations under version 1 of the rules, only so that a run begun under them can resume.

These rules find an answer by searching for its text, and can train the wrong tokens. Do not correct
them: a resumed run needs the very tokens and masks that it began with.
"""

import json
from collections import Counter
from collections.abc import Iterator

from d3ds.data.chat import template_fallbacks
from d3ds.data.chat.conversations import Conversation, Message, parse_conversation
from d3ds.data.chat.template import TAG, Renderer, Span, shared_length
from d3ds.data.chat.template_fallbacks import MARK, QUESTION, Fold
from d3ds.data.records import BrokenRecord, Record, checked_text
from d3ds.data.tokenizer import Tokenizer
from d3ds.errors import D3dsError

_REASONING = Fold(
    lambda chat: template_fallbacks.REASONING.apply(
        template_fallbacks.REASONING_BESIDE_CALLS.apply(chat)
    ),
    template_fallbacks.REASONING.probe,
    template_fallbacks.REASONING.warning,
)
_FOLDS = (
    _REASONING,
    template_fallbacks.CALLS,
    template_fallbacks.RESULTS,
    template_fallbacks.TOOLS,
    template_fallbacks.SYSTEM,
)


class ChatFormatV1:
    """Finds each answer by rendering the conversation up to it, and after it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._renderer = Renderer(tokenizer.chat_template, tokenizer.special_tokens)
        self._eos = tokenizer.special_tokens["eos_token"]
        try:
            self._header, self._closing = self._around_an_answer()
        except BrokenRecord as error:
            raise D3dsError(f"tokenizer {tokenizer.name}: {error}") from None
        self._folds = [fold for fold in _FOLDS if self._needs(fold)]
        self._fallback = [
            f for f in _FOLDS if f is not template_fallbacks.SYSTEM or f in self._folds
        ]

    def format_record(self, record: Record, warnings: Counter[str]) -> tuple[str, list[Span]]:
        chat = parse_conversation(record, lambda turn: turn.get("weight"))
        try:
            return self._format(chat, self._folds)
        except BrokenRecord:
            return self._format(chat, self._fallback)

    def _format(self, chat: Conversation, folds: list[Fold]) -> tuple[str, list[Span]]:
        for fold in folds:
            chat = fold.apply(chat)
        text, marked = self._renderer(chat, markers=True)
        checked_text(text)
        names = [str(tool["function"]["name"]) for tool in chat.tools]
        pieces = [piece for message in chat.messages for piece in _pieces(message)]
        if not all(_holds(text, piece) for piece in pieces + names):
            raise BrokenRecord("the chat template leaves out a part of the conversation")
        answers = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
        trained = [i for i in answers if _is_trained(chat.messages[i])]
        if marked and trained == answers:
            closing = self._closing
            return text, [
                (a, b + len(closing) if text.startswith(closing, b) else b) for a, b in marked
            ]
        return text, [self._locate(chat, index, text) for index in trained]

    def _text(self, chat: Conversation, turns: int | None = None, *, prompt: bool = False) -> str:
        return self._renderer(Conversation(chat.messages[:turns], chat.tools), prompt=prompt)[0]

    def _needs(self, fold: Fold) -> bool:
        try:
            return MARK not in self._text(fold.probe)
        except BrokenRecord:
            return True

    def _around_an_answer(self) -> tuple[str, str]:
        """What opens an answer if there is no generation prompt, and what closes one."""
        chat = Conversation([QUESTION, {"role": "assistant", "content": MARK}, QUESTION], [])
        before, found, at_the_end = self._text(chat, 2).partition(MARK)
        if not found:
            raise BrokenRecord("its chat template leaves out the assistant's answers")
        prompt = self._text(chat, 1, prompt=True)
        header = "" if prompt != self._text(chat, 1) else before[shared_length(prompt, before) :]
        in_between = self._text(chat).partition(MARK)[2]
        closing = in_between[: shared_length(at_the_end, in_between)]
        if at_the_end.strip() and not closing and (tag := TAG.match(in_between)):
            closing = tag.group()
        return header, closing.rstrip() or closing

    def _locate(self, chat: Conversation, index: int, text: str) -> Span:
        start = self._start_of(chat, index, text)
        content = chat.messages[index]["content"].strip()
        after_content = max(start, text.find(content, start) + len(content))
        end = self._end_of(chat, index, text, after_content)
        place = text.find(self._eos, after_content, end)
        return start, end if place < 0 else place + len(self._eos)

    def _start_of(self, chat: Conversation, index: int, text: str) -> int:
        if index == 0:
            raise BrokenRecord("the conversation starts with an answer, which has no prompt")
        prompt = self._text(chat, index, prompt=True)
        if text.startswith(prompt + self._header):
            return len(prompt + self._header)
        start = shared_length(prompt, text)
        if text.startswith(prompt) or start >= shared_length(prompt, self._text(chat, index)):
            return start
        messages = list(chat.messages)
        messages[index] = {"role": "assistant", "content": "\N{OBJECT REPLACEMENT CHARACTER}"}
        return shared_length(self._text(Conversation(messages, chat.tools)), text)

    def _end_of(self, chat: Conversation, index: int, text: str, after_content: int) -> int:
        so_far = text if index == len(chat.messages) - 1 else self._text(chat, index + 1)
        if self._closing.strip():
            so_far = so_far.rstrip()
        if text.startswith(so_far):
            return len(so_far)
        if not self._closing or (end := text.find(self._closing, after_content)) < 0:
            raise BrokenRecord(f"the end of turn {index + 1} cannot be found in the text")
        return end + len(self._closing)


def _is_trained(answer: Message) -> bool:
    return answer.get("weight") != 0 and any(piece.strip() for piece in _pieces(answer))


def _pieces(message: Message) -> Iterator[str]:
    yield message["content"]
    yield message.get("reasoning_content", "")
    for call in message.get("tool_calls", ()):
        yield str(call["function"]["name"])
        if isinstance(arguments := call["function"]["arguments"], dict):
            yield from (value for value in arguments.values() if isinstance(value, str))


def _holds(text: str, piece: str) -> bool:
    if piece.strip() in text:
        return True
    forms = (piece, json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1])
    squeezed = "".join(text.split())
    return any("".join(form.split()) in squeezed for form in forms)
