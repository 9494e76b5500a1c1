"""A conversation as the text of a chat template, and the assistant's part of that text."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from os.path import commonprefix

from d3ds.console import log
from d3ds.data.conversations import Conversation, Message
from d3ds.data.folding import FOLDS, MARK, SYSTEM, Fold
from d3ds.data.records import BrokenRecord, checked_text
from d3ds.data.tokenizer import Span, Tokenizer
from d3ds.errors import D3dsError

_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_TAG = re.compile(r"<[^<>\s]+>")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2025, 1, 1)


class ChatFormat:
    """Learns once what a tokenizer's template keeps and how it ends a turn, then applies it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # apply_chat_template, which calls this, does not return the spans of generation markers.
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render_template = render_jinja_template
        self._tokenizer = tokenizer
        try:
            self._header, self._closing = self._around_an_answer()
        except BrokenRecord as error:
            raise D3dsError(f"tokenizer {tokenizer.name}: {error}") from None
        self._folds = [fold for fold in FOLDS if self._needs(fold)]
        self._fallback = [fold for fold in FOLDS if fold is not SYSTEM or fold in self._folds]

    def format(self, chat: Conversation) -> tuple[str, list[Span]]:
        """The text, and the spans to train on: each answer up to its end-of-turn token."""
        try:
            return self._format(chat, self._folds)
        except BrokenRecord:  # as from a template that takes one call a turn, or none beside text
            return self._format(chat, self._fallback)

    def _format(self, chat: Conversation, folds: list[Fold]) -> tuple[str, list[Span]]:
        for fold in folds:
            chat = fold.apply(chat)
        text, marked = self._render(chat, mark=True)
        _check_nothing_is_lost(chat, checked_text(text))
        answers = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
        trained = [i for i in answers if _is_trained(chat.messages[i])]
        if marked and trained == answers:
            return text, [self._with_closing(text, span) for span in marked]
        return text, [self._locate(chat, index, text) for index in trained]

    def _render(
        self, chat: Conversation, *, turns: int | None = None, ask: bool = False, mark: bool = False
    ) -> tuple[str, list[Span]]:
        template = self._tokenizer.chat_template
        if isinstance(template, dict):
            template = template["tool_use" if chat.tools and "tool_use" in template else "default"]
        mark = mark and bool(_GENERATION_MARKER.search(template))
        try:
            texts, spans = self._render_template(
                conversations=[chat.messages[:turns]],
                tools=chat.tools or None,
                chat_template=_with_fixed_date(template),
                return_assistant_tokens_mask=mark,
                add_generation_prompt=ask,
                **self._tokenizer.special_tokens,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BrokenRecord(f"the chat template fails on the conversation: {error}") from None
        return texts[0], spans[0] if mark else []

    def _needs(self, fold: Fold) -> bool:
        try:
            return MARK not in self._render(fold.probe)[0]
        except BrokenRecord:
            return True

    def _around_an_answer(self) -> tuple[str, str]:
        """What opens an answer if there is no generation prompt, and what closes one."""
        ask, say = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": MARK}
        chat = Conversation([ask, say, ask], [])
        before, found, at_the_end = self._render(chat, turns=2)[0].partition(MARK)
        if not found:
            raise BrokenRecord("its chat template leaves out the assistant's answers")
        prompt = self._render(chat, turns=1, ask=True)[0]
        has_generation_prompt = prompt != self._render(chat, turns=1)[0]
        header = "" if has_generation_prompt else before[_shared(prompt, before) :]
        in_between = self._render(chat)[0].partition(MARK)[2]
        closing = in_between[: _shared(at_the_end, in_between)]
        if at_the_end.strip() and not closing and (tag := _TAG.match(in_between)):
            closing = tag.group()  # the last turn has an end token of its own
        if not at_the_end:
            log.warning("the chat template has no end-of-turn token to teach the model to stop")
        return header, closing.rstrip() or closing

    def _with_closing(self, text: str, span: Span) -> Span:
        """Some templates put the end-of-turn token just outside their generation markers."""
        start, end = span
        return start, end + len(self._closing) * text.startswith(self._closing, end)

    def _locate(self, chat: Conversation, index: int, text: str) -> Span:
        """An answer is what its turn adds to the generation prompt, as far as the EOS."""
        start = self._start_of(chat, index, text)
        content = chat.messages[index]["content"].strip()
        after_content = max(start, text.find(content, start) + len(content))
        end = self._end_of(chat, index, text, after_content)
        eos = self._tokenizer.special_tokens["eos_token"]
        place = text.find(eos, after_content, end)
        return start, end if place < 0 else place + len(eos)

    def _start_of(self, chat: Conversation, index: int, text: str) -> int:
        if index == 0:
            raise BrokenRecord("the conversation starts with an answer, which has no prompt")
        prompt = self._render(chat, turns=index, ask=True)[0]
        if text.startswith(prompt):
            return len(prompt) + len(self._header) * text.startswith(self._header, len(prompt))
        start = _shared(prompt, text)
        if start >= _shared(prompt, self._render(chat, turns=index)[0]):
            return start  # the generation prompt goes on into the answer, as with <think>
        # Later turns change how earlier ones are written, so see where another answer differs.
        messages = list(chat.messages)
        messages[index] = {"role": "assistant", "content": "\N{OBJECT REPLACEMENT CHARACTER}"}
        return _shared(self._render(Conversation(messages, chat.tools))[0], text)

    def _end_of(self, chat: Conversation, index: int, text: str, after_content: int) -> int:
        is_last = index == len(chat.messages) - 1
        so_far = text if is_last else self._render(chat, turns=index + 1)[0]
        if self._closing.strip():  # the model stops there, and never writes the line break after it
            so_far = so_far.rstrip()
        if text.startswith(so_far):
            return len(so_far)
        # The template writes a last turn in its own way, so look for the end of this one.
        if not self._closing or (end := text.find(self._closing, after_content)) < 0:
            raise BrokenRecord(
                f"the end of turn {index + 1} cannot be found in the chat template's text; "
                "put {% generation %} markers around the answers in the template"
            )
        return end + len(self._closing)


@cache
def _with_fixed_date(template: str) -> str:
    """With today's date in them, tokens made again tomorrow would count as changed data."""
    return _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), template)


