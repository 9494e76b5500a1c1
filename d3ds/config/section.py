"""What all sections of a config share: strict keys, and errors that name the key."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from d3ds.errors import D3dsError


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                hint = unknown_key_hint(str(key), list(cls.model_fields))
                raise PydanticCustomError(
                    "unknown_key", "unknown key; {hint}", {"key": key, "hint": hint}
                )
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _truth_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads `yes` and `off` as booleans, which would pass for 1 and 0."""
        if isinstance(value, bool) and re.search(
            r"\b(int|float)\b", str(cls.model_fields[str(info.field_name)].annotation)
        ):
            raise ValueError(f"should be a number, not {str(value).lower()}")
        return value

    @classmethod
    def parse(cls, values: Any, where: str = "") -> Self:
        """Validate `values`. `where` is the prefix of the key in the error message."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise D3dsError(where + describe_error(error)) from None


def unknown_key_hint(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key.lower(), known, n=1)
    if close:
        return f"did you mean '{close[0]}'?"
    return f"the choices are {', '.join(known[:25])}{', ...' if known[25:] else ''}"


def describe_error(errors: ValidationError) -> str:
    """The first, after its key."""
    error = errors.errors()[0]
    # Pydantic puts the name of a union's branch in the path, as in `dict[str,float]`.
    path = [part for part in error["loc"] if "[" not in str(part)]
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "unknown_key":
        path.append(error["ctx"]["key"])
    elif error["type"] == "missing":
        problem = "this key is required"
    elif error["type"] == "model_type":
        problem = f"should hold keys and values, not {error['input']!r}"
    elif error["type"] != "value_error":
        problem = f"{problem.removeprefix('Input ')}, not {error['input']!r}"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"{key.lstrip('.')}: {problem}" if key else problem
