"""The field names that d3ds recognises in a record, all in lower case.

Readers use them to choose a table's columns, and `chat` to build conversations.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

PREFERENCES = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
SHAPES = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("problem", "solution"),
    ("question", "answer"),
    ("question", "response"),
    *PREFERENCES,  # listed so that they are refused with the right message
)
"""A record is a conversation if it has all fields of one shape. The first match counts."""

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction")
TOOL_FIELDS = ("tools", "functions")
OPTIONS_FIELD = "chat_template_kwargs"
WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
RECORD_FLAGS = frozenset(("train", "training", "trainable", "kto_tag", *WEIGHTS))
OPTIONAL_FIELDS = (
    *("input", "context", "history", "label", OPTIONS_FIELD),
    *(*REASONING_FIELDS, *SYSTEM_FIELDS, *TOOL_FIELDS, *RECORD_FLAGS),
)

_MATERIAL = "choice|option|ending|history|passage|document|context|ctx|table|image|video|audio"
_SAID = """
    prompt instruction question problem query input message conversation dialogue
    distractor hint paragraph article story evidence support fact background premise
    answer response completion output solution target chosen rejected refusal candidate
    reasoning thinking thought cot rationale explanation analysis
"""
# These prefixes say where a record came from or how it was rated, as in `seed_prompt`.
_ABOUT = "orig|original|raw|old|seed|source|generation|reference|expected|quality|difficulty|judge"
_CONTENT_FIELD = re.compile(
    rf"(?!({_ABOUT})[_ -])(?P<prefix>.*[_ -])?((?P<material>{_MATERIAL})|{'|'.join(_SAID.split())})"
    r"s?([_ -]?\d+|[_ -]([a-h]|text|list|content))?"
    r"|(?P<letter>[a-d])|channel|train_detail|function_calls|response_format|tool_plan"
)


def shape_among(names: Iterable[str]) -> tuple[str, ...] | None:
    """Return the first of `SHAPES` that these field names hold."""
    return next(filter(set(names).issuperset, SHAPES), None)


@lru_cache(maxsize=1024)
def names_content(name: str) -> re.Match[str] | None:
    """Match a name that suggests a part of a prompt or an answer.

    `choices`, `gold_answer` and `option_b` match, but `prompt_id` and `source` do not.
    """
    return _CONTENT_FIELD.fullmatch(name)


def is_material(name: str) -> bool:
    """Whether the field holds something that a prompt refers to, such as a passage."""
    match = names_content(name)
    return bool(match and (match["material"] or match["letter"]))
