"""Which fields of a record look like a part of a prompt or an answer, judged by their names.

d3ds cannot know how to word a multiple-choice question, or which of two answers to train on. It
names such fields in a warning, and keeps quiet about ids, scores and other bookkeeping.
"""

import re
from functools import lru_cache

from d3ds.data.records import Record

_NOUNS = """
    prompt instruction question problem query input history message conversation dialogue
    answer response completion output solution target chosen rejected refusal
    choice option candidate ending distractor hint
    passage paragraph article story document context ctx evidence support fact background premise
    reasoning thinking thought cot rationale explanation analysis table image video audio
"""
_CONTENT_FIELD = re.compile(
    rf"(.*[_ -])?({'|'.join(_NOUNS.split())})s?([_ -]?\d+|[_ -]([a-h]|text|list|content))?"
    r"|[a-d]|chat_template_kwargs|channel|train_detail|function_calls"
)


@lru_cache(maxsize=1024)
def names_content(name: str) -> bool:
    """True of `choices`, `gold_answer` and `option_b`, but not of `prompt_id` or `source`."""
    return bool(_CONTENT_FIELD.fullmatch(name))


def content_fields(record: Record) -> set[str]:
    """Those that are filled in. A number counts as an `answer`, but not as a `score_chosen`."""
    return {
        name
        for name, value in record.items()
        if names_content(name)
        and (bool(value) if isinstance(value, str | list | dict) else name.isalpha())
    }
