"""Renders a conversation with a chat template, and finds the assistant's spans in the text."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, Protocol

from d3ds.data.chat import probes
from d3ds.data.chat.answers import AnswerFinder, within_markers
from d3ds.data.chat.branches import Branch, Features, features_of, is_trained_answer, split
from d3ds.data.chat.control_tokens import ControlTokens
from d3ds.data.chat.conversations import Conversation, conversation_of
from d3ds.data.chat.marks import MarkedString, is_switch, traced
from d3ds.data.chat.probes import ANSWER, CALL, MARK, QUESTION, probe
from d3ds.data.chat.skeleton import Roles, Skeleton, plain_roles, with_placeholders
from d3ds.data.chat.template import ChatTemplate, Span
from d3ds.data.chat.template_fallbacks import attempts_for, rewritten
from d3ds.data.chat.turn_fields import fit_fields
from d3ds.data.readers.records import BrokenRecord, Record, checked_text
from d3ds.errors import D3dsError

_TRIMMED_FROM_HISTORY = {
    ("reasoning", False): probes.REASONING,
    ("reasoning", True): probes.CALL_REASONING,
    ("think block", False): probes.THINK_BLOCK,
    ("think block", True): probes.THINK_BLOCK,
    ("content", True): probe(QUESTION, CALL | {"content": MARK}, tool="tool"),
}
"""Probes for text that a template may keep in the last turn only, by (kind, turn has calls)."""


class _TrimmedAnswer(BrokenRecord):
    """The template leaves out a part of a trained answer, which it writes in a last one."""


class ChatTokenizer(Protocol):
    """The part of `tokens.tokenizer.Tokenizer` that rendering needs."""

    name: str
    special_tokens: dict[str, Any]

    @property
    def control_tokens(self) -> ControlTokens: ...
    def template(self, options: dict[str, Any]) -> ChatTemplate: ...
    def stop_texts(self) -> tuple[str, ...]: ...


class ChatFormat:
    """Writes conversations with a tokenizer's template, and finds the answers in the text.

    It tries more and more fallbacks, until the template loses nothing of a conversation.

    Options such as `enable_thinking` change what a template writes around an answer, so each set
    of such `switches` gets a `ChatFormat` of its own.
    """

    def __init__(self, tokenizer: ChatTokenizer, /, **switches: Any) -> None:
        try:
            self._template = template = tokenizer.template(switches)
        except BrokenRecord as error:
            if switches:
                raise
            raise D3dsError(f"tokenizer {tokenizer.name}: {error}") from None
        self._with_switches = lru_cache(maxsize=64, typed=True)(partial(ChatFormat, tokenizer))
        self._escape = tokenizer.control_tokens.escape_all
        self._answers, self._attempts = AnswerFinder(template), attempts_for(template)
        self._skeleton = lru_cache(maxsize=1024)(self._trace_skeleton)
        self._keeps_history = cache(self._probe_history)
        self._bos = tokenizer.special_tokens.get("bos_token") or ""
        if template.render(probe(QUESTION, ANSWER)).count(self._bos) > 1:
            self._bos = ""  # it opens every turn, as SmolLM2's does
        self._stops = tokenizer.stop_texts()
        self._trimmed = {
            key for key, test in _TRIMMED_FROM_HISTORY.items() if template.writes(test)
        }

    def format_record(self, record: Record, warnings: Counter[str]) -> list[Branch]:
        return self.format(conversation_of(record, warnings), warnings)

    def format(self, chat: Conversation, warnings: Counter[str] | None = None) -> list[Branch]:
        """Return the branches, usually one. `warnings` counts fallbacks."""
        if switches := {name: value for name, value in chat.options.items() if is_switch(value)}:
            texts = {name: value for name, value in chat.options.items() if name not in switches}
            return self._with_switches(**switches).format(replace(chat, options=texts), warnings)
        chat, changes = chat.copy(), list[str]()
        self._cut_doubled_tokens(chat, changes)
        fit_fields(chat, self._template, changes)
        whole = [chat.messages, chat.tools, chat.options]
        if (escaped := self._escape(whole)) != whole:
            changes.append("a turn spells out a control token, which is trained as plain text")
        branches, notes = self._with_fallbacks(Conversation(*escaped), self._may_branch(chat))
        if warnings is not None:
            warnings.update(dict.fromkeys(changes + notes, 1))
        return branches

    def _may_branch(self, chat: Conversation) -> bool:
        """Splitting takes a render for each answer, which most templates can do without."""
        if not any(map(is_trained_answer, chat.messages[:-1])):
            return False
        features = features_of(chat)
        return features is None or not self._keeps_history(features)

    def _probe_history(self, features: Features) -> bool:
        with suppress(BrokenRecord):
            return len(self._with_fallbacks(features.probe(), True)[0]) == 1
        return False

    def _with_fallbacks(
        self, chat: Conversation, may_branch: bool
    ) -> tuple[list[Branch], list[str]]:
        tried, problem = None, BrokenRecord()
        for fallbacks in self._attempts:
            attempt, notes = rewritten(chat, fallbacks)
            if attempt == tried:
                continue
            try:
                return self._branches(tried := attempt, may_branch, notes), notes
            except BrokenRecord as error:
                problem = error
        raise problem

    def _branches(self, chat: Conversation, may_branch: bool, notes: list[str]) -> list[Branch]:
        if not may_branch:
            with suppress(_TrimmedAnswer):  # as of a template that trims only far older turns
                return [self._format(chat, notes)]
        return [self._format(cut, notes) for cut in split(self._template, chat)]

    def _cut_doubled_tokens(self, chat: Conversation, notes: list[str]) -> None:
        """Cut a BOS or an end token that the data holds and the template would add again."""
        for turn, message in enumerate(chat.messages):
            content = message["content"].removeprefix(self._bos if turn == 0 else "")
            while message["role"] == "assistant" and content.rstrip().endswith(self._stops):
                stop = next(filter(content.rstrip().endswith, self._stops))
                content = content.rstrip().removesuffix(stop)
            if content != message["content"]:
                message["content"] = content
                notes.append("a BOS before the first turn or an end token after an answer is cut")

    def _format(self, chat: Conversation, notes: list[str]) -> Branch:
        text, markers = self._template.render_with_markers(chat)
        checked_text(text)
        if ending := self._template.missing_end(chat):
            notes.append(f"the chat template does not end the last answer, so {ending} is added")
        if self._template.adds_eos:
            notes.append("the chat template ends answers with no token, so the EOS is added")
        roles = plain_roles(chat)
        skeleton = self._skeleton(roles) if roles else None
        spans = skeleton.spans_in(text + ending, chat) if skeleton else None
        if spans is None:
            spans = self._traced_spans(chat, text, markers)
        return Branch(text + ending, spans)

    def _trace_skeleton(self, roles: Roles) -> Skeleton | None:
        chat = with_placeholders(roles)
        try:
            text, markers = self._template.render_with_markers(chat)
            spans = self._traced_spans(chat, text, markers)
        except BrokenRecord:
            return None
        return Skeleton(text + self._template.missing_end(chat), spans)

    def _traced_spans(self, chat: Conversation, text: str, markers: list[Span]) -> list[Span]:
        marked, turns, lost = traced(self._template, chat, text)
        self._check_only_history_is_trimmed(chat, lost)
        found = self._answers.spans(text + self._template.missing_end(chat), marked, turns)
        if markers:
            return within_markers(found, markers, turns)
        spans, trailer = list(found.values()), self._template.trailer
        if spans and text[spans[-1][1] :].rstrip() == trailer:
            spans[-1] = (spans[-1][0], spans[-1][1] + len(trailer))
        return spans

    def _check_only_history_is_trimmed(self, chat: Conversation, lost: list[MarkedString]) -> None:
        for turn, kind in lost:
            if kind == "tool":
                raise BrokenRecord("the chat template leaves out the tools")
            if kind == "option":
                raise BrokenRecord("the chat template leaves out a text in 'chat_template_kwargs'")
            message, problem = chat.messages[turn], "the chat template leaves out a part of turn"
            if message is chat.messages[-1] or (kind, "tool_calls" in message) not in self._trimmed:
                raise BrokenRecord(f"{problem} {turn + 1}")
            if is_trained_answer(message):
                raise _TrimmedAnswer(f"{problem} {turn + 1}")
