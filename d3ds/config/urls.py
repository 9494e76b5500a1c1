"""Telling a URL from a path, and keeping credentials out of one."""

import re

_SCHEME = re.compile(r"([a-z][a-z0-9+]*)(?:::\w+)*://", re.I)
# A secret key can hold a slash. The hub's `name@revision` has no colon before it.
_LOGIN = re.compile(r"://([^/]*@|[^/\[]*:(?!\d*(/|$)).*@)", re.DOTALL)
_QUERY = re.compile(r"\?.*=", re.DOTALL)


def scheme_of(text: str) -> str | None:
    """`s3` for `s3://bucket/key`, and None for a path on a disk."""
    match = _SCHEME.match(text)
    return match[0].removesuffix("://").lower() if match else None


def without_credentials(text: str) -> str:
    """`text`, unless it is a URL that may hold a secret. The error does not repeat the URL."""
    if "://" in text and (_LOGIN.search(text) or _QUERY.search(text)):
        raise ValueError(
            "a URL must not hold a password or a query string, as it is written to a run's files "
            "and logs. Remove that part, and give credentials in the library's own settings, "
            "such as AWS_ACCESS_KEY_ID, HF_TOKEN or FSSPEC_HTTPS"
        )
    return text
