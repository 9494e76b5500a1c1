"""Tells a URL from a path, and refuses one that holds a secret."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from d3ds.errors import D3dsError
from d3ds.safe_text import without_secrets

_SCHEME = re.compile(r"([a-z][a-z0-9+]*)(?:::\w+)*://", re.I)
_URL_AS_PATH = re.compile(r"([a-z][a-z0-9+:]+:)/", re.I)  # pathlib makes `s3:/b` of `s3://b`

NO_SECRETS = (
    "a URL must not hold a password or a query string (?...), nor a fragment (#...), as it is "
    "written to a run's files and logs. Remove that part, and give credentials in the library's "
    "own settings, such as AWS_ACCESS_KEY_ID, HF_TOKEN or FSSPEC_HTTPS"
)


def scheme_of(text: str) -> str | None:
    """Return `s3` for `s3://bucket/key`, and None for a path on a disk."""
    match = _SCHEME.match(text)
    return match[0].removesuffix("://").lower() if match else None


def is_url(text: str) -> bool:
    """Whether `text` is a URL, even one that `Path` has cut to `s3:/b` and no folder matches."""
    as_path = _URL_AS_PATH.match(text)
    return "://" in text or (as_path is not None and not Path(as_path[1]).is_dir())


def has_secret(text: str) -> bool:
    """Whether `text` is a URL, or quotes one, with a login, a query string or a fragment."""
    if scheme_of(text.strip()):  # then a space is part of the URL, and does not end it
        text = re.sub(r"\s", "_", text.strip())
    return without_secrets(text) != text


def before_url(text: str) -> str:
    """Cut unparsed text at its first URL for a message, since the URL's end cannot be told."""
    return re.sub(r"://.*", "://...", text, flags=re.DOTALL)


def refuse_secrets(values: Any, where: str, key: str = "") -> None:
    """Refuse a URL with a secret anywhere in nested settings. The error names only its key."""
    if isinstance(values, Mapping):
        for name, value in values.items():
            refuse_secrets(name, where, key)
            refuse_secrets(value, where, f"{key}.{name}".removeprefix("."))
    elif isinstance(values, list | tuple):
        for index, value in enumerate(values):
            refuse_secrets(value, where, f"{key}[{index}]")
    elif isinstance(values, str) and has_secret(values):
        raise D3dsError(f"{where}{key}: {NO_SECRETS}" if key else where + NO_SECRETS)
