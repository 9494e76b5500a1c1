"""Turning the errors of transformers, peft and the hub into messages that name a config key."""

from collections.abc import Iterator
from contextlib import contextmanager

from d3ds.errors import D3dsError


@contextmanager
def reraising(prefix: str) -> Iterator[None]:
    """Re-raise any error as a D3dsError that begins with `prefix`.

    Those libraries share no narrower class of error than `Exception`.
    """
    try:
        yield
    except D3dsError:
        raise
    except Exception as error:
        raise D3dsError(f"{prefix}: {' '.join(str(error).split())[:400]}") from error
