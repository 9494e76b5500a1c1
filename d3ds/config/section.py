"""Defines the base of a config's sections, which has strict keys and errors that name the key."""

import difflib
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from d3ds.config.urls import is_url, refuse_secrets
from d3ds.errors import D3dsError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 100


def expand_home(path: Any) -> Any:
    """Expand `~` as a shell does. Any other type passes through, for pydantic to refuse."""
    if not isinstance(path, str | Path):
        return path
    text = str(path)
    if "\0" in text:
        raise ValueError("a path cannot hold a null character")
    if text.startswith("./~"):  # pathlib drops the dot, and the rest would then mean a home
        return str(Path.cwd()) + text[1:]
    return os.path.expanduser(text)  # noqa: PTH111, which fails on a name such as ~draft


def expand_local(path: Any) -> Any:
    """Expand `~` in a path that must be local. The error does not repeat a URL."""
    if isinstance(path, str | Path) and is_url(str(path)):
        raise ValueError("this must be on a disk, not at a URL. Give a local path")
    return expand_home(path)


def local_path(path: str | os.PathLike[str], name: str) -> Path:
    """Expand a local path that a function or a command got as its argument `name`."""
    try:
        return Path(expand_local(os.fspath(path)))
    except ValueError as error:
        raise D3dsError(f"{name}: {error}") from None


NameOrPath = Annotated[str, BeforeValidator(expand_local)]
KeyHint = Callable[[str, list[str]], str]
"""Words the advice for an unknown key, given that key and the known ones."""


def unknown_key_hint(key: str, known: list[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(key.lower(), by_lower_case, n=1)
    if close:
        return f"did you mean '{by_lower_case[close[0]]}'?"
    return f"the choices are {', '.join(known[:25])}{', ...' if known[25:] else ''}"


class Section(BaseModel):
    """A section refuses unknown keys. Its keys of the type Path take `~`, and no URL."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                context = {"key": key, "known": list(cls.model_fields)}
                raise PydanticCustomError("unknown_key", "unknown key", context)
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads `yes` and `off` as booleans, which would pass for 1 and 0."""
        if isinstance(value, bool) and re.search(
            r"\b(int|float)\b", str(cls.model_fields[str(info.field_name)].annotation)
        ):
            raise ValueError(f"should be a number, not {str(value).lower()}")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _local(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        expanded = expand_local(value) if Path in (kind, *get_args(kind)) else value
        # The cache expands its own folder. As typed, that is part of a comparison's folder names.
        return value if info.field_name == "cache" else expanded

    @classmethod
    def parse(cls, values: Any, where: str = "", hint: KeyHint = unknown_key_hint) -> Self:
        """Validate `values`. `where` is the prefix of the key in the error message."""
        refuse_secrets(values, where)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise D3dsError(where + describe_error(error, hint)) from None


def describe_error(errors: ValidationError, hint: KeyHint = unknown_key_hint) -> str:
    """Describe the first error, as `key: problem`."""
    error = errors.errors()[0]
    # Pydantic puts the name of a union's branch in the path, as in `dict[str,float]`.
    path = [part for part in error["loc"] if "[" not in str(part)]
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "unknown_key":
        path.append(error["ctx"]["key"])
        problem += f"; {hint(str(error['ctx']['key']), error['ctx']['known'])}"
    elif error["type"] == "missing":
        problem = "this key is required"
    elif error["type"] == "model_type":
        problem = f"should hold keys and values, not {_BRIEF.repr(error['input'])}"
    elif error["type"] != "value_error":
        problem = f"{problem.removeprefix('Input ')}, not {_BRIEF.repr(error['input'])}"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"{key.lstrip('.')}: {problem}" if key else problem