def _is_trained(answer: Message) -> bool:
    """An empty answer is missing data, and would teach the model to say nothing."""
    return answer.get("weight") != 0 and any(piece.strip() for piece in _pieces(answer))


def _shared(one: str, other: str) -> int:
    """How many characters two texts have in common at their start, short of half a <tag>."""
    length = len(commonprefix([one, other]))  # noqa: RUF071, these are not paths
    tag = _TAG.match(one, max(one.rfind("<", 0, length), 0))
    return tag.start() if tag and tag.start() < length < tag.end() else length


def _check_nothing_is_lost(chat: Conversation, text: str) -> None:
    for number, message in enumerate(chat.messages, 1):
        if not all(_holds(text, piece) for piece in _pieces(message)):
            raise BrokenRecord(f"the chat template leaves out a part of turn {number}")
    if not all(_holds(text, str(tool["function"]["name"])) for tool in chat.tools):
        raise BrokenRecord("the chat template leaves out the tools")


def _pieces(message: Message) -> Iterator[str]:
    yield message["content"]
    yield message.get("reasoning_content", "")
    for call in message.get("tool_calls", ()):
        yield str(call["function"]["name"])
        if isinstance(arguments := call["function"]["arguments"], dict):
            yield from (value for value in arguments.values() if isinstance(value, str))


def _holds(text: str, piece: str) -> bool:
    """Templates may trim a piece, change its white space, or write it as JSON."""
    if piece.strip() in text:
        return True
    forms = (piece, json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1])
    squeezed = "".join(text.split())
    return any("".join(form.split()) in squeezed for form in forms)
