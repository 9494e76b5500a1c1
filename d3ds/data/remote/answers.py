"""Lets one rank ask servers on behalf of all, since the hub allows an account few requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Answers = dict[str, Any]

_in_use: list[Answers] = []


@contextmanager
def sharing(answers: Answers) -> Iterator[Answers]:
    """Inside, `ask_once` takes its results from `answers`, and adds new ones to them."""
    _in_use.append(answers)
    try:
        yield answers
    finally:
        _in_use.pop()


def ask_once(ask: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Call `ask`, unless the answer is known. It must pickle, and hold on any node."""
    answers, key = _in_use[-1] if _in_use else {}, f"{ask.__qualname__}{arguments}{keywords}"
    if key not in answers:
        answers[key] = ask(*arguments, **keywords)
    return answers[key]
