"""A task's local file, checked and given the fields that the task has on the hub."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from d3ds.config.section import describe_error
from d3ds.data.readers import Reader
from d3ds.data.readers.records import (
    BrokenRecord,
    ReadOptions,
    Record,
    checked_text,
    field,
    unpacked,
)
from d3ds.data.remote.url import DataPath
from d3ds.errors import D3dsError
from d3ds.files import read_text, reading


def _text(value: Any) -> Any:
    return checked_text(value) if isinstance(value, str) else value


def _matching(pattern: str, complaint: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.search(pattern, text):
            raise ValueError(complaint)
        return text

    return AfterValidator(check)


Text = Annotated[str, BeforeValidator(_text)]
Filled = Annotated[Text, _matching(r"\S", "this is empty")]
Binary = Annotated[int, Field(ge=0, le=1)]


class _HellaSwag(BaseModel):
    """A context, and endings of which one is right."""

    endings: Annotated[list[Text], BeforeValidator(unpacked), Field(min_length=2)]
    label: Annotated[int, Field(ge=0)]
    activity_label: Text
    ctx: Text | None = None
    ctx_a: Text | None = None
    ctx_b: Text = ""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.label >= len(self.endings):
            raise ValueError(f"label: {self.label} is none of the {len(self.endings)} endings")
        if self.ctx_a is None:
            if self.ctx is None:
                raise ValueError("ctx: this key is required")
            # The second part is a last sentence that is begun in lower case, and not ended.
            parts = re.fullmatch(r"(.*[.!?]) ([a-z][^.!?]*)", self.ctx, re.DOTALL)
            self.ctx_a, self.ctx_b = parts.groups() if parts else (self.ctx, "")
        self.ctx = ""
        return self


class _Piqa(BaseModel):
    """A goal, and two solutions of which one is right."""

    goal: Filled
    sol1: Filled
    sol2: Filled
    label: Binary


class _LetteredAnswers(BaseModel):
    """OpenBookQA's answers, with their letters."""

    text: list[Filled]
    label: list[Filled]


class _OpenBookQa(BaseModel):
    """A question with lettered answers."""

    question_stem: Filled
    choices: Annotated[_LetteredAnswers, BeforeValidator(unpacked)]
    answerKey: Filled

    @model_validator(mode="after")
    def _has_its_answer(self) -> Self:
        if self.answerKey.lstrip() not in self.choices.label[: len(self.choices.text)]:
            raise ValueError(f"answerKey: no choice has the label {self.answerKey!r}")
        return self


class _Copa(BaseModel):
    """A premise, and two candidates for its cause or effect."""

    premise: Filled
    choice1: Filled
    choice2: Filled
    question: Annotated[
        Literal["cause", "effect"], BeforeValidator(lambda v: str(v).strip().lower())
    ]
    label: Binary


class _Gsm8k(BaseModel):
    """A word problem, with a worked answer."""

    question: Filled
    answer: Annotated[Text, _matching("#### ", "it has no final answer after ####")]


class _Math(BaseModel):
    """A competition problem, with a solution whose answer is boxed."""

    problem: Filled
    solution: Annotated[Text, _matching(r"\\boxed[ {]", "it has no \\boxed answer")]


class _HumanEval(BaseModel):
    """The start of a function, and the tests that it must pass."""

    prompt: Filled
    test: Filled
    entry_point: Annotated[str, _matching(r"\A\w+\Z", "this is no name of a function")]
    canonical_solution: Text = ""


_SCHEMAS: dict[str, type[BaseModel]] = {
    "hellaswag": _HellaSwag,
    "piqa": _Piqa,
    "openbookqa": _OpenBookQa,
    "copa": _Copa,
    "gsm8k": _Gsm8k,
    "math": _Math,
    "humaneval": _HumanEval,
}


def read_items(task: str, path: DataPath) -> list[Record]:
    schema, items = _SCHEMAS[task], []
    keys = list(schema.model_fields)
    with reading(path), path.open("rb") as raw:
        reader = Reader(path, raw, ReadOptions(text_field=keys[0]), also=keys)
        records = list(reader)
    labels = _labels_beside(path, len(records)) if task == "piqa" else [None] * len(records)
    for (number, record), label in zip(records, labels, strict=True):
        try:
            if isinstance(record, BrokenRecord):
                raise record
            values = {key: value for key in keys if (value := field(record, key)) is not None}
            given = values if label is None else {"label": label} | values
            items.append(schema.model_validate(given).model_dump())
        except BrokenRecord as error:
            raise D3dsError(f"{reader.place(number)}: {error}") from None
        except ValidationError as error:
            raise D3dsError(f"{reader.place(number)}: {describe_error(error)[:300]}") from None
    if not items:
        raise D3dsError(f"{path} has no items")
    return items


def _labels_beside(path: DataPath, count: int) -> list[Any]:
    """Read PIQA's labels, which are published in a file of their own, if that file is there."""
    file = path.with_name(f"{path.name.partition('.')[0]}-labels.lst")
    if not file.is_file():
        return [None] * count
    labels = read_text(file).split()
    if len(labels) != count:
        raise D3dsError(f"{file} has {len(labels)} labels, and {path} has {count} items")
    return labels
