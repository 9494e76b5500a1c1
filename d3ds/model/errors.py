"""Turning the errors of transformers, peft and the hub into messages that name a key."""

from collections.abc import Iterator
from contextlib import contextmanager

from d3ds.errors import D3dsError


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Those libraries share no narrower class of error."""
    try:
        yield
    except D3dsError:
        raise
    except Exception as error:
        raise D3dsError(f"{key}: {' '.join(str(error).split())[:400]}") from error
